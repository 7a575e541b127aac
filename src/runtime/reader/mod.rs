//! Fills the arena with weights ahead of the executor.
//!
//! Each thread takes the next pieces, reads them into its own staging memory, waits until their slot is free, and
//! sends them. So several large reads are in flight, and the disk works even while no slot is free.

mod convert;
mod files;
mod identity;
mod pieces;
#[cfg(test)]
mod tests;

pub use convert::Conversion;
pub use files::{ByteSource, Files, Io};
pub use identity::FileIdentity;
pub use pieces::{Piece, WeightPieces};

use crate::error::{Error, Result};
use crate::runtime::backend::Uploader;
use crate::runtime::sync::{Monitor, OnExit};
use h3run_plan::{Load, StageLoads};
use pieces::READ_BYTES;
use std::io::ErrorKind;
use std::ops::Range;
use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

pub const THREADS: usize = 4;
/// A direct read's offset, length and address must be multiples of this.
const ALIGNMENT_BYTES: usize = 4096;
/// A read is extended to an aligned offset at each end, so it needs a little extra room.
pub const THREAD_STAGING_BYTES: usize = READ_BYTES + 2 * ALIGNMENT_BYTES;
/// A piece whose type changes is read into the front of the staging memory, and converted into the part from here on.
const CONVERTED_START: usize = THREAD_STAGING_BYTES - READ_BYTES / 2;

/// A stage, and how many of its `Release` ops have finished.
type Position = (usize, usize);

struct State {
    /// The load and the piece that the next idle thread takes.
    next: (usize, usize),
    /// `None` until the first stage begins.
    position: Option<Position>,
    /// For each load, how many of its pieces have not arrived.
    pieces_missing: Vec<usize>,
    /// For each stage, how much has been read.
    read_bytes: Vec<u64>,
    /// Why the threads should end.
    end: Option<Error>,
}

pub struct Reader<'a> {
    source: &'a dyn ByteSource,
    weights: &'a WeightPieces,
    /// The loads of all stages in order, each with the index of its stage.
    loads: Vec<(usize, Load)>,
    first_load_of_stage: Vec<usize>,
    /// For each group, its first load. Only that one's values are checked.
    first_load_of_group: Vec<usize>,
    state: Monitor<State>,
}

impl<'a> Reader<'a> {
    pub fn new(source: &'a dyn ByteSource, weights: &'a WeightPieces, stages: &[StageLoads]) -> Self {
        let (mut loads, mut first_load_of_stage, mut pieces_missing) = (Vec::new(), Vec::new(), Vec::new());
        for (stage, own) in stages.iter().enumerate() {
            first_load_of_stage.push(loads.len());
            for (index, &load) in own.loads.iter().enumerate() {
                loads.push((stage, load));
                let is_filled = own.filled.contains(&index);
                pieces_missing.push(if is_filled { 0 } else { weights.groups[load.group as usize].len() });
            }
        }
        let mut first_load_of_group = vec![0; weights.groups.len()];
        for (index, (_, load)) in loads.iter().enumerate().rev() {
            first_load_of_group[load.group as usize] = index;
        }
        let state =
            State { next: (0, 0), position: None, pieces_missing, read_bytes: vec![0; stages.len()], end: None };
        Self { source, weights, loads, first_load_of_stage, first_load_of_group, state: Monitor::new(state) }
    }

    /// Runs `consumer` once a thread for each uploader has started, and ends the threads when it returns.
    pub fn serve<R>(&self, uploaders: &mut [Box<dyn Uploader>], consumer: impl FnOnce() -> Result<R>) -> Result<R> {
        let started = Barrier::new(uploaders.len() + 1);
        thread::scope(|scope| {
            let _stop = OnExit(|| self.end(Error::interrupted()));
            for uploader in uploaders {
                scope.spawn(|| {
                    let _stop = OnExit(|| self.end(Error::failed("a reader thread ended early")));
                    // A name is only a convenience in `top` and in profiles.
                    _ = rustix::thread::set_name(c"h3run-reader");
                    started.wait();
                    let Err(error) = self.work(uploader.as_mut());
                    self.end(error);
                });
            }
            started.wait();
            consumer()
        })
    }

    /// Reports how far the device has got, which lets loads into the slots that are now free. Reporting a new stage
    /// also says that the previous stage has finished.
    pub fn advance(&self, position: Position) {
        self.state.update(|state| state.position = Some(position));
    }

    pub fn has_arrived(&self, stage: usize, load: usize) -> bool {
        self.state.lock().pieces_missing[self.first_load_of_stage[stage] + load] == 0
    }

    pub fn wait_for(&self, stage: usize, load: usize, stop: &AtomicBool) -> Result {
        self.state.wait_for(|state| match &state.end {
            _ if state.pieces_missing[self.first_load_of_stage[stage] + load] == 0 => Some(Ok(())),
            Some(error) => Some(Err(error.clone())),
            None => stop.load(Relaxed).then(|| Err(Error::interrupted())),
        })
    }

    pub fn read_bytes(&self, stage: usize) -> u64 {
        self.state.lock().read_bytes[stage]
    }

    fn end(&self, reason: Error) {
        self.state.update(|state| _ = state.end.get_or_insert(reason));
    }

    /// Waits until `attempt` returns `Some`, unless the threads are told to end.
    fn unless_ended<R>(&self, mut attempt: impl FnMut(&mut State) -> Option<R>) -> Result<R> {
        self.state.wait_for(
            |state| if state.end.is_some() { Some(Err(Error::interrupted())) } else { attempt(state).map(Ok) },
        )
    }

    fn work(&self, uploader: &mut dyn Uploader) -> Result<std::convert::Infallible> {
        loop {
            let (index, pieces) = self.unless_ended(|state| self.take_next(state))?;
            let (stage, load) = self.loads[index];
            let bytes = pieces.iter().map(|piece| piece.bytes).sum();
            let is_first = self.first_load_of_group[load.group as usize] == index;
            let [mut values, mut scales] = self.stage(&Piece { bytes, ..pieces[0] }, is_first, uploader.staging())?;
            self.unless_ended(|state| (state.position >= Some((stage, load.after_releases))).then_some(()))?;
            for piece in pieces {
                let mut send = |start: &mut usize, bytes: usize, target_offset_bytes: u64| {
                    *start += bytes;
                    uploader.send(*start - bytes..*start, load.offset_bytes + target_offset_bytes)
                };
                send(&mut values, piece.elements() * piece.conversion.to.bytes() as usize, piece.target_offset_bytes)?;
                if let Some(rows) = piece.quantise_on_load {
                    send(&mut scales, piece.elements() / rows.cols as usize * 4, rows.scales_offset_bytes)?;
                }
            }
            self.state.update(|state| {
                state.pieces_missing[index] -= pieces.len();
                state.read_bytes[stage] += bytes as u64;
            });
        }
    }

    fn take_next(&self, state: &mut State) -> Option<(usize, &'a [Piece])> {
        while state.pieces_missing.get(state.next.0) == Some(&0) {
            state.next = (state.next.0 + 1, 0);
        }
        let (load, first) = state.next;
        let all = &self.weights.groups[self.loads.get(load)?.1.group as usize];
        let pieces = pieces::one_read(&all[first..]);
        state.next = if first + pieces.len() < all.len() { (load, first + pieces.len()) } else { (load + 1, 0) };
        Some((load, pieces))
    }

    /// Reads and converts a piece. Returns the offsets in `staging` of its values and of any scales.
    fn stage(&self, piece: &Piece, checks_values: bool, staging: &mut [u8]) -> Result<[usize; 2]> {
        let wanted = self.read(piece, staging)?;
        if let Some(identity) = piece.file.and_then(|file| self.weights.identities.get(file)) {
            identity.check()?;
        }
        // Some kernels would hide a NaN or an infinity, as a clamp or a conversion to bytes does.
        let is_damaged = checks_values && !convert::is_finite(piece.conversion.from, &staging[wanted.clone()]);
        if is_damaged && let Some(file) = piece.file {
            let error = Error::failed("some of its weights are not finite").at(self.weights.files[file].display());
            return Err(error.remedy("it is probably damaged, so download it again"));
        }
        if piece.factor != 1.0 {
            convert::multiply(piece.conversion.from, &mut staging[wanted.clone()], piece.factor);
        }
        if piece.swaps_nibbles {
            staging[wanted.clone()].iter_mut().for_each(|byte| *byte = byte.rotate_left(4));
        }
        if piece.is_in_place() {
            return Ok([wanted.start, 0]);
        }
        let (read, converted) = staging.split_at_mut(CONVERTED_START);
        match (piece.quantise_on_load, piece.untiled_cols) {
            (Some(rows), _) => piece.conversion.quantise(rows, &read[wanted], converted.split_at_mut(piece.elements())),
            (None, Some(cols)) => convert::tile_block_scales(&read[wanted], cols as usize, converted),
            (None, None) => _ = piece.conversion.apply(&read[wanted], converted),
        }
        Ok([CONVERTED_START, CONVERTED_START + piece.elements()])
    }

    fn read(&self, piece: &Piece, staging: &mut [u8]) -> Result<Range<usize>> {
        let Some(file) = piece.file else {
            staging[..piece.bytes].copy_from_slice(&self.weights.tables[piece.offset_bytes as usize..][..piece.bytes]);
            return Ok(0..piece.bytes);
        };
        let lead = piece.offset_bytes as usize % ALIGNMENT_BYTES;
        let (start, wanted) = (piece.offset_bytes - lead as u64, lead..lead + piece.bytes);
        let (mut filled, path) = (0, || &self.weights.files[file]);
        while filled < wanted.end {
            let rest = &mut staging[filled..wanted.end.next_multiple_of(ALIGNMENT_BYTES)];
            match self.source.read_at(file, rest, start + filled as u64) {
                Ok(0) => {
                    let error = Error::bad_file(path(), "it has become shorter since the run began");
                    return Err(error.remedy("download it again"));
                }
                Ok(count) => filled += count,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => {
                    let error = Error::bad_file(path(), "reading failed").caused_by(error);
                    return Err(error.remedy("check the disk, or try another --io"));
                }
            }
        }
        Ok(wanted)
    }
}
