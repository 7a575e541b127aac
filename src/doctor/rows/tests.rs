//! The check on a narrow model, with right kernels and with a planted fault.

use super::*;
use crate::doctor::speed::tests::{narrow_model, request};
use crate::runtime::backend::Stopwatch;
use crate::runtime::testing::gpu;
use crate::testing::allocations::share_hot_threads;
use crate::testing::checks::skip;
use h3run_plan::{DType, Shape};
use std::ops::Range;

/// 141 rows, which is more than one block of queries, and three tiles of video, of which sparse attention keeps one.
fn small_request() -> Request {
    request([288, 32, 22], 4, 1)
}

#[test]
fn the_sample_has_the_ends_and_both_sides_of_boundaries() {
    let rows = sample::choose(38_222, 8, &mut Generator::new(0));
    assert!(
        [0, 63, 64, 127, 128, 19_199, 19_200, 38_143, 38_144, 38_207, 38_208, 38_221]
            .iter()
            .all(|row| rows.contains(row))
    );
    assert!(rows.is_sorted() && rows.len() < 48 && rows.last() == Some(&38_221));
    assert_eq!(sample::choose(1, 8, &mut Generator::new(0)), [0]);
}

#[test]
fn cuda_every_hot_kernel_is_sampled_and_agrees_with_the_cpu() {
    let Some(gpu) = gpu() else { return };
    let _threads = share_hot_threads();
    let rows = check(&gpu, None, &narrow_model(), &small_request()).unwrap();
    rows.cases.iter().for_each(|case| println!("{case}: {:.2} of the limit", case.share_of_limit));
    assert!(rows.problem().is_none(), "{rows}");

    let count = |name, dtype: &str| {
        rows.cases.iter().filter(|case| (case.stage, case.name, &*case.dtype) == (Stage::Denoise, name, dtype)).count()
    };
    assert!(count("matmul", "bf16") == 4 && count("matmul", "i8") >= 4);
    for name in ["add_norm", "qk_norm_rope", "swiglu", "residual", "attention", "attention_sparse", "attention_sol"] {
        assert!(count(name, "bf16") > 0, "{name}");
    }
    assert!(
        rows.cases.iter().any(|case| (case.stage, case.name, &*case.dtype) == (Stage::VideoDecode, "attention", "f16"))
    );
    if gpu.architecture < ARCHITECTURE_8BIT_MIN {
        return skip("fp8", "this GPU has no FP8, so some kernels have not run");
    }
    assert_eq!([count("matmul", "f8"), count("attention_8bit", "i8"), count("attention_8bit_sparse", "i8")], [4, 1, 1]);
    assert_eq!([count("route_tiles", "f32"), count("attention_8bit_sol", "i8")], [1, 1]);
    if !NVFP4_ARCHITECTURES.contains(&gpu.architecture) {
        return skip("nvfp4", "this GPU has no NVFP4, so some kernels have not run");
    }
    assert_eq!(count("matmul", "f4"), 4);
    assert!(["requantise", "add_norm", "swiglu"].iter().all(|name| count(name, "f4") > 0), "{rows}");
}

/// A back end whose kernels leave stale numbers in their last row, as a wrong bound would.
struct Faulty<'a>(&'a mut dyn Backend);

impl Backend for Faulty<'_> {
    fn run(&mut self, kernel: &Kernel<View>) -> Result {
        let mut outputs = Vec::new();
        // Stale bits in the mask of kept tiles would send the next kernel past the end of the sequence.
        kernel
            .map(|view, access| outputs.extend((access.is_result() && view.shape.dtype != DType::U8).then_some(*view)));
        self.0.run(kernel)?;
        for View { offset_bytes, shape: Shape { dtype, rows, cols, stride } } in outputs {
            let stale = vec![0x3c; dtype.bytes_of(cols.into()) as usize];
            self.0.upload(offset_bytes + dtype.bytes_of(u64::from((rows - 1) * stride)), &stale)?;
        }
        Ok(())
    }

    fn threads(&self) -> usize {
        self.0.threads()
    }
    fn prepare(&mut self, program: &Program) -> Result {
        self.0.prepare(program)
    }
    fn run_timed(&mut self, kernel: &Kernel<View>) -> Result<Stopwatch> {
        self.0.run_timed(kernel)
    }
    fn upload(&mut self, offset_bytes: u64, bytes: &[u8]) -> Result {
        self.0.upload(offset_bytes, bytes)
    }
    fn download(&mut self, offset_bytes: u64, bytes: &mut [u8]) -> Result {
        self.0.download(offset_bytes, bytes)
    }
    fn poison(&mut self, range_bytes: Range<u64>) -> Result {
        self.0.poison(range_bytes)
    }
    fn fence(&mut self) -> Result<usize> {
        self.0.fence()
    }
    fn drain(&mut self) -> Result {
        self.0.drain()
    }
}

/// Plants the fault in the kernels of one name and type.
struct Planted([&'static str; 2], RowSampler);

impl Probe for Planted {
    fn run(
        &mut self,
        stage: &StageOps,
        traced: &Kernel<Tensor>,
        placed: &Kernel<View>,
        backend: &mut dyn Backend,
    ) -> Result {
        let work = Work::of(traced, 1.0);
        if [work.name, &work.dtype] == self.0 {
            self.1.run(stage, traced, placed, &mut Faulty(backend))
        } else {
            self.1.run(stage, traced, placed, backend)
        }
    }
}

#[test]
fn cuda_a_fault_in_the_last_row_is_caught_and_only_its_kernel_is_blamed() {
    let Some(gpu) = gpu() else { return };
    let (_threads, request) = (share_hot_threads(), small_request());
    for (mode, planted, blamed, dtype) in [
        (MODES[1], "product", "matmul", "i8"),
        (MODES[4], "route_tiles", "route_tiles", "f32"),
        (MODES[2], "attention_8bit", "attention_8bit", "i8"),
        (MODES[5], "product", "matmul", "f4"),
    ] {
        let lacks_nvfp4 = dtype == "f4" && !NVFP4_ARCHITECTURES.contains(&gpu.architecture);
        if lacks_nvfp4 || (mode.is_attention_8bit && gpu.architecture < ARCHITECTURE_8BIT_MIN) {
            return skip("fp8", "this GPU lacks FP8 or NVFP4");
        }
        let (model, mut probe) =
            (mode.one_layer_of(&narrow_model()), Planted([planted, dtype], RowSampler::new().unwrap()));
        let run = mode.trial(&gpu, None, &model, &request).prepare(|execution, executor| {
            probe.1.count_calls(execution.bound.program());
            executor.run_probed(execution, &mut Discard, Some(&mut probe))
        });
        run.unwrap();
        let rows = Rows { rows: request.rows(), cases: probe.1.cases };
        let is_planted = |case: &Case| case.name == blamed && case.dtype == dtype;
        assert!(rows.cases.iter().all(|case| case.problem.is_some() == is_planted(case)), "{rows}");
        assert!(
            dtype != "i8" || rows.to_string().contains("in row 140 of 141, the GPU differs from the CPU"),
            "{rows}"
        );
    }
}
