//! What a plan returns, and the conditions that follow from it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use azure::{Name, ResourceId};
use foldhash::HashMap;
use reconcile::brake::Verdict;
use reconcile::{Notice, Problem, Reads, ServiceId, Write};

use crate::ledger::{Claims, NodeRecords};
use crate::orphan::Orphan;
use crate::parse::{Condition, Revision, Service};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Plan {
    /// None depends on another. Of several for one resource, any one may be sent.
    pub writes: Vec<Write>,
    pub services: BTreeMap<ServiceId, Report>,
    pub node_notices: BTreeSet<(String, Notice)>,
    pub orphans: BTreeSet<Orphan>,
    pub reads: Reads,
    /// The namespaces whose labels the plan needs.
    pub namespaces: BTreeSet<String>,
    /// The Services that send traffic to each backend pool.
    pub pool_users: BTreeMap<ResourceId, Vec<ServiceId>>,
    /// `None` if too little of Azure is known to learn anything.
    pub(crate) lessons: Option<Lessons>,
}

/// What a plan hands to the next one, through [`crate::Memory`].
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Lessons {
    pub claims: Claims,
    pub nodes: NodeRecords,
    pub drained: BTreeSet<String>,
    pub verdict: Verdict,
    /// Pool members without a Node, in sets that have Nodes.
    pub strays: BTreeSet<ResourceId>,
    /// The machines whose Nodes went before this process started.
    pub unwatched: BTreeSet<ResourceId>,
    pub members: BTreeMap<ResourceId, KnownMembers>,
    pub has_tags: BTreeMap<ResourceId, bool>,
    /// The resources that lacked the users' tags, and are gone.
    pub once_untagged: Vec<ResourceId>,
}

/// The instances and NICs that have been in a pool, and should still be.
pub type KnownMembers = HashMap<ResourceId, MemberState>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MemberState {
    /// The machine names the pool, and the load balancer has not been read since.
    Joined,
    Listed,
    /// Fresh reads of the two disagree, and more would not help.
    Unlisted,
}

impl Plan {
    /// How many machines without a Node the brake keeps in the pools.
    pub fn held_members(&self) -> usize {
        self.lessons.as_ref().map_or(0, |lessons| lessons.verdict.held())
    }

    /// Whether a machine names the pool, though its load balancer does not list it.
    pub fn knows_members_of(&self, pool: &ResourceId) -> bool {
        let members = self.lessons.as_ref().and_then(|lessons| lessons.members.get(pool));
        members.is_some_and(|all| all.values().any(|state| *state != MemberState::Listed))
    }

    /// The writes that are not `ready` leave no record, so that nobody else's change can pass for theirs.
    pub fn postpone(&mut self, ready: &[bool]) {
        let Some(lessons) = &mut self.lessons else { return };
        let waiting = self.writes.iter().zip(ready).filter(|(_, is_ready)| !**is_ready);
        for key in waiting.flat_map(|(write, _)| &write.effect.records) {
            lessons.drained.remove(key);
        }
    }

    /// Tells everyone who waits for a write why it is not being sent.
    pub fn hold_back(&mut self, write: &Write, problem: &Problem) {
        for id in write.effect.services.iter().chain(&write.effect.awaited_by) {
            let waiting = self.services.get_mut(id).map(|report| &mut report.outcome);
            if let Some(outcome @ Outcome::Waiting(_)) = waiting {
                *outcome = Outcome::Refused(problem.clone());
            }
        }
        let notice = Notice { reason: "UpdateLoadBalancerFailed", message: problem.to_string() };
        self.node_notices.extend(write.effect.nodes.iter().map(|it| (it.clone(), notice.clone())));
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Report {
    pub outcome: Outcome,
    pub notices: Vec<Notice>,
    /// The resources that differ from what was once confirmed. If it is ready all the same, they are left so.
    pub drift: BTreeSet<String>,
    /// Also a refused Service is confirmed, with its last applied settings.
    pub(crate) confirmed: Option<Confirmed>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Confirmed {
    pub revision: Revision,
    pub balancer: Name,
    pub addresses: Vec<IpAddr>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// Nothing is created before the finalizer is on.
    NeedsFinalizer,
    Waiting(String),
    Refused(Problem),
    /// Azure has confirmed everything, with these addresses.
    Ready(Vec<IpAddr>),
    /// Nothing of it is left in Azure.
    Released,
}

impl Report {
    /// The addresses for its status, if Azure has confirmed them.
    pub fn addresses(&self) -> Option<&[IpAddr]> {
        self.confirmed.as_ref().map(|confirmed| &confirmed.addresses[..])
    }

    pub fn describe_drift(&self) -> Option<String> {
        let resources = self.drift.iter().map(String::as_str).collect::<Vec<_>>().join(", ");
        (!resources.is_empty()).then(|| format!("changed outside Kubernetes: {resources}"))
    }

    /// The warning for a Service that is ready although it has drifted.
    pub fn standing_drift(&self) -> Option<Notice> {
        let drift = self.describe_drift().filter(|_| matches!(self.outcome, Outcome::Ready(_)))?;
        let message = format!("{drift}; left as it is, since repair is off or paused");
        Some(Notice { reason: "DriftDetected", message })
    }

    /// The conditions that the plan gives the Service. A wait shows only once it `is_overdue`.
    pub fn conditions(&self, service: &Service, is_overdue: bool) -> Vec<Condition> {
        let ready = match &self.outcome {
            Outcome::Released => return Vec::new(),
            Outcome::NeedsFinalizer => Some(readiness(false, "Pending", "Waiting for Azure")),
            Outcome::Waiting(why) if is_overdue => Some(readiness(false, "Pending", why)),
            Outcome::Waiting(_) => service.condition(Condition::READY).cloned(),
            Outcome::Refused(Problem { code, message, .. }) => {
                Some(readiness(false, code.as_deref().unwrap_or("Refused"), message))
            }
            Outcome::Ready(_) => Some(match self.describe_drift() {
                Some(drift) => readiness(false, "Drifted", &drift),
                None => readiness(true, "Ready", "Azure has what it asks for"),
            }),
        };
        let records = match &self.confirmed {
            Some(Confirmed { revision, balancer, addresses }) => {
                vec![revision.condition(balancer, addresses, *revision != service.present)]
            }
            // A paused Service that upstream served needs a record, or its next edit would pass for drift.
            None if matches!(self.outcome, Outcome::Ready(_))
                && service.condition(Condition::APPLIED).is_none() =>
            {
                vec![service.present.digest_condition()]
            }
            None => service
                .conditions
                .iter()
                .filter(|it| ![Condition::READY, Condition::REACHABLE].contains(&it.kind))
                .cloned()
                .collect(),
        };
        ready.into_iter().chain(records).collect()
    }
}

fn readiness(is_true: bool, reason: &str, message: &str) -> Condition {
    Condition::new(Condition::READY, is_true, reason, message)
}
