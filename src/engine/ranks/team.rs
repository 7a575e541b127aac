//! Keeps the ranks at the same place in their list of programs. All of it goes through NCCL.

use super::fingerprints;
use crate::engine::resolved::Resolved;
use crate::error::{Error, Result};
use crate::job::TakeStart;
use crate::request::Take;
use crate::runtime::cuda::{Gpu, NcclLink};
use crate::runtime::rendezvous::{Fingerprints, Meeting};
use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

/// With `--keep-going`, how long the ranks wait for one another after a take has failed.
const REJOIN_PATIENCE: Duration = Duration::from_secs(10);

/// What the leader says between programs.
const GO: u32 = 0;
const BUSY: u32 = 1;

/// What is sent in place of a shot's first pass, if its take is finished.
const MADE: u32 = u32::MAX;

pub struct Team {
    pub link: NcclLink,
    meeting: Meeting,
    fingerprints: Fingerprints,
    stop: Arc<AtomicBool>,
    /// The first pass of every shot of the command. Only the leader has the saved state, so it tells the others.
    first_passes: Vec<u32>,
    last_word: Cell<Instant>,
}

impl Team {
    /// Meets the other ranks. One rank alone has no team.
    pub fn join(resolved: &Resolved) -> Result<Option<Self>> {
        let Some((meeting, gpu)) = resolved.meeting.clone().zip(resolved.machine.gpu()) else { return Ok(None) };
        let (fingerprints, stop) = (fingerprints::of_command(resolved, gpu)?, resolved.control.stop.clone());
        let link = NcclLink::join(gpu, &meeting, fingerprints.clone(), meeting.timeout, stop.clone())?;
        let first_passes = vec![MADE; resolved.shots().count()];
        Ok(Some(Self { link, meeting, fingerprints, stop, first_passes, last_word: Instant::now().into() }))
    }

    /// Tells the followers which of `all` the takes are `left`, and how far each has got. Only the leader calls it.
    pub fn announce(&mut self, all: &[Take], left: &[TakeStart]) -> Result {
        self.first_passes.clear();
        for take in all {
            match left.iter().find(|start| start.take.numbers.take == take.numbers.take) {
                Some(start) => self.first_passes.extend(&start.first_passes),
                None => self.first_passes.extend(vec![MADE; take.shots.len()]),
            }
        }
        self.share_start(0).map(drop)
    }

    /// Receives the leader's [`Self::announce`]: the takes that are left, and the index of the one to begin with.
    pub fn learn(&mut self, all: &[Take]) -> Result<(Vec<TakeStart>, usize)> {
        let (first_take, mut left) = (self.share_start(0)?, Vec::new());
        let mut words = self.first_passes.iter().copied();
        for take in all {
            let first_passes = Vec::from_iter(words.by_ref().take(take.shots.len()));
            if !first_passes.contains(&MADE) {
                left.push(TakeStart { take: take.clone(), first_passes });
            }
        }
        Ok((left, first_take))
    }

    fn share_start(&mut self, next_take: usize) -> Result<usize> {
        let mut words = [&[next_take as u32], &self.first_passes[..]].concat();
        self.link.broadcast(&mut words)?;
        self.first_passes = words.split_off(1);
        Ok(words[0] as usize)
    }

    /// Makes a new link after a failure has left the ranks at different places. Also returns the leader's `next_take`.
    pub fn rejoin(self, gpu: &Gpu, next_take: usize) -> Result<(Self, usize)> {
        let Self { link, meeting, fingerprints, stop, first_passes, last_word } = self;
        if link.is_stuck() {
            return Err(Error::failed("NCCL has not let go of the GPU").remedy("start every rank again"));
        }
        drop(link);
        let link =
            NcclLink::join(gpu, &meeting, fingerprints.clone(), REJOIN_PATIENCE.min(meeting.timeout), stop.clone())?;
        let mut team = Self { link, meeting, fingerprints, stop, first_passes: first_passes.clone(), last_word };
        let next_take = team.share_start(next_take)?;
        if team.first_passes != first_passes {
            return Err(Error::failed("rank 0 has been started again").remedy("start every rank again"));
        }
        Ok((team, next_take))
    }

    /// Returns once the leader has come to its next program that has exchanges, or to its end.
    pub fn wait_for_leader(&self) -> Result {
        while self.say(GO)? == BUSY {}
        Ok(())
    }

    /// Tells the followers now and then that the leader, which is working alone, has not stalled.
    pub fn keep_alive(&self) -> Result {
        if self.link.ranks.is_leader() && self.last_word.get().elapsed() > self.meeting.timeout / 4 {
            self.say(BUSY)?;
        }
        Ok(())
    }

    /// Closes the link, after the last program that has exchanges.
    pub fn part(self) -> Result {
        self.wait_for_leader()?;
        self.link.close();
        Ok(())
    }

    /// Sends the leader's word to every rank, and returns it.
    fn say(&self, word: u32) -> Result<u32> {
        let mut words = [word];
        self.link.broadcast(&mut words)?;
        self.last_word.set(Instant::now());
        Ok(words[0])
    }
}
