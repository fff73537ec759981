//! A Failed NIC in any pool makes Azure refuse every write to that load balancer, until the NIC is sent again.

use std::collections::BTreeSet;

use azure::model::{Interface, State, Vm};
use azure::{Kind, ResourceId, Scope};
use reconcile::Notice;

use super::findings::Differ;
use super::machines::MachineEdits;
use crate::node::Node;
use crate::observe::ObservedBalancer;
use crate::pools::Member;

pub fn reapply<'a>(
    differ: &mut Differ<'_, 'a>,
    balancer: &'a ObservedBalancer<'a>,
    machines: &mut MachineEdits<'a>,
) {
    let (input, id) = (differ.input, balancer.id());
    let mut users = differ.services.iter().filter(|it| it.depends_on(input, id)).peekable();
    if users.peek().is_none() {
        return;
    }
    // The NICs' list can be minutes old.
    let mut strikes = users.filter_map(|it| input.memory.quarantine.strike(it.id(), id));
    if strikes.any(|strike| strike.problem.mentions("/networkInterfaces/")) {
        let links = balancer
            .resource
            .properties
            .pools
            .iter()
            .flat_map(|it| it.properties.interfaces.iter());
        let groups = links.filter(|it| it.id.is_under(Kind::INTERFACE)).map(|it| it.id.group());
        for group in groups.collect::<BTreeSet<_>>() {
            differ.view.watch(&Scope::Interfaces(group), id);
        }
    }
    let nics = differ.view.all::<Interface>(|scope| matches!(scope, Scope::Interfaces(_)));
    let failed = nics.map(Member::Nic).filter(|nic| nic.state() == State::Failed);
    for nic in failed.filter(|nic| nic.pools().any(|pool| pool.is_inside(id))) {
        if let Some(node) = node_with(differ, nic.id()) {
            let message = format!(
                "{} is Failed and blocks {}; it is being applied again",
                nic.id().short(),
                id.short()
            );
            differ
                .diff
                .node_notices
                .insert((node.name.clone(), Notice { reason: "ReapplyingFailedNIC", message }));
            machines.edit(nic, Some(node));
        }
    }
}

fn node_with<'a>(differ: &mut Differ<'_, 'a>, nic: &ResourceId) -> Option<&'a Node> {
    let has_it = |vm: &Vm| {
        let mut links = vm.properties.network_profile.iter().flat_map(|it| &*it.network_interfaces);
        links.any(|link| link.id == *nic)
    };
    let (input, view) = (differ.input, &mut *differ.view);
    input.cluster.nodes.values().find(|node| {
        let id = node.find_machine(view).ok().flatten();
        let id = id.filter(|id| id.is(Kind::VM) && id.is_in(&input.config.group));
        id.is_some_and(|id| view.machine(&id).is_ok_and(|vm| vm.is_some_and(has_it)))
    })
}
