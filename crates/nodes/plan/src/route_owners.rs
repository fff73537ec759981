//! Which Node each route was made for, and the brake's count. The ledger carries both over a restart.

use std::collections::{BTreeMap, HashSet};
use std::time::Instant;

use azure::model::Route;
use azure::{Name, ResourceId};
use ipnet::IpNet;
use reconcile::brake::{Brake, Fate, Verdict};

use crate::cluster::Cluster;
use crate::route_names::is_named_for;

/// `route:{range}` gives the name of a Node, and `brake:{machine or address}` is `held` or `counted`.
pub type Ledger = BTreeMap<String, String>;

const ROUTE: &str = "route:";
const BRAKE: &str = "brake:";
const HELD: &str = "held";
const COUNTED: &str = "counted";

#[derive(Debug, Default)]
pub(crate) struct RouteOwners {
    /// The Node that had each range last, for as long as that Node or its route is there.
    owners: BTreeMap<IpNet, Owner>,
    pub brake: Brake,
}

/// Of an owner from the ledger, only the name is known.
#[derive(Debug, Default)]
pub(crate) struct Owner {
    name: String,
    uid: String,
    pub machine: Option<ResourceId>,
}

/// Our routes whose Nodes are gone.
#[derive(Debug, Default)]
pub(crate) struct OrphanedRoutes {
    /// Each range, with the name of the Node that its route was made for.
    pub ranges: BTreeMap<IpNet, Name>,
    /// The ranges whose routes the next write drops.
    pub going: HashSet<IpNet>,
    pub verdict: Verdict,
    /// No write is under way that could add a route which the table does not show yet.
    pub is_at_rest: bool,
}

impl RouteOwners {
    /// An entry that cannot be read is left out.
    pub fn restored(ledger: &Ledger, now: Instant) -> Self {
        let owners = ledger.iter().filter_map(|(key, name)| {
            let owner = Owner { name: name.clone(), ..Owner::default() };
            Some((key.strip_prefix(ROUTE)?.parse().ok()?, owner))
        });
        let record = ledger.iter().filter_map(|(key, word)| {
            let fate = if word == HELD { Fate::Held } else { Fate::Counted };
            Some((key.strip_prefix(BRAKE)?.parse().ok()?, fate))
        });
        Self { owners: owners.collect(), brake: Brake::restored(&record.collect(), now) }
    }

    pub fn ledger(&self, cluster_ranges: &[IpNet]) -> Ledger {
        let is_outside = |range: &IpNet| !cluster_ranges.iter().any(|whole| whole.contains(range));
        let routes = (self.owners.iter().filter(|(range, _)| is_outside(range)))
            .map(|(range, owner)| (format!("{ROUTE}{range}"), owner.name.clone()));
        let brake = self.brake.record().into_iter().map(|(trace, fate)| {
            (format!("{BRAKE}{trace}"), if fate == Fate::Held { HELD } else { COUNTED }.into())
        });
        routes.chain(brake).collect()
    }

    /// The ranges that have a route, or may be getting one.
    pub fn ranges(&self) -> impl Iterator<Item = &IpNet> {
        self.owners.keys()
    }

    /// The Node that the route was seen to serve.
    pub fn owner(&self, route: &Route, range: &IpNet) -> Option<&Owner> {
        self.owners.get(range).filter(|owner| is_named_for(route, &owner.name, range))
    }

    /// The machines of the Nodes that have gone since the last plan, with a route or without.
    pub fn vanished<'s>(&'s self, cluster: &'s Cluster) -> impl Iterator<Item = &'s ResourceId> {
        let gone = self.owners.values().filter(|owner| !cluster.hosts.contains_key(&owner.uid));
        gone.filter_map(|owner| owner.machine.as_ref())
    }

    pub fn learn(&mut self, cluster: &Cluster, orphans: &OrphanedRoutes, now: Instant) {
        self.brake.learn(&orphans.verdict, now);
        self.owners.retain(|range, owner| {
            let host = cluster.hosts.get(&owner.uid);
            host.map_or(!orphans.is_at_rest, |it| it.is_managed)
                || orphans.ranges.contains_key(range)
        });
        for host in cluster.hosts.values().filter(|host| host.is_managed) {
            let is_current =
                |it: &Owner| it.uid == host.uid && it.machine.as_ref() == host.machine();
            for range in host.ranges() {
                if !self.owners.get(range).is_some_and(is_current) {
                    let (name, uid) = (host.name.clone(), host.uid.clone());
                    self.owners
                        .insert(*range, Owner { name, uid, machine: host.machine().cloned() });
                }
            }
        }
    }
}
