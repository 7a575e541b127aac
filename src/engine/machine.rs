//! The device that a command runs on.

use crate::error::{Error, Result};
use crate::events::{JobEvent, RuntimeEvent, emit};
use crate::request::settings::DeviceChoice;
use crate::runtime::cuda::{self, Gpu, NoGpu};
use h3run_plan::Model;
use std::fmt;
use std::rc::Rc;

/// `auto` takes the CPU only for fewer parameters than this. The real DiT has 19 billion, and the decoder 2.4.
const SMALL_PARAMETERS_MAX: u64 = 1_000_000_000;

pub enum Machine {
    Cpu,
    Gpu(Rc<Gpu>),
    /// A GPU is wanted, and there is none. A plan can still be made, for an assumed DGX Spark.
    NoGpu(NoGpu),
}

impl Machine {
    /// Checks the driver and the libraries. That needs no model, and so comes before any download.
    pub fn check_software(&self, choice: DeviceChoice) -> Result {
        match self {
            Self::Gpu(gpu) => {
                cuda::check_libraries()?;
                if let Some(warning) = &cuda::libraries::cublaslt_warning(gpu.architecture) {
                    emit(JobEvent::CublasLtOutdated { warning });
                }
            }
            Self::NoGpu(_) if choice == DeviceChoice::Cuda => self.check_usable()?,
            Self::NoGpu(NoGpu::TooOld(reason)) => emit(JobEvent::GpuUnusable { reason }),
            Self::NoGpu(NoGpu::Absent(_)) | Self::Cpu => {}
        }
        Ok(())
    }

    /// Checks what a run on several ranks needs besides.
    pub fn check_link(&self) -> Result {
        if let Self::NoGpu(reason) = self {
            let error = Error::bad_input(format!("there is no usable GPU, since {reason}")).at("--num-gpus");
            return Err(error.remedy("install the driver, or leave the flag out"));
        }
        if let Some(gpu) = self.gpu() {
            cuda::libraries::check_nccl(gpu).map_err(|error| error.at("--num-gpus"))?;
            for warning in &cuda::libraries::link_warnings(gpu) {
                emit(RuntimeEvent::LinkSetUpBadly { warning });
            }
        }
        Ok(())
    }

    /// Without a GPU, `auto` takes the CPU if the largest network that will run is small.
    pub fn or_cpu_for(self, choice: DeviceChoice, parameters: u64) -> Self {
        let suits_cpu = choice == DeviceChoice::Auto && parameters < SMALL_PARAMETERS_MAX;
        if suits_cpu && self.gpu().is_none() { Self::Cpu } else { self }
    }

    pub fn check_usable(&self) -> Result {
        let Self::NoGpu(reason) = self else { return Ok(()) };
        let error = Error::bad_input(format!("there is no usable GPU, since {reason}")).at("--device");
        Err(error.remedy("install the driver, or give --device cpu, where a pass of the full model takes hours"))
    }

    pub fn gpu(&self) -> Option<&Gpu> {
        if let Self::Gpu(gpu) = self { Some(gpu) } else { None }
    }

    /// The kind of device, for fingerprints and for the MP4's tags. Changing it would orphan saved state.
    pub fn tag(&self) -> String {
        self.gpu().map_or("the CPU".into(), |gpu| format!("{} (sm_{})", gpu.name, gpu.architecture))
    }
}

impl fmt::Display for Machine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.write_str("the CPU"),
            Self::Gpu(gpu) => write!(f, "{} (sm_{})", gpu.name, gpu.architecture),
            Self::NoGpu(_) => f.write_str("a DGX Spark (assumed)"),
        }
    }
}

pub fn dit_parameters(Model { transformer: dit, .. }: &Model) -> u64 {
    let per_width = 4 * dit.num_attention_heads * dit.attention_head_dim + 3 * dit.ffn_dim;
    u64::from(dit.num_layers * dit.hidden_size) * u64::from(per_width)
}

pub fn decoder_parameters(Model { vae, variant, .. }: &Model) -> u64 {
    const OF_TAEH3: u64 = 9_900_000;
    if variant.has_light_decoder {
        return OF_TAEH3;
    }
    u64::from(vae.decoder_num_layers * (4 + 3 * vae.decoder_ffn_mult)) * u64::from(vae.width()).pow(2)
}
