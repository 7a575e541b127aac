//! `h3run serve`: OpenAI's video API and a page, as a thin layer on the engine.
//!
//! ```text
//! HTTP --guard--> form --order--> Settings --planner--> the queue, on disk --worker--> an MP4
//! ```
//!
//! One thread speaks HTTP, one plans what is submitted, and one runs a job at a time. The planner and the worker each
//! have an engine, so a running job delays no answer.

mod content;
mod defaults;
mod fields;
mod folder;
mod form;
mod guard;
mod inherit;
mod listener;
mod options;
mod order;
mod planner;
mod queue;
mod record;
mod refusal;
mod routes;
mod service;
#[cfg(test)]
mod tests;
mod video;
mod worker;

pub use options::{Console, ServerOptions};

use crate::engine::{Control, Engine};
use crate::error::{Error, Result};
use crate::request::settings::Settings;
use crate::weights::Purpose;
use defaults::Defaults;
use guard::Guard;
use planner::Planner;
use queue::Queue;
use service::Service;
use std::net::TcpListener;
use std::path::Path;
use std::sync::Arc;
use worker::Worker;

pub struct Server {
    listener: TcpListener,
    guard: Guard,
    queue: Arc<Queue>,
    options: ServerOptions,
}

impl Server {
    /// Binds the address, locks the output folder, and loads the queue that an earlier server has left there.
    pub fn open(options: ServerOptions, folder: &Path) -> Result<Self> {
        let listener = TcpListener::bind(options.listen).map_err(|cause| {
            let error = Error::bad_input("it cannot be listened on").at(format!("--listen {}", options.listen));
            error.caused_by(cause).remedy("stop what is using the port, or give another")
        })?;
        let queue = Arc::new(Queue::open(folder, &options)?);
        let guard = Guard::new(&options, listener.local_addr().map_err(Error::failed)?, queue.folder())?;
        Ok(Self { listener, guard, queue, options })
    }

    /// The folder `h3run-queue/`, which holds the token and the jobs.
    pub fn own_folder(&self) -> &Path {
        self.queue.folder()
    }

    /// Fetches the weights that `settings` name, and checks that a video can be made with them.
    pub fn check(&self, settings: &Settings, control: Control) -> Result<Defaults> {
        let defaults = Defaults::new(settings, &self.options)?;
        let mut engine = Engine::default();
        engine.fetch(&defaults.trial(self.own_folder())?, Purpose::Run, &control)?;
        let resolved = engine.resolve(defaults.trial(self.own_folder())?, Purpose::Run, control)?;
        resolved.job(resolved.starts_from_scratch(), true)?;
        Ok(defaults.describing(&resolved))
    }

    /// The address of the page, with any token.
    pub fn link(&self) -> String {
        self.guard.link()
    }

    /// Serves until `control` is stopped, or until the GPU has faulted.
    pub fn run(self, defaults: Defaults, console: Console, control: &Control) -> Result {
        let Self { listener, guard, queue, options } = self;
        let defaults = Arc::new(defaults);
        let worker = Worker::start(queue.clone(), defaults.clone(), options.idle, console)?;
        let planner = Planner::start(defaults.clone(), worker.held_budget_bytes(), console)?;
        let service = Service::new(queue.clone(), defaults, planner, options.clone());
        let is_over = || control.check().is_err() || worker.has_ended();
        let served = listener::serve(listener, routes::router(service, guard), options.client_timeout, is_over);
        queue.close();
        worker.join().and(served)
    }
}
