use std::io::ErrorKind;
use std::net::TcpListener;
use std::path::Path;

use super::{Folder, assert_refused, frames, position, read_sound};
use crate::error::Error;
use crate::media::footage::ffmpeg::Tool;
use crate::media::footage::{Clip, Picture};
use crate::testing::checks::has_ffmpeg;

/// The level of each frame is eight times its number.
fn numbered(rate: &str, count: u32) -> String {
    format!("-f lavfi -i nullsrc=s=32x16:r={rate},format=gray,geq=N*8,trim=end_frame={count}")
}

fn numbers(path: &Path, frames_max: u32) -> Vec<u8> {
    frames(path, frames_max).iter().map(|frame| (frame.rgb[0] + 4) / 8).collect()
}

#[test]
fn constant_rates_choose_the_frames_of_diffusers() {
    if !has_ffmpeg() {
        return;
    }
    let folder = Folder::new();
    for (rate, count, codec, name, expected) in [
        ("24", 3, "png", "a.mov", &[0, 1, 2][..]),
        ("30", 10, "png", "a.mov", &[0, 1, 3, 4, 5, 6, 8, 9]),
        ("30000/1001", 10, "ffv1", "a.mkv", &[0, 1, 3, 4, 5, 6, 8, 9]),
        ("25", 15, "mpeg4 -bf 2 -q:v 1", "a.avi", &[0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 13, 14]),
        ("60", 10, "png", "a.mov", &[1, 3, 6, 8]),
        ("48", 5, "ffv1", "a.mkv", &[0, 2, 4]),
        ("12", 3, "png", "a.mov", &[0, 0, 1, 1, 2, 2]),
        ("7", 2, "png", "a.mov", &[0, 0, 0, 1, 1, 1, 1]),
    ] {
        let path = folder.ffmpeg(&format!("{} -c:v {codec}", numbered(rate, count)), name);
        assert_eq!(numbers(&path, 100), expected, "{rate} frames a second");
    }
}

#[test]
fn a_variable_rate_follows_the_timestamps() {
    if !has_ffmpeg() {
        return;
    }
    let folder = Folder::new();
    let path = folder.ffmpeg(&format!("{},select=lt(n\\,2)+gt(n\\,5) -c:v ffv1", numbered("24", 9)), "a.mkv");
    assert_eq!(numbers(&path, 100), [0, 1, 1, 1, 1, 1, 6, 7, 8]);
    assert_eq!(numbers(&path, 4), [0, 1, 1, 1]);
}

#[test]
fn a_trimmed_clip_begins_at_its_cut() {
    if !has_ffmpeg() {
        return;
    }
    let folder = Folder::new();
    for codec in ["mpeg2video", "mpeg4"] {
        folder.ffmpeg(&format!("{} -c:v {codec} -bf 2 -q:v 1", numbered("24", 10)), "whole.mp4");
        assert_eq!(numbers(&folder.ffmpeg("-ss 0.25 -i whole.mp4 -c copy", "cut.mp4"), 100), [6, 7, 8, 9], "{codec}");
    }
}

fn numbers_in(clip: &Clip, frames: std::ops::Range<u32>) -> Vec<u8> {
    let mut numbers = Vec::new();
    let keep = |frame: Picture| {
        numbers.push(frame.rgb[0].saturating_add(4) / 8);
        Ok(())
    };
    clip.for_each_frame(frames, keep).unwrap();
    numbers
}

#[test]
fn a_range_is_that_part_of_the_whole() {
    if !has_ffmpeg() {
        return;
    }
    let folder = Folder::new();
    for (rate, codec, name) in [("30", "mpeg4", "a.mp4"), ("10", "mpeg2video", "a.ts")] {
        let path = folder.ffmpeg(&format!("{} -c:v {codec} -bf 2 -q:v 1", numbered(rate, 30)), name);
        let clip = Clip::probe(&path, 2_073_600).unwrap();
        let (whole, end) = (numbers_in(&clip, 0..clip.frames), clip.frames);
        assert_eq!((whole[0], whole.last()), (0, Some(&29)));
        for range in [3..9, end - 3..end, 5..5] {
            assert_eq!(numbers_in(&clip, range.clone()), whole[range.start as usize..range.end as usize], "{name}");
        }
        assert_refused(clip.for_each_frame(1..end + 1, |_| Ok(())), &path, "longer clip");
    }
}

#[test]
fn a_range_is_found_after_the_size_changes() {
    if !has_ffmpeg() {
        return;
    }
    let folder = Folder::new();
    let halves = ["trim=end_frame=5", "trim=start_frame=5,setpts=N,scale=64:32"].map(|filters| {
        std::fs::read(folder.ffmpeg(&format!("{},{filters} -q:v 1", numbered("24", 30)), "a.m2v")).unwrap()
    });
    let clip = Clip::probe(&folder.write("both.m2v", halves.concat()), 99).unwrap();
    let whole = numbers_in(&clip, 0..clip.frames);
    assert!(whole[9] > 5);
    assert_eq!(numbers_in(&clip, 9..12), whole[9..12]);
}

#[test]
fn a_clip_is_cut_only_if_a_frame_is_left_out() {
    if !has_ffmpeg() {
        return;
    }
    let folder = Folder::new();
    let path = folder.ffmpeg(&format!("{} -c:v png", numbered("30", 100)), "a.mov");
    for (frames_max, expected) in [(5, (5, true)), (79, (79, true)), (80, (80, false)), (2_073_600, (80, false))] {
        let clip = Clip::probe(&path, frames_max).unwrap();
        assert_eq!((clip.frames, clip.is_cut), expected);
    }
}

#[test]
fn a_phone_clip_is_turned_as_players_turn_it() {
    if !has_ffmpeg() {
        return;
    }
    let folder = Folder::new();
    let level = folder.ffmpeg("-f lavfi -i nullsrc=s=4x2:r=24:d=0.1,format=gray,geq=255*not(X+Y) -c:v png", "a.mov");
    let mut bytes = std::fs::read(level).unwrap();
    // The options that write a display matrix differ between versions of ffmpeg.
    let matrix_at = position(&bytes, b"tkhd") + 44;
    for (matrix, size, white_pixel) in
        [([0, 1, 0, -1, 0], [2, 4], 1), ([-1, 0, 0, 0, -1], [4, 2], 7), ([0, -1, 0, 1, 0], [2, 4], 6)]
    {
        bytes[matrix_at..][..20].copy_from_slice(matrix.map(|entry: i32| (entry << 16).to_be_bytes()).as_flattened());
        let frame = &frames(&folder.write("turned.mov", &bytes), 1)[0];
        assert_eq!((frame.size, frame.rgb.chunks(3).position(|pixel| pixel[0] > 128)), (size, Some(white_pixel)));
    }
}

#[test]
fn wide_pixels_are_made_square() {
    if !has_ffmpeg() {
        return;
    }
    let folder = Folder::new();
    let path = folder.ffmpeg(&format!("{},setsar=3/2 -c:v ffv1", numbered("24", 2)), "a.mkv");
    assert_eq!(frames(&path, 1)[0].size, [48, 16]);
}

#[test]
fn a_soundtrack_is_optional_and_a_cover_is_no_clip() {
    if !has_ffmpeg() {
        return;
    }
    let folder = Folder::new();
    let silent = folder.ffmpeg(&format!("{} -c:v png", numbered("24", 1)), "silent.mov");
    assert!(!Clip::probe(&silent, 24).unwrap().has_sound);
    assert_refused(read_sound(&silent, 24), &silent, "has no sound");
    let both = "-i silent.mov -f lavfi -i sine=d=0.5 -map 0 -map 1 -c:v copy";
    let loud = folder.ffmpeg(&format!("{both} -c:a pcm_s16le"), "loud.mov");
    assert!(Clip::probe(&loud, 24).unwrap().has_sound);
    let song = folder.ffmpeg(&format!("{both} -disposition:v attached_pic"), "song.flac");
    assert!(position(&std::fs::read(&song).unwrap(), b"PNG") > 0);
    assert_refused(Clip::probe(&song, 24), &song, "has no video");
    for path in [loud, song] {
        assert_eq!(read_sound(&path, 24).unwrap()[0].len(), 16_000);
    }
}

#[test]
fn a_name_is_never_an_option_or_an_address() {
    const NAMES: [&str; 3] = ["-version.mov", "take:1.MOV", "pipe:0 'a' %d $b.png.txt"];
    // Only a relative name can be mistaken, so this test runs again inside the folder.
    if std::env::var_os("H3RUN_TEST_IN_FOLDER").is_some() {
        for path in NAMES.map(Path::new) {
            assert_eq!(numbers(path, 24), [0, 1]);
            assert_eq!(read_sound(path, 3).unwrap()[0].len(), 4000);
        }
        return;
    }
    if !has_ffmpeg() {
        return;
    }
    let folder = Folder::new();
    for name in NAMES {
        folder.ffmpeg(&format!("{} -f lavfi -i sine=r=32000:d=1 -c:v png -f mov", numbered("24", 2)), name);
    }
    let mut rerun = std::process::Command::new(std::env::current_exe().unwrap());
    rerun.args(["--exact", std::thread::current().name().unwrap()]).env("H3RUN_TEST_IN_FOLDER", "1");
    let report = String::from_utf8(rerun.current_dir(&folder.0).output().unwrap().stdout).unwrap();
    assert!(report.contains("ok. 1 passed"), "{report}");
}

#[test]
fn a_playlist_cannot_reach_the_network() {
    if !has_ffmpeg() {
        return;
    }
    let (folder, server) = (Folder::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    server.set_nonblocking(true).unwrap();
    let segment = format!("http://{}/a.ts", server.local_addr().unwrap());
    let list = format!("#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{segment}\n#EXT-X-ENDLIST\n");
    let path = folder.write("list.m3u8", list);
    assert_refused(Clip::probe(&path, 24), &path, "cannot read it");
    assert_eq!(server.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
}

#[test]
fn reading_stops_at_the_limit_or_at_an_error() {
    if !has_ffmpeg() {
        return;
    }
    let folder = Folder::new();
    let path = folder.ffmpeg(&format!("{} -c:v png", numbered("30", 3000)), "long.mov");
    assert_eq!(numbers(&path, 5), [0, 1, 3, 4, 5]);
    let mut visits = 0;
    let result = Clip::probe(&path, 2000).unwrap().for_each_frame(0..2000, |_| {
        visits += 1;
        Err(Error::interrupted())
    });
    assert!(visits == 1 && result.unwrap_err().kind() == crate::error::ErrorKind::Interrupted);
}

#[test]
fn a_flood_of_messages_does_not_block() {
    if !has_ffmpeg() {
        return;
    }
    let folder = Folder::new();
    let path = folder.ffmpeg(&format!("{} -c:v png", numbered("24", 1000)), "a.mov");
    let mut ffmpeg = Tool::start("ffmpeg", "-v trace", &path, "-vf showinfo -f null -").unwrap();
    ffmpeg.read_up_to(u64::MAX, &mut Vec::new()).unwrap();
}

#[test]
fn bad_clips_are_explained() {
    if !has_ffmpeg() {
        return;
    }
    let folder = Folder::new();
    let path = folder.write("a.mp4", "words");
    assert_refused(Clip::probe(&path, 24), &path, "ffprobe cannot read it");
    let path = folder.ffmpeg(&format!("{} -c:v png", numbered("60", 1)), "a.mov");
    assert_refused(Clip::probe(&path, 24), &path, "longer clip");

    let clip = Clip::probe(&folder.ffmpeg(&format!("{} -c:v png", numbered("24", 30)), "a.mov"), 99).unwrap();
    folder.ffmpeg(&format!("{} -c:v png", numbered("24", 29)), "a.mov");
    let mut visits = 0;
    let count = |_| {
        visits += 1;
        Ok(())
    };
    clip.for_each_frame(0..30, count).unwrap();
    assert_eq!(visits, 30);
    assert_eq!(numbers_in(&clip, 29..30), [28]);
    folder.ffmpeg(&format!("{} -c:v png", numbered("24", 2)), "a.mov");
    assert_refused(clip.for_each_frame(0..30, |_| Ok(())), &path, "only 2 of 30 frames");
}

#[test]
fn a_missing_program_is_explained() {
    let folder = Folder::new();
    let path = folder.write("a.mp4", "");
    assert_refused(Tool::start("ffmpeg-that-is-missing", "", &path, "").map(drop), &path, "install ffmpeg");
}
