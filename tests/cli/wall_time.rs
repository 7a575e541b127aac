//! A run accounts for all of its time, and `plan` estimates the same parts.

use super::Sandbox;
use serde_json::Value;

fn sum(values: impl IntoIterator<Item = Value>) -> f64 {
    values.into_iter().map(|value| value.as_f64().unwrap()).sum()
}

#[test]
fn the_report_and_the_last_line_account_for_all_the_time() {
    let sandbox = Sandbox::new();
    let run = sandbox.generate("--seeds 1-2 --report report.json").succeeds();
    let report = sandbox.report("report.json");
    let parts = ["start_up_seconds", "output_seconds", "other_seconds"].map(|name| report[name].clone());
    assert!(parts.iter().all(|part| part.as_f64() > Some(0.0)), "{report}");
    let stages = report["stages"].as_array().unwrap().iter().map(|stage| stage["seconds"].clone());
    let seconds = report["seconds"].as_f64().unwrap();
    assert!((sum(parts) + sum(stages) - seconds).abs() < 1e-6, "{report}");

    assert!(run.stdout.ends_with(&format!("Generation time: {seconds:.2}s\n")), "{}", run.stdout);
    let last = run.stderr.lines().last().unwrap();
    assert!(last.starts_with(&format!("Time: {seconds:.2} s = start-up ")), "{last}");
    assert!(
        [" + denoise ", " + video_decode ", " + output ", " + other "].iter().all(|part| last.contains(part)),
        "{last}"
    );
}

#[test]
fn the_plan_estimates_the_same_parts() {
    let plan = Sandbox::empty().json("plan --device cuda --passes 4 --preset fast --memory 60GiB");
    let parts = ["start_up_seconds", "output_seconds"].map(|name| plan["estimate"][name].clone());
    assert!(parts.iter().all(|part| part.as_f64() > Some(0.0)), "{}", plan["estimate"]);
    let stages = plan["stages"].as_array().unwrap().iter().map(|stage| stage["estimated_seconds"].clone());
    assert!((sum(parts) + sum(stages) - plan["estimate"]["seconds"].as_f64().unwrap()).abs() < 1e-6);
}
