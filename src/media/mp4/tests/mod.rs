//! Whole clips, checked by ffmpeg.

mod layout;
mod streaming;
mod tags;
mod threads;

use std::f32::consts::TAU;
use std::fs::File;
use std::io::ErrorKind;
use std::path::Path;
use std::process::Command;

use tempfile::NamedTempFile;

use super::*;
use crate::testing::checks::has_ffmpeg;

fn canvas(width: u32, height: u32) -> Mp4Format {
    Mp4Format { width, height, frames_per_second: 24, sample_rate_hz: 32_000 }
}

/// Runs a program and returns its output. Any warning fails the test.
fn run(program: &str, input: &Path, arguments: &str) -> Vec<u8> {
    let output =
        Command::new(program).args(["-v", "warning", "-i"]).arg(input).args(arguments.split(' ')).output().unwrap();
    let complaints = String::from_utf8_lossy(&output.stderr);
    // Newer versions of ffmpeg complain of the option that `decoded_rgb` gives for the sake of older ones.
    let is_quiet = complaints.lines().all(|line| line.contains("chroma position directly is deprecated"));
    assert!(output.status.success() && is_quiet, "{program} {arguments}: {complaints}");
    output.stdout
}

fn assert_stream_has(clip: &Path, stream: &str, expected: &str) {
    let report = run("ffprobe", clip, &format!("-count_frames -show_streams -select_streams {stream}"));
    let report = String::from_utf8(report).unwrap();
    for field in expected.split(' ') {
        assert!(report.lines().any(|line| line == field), "no {field} in {report}");
    }
}

fn decoded_rgb(clip: &Path) -> Vec<u8> {
    // Older versions of ffmpeg ignore where the stream says its chroma lies.
    let scaler = "scale=in_h_chr_pos=0:flags=bicubic+accurate_rnd+full_chroma_int";
    run("ffmpeg", clip, &format!("-vf {scaler} -pix_fmt rgb24 -f rawvideo -"))
}

fn decoded_sound(clip: &Path) -> [Vec<f32>; 2] {
    let interleaved: Vec<f32> = bytemuck::pod_collect_to_vec(&run("ffmpeg", clip, "-f f32le -"));
    [0, 1].map(|channel| interleaved.iter().skip(channel).step_by(2).copied().collect())
}

fn writer(format: Mp4Format, quality: Quality) -> Mp4Writer {
    Mp4Writer::new(tempfile::tempfile().unwrap(), format, quality).unwrap()
}

fn filled(mut writer: Mp4Writer, frames: impl IntoIterator<Item = Vec<u8>>, sound: [&[f32]; 2]) -> Mp4Writer {
    frames.into_iter().for_each(|rgb| writer.push_frame(&rgb).unwrap());
    writer.push_sound(sound).unwrap();
    writer
}

fn finish(writer: Mp4Writer, tags: &Tags) -> NamedTempFile {
    let clip = NamedTempFile::new().unwrap();
    writer.finish(clip.as_file(), tags).unwrap();
    clip
}

fn write_clip(format: Mp4Format, frames: impl IntoIterator<Item = Vec<u8>>, sound: [&[f32]; 2]) -> NamedTempFile {
    finish(filled(writer(format, Quality::default()), frames, sound), &Tags::default())
}

/// Waves of saturated colour, which move enough that no frame can stand in for its neighbour.
fn waves(format: Mp4Format, frame: u32) -> Vec<u8> {
    let pixel = |index: u32| {
        let (x, y) = ((index % format.width + 3 * frame) as f32, (index / format.width) as f32);
        [x / 61.0, (x + y) / 83.0, y / 71.0].map(|turns| (127.5 + 127.0 * (TAU * turns).sin()) as u8)
    };
    (0..format.width * format.height).flat_map(pixel).collect()
}

fn random_bytes(count: usize, seed: u32) -> Vec<u8> {
    let mut state = u64::from(seed);
    let mut next = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (state >> 56) as u8
    };
    (0..count).map(|_| next()).collect()
}

fn noise(format: Mp4Format, frame: u32) -> Vec<u8> {
    random_bytes((3 * format.width * format.height) as usize, frame)
}

/// Random black and white pixels: noise at full contrast.
fn speckle(format: Mp4Format, frame: u32) -> Vec<u8> {
    let bytes = random_bytes((format.width * format.height) as usize, frame);
    bytes.into_iter().flat_map(|byte| [byte / 128 * 255; 3]).collect()
}

/// A rising tone, which matches itself at one lag only and is loud from the first sample to the last.
fn sweep(samples: usize, start_hz: f32) -> Vec<f32> {
    let at = |seconds: f32| 0.5 * (TAU * (start_hz + 900.0 * seconds) * seconds).cos();
    (0..samples).map(|index| at(index as f32 / 32_000.0)).collect()
}

fn mean_squared_error<T: Copy + Into<f64>>(expected: &[T], actual: &[T]) -> f64 {
    assert_eq!(expected.len(), actual.len());
    expected.iter().zip(actual).map(|(&a, &b)| (a.into() - b.into()).powi(2)).sum::<f64>() / expected.len() as f64
}

fn psnr_db(expected: &[u8], actual: &[u8]) -> f64 {
    10.0 * (255.0 * 255.0 / mean_squared_error(expected, actual)).log10()
}

fn snr_db(expected: &[f32], actual: &[f32]) -> f64 {
    let power = mean_squared_error(expected, &vec![0.0; expected.len()]);
    10.0 * (power / mean_squared_error(expected, actual)).log10()
}

/// How late `actual` is, by cross-correlation.
fn lag_samples(expected: &[f32], actual: &[f32]) -> isize {
    let correlation = |lag: isize| -> f32 {
        (4096..12_288_usize).map(|index| expected[index] * actual[index.strict_add_signed(lag)]).sum()
    };
    let scores = (-3000..3000).map(|lag| (correlation(lag), lag)).inspect(|(score, _)| assert!(score.is_finite()));
    scores.max_by(|a, b| a.0.total_cmp(&b.0)).unwrap().1
}

#[test]
fn the_picture_sets_the_length_whatever_the_sound() {
    if !has_ffmpeg() {
        return;
    }
    let format = canvas(32, 32);
    for (frames, sound_samples) in [(22, 29_600), (39, 52_000), (56, 0), (124, 400_000), (362, 482_400), (3405, 9)] {
        let sound = sweep(sound_samples, 200.0);
        let clip = write_clip(format, (0..frames).map(|frame| waves(format, frame)), [&sound, &sound]);
        assert_stream_has(clip.path(), "v", &format!("nb_read_frames={frames} avg_frame_rate=24/1 start_pts=0"));
        let samples = (frames * 4000).div_ceil(3);
        let expected = format!("profile=LC channels=2 sample_rate=32000 start_pts=0 duration_ts={samples}");
        assert_stream_has(clip.path(), "a", &expected);
    }
}

#[test]
fn the_container_and_the_stream_are_both_tagged_bt709() {
    if !has_ffmpeg() {
        return;
    }
    let format = canvas(64, 32);
    let clip = write_clip(format, (0..22).map(|frame| waves(format, frame)), [&[], &[]]);
    let bytes = std::fs::read(&clip).unwrap();
    assert!(bytes.windows(15).any(|window| window == b"colrnclx\0\x01\0\x01\0\x01\0"));

    let bare_stream = tempfile::Builder::new().suffix(".h264").tempfile().unwrap();
    std::fs::write(&bare_stream, run("ffmpeg", clip.path(), "-c:v copy -f h264 -")).unwrap();
    for file in [clip.path(), bare_stream.path()] {
        assert_stream_has(file, "v", "color_range=tv color_space=bt709 color_transfer=bt709 color_primaries=bt709");
    }
}

#[test]
fn every_frame_is_faithful_and_key_frames_are_regular() {
    if !has_ffmpeg() {
        return;
    }
    for format in [canvas(160, 96), canvas(96, 160)] {
        let frames: Vec<_> = (0..107).map(|frame| waves(format, frame)).collect();
        let clip = write_clip(format, frames.clone(), [&[], &[]]);
        let decoded = decoded_rgb(clip.path());
        assert_eq!(decoded.len(), frames.len() * frames[0].len());
        for (expected, actual) in frames.iter().zip(decoded.chunks(frames[0].len())) {
            let psnr_db = psnr_db(expected, actual);
            assert!(psnr_db > 40.0, "{psnr_db} dB");
        }
        // With its parser off, ffprobe takes the flags from the container's index.
        let flags = run("ffprobe", clip.path(), "-fflags noparse -select_streams v -show_entries packet=flags -of csv");
        let flags = String::from_utf8(flags).unwrap();
        let keys = flags.lines().enumerate().filter(|(_, flags)| flags.contains('K')).map(|(frame, _)| frame);
        assert_eq!(keys.collect::<Vec<_>>(), [0, 16, 32, 48, 64, 80, 96]);
    }
}

#[test]
fn noise_is_kept_at_every_size() {
    if !has_ffmpeg() {
        return;
    }
    for (width, height) in [(32, 32), (64, 96), (1344, 768), (3840, 32), (32, 3840)] {
        let format = canvas(width, height);
        let frames = [waves, noise, noise, speckle, speckle, waves].iter().zip(0..).map(|(draw, n)| draw(format, n));
        let frames: Vec<_> = frames.collect();
        let decoded = decoded_rgb(write_clip(format, frames.clone(), [&[], &[]]).path());
        assert_eq!(decoded.len(), frames.len() * frames[0].len());
        for (expected, actual) in frames.iter().zip(decoded.chunks(frames[0].len())) {
            // Chroma subsampling limits coloured noise to a PSNR of about 12 dB. The wrong frame would score 8 dB.
            let psnr_db = psnr_db(expected, actual);
            assert!(psnr_db > 11.0, "{width}x{height}: {psnr_db} dB");
        }
    }
}

#[test]
fn quality_recovers_at_the_key_frame_after_noise() {
    if !has_ffmpeg() {
        return;
    }
    let format = canvas(256, 256);
    let last_frame_after = |draw: fn(Mp4Format, u32) -> Vec<u8>| {
        let frames = (0..49).map(|frame| if frame == 47 { draw(format, frame) } else { waves(format, frame) });
        decoded_rgb(write_clip(format, frames, [&[], &[]]).path()).split_off(48 * 256 * 256 * 3)
    };
    assert!(last_frame_after(speckle) == last_frame_after(waves));
}

#[test]
fn each_quality_is_larger_and_more_faithful_than_the_one_below() {
    if !has_ffmpeg() {
        return;
    }
    let format = canvas(96, 64);
    let grainy = |frame| {
        let grain = random_bytes((format.width * format.height) as usize, frame).into_iter().flat_map(|byte| [byte; 3]);
        waves(format, frame).into_iter().zip(grain).map(|(level, grain)| level / 2 + grain / 32).collect()
    };
    let frames: Vec<Vec<u8>> = (0..50).map(grainy).collect();
    let results = [Quality::Low, Quality::Medium, Quality::High, Quality::Best].map(|quality| {
        let clip = finish(filled(writer(format, quality), frames.clone(), [&[], &[]]), &Tags::default());
        (clip.as_file().metadata().unwrap().len(), psnr_db(&frames.concat(), &decoded_rgb(clip.path())))
    });
    assert!(results.is_sorted_by(|a, b| a.0 < b.0 && a.1 < b.1) && results[0].1 > 30.0, "{results:?}");
}

#[test]
fn the_largest_canvases_are_encoded() {
    if !has_ffmpeg() {
        return;
    }
    for (width, height) in [(3840, 2144), (2144, 3840)] {
        let clip = write_clip(canvas(width, height), [vec![90; 3840 * 2144 * 3]], [&[], &[]]);
        assert_stream_has(clip.path(), "v", &format!("width={width} height={height} nb_read_frames=1"));
    }
}

#[test]
fn sound_is_in_sync_and_whole_at_both_ends() {
    if !has_ffmpeg() {
        return;
    }
    let format = canvas(32, 32);
    // The second length fills its last packet exactly.
    for frames in [22, 96] {
        let samples = format.samples_in(frames) as usize;
        let sound = [sweep(samples, 200.0), sweep(samples, 1500.0)];
        let clip = write_clip(format, (0..frames).map(|frame| waves(format, frame)), [&sound[0], &sound[1]]);
        for (expected, actual) in sound.iter().zip(decoded_sound(clip.path())) {
            assert_eq!(lag_samples(expected, &actual), 0);
            for span in [0..64, 0..samples, samples - 64..samples] {
                let snr_db = snr_db(&expected[span.clone()], &actual[span.clone()]);
                assert!(snr_db > 20.0, "samples {span:?}: {snr_db} dB");
            }
        }
    }
}

#[test]
fn loud_noise_and_wild_samples_decode_to_finite_sound() {
    if !has_ffmpeg() {
        return;
    }
    let format = canvas(32, 32);
    let loud: Vec<f32> = random_bytes(29_334, 1).iter().map(|&byte| if byte < 128 { -1.0 } else { 1.0 }).collect();
    let wild = [f32::NAN, f32::INFINITY, f32::MIN, f32::MIN_POSITIVE, 7.0, -3.0].repeat(loud.len() / 6);
    let clip = write_clip(format, (0..22).map(|frame| waves(format, frame)), [&loud, &wild]);
    let [left, right] = decoded_sound(clip.path());
    let snr_db = snr_db(&loud, &left[..loud.len()]);
    assert!(snr_db > 10.0, "{snr_db} dB");
    assert!(right.iter().all(|sample| sample.abs() < 2.0));
}

#[test]
fn the_same_input_gives_the_same_bytes() {
    let format = canvas(256, 160);
    let sound = sweep(32_000, 200.0);
    let [first, second] = [(); 2].map(|()| {
        let frames = [waves, waves, noise, speckle].iter().cycle().zip(0..22).map(|(draw, n)| draw(format, n));
        std::fs::read(write_clip(format, frames, [&sound, &sound])).unwrap()
    });
    assert!(first == second);
}

/// The test harness does not capture what the C++ encoder prints, so this test runs a process of its own.
#[test]
fn encoding_prints_nothing() {
    let output = Command::new(std::env::current_exe().unwrap())
        .args(["--exact", "media::mp4::tests::the_same_input_gives_the_same_bytes", "--nocapture", "--quiet"])
        .output()
        .unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stderr), "");
    let stdout = String::from_utf8_lossy(&output.stdout);
    assert!(stdout.contains("running 1 test\n.\ntest result: ok. 1 passed"), "{stdout}");
}

#[test]
fn a_bad_format_is_refused_with_its_limit() {
    let good = canvas(32, 32);
    for (format, expected) in [
        (canvas(0, 32), "--width 0 --height 32: each side must be a positive multiple of 32"),
        (canvas(64, 48), "--width 64 --height 48: each side must be a positive multiple of 32"),
        (canvas(32, 3872), "--width 32 --height 3872: the H.264 encoder takes at most 3840"),
        (canvas(2176, 2176), "2144 on the shorter; choose a smaller canvas"),
        (Mp4Format { frames_per_second: 0, ..good }, "use 1 to 60"),
        (Mp4Format { sample_rate_hz: 96_000, ..good }, "96000 Hz"),
    ] {
        let error = format.check().unwrap_err();
        assert!(
            error.kind() == crate::error::ErrorKind::BadInput && error.to_string().contains(expected),
            "{format:?}"
        );
        // An edit keeps its source's size, so the writer takes any even one.
        let is_written = Mp4Writer::new(tempfile::tempfile().unwrap(), format, Quality::High).is_ok();
        assert_eq!(is_written, format.height == 48);
    }
    let absurd = Mp4Format { width: u32::MAX, height: u32::MAX, frames_per_second: 0, sample_rate_hz: u32::MAX };
    assert_eq!(absurd.writer_bytes(), u64::MAX);
}

#[test]
fn a_wrong_frame_an_empty_clip_and_a_full_disk_are_errors() {
    let format = canvas(32, 32);
    let full_disk = || File::options().write(true).open("/dev/full").unwrap();
    let mut cramped = Mp4Writer::new(full_disk(), format, Quality::High).unwrap();
    assert_eq!(cramped.push_frame(&[0; 3071]).unwrap_err().kind(), ErrorKind::InvalidInput);
    assert_eq!(cramped.push_sound([&[0.0], &[]]).unwrap_err().kind(), ErrorKind::InvalidInput);
    assert_eq!(cramped.push_sound([&vec![0.0; 99_999]; 2]).unwrap_err().kind(), ErrorKind::StorageFull);
    assert_eq!(cramped.finish(&full_disk(), &Tags::default()).unwrap_err().kind(), ErrorKind::InvalidInput);
    // Another thread writes the frames, so its failure shows at the end, or well before that in a longer clip.
    for frames in [1, 200] {
        let mut cramped = Mp4Writer::new(full_disk(), format, Quality::High).unwrap();
        let pushed = (0..frames).try_for_each(|frame| cramped.push_frame(&noise(format, frame)));
        let result = if frames == 1 { pushed.and(cramped.into_movie().map(drop)) } else { pushed };
        assert_eq!(result.unwrap_err().kind(), ErrorKind::StorageFull);
    }
    let whole = filled(writer(format, Quality::High), [noise(format, 0)], [&[], &[]]);
    assert_eq!(whole.finish(&full_disk(), &Tags::default()).unwrap_err().kind(), ErrorKind::StorageFull);
}
