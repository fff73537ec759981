//! What one plan hands to the next.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use ipnet::IpNet;
use reconcile::{Family, Policy, Taggings};

use crate::admission::Admission;
use crate::cluster::Cluster;
use crate::host::Host;
use crate::identity::Address;
use crate::plan::Plan;
use crate::route_owners::{Ledger, RouteOwners};

const TAGS: &str = "tags:";

/// Apart from its [`Ledger`], losing it costs only time.
#[derive(Debug, Default)]
pub struct Memory {
    pub policy: Policy,
    pub(crate) allocations: Allocations,
    pub(crate) route_owners: RouteOwners,
    /// What ARM showed of each Node's machine when the Node last agreed with it.
    pub(crate) agreed_addresses: BTreeMap<String, Vec<Address>>,
    /// The Nodes whose routes Azure has confirmed, as they were then, until the watch shows that.
    pub(crate) routed: BTreeMap<String, Host>,
    pub admission: Admission,
    pub taggings: Taggings,
    /// The Nodes whose machines are being checked. Filling it in rounds lets them share reads.
    pub suspects: BTreeSet<String>,
}

impl Memory {
    /// Call this with every plan, before any of its edits is sent.
    pub fn learn(&mut self, cluster: &Cluster, plan: &Plan) {
        self.allocations.learn(cluster, plan);
        self.admission.learn(cluster, plan);
        for (uid, has_routes) in &plan.has_routes {
            match cluster.hosts.get(uid).filter(|_| *has_routes) {
                Some(host) => self.routed.insert(uid.clone(), host.clone()),
                None => self.routed.remove(uid),
            };
        }
        self.routed.retain(|uid, _| {
            cluster.hosts.get(uid).is_some_and(|it| it.is_network_unavailable != Some(false))
        });
        self.agreed_addresses.retain(|uid, _| cluster.hosts.contains_key(uid));
        self.agreed_addresses.extend(plan.agreed_addresses.iter().cloned());
        if let Some((orphaned, now)) = &plan.orphaned {
            self.route_owners.learn(cluster, orphaned, *now);
            self.taggings.learn(&plan.has_tags, *now);
        }
    }

    /// What must outlive the process. Routes inside `cluster_ranges` are known as ours without it.
    pub fn ledger(&self, cluster_ranges: &[IpNet]) -> Ledger {
        let tags = self.taggings.record().into_iter();
        let mut ledger = self.route_owners.ledger(cluster_ranges);
        ledger.extend(tags.map(|(id, digest)| (format!("{TAGS}{id}"), digest.to_string())));
        ledger
    }

    /// Takes up what an earlier process left. Call this before the first plan.
    pub fn restore(&mut self, ledger: &Ledger, now: Instant) {
        self.route_owners = RouteOwners::restored(ledger, now);
        let tags = ledger.iter().filter_map(|(key, digest)| {
            Some((key.strip_prefix(TAGS)?.parse().ok()?, digest.parse().ok()?))
        });
        self.taggings = Taggings::restored(&tags.collect(), now);
    }
}

#[derive(Debug, Default)]
pub(crate) struct Allocations {
    /// Ranges that were planned for a Node. A patch that seemed to fail may yet land, so they
    /// stay its own until it shows a range or is gone.
    pub(crate) promised: BTreeMap<String, Vec<IpNet>>,
    /// Where the search goes on. Pods can outlive their Node, so a freed range is reused last.
    pub(crate) next: BTreeMap<Family, u128>,
}

impl Allocations {
    pub(crate) fn learn(&mut self, cluster: &Cluster, plan: &Plan) {
        self.promised
            .retain(|uid, _| cluster.hosts.get(uid).is_some_and(|it| it.pod_ranges.is_none()));
        for (uid, edit) in &plan.edits {
            if let Some(ranges) = &edit.pod_ranges {
                self.promised.insert(uid.clone(), ranges.clone());
            }
        }
        self.next.extend(plan.next_ranges.iter().copied());
    }
}
