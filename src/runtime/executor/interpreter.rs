//! The hot path, which runs a program's ops in order. Nothing here allocates, except to report a failure.

use super::outbox::Outbox;
use super::{Execution, Probe, StageTiming, Timings};
use crate::error::{Error, Result};
use crate::runtime::backend::{Backend, View};
use crate::runtime::reader::Reader;
use h3run_plan::{Base, Bound, Modality, Op, Output, Spooled, StageOps, Tensor, Transfer};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

const SPOOL_BLOCK_BYTES: usize = 4 << 20;

pub struct Interpreter<'a> {
    execution: &'a Execution<'a>,
    backend: &'a mut dyn Backend,
    reader: &'a Reader<'a>,
    outbox: &'a Outbox,
    stops_at_non_finite: bool,
    /// Each weight group's offset in the arena, as of its latest `Acquire`.
    group_offsets_bytes: Vec<u64>,
    /// A host buffer for copies between the arena and the spool.
    block: Vec<u8>,
    timings: Timings,
}

impl<'a> Interpreter<'a> {
    pub fn new(
        execution: &'a Execution,
        backend: &'a mut dyn Backend,
        reader: &'a Reader,
        outbox: &'a Outbox,
        stops_at_non_finite: bool,
    ) -> Self {
        let program = execution.bound.program();
        let passes = program.ops().filter(|op| matches!(op, Op::EndPass(_))).count();
        let timings =
            Timings { pass_seconds: Vec::with_capacity(passes), stages: Vec::with_capacity(program.stages.len()) };
        let block = vec![0; SPOOL_BLOCK_BYTES];
        let group_offsets_bytes = vec![0; program.groups.len()];
        Self { execution, block, backend, reader, outbox, stops_at_non_finite, group_offsets_bytes, timings }
    }

    pub fn run(mut self, mut probe: Option<&mut dyn Probe>) -> Result<Timings> {
        for (index, stage) in self.execution.bound.program().stages.iter().enumerate() {
            self.run_stage(index, stage, &mut probe)?;
        }
        self.execution.observer.finished();
        Ok(self.timings)
    }

    fn run_stage(&mut self, index: usize, stage: &StageOps, probe: &mut Option<&mut dyn Probe>) -> Result {
        let (began, loads) = (Instant::now(), &self.execution.residency.stages[index]);
        let (mut pass_began, mut read_wait) = (began, Duration::ZERO);
        let (mut acquires, mut releases, mut tiles) = (0, 0, 0);
        self.advance(index, 0, 0);
        for op in loads.ops_to_run(stage) {
            if self.execution.stop.load(Relaxed) {
                return Err(Error::interrupted());
            }
            match *op {
                Op::Compute(ref kernel) => {
                    let placed = kernel.map(|tensor, _| self.view(tensor));
                    match probe {
                        Some(probe) => probe.run(stage, kernel, &placed, self.backend)?,
                        None => self.backend.run(&placed)?,
                    }
                }
                Op::Upload(input, ref tensor) => {
                    self.backend.upload(self.view(tensor).offset_bytes, &self.execution.inputs[&input])?;
                }
                Op::Download(output, ref tensor) => self.download(output, self.view(tensor))?,
                Op::Save(item, offset_bytes, ref tensor) => self.transfer(item, offset_bytes, tensor, true)?,
                Op::Restore(item, offset_bytes, ref tensor) => self.transfer(item, offset_bytes, tensor, false)?,
                Op::Exchange(ref transfers) => self.exchange(transfers)?,
                Op::Acquire(group) => {
                    let load = loads.acquires[acquires];
                    if !self.reader.has_arrived(index, load) {
                        // The load may be waiting for a slot that queued work still uses.
                        self.backend.drain()?;
                        self.advance(index, releases, tiles);
                        let idle_since = Instant::now();
                        self.reader.wait_for(index, load, self.execution.stop)?;
                        read_wait += idle_since.elapsed();
                    }
                    self.group_offsets_bytes[group as usize] = loads.loads[load].offset_bytes;
                    acquires += 1;
                }
                Op::Release(_) => {
                    releases += 1;
                    let pending = self.fence()?;
                    self.advance(index, releases - pending, tiles);
                }
                Op::EndTile => {
                    tiles += 1;
                    self.fence()?;
                    self.advance(index, releases, tiles);
                }
                Op::EndPass(_) => {
                    self.timings.pass_seconds.push(pass_began.elapsed().as_secs_f64());
                    pass_began = Instant::now();
                    self.execution.spool.leave_page_cache()?;
                }
                Op::BeginConversion | Op::EndConversion => {}
                Op::Poison(buffer) => {
                    let buffer = self.execution.bound.buffer(buffer);
                    self.backend.poison(buffer.offset_bytes..buffer.end_bytes())?;
                }
            }
        }
        // The next stage's weights overwrite this stage's bytes, and their uploads do not wait for the queue.
        self.backend.drain()?;
        self.execution.spool.leave_page_cache()?;
        self.timings.stages.push(StageTiming {
            name: stage.id,
            seconds: began.elapsed().as_secs_f64(),
            read_bytes: self.reader.read_bytes(index),
            read_wait_seconds: read_wait.as_secs_f64(),
        });
        Ok(())
    }

    /// A stage may have no exchange for minutes, so this is also where the end of another rank is noticed.
    fn fence(&mut self) -> Result<usize> {
        if let Some(link) = self.execution.link {
            link.check()?;
        }
        self.backend.fence()
    }

    fn exchange(&mut self, transfers: &[Transfer]) -> Result {
        let link = self.execution.link.expect("a program for several ranks runs with a link");
        let (bound, offsets_bytes) = (self.execution.bound, &self.group_offsets_bytes);
        link.exchange(
            self.backend,
            &mut transfers.iter().map(|all| all.map(|tensor| place(bound, offsets_bytes, tensor))),
        )
    }

    fn advance(&self, stage: usize, releases: usize, tiles: usize) {
        self.execution.observer.advanced(stage, releases + tiles);
        self.reader.advance((stage, releases));
    }

    fn view(&self, tensor: &Tensor) -> View {
        place(self.execution.bound, &self.group_offsets_bytes, tensor)
    }

    /// Copies a tensor to or from the spool. That is done on this thread, so a restore cannot overtake its save.
    fn transfer(&mut self, item: Spooled, offset_bytes: u64, tensor: &Tensor, is_saved: bool) -> Result {
        let (spool, view) = (self.execution.spool, self.view(tensor));
        let total_bytes = view.shape.extent_bytes();
        for done_bytes in (0..total_bytes).step_by(SPOOL_BLOCK_BYTES) {
            let block = &mut self.block[..SPOOL_BLOCK_BYTES.min((total_bytes - done_bytes) as usize)];
            if is_saved {
                self.backend.download(view.offset_bytes + done_bytes, block)?;
                spool.write(item, offset_bytes + done_bytes, block)?;
            } else {
                spool.read(item, offset_bytes + done_bytes, block)?;
                self.backend.upload(view.offset_bytes + done_bytes, block)?;
            }
        }
        Ok(())
    }

    fn download(&mut self, output: Output, view: View) -> Result {
        self.outbox.send(output, view.shape, |offset_bytes, bytes| {
            self.backend.download(view.offset_bytes + offset_bytes, bytes)?;
            if self.stops_at_non_finite { check_finite(output, bytes) } else { Ok(()) }
        })
    }
}

fn place(bound: &Bound, group_offsets_bytes: &[u64], tensor: &Tensor) -> View {
    let base_bytes = match tensor.base {
        Base::Value(value) => bound.buffer(bound.program().values[value as usize].buffer).offset_bytes,
        Base::Group(group) => group_offsets_bytes[group as usize],
    };
    View { offset_bytes: base_bytes + tensor.offset_bytes, shape: tensor.shape }
}

/// Stops at the first pass that goes wrong, and not hours later with a black video.
fn check_finite(output: Output, bytes: &[u8]) -> Result {
    let is_finite = || bytes.as_chunks().0.iter().fold(true, |all, &value| all & f32::from_ne_bytes(value).is_finite());
    let what = match output {
        Output::State { state, pass } if !is_finite() => {
            let modality = if state.modality() == Modality::Video { "video" } else { "audio" };
            format!("the {modality} latents are not finite after pass {}", pass + 1)
        }
        Output::PromptEmbeds if !is_finite() => "the encoded prompt is not finite".into(),
        Output::Probes(Modality::Video) if !is_finite() => "the decoded picture is not finite".into(),
        Output::Encoded(Modality::Video) if !is_finite() => "the encoded picture is not finite".into(),
        Output::Encoded(Modality::Audio) if !is_finite() => "the encoded sound is not finite".into(),
        Output::Probes(Modality::Audio) if !is_finite() => "the decoded sound is not finite".into(),
        _ => return Ok(()),
    };
    Err(Error::failed(what).remedy("the weights are probably damaged, so download them again"))
}
