//! Paces every ARM request by the buckets that it will meet in Azure.
//!
//! A request queues at each of its buckets in turn, the narrowest first, and keeps its place at
//! the head of each until it leaves. So a wide bucket sees one waiter from each narrow one: a
//! thousand queued instance updates take turns with a load balancer write, and a paused
//! scale set holds no place in a queue that others need.

mod bucket;
mod feedback;
mod limits;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use azure::config::Pacing;
use tokio::sync::{Mutex as Queue, Notify};
use tokio::time::{Instant, timeout};

use self::bucket::{Bucket, Ticket};
pub use self::feedback::remaining_in_subscription;
pub use self::limits::Class;
use self::limits::{Layer, Limit};
use crate::reply::Reply;
use crate::retry::LONGEST_WAIT;
use crate::target::Target;
use crate::{Error, ErrorKind, Result, lock};

const PAUSE_WITHOUT_HINT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Priority {
    Urgent,
    Normal,
    Background,
}

pub struct Budget {
    hourly: bool,
    configured_reads: Option<Limit>,
    configured_writes: Option<Limit>,
    gates: Mutex<Gates>,
}

#[derive(Default)]
struct Gates {
    by_key: HashMap<(Layer, &'static str, String), Arc<Gate>>,
    sweep_at: usize,
}

/// A bucket and those who wait for it.
struct Gate {
    limit: Limit,
    bucket: Mutex<Bucket>,
    /// One for each [`Class`], so that paused deletes do not block writes that share a bucket.
    queues: [Queue<()>; 3],
    background: Queue<()>,
    /// Whoever holds it is next, ahead of all in the queues.
    urgent: Queue<()>,
    /// A reply can show more room than a waiter counted on.
    replies: Notify,
}

/// Leave to send one request.
pub struct Permit {
    class: Class,
    tickets: Vec<(Arc<Gate>, Ticket)>,
    pub was_held: bool,
}

impl Budget {
    pub fn new(pacing: &Pacing, hourly: bool) -> Self {
        let configured = |name, limit: Option<azure::config::RateLimit>| {
            let (size, per_second) = limit.map(|limit| (limit.burst.into(), limit.per_second))?;
            Some(Limit::new(Layer::Configured, name, size, per_second))
        };
        Self {
            hourly,
            configured_reads: configured("reads", pacing.reads),
            configured_writes: configured("writes", pacing.writes),
            gates: Mutex::default(),
        }
    }

    /// Waits for room. It fails only during a long pause, and costs nothing if cancelled.
    pub async fn admit(&self, class: Class, target: &Target, priority: Priority) -> Result<Permit> {
        let gates = self.gates_for(class, target);
        let was_held = gates.iter().any(|gate| gate.is_short(priority));
        loop {
            let mut places = Vec::new();
            if priority == Priority::Background {
                for gate in &gates {
                    places.push(gate.background.lock().await);
                    gate.wait_for_room(true).await?;
                }
            }
            for gate in &gates {
                let queue = if priority == Priority::Urgent {
                    &gate.urgent
                } else {
                    &gate.queues[class as usize]
                };
                places.push(queue.lock().await);
                gate.wait_for_room(false).await?;
            }
            for gate in gates.iter().filter(|_| priority != Priority::Urgent) {
                drop(gate.urgent.lock().await);
            }
            // A narrow bucket may have been paused during the wait for a wide one.
            if !gates.iter().any(|gate| gate.is_short(Priority::Normal)) {
                let now = Instant::now();
                let take = |gate: &Arc<Gate>| (gate.clone(), lock(&gate.bucket).take(now));
                return Ok(Permit { class, tickets: gates.iter().map(take).collect(), was_held });
            }
        }
    }

    fn gates_for(&self, class: Class, target: &Target) -> Vec<Arc<Gate>> {
        let configured =
            if class == Class::Read { self.configured_reads } else { self.configured_writes };
        let limits = limits::published(class, target, self.hourly).into_iter().chain(configured);
        let now = Instant::now();
        let mut gates = lock(&self.gates);
        gates.sweep(now);
        let gate = |limit: Limit| {
            let scope = match limit.layer {
                Layer::Resource => target.resource.clone(),
                Layer::Provider | Layer::Subscription => target.subscription.clone(),
                Layer::Configured => String::new(),
            };
            let entry = gates.by_key.entry((limit.layer, limit.name, scope));
            entry.or_insert_with(|| Arc::new(Gate::new(limit, now))).clone()
        };
        limits.map(gate).collect()
    }
}

impl Gates {
    /// Machines come and go, and each has buckets.
    fn sweep(&mut self, now: Instant) {
        if self.by_key.len() >= self.sweep_at {
            self.by_key.retain(|_, gate| {
                Arc::strong_count(gate) > 1 || !lock(&gate.bucket).is_at_rest(now)
            });
            self.sweep_at = (self.by_key.len() * 2).max(256);
        }
    }
}

impl Gate {
    fn new(limit: Limit, now: Instant) -> Self {
        let bucket = Mutex::new(Bucket::new(limit, now));
        Self {
            limit,
            bucket,
            queues: Default::default(),
            background: Queue::default(),
            urgent: Queue::default(),
            replies: Notify::new(),
        }
    }

    fn is_short(&self, priority: Priority) -> bool {
        !lock(&self.bucket).wait(Instant::now(), priority == Priority::Background).is_zero()
    }

    async fn wait_for_room(&self, yielding: bool) -> Result<()> {
        loop {
            let (now, reply) = (Instant::now(), self.replies.notified());
            let pause = lock(&self.bucket).pause_left(now);
            if pause > LONGEST_WAIT {
                let (name, seconds) = (self.limit.name, pause.as_secs());
                let message = format!("not sent: Azure has paused {name} for another {seconds} s");
                return Err(Error::new(ErrorKind::Throttled, message).with_retry_after(pause));
            }
            let wait = lock(&self.bucket).wait(now, yielding);
            let wait = wait.max(lock(&self.bucket).wait_for_scouts(now));
            if wait.is_zero() {
                return Ok(());
            }
            timeout(wait, reply).await.ok();
        }
    }
}

impl Permit {
    /// Corrects the buckets from the reply's headers.
    pub fn hear(&self, reply: &Reply) {
        let now = Instant::now();
        for (gate, ticket) in &self.tickets {
            if let Some(remaining) = feedback::remaining(reply, gate.limit.layer, self.class) {
                lock(&gate.bucket).hear(*ticket, remaining.into(), now);
            }
            lock(&gate.bucket).answered(now);
            gate.replies.notify_waiters();
        }
    }

    /// Pauses the bucket that Azure found empty.
    pub fn throttled(&self, error: &Error) {
        let layer = feedback::throttling_layer(error);
        let pause = error.retry_after().unwrap_or(PAUSE_WITHOUT_HINT);
        if let Some((gate, _)) = self.tickets.iter().find(|(gate, _)| gate.limit.layer == layer) {
            let now = Instant::now();
            let mut bucket = lock(&gate.bucket);
            if bucket.pause_left(now).is_zero() {
                tracing::warn!(bucket = gate.limit.name, ?layer, ?pause, "throttled by Azure");
            }
            bucket.pause(pause, now);
        }
    }
}
