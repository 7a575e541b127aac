//! PyTorch's CPU generator, so that a seed gives the noise that `torch.randn` gives.

use rand_mt::Mt;

/// `randn` applies the Box-Muller transform to this many uniform numbers at a time.
const BLOCK: usize = 16;

pub struct Generator(Mt);

impl Generator {
    /// A seeded generator. As in PyTorch, only the low 32 bits of the seed count.
    pub fn new(seed: u64) -> Self {
        Self(Mt::new(seed as u32))
    }

    /// A number that is at least 0 and less than 1.
    pub fn uniform(&mut self) -> f32 {
        (self.0.next_u32() & 0xff_ffff) as f32 / (1 << 24) as f32
    }

    /// Normally distributed numbers. `count` must be a multiple of 16, as every latent's size is. PyTorch treats other
    /// counts differently.
    pub fn normal(&mut self, count: usize) -> Vec<f32> {
        assert!(count.is_multiple_of(BLOCK));
        let mut values: Vec<f32> = (0..count).map(|_| self.uniform()).collect();
        for block in values.chunks_mut(BLOCK) {
            let (firsts, seconds) = block.split_at_mut(BLOCK / 2);
            for (first, second) in firsts.iter_mut().zip(seconds) {
                let radius = (-2.0 * (1.0 - *first).ln()).sqrt();
                let angle = std::f32::consts::TAU * *second;
                (*first, *second) = (radius * angle.cos(), radius * angle.sin());
            }
        }
        values
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::testing::decode;

    /// PyTorch's own builds differ from one another in the last bits of their logarithms and sines.
    #[test]
    fn noise_is_pytorchs() {
        let golden =
            safetensors::SafeTensors::deserialize(include_bytes!("../../tests/golden/noise.safetensors")).unwrap();
        assert_eq!(golden.len(), 2);
        for (seed, tensor) in golden.tensors() {
            let expected = decode(h3run_plan::DType::F32, tensor.data());
            let mut generator = Generator::new(seed.parse().unwrap());
            let actual = [generator.normal(expected.len() - 32), generator.normal(32)].concat();
            assert!(actual.iter().zip(&expected).all(|(a, e)| (a - e).abs() <= 1e-6 * e.abs().max(1.0)), "seed {seed}");
        }
    }
}
