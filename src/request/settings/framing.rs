//! The settings that give a video a size or a length which H3 cannot make exactly.

use super::layer::{Layer, group};
use super::values::{Dimensions, dimensions, duration_seconds};
use clap::Args;

#[derive(Args, Clone, Copy, Default)]
#[command(next_help_heading = "Outputs")]
pub struct Framing {
    /// Keeps this much of the middle of each frame, as in 1280x720
    #[arg(long, value_name = "WxH", value_parser = dimensions)]
    pub crop: Option<Dimensions>,
    /// Keeps this much of the start of the video
    #[arg(long, value_name = "SECONDS", value_parser = duration_seconds)]
    pub trim: Option<f64>,
}

group!(Framing: crop trim);
