//! AdaLN depends on the timestep alone, so its 26 GB of projections are read once, into tables for the whole schedule.
//!
//! The blocks' table takes 9 MiB for each pass. So it waits in the spool, and a pass brings in only its own rows.

use super::affine::Affine;
use super::layer::Modulation;
use super::linear::Linear;
use super::matmul::PreparedLinear;
use super::prepare::WEIGHT;
use crate::ActivationFn::{Identity, Silu};
use crate::DType::{Bf16, F16, F32, I32};
use crate::trace::Tracer;
use crate::{
    CONDITION_TIMESTEP, Component, DitDims, Elementwise, Input, Interpolate, Item, Kernel, Op, Request, Shape, Spooled,
    TIME_FIT, Tensor, TimeCurve,
};

/// Rows of the packed sequence that share a modality and a timestep.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RowClass {
    /// The generated video, and the prompt's vision tokens.
    Video,
    Text,
    Audio,
    /// Pictures and clips that are given. The kept rows of an edit are in this class and the next.
    ConditionFootage,
    ConditionSound,
}

const MODALITIES: u32 = 3;

impl RowClass {
    /// The classes that a request has. A class's number is its index in this list.
    pub fn of(request: &Request) -> &'static [Self] {
        let (conditions, [keeps_video, keeps_audio]) = (&request.conditions, request.conditions.keeps_rows);
        let last = match (conditions.footage_rows() > 0 || keeps_video, conditions.sound_rows() > 0 || keeps_audio) {
            (_, true) => Self::ConditionSound,
            (true, false) => Self::ConditionFootage,
            (false, false) => Self::Audio,
        };
        &[Self::Video, Self::Text, Self::Audio, Self::ConditionFootage, Self::ConditionSound][..=last as usize]
    }

    /// The timesteps that [`Input::TimeFeatures`] holds: one for each pass, of each class but text, which shares the
    /// video's. The model's timestep is `1 - sigma`.
    pub fn timesteps(request: &Request) -> impl Iterator<Item = f32> {
        let (video, audio) = (request.schedule.video_sigmas(), request.schedule.audio_sigmas());
        Self::of(request).iter().filter(|class| **class != Self::Text).flat_map(move |class| {
            (0..request.schedule.passes() as usize).map(move |pass| match class {
                Self::Video | Self::Text => 1.0 - video[pass],
                Self::Audio => 1.0 - audio[pass],
                Self::ConditionFootage => CONDITION_TIMESTEP.max(1.0 - video[pass]),
                Self::ConditionSound => 1.0,
            })
        })
    }

    /// The index of this class's list among those that [`Self::timesteps`] chains together.
    fn timeline(self) -> u32 {
        (self as u32).saturating_sub(1)
    }

    fn modality(self) -> u32 {
        match self {
            Self::Video | Self::ConditionFootage => 0,
            Self::Text => 1,
            Self::Audio | Self::ConditionSound => 2,
        }
    }
}

pub struct AdaLnTables {
    /// The take under which the spool has the blocks' table. That is each layer's [`layer_shape`] in turn.
    take: u32,
    layers: u32,
    layer: Shape,
    /// A row for each pass of the video, then of the audio: shift and scale.
    output: Tensor,
    classes: u32,
}

impl AdaLnTables {
    /// The modulation of both branches of each block, in one pass.
    pub fn load_pass(&self, p: &mut Tracer, pass: u32) -> Vec<[Modulation; 2]> {
        let table = p.buffer("block_table", self.layer.dtype, self.layers, self.layer.cols);
        Vec::from_iter((0..self.layers).map(|layer| {
            let row = table.row(layer);
            let offset_bytes = u64::from(layer * self.layer.rows + pass) * row.shape.extent_bytes();
            p.push(Op::Restore(Spooled { take: self.take, item: Item::BlockTable }, offset_bytes, row));
            row.reshape(self.classes).split_cols().map(|of_branch| {
                let [shift, scale, gate] = of_branch.split_cols().map(Some);
                Modulation { shift, scale, gate }
            })
        }))
    }

    pub fn output(&self, class: RowClass, pass: u32) -> Modulation {
        let [shift, scale] = self.output.row(class.timeline() * self.layer.rows + pass).split_cols().map(Some);
        Modulation { shift, scale, gate: None }
    }

    /// Computes the tables, for a take that has the spool to itself.
    pub fn compute(p: &mut Tracer, dims: &DitDims, request: &Request) -> Self {
        let curves = time_curves(p, request, dims);
        for layer in 0..dims.num_layers {
            with_block_projection(p, request.transformer(), dims, layer, |p, weight, bias| {
                let table = tabulate_block(p, dims, request, &curves, weight, bias);
                save_block(p, 0, layer, table);
            });
        }
        let Shape { dtype, rows, cols, .. } = output_shape(p, dims, request);
        let output = p.buffer("output_table", dtype, rows, cols);
        with_output_projection(p, request.transformer(), dims, |p, weight, bias| {
            tabulate(p, output, &curves, 0, weight, bias)
        });
        Self::new(p, dims, request, 0, output)
    }

    /// Uses the tables that [`tabulate_all`] left in the spool.
    pub fn restore(p: &mut Tracer, dims: &DitDims, request: &Request, take: u32) -> Self {
        let output = p.restore("output_table", take, Item::OutputTable, output_shape(p, dims, request));
        Self::new(p, dims, request, take, output)
    }

    fn new(p: &Tracer, dims: &DitDims, request: &Request, take: u32, output: Tensor) -> Self {
        let (layer, classes) = (layer_shape(p, dims, request), RowClass::of(request).len() as u32);
        Self { take, layers: dims.num_layers, layer, output, classes }
    }
}

/// Computes a batch's tables into the spool. Each projection is applied to every take before the next one is read.
pub fn tabulate_all(p: &mut Tracer, dims: &DitDims, takes: &[(u32, &Request)]) {
    /// Records the ops of one take, given its index, its request and its time curves.
    type ForTake<'a> = &'a dyn Fn(&mut Tracer, u32, &Request, &[Tensor]);
    let curve_shapes = Vec::from_iter(takes.iter().map(|&(take, request)| {
        p.take = Some(take);
        let curves = time_curves(p, request, dims);
        (0..).zip(&curves).for_each(|(index, &curve)| p.save(take, Item::TimeCurve(index), curve));
        Vec::from_iter(curves.iter().map(|curve| curve.shape))
    }));
    let for_each_take = |p: &mut Tracer, work: ForTake| {
        for (&(take, request), shapes) in takes.iter().zip(&curve_shapes) {
            let saved = (0..).zip(["first_curve", "second_curve"]).zip(shapes);
            let curves = Vec::from_iter(
                saved.map(|((index, name), &shape)| p.restore(name, take, Item::TimeCurve(index), shape)),
            );
            work(p, take, request, &curves);
        }
    };
    let dit = takes[0].1.transformer();
    for layer in 0..dims.num_layers {
        with_block_projection(p, dit, dims, layer, |p, weight, bias| {
            for_each_take(p, &|p, take, request, curves| {
                let table = tabulate_block(p, dims, request, curves, weight, bias);
                save_block(p, take, layer, table);
            });
        });
    }
    with_output_projection(p, dit, dims, |p, weight, bias| {
        for_each_take(p, &|p, take, request, curves| {
            let shape = output_shape(p, dims, request);
            let table = p.buffer("output_table", shape.dtype, shape.rows, shape.cols);
            tabulate(p, table, curves, 0, weight, bias);
            p.save(take, Item::OutputTable, table);
        });
    });
}

/// The shape of one layer's table. It has a row for each pass, which holds, class by class, shift, scale and gate for
/// both branches.
fn layer_shape(p: &Tracer, dims: &DitDims, request: &Request) -> Shape {
    let cols = RowClass::of(request).len() as u32 * 6 * dims.hidden_size;
    Shape::dense(p.target.float(Bf16), request.schedule.passes(), cols)
}

fn output_shape(p: &Tracer, dims: &DitDims, request: &Request) -> Shape {
    Shape::dense(p.target.float(Bf16), 2 * request.schedule.passes(), 2 * dims.hidden_size)
}

fn save_block(p: &mut Tracer, take: u32, layer: u32, table: Tensor) {
    p.push(Op::Save(Spooled { take, item: Item::BlockTable }, u64::from(layer) * table.shape.extent_bytes(), table));
}

fn with_block_projection(
    p: &mut Tracer,
    dit: Component,
    dims: &DitDims,
    layer: u32,
    body: impl FnOnce(&mut Tracer, &PreparedLinear, Tensor),
) {
    let name = format!("transformer_blocks.{layer}.adaln_proj.linear");
    with_projection(p, dit, dims, &name, MODALITIES * 6 * dims.hidden_size, body);
}

fn with_output_projection(
    p: &mut Tracer,
    dit: Component,
    dims: &DitDims,
    body: impl FnOnce(&mut Tracer, &PreparedLinear, Tensor),
) {
    with_projection(p, dit, dims, "norm_out.linear", 2 * dims.hidden_size, body);
}

/// Loads an AdaLN projection, and gives `body` its matrix and its bias.
fn with_projection(
    p: &mut Tracer,
    dit: Component,
    dims: &DitDims,
    name: &str,
    outputs: u32,
    body: impl FnOnce(&mut Tracer, &PreparedLinear, Tensor),
) {
    let projection = p.declare(dit, "", |w| match w.variant.time_curve {
        TimeCurve::Embedded => Affine::new(w, Bf16, name, &[outputs, dims.time_embed_dim]),
        // A sum of so few terms would not average out bf16's rounding, so these matmuls are f32.
        TimeCurve::Reduced { rank } | TimeCurve::Table { rank, .. } => {
            w.published = F16;
            Affine::new(w, F32, name, &[outputs, rank])
        }
    });
    p.with(&projection, |p, w| {
        let weight = w.weight.prepare(p, WEIGHT);
        body(p, &weight, w.bias);
    });
}

/// One layer's table. A third of the projection's outputs belongs to each modality, and is computed only for that
/// modality's timesteps.
fn tabulate_block(
    p: &mut Tracer,
    dims: &DitDims,
    request: &Request,
    curves: &[Tensor],
    weight: &PreparedLinear,
    bias: Tensor,
) -> Tensor {
    let (Shape { dtype, rows, cols, .. }, third) = (layer_shape(p, dims, request), bias.shape.cols / MODALITIES);
    let table = p.buffer("layer_table", dtype, rows, cols);
    for &class in RowClass::of(request) {
        let outputs = class.modality() * third..(class.modality() + 1) * third;
        let of_class = table.col_block(class as u32, third);
        tabulate(p, of_class, curves, class.timeline(), &weight.for_outputs(&outputs), bias.cols(&outputs));
    }
    table
}

/// Projects the timesteps of one `timeline`, a row for each pass. It sums in f32, LoRAs included, and rounds once.
fn tabulate(p: &mut Tracer, table: Tensor, curves: &[Tensor], timeline: u32, weight: &PreparedLinear, bias: Tensor) {
    let matmul = p.buffer_like("matmul", F32, table);
    weight.multiply(p, matmul, &Vec::from_iter(curves.iter().map(|curve| curve.row_block(timeline, table.shape.rows))));
    p.elementwise(Elementwise { bias: Some(bias), ..Elementwise::copy(matmul, table) });
}

/// The input of the AdaLN projections, with a row for each timestep. Where the input is of low rank, LoRAs may read the
/// full-width embedding, which then comes second.
fn time_curves(p: &mut Tracer, request: &Request, dims: &DitDims) -> Vec<Tensor> {
    let (dit, count) = (request.transformer(), RowClass::timesteps(request).count() as u32);
    match p.variant.time_curve {
        TimeCurve::Embedded => {
            let curve = p.buffer("time_curve", p.target.float(Bf16), count, dims.time_embed_dim);
            vec![embed_timesteps(p, dit, dims, curve)]
        }
        TimeCurve::Reduced { rank } => {
            let whole = p.buffer("time_curve", F32, count, dims.time_embed_dim);
            embed_timesteps(p, dit, dims, whole);
            let basis = p.declare(dit, "", |w| Linear::new(w, F32, "adaln_basis", &[rank, dims.time_embed_dim]));
            let curve = p.buffer("reduced_curve", F32, count, rank);
            vec![p.with(&basis, |p, w| w.multiply(p, curve, whole)), whole]
        }
        TimeCurve::Table { rows, rank } => {
            let table = p.declare(dit, "", |w| w.matrix(F32, "adaln_t_table", &[rows, rank]));
            let indices = p.upload("time_sources", Input::TimeSources, I32, count, 2);
            let shares = p.upload("time_shares", Input::TimeShares, F32, count, 2);
            let y = p.buffer("reduced_curve", F32, count, rank);
            p.with(&table, |p, &table| p.run(Kernel::Interpolate(Interpolate { table, indices, shares, y })));
            if !p.variant.has_time_fit {
                return vec![y];
            }
            // A LoRA that reads `P c + p0` acts as if its `down` had been projected on the table's basis.
            let fit = p.declare(dit, "", |w| Affine::new(w, F32, TIME_FIT, &[dims.time_embed_dim, rank]));
            let whole = p.buffer("time_curve", F32, count, dims.time_embed_dim);
            vec![y, p.with(&fit, |p, w| w.apply_into(p, whole, y, Identity))]
        }
    }
}

/// `silu(time_embedder(t))`.
fn embed_timesteps(p: &mut Tracer, dit: Component, dims: &DitDims, curve: Tensor) -> Tensor {
    let (inner_width, count) = (dims.time_embed_hidden_dim, curve.shape.rows);
    let embedder = p.declare(dit, "time_embedder.", |w| {
        w.published = F32;
        let first = Affine::new(w, F32, "linear_1", &[inner_width, dims.freq_dim]);
        (first, Affine::new(w, F32, "linear_2", &[dims.time_embed_dim, inner_width]))
    });
    let features = p.upload("time_features", Input::TimeFeatures, F32, count, dims.freq_dim);
    let inner = p.buffer("time_inner", F32, count, inner_width);
    p.with(&embedder, |p, (first, second)| {
        first.apply_into(p, inner, features, Silu);
        second.apply_into(p, curve, inner, Silu)
    })
}
