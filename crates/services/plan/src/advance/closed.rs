//! Whether an address can be given up without leaving a security entry on it.

use std::net::IpAddr;

use crate::input::Input;
use crate::ledger::Claim;
use crate::observe::ObservedFrontend;

/// Whether the frontend can go without leaving an entry on an address that is no longer ours.
pub fn is_closed(input: Input<'_>, claim: &Claim, frontend: &ObservedFrontend<'_>) -> bool {
    let is_unread = frontend.ip().is_some_and(|ip| input.network.ips.get(ip).is_none());
    frontend.ip_holds_address
        || (!is_unread && frontend.address.is_none_or(|it| is_unlisted(input, claim, it)))
}

/// Whether Azure has confirmed that no security rule of ours names the address.
pub fn is_unlisted(input: Input<'_>, claim: &Claim, address: IpAddr) -> bool {
    let is_listed = input.network.group().is_some_and(|group| group.lists(address));
    // A group that has failed may stay so, and holds up only the addresses that may be in it.
    let may_be_listed =
        claim.has_entries || input.network.security_group.is_err() || input.hides_entries_for_now();
    !is_listed && (input.network.shows_entries().is_ok() || !may_be_listed)
}
