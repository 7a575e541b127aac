//! Whole runs of the tiny model: memory layout and residency change no byte, and nothing is allocated.

use super::fixture::{Fixture, Results};
use crate::error::{Error, Result};
use crate::runtime::executor::*;
use crate::runtime::reader::Io;
use crate::runtime::testing::gpu;
use crate::testing::allocations::{COUNT, IS_COUNTING, own_hot_threads, share_hot_threads};
use crate::weights::tiny;
use h3run_plan::*;
use std::sync::atomic::Ordering::SeqCst;

const DENOISE: usize = 5;
const VIDEO_DECODE: usize = 6;

fn resident(bound: &Bound) -> Residency {
    Residency::new(bound, u64::MAX)
}

fn one_resident_layer(bound: &Bound) -> Residency {
    Residency::new(
        bound,
        bound.stage(DENOISE).peak_bytes + bound.program().stages[DENOISE].slots_bytes.iter().sum::<u64>(),
    )
}

fn memory_changes_no_byte(fixture: &Fixture) {
    let (planned, unshared) = (fixture.planned(), Demand::of(&fixture.program).place_without_reuse());
    assert!(planned.arena_bytes() < unshared.arena_bytes());
    let (expected, read_once) = fixture.run(&unshared, resident, Io::Mapped);
    assert!(
        expected
            .0
            .iter()
            .any(|(output, bytes)| *output == Output::Frames && bytes.iter().any(|&byte| byte != bytes[0]))
    );

    let (streamed, read_often) = fixture.run(&planned, Residency::streamed, Io::Direct);
    assert!(streamed == expected);
    assert!(
        [DENOISE, VIDEO_DECODE].iter().all(|&stage| read_often[stage] > read_once[stage]),
        "both looping stages must stream"
    );
    assert!(fixture.run(&planned, resident, Io::Direct).0 == expected);
    assert!(fixture.run(&unshared, one_resident_layer, Io::Direct).0 == expected);
}

#[test]
fn layout_residency_and_reading_change_no_byte() {
    memory_changes_no_byte(&Fixture::new(None));
}

#[test]
fn cuda_layout_residency_and_reading_change_no_byte() {
    let Some(gpu) = gpu() else { return };
    memory_changes_no_byte(&Fixture::new(Some(gpu)));
}

#[test]
fn chunks_of_rows_and_batches_of_tiles_do_not_change_the_model() {
    let [chunked, whole] = [Fixture::new(None), Fixture::for_target(None, Target::new(Device::Cpu))]
        .map(|fixture| fixture.run(&fixture.planned(), resident, Io::Direct).0);
    assert!(chunked == whole);
}

/// Counts from before the first op until after the last. If `plants` is set, it allocates on the hot path itself.
struct Counter {
    plants: bool,
}

impl Observer for Counter {
    fn advanced(&self, _: usize, _: usize) {
        IS_COUNTING.store(true, SeqCst);
        std::hint::black_box(self.plants.then(|| Box::new(0)));
    }

    fn finished(&self) {
        IS_COUNTING.store(false, SeqCst);
    }
}

fn allocations(fixture: &Fixture, io: Io, plants: bool) -> usize {
    allocations_into(&mut Results::default(), fixture, io, plants)
}

fn allocations_into(results: &mut Results, fixture: &Fixture, io: Io, plants: bool) -> usize {
    let _threads = own_hot_threads();
    COUNT.store(0, SeqCst);
    fixture.try_run(&fixture.planned(), Residency::streamed, io, &Counter { plants }, results).unwrap();
    COUNT.load(SeqCst)
}

#[test]
fn the_hot_path_allocates_nothing() {
    let fixture = Fixture::new(None);
    assert_eq!(allocations(&fixture, Io::Direct, false), 0);
    assert_eq!(allocations(&fixture, Io::Mapped, false), 0);
    assert!(allocations(&fixture, Io::Direct, true) > 0, "the counter must see a planted allocation");
}

#[test]
fn waiting_on_disk_allocates_nothing() {
    let shared = |model: &Model, request: &Request| {
        trace_shared(model, &[(0, request), (1, request)], &[(0, request)], Target::new(Device::Cpu))
    };
    assert_eq!(allocations(&Fixture::of(None, &tiny::model(), Vec::new(), 22, shared), Io::Direct, false), 0);
}

fn fastest_pass_keeps_the_rules(fixture: &Fixture) {
    let (unshared, mut results) = (Demand::of(&fixture.program).place_without_reuse(), Results::default());
    assert_eq!(allocations_into(&mut results, fixture, Io::Direct, false), 0);
    assert!(results == fixture.run(&unshared, resident, Io::Direct).0);
}

#[test]
fn sparse_attention_allocates_nothing_and_memory_changes_no_byte() {
    fastest_pass_keeps_the_rules(&Fixture::fastest(None));
}

#[test]
fn cuda_8_bit_sparse_pass_allocates_nothing_and_memory_changes_no_byte() {
    let Some(gpu) = gpu() else { return };
    fastest_pass_keeps_the_rules(&Fixture::fastest(Some(gpu)));
}

#[test]
fn a_draft_allocates_nothing_and_memory_changes_no_byte() {
    fastest_pass_keeps_the_rules(&Fixture::draft(None));
}

#[test]
fn cuda_a_draft_allocates_nothing_and_memory_changes_no_byte() {
    let Some(gpu) = gpu() else { return };
    fastest_pass_keeps_the_rules(&Fixture::draft(Some(gpu)));
}

/// Run alone, this also covers the first call of each CUDA function.
#[test]
fn cuda_hot_path_allocates_nothing() {
    let Some(gpu) = gpu() else { return };
    assert_eq!(allocations(&Fixture::new(Some(gpu)), Io::Direct, false), 0);
}

#[test]
fn a_failure_to_write_ends_the_run_with_that_failure() {
    struct FullDisk;
    impl Sink for FullDisk {
        fn accept(&mut self, _: Output, _: &[u8]) -> Result {
            Err(Error::failed("no space"))
        }
    }
    let (fixture, _threads) = (Fixture::new(None), share_hot_threads());
    let error = fixture.try_run(&fixture.planned(), resident, Io::Direct, &Unobserved, &mut FullDisk).unwrap_err();
    assert_eq!(error.to_string(), "no space");
}

#[test]
fn a_shard_that_shrinks_ends_the_run_and_is_named() {
    let (fixture, _threads) = (Fixture::new(None), share_hot_threads());
    let shard =
        fixture.weights.files.iter().find(|file| file.ends_with("transformer_ref/shard-1.safetensors")).unwrap();
    std::fs::File::options().write(true).open(shard).unwrap().set_len(10_001).unwrap();
    for io in [Io::Direct, Io::Mapped] {
        let error =
            fixture.try_run(&fixture.planned(), resident, io, &Unobserved, &mut Results::default()).unwrap_err();
        assert!(error.to_string().contains("shard-1.safetensors: it has become shorter"), "{error}");
    }
}
