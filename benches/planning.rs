//! What planning costs at start, for the official weights at 1344x768 with 50 steps.
//!
//! `h3run plan` makes every check that a run makes before it allocates, so the whole command is what is timed.

use criterion::{Criterion, SamplingMode, criterion_group, criterion_main};
use h3run_plan::{Bytes, Device, Model, Request, Residency, Schedule, Scope, Target, bind, outline, trace};
use std::hint::black_box;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

const BATCH_LINES: usize = 1000;
const BATCH_RATIO_MAX: f64 = 20.0;
const REFUSAL_RATIO_MAX: f64 = 10.0;
const REFUSAL_BYTES_MAX: u64 = 300_000_000;
const DOES_NOT_FIT: i32 = 3;

fn steps(criterion: &mut Criterion) {
    let (model, target) = (Model::official(), Target::new(Device::Cuda));
    for frames in [124, 362] {
        let schedule = Schedule::even(49, [12.0, 3.0]).unwrap();
        let request =
            Request { width: 1344, height: 768, frames, tokens: 512, schedule, conditions: Default::default() };
        let (demand, program) =
            (outline(&model, &request, target, Scope::WHOLE).demand, trace(&model, &request, target));
        let layout = demand.place();
        let bound = bind(&program, &layout).unwrap();

        let mut group = criterion.benchmark_group(format!("{frames} frames"));
        group.sample_size(20).sampling_mode(SamplingMode::Flat);
        group.bench_function("outline", |bencher| bencher.iter(|| outline(&model, &request, target, Scope::WHOLE)));
        group.bench_function("place", |bencher| bencher.iter(|| black_box(&demand).place()));
        group.bench_function("trace", |bencher| bencher.iter(|| trace(&model, &request, target)));
        group.bench_function("bind", |bencher| bencher.iter(|| bind(&program, &layout).unwrap()));
        group.bench_function("schedule loads", |bencher| bencher.iter(|| Residency::new(&bound, 20 << 30)));
    }
}

/// Runs `h3run plan` for an assumed Spark, and returns its exit status. `data_bytes_max` limits its heap.
fn plan(folder: &Path, flags: &str, data_bytes_max: Option<u64>) -> Option<i32> {
    let limit = data_bytes_max.map_or("unlimited".into(), |bytes| (bytes >> 10).to_string());
    let mut shell = Command::new("sh");
    shell.args(["-c", r#"ulimit -d "$0" && exec "$@""#, &limit, env!("CARGO_BIN_EXE_h3run"), "plan"]);
    shell.args(flags.split(' ')).current_dir(folder).env("CUDA_VISIBLE_DEVICES", "").env("HF_HUB_OFFLINE", "1");
    shell.stdout(Stdio::null()).stderr(Stdio::null()).status().unwrap().code()
}

fn median_seconds(folder: &Path, flags: &str, status: i32) -> f64 {
    let mut seconds = [(); 7].map(|()| {
        let began = Instant::now();
        assert_eq!(plan(folder, flags, None), Some(status), "h3run plan {flags}");
        began.elapsed().as_secs_f64()
    });
    seconds.sort_by(f64::total_cmp);
    seconds[seconds.len() / 2]
}

fn commands(_: &mut Criterion) {
    let folder = tempfile::tempdir().unwrap();
    // Every line has a prompt of another length, from about 170 to 500 tokens.
    let line = |index| format!(r#"{{"prompt": "{}", "seed": {index}}}"#, "x".repeat(500 + index)) + "\n";
    std::fs::write(folder.path().join("one.jsonl"), line(BATCH_LINES)).unwrap();
    std::fs::write(folder.path().join("all.jsonl"), String::from_iter((0..BATCH_LINES).map(line))).unwrap();

    let longest = "--num-frames 3609 --memory 24GiB";
    for (name, flags, usual_flags, status, ratio_max) in [
        ("a batch of 1,000 lines", "--batch all.jsonl", "--batch one.jsonl", 0, BATCH_RATIO_MAX),
        ("refusing 3,609 frames", longest, "--memory 2GiB", DOES_NOT_FIT, REFUSAL_RATIO_MAX),
    ] {
        let [seconds, usual_seconds] = [flags, usual_flags].map(|flags| median_seconds(folder.path(), flags, status));
        let ratio = seconds / usual_seconds;
        let verdict = if ratio < ratio_max { "met" } else { "MISSED" };
        println!(
            "{name}: {seconds:.3} s, {ratio:.1} times `{usual_flags}` ({usual_seconds:.3} s); \
             target {ratio_max}: {verdict}"
        );
    }

    let limits_bytes = Vec::from_iter((1..=2048).map(|mib| mib << 20));
    let too_small =
        limits_bytes.partition_point(|&bytes| plan(folder.path(), longest, Some(bytes)) != Some(DOES_NOT_FIT));
    let bytes = limits_bytes[too_small];
    let verdict = if bytes < REFUSAL_BYTES_MAX { "met" } else { "MISSED" };
    println!("refusing 3,609 frames needs {} of heap; target 300 MB: {verdict}", Bytes(bytes));
}

criterion_group!(benches, commands, steps);
criterion_main!(benches);
