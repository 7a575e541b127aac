//! Keeps a video's shape when `--short-edge` asks for it at another size.

use crate::request::settings::SizeSettings;
use h3run_plan::canvas_for;
use serde::Deserialize;

/// Ratios to try first, since at a small size they round to canvases whose own ratio is far off.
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
    pub fn of_size([width, height]: [u32; 2]) -> Self {
        Self { width, height, ..Self::default() }
    }

    /// The `--aspect` that keeps the video's shape when a typed `--short-edge` replaces its width and height.
    /// `short_edge` is the one that the video was made with.
    pub fn aspect_for(&self, typed: SizeSettings, short_edge: Option<u32>) -> Option<f64> {
        let has_own_shape = typed.aspect.is_some() || (typed.width.is_some() && typed.height.is_some());
        if typed.short_edge.is_none() || has_own_shape || self.is_shape_default || self.width.min(self.height) == 0 {
            return None;
        }
        let gives_canvas =
            |aspect: &f64| short_edge.is_some_and(|edge| canvas_for(*aspect, edge) == [self.width, self.height]);
        let usual = USUAL_ASPECTS.into_iter().find(gives_canvas);
        Some(self.aspect.or(usual).unwrap_or(f64::from(self.width) / f64::from(self.height)))
    }
}
