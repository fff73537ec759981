//! A Failed NIC in any pool makes Azure refuse every write to that load balancer, until the NIC is sent again.

use std::collections::BTreeSet;

use azure::model::{Interface, LoadBalancer, State, Vm};
use azure::{Kind, Model, ResourceId, Scope};

use super::holder::Holder;
use crate::Node;
use crate::planner::Round;
use crate::planner::case::Case;

/// Those in the pools of `balancer` that belong to a Node.
pub(super) fn blocking<'a>(
    round: &Round<'a>,
    cases: &[Case<'a>],
    balancer: &LoadBalancer,
) -> Vec<(&'a Interface, &'a Node)> {
    let view = round.view;
    // The NICs' list can be minutes old.
    let blames_a_nic = |case: &Case<'a>| {
        let refusal = round.memory.holds.refusal(case.id(), &balancer.id);
        refusal.is_some_and(|why| why.to_ascii_lowercase().contains("/networkinterfaces/"))
    };
    if cases.iter().any(blames_a_nic) {
        let links = balancer.properties.pools.iter().flat_map(|it| it.properties.interfaces.iter());
        let groups = links.filter(|it| it.id.is_under(Kind::INTERFACE)).map(|it| it.id.group());
        for group in groups.collect::<BTreeSet<_>>() {
            view.watch(&Scope::Interfaces(group), &balancer.id);
        }
    }
    let listings =
        view.observed.listings.iter().filter(|(it, _)| matches!(it, Scope::Interfaces(_)));
    listings
        .flat_map(|(_, listing)| listing.values().filter_map(Interface::within))
        .filter(|nic| State::of(&nic.properties.state) == State::Failed)
        .filter(|nic| Holder::Nic(nic).pools().any(|pool| pool.is_inside(&balancer.id)))
        .filter_map(|nic| Some((nic, node_with(round, &nic.id)?)))
        .collect()
}

fn node_with<'a>(round: &Round<'a>, nic: &ResourceId) -> Option<&'a Node> {
    let has_it = |vm: &Vm| {
        let mut links = vm.properties.network_profile.iter().flat_map(|it| &*it.network_interfaces);
        links.any(|link| link.id == *nic)
    };
    round.cluster.nodes.values().find(|node| {
        let id = round.machines.id_of(node).ok().flatten();
        let id = id.filter(|id| id.is(Kind::VM) && id.group() == round.config.group);
        id.is_some_and(|id| round.machines.get(&id).is_ok_and(|vm| vm.is_some_and(has_it)))
    })
}
