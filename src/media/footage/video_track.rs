//! The track of a clip that ffmpeg decodes, and how its frames become what a player shows.

use std::ops::Range;
use std::path::Path;

use serde_json::Value;

use super::checks::check_size;
use super::colour::{BLACK, Colours, WHITE, code};
use super::ffmpeg::Tool;
use super::picture::Picture;
use super::raw_video::{SCALE_FLAGS, pixel_format, read_pixels};
use super::streams::{FileStreams, positive};
use crate::error::{Error, Result};

/// Frames in these formats are already the levels that the model takes.
const PLAIN_RGB_FORMATS: [&str; 7] = ["rgb24", "bgr24", "gbrp", "rgb0", "bgr0", "0rgb", "0bgr"];
/// A format whose name has none of these is YUV.
const NOT_YUV_WORDS: [&str; 8] = ["rgb", "bgr", "gbr", "pal8", "gray", "mono", "ya8", "ya16"];

#[derive(Clone, Debug)]
pub struct VideoTrack {
    /// The size at which a player shows it: upright, and with square pixels.
    pub size: [u32; 2],
    /// For fingerprints: names all that is done to the file's levels, apart from turning them upright.
    pub conversions: Vec<String>,
    index: String,
    /// The track that holds an animated AVIF's alpha.
    alpha_index: Option<String>,
    /// Chooses a decoder, where ffmpeg's own would drop the alpha.
    decoder_option: &'static str,
    /// The options for ffmpeg's `scale` filter, each with a colon after it.
    yuv_options: String,
    primaries: u16,
    transfer: u16,
    background: u8,
}

/// A running ffmpeg, which gives some of a track's frames in order.
pub struct TrackFrames<'a> {
    ffmpeg: Tool<'a>,
    track: &'a VideoTrack,
    colours: Colours,
}

impl VideoTrack {
    pub fn new(path: &Path, contents: &FileStreams, stream: &Value) -> Result<Self> {
        let size = displayed_size(stream);
        check_size(path, size)?;
        let primaries = match stream["color_primaries"].as_str() {
            Some("bt2020") => code::BT2020_PRIMARIES,
            Some("smpte431") => code::DCI_P3_PRIMARIES,
            Some("smpte432") => code::DISPLAY_P3_PRIMARIES,
            Some("unknown" | "reserved") | None => code::UNSPECIFIED,
            Some(_) => code::BT709_PRIMARIES,
        };
        let transfer = match stream["color_transfer"].as_str() {
            Some("smpte2084") => code::PQ_TRANSFER,
            Some("arib-std-b67") => code::HLG_TRANSFER,
            Some("linear") => code::LINEAR_TRANSFER,
            _ => code::UNSPECIFIED,
        };
        let format = stream["pix_fmt"].as_str().unwrap_or_default();
        let is_wide = primaries == code::BT2020_PRIMARIES || matches!(transfer, code::PQ_TRANSFER | code::HLG_TRANSFER);
        let is_yuv = !NOT_YUV_WORDS.iter().any(|word| format.contains(word));
        let yuv_options = if is_yuv { yuv_options(path, stream, is_wide)? } else { String::new() };

        let mut conversions = Vec::from_iter(Colours::of_code_points(primaries, transfer).conversion());
        conversions.extend(contents.later_track("video"));
        if !PLAIN_RGB_FORMATS.contains(&format) || positive(&stream["sample_aspect_ratio"]).is_some_and(|it| it != 1.0)
        {
            conversions.push("accurate levels".into());
        }
        let is_picture_format = contents.container() == "gif" || contents.is_heif_sequence();
        Ok(Self {
            size,
            conversions,
            index: stream["index"].to_string(),
            alpha_index: alpha_track(contents, stream).map(|alpha| alpha["index"].to_string()),
            decoder_option: decoder_option(stream),
            yuv_options,
            primaries,
            transfer,
            background: if is_picture_format { WHITE } else { BLACK },
        })
    }

    /// Starts ffmpeg on these decoded frames. It decodes the earlier ones too and drops them, because a seek does not
    /// tell which frame it has reached.
    pub fn decode<'a>(&'a self, path: &'a Path, decoded: Range<usize>) -> Result<TrackFrames<'a>> {
        let Self { size: [width, height], index, yuv_options, .. } = self;
        let (first, count, colours) =
            (decoded.start, decoded.len(), Colours::of_code_points(self.primaries, self.transfer));
        // The input's rate makes each timestamp the frame's index. Unlike a filter's own count of frames, that does not
        // start again where the clip changes its size.
        let scale = format!("settb=1/24,trim=start_pts={first},setpts=PTS-{first},scale={width}:{height}");
        let filters = format!("{scale}:{yuv_options}{SCALE_FLAGS}");
        let frames = match &self.alpha_index {
            None => format!("-map 0:{index} -vf {filters}"),
            Some(alpha) => format!(
                "-filter_complex [0:{index}]{filters},format=rgba[colour];\
                 [0:{alpha}]{scale},format=gray[alpha];[colour][alpha]alphamerge"
            ),
        };
        // With the same rate on its input and its output, ffmpeg neither drops nor repeats a frame. It has an option
        // for that, but the option's name depends on the version.
        let options =
            format!("{frames} -r 24 -frames:v {count} -pix_fmt {} -f rawvideo pipe:1", pixel_format(&colours));
        let ffmpeg = Tool::start("ffmpeg", &format!("-nostdin -r 24 {}", self.decoder_option), path, &options)?;
        Ok(TrackFrames { ffmpeg, track: self, colours })
    }
}

impl Iterator for TrackFrames<'_> {
    type Item = Result<Picture>;

    fn next(&mut self) -> Option<Self::Item> {
        let VideoTrack { size, background, .. } = *self.track;
        let pixels = read_pixels(&mut self.ffmpeg, &self.colours, background, size[0] as usize * size[1] as usize);
        Some(pixels.transpose()?.map(|pixels| Picture { size, rgb: pixels.into_flattened() }))
    }
}

/// Tells swscale the matrix, and where the chroma lies. `is_wide` is for BT.2020's primaries, or HDR.
fn yuv_options(path: &Path, stream: &Value, is_wide: bool) -> Result<String> {
    let refuse = |what: &str| {
        let error = Error::bad_file(path, format!("its colours are in {what}, which ffmpeg does not convert"));
        Err(error.remedy("export it again as BT.709, HLG or HDR10"))
    };
    // Other profiles of Dolby Vision have a picture that any player can show.
    if side_data(stream).any(|entry| entry["dv_bl_signal_compatibility_id"] == 0) {
        return refuse("Dolby Vision's own form");
    }
    let [width, height] = ["width", "height"].map(|key| positive(&stream[key]).unwrap_or(0.0));
    let matrix = match stream["color_space"].as_str().unwrap_or("unknown") {
        name @ ("bt709" | "fcc" | "smpte240m") => name,
        "bt470bg" | "smpte170m" => "bt601",
        "bt2020nc" | "bt2020c" => "bt2020",
        // Players guess by the size. SD is at most 1024x576.
        "unknown" | "reserved" | "gbr" if is_wide => "bt2020",
        "unknown" | "reserved" | "gbr" if width >= 1280.0 || height > 576.0 => "bt709",
        "unknown" | "reserved" | "gbr" => "bt601",
        other => return refuse(other),
    };
    // Video's chroma usually lies on the even columns, and swscale before 7.1 takes it to lie between two. That would
    // move the colours by half a pixel at each continuation. ffmpeg turns a frame before it gets here.
    let is_left = !matches!(stream["chroma_location"].as_str(), Some("center" | "top" | "bottom"));
    let position = if is_left && rotation_degrees(stream) == 0.0 { "in_h_chr_pos=0:" } else { "" };
    Ok(format!("in_color_matrix={matrix}:{position}"))
}

/// The option that chooses ffmpeg's decoder. A WebM keeps its alpha beside each frame, where only libvpx looks.
fn decoder_option(stream: &Value) -> &'static str {
    let has_alpha = ["alpha_mode", "ALPHA_MODE"].iter().any(|key| stream["tags"][key] == "1");
    match stream["codec_name"].as_str() {
        Some("vp8") if has_alpha => "-c:v libvpx",
        Some("vp9") if has_alpha => "-c:v libvpx-vp9",
        _ => "",
    }
}

fn alpha_track<'a>(contents: &'a FileStreams, colour: &Value) -> Option<&'a Value> {
    contents.streams("video").find(|stream| {
        let is_grey = stream["pix_fmt"].as_str().is_some_and(|format| format.starts_with("gray"));
        let is_twin = stream["index"] != colour["index"] && stream["nb_frames"] == colour["nb_frames"];
        contents.is_heif_sequence() && is_grey && is_twin
    })
}

fn side_data(stream: &Value) -> impl Iterator<Item = &Value> {
    stream["side_data_list"].as_array().into_iter().flatten()
}

fn rotation_degrees(stream: &Value) -> f64 {
    side_data(stream).find_map(|entry| entry["rotation"].as_f64()).unwrap_or(0.0)
}

/// The size of the frames once their pixels are square and ffmpeg has applied the stream's rotation.
fn displayed_size(stream: &Value) -> [u32; 2] {
    let [width, height] = ["width", "height"].map(|key| positive(&stream[key]).unwrap_or(0.0));
    let width = (width * positive(&stream["sample_aspect_ratio"]).unwrap_or(1.0)).round();
    let is_sideways = (rotation_degrees(stream).rem_euclid(180.0) - 90.0).abs() < 1.0;
    if is_sideways { [height as u32, width as u32] } else { [width as u32, height as u32] }
}
