//! Joins the sound of a video's scenes, and of any clip before them, so that each lies exactly under its own frames.

use std::ops::Range;

#[derive(Default)]
pub struct Splice {
    /// The samples of one channel that have been passed on.
    written: u64,
    /// The place in the video of the rest of the current scene.
    scene: Range<u64>,
    /// The end of a clip's own sound, which fades into the scene's. It starts at the sample `fade_start`.
    fading: [Vec<f32>; 2],
    fade_start: u64,
}

impl Splice {
    /// A splice that follows a clip. `written` of the clip's samples have been passed on, and `fading` are the rest.
    pub fn after_clip(written: u64, fading: [Vec<f32>; 2]) -> Self {
        Self { written, scene: 0..0, fading, fade_start: written }
    }

    pub fn begin_scene(&mut self, samples: Range<u64>) {
        self.scene = samples;
    }

    /// Takes the scene's next samples, and returns the video's. It drops those that are already covered or that outlast
    /// the scene, and fills any gap that the scene before has left with silence.
    pub fn push(&mut self, channels: [&[f32]; 2]) -> [Vec<f32>; 2] {
        let start = self.scene.start;
        let wanted = self.written..self.scene.end.min(start + channels[0].len() as u64).max(self.written);
        (self.written, self.scene.start) = (wanted.end, start + channels[0].len() as u64);
        [0, 1].map(|channel| {
            let fading = &self.fading[channel];
            Vec::from_iter(wanted.clone().map(|sample| {
                let new = sample.checked_sub(start).map_or(0.0, |index| channels[channel][index as usize]);
                let index = (sample - self.fade_start) as usize;
                fading.get(index).map_or(new, |old| old + (new - old) * index as f32 / fading.len() as f32)
            }))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_scene_lies_at_its_own_samples() {
        let mut splice = Splice::after_clip(3, [vec![8.0; 2], vec![0.0; 2]]);
        let mut push = |scene: Option<Range<u64>>, samples: &[f32]| {
            scene.into_iter().for_each(|samples| splice.begin_scene(samples));
            splice.push([samples; 2])[0].clone()
        };
        assert_eq!(push(Some(0..7), &[1.0, 1.0]), [0.0; 0]);
        assert_eq!(push(None, &[1.0, 1.0, 2.0, 3.0]), [8.0, 5.0, 3.0]);
        assert_eq!(push(Some(7..9), &[4.0, 5.0, 6.0]), [0.0, 4.0, 5.0]);
        assert_eq!(push(Some(9..11), &[7.0]), [7.0]);
    }
}
