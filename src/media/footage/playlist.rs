//! Tells a file that holds its own media from one that only names others, as a playlist does.

use std::path::Path;

use super::ffmpeg::Tool;
use crate::error::{Error, Result};

/// ffmpeg's names for the formats that open no other file.
const SELF_CONTAINED: &str = "mov,matroska,avi,asf,flv,mpeg,mpegts,mxf,ogg,wav,w64,aiff,caf,flac,mp3,aac,ac3,eac3,amr,\
    h264,hevc,ivf,yuv4mpegpipe,gif,apng,image2,png_pipe,jpeg_pipe,mjpeg,webp_pipe,bmp_pipe,tiff_pipe";

/// Refuses a file that could make ffmpeg read other files. It is for files from someone who may not read those.
///
/// Any other fault in the file is left for whoever reads it, who can say more about it.
pub fn check_self_contained(path: &Path) -> Result {
    let options = format!("-format_whitelist {SELF_CONTAINED}");
    let probed = Tool::start("ffprobe", &options, path, "").and_then(|mut ffprobe| ffprobe.finish());
    if probed.is_err_and(|error| error.to_string().contains("not on whitelist")) {
        let error = Error::bad_file(path, "it is a playlist, or in a format that the server does not take");
        return Err(error.remedy("export it as MP4, WAV or PNG"));
    }
    Ok(())
}
