//! What the owner of a server chooses, apart from the settings of its videos.

use crate::events::Event;
use crate::request::settings::values::whole;
use clap::Args;
use h3run_plan::Bytes;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

#[derive(Args, Clone)]
#[command(next_help_heading = "Server")]
pub struct ServerOptions {
    /// On any address but loopback, clients need a token, which the printed link has
    #[arg(long, value_name = "ADDRESS:PORT", default_value = "127.0.0.1:8300")]
    pub listen: SocketAddr,
    /// Another name under which the server is reached, as through a proxy. Clients then need the token. Repeatable
    #[arg(long, value_name = "NAME")]
    pub allow_host: Vec<String>,
    /// A folder of LoRAs that clients may choose from, besides ComfyUI's loras/ under --model-path
    #[arg(long, value_name = "FOLDER")]
    pub loras: Option<PathBuf>,
    /// Gives the memory back after this long without a job
    #[arg(long, value_name = "SECONDS", default_value = "600", value_parser = duration)]
    pub idle: Duration,
    /// The most jobs that may wait or run
    #[arg(long, value_name = "JOBS", default_value_t = 100, value_parser = whole(1, 10_000))]
    pub queue_length: u32,
    /// The largest file that may be uploaded
    #[arg(long, value_name = "SIZE", default_value = "1GiB")]
    pub upload_size: Bytes,
    /// The most that the inputs of all jobs may take. They stay until their video is deleted
    #[arg(long, value_name = "SIZE", default_value = "20GiB")]
    pub upload_total: Bytes,
    /// How long a client may stall
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = duration)]
    pub client_timeout: Duration,
}

fn duration(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.trim().parse().ok().filter(|seconds| (0.1..=1e7).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("give seconds, from 0.1 to 10000000")
}

/// Functions from `cli` with which the server words events and prints its log.
#[derive(Clone, Copy)]
pub struct Console {
    /// Puts an event into the lines that the command line would print for it.
    pub words: fn(Event) -> Vec<String>,
    /// Adds a line to the server's log.
    pub log: fn(&str),
}
