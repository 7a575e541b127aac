//! The plan as a picture: addresses against time.
//!
//! A stage repeats the same few moments thousands of times, so each is drawn once, in order of first appearance.

use super::figures::{BufferSummary, StageSummary, Summary};
use h3run_plan::Bytes;

const WIDTH: f64 = 1040.0;
const HEIGHT: f64 = 600.0;
const LEFT: f64 = 72.0;
const RIGHT: f64 = WIDTH - 20.0;
const TOP: f64 = 104.0;
const BOTTOM: f64 = HEIGHT - 76.0;
const STAGE_GAP: f64 = 12.0;
/// The width of a letter in the labels inside buffers.
const LETTER_WIDTH: f64 = 6.3;
const LINE_HEIGHT: f64 = 13.0;

/// What a colour stands for, and the colour.
const KINDS: [(&str, &str); 5] = [
    ("weights that stream", "#8fb8de"),
    ("weights that stay", "#c9def0"),
    ("activations", "#f6c27a"),
    ("results that cross stages", "#8fd0a8"),
    ("workspace", "#c8c8c8"),
];

const STYLE: &str = "text{font-family:Helvetica,Arial,sans-serif;font-size:12px;fill:#1d2430}\
    .title{font-size:17px;font-weight:bold}.stage{font-size:14px;font-weight:bold}.faint{fill:#59626f}\
    .label{font-size:11px}.stage,.label,.centre{text-anchor:middle}.end{text-anchor:end}";

struct Drawing {
    elements: Vec<String>,
    pixels_per_byte: f64,
}

pub fn render(summary: &Summary) -> String {
    let arena_bytes = summary.forecast.arena_bytes;
    let mut picture = Drawing { elements: Vec::new(), pixels_per_byte: (BOTTOM - TOP) / arena_bytes as f64 };
    picture.text(LEFT, 30.0, "title", &format!("One arena of {}, stage after stage", Bytes(arena_bytes)));
    picture.text(
        LEFT,
        50.0,
        "faint",
        &format!("{}. Memory in all: {}.", summary.request, Bytes(summary.forecast.total_bytes())),
    );
    picture.legend(76.0);
    picture.axis(arena_bytes);

    // Denoising takes nearly all of the time, so it is drawn wider, though not to scale.
    let share = |stage: &StageSummary| if stage.name == "denoise" { 2.0 } else { 1.0 };
    let unit = (RIGHT - LEFT + STAGE_GAP) / summary.stages.iter().map(share).sum::<f64>();
    let mut left = LEFT;
    for stage in &summary.stages {
        picture.stage(summary, stage, left, unit * share(stage) - STAGE_GAP);
        left += unit * share(stage);
    }
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" viewBox=\"0 0 {WIDTH} {HEIGHT}\" \
         width=\"{WIDTH}\" height=\"{HEIGHT}\">\n\
         <style>{STYLE}</style>\n<rect width=\"{WIDTH}\" height=\"{HEIGHT}\" fill=\"#fff\"/>\n{}\n</svg>",
        picture.elements.join("\n")
    )
}

fn colour(summary: &Summary, buffer: &BufferSummary) -> &'static str {
    let stages = summary.stages.iter().filter(|stage| stage.buffers.iter().any(|other| other.name == buffer.name));
    let kind = match buffer.name.rsplit('.').next() {
        Some("ring") => 0,
        Some("resident_layers" | "kept_weights") => 1,
        Some("workspace") => 4,
        _ if stages.count() > 1 => 3,
        _ => 2,
    };
    KINDS[kind].1
}

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

impl Drawing {
    fn y(&self, bytes: u64) -> f64 {
        BOTTOM - bytes as f64 * self.pixels_per_byte
    }

    fn text(&mut self, x: f64, y: f64, class: &str, text: &str) {
        self.elements.push(format!("<text x=\"{x:.1}\" y=\"{y:.1}\" class=\"{class}\">{}</text>", escape(text)));
    }

    fn rectangle(&mut self, [x, y, width, height]: [f64; 4], colour: &str, title: &str) {
        let outline = if height >= 4.0 { " stroke=\"#fff\"" } else { "" };
        self.elements.push(format!(
            "<rect x=\"{x:.1}\" y=\"{y:.1}\" width=\"{width:.1}\" height=\"{height:.1}\" fill=\"{colour}\"{outline}>\
             <title>{}</title></rect>",
            escape(title)
        ));
    }

    fn legend(&mut self, y: f64) {
        let mut x = LEFT;
        for (meaning, colour) in KINDS {
            self.rectangle([x, y - 11.0, 14.0, 14.0], colour, meaning);
            self.text(x + 19.0, y, "", meaning);
            x += 40.0 + LETTER_WIDTH * meaning.len() as f64;
        }
    }

    fn axis(&mut self, arena_bytes: u64) {
        let step_bytes = (arena_bytes / 8).next_power_of_two();
        for bytes in (0..=arena_bytes).step_by(step_bytes as usize) {
            let y = self.y(bytes);
            self.elements.push(format!("<path d=\"M{LEFT} {y:.1}H{RIGHT}\" stroke=\"#e2e5ea\"/>"));
            self.text(LEFT - 6.0, y + 4.0, "faint end", &Bytes(bytes).to_string());
        }
    }

    fn stage(&mut self, summary: &Summary, stage: &StageSummary, left: f64, width: f64) {
        let moment_width = width / stage.moments as f64;
        for buffer in &stage.buffers {
            let (top, height) = (
                self.y(buffer.offset_bytes + buffer.capacity_bytes),
                buffer.capacity_bytes as f64 * self.pixels_per_byte,
            );
            let mut x = left;
            for run in buffer.is_alive.chunk_by(|a, b| a == b) {
                let area = [x, top, run.len() as f64 * moment_width, height];
                if run[0] && height >= 0.3 {
                    self.rectangle(
                        area,
                        colour(summary, buffer),
                        &format!("{}: {}", buffer.name, Bytes(buffer.capacity_bytes)),
                    );
                    self.label(area, buffer);
                }
                x += area[2];
            }
        }
        let centre = left + width / 2.0;
        self.text(centre, BOTTOM + 22.0, "stage", stage.name);
        self.text(centre, BOTTOM + 40.0, "faint centre", &format!("peak {}", Bytes(stage.peak_bytes)));
        self.text(centre, BOTTOM + 56.0, "faint centre", &format!("reads {}", Bytes(stage.read_bytes)));
    }

    /// Labels a buffer with as much of its name and size as there is room for.
    fn label(&mut self, [x, y, width, height]: [f64; 4], buffer: &BufferSummary) {
        let name = buffer.name.rsplit('.').next().unwrap_or_default().replace('_', " ");
        let lines = [name, Bytes(buffer.capacity_bytes).to_string()];
        let fitting = lines
            .iter()
            .take((height / LINE_HEIGHT) as usize)
            .take_while(|line| line.len() as f64 * LETTER_WIDTH <= width);
        let fitting = Vec::from_iter(fitting);
        let first = y + (height - LINE_HEIGHT * fitting.len() as f64) / 2.0 + 10.0;
        for (index, line) in fitting.into_iter().enumerate() {
            self.text(x + width / 2.0, first + LINE_HEIGHT * index as f64, "label", line);
        }
    }
}
