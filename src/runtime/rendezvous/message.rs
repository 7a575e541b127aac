//! What the ranks say to one another. Every version must be able to read it, so that it can say that the versions
//! differ.

use crate::error::{Error, Result};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// The name of the fingerprint for the number of ranks, which every rank has.
pub const COUNT_PART: &str = "--num-gpus";

/// A short hash for each thing that the ranks must agree on, under the words that tell the user of it.
pub type Fingerprints = BTreeMap<String, String>;

/// A follower's message.
#[derive(Deserialize, Serialize)]
pub struct Hello {
    pub h3run_rank: u32,
    pub fingerprints: Fingerprints,
}

/// The leader's message.
#[derive(Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    /// NCCL's id, in hexadecimal.
    Id(String),
    Differs {
        rank: u32,
        parts: Vec<String>,
    },
    RankIsTaken,
}

impl Answer {
    /// NCCL's id, or the leader's reason for refusing. `None` if the id is not hexadecimal.
    pub fn into_id(self, own_rank: u32) -> Result<Option<Vec<u8>>> {
        match self {
            Self::Id(id) => Ok(hex::decode(id).ok()),
            Self::Differs { rank, parts } => Err(differs(rank, &parts)),
            Self::RankIsTaken => {
                let error = Error::bad_input(format!("another process has already joined as rank {own_rank}"));
                Err(error.at("--rank").remedy("give each its own"))
            }
        }
    }
}

pub fn differs(rank: u32, parts: &[String]) -> Error {
    let parts = parts.join(", ");
    Error::bad_input(format!("rank {rank} differs from rank 0 in its {}", parts.escape_debug()))
        .remedy("run the same command, with the same h3run and the same files, on every machine")
}
