//! The plan as a table.

use super::figures::{BatchSummary, RanksSummary, StageSummary, Summary, TimeEstimate, Unread};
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
        format!("Budget:   {}", summary.budget),
        format!(
            "Smallest: --memory {}",
            Bytes(summary.smallest_budget_bytes).rounded_up().to_string().replace(' ', "")
        ),
    ];
    lines.extend(summary.estimate.iter().map(|TimeEstimate { seconds, pass_seconds, basis, .. }| {
        let last_pass = duration(pass_seconds.last().copied().unwrap_or(0.0));
        format!("Time:     about {}, with {last_pass} for the last pass, estimated from {basis}", duration(*seconds))
    }));
    if let Some(BatchSummary { takes, estimated_seconds: Some(seconds) }) = summary.batch {
        let time = if seconds < 7200.0 { duration(seconds) } else { format!("{:.1} h", seconds / 3600.0) };
        lines.push(format!("Batch:    about {time} for all {takes} takes"));
    }
    lines.extend(summary.ranks.iter().flat_map(ranks));
    lines.extend([String::new(), row(["Stage", "Peak", "Lower bound", "Read", "Resident layers"])]);
    lines.extend(summary.stages.iter().map(|stage| {
        let StageSummary { name, resident_layers, reused_layers, .. } = stage;
        let [peak, bound, read] =
            [stage.peak_bytes, stage.lower_bound_bytes, stage.read_bytes].map(|bytes| Bytes(bytes).to_string());
        let resident = if *reused_layers > 0 { format!("{resident_layers} of {reused_layers}") } else { String::new() };
        row([name, &peak, &bound, &read, &resident])
    }));

    lines.push(format!("\n{:<14}{:>11}{:>13}  TFLOP", "Work", "Estimate", "Moved"));
    let of_host = |name: &str, seconds| format!("{name:<14}{:>11}", duration(seconds));
    lines.extend(summary.estimate.iter().map(|estimate| of_host("start-up", estimate.start_up_seconds)));
    lines.extend(summary.stages.iter().map(|stage| {
        let mut flops = Vec::from_iter(&stage.flops);
        flops.sort_by(|a, b| b.1.total_cmp(a.1));
        let flops = Vec::from_iter(flops.iter().map(|(kind, flops)| format!("{kind} {:.2}", *flops / 1e12))).join(", ");
        let (time, moved) =
            (stage.estimated_seconds.map_or("-".into(), duration), Bytes(stage.moved_bytes).to_string());
        format!("{:<14}{time:>11}{moved:>13}  {flops}", stage.name)
    }));
    lines.extend(summary.estimate.iter().map(|estimate| of_host("output", estimate.output_seconds)));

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

fn ranks(summary: &RanksSummary) -> Vec<String> {
    let RanksSummary { each, alone, estimated_seconds, estimated_gain, .. } = summary;
    let (rate, together) = (summary.link_bytes_per_second / 1e9, duration(*estimated_seconds));
    let gain = match alone.as_ref().zip(*estimated_gain) {
        Some((alone, gain)) => {
            format!("about {gain:.2} times the speed of one GPU, {together} against {}", duration(alone.seconds()))
        }
        None => format!("one GPU alone would not fit; together they take about {together}"),
    };
    let row = |name: &str, [memory, smallest, pass, sent, received]: [&str; 5]| {
        format!("{name:<14}{memory:>11}{smallest:>13}{pass:>15}{sent:>13}{received:>13}")
    };
    let mut lines = vec![
        format!("Gain:     {gain}, estimated with a link of {rate} GB/s"),
        String::new(),
        row("Rank", ["Memory", "Smallest", "Sent a pass", "Sent", "Received"]),
    ];
    let named =
        each.iter().map(|rank| (rank.rank.to_string(), rank)).chain(alone.iter().map(|alone| ("alone".into(), alone)));
    lines.extend(named.map(|(name, rank)| {
        let [memory, smallest] = [rank.total_bytes, rank.smallest_budget_bytes].map(|bytes| Bytes(bytes).to_string());
        let [pass, sent, received] = [rank.pass_sent_bytes, rank.traffic.sent_bytes, rank.traffic.received_bytes]
            .map(|bytes| format!("{:.1} GB", bytes as f64 / 1e9));
        row(&name, [&memory, &smallest, &pass, &sent, &received])
    }));
    lines
        .push(format!("Each rank's memory includes an allowance of {} for NCCL.", Bytes(summary.nccl_allowance_bytes)));
    lines
}

fn duration(seconds: f64) -> String {
    if seconds < 600.0 { format!("{seconds:.1} s") } else { format!("{:.1} min", seconds / 60.0) }
}
