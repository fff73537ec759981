//! What a claim must have besides the parts with the Service's name, where the ledger may not say.

use std::net::IpAddr;

use azure::model::State;
use foldhash::HashSet;
use reconcile::Family;

use super::format_1;
use super::service::ObservedService;
use crate::input::Input;
use crate::names;

/// Adds what a Service without a claim may have besides, going by its settings and its status.
pub fn claim_by_clues<'a>(input: Input<'a>, it: &mut ObservedService<'a>) {
    let (network, service) = (input.network, it.service);
    it.is_claimed = !it.is_absent || service.is_leaving;
    let mut claim = it.shown_claim(input);
    // A shared frontend keeps the name of its first Service, which may be long gone.
    if it.is_absent && !service.is_leaving {
        claim.addresses = it.rules().filter_map(|(_, frontend)| frontend.address).collect();
    }
    for desired in service.versions().filter(|_| service.has_finalizer) {
        claim.add_ports_of(desired);
        for parts in it.parts.iter().filter(|_| desired.is_local) {
            let own =
                Family::BOTH.map(|family| names::pool(input.settings, service, desired, family));
            let own = own.iter().filter(|name| !names::is_cluster_pool(input.settings, name));
            let shown = own.filter(|name| parts.balancer.pool(name).is_some());
            claim.resources.extend(shown.map(|name| names::pool_id(parts.balancer.id(), name)));
        }
        let additional = desired.additional_addresses.iter();
        claim.additional_addresses.extend(additional.filter(|it| service.reported.contains(it)));
    }
    let reported = service.reported.iter().filter(|it| !claim.additional_addresses.contains(it));
    claim.addresses.extend(reported.filter(|address| network.holds(**address)));
    let digest = service.recorded_digest().unwrap_or(&service.present.digest);
    claim.confirmed = (!service.reported.is_empty()).then(|| digest.into());
    format_1::migrate(input, service, &mut claim);
    it.claim = claim;
}

/// Adds what an earlier process may have left half done. A load balancer that it was writing already
/// omits what it is losing.
pub fn claim_unfinished<'a>(
    input: Input<'a>,
    it: &mut ObservedService<'a>,
    is_claim_current: bool,
) {
    let service = it.service;
    let serves_at = |address: &IpAddr| {
        it.claim.additional_addresses.contains(address)
            || it.frontends().any(|at| {
                at.address == Some(*address)
                    && (at.has_rule_of(it.id()) || service.asked().listeners.is_empty())
            })
    };
    let is_settled = service.was_served_with(&service.present)
        && !service.is_leaving
        && service.reported.iter().all(serves_at);
    // A failed one may stay so, and must not hold up a Service that the ledger puts elsewhere.
    let hides = |state: State| match state {
        State::Failed => !is_settled && !is_claim_current,
        _ => state.is_busy() && !(is_settled && is_claim_current && !it.claim.is_changing),
    };
    let hiding = input.network.balancers.iter().filter(|it| it.is_ours && hides(it.state()));
    let hiding = hiding.filter(|_| service.has_finalizer);
    it.claim.resources.extend(hiding.map(|it| it.id().clone()));
    it.claim.has_entries |= !(is_settled && is_claim_current) && may_have_hidden_entries(input, it);
    // A write for a private link service may have left its subnet Failed.
    let subnets = it.frontends().filter_map(|it| it.resource.properties.subnet.as_ref());
    let subnets: Vec<_> = subnets.filter(|_| !is_settled).map(|link| link.id.clone()).collect();
    it.claim.resources.extend(subnets);
    // No entry shows whether a rule with an empty pool was to deny, and no client relies on an unreported one.
    let is_unreported = |address: Option<IpAddr>| {
        service.reported.is_empty() || address.is_some_and(|it| !service.reported.contains(&it))
    };
    let may_deny = it.rules_to_nodes().any(|(_, at)| is_unreported(at.address));
    it.claim.denies |= may_deny;
}

fn may_have_hidden_entries(input: Input<'_>, it: &ObservedService<'_>) -> bool {
    let (network, service) = (input.network, it.service);
    // A group that has failed or is forbidden keeps only those from being ready that may have had settings which no record shows.
    let may_have_had_others = !it.parts.is_empty() && !service.was_served_with(&service.present);
    // Whatever settings gave it a public IP also gave it entries.
    let was_public = it.frontends().any(|it| it.ip().is_some())
        || network.ips.tagged_with(&service.key).next().is_some();
    service.has_finalizer
        && (input.hides_entries_for_now()
            || (network.shows_entries().is_err() && (may_have_had_others || was_public)))
}

/// Adds the entries on its addresses, whatever an old claim says. A denial of all ports is a neighbour's only
/// if the ledger says so: `denied` has the addresses of the claims that deny on some port.
pub fn claim_entries<'a>(
    input: Input<'a>,
    it: &mut ObservedService<'a>,
    denied: &HashSet<IpAddr>,
    is_claim_current: bool,
) {
    let (mut has_entries, mut denies) = (false, false);
    let applied = it.service.applied.as_ref();
    // Nothing shows whether the claim of a Service that is gone has missed an edit.
    let may_have_denied = it.is_absent
        || !is_claim_current
        || applied.is_some_and(|it| it.revision.desired.access.denies_others);
    for address in it.claim.all_addresses() {
        let Some(group) = input.network.group() else {
            // The next plan takes the claim as current, so the doubt has to go into it now.
            denies |= may_have_denied && denied.contains(&address);
            continue;
        };
        // Later on, a denial that no claim explains is what a neighbour has left.
        let is_new_to_us =
            input.memory.is_restored || input.memory.never_confirmed.contains(group.id());
        let rules = group.rules_at(address).filter(|rule| rule.is_ours);
        let is_shared =
            input.network.frontend_at(address).is_some_and(|at| at.user_besides(it.id()).is_some());
        has_entries |= rules.clone().any(|rule| !is_shared || rule.concerns(&it.claim.ports));
        denies |= rules.clone().any(|rule| match rule.ports() {
            Some(_) => rule.denies() && rule.concerns(&it.claim.ports),
            None => {
                rule.denies_all()
                    && (may_have_denied || (is_new_to_us && !denied.contains(&address)))
            }
        });
    }
    let has_any = !it.parts.is_empty() || it.claim.all_addresses().next().is_some();
    let mut versions = it.service.versions().filter(|_| has_any && !it.is_absent);
    it.claim.has_entries |= has_entries || versions.any(|desired| desired.access.needs_rules());
    it.claim.denies |= denies;
    it.claim.denies_addresses |= denies;
}

/// Adds the entries that the security group may be hiding. Services share addresses, so one Service's
/// entries may shut another out, or be left on the address that another releases.
pub fn claim_hidden_entries(input: Input<'_>, services: &mut [ObservedService<'_>]) {
    let listing = services.iter().filter(|it| {
        it.claim.has_entries || it.service.versions().any(|desired| desired.access.needs_rules())
    });
    let listed: HashSet<_> = listing
        .flat_map(|it| it.claim.all_addresses().chain(input.addresses_named_by(it.service)))
        .collect();
    for ObservedService { claim, .. } in services {
        let may_be_listed = claim.all_addresses().any(|it| listed.contains(&it));
        claim.has_entries |= may_be_listed;
    }
}
