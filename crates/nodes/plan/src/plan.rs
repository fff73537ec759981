//! The result of planning: edits to Nodes, notices, and the route table's write.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use reconcile::{Blocked, Family, Notice, Reads, Write};

use crate::cluster::Cluster;
use crate::edit::{Edit, Network};
use crate::host::Host;
use crate::identity::Address;
use crate::route_owners::OrphanedRoutes;

pub const ROUTE_FAILED: &str = "FailedToCreateRoute";

#[derive(Debug, Default)]
pub struct Plan {
    pub edits: BTreeMap<String, Edit>,
    pub notices: BTreeSet<(String, Notice)>,
    pub write: Option<Write>,
    pub reads: Reads,
    /// The Nodes that have no working route until `write` is confirmed.
    pub unrouted: Vec<String>,
    /// Whether Azure has confirmed each Node's routes, where that is news.
    pub(crate) has_routes: BTreeMap<String, bool>,
    /// Whether `write` drops the route of a Node that is gone.
    pub(crate) makes_room: bool,
    /// The route table is at rest and has not failed, so Azure has taken all that it shows.
    pub(crate) is_table_confirmed: bool,
    /// The Nodes that have newly come to agree with ARM.
    pub(crate) agreed_addresses: Vec<(String, Vec<Address>)>,
    /// Where the search for free ranges stopped.
    pub(crate) next_ranges: Vec<(Family, u128)>,
    /// `None` unless the route table was read, and then with the time of the plan.
    pub(crate) orphaned: Option<(OrphanedRoutes, Instant)>,
    /// Whether the route table has the users' tags.
    pub(crate) has_tags: BTreeMap<azure::ResourceId, bool>,
    /// Why the route table has yet to be read. Until then any range may still have a route.
    pub(crate) unread_table: Option<Blocked>,
    /// The Nodes that the brake keeps from being deleted.
    pub held_nodes: usize,
}

impl Plan {
    /// How many machines without a Node the brake keeps routes for.
    pub fn held_routes(&self) -> usize {
        self.orphaned.as_ref().map_or(0, |(orphaned, _)| orphaned.verdict.held())
    }

    /// Leaves the addresses of the `served` Nodes alone, and adds the Nodes whose addresses are right.
    /// Someone who changes them afterwards may know better, and correcting each other would never end.
    pub fn set_addresses_once(&mut self, cluster: &Cluster, served: &mut BTreeSet<String>) {
        for host in cluster.hosts.values() {
            if self.edits.get(&host.uid).is_none_or(|edit| edit.addresses.is_none()) {
                served.insert(host.uid.clone());
            } else if served.contains(&host.uid) && !host.is_uninitialised() {
                self.edit(host, |edit| edit.addresses = None);
            }
        }
    }

    /// Tells the Nodes that wait for the write why it is not being sent.
    pub fn hold_back(&mut self, cluster: &Cluster, why: &str) {
        for uid in std::mem::take(&mut self.unrouted) {
            if let Some(host) = cluster.hosts.get(&uid) {
                self.refuse_route(host, why.to_owned());
            }
        }
    }

    pub(crate) fn edit(&mut self, host: &Host, change: impl FnOnce(&mut Edit)) {
        let mut edit = self.edits.remove(&host.uid).unwrap_or_default();
        change(&mut edit);
        if edit != Edit::default() {
            self.edits.insert(host.uid.clone(), edit);
        }
    }

    pub(crate) fn warn(&mut self, host: &Host, reason: &'static str, message: String) {
        self.notices.insert((host.uid.clone(), Notice { reason, message }));
    }

    pub(crate) fn report_blocked(&mut self, host: &Host, reason: &'static str, blocked: Blocked) {
        if let Blocked::Refuse(why) = blocked {
            self.warn(host, reason, why.message);
        }
    }

    pub(crate) fn refuse_route(&mut self, host: &Host, why: String) {
        self.set_network(host, Network::Unrouted);
        self.warn(host, ROUTE_FAILED, why);
    }

    pub(crate) fn set_network(&mut self, host: &Host, network: Network) {
        if host.is_network_unavailable != Some(network != Network::Routed) {
            self.edit(host, |edit| edit.network = Some(network));
        }
    }
}
