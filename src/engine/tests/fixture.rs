//! A program of the tiny model, with all that it needs to run.

use crate::engine::inputs::{Noise, complete};
use crate::error::Result;
use crate::request::tokens::present;
use crate::runtime::cuda::Gpu;
use crate::runtime::executor::*;
use crate::runtime::inputs::Inputs;
use crate::runtime::link::Link;
use crate::runtime::reader::{Files, Io, WeightPieces};
use crate::testing::allocations::share_hot_threads;
use crate::weights::{Checkpoint, DecoderChoice, Purpose, WeightOptions, tiny};
use h3run_plan::*;
use std::sync::atomic::AtomicBool;
use tempfile::TempDir;

#[derive(Default, PartialEq)]
pub struct Results(pub Vec<(Output, Vec<u8>)>);

impl Sink for Results {
    fn accept(&mut self, output: Output, bytes: &[u8]) -> Result {
        self.0.push((output, bytes.into()));
        Ok(())
    }
}

pub struct Fixture {
    gpu: Option<Gpu>,
    pub program: Program,
    inputs: Inputs,
    pub weights: WeightPieces,
    pub link: Option<Box<dyn Link>>,
    _folder: TempDir,
}

impl Fixture {
    /// Small chunks and batches take a small request, which has every stage, through every loop more than once.
    pub fn new(gpu: Option<Gpu>) -> Self {
        let device = if gpu.is_some() { Device::Cuda } else { Device::Cpu };
        Self::for_target(gpu, Target { chunk_rows: 48, batch_tiles: 2, ..Target::new(device) })
    }

    pub fn for_target(gpu: Option<Gpu>, target: Target) -> Self {
        let clip = Footage { size: [32, 64], frames: 22 };
        let items = vec![Condition { role: Role::Reference, footage: Some(clip), sound_latents: 3 }];
        Self::of(gpu, &tiny::model(), items, 56, |model, request| trace(model, request, target))
    }

    /// FastH3, with all the 8-bit arithmetic that the device has.
    pub fn fastest(gpu: Option<Gpu>) -> Self {
        let mut model = tiny::model();
        (model.transformer.hidden_size, model.transformer.ffn_dim, model.variant.sparsity) = (80, 112, Some(0.5));
        let device = if gpu.is_some() { Device::Cuda } else { Device::Cpu };
        let is_attention_8bit = gpu.as_ref().is_some_and(|gpu| gpu.architecture >= ARCHITECTURE_8BIT_MIN);
        let target =
            Target { matmuls: MatmulPrecision::Int8, is_attention_8bit, chunk_rows: 96, ..Target::new(device) };
        Self::of(gpu, &model, Vec::new(), 22, |model, request| trace(model, request, target))
    }

    /// Every shortcut that the device has, with one dense pass, one skipped and two with Sol-Attn.
    pub fn draft(gpu: Option<Gpu>) -> Self {
        let mut model = tiny::model();
        (model.transformer.hidden_size, model.transformer.ffn_dim, model.transformer.num_layers) = (128, 64, 3);
        model.variant.has_light_decoder = true;
        let target = match &gpu {
            Some(gpu) if NVFP4_ARCHITECTURES.contains(&gpu.architecture) => Preset::Draft.target(),
            Some(_) => Target { matmuls: MatmulPrecision::Int8, ..Target::new(Device::Cuda) },
            None => Target::new(Device::Cpu),
        };
        let target = Target { sol: Some(Sol { min_rows: 0, ..Sol::USUAL }), ..target };
        Self::of(gpu, &model, Vec::new(), 22, |model, request| trace(model, request, target))
    }

    pub fn of(
        gpu: Option<Gpu>,
        model: &Model,
        items: Vec<Condition>,
        frames: u32,
        trace: impl Fn(&Model, &Request) -> Program,
    ) -> Self {
        let _folder = tempfile::tempdir().unwrap();
        tiny::write(_folder.path(), model).unwrap();
        let is_draft = model.variant.has_light_decoder;
        if is_draft {
            tiny::write_light_decoder(_folder.path()).unwrap();
        }
        let choice = WeightOptions {
            decoder: if is_draft { DecoderChoice::Light } else { DecoderChoice::Full },
            model_path: Some(_folder.path().into()),
            sparsity: model.variant.sparsity,
            ..WeightOptions::default()
        };
        let checkpoint =
            Checkpoint::open(choice, Component::transformer_for(&items), !items.is_empty(), Purpose::Run).unwrap();
        let (config, tokenizer) = (&checkpoint.config, checkpoint.tokenizer().unwrap());
        let (token_ids, conditions) = present(&tokenizer, "A fox.", items).unwrap();
        let mut schedule = Schedule::even(if is_draft { 4 } else { 2 }, checkpoint.recipe.shifts).unwrap();
        if is_draft {
            schedule = schedule.with_shortcuts(2, Some(1)).with_method(SamplerMethod::ResMultistep);
        }
        let request = Request { width: 64, height: 32, frames, tokens: token_ids.len() as u32, schedule, conditions };
        let program = trace(&config.model, &request);
        let weights = checkpoint.locate(&program.groups, &[&token_ids[..]; 2], &AtomicBool::new(false)).unwrap();
        // Bytes below 60 also make floats that are small enough to be samples.
        let given = program
            .inputs()
            .filter(|(input, _)| matches!(input, Input::Pixels(_) | Input::Patches(_) | Input::Sound(_)));
        let tables = given
            .map(|(input, tensor)| (input, (0..tensor.shape.extent_bytes()).map(|i| (i * i % 59) as u8).collect()));
        let mut inputs = Noise::draw(&config.model.transformer, &request, 5).to_inputs();
        inputs.extend(tables);
        Self { gpu, inputs: complete(inputs, &program, config, &request), program, weights, link: None, _folder }
    }

    pub fn planned(&self) -> Layout {
        Demand::of(&self.program).place()
    }

    pub fn try_run(
        &self,
        layout: &Layout,
        residency: fn(&Bound) -> Residency,
        io: Io,
        observer: &dyn Observer,
        sink: &mut dyn Sink,
    ) -> Result<Timings> {
        let program = poison_dead_memory(&self.program);
        let bound = bind(&program, layout).unwrap();
        let mut spool = Spool::new(self._folder.path())?;
        spool.make_room(&program)?;
        let execution = Execution {
            bound: &bound,
            residency: &residency(&bound),
            inputs: &self.inputs,
            weights: &self.weights,
            source: &Files::open(&self.weights.files, io)?,
            spool: &spool,
            link: self.link.as_deref(),
            observer,
            stop: &AtomicBool::new(false),
        };
        Executor::open(self.gpu.as_ref(), &Default::default(), execution.residency.arena_bytes)?.run(&execution, sink)
    }

    /// The results, and the bytes that each stage read.
    pub fn run(&self, layout: &Layout, residency: fn(&Bound) -> Residency, io: Io) -> (Results, Vec<u64>) {
        let (_threads, mut results) = (share_hot_threads(), Results::default());
        let timings = self.try_run(layout, residency, io, &Unobserved, &mut results).unwrap();
        (results, timings.stages.iter().map(|stage| stage.read_bytes).collect())
    }
}
