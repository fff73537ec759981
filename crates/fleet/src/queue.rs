//! Which of a plan's writes may go now: one for each resource, and none that has just failed.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::{Duration, Instant};

use arm::ErrorKind;
use azure::ResourceId;
use plan::{Action, Effect, Write};
use serde_json::Value;

use crate::{backoff, is_refusal};

const SHORT: Duration = Duration::from_millis(250);
const SECOND: Duration = Duration::from_secs(1);
const LONG: Duration = Duration::from_secs(5);
const MINUTE: Duration = Duration::from_secs(60);
const LONGEST: Duration = Duration::from_secs(300);
/// A lost race is planned again at once this many times.
const FREE_CONFLICTS: u32 = 3;
/// Enough to halve a thousand Services down to one.
const FREE_REFUSALS: u32 = 12;

#[derive(Default)]
pub struct Queue {
    attempts: BTreeMap<ResourceId, Attempts>,
    /// Resources whose last write went to the resource itself, so that a child's turn is next.
    wrote_whole: BTreeSet<ResourceId>,
    next_retry: Option<Instant>,
}

/// The writes to one target since plans last wanted nothing of it.
struct Attempts {
    resource: ResourceId,
    fingerprint: u64,
    /// How often in a row this very write was sent.
    repeats: u32,
    failures: u32,
    pause: Option<Pause>,
}

struct Pause {
    until: Instant,
    why: Option<String>,
    /// A different write may go at once.
    is_for_same_write: bool,
}

impl Queue {
    pub fn admit<'w>(
        &mut self,
        writes: &'w [Write],
        pending: &BTreeMap<ResourceId, Effect>,
        now: Instant,
    ) -> Vec<&'w Write> {
        let targets: BTreeSet<_> = writes.iter().map(|write| &write.target).collect();
        self.attempts.retain(|target, attempts| {
            targets.contains(target) || pending.contains_key(&attempts.resource)
        });
        self.wrote_whole.retain(|id| pending.contains_key(id) || targets.contains(id));
        self.next_retry =
            writes.iter().filter_map(|write| Some(self.pause(write, now)?.until)).min();

        let mut ready: BTreeMap<&ResourceId, &Write> = BTreeMap::new();
        let mut order = Vec::new();
        for write in writes.iter().filter(|write| {
            !pending.contains_key(&write.resource) && self.pause(write, now).is_none()
        }) {
            // A load balancer and its pools take turns, so that a stream of changes to one starves neither.
            let is_its_turn =
                (write.target == write.resource) != self.wrote_whole.contains(&write.resource);
            if !ready.contains_key(&write.resource) {
                order.push(&write.resource);
            } else if !is_its_turn {
                continue;
            }
            ready.insert(&write.resource, write);
        }
        order.into_iter().filter_map(|resource| ready.remove(resource)).collect()
    }

    pub fn next_retry(&self) -> Option<Instant> {
        self.next_retry
    }

    pub fn obstacle(&self, write: &Write, now: Instant) -> Option<&str> {
        self.pause(write, now)?.why.as_deref()
    }

    pub fn sent(&mut self, write: &Write) {
        let fingerprint = fingerprint(write);
        let before = self.attempts.get(&write.target);
        let repeats =
            before.filter(|it| it.fingerprint == fingerprint).map_or(0, |it| it.repeats + 1);
        let failures = before.map_or(0, |it| it.failures);
        let attempts = Attempts {
            resource: write.resource.clone(),
            fingerprint,
            repeats,
            failures,
            pause: None,
        };
        self.attempts.insert(write.target.clone(), attempts);
        if write.target == write.resource {
            self.wrote_whole.insert(write.resource.clone());
        } else {
            self.wrote_whole.remove(&write.resource);
        }
    }

    /// Returns the failures in a row.
    pub fn landed(
        &mut self,
        target: &ResourceId,
        effect: &Effect,
        result: &arm::Result<()>,
        now: Instant,
    ) -> u32 {
        let Some(attempts) = self.attempts.get_mut(target) else { return 0 };
        let succeeded_before = attempts.repeats.saturating_sub(attempts.failures);
        attempts.failures = if result.is_ok() { 0 } else { attempts.failures + 1 };
        let failures = attempts.failures;
        let pause = |wait: Duration, why, is_for_same_write| {
            Some(Pause { until: now + wait, why, is_for_same_write })
        };
        attempts.pause = match result {
            Ok(()) if succeeded_before == 0 => None,
            // Without this, a resource that a policy rewrites would be written without end.
            Ok(()) => {
                let why =
                    format!("Azure accepts the change to {} but does not keep it", target.short());
                pause(backoff(LONG, succeeded_before, LONGEST), Some(why), true)
            }
            Err(error) => {
                let why = Some(format!("cannot write {}: {error}", target.short()));
                match error.kind() {
                    ErrorKind::Conflict if failures <= FREE_CONFLICTS => None,
                    ErrorKind::Conflict => {
                        pause(backoff(SHORT, failures - FREE_CONFLICTS, MINUTE), why, false)
                    }
                    // The caller looks for the culprit among the Services.
                    _ if is_refusal(error) && !effect.services.is_empty() => pause(
                        if failures <= FREE_REFUSALS { Duration::ZERO } else { SECOND },
                        None,
                        false,
                    ),
                    _ if is_refusal(error) => pause(backoff(LONG, failures, LONGEST), why, true),
                    ErrorKind::Denied => pause(backoff(LONG, failures, MINUTE), why, false),
                    _ => pause(
                        backoff(SECOND, failures, MINUTE)
                            .max(error.retry_after().unwrap_or_default().min(LONGEST)),
                        why,
                        false,
                    ),
                }
            }
        };
        failures
    }

    fn pause(&self, write: &Write, now: Instant) -> Option<&Pause> {
        let attempts = self.attempts.get(&write.target)?;
        let pause = attempts.pause.as_ref().filter(|pause| pause.until > now)?;
        (!pause.is_for_same_write || attempts.fingerprint == fingerprint(write)).then_some(pause)
    }
}

/// Tells writes apart by what they ask for, not by the versions that they were made from.
fn fingerprint(write: &Write) -> u64 {
    fn feed(value: &Value, hasher: &mut DefaultHasher) {
        match value {
            Value::Object(fields) => {
                for (key, value) in fields
                    .iter()
                    .filter(|(key, _)| !matches!(key.as_str(), "etag" | "provisioningState"))
                {
                    key.hash(hasher);
                    feed(value, hasher);
                }
            }
            Value::Array(items) => items.iter().for_each(|item| feed(item, hasher)),
            scalar => scalar.hash(hasher),
        }
    }
    let mut hasher = DefaultHasher::new();
    if let Action::Put(body) | Action::Post(_, body) = &write.action {
        feed(body, &mut hasher);
    }
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use azure::{Kind, ResourceGroup, Scope};
    use plan::Precondition;
    use serde_json::json;

    use super::*;

    fn put(child: Option<&str>, body: Value) -> Write {
        let group = ResourceGroup { subscription: "s".into(), name: "rg".into() };
        let resource = group.resource(Kind::LOAD_BALANCER, "lb");
        let effect = Effect {
            scope: Scope::Balancers(group),
            deletes: false,
            services: BTreeSet::new(),
            nodes: Vec::new(),
            addresses: BTreeSet::new(),
            disturbs: BTreeSet::new(),
        };
        let target =
            child.map_or(resource.clone(), |pool| resource.child("backendAddressPools", pool));
        Write {
            resource,
            target,
            action: Action::Put(body),
            precondition: Precondition::None,
            effect,
        }
    }

    /// Sends what the queue admits, and has Azure accept it.
    fn turn(queue: &mut Queue, writes: &[Write], now: Instant) -> Vec<String> {
        let admitted = queue.admit(writes, &BTreeMap::new(), now);
        for write in &admitted {
            queue.sent(write);
            queue.landed(&write.target, &write.effect, &Ok(()), now);
        }
        admitted.iter().map(|write| write.target.name().to_owned()).collect()
    }

    #[test]
    fn a_write_that_azure_accepts_but_does_not_keep_slows_down() {
        let (mut queue, start) = (Queue::default(), Instant::now());
        let write = |etag: u32| [put(None, json!({"etag": etag, "tags": {"a": "b"}}))];
        let sent =
            (0..600).flat_map(|second| turn(&mut queue, &write(second), start + SECOND * second));
        assert_eq!(sent.count(), 8);
        let now = start + SECOND * 600;
        assert!(queue.obstacle(&write(0)[0], now).is_some_and(|why| why.contains("does not keep")));
        assert_eq!(turn(&mut queue, &[put(None, json!({"tags": {}}))], now), ["lb"]);
    }

    #[test]
    fn a_resource_and_its_children_take_turns() {
        let (mut queue, now) = (Queue::default(), Instant::now());
        let sent = (0..4).flat_map(|n| {
            turn(&mut queue, &[put(None, json!(n)), put(Some("pool"), json!(n))], now)
        });
        assert_eq!(sent.collect::<Vec<_>>(), ["lb", "pool", "lb", "pool"]);
    }
}
