//! Streams a sound file or a clip's soundtrack as stereo, in time with the clip's frames.

use std::ops::Range;
use std::path::{Path, PathBuf};

use h3run_plan::SAMPLE_RATE_HZ;

use super::ffmpeg::Tool;
use super::resample::Resampler;
use super::streams::{FileStreams, positive};
use super::timing::{FRAMES_PER_SECOND, sound_delay_seconds};
use super::truncation::cut_short;
use crate::error::{Error, Result};

/// The most samples of one channel that are decoded or converted at once.
const BLOCK_SAMPLES: u64 = 1 << 15;
/// The most padding at the end of a sound. An AAC or MP3 encoder adds up to two packets, and not every container says
/// so. MP3's are the longer.
const PADDING_SAMPLES_MAX: u64 = 2 * 1152;

/// A sound that has been measured. It holds no samples: each read decodes the file again, from its start, because
/// seeking in a compressed sound is not exact.
#[derive(Clone, Debug)]
pub struct Sound {
    /// The length at 32 kHz.
    pub samples: u64,
    /// The length at 32 kHz, less any padding that an encoder may have put after the recording.
    pub recorded_samples: u64,
    /// Whether the file goes on past the limit that it was probed with, by more than a frame or an encoder's padding.
    pub is_cut: bool,
    /// The file's own rate.
    pub rate_hz: u32,
    /// For fingerprints: says which track it is, unless that is the file's first.
    pub conversion: Option<String>,
    path: PathBuf,
    stream_index: String,
    is_mono: bool,
    /// How long after the clip's first frame the track starts, at `rate_hz`. It is negative if the track starts first.
    delay_samples: i64,
    /// The length at `rate_hz`, the delay included.
    native_samples: u64,
}

impl Sound {
    /// Measures and checks the first `frames_max / 24` seconds. In a clip, time 0 is the first frame that is shown.
    pub fn probe(path: &Path, frames_max: u32) -> Result<Self> {
        Self::probe_if_any(path, frames_max)?.ok_or_else(|| {
            Error::bad_file(path, "it has no sound").remedy("give a sound file or a clip with a soundtrack")
        })
    }

    /// Measures the sound of a clip that may have none. A track that is empty, or over before the first frame, is no
    /// sound.
    pub fn probe_if_any(path: &Path, frames_max: u32) -> Result<Option<Self>> {
        let contents = FileStreams::of(path)?;
        let Some(stream) = contents.stream("audio") else { return Ok(None) };
        let Some(rate_hz) = positive(&stream["sample_rate"]).map(f64::ceil) else { return Ok(None) };
        let sound = Self {
            samples: 0,
            recorded_samples: 0,
            is_cut: false,
            rate_hz: rate_hz as u32,
            conversion: contents.later_track("audio"),
            path: path.to_owned(),
            stream_index: stream["index"].to_string(),
            is_mono: stream["channels"] == 1,
            delay_samples: (sound_delay_seconds(path, &contents)? * rate_hz).round() as i64,
            native_samples: 0,
        };
        // To match diffusers, the sound is cut to length before it is resampled.
        let samples_max = (f64::from(frames_max) / FRAMES_PER_SECOND * rate_hz) as u64;
        let is_padded = ["aac", "mp3"].iter().any(|name| stream["codec_name"] == *name);
        let slack_samples = ((rate_hz / FRAMES_PER_SECOND) as u64).max(if is_padded { PADDING_SAMPLES_MAX } else { 0 });

        let mut decoder = Decoder::start(&sound)?;
        let native_samples = decoder.advance(samples_max, |channels| check_finite(path, channels))?;
        if native_samples == 0 {
            return Ok(None);
        }
        let further_samples = if native_samples == samples_max { decoder.skip(slack_samples + 1)? } else { 0 };
        let is_cut = further_samples > slack_samples;
        drop(decoder);

        let stated_samples = positive(&stream["duration"])
            .map(|seconds| ((seconds * rate_hz).round() as u64).saturating_add_signed(sound.delay_samples));
        let decoded_samples = native_samples + further_samples;
        // A FLAC file has no parts of a stated size, but it counts its samples.
        let is_short = stated_samples.is_some_and(|stated| decoded_samples + slack_samples < stated);
        if contents.container() == "flac" && !is_cut && is_short {
            return Err(cut_short(path));
        }
        let recorded_samples = match stated_samples {
            _ if !is_padded || is_cut => native_samples,
            Some(stated) if contents.container().starts_with("mov,") => stated,
            _ if native_samples < samples_max => native_samples.saturating_sub(PADDING_SAMPLES_MAX),
            _ => native_samples,
        };
        let resampler = Resampler::new(sound.rate_hz, SAMPLE_RATE_HZ);
        let [samples, recorded_samples] =
            [native_samples, recorded_samples.min(native_samples)].map(|count| resampler.length(count));
        Ok(Some(Self { samples, recorded_samples, is_cut, native_samples, ..sound }))
    }

    /// The left and right channels of a range of samples at 32 kHz. Past `self.samples` they are silent.
    pub fn read(&self, samples: Range<u64>) -> Result<[Vec<f32>; 2]> {
        let mut channels = [(); 2].map(|()| Vec::with_capacity(samples.end.saturating_sub(samples.start) as usize));
        self.stream(SAMPLE_RATE_HZ, samples, |block| {
            channels.iter_mut().zip(block).for_each(|(channel, block)| channel.extend(block));
            Ok(())
        })?;
        Ok(channels)
    }

    /// Gives exactly `samples` samples from the start, at the positive rate `rate_hz`. They are silent past the part
    /// that was probed. At the file's own rate, they are the decoder's own values.
    pub fn for_each_block(&self, rate_hz: u32, samples: u64, visit: impl FnMut([&[f32]; 2]) -> Result) -> Result {
        self.stream(rate_hz, 0..samples, visit)
    }

    /// The same for any range of samples.
    pub fn stream(&self, rate_hz: u32, samples: Range<u64>, mut visit: impl FnMut([&[f32]; 2]) -> Result) -> Result {
        let resampler = Resampler::new(self.rate_hz, rate_hz);
        let audible_end = resampler.length(self.native_samples);
        // A high rate gets shorter blocks, so that their input is no longer than a block either.
        let block_samples = resampler.length(BLOCK_SAMPLES).clamp(1, BLOCK_SAMPLES);
        let mut window = Window { decoder: Decoder::start(self)?, held: 0..0, channels: Default::default() };
        for start in samples.clone().step_by(block_samples as usize) {
            let end = samples.end.min(start.saturating_add(block_samples));
            let audible = start..audible_end.clamp(start, end);
            if !audible.is_empty() {
                let inputs = resampler.inputs_of(&audible);
                window.slide_to(inputs.start.min(self.native_samples)..inputs.end.min(self.native_samples))?;
            }
            let [left, right] = window.channels.each_ref().map(|input| {
                let mut block = resampler.convert(input, window.held.start, audible.clone());
                block.resize((end - start) as usize, 0.0);
                block
            });
            // Samples near the largest float can overflow in the filter.
            check_finite(&self.path, [&left, &right])?;
            visit([&left, &right])?;
        }
        Ok(())
    }
}

fn check_finite(path: &Path, channels: [&[f32]; 2]) -> Result {
    if channels.into_iter().flatten().all(|sample| sample.is_finite()) {
        return Ok(());
    }
    Err(Error::bad_file(path, "it has samples that are infinite or not numbers").remedy("export it again"))
}

/// The part of the sound that the resampler needs for one block. It only moves forward.
struct Window<'a> {
    decoder: Decoder<'a>,
    held: Range<u64>,
    channels: [Vec<f32>; 2],
}

impl Window<'_> {
    fn slide_to(&mut self, wanted: Range<u64>) -> Result {
        let stale_samples = wanted.start.min(self.held.end) - self.held.start;
        self.channels.iter_mut().for_each(|channel| drop(channel.drain(..stale_samples as usize)));
        let mut end = self.held.end + self.decoder.skip(wanted.start.saturating_sub(self.held.end))?;
        end += self.decoder.advance(wanted.end - wanted.start.max(end), |block| {
            self.channels.iter_mut().zip(block).for_each(|(channel, block)| channel.extend(block));
            Ok(())
        })?;
        if end < wanted.end {
            return Err(self.decoder.ffmpeg.failure("its sound has become shorter since it was measured"));
        }
        self.held = wanted;
        Ok(())
    }
}

/// The sound at the file's own rate, from time 0.
struct Decoder<'a> {
    ffmpeg: Tool<'a>,
    channel_count: usize,
    /// The silence that is still due before a late track starts.
    silent_samples: u64,
}

impl<'a> Decoder<'a> {
    fn start(sound: &'a Sound) -> Result<Self> {
        // Mono is read as mono and duplicated here, because ffmpeg would lower it by 3 dB.
        let channel_count = if sound.is_mono { 1 } else { 2 };
        // `rematrix_maxval` keeps a downmix of surround sound within full scale. `async=1` fills a gap in the
        // timestamps with silence and trims an overlap, once the sound is `min_hard_comp` seconds out of step. It never
        // stretches the sound.
        let filter = format!("aresample=rematrix_maxval=1:async=1:min_hard_comp={}", FRAMES_PER_SECOND.recip());
        let (index, rate_hz) = (&sound.stream_index, sound.rate_hz);
        let options = format!("-map 0:{index} -af {filter} -ac {channel_count} -ar {rate_hz} -f f32le pipe:1");
        let ffmpeg = Tool::start("ffmpeg", "-nostdin", &sound.path, &options)?;
        let mut decoder = Self { ffmpeg, channel_count, silent_samples: 0 };
        decoder.skip(sound.delay_samples.min(0).unsigned_abs())?;
        decoder.silent_samples = sound.delay_samples.max(0).unsigned_abs();
        Ok(decoder)
    }

    /// Passes the next `samples` to `visit` in blocks. Returns how many there were, which is fewer only at the end.
    fn advance(&mut self, samples: u64, mut visit: impl FnMut([&[f32]; 2]) -> Result) -> Result<u64> {
        let instant_bytes = self.channel_count * size_of::<f32>();
        let (mut done, mut bytes) = (0, Vec::new());
        while done < samples {
            let wanted = BLOCK_SAMPLES.min(samples - done);
            let silent = wanted.min(self.silent_samples);
            self.silent_samples -= silent;
            bytes.clear();
            bytes.resize(silent as usize * instant_bytes, 0);
            self.ffmpeg.read_up_to((wanted - silent) * instant_bytes as u64, &mut bytes)?;
            let instants = bytes.as_chunks().0.chunks_exact(self.channel_count);
            let [left, right] = [0, self.channel_count - 1]
                .map(|channel| Vec::from_iter(instants.clone().map(|at| f32::from_le_bytes(at[channel]))));
            visit([&left, &right])?;
            done += left.len() as u64;
            if (left.len() as u64) < wanted {
                break;
            }
        }
        Ok(done)
    }

    fn skip(&mut self, samples: u64) -> Result<u64> {
        self.advance(samples, |_| Ok(()))
    }
}
