//! One inventory of Azure, and one write queue for each resource in it.
//!
//! A planner says what it looked at and what it wants written. [`Executor`] keeps the first fresh and
//! sends the second, one write at a time for each machine or other resource. What is waiting for a
//! resource is not stored: the next plan merges it into one write.

mod bursts;
mod errors;
mod inventory;
mod keyed_lock;
mod lag;
mod queue;
mod reader;
mod sizes;
mod turns;
mod writer;

use std::sync::Arc;
use std::time::Instant;

use azure::{Config, ResourceId};
use reconcile::{Effect, Observed, Problem, Reads, Write};
use tokio::task::JoinSet;

pub use self::errors::{is_refusal, may_have_culprit, problem};
pub use self::keyed_lock::{KeyGuard, KeyedLock};
pub use self::reader::WITH_INSTANCE_VIEW;
pub use self::sizes::SizeCatalog;

use self::inventory::{Inventory, Read, Reading};
use self::queue::Queue;
use self::writer::Writer;

pub struct Executor {
    arm: arm::Client,
    config: Arc<Config>,
    inventory: Inventory,
    queue: Queue,
    writer: Writer,
    tasks: JoinSet<Completion>,
    /// The results that the caller has yet to hear of.
    results: Vec<WriteResult>,
}

enum Completion {
    Read(Read, arm::Result<Reading>),
    Write { resource: ResourceId, target: ResourceId, result: arm::Result<()> },
}

/// Azure's answer to a write.
pub struct WriteResult {
    pub resource: ResourceId,
    pub effect: Effect,
    pub result: arm::Result<()>,
    /// How many writes in a row have failed there.
    pub failures: u32,
}

/// Tokio's clock, which tests can pause.
pub fn now() -> Instant {
    tokio::time::Instant::now().into_std()
}

/// Sleeps until `deadline`, or for ever without one.
pub async fn sleep_until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => tokio::time::sleep_until(deadline.into()).await,
        None => std::future::pending().await,
    }
}

impl Executor {
    pub fn new(arm: arm::Client, config: Arc<Config>) -> Self {
        let writer = Writer::new(arm.clone(), config.pacing.instance_batch);
        Self {
            arm,
            config,
            inventory: Inventory::default(),
            queue: Queue::default(),
            writer,
            tasks: JoinSet::new(),
            results: Vec::new(),
        }
    }

    pub fn observed(&self) -> &Observed {
        &self.inventory.observed
    }

    /// Takes up a new plan's reads and writes. Returns the writes that may go now.
    pub fn follow<'w>(&mut self, reads: &Reads, writes: &'w [Write]) -> Vec<&'w Write> {
        let now = now();
        self.inventory.follow(reads, now);
        let observed = &self.inventory.observed;
        let unread = reads.fresh.iter().filter(|it| !observed.confirmed.contains(it));
        let unread = unread.map(|it| &it.scope).collect();
        let mut ready = self.queue.admit(writes, &observed.pending, &unread, now);
        ready.retain(|write| self.inventory.is_fresh_for(write, now));
        ready
    }

    /// Sets how often a scope of the latest plan is read when nothing else calls for it.
    pub fn read_every(&mut self, scope: &azure::Scope, period: std::time::Duration) {
        self.inventory.read_every(scope, period);
    }

    /// Sends a write that [`Executor::follow`] returned.
    pub fn send(&mut self, write: &Write) {
        self.inventory.sent(write, now());
        self.queue.sent(write, now());
        let (resource, target) = (write.resource.clone(), write.target.clone());
        let sending = self.writer.send(write);
        self.tasks
            .spawn(async move { Completion::Write { resource, target, result: sending.await } });
    }

    /// Why a write is being held back, if its owner should hear of it.
    pub fn obstacle(&self, write: &Write) -> Option<&Problem> {
        self.queue.obstacle(write, now())
    }

    /// Whether a write is under way, or waits for the read that shows it.
    pub fn is_writing(&self) -> bool {
        !self.observed().pending.is_empty()
    }

    /// Someone else has been at work: no ETag is used before it is read again.
    pub fn distrust(&mut self) {
        self.inventory.distrust();
    }

    /// Returns when there is reason to plan again. It is safe to cancel.
    ///
    /// A write that succeeded changes no plan until a read shows it, so it is told with the next news.
    pub async fn changed(&mut self) -> Vec<WriteResult> {
        loop {
            self.start_reads();
            let retry = self.queue.next_retry();
            tokio::select! {
                // In a fixed order, so that a simulation can be replayed.
                biased;
                Some(first) = self.tasks.join_next() => {
                    let rest: Vec<_> = std::iter::from_fn(|| self.tasks.try_join_next()).collect();
                    // A task ends early only by a panic, and then its resource would wait for ever.
                    let done = [first].into_iter().chain(rest).map(|task| task.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic())));
                    let mut is_news = false;
                    for completion in done {
                        is_news |= !matches!(completion, Completion::Write { result: Ok(()), .. });
                        let result = self.absorb(completion);
                        self.results.extend(result);
                    }
                    if is_news {
                        return std::mem::take(&mut self.results);
                    }
                }
                () = sleep_until(retry) => return std::mem::take(&mut self.results),
                () = sleep_until(self.inventory.next_read()) => {}
            }
        }
    }

    fn start_reads(&mut self) {
        for read in self.inventory.due_reads(now()) {
            let arm = if read.is_routine { self.arm.background() } else { self.arm.clone() };
            let config = self.config.clone();
            self.tasks.spawn(async move {
                let result = reader::read(&arm, &config, &read).await;
                Completion::Read(read, result)
            });
        }
    }

    fn absorb(&mut self, completion: Completion) -> Option<WriteResult> {
        match completion {
            Completion::Read(read, result) => {
                if let Err(error) = &result {
                    tracing::warn!(scope = %read.scope, %error, "cannot read from Azure");
                }
                self.inventory.read_done(read, result, now());
                None
            }
            Completion::Write { resource, target, result } => {
                let effect = self.inventory.write_done(&resource, &result, now())?;
                let failures = self.queue.write_done(&target, &effect, &result, now());
                Some(WriteResult { resource, effect, result, failures })
            }
        }
    }
}
