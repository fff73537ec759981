//! The routes whose Nodes are gone, and which of them the brake keeps.

use std::collections::BTreeSet;

use azure::model::Route;
use azure::{Name, ResourceId};
use ipnet::IpNet;
use reconcile::brake::{Loss, Trace};

use crate::host::Host;
use crate::round::Round;
use crate::route_names::suffix;
use crate::route_owners::OrphanedRoutes;

pub(crate) fn judge(round: &mut Round, orphans: &[(IpNet, &Route)]) -> OrphanedRoutes {
    let (memory, cluster) = (&round.memory.route_owners, round.cluster);
    let hosts = || cluster.hosts.values();
    let loss_of = |(range, route): &(IpNet, &Route)| {
        let machine = memory.owner(route, range).and_then(|owner| owner.machine.as_ref());
        let hop = || Some(Trace::Address(route.properties.hop.as_ref()?.parse().ok()?));
        let trace = machine.cloned().map(Trace::Machine).or_else(hop)?;
        Some(Loss { trace, was_seen: machine.is_some() })
    };
    let seen = |id: &ResourceId| Loss { trace: Trace::Machine(id.clone()), was_seen: true };
    let losses =
        orphans.iter().filter_map(loss_of).chain(memory.vanished(cluster).map(seen)).collect();
    let percent = round.memory.policy.brake_percent;
    let verdict = memory.brake.judge(&mut round.view, &losses, percent, |_| {
        hosts().filter_map(Host::machine).cloned().collect()
    });
    // A Node that has registered again is about to get its range back.
    let returned: BTreeSet<Name> =
        hosts().filter(|it| it.pod_ranges.is_none()).map(|it| it.name.as_str().into()).collect();

    let mut orphaned = OrphanedRoutes::default();
    for orphan @ (range, route) in orphans {
        let node = route.name.without_suffix(&suffix(range)).unwrap_or(route.name.as_str()).into();
        if !returned.contains(&node) && !loss_of(orphan).is_some_and(|it| verdict.keeps(&it)) {
            orphaned.going.insert(*range);
        }
        orphaned.ranges.insert(*range, node);
    }
    OrphanedRoutes { verdict, ..orphaned }
}
