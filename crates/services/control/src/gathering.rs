//! Holds a load balancer's write while it is about to have more to do: other writes lead to it, or
//! Services are still being edited or deleted one after another.
//!
//! A write that misses a Service costs it a second one, and Azure's take a third of a minute.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use azure::{Kind, ResourceId};
use reconcile::{Effect, ServiceId, Write};

/// Users report that a load balancer takes this many times as long as a public IP. It counts until one has been timed.
const STEPS: u32 = 7;
/// The same where no write at all has been timed.
const UNTIMED: Duration = Duration::from_secs(9);
/// One write that was stuck or throttled must not stretch the waits, since a held write may be closing a port.
const LONGEST: Duration = Duration::from_secs(30);
/// Newcomers may never stop coming, so a write waits for them for only this part of its own time.
const PARTS: u32 = 3;
/// Nothing tells the first edit of a burst from a lone one but that the second follows this soon.
const GLANCE: Duration = Duration::from_millis(50);
/// A burst of edits has ended after a pause of this part of a write's time.
const PAUSES: u32 = 36;

#[derive(Default)]
pub struct Gathering {
    under_way: BTreeMap<ResourceId, Sent>,
    balancers: BTreeMap<ResourceId, Pace>,
    /// Since when each load balancer's write has been ready.
    ready_since: BTreeMap<ResourceId, Instant>,
    latest_edit: Option<Edit>,
    pub next_release: Option<Instant>,
}

struct Edit {
    service: ServiceId,
    at: Instant,
    /// The time since the edit of another Service.
    gap: Option<Duration>,
}

struct Sent {
    at: Instant,
    leads_to: Vec<ResourceId>,
}

#[derive(Clone, Copy, Default)]
struct Pace {
    /// How long its last write took, and when that ended.
    own: Option<(Duration, Instant)>,
    /// How long the last write that led to it took, its wait for the budget included, and how long the shortest did.
    steps: Option<(Duration, Duration)>,
}

impl Pace {
    fn write_time(self) -> Duration {
        let guess = self.steps.map_or(UNTIMED, |(_, shortest)| shortest * STEPS);
        self.own.map_or(guess, |(took, _)| took).min(LONGEST)
    }

    /// A write that takes longer than the last of its like is not about to end. Several may be queueing for the
    /// budget, and we learn of their ends only read by read.
    fn overdue_at(self, sent: Instant, are_several: bool) -> Option<Instant> {
        let (last, shortest) = self.steps?;
        Some(sent + last + last / 10 + if are_several { shortest * 2 / 3 } else { Duration::ZERO })
    }
}

impl Gathering {
    /// Takes from `ready` the writes that are better sent a little later.
    pub fn hold(&mut self, ready: &mut Vec<&Write>, now: Instant) {
        let may_wait = |it: &&&Write| {
            it.target == it.resource && it.resource.is(Kind::LOAD_BALANCER) && !it.effect.is_urgent
        };
        let mut held = BTreeMap::new();
        for id in ready.iter().filter(may_wait).map(|write| &write.resource) {
            let since = *self.ready_since.entry(id.clone()).or_insert(now);
            let starting = ready.iter().any(|it| it.effect.leads_to.contains(id)).then_some(now);
            let release = self.release_at(id, since, starting).filter(|at| *at > now);
            held.extend(release.map(|at| (id.clone(), at)));
        }
        // A write is also missing from `ready` while a read is under way, so only time ends a wait that none was sent for.
        let time_of = |id: &_| self.balancers.get(id).copied().unwrap_or_default().write_time();
        self.ready_since.retain(|id, since| now - *since <= time_of(id));
        ready.retain(|write| !held.contains_key(&write.resource));
        self.next_release = held.into_values().min();
    }

    /// When the write that has been ready `since` then should go. A write that leads to it may be `starting`.
    fn release_at(
        &self,
        balancer: &ResourceId,
        since: Instant,
        starting: Option<Instant>,
    ) -> Option<Instant> {
        let pace = self.balancers.get(balancer).copied().unwrap_or_default();
        let (time, patience) = (pace.write_time(), pace.write_time() / PARTS);
        // What has piled up during a write is a batch already.
        if pace.own.is_some_and(|(_, ended)| since < ended + patience) {
            return None;
        }
        let running = self.under_way.values().filter(|it| it.leads_to.contains(balancer));
        // Those that were on their way already are a closed set, and a second write would take as long.
        let limit = |sent| since + if sent < since { time } else { patience };
        let leading: Vec<_> = running.map(|it| it.at).chain(starting).collect();
        let end =
            |sent: &Instant| Some(pace.overdue_at(*sent, leading.len() > 1)?.min(limit(*sent)));
        let led = leading.iter().filter_map(end).max();
        let pause = (time / PAUSES).max(GLANCE);
        let edited = self.latest_edit.as_ref().map(|it| {
            let is_burst = it.gap.is_some_and(|gap| gap <= pause);
            (it.at + if is_burst { pause } else { GLANCE }).min(since + patience)
        });
        led.max(edited)
    }

    /// Notes that a Service has been created, edited or deleted.
    pub fn edited(&mut self, service: &ServiceId, now: Instant) {
        let other = self.latest_edit.as_ref().filter(|it| it.service != *service);
        let gap = other.map(|it| now - it.at);
        self.latest_edit = Some(Edit { service: service.clone(), at: now, gap });
    }

    pub fn sent(&mut self, write: &Write, now: Instant) {
        self.ready_since.remove(&write.resource);
        let leads_to = write.effect.leads_to.iter().cloned().collect();
        self.under_way.insert(write.resource.clone(), Sent { at: now, leads_to });
    }

    pub fn ended(
        &mut self,
        resource: &ResourceId,
        effect: &Effect,
        has_succeeded: bool,
        now: Instant,
    ) {
        let Some(Sent { at, .. }) = self.under_way.remove(resource).filter(|_| has_succeeded)
        else {
            return;
        };
        let took = now - at;
        for balancer in &effect.leads_to {
            let steps = &mut self.balancers.entry(balancer.clone()).or_default().steps;
            *steps = Some((took, steps.map_or(took, |(_, shortest)| shortest.min(took))));
        }
        if resource.is(Kind::LOAD_BALANCER) {
            self.balancers.entry(resource.clone()).or_default().own = Some((took, now));
        }
    }
}
