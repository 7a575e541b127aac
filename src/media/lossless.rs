//! Frames as PNG and sound as WAV, for editors.

use std::fs::File;
use std::io::{self, BufWriter, ErrorKind, Write};

use image::codecs::png::{CompressionType, FilterType, PngEncoder};
use image::{ExtendedColorType, ImageEncoder};

use super::footage::Picture;

/// The longest sound that WAV's 32-bit sizes allow, with room for the header. It is 4.6 hours at 32 kHz.
const WAV_SAMPLES_MAX: u64 = (u32::MAX as u64 - 1024) / size_of::<[f32; 2]>() as u64;

/// Writes 8-bit RGB, compressed for speed rather than size.
pub fn write_png(mut file: impl Write, picture: &Picture) -> io::Result<()> {
    let Picture { size: [width, height], rgb } = picture;
    if rgb.len() as u128 != 3 * u128::from(*width) * u128::from(*height) {
        return Err(invalid_input(format!("{} bytes are not a {width}x{height} picture", rgb.len())));
    }
    // Given the file itself, the encoder would ignore a failure to write the last chunk.
    let mut png = Vec::new();
    PngEncoder::new_with_quality(&mut png, CompressionType::Fast, FilterType::Adaptive)
        .write_image(rgb, *width, *height, ExtendedColorType::Rgb8)
        .map_err(io::Error::other)?;
    file.write_all(&png)?;
    file.flush()
}

/// Writes stereo in 32-bit floats, as they come. The file is whole only once `finish` has succeeded.
pub struct WavWriter {
    wav: hound::WavWriter<BufWriter<File>>,
    samples: u64,
}

impl WavWriter {
    /// Begins a WAV in `file`, which must be empty.
    pub fn new(file: File, sample_rate_hz: u32) -> io::Result<Self> {
        // The header also states the bytes per second.
        if !(1..=u32::MAX / size_of::<[f32; 2]>() as u32).contains(&sample_rate_hz) {
            return Err(invalid_input(format!("a WAV file cannot hold sound at {sample_rate_hz} Hz")));
        }
        let sample_format = hound::SampleFormat::Float;
        let spec = hound::WavSpec { channels: 2, sample_rate: sample_rate_hz, bits_per_sample: 32, sample_format };
        Ok(Self { wav: hound::WavWriter::new(BufWriter::new(file), spec).map_err(io_error)?, samples: 0 })
    }

    /// Adds as many samples to the left channel as to the right. They are not clipped.
    pub fn push(&mut self, [left, right]: [&[f32]; 2]) -> io::Result<()> {
        if left.len() != right.len() {
            return Err(invalid_input(format!(
                "one channel has {} samples, and the other {}",
                left.len(),
                right.len()
            )));
        }
        self.samples += left.len() as u64;
        if self.samples > WAV_SAMPLES_MAX {
            return Err(io::Error::new(ErrorKind::FileTooLarge, "the sound is too long for a WAV file's 4 GiB"));
        }
        let mut interleaved = left.iter().zip(right).flat_map(|(&left, &right)| [left, right]);
        interleaved.try_for_each(|sample| self.wav.write_sample(sample)).map_err(io_error)
    }

    pub fn finish(self) -> io::Result<()> {
        self.wav.finalize().map_err(io_error)
    }
}

fn io_error(error: hound::Error) -> io::Error {
    match error {
        hound::Error::IoError(error) => error,
        other => io::Error::other(other),
    }
}

fn invalid_input(problem: String) -> io::Error {
    io::Error::new(ErrorKind::InvalidInput, problem)
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use tempfile::NamedTempFile;

    use super::*;
    use crate::testing::checks::has_ffmpeg;

    /// What a program prints about a file. Any warning fails the test.
    fn run(program: &str, file: &NamedTempFile, options: &str) -> Vec<u8> {
        let mut command = Command::new(program);
        let output = command.args(["-v", "warning", "-i"]).arg(file.path()).args(options.split(' ')).output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{}", String::from_utf8_lossy(&output.stderr));
        output.stdout
    }

    #[test]
    fn a_png_keeps_every_pixel() {
        let picture = Picture { size: [7, 5], rgb: (0..105_u32).map(|index| (index * index * 37) as u8).collect() };
        let file = NamedTempFile::new().unwrap();
        write_png(file.as_file(), &picture).unwrap();
        assert_eq!(Picture::read(file.path()).unwrap().0, picture);
        if has_ffmpeg() {
            assert_eq!(run("ffmpeg", &file, "-f rawvideo -"), picture.rgb);
        }
    }

    #[test]
    fn a_png_with_wrong_pixels_or_without_its_last_byte_is_an_error() {
        let picture = Picture { size: [2, 1], rgb: vec![9; 6] };
        let mut whole = Vec::new();
        write_png(&mut whole, &picture).unwrap();
        assert_eq!(write_png(&mut whole[1..], &picture).unwrap_err().kind(), ErrorKind::WriteZero);
        let error = write_png(io::sink(), &Picture { size: [2, 2], ..picture }).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
    }

    #[test]
    fn a_wav_keeps_every_sample() {
        if !has_ffmpeg() {
            return;
        }
        let pairs: Vec<[f32; 2]> = (0..9000).map(|index| [(index as f32).sin() * 1.5, index as f32 * 1e-9]).collect();
        let file = NamedTempFile::new().unwrap();
        let mut writer = WavWriter::new(file.reopen().unwrap(), 44_100).unwrap();
        for block in pairs.chunks(777) {
            let [left, right] = [0, 1].map(|channel| Vec::from_iter(block.iter().map(|pair| pair[channel])));
            writer.push([&left, &right]).unwrap();
        }
        writer.finish().unwrap();
        let entries = "-show_entries stream=codec_name,sample_rate,channel_layout,duration_ts -of csv";
        assert_eq!(String::from_utf8(run("ffprobe", &file, entries)).unwrap(), "stream,pcm_f32le,44100,stereo,9000\n");
        assert!(run("ffmpeg", &file, "-f f32le -") == bytemuck::cast_slice::<_, u8>(&pairs));
    }

    #[test]
    fn what_a_wav_cannot_hold_and_a_full_disk_are_errors() {
        let full_disk = || File::options().write(true).open("/dev/full").unwrap();
        for rate_hz in [0, u32::MAX] {
            assert_eq!(WavWriter::new(full_disk(), rate_hz).err().unwrap().kind(), ErrorKind::InvalidInput);
        }
        let mut writer = WavWriter::new(full_disk(), 32_000).unwrap();
        assert_eq!(writer.push([&[0.0], &[]]).unwrap_err().kind(), ErrorKind::InvalidInput);
        writer.samples = WAV_SAMPLES_MAX - 1;
        writer.push([&[0.0]; 2]).unwrap();
        assert_eq!(writer.push([&[0.0]; 2]).unwrap_err().kind(), ErrorKind::FileTooLarge);
        assert_eq!(writer.finish().unwrap_err().kind(), ErrorKind::StorageFull);
    }
}
