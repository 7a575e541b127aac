//! TAEH3, the light video decoder: a small CNN that turns one latent frame at a time into four frames.
//!
//! Its only link across time is that each memory block also sees its own input from the frame before. A frame has a
//! row for each pixel and a column for each channel, and is f16 on a GPU.

use super::video_decode::probe;
use crate::DType::{F16, F32, I32, U8};
use crate::geometry::{CHUNK_LATENTS, LATENT_FRAMES, LATENT_PIXELS, TAIL_LATENTS};
use crate::trace::Tracer;
use crate::weights::GroupBuilder;
use crate::{
    ActivationFn, Component, ConvWindow, Convolve, Elementwise, Gather, Input, Item, Kernel, Op, Output, PaddingMode,
    PixelShuffle, Request, Segment, Shape, Spooled, Tensor, Transpose,
};

/// The channels of the latents. TAEH3 has no config, and only ever these widths.
pub const LIGHT_DECODER_CHANNELS: u32 = 24;
const BLOCKS: u32 = 3;
/// The outputs of the last convolution: red, green and blue for two by two pixels.
const OUTPUT_CHANNELS: u32 = 12;

/// One level of the decoder. It has memory blocks, and then doubles the height and the width.
struct LevelSpec {
    /// The index of its first module in the checkpoint.
    first: u32,
    channels: u32,
    /// The number of frames that it makes of each one.
    frames: u32,
    next_channels: u32,
    /// The names of its buffers for what the blocks remember, and for its new frames.
    buffers: [&'static str; 2],
}

const LEVELS: [LevelSpec; 3] = [
    LevelSpec { first: 3, channels: 256, frames: 1, next_channels: 128, buffers: ["memory_1", "grown_1"] },
    LevelSpec { first: 9, channels: 128, frames: 2, next_channels: 64, buffers: ["memory_2", "grown_2"] },
    LevelSpec { first: 15, channels: 64, frames: 2, next_channels: 64, buffers: ["memory_3", "grown_3"] },
];

#[derive(Clone, Copy)]
struct Conv2d {
    /// The weights, in the order in which [`Convolve`] takes them.
    weight: Tensor,
    bias: Option<Tensor>,
    taps: u32,
}

/// The convolutions in the order in which they run.
#[derive(Clone)]
pub struct LightDecoder {
    first: Conv2d,
    levels: [UpBlock; 3],
    last: Conv2d,
}

#[derive(Clone)]
struct UpBlock {
    memory_blocks: [[Conv2d; 3]; BLOCKS as usize],
    grow: Conv2d,
    upsample: Conv2d,
}

/// The state of one run over a clip.
struct Decoding<'a> {
    decoder: &'a LightDecoder,
    request: &'a Request,
    /// For each level, a frame for each memory block: its latest input. It is absent before the level's first frame.
    memories: [Option<Tensor>; 3],
    /// Whether the frames are checked for NaN. A preview's are not, since it must never end a run.
    is_probed: bool,
}

pub fn decode(p: &mut Tracer, request: &Request, latents: Tensor, segment: Segment) {
    let (decoder, rows_per_frame) = (LightDecoder::load(p), request.rows_per_frame());
    let mut decoding = Decoding { decoder: &decoder, request, memories: [None; 3], is_probed: true };
    let indices = decoding.upload_indices(p);
    let carry = |level: usize| Spooled::own(Item::DecoderCarry(level as u32));
    if !segment.is_first {
        for (level, spec) in LEVELS.iter().enumerate() {
            let pixels: u32 = decoding.size_at(level).iter().product();
            let memory = p.buffer(spec.buffers[0], p.target.float(F16), BLOCKS * pixels, spec.channels);
            p.push(Op::Restore(carry(level), 0, memory));
            decoding.memories[level] = Some(memory);
        }
    }
    // The tail of a segment is the start of the next, which decodes it.
    let latent_frames = request.latent_frames() - if segment.is_last { 0 } else { TAIL_LATENTS };
    // The first latent of each chunk stands for one frame, which is the last of its four.
    let frames_of = |latent| if latent % CHUNK_LATENTS == 0 { 1 } else { LATENT_FRAMES };
    for (latent, count) in p.repeat_by_kind(0..latent_frames, frames_of) {
        let frames = decoding.next(p, latents.row_block(latent, rows_per_frame), indices, count);
        p.push(Op::Download(Output::Frames, frames));
        p.push(Op::EndTile);
    }
    if !segment.is_last {
        for (level, memory) in decoding.memories.into_iter().flatten().enumerate() {
            p.push(Op::Save(carry(level), 0, memory));
        }
    }
}

impl Decoding<'_> {
    fn upload_indices(&self, p: &mut Tracer) -> Tensor {
        p.upload("frame_indices", Input::FrameIndices, I32, self.size_at(0).iter().product(), LIGHT_DECODER_CHANNELS)
    }

    /// Decodes the rows of the next latent frame, and returns the last `count` of its frames.
    fn next(&mut self, p: &mut Tracer, rows: Tensor, indices: Tensor, count: u32) -> Tensor {
        let (gathered, height) = (p.buffer_like("gathered", F32, indices), self.request.height);
        p.run(Kernel::Gather(Gather { x: rows, indices, y: gathered }));
        let x = p.buffer_like("clamped", p.target.float(F16), gathered);
        p.elementwise(Elementwise { activation: ActivationFn::SoftClamp, ..Elementwise::copy(gathered, x) });
        let x = self.decoder.first.apply(p, "state", x, self.size_at(0), with_relu);

        let frames = p.buffer("frames", U8, count * height, 3 * self.request.width);
        let kept = |index: u32| Some(frames.row_block((index + count).checked_sub(LATENT_FRAMES)?, height));
        self.run_from(p, 0, x, &Vec::from_iter((0..LATENT_FRAMES).map(kept)));
        frames
    }

    /// The height and the width of a level's input.
    fn size_at(&self, level: usize) -> [u32; 2] {
        [self.request.height, self.request.width].map(|side| (side / LATENT_PIXELS) << level)
    }

    /// Takes one frame through `level` and all the later ones. `targets` has a place for each finished frame that comes
    /// of it, or `None` for one that is dropped.
    fn run_from(&mut self, p: &mut Tracer, level: usize, x: Tensor, targets: &[Option<Tensor>]) {
        let (spec, w, size) = (&LEVELS[level], &self.decoder.levels[level], self.size_at(level));
        let x = self.run_memory_blocks(p, level, x);
        // The reference enlarges before this 1x1 convolution. Enlarging after it is the same, at a quarter of the work.
        let grown = w.grow.apply(p, spec.buffers[1], x, size, |conv| conv);
        let is_last = level + 1 == LEVELS.len();
        for (index, targets) in (0..).zip(targets.chunks(targets.len() / spec.frames as usize)) {
            if is_last && targets[0].is_none() {
                continue;
            }
            let x = w.upsample.apply(p, "state", grown.col_block(index, spec.channels), size, |conv| Convolve {
                window: ConvWindow { upsample_log2: 1, ..conv.window },
                has_relu: is_last,
                ..conv
            });
            match targets[0] {
                Some(frame) if is_last => self.finish_frame(p, x, frame),
                _ => self.run_from(p, level + 1, x, targets),
            }
        }
    }

    fn run_memory_blocks(&mut self, p: &mut Tracer, level: usize, mut x: Tensor) -> Tensor {
        let (size, pixels, has_past) = (self.size_at(level), x.shape.rows, self.memories[level].is_some());
        let memory = *self.memories[level]
            .get_or_insert_with(|| p.buffer(LEVELS[level].buffers[0], x.shape.dtype, BLOCKS * pixels, x.shape.cols));
        for (index, [first, second, third]) in (0..).zip(&self.decoder.levels[level].memory_blocks) {
            let remembered = memory.row_block(index, pixels);
            // Before the first frame the memory is zeros, so that half of the weights is left out.
            let weight = if has_past { first.weight } else { first.weight.split_cols::<2>()[1] };
            let earlier = has_past.then_some(remembered);
            let inner = first.apply(p, "inner", x, size, |conv| Convolve { earlier, weight, ..with_relu(conv) });
            p.elementwise(Elementwise::copy(x, remembered));
            let branch = second.apply(p, "branch", inner, size, with_relu);
            x = third
                .apply(p, "state", branch, size, |conv| Convolve { residual: Some(remembered), ..with_relu(conv) });
        }
        x
    }

    fn finish_frame(&self, p: &mut Tracer, x: Tensor, frame: Tensor) {
        let levels = self.decoder.last.apply(p, "levels", x, self.size_at(LEVELS.len()), |conv| conv);
        if self.is_probed {
            // The smallest frame has 256 of these rows.
            probe(p, levels.reshape(levels.shape.rows / 32));
        }
        p.run(Kernel::PixelShuffle(PixelShuffle { x: levels, y: frame }));
    }
}

fn with_relu(conv: Convolve<Tensor>) -> Convolve<Tensor> {
    Convolve { has_relu: true, ..conv }
}

impl Conv2d {
    /// Convolves a frame into a buffer called `name`. `adjust` adds any options to the plain kernel.
    fn apply(
        self,
        p: &mut Tracer,
        name: &'static str,
        x: Tensor,
        [height, width]: [u32; 2],
        adjust: impl FnOnce(Convolve<Tensor>) -> Convolve<Tensor>,
    ) -> Tensor {
        let (Self { weight, bias, taps }, padding_mode) = (self, PaddingMode::Zeros);
        let window = ConvWindow {
            height,
            width,
            upsample_log2: 0,
            taps,
            stride: 1,
            time_stride: 1,
            lead_frames: 0,
            padding: taps / 2,
            padding_mode,
        };
        // The size of `y` depends on the options, so `x` holds its place until they are known.
        let conv = adjust(Convolve { bias, ..Convolve::new(x, weight, x, window) });
        let y = p.buffer(name, x.shape.dtype, conv.window.output_size().iter().product(), weight.shape.rows);
        p.run(Kernel::Convolve(Convolve { y, ..conv }));
        y
    }
}

impl LightDecoder {
    /// Loads the weights and reorders them, once, since every frame uses all of them.
    fn load(p: &mut Tracer) -> Self {
        let declared = p.declare(Component::LightDecoder, "decoder.", Self::declare);
        p.keep(declared).reordered(p)
    }

    /// Loads the weights for previews, in a stage that keeps other weights. All that it returns lies in values, which
    /// outlive this stage.
    pub fn load_for_later_stage(p: &mut Tracer) -> Self {
        let declared = p.declare(Component::LightDecoder, "decoder.", Self::declare);
        p.with(&declared, |p, stored| {
            let mut decoder = stored.clone().reordered(p);
            let biases = Vec::from_iter(decoder.convs().filter_map(|(conv, _)| conv.bias.as_mut()));
            let all = p.buffer("biases", F32, biases.len() as u32, LEVELS[0].channels);
            for (row, bias) in (0..).zip(biases) {
                *bias = p.elementwise(Elementwise::copy(*bias, all.row(row).cols(&(0..bias.shape.cols))));
            }
            decoder
        })
    }

    /// The one frame of a latent frame that begins a chunk, as if it began the clip.
    pub fn decode_alone(&self, p: &mut Tracer, request: &Request, rows: Tensor) -> Tensor {
        let mut decoding = Decoding { decoder: self, request, memories: [None; 3], is_probed: false };
        let indices = decoding.upload_indices(p);
        decoding.next(p, rows, indices, 1)
    }

    /// Copies the matrices into a value, in the order that the kernel takes.
    fn reordered(self, p: &mut Tracer) -> Self {
        let mut decoder = self;
        // Each matrix starts at a multiple of its row's length, which lets the verifier follow writes to half of its
        // columns.
        let place_after =
            |end: u32, Shape { rows, cols, .. }| end.next_multiple_of(cols)..end.next_multiple_of(cols) + rows * cols;
        let elements = decoder.convs().fold(0, |end, (conv, _)| place_after(end, conv.weight.shape).end);
        let (all, mut end) = (p.buffer("weights", p.target.float(F16), 1, elements), 0);
        for (conv, frames) in decoder.convs() {
            let (stored, place) = (conv.weight, place_after(end, conv.weight.shape));
            (conv.weight, end) = (all.cols(&place).reshape(stored.shape.rows), place.end);
            // The file has the latest frame's channels first, and the kernel takes the oldest frame's first.
            let cols = stored.shape.cols / frames;
            for frame in 0..frames {
                let (x, y) = (stored.col_block(frames - 1 - frame, cols), conv.weight.col_block(frame, cols));
                p.run(Kernel::Transpose(Transpose { x, y, run: conv.taps.pow(2) }));
            }
        }
        decoder
    }

    /// Declares the weights as the file has them: `[outputs, inputs, y, x]`.
    fn declare(w: &mut GroupBuilder) -> Self {
        let dtype = w.target.float(F16);
        let mut conv = |name: String, [outputs, inputs, taps]: [u32; 3], has_bias: bool| Conv2d {
            weight: w.matrix(dtype, &format!("{name}.weight"), &[outputs, inputs, taps, taps]),
            bias: has_bias.then(|| w.vector(&format!("{name}.bias"), outputs)),
            taps,
        };
        let first = conv("1".into(), [LEVELS[0].channels, LIGHT_DECODER_CHANNELS, 3], true);
        let levels = LEVELS.map(|LevelSpec { first, channels, frames, next_channels, .. }| UpBlock {
            memory_blocks: std::array::from_fn(|block| {
                [(0, 2 * channels), (2, channels), (4, channels)].map(|(index, inputs)| {
                    conv(format!("{}.conv.{index}", first + block as u32), [channels, inputs, 3], true)
                })
            }),
            grow: conv(format!("{}.conv", first + 4), [frames * channels, channels, 1], false),
            upsample: conv((first + 5).to_string(), [next_channels, channels, 3], false),
        });
        Self { first, levels, last: conv("22".into(), [OUTPUT_CHANNELS, LEVELS[2].next_channels, 3], true) }
    }

    /// Each convolution, with the number of frames that it reads.
    fn convs(&mut self) -> impl Iterator<Item = (&mut Conv2d, u32)> {
        let of_levels = self.levels.iter_mut().flat_map(|UpBlock { memory_blocks, grow, upsample }| {
            let of_blocks = memory_blocks.iter_mut().flat_map(|convs| convs.iter_mut().zip([2, 1, 1]));
            of_blocks.chain([(grow, 1), (upsample, 1)])
        });
        of_levels.chain([(&mut self.first, 1), (&mut self.last, 1)])
    }
}
