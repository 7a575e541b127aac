//! Draws and writes a shot's previews on a thread of its own.
//!
//! If that falls behind, it skips to the latest pass, so a slow disk or a stopped terminal cannot hold up the run.

use super::colours::{ColourSums, ColourTable};
use super::fit::{ColourSampler, Colours, by_cell};
use crate::error::Result;
use crate::events::{EventSink, JobEvent, emit};
use crate::media::footage::{Filter, Picture};
use crate::media::lossless::write_png;
use crate::runtime::executor::Sink;
use crate::runtime::sync::Monitor;
use crate::store::files::PendingFile;
use h3run_plan::{LATENT_PIXELS, Model, Output, PREVIEW_FRAMES_MAX, Request};
use std::path::PathBuf;
use std::sync::Arc;
use std::thread::JoinHandle;

/// The strip's frames have half the canvas's width and height.
const SHRINK: u32 = 2;

/// The host memory for previews. The light decoder's frames are held three times: as they arrive, as they wait and as
/// they are drawn. Previews of latents are so small that they fit within what the MP4's encoder will use later.
pub fn host_bytes(model: &Model, request: &Request) -> u64 {
    let strip_bytes = u64::from(PREVIEW_FRAMES_MAX) * 3 * u64::from(request.width * request.height);
    if model.variant.has_light_preview { 3 * strip_bytes } else { 0 }
}

#[derive(Default)]
struct Mailbox {
    /// A pass, and what the program sent for it.
    latest: Option<(u32, Vec<u8>)>,
    is_closed: bool,
}

pub struct Previewer {
    request: Request,
    channels: u32,
    arriving: Vec<u8>,
    whole_bytes: usize,
    mailbox: Arc<Monitor<Mailbox>>,
    thread: Option<JoinHandle<()>>,
    /// The sums of colours. After the last pass they move into `sampler`, which adds the decoded frames to them.
    sums: Option<ColourSums>,
    sampler: Option<ColourSampler>,
}

impl Previewer {
    /// Starts the thread. There are no `colours` if the light decoder makes the frames.
    pub fn start(model: &Model, request: &Request, colours: Option<&Colours>, path: Option<PathBuf>) -> Self {
        let (channels, sums) = (model.vae.latent_channels, colours.map(|colours| colours.sums.clone()));
        let (pixels, mailbox) = (request.width * request.height, Arc::new(Monitor::new(Mailbox::default())));
        let frame_bytes = if sums.is_some() { 4 * channels * (pixels / LATENT_PIXELS.pow(2)) } else { 3 * pixels };
        let painter = Painter { request: request.clone(), channels, table: sums.as_ref().map(ColourSums::solve), path };
        let (inbox, events) = (mailbox.clone(), EventSink::of_this_thread());
        let thread = std::thread::spawn(move || {
            let _attached = events.attach();
            let next = |mail: &mut Mailbox| mail.latest.take().map(Some).or(mail.is_closed.then_some(None));
            while let Some((pass, bytes)) = inbox.wait_for(next) {
                painter.show(pass, &bytes);
            }
        });
        let (request, whole_bytes) = (request.clone(), request.preview_latents().count() * frame_bytes as usize);
        Self {
            request,
            channels,
            arriving: Vec::new(),
            whole_bytes,
            mailbox,
            thread: Some(thread),
            sums,
            sampler: None,
        }
    }

    /// Waits for the last preview, and adds what the decoded frames have taught to `colours`.
    pub fn finish(mut self, colours: Option<&mut Colours>) {
        if let (Some(colours), Some(sampler)) = (colours, self.sampler.take()) {
            colours.update(sampler);
        }
        self.close();
        _ = self.thread.take().map(JoinHandle::join);
    }

    fn close(&self) {
        self.mailbox.update(|mail| mail.is_closed = true);
    }
}

/// A run that fails does not wait for its preview.
impl Drop for Previewer {
    fn drop(&mut self) {
        self.close();
    }
}

impl Sink for Previewer {
    fn accept(&mut self, output: Output, bytes: &[u8]) -> Result {
        let Output::Preview { pass } = output else {
            return self.sampler.as_mut().map_or(Ok(()), |sampler| sampler.accept(output, bytes));
        };
        self.arriving.reserve_exact(self.whole_bytes - self.arriving.len());
        self.arriving.extend_from_slice(bytes);
        if self.arriving.len() == self.whole_bytes {
            let whole = std::mem::take(&mut self.arriving);
            if pass + 1 == self.request.schedule.passes()
                && let Some(sums) = self.sums.take()
            {
                let rows = bytemuck::pod_collect_to_vec(&whole);
                self.sampler = Some(ColourSampler::new(sums, &self.request, self.channels, &rows));
            }
            self.mailbox.update(|mail| mail.latest = Some((pass, whole)));
        }
        Ok(())
    }
}

struct Painter {
    request: Request,
    channels: u32,
    table: Option<ColourTable>,
    path: Option<PathBuf>,
}

impl Painter {
    fn show(&self, pass: u32, bytes: &[u8]) {
        let strip = self.strip(bytes);
        let write = |path| {
            let file = PendingFile::of_own(path)?;
            file.attempt(|file| write_png(file, &strip))?;
            file.commit()
        };
        if let Some(path) = &self.path
            && let Err(problem) = &write(path)
        {
            emit(JobEvent::PreviewFailed { problem });
        }
        let (passes_done, passes) = (pass + 1, self.request.schedule.passes());
        let scaled = &|size| strip.resized(size, Filter::Bicubic).rgb;
        emit(JobEvent::Previewed { passes_done, passes, path: self.path.as_deref(), size: strip.size, scaled });
    }

    fn strip(&self, bytes: &[u8]) -> Picture {
        let (canvas, count) = (self.request.canvas(), self.request.preview_latents().count());
        let shrunk = |size, rgb| Picture { size, rgb }.resized(canvas.map(|side| side / SHRINK), Filter::Bicubic).rgb;
        let frames: Vec<Vec<u8>> = match &self.table {
            None => bytes.chunks(bytes.len() / count).map(|rgb| shrunk(canvas, rgb.into())).collect(),
            Some(table) => {
                let frames = by_cell(&bytemuck::pod_collect_to_vec(bytes), &self.request, self.channels);
                frames.iter().map(|frame| shrunk(canvas.map(|side| side / LATENT_PIXELS), table.paint(frame))).collect()
            }
        };
        let [width, height] = canvas.map(|side| side / SHRINK);
        let line = |y: usize| frames.iter().flat_map(move |rgb| &rgb[y * 3 * width as usize..][..3 * width as usize]);
        Picture { size: [count as u32 * width, height], rgb: (0..height as usize).flat_map(line).copied().collect() }
    }
}
