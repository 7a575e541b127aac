//! Groups of pictures that are encoded side by side.

use std::thread;

use super::*;

fn writer_on(cores: usize, format: Mp4Format, quality: Quality) -> Mp4Writer {
    Mp4Writer::on_cores(tempfile::tempfile().unwrap(), format, quality, cores).unwrap()
}

#[test]
fn the_number_of_cores_does_not_change_the_bytes() {
    let (format, sound) = (canvas(64, 64), sweep(40_000, 200.0));
    // Speckle makes an encoder start again, here on both sides of a group's end and on an odd frame.
    let draw = |frame| if [15, 16, 37].contains(&frame) { speckle(format, frame) } else { waves(format, frame) };
    for quality in [Quality::Low, Quality::High, Quality::Best] {
        let clips = [1, 2, 3, 64].map(|cores| {
            let writer = filled(writer_on(cores, format, quality), (0..97).map(draw), [&sound, &sound]);
            std::fs::read(finish(writer, &Tags::default())).unwrap()
        });
        assert!(clips.iter().all(|clip| *clip == clips[0]), "{quality:?}");
    }
}

/// A decoder may take two neighbouring key frames with one `idr_pic_id` for a single picture.
#[test]
fn neighbouring_key_frames_differ_in_their_ids_across_groups() {
    if !has_ffmpeg() {
        return;
    }
    let format = canvas(32, 32);
    let writer = filled(writer_on(4, format, Quality::Best), (0..39).map(|frame| waves(format, frame)), [&[], &[]]);
    let clip = finish(writer, &Tags::default());
    let arguments = "-an -c copy -bsf:v trace_headers -f null -".split(' ');
    let trace = Command::new("ffmpeg").arg("-i").arg(clip.path()).args(arguments).output().unwrap().stderr;
    let trace = String::from_utf8(trace).unwrap();
    let ids =
        Vec::from_iter(trace.lines().filter(|line| line.contains("idr_pic_id")).map(|line| line.rsplit(' ').next()));
    assert!(ids.len() == 39 && ids.windows(2).all(|pair| pair[0] != pair[1]), "{ids:?}");
}

/// Other tests share this process's memory, so the measurement is made in a process of its own.
#[test]
fn the_most_threads_and_a_full_queue_stay_within_the_forecast() {
    const IS_ALONE: &str = "H3RUN_TEST_IS_ALONE";
    if std::env::var_os(IS_ALONE).is_none() {
        let name = thread::current().name().unwrap().to_owned();
        let mut command = Command::new(std::env::current_exe().unwrap());
        let output = command.args(["--exact", &name]).env(IS_ALONE, "1").output().unwrap();
        let stdout = String::from_utf8_lossy(&output.stdout);
        assert!(stdout.contains("test result: ok. 1 passed"), "{stdout}");
        return;
    }
    let status_bytes = |field: &str| {
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let kibibytes = status.lines().find_map(|line| line.strip_prefix(field)?.strip_suffix("kB")).unwrap();
        1024 * kibibytes.trim().parse::<u64>().unwrap()
    };
    let format = canvas(640, 384);
    let (frames, before_bytes) = ([0, 9].map(|frame| waves(format, frame)), status_bytes("VmRSS:"));
    let mut writer = writer_on(64, format, Quality::High);
    for rgb in frames.iter().cycle().take(124) {
        writer.push_frame(rgb).unwrap();
    }
    finish(writer, &Tags::default());
    let peak_bytes = status_bytes("VmHWM:") - before_bytes;
    assert!(peak_bytes <= format.writer_bytes(), "{peak_bytes} of {}", format.writer_bytes());
}

#[test]
fn the_estimate_follows_the_busiest_thread() {
    let seconds = |quality, frames, cores| encoding_seconds(canvas(1344, 768), quality, frames, cores);
    for (quality, frames, cores, busiest_thread_frames) in [
        (Quality::High, 124, 1, 124),
        (Quality::High, 124, 2, 64),
        (Quality::High, 124, 20, 32),
        (Quality::High, 22, 4, 16),
        (Quality::High, 5, 0, 5),
        (Quality::Low, 124, 20, 64),
    ] {
        let ratio = seconds(quality, frames, cores) / seconds(quality, 1, 1);
        assert!((ratio - f64::from(busiest_thread_frames)).abs() < 1e-9, "{quality:?}, {frames}, {cores}: {ratio}");
    }
}
