//! Keeps a video's shape when `--short-edge` asks for it at another size.

use crate::cli::flags::Flags;
use h3run_plan::canvas_for;
use serde::Deserialize;

/// At a small size, these round to canvases whose own ratio is far from them.
const USUAL_ASPECTS: [f64; 2] = [16.0 / 9.0, 9.0 / 16.0];

/// What the tags say about the canvas. Those of earlier releases have only its size.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Shape {
    width: u32,
    height: u32,
    aspect: Option<f64>,
    /// Whether no flag gave the shape. It then follows from the same inputs again.
    is_shape_default: bool,
}

impl Shape {
    /// The `--aspect` to stand in for the width and the height, if `typed` hides those and gives no shape itself.
    /// `tagged` are the flags of the video's first shot.
    pub fn aspect_for(&self, typed: &Flags, tagged: &Flags) -> Option<f64> {
        let has_own_shape = typed.has("aspect") || (typed.has("width") && typed.has("height"));
        if !typed.has("short-edge") || has_own_shape || self.is_shape_default || self.width.min(self.height) == 0 {
            return None;
        }
        let short_edge = tagged.value("short-edge").and_then(|edge| edge.to_str()?.parse::<u16>().ok());
        let gives_canvas =
            |aspect: &f64| short_edge.is_some_and(|edge| canvas_for(*aspect, edge.into()) == [self.width, self.height]);
        let usual = USUAL_ASPECTS.into_iter().find(gives_canvas);
        Some(self.aspect.or(usual).unwrap_or(f64::from(self.width) / f64::from(self.height)))
    }
}
