//! What planning costs at start, for the official weights at 1344x768 with 50 steps.

use criterion::{Criterion, criterion_group, criterion_main};
use h3run_plan::{Demand, Device, Model, Request, Residency, Schedule, Target, bind, trace};

fn planning(criterion: &mut Criterion) {
    let (model, target) = (Model::official(), Target::new(Device::Cuda));
    for frames in [124, 362] {
        let schedule = Schedule::even(49, [12.0, 3.0]).unwrap();
        let request =
            Request { width: 1344, height: 768, frames, tokens: 512, schedule, conditions: Default::default() };
        let program = trace(&model, &request, target);
        let layout = Demand::of(&program).place();
        let bound = bind(&program, &layout).unwrap();

        let mut group = criterion.benchmark_group(format!("{frames} frames"));
        group.sample_size(20);
        group.bench_function("trace", |bencher| bencher.iter(|| trace(&model, &request, target)));
        group.bench_function("place", |bencher| bencher.iter(|| Demand::of(&program).place()));
        group.bench_function("bind", |bencher| bencher.iter(|| bind(&program, &layout).unwrap()));
        group.bench_function("schedule loads", |bencher| bencher.iter(|| Residency::new(&bound, 20 << 30)));
    }
}

criterion_group!(benches, planning);
criterion_main!(benches);
