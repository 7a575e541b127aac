//! The plan as a table.

use super::summary::{StageSummary, Summary, Unread};
use h3run_plan::Bytes;

const BUFFERS_SHOWN: usize = 4;

pub fn render(summary: &Summary) -> String {
    let row = |[stage, peak, bound, read, resident]: [&str; 5]| {
        format!("{stage:<14}{peak:>11}{bound:>13}{read:>13}  {resident}").trim_end().to_string()
    };
    let mut lines = vec![
        format!("Request:  {}", summary.request),
        format!("Plan:     {}", summary.plan),
        format!("Memory:   {}", summary.forecast),
        format!("Budget:   {}\n", summary.budget),
        row(["Stage", "Peak", "Lower bound", "Read", "Resident layers"]),
    ];
    lines.extend(summary.stages.iter().map(|stage| {
        let StageSummary { name, resident_layers, reused_layers, .. } = stage;
        let [peak, bound, read] =
            [stage.peak_bytes, stage.lower_bound_bytes, stage.read_bytes].map(|bytes| Bytes(bytes).to_string());
        let resident = if *reused_layers > 0 { format!("{resident_layers} of {reused_layers}") } else { String::new() };
        row([name, &peak, &bound, &read, &resident])
    }));

    lines.push("\nLargest buffers".into());
    lines.extend(summary.stages.iter().map(|stage| {
        let largest = stage.buffers.iter().take(BUFFERS_SHOWN);
        let largest = largest.map(|buffer| format!("{} {}", buffer.name_in(stage.name), Bytes(buffer.capacity_bytes)));
        format!("{:<14}{}", stage.name, Vec::from_iter(largest).join(", "))
    }));

    lines.push("\nNever read".into());
    lines.extend(summary.never_read.iter().map(|Unread { component, what, bytes }| {
        format!("{component:<14}{}{what}", bytes.map(|bytes| format!("{}: ", Bytes(bytes))).unwrap_or_default())
    }));
    lines.join("\n")
}
