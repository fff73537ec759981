//! An estimate of one of Azure's token buckets. The clock is a parameter.

use std::time::Duration;

use tokio::time::Instant;

use super::limits::{Layer, Limit};

/// In this time without a reply, other clients may have taken more than the margin.
const STALE_AFTER: Duration = Duration::from_secs(2);
/// Requests that get no reply must not hold up the others for long.
const LONGEST_SCOUTING: Duration = Duration::from_secs(3);

pub struct Bucket {
    limit: Limit,
    /// What would be left if nobody else used the bucket.
    own: f64,
    /// What is left by Azure's latest word, which includes other clients.
    reported: f64,
    refilled: Instant,
    paused_until: Instant,
    taken: u64,
    /// Replies to this request and earlier ones have nothing new to say.
    heard: u64,
    answered: Option<Instant>,
    /// The requests sent since the count went stale: when the first left, and how many.
    scouts: Option<(Instant, f64)>,
}

/// Which of a bucket's requests this was.
#[derive(Clone, Copy)]
pub struct Ticket(u64);

impl Bucket {
    pub fn new(limit: Limit, now: Instant) -> Self {
        let (own, reported) = (limit.size, limit.size);
        Self {
            limit,
            own,
            reported,
            refilled: now,
            paused_until: now,
            taken: 0,
            heard: 0,
            answered: None,
            scouts: None,
        }
    }

    pub fn pause_left(&self, now: Instant) -> Duration {
        self.paused_until.saturating_duration_since(now)
    }

    /// How long until a request may go. One that is `yielding` leaves a reserve for the others.
    pub fn wait(&mut self, now: Instant, yielding: bool) -> Duration {
        self.refill(now);
        let reserve = if yielding { (self.limit.size * 0.4).min(100.0).floor() } else { 0.0 };
        let lacking = self.margin() + reserve + 1.0 - self.own.min(self.reported);
        let millis = (lacking / self.limit.per_second * 1000.0).ceil();
        Duration::from_millis(millis as u64).max(self.pause_left(now))
    }

    /// How long to wait for a reply, at most. On a stale count a burst risks only the margin, until
    /// one of those requests shows what other clients have left.
    pub fn wait_for_scouts(&self, now: Instant) -> Duration {
        let sent = self.scouts.filter(|(_, count)| *count >= self.margin());
        sent.map_or(Duration::ZERO, |(since, _)| {
            (since + LONGEST_SCOUTING).saturating_duration_since(now)
        })
    }

    /// A reply has come, with or without a count.
    pub fn answered(&mut self, now: Instant) {
        (self.answered, self.scouts) = (Some(now), None);
    }

    pub fn take(&mut self, now: Instant) -> Ticket {
        self.refill(now);
        let is_stale = self.answered.is_none_or(|answered| now >= answered + STALE_AFTER);
        if is_stale && self.limit.layer == Layer::Subscription {
            self.scouts.get_or_insert((now, 0.0)).1 += 1.0;
        }
        if !self.limit.inferred || self.heard > 0 {
            self.own -= 1.0;
            self.reported -= 1.0;
        }
        self.taken += 1;
        Ticket(self.taken)
    }

    /// Azure says that `remaining` tokens were left after the request with this ticket.
    pub fn hear(&mut self, Ticket(number): Ticket, remaining: f64, now: Instant) {
        if number <= self.heard {
            return;
        }
        self.refill(now);
        self.heard = number;
        // What was refilled while the reply travelled is not counted: others may have taken it.
        let taken_since = (self.taken - number) as f64;
        self.reported = (remaining - taken_since).clamp(0.0, self.limit.size);
        if remaining >= self.limit.size {
            // This subscription has a larger bucket than the published one.
            self.own = self.own.max(self.reported);
        }
    }

    /// After the pause, only what was refilled during it goes out at once.
    pub fn pause(&mut self, duration: Duration, now: Instant) {
        self.refill(now);
        self.paused_until = self.paused_until.max(now + duration);
        self.reported = self.margin() + 1.0;
        self.heard = self.taken;
    }

    /// Whether a new bucket would be the same.
    pub fn is_at_rest(&mut self, now: Instant) -> bool {
        self.refill(now);
        self.own.min(self.reported) >= self.limit.size && self.paused_until <= now
    }

    /// Tokens left alone, so that other clients show up as a low count before they cause a 429.
    fn margin(&self) -> f64 {
        match self.limit.layer {
            Layer::Provider | Layer::Subscription => (self.limit.size / 10.0).min(25.0),
            Layer::Resource | Layer::Configured => 0.0,
        }
    }

    fn refill(&mut self, now: Instant) {
        let elapsed = now.saturating_duration_since(self.refilled);
        let gained = elapsed.as_secs_f64() * self.limit.per_second;
        self.own = (self.own + gained).min(self.limit.size);
        self.reported = (self.reported + gained).min(self.limit.size);
        self.refilled += elapsed;
    }
}
