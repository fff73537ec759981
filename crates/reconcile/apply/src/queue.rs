//! Which of a plan's writes may go now: one for each resource, and none that has just failed.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::{Duration, Instant};

use arm::ErrorKind;
use azure::{ResourceId, Scope};
use reconcile::{Action, Effect, Problem, Write, backoff};
use serde_json::Value;

use crate::errors::{is_refusal, may_have_culprit, problem, scope_wide_code};
use crate::turns::{ScopeError, Turn, Turns};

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
    turns: Turns,
    next_retry: Option<Instant>,
}

/// The writes to one target since plans last wanted nothing of it.
struct Attempts {
    scope: Scope,
    resource: ResourceId,
    fingerprint: u64,
    /// How often in a row this very write was sent.
    repeats: u32,
    failures: u32,
    pause: Option<Pause>,
    /// What the latest write that ended failed with, if that was about its whole scope.
    scope_error: Option<ScopeError>,
}

struct Pause {
    until: Instant,
    why: Option<Problem>,
    /// A different write may go at once.
    is_for_same_write: bool,
}

impl Queue {
    /// `unread` has the scopes of which the plan awaits a fresh read. It may yet want a failed write there.
    pub fn admit<'w>(
        &mut self,
        writes: &'w [Write],
        pending: &BTreeMap<ResourceId, Effect>,
        unread: &BTreeSet<&Scope>,
        now: Instant,
    ) -> Vec<&'w Write> {
        let targets: BTreeSet<_> = writes.iter().map(|write| &write.target).collect();
        self.attempts.retain(|target, attempts| {
            targets.contains(target)
                || pending.contains_key(&attempts.resource)
                || (attempts.failures > 0 && unread.contains(&attempts.scope))
        });
        self.wrote_whole.retain(|id| pending.contains_key(id) || targets.contains(id));
        self.turns.regroup(self.attempts.iter().filter_map(|(target, attempts)| {
            let pause =
                attempts.pause.as_ref().filter(|_| !pending.contains_key(&attempts.resource));
            Some((attempts.scope_error.as_ref()?, target, pause.map(|pause| pause.until)))
        }));
        let retries = writes.iter().filter_map(|write| self.ready_at(write, now));
        self.next_retry = retries.filter(|at| *at > now).min();

        let mut ready: BTreeMap<&ResourceId, &Write> = BTreeMap::new();
        let mut order = Vec::new();
        for write in writes.iter().filter(|write| {
            !pending.contains_key(&write.resource)
                && self.ready_at(write, now).is_some_and(|at| at <= now)
        }) {
            // A load balancer and its pools take turns, so that a stream of changes to one starves neither.
            let is_its_turn =
                (write.target == write.resource) != self.wrote_whole.contains(&write.resource);
            match ready.get(&write.resource) {
                None => order.push(&write.resource),
                Some(other) if self.goes_first(other) => continue,
                Some(_) if is_its_turn || self.goes_first(write) => {}
                Some(_) => continue,
            }
            ready.insert(&write.resource, write);
        }
        order.into_iter().filter_map(|resource| ready.remove(resource)).collect()
    }

    /// An urgent write that keeps failing must not starve the others.
    fn goes_first(&self, write: &Write) -> bool {
        let attempts = self.attempts.get(&write.target);
        write.effect.is_urgent && attempts.is_none_or(|it| it.pause.is_none())
    }

    pub fn next_retry(&self) -> Option<Instant> {
        self.next_retry
    }

    pub fn obstacle(&self, write: &Write, now: Instant) -> Option<&Problem> {
        let pause = match self.turn(write) {
            Turn::Alone => self.pause(write, now),
            Turn::At(_) | Turn::AfterAnother => self.attempts.get(&write.target)?.pause.as_ref(),
        };
        pause?.why.as_ref()
    }

    pub fn sent(&mut self, write: &Write, now: Instant) {
        let fingerprint = fingerprint(write);
        let before = self.attempts.get(&write.target);
        let repeats =
            before.filter(|it| it.fingerprint == fingerprint).map_or(0, |it| it.repeats + 1);
        let failures = before.map_or(0, |it| it.failures);
        let scope_error = before.and_then(|it| it.scope_error.clone());
        scope_error.iter().for_each(|error| self.turns.retried(error, now));
        let attempts = Attempts {
            scope: write.effect.scope.clone(),
            resource: write.resource.clone(),
            fingerprint,
            repeats,
            failures,
            pause: None,
            scope_error,
        };
        self.attempts.insert(write.target.clone(), attempts);
        if write.target == write.resource {
            self.wrote_whole.insert(write.resource.clone());
        } else {
            self.wrote_whole.remove(&write.resource);
        }
    }

    /// Returns the failures in a row.
    pub fn write_done(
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
        let code = result.as_ref().err().and_then(scope_wide_code);
        let scope_error = code.map(|code| (effect.scope.clone(), code));
        let earlier_error = std::mem::replace(&mut attempts.scope_error, scope_error);
        attempts.pause = match result {
            Ok(()) if succeeded_before == 0 => None,
            // Without this, a resource that a policy rewrites would be written without end.
            Ok(()) => {
                let why =
                    format!("Azure accepts the change to {} but does not keep it", target.short());
                pause(backoff(LONG, succeeded_before, LONGEST), Some(why.into()), true)
            }
            Err(error) => {
                let why =
                    Some(problem(error).during(format_args!("cannot write {}", target.short())));
                match error.kind() {
                    _ if code.is_some() => pause(backoff(LONG, failures, MINUTE), why, false),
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
                        // A write with other Services in it is the search for a culprit, and a drain holds up no other.
                        may_have_culprit(error)
                            && error.retry_after().is_none()
                            && (effect.is_urgent || !effect.services.is_empty()),
                    ),
                }
            }
        };
        // The lock or the missing right is gone, so the other writes need not wait to find out.
        if result.is_ok() && earlier_error.is_some() {
            for other in self.attempts.values_mut().filter(|it| it.scope_error == earlier_error) {
                (other.pause, other.scope_error) = (None, None);
            }
        }
        failures
    }

    /// `None` while it is another write's turn.
    fn ready_at(&self, write: &Write, now: Instant) -> Option<Instant> {
        match self.turn(write) {
            Turn::Alone => Some(self.pause(write, now).map_or(now, |pause| pause.until)),
            Turn::At(time) => Some(time),
            Turn::AfterAnother => None,
        }
    }

    fn turn(&self, write: &Write) -> Turn {
        let error = self.attempts.get(&write.target).and_then(|it| it.scope_error.as_ref());
        error.map_or(Turn::Alone, |error| self.turns.of(error, &write.target))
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
    use azure::{Kind, ResourceGroup};
    use serde_json::json;

    use super::*;
    use crate::errors::tests::reply;

    fn put(child: Option<&str>, body: Value) -> Write {
        let group = ResourceGroup { subscription: "s".into(), name: "rg".into() };
        let resource = group.resource(Kind::LOAD_BALANCER, "lb");
        let target =
            child.map_or(resource.clone(), |pool| resource.child("backendAddressPools", pool));
        Write::new(Scope::Balancers(group), &resource, &None, Action::Put(body)).at(target)
    }

    /// The write of a Service's public IP.
    fn put_ip(number: usize) -> Write {
        let group = ResourceGroup { subscription: "s".into(), name: "rg".into() };
        let id = group.resource(Kind::PUBLIC_IP, &format!("ip{number}"));
        let mut write = Write::new(Scope::PublicIps(group), &id, &None, Action::Put(json!({})));
        write.effect.services.insert(reconcile::ServiceId::from_uid(&number.to_string()));
        write
    }

    /// Sends what the queue admits, and has Azure answer each write with `result`.
    fn answer(
        queue: &mut Queue,
        writes: &[Write],
        result: &arm::Result<()>,
        now: Instant,
    ) -> Vec<String> {
        let admitted = queue.admit(writes, &BTreeMap::new(), &BTreeSet::new(), now);
        for write in &admitted {
            queue.sent(write, now);
            queue.write_done(&write.target, &write.effect, result, now);
        }
        admitted.iter().map(|write| write.target.name().to_owned()).collect()
    }

    fn turn(queue: &mut Queue, writes: &[Write], now: Instant) -> Vec<String> {
        answer(queue, writes, &Ok(()), now)
    }

    #[test]
    fn writes_to_a_locked_scope_take_turns_until_one_succeeds() {
        for (status, code) in [(409, "ScopeLocked"), (403, "AuthorizationFailed")] {
            let (mut queue, start) = (Queue::default(), Instant::now());
            let (writes, locked) = (Vec::from_iter((0..100).map(put_ip)), Err(reply(status, code)));
            assert_eq!(answer(&mut queue, &writes, &locked, start).len(), 100);
            let mut retried = Vec::new();
            for now in (1..=120).map(|step| start + SHORT * step) {
                retried.extend(answer(&mut queue, &writes, &locked, now));
                let told = |write| queue.obstacle(write, now)?.code.as_deref();
                assert!(writes.iter().all(|write| told(write) == Some(code)));
            }
            assert_eq!((retried.len(), BTreeSet::from_iter(&retried).len()), (3, 3));

            let now = queue.next_retry().unwrap();
            let freed = turn(&mut queue, &writes, now);
            let rest = Vec::from_iter(writes.into_iter().filter(|it| freed != [it.target.name()]));
            assert_eq!((rest.len(), turn(&mut queue, &rest, now).len()), (99, 99));
        }
    }

    #[test]
    fn a_locked_resource_delays_no_other() {
        for locked in [1, 50] {
            let (mut queue, now) = (Queue::default(), Instant::now());
            let writes = Vec::from_iter((0..100).map(put_ip));
            answer(&mut queue, &writes[..locked], &Err(reply(409, "ScopeLocked")), now);
            assert_eq!(turn(&mut queue, &writes, now).len(), 100 - locked);
            assert!(turn(&mut queue, &writes[..locked], now).is_empty());
            assert_eq!(queue.next_retry(), Some(now + LONG));
        }
    }

    #[test]
    fn a_server_error_keeps_its_backoff_although_it_may_have_a_culprit() {
        let (mut queue, now, writes) = (Queue::default(), Instant::now(), [put_ip(0)]);
        answer(&mut queue, &writes, &Err(reply(500, "InternalServerError")), now);
        assert!(turn(&mut queue, &writes, now).is_empty());
        assert_eq!(queue.next_retry(), Some(now + SECOND));
    }

    #[test]
    fn a_write_that_azure_accepts_but_does_not_keep_slows_down() {
        let (mut queue, start) = (Queue::default(), Instant::now());
        let write = |etag: u32| [put(None, json!({"etag": etag, "tags": {"a": "b"}}))];
        let sent =
            (0..600).flat_map(|second| turn(&mut queue, &write(second), start + SECOND * second));
        assert_eq!(sent.count(), 8);
        let now = start + SECOND * 600;
        assert!(
            queue
                .obstacle(&write(0)[0], now)
                .is_some_and(|why| why.message.contains("does not keep"))
        );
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
