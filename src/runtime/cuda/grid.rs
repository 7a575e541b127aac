//! Cuts a long kernel's grid into several launches.
//!
//! A Spark may drive a display, which freezes while a kernel runs, and the driver ends a kernel that runs for seconds.

/// The most arithmetic in one launch. That is 0.27 s at the 90 TFLOP/s that bf16 attention reaches on GB10, and still
/// half a second at little over half that rate.
pub const LAUNCH_FLOPS_MAX: u64 = 24_000_000_000_000;

/// The arithmetic of one block of attention that attends to every key. A causal or a sparse block does less.
pub fn attention_block_flops(queries: u32, keys: u32, head_size: u32) -> u64 {
    4 * u64::from(queries) * u64::from(keys) * u64::from(head_size)
}

/// The part of a kernel's grid that one launch covers. The kernel adds `first_block` to its `blockIdx`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slice {
    pub first_block: [u32; 3],
    pub blocks: [u32; 3],
}

/// Covers `grid` in launch order with slices of nearly equal size. Each has at most `blocks_max` blocks, but at least
/// one.
pub fn slices(grid: [u32; 3], blocks_max: u64) -> impl Iterator<Item = Slice> {
    let mut room = blocks_max;
    let steps = grid.map(|count| {
        let cuts = u64::from(count).div_ceil(room.max(1)) as u32;
        room /= u64::from(count);
        count.div_ceil(cuts)
    });
    let starts = move |axis: usize| (0..grid[axis]).step_by(steps[axis] as usize);
    let corners = starts(2).flat_map(move |z| starts(1).flat_map(move |y| starts(0).map(move |x| [x, y, z])));
    corners.map(move |first_block| Slice {
        first_block,
        blocks: [0, 1, 2].map(|axis| steps[axis].min(grid[axis] - first_block[axis])),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slices_cover_every_block_once_and_stay_within_the_limit() {
        for grid @ [width, height, depth] in [[1, 1, 1], [7, 1, 1], [5, 3, 1], [4, 3, 5]] {
            for blocks_max in 0..=61 {
                let mut visits = vec![0; (width * height * depth) as usize];
                for Slice { first_block: [x, y, z], blocks: [across, down, deep] } in slices(grid, blocks_max) {
                    assert!(u64::from(across * down * deep) <= blocks_max.max(1));
                    for block in 0..across * down * deep {
                        let [x, y, z] = [x + block % across, y + block / across % down, z + block / across / down];
                        visits[((z * height + y) * width + x) as usize] += 1;
                    }
                }
                assert!(visits.iter().all(|&count| count == 1), "{grid:?} in slices of {blocks_max}");
            }
            assert_eq!(slices(grid, u64::MAX).count(), 1);
        }
    }
}
