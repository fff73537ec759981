//! What a running controller knows that neither Kubernetes nor Azure shows.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use azure::{Config, Kind, Name, ResourceId};
use md5::{Digest, Md5};

use crate::planner::PoolMemory;
use crate::{Cluster, Holds, Node, Orphan, Outcome, Plan, Policy, Report, Service, ServiceId};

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
    /// Addresses that we took off a load balancer. Their deny entries go later, by when the Service may be gone.
    pub(crate) vacated: BTreeSet<IpAddr>,
    /// Pools that we had to create, and so fill even if pools are pre-configured.
    pub(crate) own_pools: BTreeSet<ResourceId>,
    pub(crate) pools: PoolMemory,
    /// Services that were edited and have not been ready since.
    pub(crate) edited: BTreeSet<ServiceId>,
    strays: BTreeMap<ResourceId, Instant>,
    orphaned_since: BTreeMap<ResourceId, Instant>,
    /// The orphans whose grace period is over.
    condemned: Vec<Orphan>,
}

impl Memory {
    /// Notes a Node as it was before it was deleted or changed.
    pub fn node_left(&mut self, node: &Node, now: Instant) {
        self.pools.node_left(node, now);
        self.departed_machines.extend(node.machine().map(|id| (id.clone(), now)));
        self.departed_addresses.extend(node.addresses.iter().map(|address| (*address, now)));
    }

    /// A Service asks for something else than it did.
    pub fn service_edited(&mut self, id: &ServiceId) {
        self.edited.insert(id.clone());
    }

    /// A deleted Service for each one whose orphans are to be removed.
    pub(crate) fn stand_ins(&self, cluster: &Cluster, config: &Config) -> Vec<Service> {
        let is_free = |key: &&Name| cluster.services.values().all(|live| live.key != **key);
        let mut traces: BTreeMap<ServiceId, (Option<&Name>, Vec<IpAddr>)> = BTreeMap::new();
        for orphan in &self.condemned {
            let unnamed = || ServiceId::from_uid(&format!("{:x}", Md5::digest(orphan.id.as_str())));
            let (key, addresses) =
                traces.entry(orphan.service.clone().unwrap_or_else(unnamed)).or_default();
            *key = key.or(orphan.keys.iter().find(is_free));
            addresses.extend(orphan.address);
        }
        traces.retain(|id, _| !cluster.services.contains_key(id));
        let stand_in = |(id, (key, addresses)): (ServiceId, (Option<&Name>, _))| {
            let key = key.cloned().unwrap_or_else(|| id.as_str().into());
            Service::deleted(id, key, addresses, config)
        };
        traces.into_iter().map(stand_in).collect()
    }

    fn age_orphans(&mut self, orphans: &BTreeSet<Orphan>, now: Instant) {
        let Some(grace) = self.policy.orphan_grace else { return };
        let since = |orphan: &Orphan| self.orphaned_since.get(&orphan.id).copied().unwrap_or(now);
        self.condemned = orphans.iter().filter(|it| now - since(it) >= grace).cloned().collect();
        self.orphaned_since = orphans.iter().map(|it| (it.id.clone(), since(it))).collect();
    }

    pub fn learn(&mut self, plan: &Plan, now: Instant) {
        let is_unfinished = |report: &Report| !matches!(report.outcome, Outcome::Ready(_));
        self.addresses.retain(|id, _| plan.services.get(id).is_some_and(is_unfinished));
        for (id, report) in plan.services.iter().filter(|(_, report)| !report.addresses.is_empty())
        {
            self.addresses.entry(id.clone()).or_default().extend(&report.addresses);
        }
        self.edited.retain(|id| plan.services.get(id).is_some_and(is_unfinished));
        self.vacated.retain(|address| !plan.cleared.contains(address));
        let to_balancers = plan.writes.iter().filter(|it| it.resource.is(Kind::LOAD_BALANCER));
        self.vacated.extend(to_balancers.flat_map(|write| &write.effect.addresses));
        self.age_orphans(&plan.orphans, now);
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
