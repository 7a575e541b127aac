//! The times, as people read them.

use super::{EncodedInput, Family, KernelTime, Speed, StageTime};
use h3run_plan::Stage;
use std::fmt;

/// A step with a smaller share of its stage gets no line.
const SHARE_MIN: f64 = 0.001;

impl fmt::Display for Speed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { width, height, frames, rows, passes, modes, lora, draft, encoders, untimed, .. } = self;
        if self.has_wrong_results {
            writeln!(f, "These times are from a GPU that gave wrong results, so they may mislead.")?;
        }
        if let Some(problem) = &self.non_finite {
            writeln!(f, "{problem}")?;
        }
        writeln!(f, "{width}x{height}, {frames} frames, {rows} rows. A few layers ran, on random weights.")?;
        writeln!(f, "The tensor-core kernels are those on {}.", self.kernels)?;
        for (index, mode) in modes.iter().enumerate() {
            for stage in &mode.stages {
                match stage.name {
                    Stage::Denoise => stage.tabulate(f, &format!("A DiT pass with {}", mode.flags))?,
                    Stage::VideoDecode if index == 0 => stage.tabulate(f, "The video decoder")?,
                    _ => {}
                }
            }
        }
        let lora =
            lora.as_ref().map(|lora| (&lora.mode, format!("{} and a LoRA of rank {}", lora.mode.flags, lora.rank)));
        if let Some((mode, title)) = &lora {
            for stage in mode.stages.iter().filter(|stage| stage.name == Stage::Denoise) {
                stage.tabulate(f, &format!("A DiT pass with {title}"))?;
            }
        }
        for (mode, stage) in draft.iter().flat_map(|mode| mode.stages.iter().map(move |stage| (mode, stage))) {
            let title = if stage.name == Stage::Denoise { "A DiT pass" } else { "The light decoder" };
            stage.tabulate(f, &format!("{title} with {}", mode.flags))?;
        }
        for input in encoders {
            write!(f, "{input}")?;
        }
        writeln!(f, "\nExpected for {passes} passes, on a GPU that stays this cool:")?;
        for (mode, title) in modes.iter().map(|mode| (mode, mode.flags.clone())).chain(lora) {
            let Some(seconds) = mode.request_seconds else { continue };
            let stages = mode.stages.iter().map(|stage| {
                let is_waiting = stage.read_seconds > Some(stage.kernel_seconds);
                format!("{} {}{}", stage.name, duration(stage.seconds), if is_waiting { " (disk)" } else { "" })
            });
            writeln!(f, "{:>10}  {}\n{:12}{}", duration(seconds), title, "", Vec::from_iter(stages).join(", "))?;
        }
        if modes.iter().flat_map(|mode| &mode.stages).any(|stage| stage.read_seconds.is_none()) {
            writeln!(f, "The disk was not measured, so these leave out the reading of weights.")?;
        }
        for reason in untimed {
            writeln!(f, "Not timed: {reason}")?;
        }
        Ok(())
    }
}

impl fmt::Display for EncodedInput {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { input, width, height, frames, sound_seconds, stages } = self;
        let footage = format!("a {input} of {width}x{height}x{frames}");
        stages.iter().try_for_each(|stage| {
            let title = match stage.name {
                Stage::Vision => format!("The vision tower, on {footage}"),
                Stage::VideoEncode => format!("The video encoder, on {footage}"),
                _ => format!("The audio encoder, on {sound_seconds:.1} s of sound"),
            };
            stage.tabulate(f, &title)
        })
    }
}

impl StageTime {
    fn tabulate(&self, f: &mut fmt::Formatter<'_>, title: &str) -> fmt::Result {
        let seconds: f64 = self.steps.iter().map(|step| step.seconds).sum();
        let [matmuls, attention, other] = [Family::Matmul, Family::Attention, Family::Other]
            .map(|family| 100.0 * self.sum_over(family, |step| step.seconds) / seconds);
        let total = duration(seconds);
        writeln!(f, "\n{title}: {total}; matmuls {matmuls:.0} %, attention {attention:.0} %, other {other:.0} %")?;
        writeln!(
            f,
            "  {:22}{:6}{:20}{:>10}{:>15}{:>7}{:>9}",
            "kernel", "type", "shape", "a call", "rate", "calls", "share"
        )?;
        for KernelTime { work, call_seconds, calls, seconds: step_seconds, .. } in &self.steps {
            let share = step_seconds / seconds;
            if share >= SHARE_MIN {
                let rate = if work.flops > 0.0 {
                    format!("{:.1} TFLOP/s", work.flops / call_seconds / 1e12)
                } else {
                    format!("{:.0} GB/s   ", work.bytes as f64 / call_seconds / 1e9)
                };
                let shape = Vec::from_iter(work.shape.iter().map(u32::to_string)).join("x");
                let (name, dtype, time, percent) = (work.name, &work.dtype, duration(*call_seconds), 100.0 * share);
                writeln!(f, "  {name:22}{dtype:6}{shape:20}{time:>10}{rate:>15}{calls:>7}{percent:>7.1} %")?;
            }
        }
        Ok(())
    }
}

fn duration(seconds: f64) -> String {
    match seconds {
        ..1.0 => format!("{:.2} ms", 1e3 * seconds),
        ..120.0 => format!("{seconds:.1} s"),
        _ => format!("{:.1} min", seconds / 60.0),
    }
}
