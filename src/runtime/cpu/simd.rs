//! The inner loop of every matmul on the CPU, for AVX2, for NEON and in plain Rust.

pub const LANES: usize = 16;
pub type Lanes = [f32; LANES];
/// The rows that are summed at once. Six rows of sixteen sums fill twelve of AVX2's sixteen registers.
pub const STRIP_ROWS: usize = 6;

/// `sums[row] += scalars[row * row_step + k * depth_step] * panel[k]`, for each `k` in order.
///
/// Every version uses fused multiply-adds, so all give the same bits.
pub fn accumulate(sums: &mut [Lanes], scalars: &[f32], [row_step, depth_step]: [usize; 2], panel: &[Lanes]) {
    for (strip, sums) in sums.chunks_mut(STRIP_ROWS).enumerate() {
        let strip = Strip { scalars: &scalars[strip * STRIP_ROWS * row_step..], row_step, depth_step, panel };
        match sums.len() {
            1 => strip.accumulate::<1>(sums),
            2 => strip.accumulate::<2>(sums),
            3 => strip.accumulate::<3>(sums),
            4 => strip.accumulate::<4>(sums),
            5 => strip.accumulate::<5>(sums),
            _ => strip.accumulate::<STRIP_ROWS>(sums),
        }
    }
}

struct Strip<'a> {
    scalars: &'a [f32],
    row_step: usize,
    depth_step: usize,
    panel: &'a [Lanes],
}

impl Strip<'_> {
    fn accumulate<const ROWS: usize>(&self, sums: &mut [Lanes]) {
        let last = (ROWS - 1) * self.row_step + self.panel.len().saturating_sub(1) * self.depth_step;
        assert!(sums.len() == ROWS && last < self.scalars.len());
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
            // SAFETY: the features are present, and the last scalar is in bounds.
            return unsafe { self.with_avx2::<ROWS>(sums) };
        }
        #[cfg(target_arch = "aarch64")]
        if std::arch::is_aarch64_feature_detected!("neon") {
            // SAFETY: the feature is present, and the last scalar is in bounds.
            return unsafe { self.with_neon::<ROWS>(sums) };
        }
        self.plainly(sums);
    }

    fn plainly(&self, sums: &mut [Lanes]) {
        for (row, sums) in sums.iter_mut().enumerate() {
            for (k, lanes) in self.panel.iter().enumerate() {
                let scalar = self.scalars[row * self.row_step + k * self.depth_step];
                sums.iter_mut().zip(lanes).for_each(|(sum, lane)| *sum = scalar.mul_add(*lane, *sum));
            }
        }
    }

    /// Every index into `scalars` must be in bounds.
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2,fma")]
    unsafe fn with_avx2<const ROWS: usize>(&self, sums: &mut [Lanes]) {
        use std::arch::x86_64::{__m256, _mm256_fmadd_ps, _mm256_set1_ps};
        let mut registers: [[__m256; 2]; ROWS] = std::array::from_fn(|row| bytemuck::cast(sums[row]));
        for (k, lanes) in self.panel.iter().enumerate() {
            let lanes: [__m256; 2] = bytemuck::cast(*lanes);
            for (row, sums) in registers.iter_mut().enumerate() {
                // SAFETY: the caller checked the largest index.
                let scalar =
                    _mm256_set1_ps(unsafe { *self.scalars.get_unchecked(row * self.row_step + k * self.depth_step) });
                *sums = [_mm256_fmadd_ps(scalar, lanes[0], sums[0]), _mm256_fmadd_ps(scalar, lanes[1], sums[1])];
            }
        }
        sums.iter_mut().zip(registers).for_each(|(sums, registers)| *sums = bytemuck::cast(registers));
    }

    /// Every index into `scalars` must be in bounds.
    #[cfg(target_arch = "aarch64")]
    #[target_feature(enable = "neon")]
    unsafe fn with_neon<const ROWS: usize>(&self, sums: &mut [Lanes]) {
        use std::arch::aarch64::{float32x4_t, vfmaq_n_f32};
        let mut registers: [[float32x4_t; 4]; ROWS] = std::array::from_fn(|row| bytemuck::cast(sums[row]));
        for (k, lanes) in self.panel.iter().enumerate() {
            let lanes: [float32x4_t; 4] = bytemuck::cast(*lanes);
            for (row, sums) in registers.iter_mut().enumerate() {
                // SAFETY: the caller checked the largest index.
                let scalar = unsafe { *self.scalars.get_unchecked(row * self.row_step + k * self.depth_step) };
                sums.iter_mut().zip(lanes).for_each(|(sum, lanes)| *sum = vfmaq_n_f32(*sum, lanes, scalar));
            }
        }
        sums.iter_mut().zip(registers).for_each(|(sums, registers)| *sums = bytemuck::cast(registers));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn vector_and_plain_loops_give_the_same_bits() {
        let scalars: Vec<f32> = (0..13 * 40).map(|i| (i as f32).sin()).collect();
        let panel: Vec<Lanes> = (0..37).map(|k| std::array::from_fn(|i| ((k * 16 + i) as f32).cos())).collect();
        for (rows, steps @ [row_step, depth_step]) in (1..=13).flat_map(|rows| [(rows, [40, 1]), (rows, [1, 13])]) {
            let (mut fast, mut plain) = (vec![[0.5; LANES]; rows], vec![[0.5; LANES]; rows]);
            accumulate(&mut fast, &scalars, steps, &panel);
            Strip { scalars: &scalars, row_step, depth_step, panel: &panel }.plainly(&mut plain);
            assert_eq!(fast, plain);
        }
    }
}
