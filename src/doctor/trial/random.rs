//! Seeded weights and inputs for a model of any size, which the real reader brings into the arena from memory.
//!
//! Zeros would not do: they hide wrong indices, and a GPU draws less power on them, and so runs faster.

use crate::runtime::cuda::parity::operands::encode;
use crate::runtime::inputs::Inputs;
use crate::runtime::random::Generator;
use crate::runtime::reader::{Conversion, Piece, WeightPieces};
use h3run_plan::{DType, Input, Model, Part, Program, Residency};
use std::collections::HashMap;

/// A tensor repeats this many random numbers. The count is a prime, so that no two rows of a matrix are alike.
const PATTERN_ELEMENTS: u64 = 262_139;
const INT8_MAX: f32 = 127.0;

/// Values lie evenly from `centre - spread` to `centre + spread`.
#[derive(Clone, Copy)]
struct Distribution {
    centre: f32,
    spread: f32,
}

struct Patterns {
    generator: Generator,
    /// From -1 to 1.
    values: Vec<f32>,
    tables: Vec<u8>,
    /// Where the pattern lies in `tables`, for each type and the bits of each distribution.
    offsets_bytes: HashMap<(DType, [u32; 2]), u64>,
}

pub fn weights(program: &Program, residency: &Residency) -> WeightPieces {
    let mut generator = Generator::new(0);
    let values = (0..PATTERN_ELEMENTS).map(|_| 2.0 * generator.uniform() - 1.0).collect();
    let mut patterns = Patterns { generator, values, tables: Vec::new(), offsets_bytes: HashMap::new() };
    let groups = program.groups.iter().zip(needs_filling(program, residency)).map(|(group, needs_filling)| {
        // The reader expects at least one piece in every group.
        let count = if needs_filling { usize::MAX } else { 1 };
        group.parts.iter().flat_map(|part| patterns.pieces_of(part)).take(count).collect()
    });
    WeightPieces { groups: groups.collect(), tables: patterns.tables, ..WeightPieces::default() }
}

/// For each group. A layer that follows one of the same shape into a slot can use the weights that are there, which
/// saves copying 45 GiB for the text encoder alone. A slot is far larger than any cache, so the times are the same.
fn needs_filling(program: &Program, residency: &Residency) -> Vec<bool> {
    let mut needs_filling = vec![false; program.groups.len()];
    for stage in &residency.stages {
        let mut slots = HashMap::new();
        for load in &stage.loads {
            let parts = &program.groups[load.group as usize].parts;
            let form = Vec::from_iter(parts.iter().map(|part| (part.dtype, &part.shape)));
            needs_filling[load.group as usize] |= slots.insert(load.offset_bytes, form.clone()) != Some(form);
        }
    }
    needs_filling
}

impl Distribution {
    /// Chosen so that activations stay near 1 through every stage.
    fn of(Part { name, shape, .. }: &Part) -> Self {
        let has = |fragment: &str| name.contains(fragment);
        let inputs: u32 = shape[1..].iter().product();
        let (centre, spread) = match shape.len() {
            _ if has("filter") => (1.0 / 12.0, 0.04),
            _ if has("weight_g") => (0.7, 0.2),
            // The audio encoder divides by these.
            3 if has("alpha") => (1.0, 0.3),
            _ if has("bias") || has("alpha") || has("beta") => (0.0, 0.2),
            // Large scores make each query attend to a few keys. Otherwise every row of attention's result would be
            // close to the mean of the values, and a kernel that mixed up rows would look right.
            _ if has("norm_q") || has("norm_k") => (1.7, 0.3),
            1 => (1.0, 0.3),
            _ => (0.0, (3.0 / inputs as f32).sqrt()),
        };
        Self { centre, spread }
    }
}

impl Patterns {
    /// Weights that a run quantises as they arrive are made already quantised, which spares the CPU that work.
    fn pieces_of(&mut self, part: &Part) -> Vec<Piece> {
        let values = Distribution::of(part);
        let Some(rows) = part.quantise_on_load else {
            return self.fill(part.offset_bytes, part.dtype, part.elements, values);
        };
        let (scale, scales) = (values.spread / INT8_MAX, part.elements / u64::from(rows.cols));
        let mut pieces =
            self.fill(part.offset_bytes, part.dtype, part.elements, Distribution { centre: 0.0, spread: INT8_MAX });
        pieces.extend(self.fill(
            rows.scales_offset_bytes,
            DType::F32,
            scales,
            Distribution { centre: scale, spread: scale / 4.0 },
        ));
        pieces
    }

    fn fill(&mut self, target_offset_bytes: u64, dtype: DType, elements: u64, values: Distribution) -> Vec<Piece> {
        let Distribution { centre, spread } = values;
        let table_offset_bytes =
            *self.offsets_bytes.entry((dtype, [centre, spread].map(f32::to_bits))).or_insert_with(|| {
                let offset_bytes = self.tables.len() as u64;
                self.tables
                    .extend(encode(dtype, &Vec::from_iter(self.values.iter().map(|value| centre + spread * value))));
                offset_bytes
            });
        // Each tensor starts somewhere else in the pattern, or the matrices of q, k and v would be equal.
        let mut start = (self.generator.uniform() * PATTERN_ELEMENTS as f32) as u64 % PATTERN_ELEMENTS;
        let (conversion, mut pieces, mut done) = (Conversion { from: dtype, to: dtype }, Vec::new(), 0);
        while done < elements {
            let count = (PATTERN_ELEMENTS - start).min(elements - done);
            let [source, target] =
                [table_offset_bytes + dtype.bytes_of(start), target_offset_bytes + dtype.bytes_of(done)];
            pieces.extend(Piece::new(None, source, conversion, target).split(count));
            (start, done) = (0, done + count);
        }
        pieces
    }
}

/// What a run would take from the user's pictures, clips and sounds.
pub fn pixels_and_sounds(program: &Program) -> Inputs {
    let mut generator = Generator::new(1);
    let given =
        program.inputs().filter(|(input, _)| matches!(input, Input::Pixels(_) | Input::Patches(_) | Input::Sound(_)));
    Inputs::from_iter(given.map(|(input, tensor)| {
        let (dtype, elements) = (tensor.shape.dtype, tensor.shape.elements());
        let (least, span) = if dtype == DType::U8 { (0.0, 256.0) } else { (-0.5, 1.0) };
        let values = Vec::from_iter((0..elements.min(PATTERN_ELEMENTS)).map(|_| least + span * generator.uniform()));
        (input, encode(dtype, &values).into_iter().cycle().take(dtype.bytes_of(elements) as usize).collect())
    }))
}

/// For a check that has no interest in the text encoder or the refiner. Their results keep their shapes.
pub fn with_small_text_encoder(model: &Model) -> Model {
    let mut model = model.clone();
    let text = &mut model.text_encoder;
    (text.intermediate_size, text.num_attention_heads, text.num_key_value_heads) = (8, 1, 1);
    model.transformer.num_refiner_layers = model.transformer.num_refiner_layers.min(1);
    model
}
