//! What a plan returns.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use azure::ResourceId;
use foldhash::HashMap;
use reconcile::brake::Verdict;
use reconcile::{Notice, Problem, Reads, ServiceId, Write};

use crate::ledger::{Claims, NodeRecords};
use crate::orphan::Orphan;
use crate::report::{Outcome, Report};
use crate::settled::SettledServices;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Plan {
    /// None depends on another. Of several for one resource, any one may be sent.
    pub writes: Vec<Write>,
    /// Why lint has stopped each write that it stopped. Such a write may have no Service to tell.
    pub withheld: Vec<Problem>,
    pub services: BTreeMap<ServiceId, Report>,
    pub node_notices: BTreeSet<(String, Notice)>,
    pub orphans: BTreeSet<Orphan>,
    pub reads: Reads,
    /// The namespaces whose labels the plan needs.
    pub namespaces: BTreeSet<String>,
    /// The Services that send traffic to each backend pool.
    pub pool_users: BTreeMap<ResourceId, BTreeSet<ServiceId>>,
    /// How many Services were not planned, since their reports from the last plan still hold.
    pub reused: usize,
    /// `None` if too little of Azure is known to learn anything.
    pub(crate) lessons: Option<Lessons>,
}

/// What a plan hands to the next one, through [`crate::Memory`].
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Lessons {
    pub claims: Claims,
    pub settled: SettledServices,
    pub nodes: NodeRecords,
    pub drained: BTreeSet<String>,
    pub verdict: Verdict,
    /// Pool members without a Node, in sets that have Nodes.
    pub strays: BTreeSet<ResourceId>,
    /// The machines whose Nodes went before this process started.
    pub unwatched: BTreeSet<ResourceId>,
    /// The load balancers and the security group, if they have been busy, Failed or unread ever since this process started.
    pub never_confirmed: BTreeSet<ResourceId>,
    /// The Services whose change was under way when this process started, and whose rules it has not had to write.
    pub inherited: BTreeSet<ServiceId>,
    /// The addresses that this process has reported for a Service, until the watch shows them in its status.
    pub unechoed: BTreeMap<ServiceId, Vec<IpAddr>>,
    pub members: BTreeMap<ResourceId, KnownMembers>,
    pub has_tags: BTreeMap<ResourceId, bool>,
    /// The resources that lacked the users' tags, and are gone.
    pub once_untagged: Vec<ResourceId>,
}

/// The instances and NICs that should be in a pool, and have been or are about to be.
pub type KnownMembers = HashMap<ResourceId, MemberState>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MemberState {
    /// The machine has yet to name the pool.
    Joining,
    /// It named the pool when it was first seen, which may be the pool of a load balancer that was deleted since.
    Found,
    /// It has come to name the pool, and the load balancer has not been read since.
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
        members.is_some_and(|all| {
            all.values().any(|it| !matches!(it, MemberState::Joining | MemberState::Listed))
        })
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
