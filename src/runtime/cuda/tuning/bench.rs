//! Times every method of one int8 matmul on random operands, and checks that they all give the same bytes.

use crate::error::Result;
use crate::runtime::cuda::arguments::Operand;
use crate::runtime::cuda::driver::DeviceMemory;
use crate::runtime::cuda::int8;
use crate::runtime::cuda::int8_method::{Int8Shape, Method};
use crate::runtime::cuda::launcher::Launcher;
use crate::runtime::cuda::parity::operands::{Data, encode};
use crate::runtime::random::Generator;
use h3run_plan::{ALIGNMENT_BYTES, Access, DType, Int8Matmul, Shape};

/// The timed runs, of which the fastest is kept. They follow the run whose result is checked, which warms the GPU up.
const TIMED_RUNS: usize = 3;
/// An operand repeats this many random values. The number is prime, so that no two rows are alike.
const PATTERN_VALUES: u32 = 262_139;
const DOWNLOAD_BYTES: usize = 4 << 20;

pub struct Bench<'a> {
    pub launcher: &'a mut Launcher,
    pub arena: &'a DeviceMemory,
    /// The arena's bytes from here on are overwritten.
    pub first_byte: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    Seconds(f64),
    /// Its result is not that of the first method that ran.
    OtherBytes,
    /// cuBLASLt has fewer algorithms for this shape, or refuses to run this one.
    NotOffered,
}

pub struct Timed {
    pub shape: Int8Shape,
    pub rows: u32,
    pub outcomes: Vec<(Method, Outcome)>,
}

impl Timed {
    pub fn fastest(&self) -> Method {
        let timed = self.outcomes.iter().filter_map(|&(method, outcome)| match outcome {
            Outcome::Seconds(seconds) => Some((method, seconds)),
            _ => None,
        });
        timed.min_by(|a, b| a.1.total_cmp(&b.1)).expect("the first method that runs agrees with itself").0
    }
}

pub fn operand_bytes(matmul: &Int8Matmul<Shape>) -> u64 {
    let mut total_bytes = 0;
    matmul.map(&mut |shape, _| total_bytes += shape.extent_bytes().next_multiple_of(ALIGNMENT_BYTES));
    total_bytes
}

impl Bench<'_> {
    pub fn time(&mut self, matmul: &Int8Matmul<Shape>) -> Result<Timed> {
        let (mut end_bytes, mut inputs) = (self.first_byte, Vec::new());
        let placed = matmul.map(&mut |&shape, access| {
            let start_bytes = end_bytes;
            end_bytes += shape.extent_bytes().next_multiple_of(ALIGNMENT_BYTES);
            if access == Access::Read {
                inputs.push((start_bytes, shape));
            }
            (start_bytes, Operand::new(self.arena.span(start_bytes..start_bytes + shape.extent_bytes()), shape))
        });
        let mut generator = Generator::new(14);
        for (start_bytes, shape) in inputs {
            self.fill(start_bytes, shape, &mut generator)?;
        }

        let (k, shape) = (placed.map(&mut |&(_, operand), _| operand), Int8Shape::of(matmul));
        let (offered, mut expected) = (self.launcher.blas.candidate_count(&int8::sums_of(&k)), None);
        let outcomes = Method::all(self.launcher.uses_wgmma).map(|method| {
            if matches!(method, Method::Library { candidate } if candidate >= offered) {
                return Ok((method, Outcome::NotOffered));
            }
            self.launcher.int8_methods.insert(shape, method);
            let checksum = match int8::prepare(self.launcher, &k).and_then(|()| self.checksum_of_result(&k, placed.y.0))
            {
                // A fault of the GPU itself is not lost here, since the fused kernels then fail too.
                Err(_) if matches!(method, Method::Library { .. }) => return Ok((method, Outcome::NotOffered)),
                checksum => checksum?,
            };
            let agrees = *expected.get_or_insert(checksum) == checksum;
            Ok((method, if agrees { Outcome::Seconds(self.least_seconds(&k)?) } else { Outcome::OtherBytes }))
        });
        Ok(Timed { shape, rows: matmul.y.rows, outcomes: outcomes.collect::<Result<_>>()? })
    }

    /// Fills an operand with random values. Tensor cores draw less power over zeros, and can then run faster.
    fn fill(&self, start_bytes: u64, shape: Shape, generator: &mut Generator) -> Result {
        // The scales bring the sums near 1, where SwiGLU is curved and f16 does not overflow.
        let spread = match shape.dtype {
            DType::I8 => 127.0,
            DType::F32 => 1.0 / 512.0,
            _ => 0.25,
        };
        let count = shape.elements().min(PATTERN_VALUES.into()) as u32;
        let pattern = encode(shape.dtype, &Data::random(generator, shape.dtype, [1, count], spread).values);
        let end_bytes = start_bytes + shape.extent_bytes();
        (start_bytes..end_bytes).step_by(pattern.len()).try_for_each(|first_byte| {
            let span = self.arena.span(first_byte..end_bytes.min(first_byte + pattern.len() as u64));
            span.write(&self.launcher.stream, &pattern[..span.bytes as usize])
        })
    }

    fn checksum_of_result(&self, k: &Int8Matmul<Operand>, y_start_bytes: u64) -> Result<u32> {
        let (stream, end_bytes) = (&self.launcher.stream, y_start_bytes + k.y.shape.extent_bytes());
        // Otherwise a method that wrote nothing would pass with the result of the one before.
        self.arena.span(y_start_bytes..end_bytes).fill(stream, 0xff)?;
        int8::launch(self.launcher, k)?;
        let (mut hasher, mut block) = (crc32fast::Hasher::new(), vec![0; DOWNLOAD_BYTES]);
        for first_byte in (y_start_bytes..end_bytes).step_by(DOWNLOAD_BYTES) {
            let span = self.arena.span(first_byte..end_bytes.min(first_byte + DOWNLOAD_BYTES as u64));
            span.read(stream, &mut block[..span.bytes as usize])?;
            hasher.update(&block[..span.bytes as usize]);
        }
        Ok(hasher.finalize())
    }

    fn least_seconds(&self, k: &Int8Matmul<Operand>) -> Result<f64> {
        let stopwatches = [(); TIMED_RUNS].map(|()| self.launcher.timed(|| int8::launch(self.launcher, k)));
        stopwatches.into_iter().try_fold(f64::INFINITY, |least, stopwatch| Ok(least.min(stopwatch?()?)))
    }
}
