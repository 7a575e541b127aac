//! `h3run doctor`: checks this machine, and needs no weights.

#[derive(clap::Args)]
pub struct Args {}

pub fn run(_: &Args) -> crate::error::Result {
    Err(crate::error::Error::Failed("this build has no checks".into()))
}
