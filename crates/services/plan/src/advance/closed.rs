//! Whether an address can be given up without leaving a security entry on it.

use std::net::IpAddr;

use crate::assign::Assignment;
use crate::input::Input;
use crate::observe::ObservedFrontend;

/// Whether the frontend can go without leaving an entry on an address that is no longer ours.
pub fn is_closed(
    input: Input<'_>,
    service: &Assignment<'_>,
    frontend: &ObservedFrontend<'_>,
) -> bool {
    let is_unread = frontend.ip().is_some_and(|ip| input.network.ips.get(ip).is_none());
    frontend.ip_holds_address
        || (!is_unread && frontend.address.is_none_or(|it| is_unlisted(input, service, it)))
}

/// Whether Azure has confirmed that no security rule of ours names the address.
pub fn is_unlisted(input: Input<'_>, service: &Assignment<'_>, address: IpAddr) -> bool {
    let is_listed = input.network.group().is_some_and(|group| group.lists(address));
    // A group that has failed or is forbidden may stay so, and holds up only the addresses that may be in it.
    // A Service that is leaving waits for a read of the group in any case.
    let awaits_read = service.service().is_leaving && input.network.security_group.is_err();
    let may_be_listed = service.claim.has_entries || awaits_read || input.hides_entries_for_now();
    !is_listed && (input.network.shows_entries().is_ok() || !may_be_listed)
}
