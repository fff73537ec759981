//! What a running controller knows that neither Kubernetes nor Azure shows.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use azure::ResourceId;

use crate::planner::PoolMemory;
use crate::{Holds, Node, Outcome, Plan, Policy, Report, ServiceId};

/// How long an instance may sit in a pool without a Node. A new one joins through its scale set's
/// model before its Node registers.
const STRAY_GRACE: Duration = Duration::from_secs(15 * 60);
const FORGET_AFTER: Duration = Duration::from_secs(24 * 60 * 60);

#[derive(Clone, Debug, Default)]
pub struct Memory {
    pub policy: Policy,
    pub holds: Holds,
    pub(crate) departed_machines: BTreeMap<ResourceId, Instant>,
    pub(crate) departed_addresses: BTreeMap<IpAddr, Instant>,
    /// The addresses that each unfinished Service has had.
    pub(crate) addresses: BTreeMap<ServiceId, BTreeSet<IpAddr>>,
    /// Pools that we had to create, and so fill even if pools are pre-configured.
    pub(crate) own_pools: BTreeSet<ResourceId>,
    pub(crate) pools: PoolMemory,
    strays: BTreeMap<ResourceId, Instant>,
}

impl Memory {
    /// Notes a Node as it was before it was deleted or changed.
    pub fn node_left(&mut self, node: &Node, now: Instant) {
        self.pools.node_left(node, now);
        self.departed_machines.extend(node.machine().map(|id| (id.clone(), now)));
        self.departed_addresses.extend(node.addresses.iter().map(|address| (*address, now)));
    }

    pub fn learn(&mut self, plan: &Plan, now: Instant) {
        let is_unfinished = |report: &Report| !matches!(report.outcome, Outcome::Ready(_));
        self.addresses.retain(|id, _| plan.services.get(id).is_some_and(is_unfinished));
        for (id, report) in plan.services.iter().filter(|(_, report)| !report.addresses.is_empty())
        {
            self.addresses.entry(id.clone()).or_default().extend(&report.addresses);
        }
        self.own_pools.extend(plan.missing_pools.iter().cloned());
        self.strays.retain(|id, _| plan.strays.contains(id));
        for id in &plan.strays {
            if now - *self.strays.entry(id.clone()).or_insert(now) >= STRAY_GRACE {
                self.departed_machines.insert(id.clone(), now);
            }
        }
        self.departed_machines.extend(plan.pools.kept_machines.iter().map(|id| (id.clone(), now)));
        for address in &plan.pools.kept_addresses {
            self.departed_addresses.entry(*address).and_modify(|since| *since = now);
        }
        self.departed_machines.retain(|_, since| now - *since < FORGET_AFTER);
        self.pools.learn(&plan.pools, |id| self.departed_machines.contains_key(id), now);
        self.departed_addresses.retain(|_, since| now - *since < FORGET_AFTER);
    }
}
