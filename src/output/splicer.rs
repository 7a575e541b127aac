//! Writes the frames of an edited clip: its own, with the decoded ones blended in where they were redone.

use super::movie::Movie;
use crate::error::{Error, Result};
use crate::media::MaskWeights;
use crate::media::footage::{Filter, OwnFrames, Picture};
use crate::request::Timeline;
use crate::request::edit::{ClipSplice, Span};
use h3run_plan::FRAMES_PER_SECOND;

/// How long the picture takes to pass from the source to what is redone, and back. The blend lies inside the span.
const BLEND_SECONDS: f64 = 0.125;
/// The tolerance within which a frame counts as beginning at a span's edge.
const ROUNDING_SECONDS: f64 = 1e-4;

pub struct Splicer<'a> {
    timeline: &'a Timeline,
    splice: &'a ClipSplice,
    source: OwnFrames<'a>,
    mask: Option<MaskWeights<'a>>,
    /// The index of the next frame to write, among the source's own.
    next: usize,
}

impl<'a> Splicer<'a> {
    pub fn new(timeline: &'a Timeline, splice: &'a ClipSplice) -> Result<Self> {
        let source = splice.clip.picture.own_frames(0..splice.times.frames())?;
        let mask = splice.mask.as_ref().map(|mask| mask.weights(splice.size)).transpose()?;
        Ok(Self { timeline, splice, source, mask, next: 0 })
    }

    /// Writes frames until one needs a decoded frame that has yet to come. `on_frame` is called before each.
    pub fn advance(&mut self, movie: &mut Movie, on_frame: impl Fn() -> Result) -> Result {
        let (Some(video), Some(held)) = (&mut movie.video, &mut movie.held) else {
            return Err(Error::unexpected("a splice with no video"));
        };
        let ClipSplice { times, size, spans, redoes_picture, .. } = self.splice;
        while self.next < times.frames() {
            on_frame()?;
            let [start, end] = [self.next, self.next + 1].map(|frame| times.seconds_before(frame));
            let holds = |span: &&Span| (span.seconds[0]..span.seconds[1]).contains(&(start + ROUNDING_SECONDS));
            let mut redone = None;
            if *redoes_picture && let Some(span) = spans.iter().find(holds) {
                let nearest = (start * f64::from(FRAMES_PER_SECOND)).round() as u32;
                let frame = nearest.min(self.timeline.scenes[span.scene].frames.end - 1);
                let Some(decoded) = video.attempt(|_| held.get(span.scene, frame))? else { break };
                redone = Some((
                    decoded.resized(*size, Filter::Lanczos),
                    share_of(span, self.splice.joins_of(span), [start, end]),
                ));
            }
            let own = self.source.get(self.next)?;
            let mut frame = if own.size == *size { own.clone() } else { self.splice.fit.apply(own, *size) };
            if let Some((decoded, share)) = redone {
                let weights = self.mask.as_mut().map(|mask| mask.at(start)).transpose()?;
                blend(&mut frame, &decoded, share, weights);
            }
            video.push_frame(&frame.rgb)?;
            self.next += 1;
        }
        held.clear();
        Ok(())
    }
}

/// The decoded picture's weight, from 0 to 1, in the frame that is shown from `start` to `end`.
fn share_of(span: &Span, joins: [bool; 2], [start, end]: [f64; 2]) -> f32 {
    let [from, to] = span.seconds;
    let since_join = if joins[0] { end - from } else { f64::MAX };
    let until_join = if joins[1] { to - start } else { f64::MAX };
    (since_join.min(until_join) / BLEND_SECONDS.min((to - from) / 2.0)).min(1.0) as f32
}

fn blend(frame: &mut Picture, redone: &Picture, share: f32, weights: Option<&[u8]>) {
    for (index, (old, new)) in frame.rgb.iter_mut().zip(&redone.rgb).enumerate() {
        let share = weights.map_or(share, |weights| share * f32::from(weights[index / 3]) / f32::from(u8::MAX));
        *old = (f32::from(*old) + (f32::from(*new) - f32::from(*old)) * share + 0.5) as u8;
    }
}
