//! The values of settings, from text and back. Each error says what to give instead.

use super::layer::Value;
use clap::builder::RangedI64ValueParser;
use clap::value_parser;
use h3run_plan::{Bytes, FILM_FRAMES_MAX, FRAMES_MAX, FRAMES_PER_SECOND};
use std::ffi::{OsStr, OsString};
use std::ops::RangeInclusive;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// The heading that `--help` begins with.
pub const COMMON: &str = "Common flags";

pub fn whole(min: u32, max: u32) -> RangedI64ValueParser<u32> {
    value_parser!(u32).range(i64::from(min)..=i64::from(max))
}

fn number(text: &str, min: f64, max: f64) -> Result<f64, String> {
    let number = text.trim().parse().ok().filter(|number| (min..=max).contains(number));
    number.ok_or_else(|| format!("give a number from {min} to {max}"))
}

pub fn seconds(text: &str) -> Result<f64, String> {
    number(text, 0.01, (FRAMES_MAX / FRAMES_PER_SECOND).into())
}

/// The length of a whole video, which may have many shots.
pub fn duration_seconds(text: &str) -> Result<f64, String> {
    number(text, 0.04, (FILM_FRAMES_MAX / FRAMES_PER_SECOND).into())
}

pub fn frames_in(seconds: f64) -> u32 {
    (seconds * f64::from(FRAMES_PER_SECOND)).round() as u32
}

pub fn timestep(text: &str) -> Result<f64, String> {
    number(text, 1.0, 1000.0)
}

pub fn shift(text: &str) -> Result<f64, String> {
    number(text, 0.01, 100.0)
}

#[derive(Clone, Copy, PartialEq)]
pub enum Seed {
    Number(u64),
    /// A seed that is drawn anew for each line of a batch.
    Random,
}

pub fn seed(text: &str) -> Result<Seed, &'static str> {
    if text == "random" {
        Ok(Seed::Random)
    } else {
        text.parse().map(Seed::Number).map_err(|_| "give a whole number from 0 up, or random")
    }
}

/// One item of `--seeds`.
#[derive(Clone)]
pub enum Seeds {
    Range(RangeInclusive<u64>),
    /// So many seeds, which are drawn.
    Random(u32),
}

/// Parses `7`, `1-4` with both ends, or `random:8`.
pub fn seeds(text: &str) -> Result<Seeds, &'static str> {
    if let Some(rest) = text.trim().strip_prefix("random") {
        let count = rest.strip_prefix(':').and_then(|count| count.trim().parse().ok()).filter(|&count| count > 0);
        return count.map(Seeds::Random).ok_or("say how many to draw, as in random:8");
    }
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let range = first.trim().parse().and_then(|first| Ok(first..=last.trim().parse()?));
    let range = range.ok().filter(|range| !range.is_empty());
    range.map(Seeds::Range).ok_or("give whole numbers from 0 up, or rising ranges, as in 1,2,5-8; or random:8")
}

/// `9:16`, `9/16` or `0.5625`, as width over height.
pub fn aspect(text: &str) -> Result<f64, &'static str> {
    let (width, height) = text.split_once([':', '/', 'x']).unwrap_or((text, "1"));
    let ratio = number(width, 0.0, 1e9).and_then(|width| Ok(width / number(height, 0.0, 1e9)?));
    ratio.ok().filter(|ratio| (0.25..=4.0).contains(ratio)).ok_or("give WIDTH:HEIGHT from 1:4 to 4:1, as in 9:16")
}

/// A width and a height, in pixels.
#[derive(Clone, Copy)]
pub struct Dimensions(pub [u32; 2]);

/// `1280x720`. The sides must be even, as an MP4's are.
pub fn dimensions(text: &str) -> Result<Dimensions, &'static str> {
    let side = |text: &str| {
        text.trim().parse().ok().filter(|side: &u32| (16..1 << 16).contains(side) && side.is_multiple_of(2))
    };
    let sides = text.split_once(['x', 'X', '×']).and_then(|(width, height)| Some([side(width)?, side(height)?]));
    sides.map(Dimensions).ok_or("give WIDTHxHEIGHT in even numbers from 16 up, as in 1280x720")
}

pub fn png_path(path: PathBuf) -> Result<PathBuf, &'static str> {
    let is_png = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("png"));
    if is_png { Ok(path) } else { Err("give a file name that ends in .png") }
}

pub fn share(text: &str) -> Result<f64, String> {
    number(text, 0.0, 1.0)
}

pub fn lora_strength(text: &str) -> Result<f32, String> {
    number(text, -100.0, 100.0).map(|strength| strength as f32)
}

#[derive(Clone, Debug, PartialEq)]
pub struct Address {
    pub host: String,
    pub port: u16,
}

/// `HOST:PORT`, where an IPv6 address has brackets.
pub fn address(text: &str) -> Result<Address, &'static str> {
    let address = text.trim().rsplit_once(':').and_then(|(host, port)| {
        let host = host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(host);
        Some(Address { host: host.into(), port: port.parse().ok().filter(|&port| port > 0 && !host.is_empty())? })
    });
    address.ok_or("give HOST:PORT, as in 192.168.100.10:29500")
}

pub fn edit_strength(text: &str) -> Result<f64, &'static str> {
    match text.trim().parse() {
        Ok(strength @ 0.001..=1.0) => Ok(strength),
        Ok(0.0) => Err("that would redo nothing; give a number from 0.001 to 1"),
        _ => Err("give a number from 0.001 to 1"),
    }
}

/// `START:END` in seconds. A side that is left out stands for that end of the video.
pub fn span(text: &str) -> Result<[f64; 2], &'static str> {
    const FORM: &str = "give START:END in seconds, as in 1.5:3";
    let time = |text: &str, absent: f64| {
        if text.trim().is_empty() { Ok(absent) } else { number(text, 0.0, f64::MAX).map_err(|_| FORM) }
    };
    let (start, end) = text.split_once(':').ok_or(FORM)?;
    let span @ [start, end] = [time(start, 0.0)?, time(end, f64::MAX)?];
    if start < end { Ok(span) } else { Err("that would redo nothing; give an END that comes after the START") }
}

/// `FRAME:FILE`. The file's own name may have colons, and need not be UTF-8.
pub fn guide(text: OsString) -> Result<(i64, PathBuf), &'static str> {
    let mut parts = text.as_bytes().splitn(2, |&byte| byte == b':');
    let frame = parts.next().and_then(|frame| str::from_utf8(frame).ok()?.trim().parse().ok());
    let path = parts.next().filter(|path| !path.is_empty()).map(|path| OsStr::from_bytes(path).into());
    frame.zip(path).ok_or("give FRAME:FILE, as in 48:pose.png, or -1:end.png for the last frame")
}

#[derive(Clone)]
pub struct MusicChoice {
    pub path: PathBuf,
    /// The factor for its samples.
    pub gain: f32,
}

/// `FILE` or `FILE:GAIN`, where the gain is a factor or in decibels. The file's own name may have colons.
pub fn music(text: OsString) -> Result<MusicChoice, &'static str> {
    const USUAL_GAIN: f32 = 0.25;
    let colon = text.as_bytes().iter().rposition(|&byte| byte == b':').filter(|_| !Path::new(&text).exists());
    let Some(colon) = colon else { return Ok(MusicChoice { path: text.into(), gain: USUAL_GAIN }) };
    let ending = String::from_utf8_lossy(&text.as_bytes()[colon + 1..]).to_lowercase();
    let gain = match ending.strip_suffix("db") {
        Some(decibels) => number(decibels, -80.0, 20.0).map(|decibels| 10_f64.powf(decibels / 20.0)),
        None => number(&ending, 0.0, 10.0),
    };
    let gain = gain.map_err(|_| "after the colon, give a factor from 0 to 10, or from -80dB to 20dB")? as f32;
    Ok(MusicChoice { path: OsStr::from_bytes(&text.as_bytes()[..colon]).into(), gain })
}

/// Makes a type a [`Value`], given how to spell one.
macro_rules! spelt {
    ($($type:ty: $value:pat => $text:expr;)*) => {$(
        impl Value for $type {
            fn text(&self) -> String {
                let $value = self;
                $text
            }
        }
    )*};
}

spelt! {
    bool: value => value.to_string();
    u32: number => number.to_string();
    f32: number => number.to_string();
    String: text => text.clone();
    Bytes: size => size.to_string().replace(' ', "");
    Dimensions: Dimensions([width, height]) => format!("{width}x{height}");
    Address: Address { host, port } => format!("[{host}]:{port}");
    Seed: seed => if let Seed::Number(number) = seed { number.to_string() } else { "random".into() };
    Seeds: seeds => match seeds {
        Seeds::Range(range) => format!("{}-{}", range.start(), range.end()),
        Seeds::Random(count) => format!("random:{count}"),
    };
    [f64; 2]: &[start, end] => if end == f64::MAX { format!("{start}:") } else { format!("{start}:{end}") };
}

impl Value for f64 {
    const IS_LISTED: bool = true;

    fn text(&self) -> String {
        self.to_string()
    }
}

impl Value for PathBuf {
    fn text(&self) -> String {
        self.display().to_string()
    }

    fn path(&mut self) -> Option<&mut PathBuf> {
        Some(self)
    }
}

/// A guide: its frame and its file.
impl Value for (i64, PathBuf) {
    fn text(&self) -> String {
        format!("{}:{}", self.0, self.1.display())
    }

    fn path(&mut self) -> Option<&mut PathBuf> {
        Some(&mut self.1)
    }
}

impl Value for MusicChoice {
    fn text(&self) -> String {
        format!("{}:{}", self.path.display(), self.gain)
    }

    fn path(&mut self) -> Option<&mut PathBuf> {
        Some(&mut self.path)
    }
}
