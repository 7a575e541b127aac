//! Takes a request from its body to its plan, and from there into the queue.

use super::defaults::Defaults;
use super::fields::Kind;
use super::folder::JobFolder;
use super::form;
use super::options::ServerOptions;
use super::order::Order;
use super::planner::{Plan, Planner};
use super::queue::{NewJob, Queue};
use super::record::flags_of;
use super::refusal::{Answer, Refusal};
use super::video::{seconds_text, size_text};
use crate::error::Error;
use crate::request::settings::values::Seed;
use axum::extract::Request;
use serde_json::{Value, json};
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::Semaphore;

/// The most requests that are read and planned at once. Others wait their turn.
const SUBMISSIONS_MAX: usize = 8;

pub struct Service {
    pub queue: Arc<Queue>,
    pub defaults: Arc<Defaults>,
    planner: Planner,
    turns: Semaphore,
    client_timeout: Duration,
}

impl Service {
    pub fn new(queue: Arc<Queue>, defaults: Arc<Defaults>, planner: Planner, options: ServerOptions) -> Self {
        Self {
            queue,
            defaults,
            planner,
            turns: Semaphore::new(SUBMISSIONS_MAX),
            client_timeout: options.client_timeout,
        }
    }

    /// Queues a job for each seed, and returns the first one's video. With `only_plans`, it returns their plan instead.
    pub async fn submit(&self, kind: Kind, request: Request, only_plans: bool) -> Answer<Value> {
        if !only_plans {
            self.queue.check_room(1)?;
        }
        let turn = tokio::time::timeout(self.client_timeout, self.turns.acquire()).await;
        let _turn = turn.map_err(|_| Refusal::busy("the server is reading other requests; try again"))?;
        let (folder, (head, body)) = (Arc::new(self.queue.new_folder()?), request.into_parts());
        let form = form::read(&head.headers, body, &folder, self.client_timeout).await?;
        let (own, queue, defaults) = (folder.clone(), self.queue.clone(), self.defaults.clone());
        let order = off_this_thread(move || Order::new(kind, form, &own, &queue, &defaults)).await?;
        let remixed_from = order.remixed_from.clone();
        let plan = self.planner.plan(order, folder.clone()).await?;
        if only_plans {
            return Ok(self.plan_to_json(&plan));
        }
        if !plan.has_prompt {
            return Err(Refusal::bad_field("prompt", "it is missing; describe the video"));
        }
        let queue = self.queue.clone();
        let videos = off_this_thread(move || queue.add(jobs_of(plan, folder, remixed_from, &queue)?)).await?;
        let mut first = self.queue.to_json(&videos[0]);
        first["ids"] = videos.iter().map(|video| video.folder.id.clone()).collect();
        Ok(first)
    }

    fn plan_to_json(&self, plan: &Plan) -> Value {
        let Plan { seeds, outcome, passes, arithmetic, memory_bytes, skeleton, .. } = plan;
        json!({
            "object": "video.plan", "size": size_text(outcome.size), "seconds": seconds_text(outcome.frames),
            "videos": seeds.len(), "passes": passes, "arithmetic": arithmetic, "memory_bytes": memory_bytes,
            "estimated_seconds": self.queue.pace().map(|pace| pace * outcome.planned_seconds),
            "warnings": outcome.warnings, "skeleton": skeleton,
        })
    }
}

/// A job for each of a plan's seeds. The first has the request's `folder`, and the others get copies of its inputs.
fn jobs_of(plan: Plan, folder: Arc<JobFolder>, remixed_from: Option<String>, queue: &Queue) -> Answer<Vec<NewJob>> {
    queue.check_room(plan.seeds.len())?;
    let mut jobs = Vec::new();
    for &seed in &plan.seeds {
        let own = if jobs.is_empty() { folder.clone() } else { queue.new_folder()?.into() };
        let mut settings =
            if jobs.is_empty() { plan.settings.clone() } else { own.adopt(plan.settings.clone(), &folder)? };
        settings.shot.seed = Some(Seed::Number(seed));
        jobs.push(NewJob {
            folder: own,
            flags: flags_of(&settings),
            outcome: plan.outcome.clone(),
            remixed_from: remixed_from.clone(),
        });
    }
    Ok(jobs)
}

/// Runs blocking work on another thread. Waiting for the disk or ffmpeg on this one would hold up every client.
pub async fn off_this_thread<T: Send + 'static>(work: impl FnOnce() -> Answer<T> + Send + 'static) -> Answer<T> {
    tokio::task::spawn_blocking(work).await.map_err(|_| Error::failed("the request failed, which is a bug"))?
}
