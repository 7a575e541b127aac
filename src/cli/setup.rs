//! From flags to a request, a device and an envelope: the steps that generating and planning share.

use super::args::{DeviceChoice, ScheduleArgs, SizeArgs, TakeArgs};
use super::say;
use crate::error::{Error, Result};
use crate::media::footage::Picture;
use crate::media::{self as conditions, Fit, InputFile, Sizing};
use crate::pipeline::output::format_of;
use crate::runtime::cuda::Gpu;
use crate::weights::{Recipe, read_text};
use h3run_plan::{
    Bytes, Condition, Conditions, Device, Envelope, EnvelopeError, FRAMES_PER_SECOND, Layout, Model, Request, Role,
    Schedule, Target, canvas_for, round_frames,
};
use std::ops::RangeInclusive;
use std::path::Path;

const DEFAULT_SHORT_EDGE: u32 = 768;
const DEFAULT_REFERENCE_SHORT_EDGE: u32 = 2048;
/// 4 to 15 seconds, rounded as requests are.
const TRAINED_FRAMES: RangeInclusive<u32> = 107..=362;
const TEXT_FILE_BYTES_MAX: u64 = 1 << 20;
/// `auto` takes the CPU only for fewer parameters than this. The real DiT has 19 billion, and the decoder 2.4.
const SMALL_PARAMETERS_MAX: u64 = 1_000_000_000;

/// With every kind of line ending as a newline.
pub fn read_lines(path: &Path, bytes_max: u64) -> Result<String> {
    Ok(read_text(path, bytes_max)?.replace("\r\n", "\n").replace('\r', "\n"))
}

pub fn prompt(args: &TakeArgs) -> Result<Option<String>> {
    let (prompt, source) = match (&args.prompt, &args.prompt_file) {
        (Some(prompt), _) => (prompt.clone(), "--prompt".into()),
        // How an editor ends the file is no part of the prompt.
        (None, Some(path)) => (
            read_lines(path, TEXT_FILE_BYTES_MAX)?.trim_end_matches('\n').into(),
            format!("--prompt-file {}", path.display()),
        ),
        (None, None) => return Ok(None),
    };
    if prompt.trim().is_empty() {
        return Err(Error::bad_input(format!("{source}: the prompt is empty; describe the video")));
    }
    if prompt.len() as u64 > TEXT_FILE_BYTES_MAX {
        let limit = Bytes(TEXT_FILE_BYTES_MAX);
        return Err(Error::bad_input(format!("{source}: the prompt is longer than the limit of {limit}; shorten it")));
    }
    Ok(Some(prompt))
}

/// What flags that are left out stand for.
#[derive(Clone, Copy)]
pub struct Defaults {
    pub canvas: [u32; 2],
    pub frames: u32,
    pub steps: u32,
    /// For a plan with no prompt.
    pub tokens: u32,
}

impl Defaults {
    pub const USUAL: Self = Self { canvas: [1344, 768], frames: 124, steps: 50, tokens: 512 };
}

/// The request, but for its tokens. Whatever the flags and the inputs can get wrong is refused here.
pub struct Shape {
    width: u32,
    height: u32,
    frames: u32,
    default_steps: u32,
    schedule: ScheduleArgs,
    pub sources: Vec<InputFile>,
}

impl Shape {
    pub fn new(args: &TakeArgs, defaults: Defaults) -> Result<Self> {
        let SizeArgs { height, width, short_edge, num_frames, seconds } = args.size;
        let keyframes = [(Role::FirstFrame, &args.inputs.image), (Role::LastFrame, &args.inputs.last_image)];
        let keyframes = Vec::from_iter(keyframes.into_iter().filter_map(|(role, path)| Some((role, path.as_deref()?))));
        conditions::check_counts(!keyframes.is_empty(), &args.inputs.references.0)?;
        let default = match keyframes.first().filter(|_| width.is_none() || height.is_none()) {
            Some((_, path)) => {
                let ratio =
                    conditions::aspect_ratio(path, Picture::size_of(path)?, "crop it, or give --height and --width")?;
                canvas_for(ratio, short_edge.unwrap_or(DEFAULT_SHORT_EDGE))
            }
            None => short_edge.map_or(defaults.canvas, |edge| canvas_for(16.0 / 9.0, edge)),
        };
        let (width, height) = (width.unwrap_or(default[0]), height.unwrap_or(default[1]));
        format_of(width, height).check()?;
        let timed = seconds.map(|seconds| (seconds * f64::from(FRAMES_PER_SECOND)).round() as u32);
        let asked = num_frames.or(timed).unwrap_or(defaults.frames);
        let mut shape = Self {
            sources: Vec::new(),
            width,
            height,
            frames: round_frames(asked),
            default_steps: defaults.steps,
            schedule: args.schedule.clone(),
        };
        shape.request(1, Conditions::default(), &Recipe::default())?;

        // As in the reference, a second keyframe is cropped to follow the first.
        for ((role, path), fit) in keyframes.into_iter().zip([args.inputs.fit.unwrap_or_default(), Fit::Crop]) {
            shape.sources.push(InputFile::keyframe(path, role, [width, height], fit)?);
        }
        let sizing = Sizing {
            image_short_edge: args.inputs.reference_image_short_edge.unwrap_or(DEFAULT_REFERENCE_SHORT_EDGE),
            clip_short_edge: short_edge.unwrap_or(DEFAULT_SHORT_EDGE),
            frames_max: shape.frames,
        };
        for (kind, path) in &args.inputs.references.0 {
            shape.sources.push(InputFile::reference(*kind, path, &sizing)?);
        }

        if shape.frames != asked {
            say(format_args!(
                "note: H3 makes 17n + 5 frames, at least 22, so {asked} is rounded up to {}",
                shape.frames
            ));
        }
        if !TRAINED_FRAMES.contains(&shape.frames) {
            let seconds = f64::from(shape.frames) / f64::from(FRAMES_PER_SECOND);
            say(format_args!(
                "warning: H3 was trained on clips of 4 to 15 s, so {seconds:.1} s may look or sound worse"
            ));
        }
        Ok(shape)
    }

    pub fn pixels(&self) -> u64 {
        u64::from(self.width * self.height) * u64::from(self.frames)
    }

    pub fn conditions(&self) -> Vec<Condition> {
        self.sources.iter().map(|source| source.condition).collect()
    }

    /// Flags override the recipe. Asking for as many passes as its own ladder has keeps that ladder.
    pub fn request(&self, tokens: usize, conditions: Conditions, recipe: &Recipe) -> Result<Request> {
        let ScheduleArgs { steps, passes, ref timesteps, video_shift, audio_shift } = self.schedule;
        let shifts = [video_shift.unwrap_or(recipe.shifts[0]), audio_shift.unwrap_or(recipe.shifts[1])];
        let passes = passes.or(steps.map(|steps| steps - 1));
        let keeps_ladder =
            timesteps.is_empty() && passes.is_none_or(|passes| passes as usize == recipe.timesteps.len());
        let timesteps = if keeps_ladder { &recipe.timesteps } else { timesteps };
        let (schedule, flag) = if timesteps.is_empty() {
            (Schedule::even(passes.or(recipe.passes).unwrap_or(self.default_steps - 1), shifts), "--steps")
        } else {
            (Schedule::at(&Vec::from_iter(timesteps.iter().map(|timestep| timestep / 1000.0)), shifts), "--timesteps")
        };
        let schedule = schedule.map_err(|problem| Error::bad_input(format!("{flag}: {problem}")))?;
        let Self { width, height, frames, .. } = *self;
        let request =
            Request { width, height, frames, tokens: tokens.try_into().unwrap_or(u32::MAX), schedule, conditions };
        request.check().map_err(Error::bad_input)?;
        Ok(request)
    }
}

pub enum Machine {
    Cpu,
    Gpu(Gpu),
    /// A GPU is wanted, and this is why there is none.
    NoGpu(String),
}

impl Machine {
    pub fn find(choice: DeviceChoice, model: &Model) -> Self {
        let dit = &model.transformer;
        let per_width = 4 * dit.num_attention_heads * dit.attention_head_dim + 3 * dit.ffn_dim;
        Self::for_size(choice, u64::from(dit.num_layers * dit.hidden_size) * u64::from(per_width))
    }

    pub fn for_decoder(choice: DeviceChoice, Model { vae, .. }: &Model) -> Self {
        Self::for_size(
            choice,
            u64::from(vae.decoder_num_layers * (4 + 3 * vae.decoder_ffn_mult)) * u64::from(vae.width()).pow(2),
        )
    }

    /// For a run, which cannot assume a GPU as a plan does.
    pub fn usable(self) -> Result<Self> {
        match self {
            Self::NoGpu(reason) => {
                let remedy = "install the driver, or give --device cpu, where a pass of the full model takes hours";
                Err(Error::bad_input(format!("--device: there is no usable GPU, since {reason}; {remedy}")))
            }
            Self::Gpu(_) => crate::runtime::cuda::check_libraries().map(|()| self),
            Self::Cpu => Ok(self),
        }
    }

    fn for_size(choice: DeviceChoice, parameters: u64) -> Self {
        let is_small = parameters < SMALL_PARAMETERS_MAX;
        match (choice != DeviceChoice::Cpu).then(Gpu::find) {
            Some(Ok(gpu)) => Self::Gpu(gpu),
            Some(Err(reason)) if choice == DeviceChoice::Cuda || !is_small => Self::NoGpu(reason),
            _ => Self::Cpu,
        }
    }

    pub fn gpu(&self) -> Option<&Gpu> {
        if let Self::Gpu(gpu) = self { Some(gpu) } else { None }
    }

    pub fn device(&self) -> Device {
        if matches!(self, Self::Cpu) { Device::Cpu } else { Device::Cuda }
    }

    pub fn name(&self) -> String {
        match self {
            Self::Cpu => "the CPU".into(),
            Self::Gpu(gpu) => format!("{} (sm_{})", gpu.name, gpu.architecture),
            Self::NoGpu(_) => "a DGX Spark (assumed)".into(),
        }
    }
}

/// The user's `--plan`.
pub struct EnvelopeFile<'a> {
    pub path: &'a Path,
    pub envelope: Envelope,
}

impl<'a> EnvelopeFile<'a> {
    pub fn read(path: &'a Path) -> Result<Self> {
        let envelope =
            Envelope::parse(&read_text(path, TEXT_FILE_BYTES_MAX)?).map_err(|error| Error::bad_file(path, error))?;
        Ok(Self { path, envelope })
    }

    /// The envelope's device, unless `--device` contradicts it.
    pub fn device_choice(file: Option<&Self>, choice: DeviceChoice) -> Result<DeviceChoice> {
        let Some(Self { path, envelope }) = file else { return Ok(choice) };
        let planned = if envelope.device == Device::Cuda { DeviceChoice::Cuda } else { DeviceChoice::Cpu };
        if choice != DeviceChoice::Auto && choice != planned {
            return Err(Error::bad_file(
                path,
                "its `device` is not the one that --device asks for; change one of them",
            ));
        }
        Ok(planned)
    }

    /// The envelope's longest sequence.
    pub fn largest(&self) -> Result<Defaults> {
        let requests = self.envelope.largest_requests().map_err(|problem| Error::bad_file(self.path, problem))?;
        Ok(requests.into_iter().max_by_key(Request::rows).map_or(Defaults::USUAL, |request| Defaults {
            canvas: [request.width, request.height],
            frames: request.frames,
            steps: request.schedule.passes() + 1,
            tokens: self.envelope.tokens_max,
        }))
    }

    pub fn place(&self, model: &Model, target: Target) -> Result<Layout> {
        self.envelope.plan(model, &[target]).map_err(|error| match error {
            EnvelopeError::OverBudget { .. } => Error::does_not_fit(format!("{}: {error}", self.path.display())),
            _ => Error::bad_file(self.path, error),
        })
    }
}

pub fn describe(request: &Request, machine: &Machine) -> String {
    let Request { width, height, frames, tokens, schedule, .. } = request;
    let (seconds, passes) = (f64::from(*frames) / f64::from(FRAMES_PER_SECOND), schedule.passes());
    let counted = |count: u32, one: &str, many: &str| format!("{count} {}", if count == 1 { one } else { many });
    format!(
        "{width}x{height}, {frames} frames ({seconds:.2} s), {}, {} over {} rows, on {}",
        counted(*tokens, "token", "tokens"),
        counted(passes, "DiT pass", "DiT passes"),
        request.rows(),
        machine.name()
    )
}
