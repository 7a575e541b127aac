//! The settings for several GPUs.

use super::layer::{Layer, group};
use super::values::{Address, address, whole};
use clap::Args;
use h3run_plan::RANKS_MAX;

#[derive(Args, Clone, Default)]
#[command(next_help_heading = "Two Sparks")]
pub struct RankSettings {
    /// The same command then runs once for each GPU. It must divide the DiT's 56 heads [default: a launcher's, or 1]
    #[arg(long, value_name = "N", value_parser = whole(1, RANKS_MAX))]
    pub num_gpus: Option<u32>,
    /// Which of them this is. Rank 0 writes all the files [default: a launcher's]
    #[arg(long, value_name = "R", value_parser = whole(0, RANKS_MAX - 1))]
    pub rank: Option<u32>,
    /// Rank 0's address on a trusted link [default: MASTER_ADDR and MASTER_PORT]
    #[arg(long, value_name = "HOST:PORT", value_parser = address)]
    pub leader: Option<Address>,
    /// How long to wait for a rank that has not come, or does not answer [default: 120]
    #[arg(long, value_name = "SECONDS", value_parser = whole(1, 86_400))]
    pub rank_timeout: Option<u32>,
}

group!(RankSettings: num_gpus rank leader rank_timeout);
