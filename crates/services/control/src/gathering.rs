//! Holds a load balancer's write while it is about to have more to do: other writes lead to it, or
//! Services are still being edited or deleted one after another.
//!
//! A write that misses a Service costs it a second one, and Azure's take a third of a minute.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use azure::{Kind, ResourceId};
use reconcile::{Effect, ServiceId, Write};

/// A write waits for this part of the time that the last one took. The first waits for one step.
const PARTS: u32 = 3;
/// The wait where no write has ended yet.
const FIRST_PATIENCE: Duration = Duration::from_secs(3);
/// Nothing tells the first edit of a burst from a lone one but that the second follows this soon.
const GLANCE: Duration = Duration::from_millis(50);
/// A burst has ended after a pause of this part of the longest wait.
const PAUSES: u32 = 12;

#[derive(Default)]
pub struct Gathering {
    under_way: BTreeMap<ResourceId, Sent>,
    balancers: BTreeMap<ResourceId, Pace>,
    /// When each load balancer's write goes all the same.
    deadlines: BTreeMap<ResourceId, Instant>,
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
    /// How long the last write that led to it took.
    step: Option<Duration>,
}

impl Gathering {
    /// Takes from `ready` the writes that are better sent a little later.
    pub fn hold(&mut self, ready: &mut Vec<&Write>, now: Instant) {
        let mut held = BTreeMap::new();
        let may_wait = |it: &&&Write| {
            it.target == it.resource && it.resource.is(Kind::LOAD_BALANCER) && !it.effect.is_urgent
        };
        for write in ready.iter().filter(may_wait) {
            let id = &write.resource;
            let pace = self.balancers.get(id).copied().unwrap_or_default();
            let patience = pace.own.map(|(took, _)| took / PARTS).or(pace.step);
            let patience = patience.unwrap_or(FIRST_PATIENCE);
            // What has piled up during a write is a batch already.
            if pace.own.is_some_and(|(_, ended)| now - ended < patience) {
                continue;
            }
            let running =
                self.under_way.values().filter(|it| it.leads_to.contains(id)).map(|it| it.at);
            let starting = ready.iter().filter(|it| it.effect.leads_to.contains(id)).map(|_| now);
            // A write that has taken longer than the last of its like is not about to end.
            let led = running.chain(starting).max().zip(pace.step);
            let led = led.map(|(at, step)| at + step + step / 10);
            let pause = (patience / PAUSES).max(GLANCE);
            let edited = self.latest_edit.as_ref().map(|it| {
                it.at + if it.gap.is_some_and(|gap| gap <= pause) { pause } else { GLANCE }
            });
            let deadline = *self.deadlines.entry(id.clone()).or_insert(now + patience);
            held.extend(
                led.max(edited)
                    .map(|at| (id.clone(), at.min(deadline)))
                    .filter(|(_, at)| *at > now),
            );
        }
        self.deadlines.retain(|_, at| *at > now);
        ready.retain(|write| !held.contains_key(&write.resource));
        self.next_release = held.into_values().min();
    }

    /// Notes that a Service has been created, edited or deleted.
    pub fn edited(&mut self, service: &ServiceId, now: Instant) {
        let other = self.latest_edit.as_ref().filter(|it| it.service != *service);
        let gap = other.map(|it| now - it.at);
        self.latest_edit = Some(Edit { service: service.clone(), at: now, gap });
    }

    pub fn sent(&mut self, write: &Write, now: Instant) {
        self.deadlines.remove(&write.resource);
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
        for balancer in &effect.leads_to {
            self.balancers.entry(balancer.clone()).or_default().step = Some(now - at);
        }
        if resource.is(Kind::LOAD_BALANCER) {
            self.balancers.entry(resource.clone()).or_default().own = Some((now - at, now));
        }
    }
}
