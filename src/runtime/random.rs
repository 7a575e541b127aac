//! PyTorch's CPU generator: a Mersenne Twister, and `torch.randn` on top of it.

const WORDS: usize = 624;
/// `randn` transforms this many uniform numbers at a time.
const BLOCK: usize = 16;

pub struct Generator {
    state: [u32; WORDS],
    next: usize,
}

impl Generator {
    /// As in PyTorch, only the low 32 bits of the seed count.
    pub fn new(seed: u64) -> Self {
        let mut state = [seed as u32; WORDS];
        for i in 1..WORDS {
            state[i] = (state[i - 1] ^ (state[i - 1] >> 30)).wrapping_mul(1_812_433_253).wrapping_add(i as u32);
        }
        Self { state, next: 0 }
    }

    fn word(&mut self) -> u32 {
        let (i, following) = (self.next, (self.next + 1) % WORDS);
        let mixed = (self.state[i] & 0x8000_0000) | (self.state[following] & 0x7fff_ffff);
        let mut word = self.state[(i + 397) % WORDS] ^ (mixed >> 1) ^ ((mixed & 1) * 0x9908_b0df);
        (self.state[i], self.next) = (word, following);
        word ^= word >> 11;
        word ^= (word << 7) & 0x9d2c_5680;
        word ^= (word << 15) & 0xefc6_0000;
        word ^ (word >> 18)
    }

    /// From 0 up to 1.
    pub fn uniform(&mut self) -> f32 {
        (self.word() & 0xff_ffff) as f32 / (1 << 24) as f32
    }

    /// `count` is a multiple of 16, as every latent's size is. PyTorch treats other counts differently.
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
