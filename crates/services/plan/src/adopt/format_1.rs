//! Format 1 had no ledger. It kept two lists in a Service's conditions: the resource groups of its public IPs,
//! and its addresses with a deny entry.

use std::collections::BTreeSet;
use std::net::IpAddr;

use azure::{Kind, ResourceGroup, ResourceId};
use reconcile::Family;

use crate::input::Input;
use crate::ledger::Claim;
use crate::names;
use crate::parse::{Condition, Service};

pub fn migrate(input: Input<'_>, service: &Service, claim: &mut Claim) {
    let listed = |kind, introduction| {
        let message = service.condition(kind).and_then(|it| it.message.strip_prefix(introduction));
        message.unwrap_or_default().split_whitespace()
    };
    for name in listed(Condition::ADDRESS_GROUPS, "It may have public IPs in the resource groups ")
    {
        let group = ResourceGroup { name: name.into(), ..input.config.public_ip_group.clone() };
        let ip = names::public_ip(input.settings, &service.id, service.asked(), None, Family::V4);
        claim.resources.extend(group.resource(Kind::PUBLIC_IP, &ip).as_str().parse::<ResourceId>());
    }
    let guarded = listed(
        Condition::GUARDED_ADDRESSES,
        "The security group has deny entries for its addresses ",
    );
    let guarded: BTreeSet<IpAddr> = guarded.filter_map(|it| it.parse().ok()).collect();
    // If the status has an address that the list lacks, upstream has moved the Service since.
    if !guarded.is_empty() && service.reported.iter().all(|it| guarded.contains(it)) {
        claim.addresses.extend(&guarded - &claim.additional_addresses);
        (claim.denies, claim.denies_addresses, claim.has_entries) = (true, true, true);
    }
}
