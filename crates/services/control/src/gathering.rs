//! Holds a load balancer's write while other writes are about to give it more to do.
//!
//! A write that misses a Service costs it a second one, and Azure's take a third of a minute. A lone
//! Service has no such other write, and so never waits.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use azure::ResourceId;
use reconcile::{Effect, Write};

/// A write waits for this part of the time that the last one took. The first waits for one step.
const PARTS: u32 = 3;

#[derive(Default)]
pub struct Gathering {
    under_way: BTreeMap<ResourceId, Sent>,
    balancers: BTreeMap<ResourceId, Pace>,
    /// When each load balancer's write goes all the same.
    deadlines: BTreeMap<ResourceId, Instant>,
    pub next_release: Option<Instant>,
}

struct Sent {
    at: Instant,
    leads_to: Vec<ResourceId>,
}

#[derive(Default)]
struct Pace {
    /// How long its last write took, and when that ended.
    own: Option<(Duration, Instant)>,
    /// How long the last write that led to it took.
    step: Duration,
}

impl Gathering {
    /// Takes from `ready` the writes that are better sent a little later.
    pub fn hold(&mut self, ready: &mut Vec<&Write>, now: Instant) {
        let mut held = BTreeMap::new();
        for write in ready.iter().filter(|it| it.target == it.resource && !it.effect.is_urgent) {
            let id = &write.resource;
            let Some(pace) = self.balancers.get(id) else { continue };
            let patience = pace.own.map_or(pace.step, |(took, _)| took / PARTS);
            // What has piled up during a write is a batch already.
            if pace.own.is_some_and(|(_, ended)| now - ended < patience) {
                continue;
            }
            let running =
                self.under_way.values().filter(|it| it.leads_to.contains(id)).map(|it| it.at);
            let starting = ready.iter().filter(|it| it.effect.leads_to.contains(id)).map(|_| now);
            // A write that has taken longer than the last of its like is not about to end.
            let expected = running.chain(starting).max().map(|at| at + pace.step + pace.step / 10);
            let deadline = *self.deadlines.entry(id.clone()).or_insert(now + patience);
            held.extend(
                expected.map(|at| (id.clone(), at.min(deadline))).filter(|(_, at)| *at > now),
            );
        }
        self.deadlines.retain(|_, at| *at > now);
        ready.retain(|write| !held.contains_key(&write.resource));
        self.next_release = held.into_values().min();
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
            self.balancers.entry(balancer.clone()).or_default().step = now - at;
        }
        if resource.is(azure::Kind::LOAD_BALANCER) {
            self.balancers.entry(resource.clone()).or_default().own = Some((now - at, now));
        }
    }
}
