//! When a Service's status may follow its move, although the old address is yet to be cleared away.

use std::collections::BTreeSet;
use std::net::IpAddr;

use crate::advance::{Progress, are_in_place, is_restricted_in_time};
use crate::assign::Assignment;
use crate::input::Input;
use crate::observe::ObservedRule;

/// Whether its traffic has left an address in its status, and all that is left to do lies away from its target.
pub fn has_moved(
    input: Input<'_>,
    service: &Assignment<'_>,
    progress: &Progress<'_>,
    edited_addresses: &BTreeSet<IpAddr>,
) -> bool {
    let Some(target) = service.target().filter(|_| progress.is_only_at_target) else {
        return false;
    };
    let addresses = target.status_addresses();
    if service.service().reported.iter().all(|old| addresses.contains(old)) {
        return false;
    }
    let ports = &service.claim.ports | &service.claim.node_ports;
    let is_unasked = |it: &ObservedRule<'_>| {
        it.is_ours && it.denies() && !target.desired().access.denies_others && it.concerns(&ports)
    };
    let group = input.network.group();
    let is_unsettled = |address| {
        edited_addresses.contains(&address)
            || group
                .is_some_and(|it| it.is_changing(address) || it.rules_at(address).any(is_unasked))
    };
    let opened = progress.flows.iter().flat_map(|it| it.addresses.iter().copied());
    service.claim.is_changing
        && service.blocked.is_none()
        && service.observed.pending.is_empty()
        && input.network.shows_entries().is_ok()
        && are_in_place(input, &progress.flows, |_| true)
        && is_restricted_in_time(input, target, &progress.flows)
        && !target.held_addresses().chain(opened).any(is_unsettled)
}
