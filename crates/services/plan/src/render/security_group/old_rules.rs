//! A Service that denies other sources does so also where its old rules still take traffic.

use std::collections::BTreeMap;
use std::net::IpAddr;

use azure::model::State;
use reconcile::Family;

use super::deciders::{Deciders, Role, Say};
use super::grants::Grants;
use crate::advance::Keeps;
use crate::assign::Assignment;
use crate::observe::{Destination, ObservedFrontend, destination, floats};
use crate::parse::Ports;
use crate::security_rule::Shape;

pub fn guard<'a>(deciders: &Deciders<'a>, grants: &mut Grants<'_, 'a>, position: usize) {
    let (assignment, Role { say, keeps }) =
        (&deciders.services[position], deciders.roles[position]);
    let (service, asked) = (assignment.service(), assignment.service().asked());
    if deciders.is_left_alone(position) || keeps != Keeps::Everything || service.is_leaving {
        return;
    }
    for ((at, may_be_open), ports) in to_guard(deciders, assignment) {
        let (addresses, is_on_nodes) = match at {
            Destination::Nodes => (deciders.nodes_behind(assignment), true),
            Destination::Frontend(address) => (vec![address], false),
        };
        for (ports, addresses) in deciders.kept_by(position, addresses, &ports, true) {
            // The default rules admitted its sources so far, and the denial must not shut them out.
            // Entries also go with a pool's last Node, so its last applied settings must agree.
            let applied = service.applied.as_ref().filter(|_| is_on_nodes);
            let was_open_by_default = may_be_open
                && !service.reported.is_empty()
                && !deciders.has_entry(at, &ports)
                && applied.is_none_or(|it| !it.revision.desired.access.denies_others);
            let admits = say == Say::Full && asked.access.denies_others && was_open_by_default;
            let mut open = ports.clone();
            open.retain(|port| admits && (!is_on_nodes || asked.has_node_port(*port)));
            for family in Family::BOTH {
                let denying = Shape::denying(family, &ports, is_on_nodes);
                for shape in denying.iter().chain(&Shape::allowing(&asked.access, family, &open)) {
                    grants.grant(position, shape, &addresses);
                }
            }
        }
    }
}

/// The ports that its rules lead to where it denies, by destination and by whether the default rules
/// may have admitted clients there.
fn to_guard<'a>(
    deciders: &Deciders<'a>,
    service: &Assignment<'a>,
) -> BTreeMap<(Destination, bool), Ports> {
    let mut all = BTreeMap::<_, Ports>::new();
    for (rule, frontend) in service.observed.rules() {
        let pool = deciders.pools.get(frontend.balancer, rule.properties.pool_name());
        let has_empty_pool =
            !floats(rule) && pool.is_some_and(|it| it.is_empty_for(service.observed));
        let may_list = |at: &Destination| match at {
            Destination::Nodes => true,
            Destination::Frontend(address) => stays_ours(deciders, service, frontend, *address),
        };
        let at = destination(rule, frontend)
            .filter(|_| service.denies_on(frontend.balancer, has_empty_pool));
        if let Some(at) = at.filter(may_list) {
            // An empty pool has no entries, whatever its Services admit.
            let may_be_open =
                frontend.ip().is_none() && (!has_empty_pool || service.service().applied.is_some());
            all.entry((at, may_be_open)).or_default().extend(service.observed.backend_ports(rule));
        }
    }
    all
}

/// Whether Azure has confirmed the frontend's address, and no write under way is giving it up.
fn stays_ours(
    deciders: &Deciders<'_>,
    service: &Assignment<'_>,
    frontend: &ObservedFrontend<'_>,
    address: IpAddr,
) -> bool {
    let (input, group) = (deciders.input, deciders.group);
    let is_confirmed = || match input.network.balancer(frontend.balancer).map(|it| it.state()) {
        Some(State::Succeeded) => true,
        Some(State::Deleting) => false,
        _ => group.lists(address) || service.service().reported.contains(&address),
    };
    !input.is_being_dropped(frontend.balancer, address)
        && (frontend.ip_holds_address || is_confirmed())
}
