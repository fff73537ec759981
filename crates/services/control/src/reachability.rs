//! Traces every Service through what the plans have read, once in each drift period.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use azure::{Config, Resource, Scope};
use reconcile::{Drift, Family, Observed, ServiceId};
use services_plan::{Cluster, Condition, Listening, Outcome, Plan, Service};
use services_trace::{Network, Unreachable, reachability};

use crate::reconciler::Reconciler;

/// A read that shows a change is traced at once, but no more often than this in one period.
const MOST_CHECKS_IN_A_PERIOD: u32 = 10;

pub struct Reachability {
    config: Arc<Config>,
    /// The conditions of the Services that cannot be reached. `None` before the first check.
    blocked: Option<BTreeMap<ServiceId, Condition>>,
    /// When the last check was, and the versions of what it saw.
    last: Option<(Instant, Vec<Version>)>,
    next: Option<Instant>,
}

/// An ETag and the size of the pools. A machine can join one without changing the ETag.
type Version = (Option<String>, usize);

impl Reachability {
    pub fn new(config: Arc<Config>) -> Self {
        Self { config, blocked: None, last: None, next: None }
    }

    /// When to call [`Reachability::check_if_due`] again, if no plan comes first.
    pub fn next_check(&self) -> Option<Instant> {
        self.next
    }

    /// Returns whether it made a check. Otherwise it costs next to nothing.
    pub fn check_if_due(&mut self, reconciler: &Reconciler, plan: &Plan, now: Instant) -> bool {
        let (policy, observed) = (reconciler.policy(), reconciler.observed());
        // What was read may be an hour old then.
        if policy.drift == Drift::Off {
            return self.blocked.replace(BTreeMap::new()).is_none();
        }
        let (versions, period) = (versions(observed), policy.drift_period);
        self.next = self.last.as_ref().and_then(|(time, seen)| {
            let pause = if *seen == versions { period } else { period / MOST_CHECKS_IN_A_PERIOD };
            time.checked_add(pause)
        });
        if self.last.is_some() && self.next.is_none_or(|next| now < next) {
            return false;
        }
        let Some(blocked) = self.check(reconciler.cluster(), observed, plan) else {
            self.next = None;
            return false;
        };
        (self.blocked, self.last) = (Some(blocked), Some((now, versions)));
        self.next = now.checked_add(period);
        true
    }

    /// The condition that the Service should have. Until the first check, it keeps the one it has.
    pub fn condition<'a>(&'a self, service: &'a Service) -> Option<&'a Condition> {
        let found = match &self.blocked {
            Some(blocked) => blocked.get(&service.id),
            None => service.conditions.iter().find(|it| it.kind == Condition::REACHABLE),
        };
        found.filter(|_| !service.is_leaving)
    }

    pub fn counts(&self) -> [(&'static str, usize); 3] {
        let all = || self.blocked.iter().flat_map(BTreeMap::values);
        Unreachable::REASONS.map(|reason| (reason, all().filter(|it| it.reason == reason).count()))
    }

    /// `None` if too little has been read.
    fn check(
        &self,
        cluster: &Cluster,
        observed: &Observed,
        plan: &Plan,
    ) -> Option<BTreeMap<ServiceId, Condition>> {
        if cluster.services.is_empty() {
            return Some(BTreeMap::new());
        }
        let network = Network::observed(&self.config, cluster, observed)?;
        let judge = |service: &Service| {
            let report = plan.services.get(&service.id)?;
            // Azure is halfway through a change for a Service that waits, which is no new fault.
            let is_waiting = matches!(report.outcome, Outcome::Waiting(_));
            let before = self.condition(service);
            if is_waiting && before.is_none() {
                return None;
            }
            let listening = Listening::of(service, report)?;
            let found = reachability(&self.config, &network, (plan, report), &listening).err();
            let is_unread = |at| network.front_of(&listening, at).is_some_and(|it| it.is_unread);
            // A public IP that has not been read is no sign that the cause is gone.
            match found {
                Some(it) => {
                    Some(Condition::new(Condition::REACHABLE, false, it.reason, &it.message))
                }
                None => before.filter(|_| Family::BOTH.into_iter().any(is_unread)).cloned(),
            }
        };
        let services = cluster.services.iter();
        Some(services.filter_map(|(id, service)| Some((id.clone(), judge(service)?))).collect())
    }
}

fn versions(observed: &Observed) -> Vec<Version> {
    let listings = observed.listings.iter();
    let traced =
        listings.filter(|(it, _)| matches!(it, Scope::Balancers(_) | Scope::SecurityGroup(_)));
    let version = |resource: &Resource| {
        let pools = match resource {
            Resource::LoadBalancer(balancer) => &balancer.properties.pools[..],
            _ => &[],
        };
        let members = pools.iter().map(|pool| pool.properties.interfaces.len()).sum();
        (resource.etag().map(str::to_owned), members)
    };
    traced.flat_map(|(_, listing)| listing.values()).map(version).collect()
}
