//! One inventory of Azure, and one write queue for each resource in it.
//!
//! A planner says what it looked at and what it wants written. [`Fleet`] keeps the first fresh and
//! sends the second, one write at a time for each machine or other resource. What is waiting for a
//! resource is not stored: the next plan merges it into one write.

mod disks;
mod inventory;
mod lag;
mod queue;
mod reader;
mod sizes;
mod writer;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use azure::{Config, ResourceId};
use plan::{Effect, Observed, Reads, Write};
use tokio::task::JoinSet;

pub use self::disks::DiskQueues;
pub use self::sizes::SizeCatalog;
pub use arm::if_present;

use self::inventory::{Inventory, Read, Reading};
use self::queue::Queue;
use self::writer::Writer;

pub struct Fleet {
    arm: arm::Client,
    config: Arc<Config>,
    inventory: Inventory,
    queue: Queue,
    writer: Writer,
    tasks: JoinSet<Completion>,
    /// Those that the caller has yet to hear of.
    landings: Vec<Landing>,
    /// The error codes that Azure has answered with.
    codes: BTreeSet<String>,
}

enum Completion {
    Read(Read, arm::Result<Reading>),
    Write { resource: ResourceId, target: ResourceId, result: arm::Result<()> },
}

/// Azure's answer to a write.
pub struct Landing {
    pub resource: ResourceId,
    pub effect: Effect,
    pub result: arm::Result<()>,
    /// How many writes in a row have failed there.
    pub failures: u32,
}

/// Whether Azure objects to what a write says, so that a part of it may be to blame.
pub fn is_refusal(error: &arm::Error) -> bool {
    // These two come as 403, but depend on the body.
    let is_selective = ["RequestDisallowedByPolicy", "LinkedAuthorizationFailed"]
        .iter()
        .any(|code| error.has_code(code));
    is_selective || matches!(error.kind(), arm::ErrorKind::Refused | arm::ErrorKind::Missing)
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

impl Fleet {
    pub fn new(arm: arm::Client, config: Arc<Config>) -> Self {
        let writer = Writer::new(arm.clone(), config.pacing.instance_batch);
        Self {
            arm,
            config,
            inventory: Inventory::default(),
            queue: Queue::default(),
            writer,
            tasks: JoinSet::new(),
            landings: Vec::new(),
            codes: BTreeSet::new(),
        }
    }

    pub fn observed(&self) -> &Observed {
        &self.inventory.observed
    }

    /// Takes up a new plan's reads and writes. Returns the writes that may go now.
    pub fn follow<'w>(&mut self, reads: &Reads, writes: &'w [Write]) -> Vec<&'w Write> {
        let now = now();
        self.inventory.follow(reads, now);
        let mut ready = self.queue.admit(writes, &self.inventory.observed.pending, now);
        ready.retain(|write| self.inventory.is_fresh_for(write, now));
        ready
    }

    /// Sets how often a scope of the latest plan is read when nothing else calls for it.
    pub fn read_every(&mut self, scope: &azure::Scope, period: std::time::Duration) {
        self.inventory.read_every(scope, period);
    }

    /// Sends a write that [`Fleet::follow`] returned.
    pub fn send(&mut self, write: &Write) {
        self.inventory.sent(write, now());
        self.queue.sent(write);
        let (resource, target) = (write.resource.clone(), write.target.clone());
        let sending = self.writer.send(write);
        self.tasks
            .spawn(async move { Completion::Write { resource, target, result: sending.await } });
    }

    /// Why a write is being held back, if its owner should hear of it.
    pub fn obstacle(&self, write: &Write) -> Option<&str> {
        self.queue.obstacle(write, now())
    }

    /// Azure's error code in a message that was made from one of its answers.
    pub fn code_in(&self, message: &str) -> Option<&str> {
        let mut words = message.split([' ', ':', ';']);
        words.find_map(|word| self.codes.get(word)).map(String::as_str)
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
    pub async fn changed(&mut self) -> Vec<Landing> {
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
                        let landing = self.absorb(completion);
                        self.landings.extend(landing);
                    }
                    if is_news {
                        return std::mem::take(&mut self.landings);
                    }
                }
                () = sleep_until(retry) => return std::mem::take(&mut self.landings),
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

    fn absorb(&mut self, completion: Completion) -> Option<Landing> {
        if let Completion::Read(_, Err(error)) | Completion::Write { result: Err(error), .. } =
            &completion
        {
            // What a condition takes as its reason.
            let is_word =
                |it: &&str| it.len() <= 128 && it.bytes().all(|it| it.is_ascii_alphabetic());
            self.codes.extend(error.code().filter(is_word).map(String::from));
        }
        match completion {
            Completion::Read(read, result) => {
                if let Err(error) = &result {
                    tracing::warn!(scope = %read.scope, %error, "cannot read from Azure");
                }
                self.inventory.read_done(read, result, now());
                None
            }
            Completion::Write { resource, target, result } => {
                let effect = self.inventory.landed(&resource, &result, now())?;
                let failures = self.queue.landed(&target, &effect, &result, now());
                Some(Landing { resource, effect, result, failures })
            }
        }
    }
}

/// `first` doubled for each failure after the first, up to `longest`.
pub fn backoff(
    first: std::time::Duration,
    failures: u32,
    longest: std::time::Duration,
) -> std::time::Duration {
    first.saturating_mul(2u32.saturating_pow(failures.saturating_sub(1))).min(longest)
}
