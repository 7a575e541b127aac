//! One group of pictures in H.264, at constant quality: one frame in and one frame out.

use std::io;

use openh264::OpenH264API;
use openh264::encoder::{self, EncodedBitStream, FrameRate, FrameType, QpRange, RateControlMode, VuiConfig};

use super::colour::Yuv420;
use super::format::Quality;

/// How far the QP is raised to try a frame again. openh264 fails on a frame that needs more than about a byte per
/// pixel, as noise does at a fine quantiser. The higher QP stays in use to the end of the group.
const QUANTISER_STEP: u8 = 6;
const QUANTISER_MAX: u8 = 51;

const SEQUENCE_PARAMETERS_UNIT: u8 = 7;
const PICTURE_PARAMETERS_UNIT: u8 = 8;

pub struct EncodedFrame {
    /// NAL units, each preceded by its length in four bytes.
    pub sample: Vec<u8>,
    pub info: FrameInfo,
}

/// What the container's index needs to know of a frame.
pub struct FrameInfo {
    pub is_key: bool,
    /// The parameter sets, which only key frames have. They do not depend on the quantiser, so one pair serves the
    /// whole clip.
    pub sequence_parameters: Vec<u8>,
    pub picture_parameters: Vec<u8>,
}

/// The encoder of one group of frames. Its first frame is a key frame, and nothing that it makes depends on another
/// group.
pub struct Encoder {
    frames_per_second: u32,
    quality: Quality,
    /// The number of the next frame, in the whole clip.
    frame: u32,
    /// The library's encoder. It cannot change its quantiser or be used after a failure, so a failure starts a new one.
    running: Option<encoder::Encoder>,
    quantiser: u8,
}

/// The QP that a group starts with. openh264 takes none below 12, so the best quality gains on that by having only key
/// frames.
fn finest_quantiser(quality: Quality) -> u8 {
    match quality {
        Quality::Low => 28,
        Quality::Medium => 20,
        Quality::High | Quality::Best => 12,
    }
}

impl Encoder {
    pub fn new(frames_per_second: u32, quality: Quality, first_frame: u32) -> Self {
        Self { frames_per_second, quality, frame: first_frame, running: None, quantiser: finest_quantiser(quality) }
    }

    /// A bound on the memory of an encoder and of the frame that it returns. On noise, the resident peak was 6.7 MiB
    /// at 32x32, 17.9 MiB at 1344x768 and 92.9 MiB at 3840x2144.
    pub fn bytes_for(pixels: u64) -> u64 {
        pixels.saturating_mul(12).saturating_add(7 << 20)
    }

    pub fn encode(&mut self, picture: &Yuv420) -> io::Result<EncodedFrame> {
        loop {
            match self.attempt(picture) {
                Ok(frame) => {
                    self.frame += 1;
                    return Ok(frame);
                }
                Err(_) if self.quantiser < QUANTISER_MAX => {
                    self.quantiser = QUANTISER_MAX.min(self.quantiser + QUANTISER_STEP)
                }
                Err(cause) => {
                    return Err(io::Error::other(format!("H.264 failed on frame {}: {cause}", self.frame)));
                }
            }
        }
    }

    fn attempt(&mut self, picture: &Yuv420) -> Result<EncodedFrame, openh264::Error> {
        let mut encoder = match self.running.take() {
            Some(encoder) => encoder,
            None => self.start(picture)?,
        };
        let frame = repackage(&encoder.encode(&picture.planes())?)?;
        if self.quality == Quality::Best {
            encoder.force_intra_frame();
        }
        self.running = Some(encoder);
        Ok(frame)
    }

    fn start(&self, picture: &Yuv420) -> Result<encoder::Encoder, openh264::Error> {
        // `Bufferbased` is the only mode that obeys the QP range and prints no warning when frame skipping is off.
        let config = encoder::EncoderConfig::new()
            .rate_control_mode(RateControlMode::Bufferbased)
            .qp(QpRange::new(self.quantiser, self.quantiser))
            .skip_frames(false)
            .scene_change_detect(false)
            .background_detection(false)
            .max_frame_rate(FrameRate::from_hz(self.frames_per_second as f32))
            .num_threads(1)
            .vui(VuiConfig::bt709());
        let mut encoder = encoder::Encoder::with_api_config(OpenH264API::from_source(), config)?;
        // Adjacent key frames must differ in idr_pic_id, and every new encoder counts from the same value. So on odd
        // frames, a key frame is encoded and thrown away to advance the count.
        if !self.frame.is_multiple_of(2) {
            encoder.encode(&picture.planes())?;
            encoder.force_intra_frame();
        }
        Ok(encoder)
    }
}

/// Converts from Annex B to MP4's form: lengths replace the start codes, and the parameter sets are kept apart.
fn repackage(stream: &EncodedBitStream) -> Result<EncodedFrame, openh264::Error> {
    let (mut sample, mut sequence_parameters, mut picture_parameters) = (Vec::new(), Vec::new(), Vec::new());
    for layer in (0..stream.num_layers()).filter_map(|index| stream.layer(index)) {
        for with_start_code in (0..layer.nal_count()).filter_map(|index| layer.nal_unit(index)) {
            let Some(unit @ [header, ..]) = with_start_code.strip_prefix(&[0, 0, 0, 1]) else {
                return Err(openh264::Error::msg("a unit has no start code"));
            };
            match header & 0x1f {
                SEQUENCE_PARAMETERS_UNIT => sequence_parameters = unit.to_vec(),
                PICTURE_PARAMETERS_UNIT => picture_parameters = unit.to_vec(),
                _ => {
                    sample.extend((unit.len() as u32).to_be_bytes());
                    sample.extend(unit);
                }
            }
        }
    }
    if sample.is_empty() {
        return Err(openh264::Error::msg("the frame was skipped"));
    }
    let is_key = stream.frame_type() == FrameType::IDR;
    Ok(EncodedFrame { sample, info: FrameInfo { is_key, sequence_parameters, picture_parameters } })
}
