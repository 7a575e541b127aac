//! `h3run pull`: fetches and checks the files that a request needs, and stops.

use super::args::PullArgs;
use super::takes::{self, Subject};
use super::{batch, say, weights};
use crate::error::{Error, Result};
use crate::weights::{Checkpoint, Purpose};
use h3run_plan::{Device, Target, trace};
use signal_hook::consts::{SIGINT, SIGTERM, SIGXFSZ};
use signal_hook::flag::{register, register_conditional_shutdown};
use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

pub fn pull(PullArgs { refresh, generate: args }: &PullArgs) -> Result {
    exit_on_signals().map_err(|error| Error::failed(format!("cannot handle signals: {error}")))?;
    let mut lines = batch::lines(args)?;
    // Every prompt needs the same files.
    for line in lines.iter_mut().filter(|line| line.take.prompt_file.is_none()) {
        line.take.prompt.get_or_insert("Any prompt".into());
    }
    let asked = takes::check_lines(lines)?;
    let conditions = Vec::from_iter(asked.iter().flat_map(|asked| asked.shape.conditions()));
    let purpose = if *refresh { Purpose::Refresh } else { Purpose::Run };
    let checkpoint = Checkpoint::open(weights::choice(&args.weights)?, &conditions, purpose)?;
    checkpoint.announce();
    let tokenizer = checkpoint.tokenizer()?;

    // Requests with the same kinds of input use the same tensors, on any device.
    let (mut kinds, mut groups) = (BTreeSet::new(), Vec::new());
    for asked in asked {
        let Subject { request, .. } = Subject::new(asked, &checkpoint, &tokenizer)?;
        if kinds.insert((request.conditions.footage_rows() > 0, request.conditions.sound_rows() > 0)) {
            groups.extend(trace(&checkpoint.config.model, &request, Target::new(Device::Cuda)).groups);
        }
    }
    checkpoint.locate(&groups, &[&[]], &AtomicBool::new(false))?;
    checkpoint.finish_refresh()?;
    say("Every file that this request needs is on this machine.");
    Ok(())
}

/// A download can end at any moment and be resumed, so there is nothing to clean up first.
fn exit_on_signals() -> std::io::Result<()> {
    for signal in [SIGINT, SIGTERM] {
        register_conditional_shutdown(
            signal,
            crate::error::ErrorKind::Interrupted.exit_status().into(),
            Arc::new(true.into()),
        )?;
    }
    // With a handler, a limit on file sizes becomes an error of writing, which names its remedy.
    register(SIGXFSZ, Arc::default()).map(drop)
}
