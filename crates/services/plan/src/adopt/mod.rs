//! What each Service has in Azure: its claim in the ledger, and what upstream's names and tags add.
//!
//! A Service without a usable claim is *adopted*: upstream or the first release served it, or the ledger is
//! lost. Its claim is then made from what Azure shows, and so names nothing that is not ours now.

mod absent;
mod clues;
mod format_1;
mod service;

use std::net::IpAddr;

use azure::model::State;
use azure::{Kind, ResourceId, Scope};
use foldhash::{HashMap, HashSet};
use reconcile::{ServiceId, Step, View};

pub use self::absent::absent_services;
use self::absent::{held_node_ports, origin};
use self::clues::{claim_by_clues, claim_entries, claim_hidden_entries, claim_unfinished};
use self::service::claim_shown;
pub use self::service::{ObservedService, Origin, PartsByService};
use crate::input::Input;
use crate::ledger::Claim;
use crate::observe::{ObservedFrontend, ObservedIp, ip_scope, node_port, single_frontend_port};
use crate::parse::{Access, Ports, Service};

/// The `present` Services and the `absent` ones, oldest first.
pub fn adopt<'a>(
    input: Input<'a>,
    view: &mut View<'a>,
    mut parts: PartsByService<'a>,
    present: impl Iterator<Item = &'a Service>,
    absent: &'a [Service],
) -> Vec<ObservedService<'a>> {
    let mut pending: HashMap<&ServiceId, Vec<&ResourceId>> = HashMap::default();
    for (resource, effect) in &input.observed.pending {
        effect.services.iter().for_each(|id| pending.entry(id).or_default().push(resource));
    }
    let denying = input
        .memory
        .ledger
        .services
        .values()
        .filter(|it| it.denies_addresses && !it.ports.is_empty());
    let denied: HashSet<_> = denying.flat_map(|it| it.all_addresses()).collect();
    let held = if absent.is_empty() { Ports::new() } else { held_node_ports(input) };
    let nodes = input.cluster.nodes.values().filter(|_| !absent.is_empty());
    let node_addresses = nodes.flat_map(|it| it.addresses.iter().copied()).collect();
    let present = present.map(|service| (service, false));
    let mut services: Vec<_> =
        present.chain(absent.iter().map(|service| (service, true))).collect();
    services.sort_by_key(|(service, _)| (service.created, &service.key));
    let observe = |(service, is_absent): (&'a Service, bool)| {
        let mut it = ObservedService {
            service,
            is_absent,
            origin: Origin::OurCluster,
            parts: parts.remove(&service.id).unwrap_or_default(),
            claim: Claim { key: service.key.clone(), ..Claim::default() },
            is_claimed: true,
            pending: pending.remove(&service.id).unwrap_or_default(),
            passed_on_ports: Ports::new(),
            rules_known: Ok(()),
        };
        let stored = input.memory.ledger.services.get(&service.id);
        let stored = stored.filter(|claim| !(input.memory.is_restored && is_stale(claim, service)));
        // Our writes come after their claim, so what it lacks is the work of whoever led since.
        let is_current = stored
            .is_some_and(|claim| !input.memory.is_restored || has_all_parts(input, claim, &it));
        match stored {
            Some(claim) => {
                it.claim = Claim::clone(claim);
                // A claim that was made while the Service was out of sight has no name for it.
                if !is_absent {
                    it.claim.key.clone_from(&service.key);
                }
                it.claim.moved_from.take_if(|_| !is_current);
                it.claim.admitted.take_if(|it| {
                    input.memory.is_restored && !is_absent && may_be_outdated(it, service)
                });
                claim_shown(input, service, &it.parts, &mut it.claim);
            }
            None => claim_by_clues(input, &mut it),
        }
        if stored.is_none() || input.memory.is_restored {
            claim_unfinished(input, &mut it, is_current);
        }
        claim_entries(input, &mut it, &denied, is_current);
        if is_absent {
            it.origin = origin(input, &it, &node_addresses);
        }
        // Another cluster has node ports of its own.
        if is_absent && it.origin == Origin::OurCluster {
            it.passed_on_ports = &it.claim.node_ports & &held;
        }
        it.rules_known = are_rules_known(input, view, &it);
        if it.rules_known.is_ok() {
            it.rules_known = drop_lapsed_addresses(input, view, &mut it);
        }
        it
    };
    let mut services: Vec<_> = services.into_iter().map(observe).collect();
    if input.network.shows_entries().is_err() {
        claim_hidden_entries(input, &mut services);
    }
    services
}

/// A status with an address that a settled claim lacks was written by another program, unless it is our own
/// earlier report and the later one was lost.
fn is_stale(claim: &Claim, service: &Service) -> bool {
    let is_earlier_report =
        service.reported_record().is_some() && claim.has_moved_from_record_of(service);
    let is_explained = claim.is_changing || is_earlier_report;
    !is_explained && !service.reported.iter().all(|it| claim.all_addresses().any(|at| at == *it))
}

/// Whether an edit that the claim has missed may have narrowed whom it says that the Service admits.
fn may_be_outdated((digest, admitted): &(String, Access), service: &Service) -> bool {
    *digest != service.present.digest && *admitted != service.asked().access
}

fn has_all_parts(input: Input<'_>, claim: &Claim, service: &ObservedService<'_>) -> bool {
    // The lists of other resource groups may be unread, so only its name tells that a public IP there is the Service's.
    let ips = service.frontends().filter_map(ObservedFrontend::ip);
    let own_ips =
        ips.filter(|it| !input.is_at_home(it) && it.name().contains(service.id().as_str()));
    service
        .parts
        .iter()
        .map(|it| it.balancer.id())
        .chain(own_ips)
        .all(|it| claim.resources.contains(it))
        && service.rules().all(|(rule, _)| {
            single_frontend_port(rule).is_none_or(|it| claim.ports.contains(&it))
                && node_port(rule).is_none_or(|it| claim.node_ports.contains(&it))
        })
}

fn are_rules_known<'a>(
    input: Input<'a>,
    view: &mut View<'a>,
    it: &ObservedService<'a>,
) -> Step<()> {
    it.claim.resources_of(Kind::PUBLIC_IP).for_each(|id| view.want(&ip_scope(id)));
    for link in it.claim.resources_of(Kind::PRIVATE_LINK) {
        view.want(&Scope::PrivateLinks(link.group()));
    }
    it.ip_scopes_in_use(input).map(|scope| view.read(&scope)).fold(Ok(()), Step::and)?;
    if let Some(balancer) = it.pending.iter().find(|id| id.is(Kind::LOAD_BALANCER)) {
        return Err(view.awaiting(&input.balancer_scope(), balancer));
    }
    let unconfirmed = input.network.balancers.iter().filter(|it| it.state() != State::Succeeded);
    // A settled Service waits for no repair of a load balancer on which it has nothing.
    let is_settled = !it.claim.is_changing
        && !it.service.is_leaving
        && it.service.was_served_with(&it.service.present);
    let mut claimed = unconfirmed.filter(|balancer| {
        it.claim.resources.contains(balancer.id())
            && (!is_settled || balancer.state().is_busy() || it.parts_on(balancer.id()).is_some())
    });
    claimed.try_for_each(|it| view.in_effect(&input.balancer_scope(), it.id(), it.state()))
}

/// We give an address up only once it has no entries, so one that lapsed with entries was deleted by
/// hand. Those entries are still ours to remove, unless a fresh read shows that the address has a new owner.
fn drop_lapsed_addresses<'a>(
    input: Input<'a>,
    view: &mut View<'a>,
    it: &mut ObservedService<'a>,
) -> Step<()> {
    let network = input.network;
    let is_held =
        |address| network.holds(address) || it.frontends().any(|it| it.address == Some(address));
    // Azure may have given the address to another Service's public IP, whose entries are then that Service's.
    let is_anothers = |address: IpAddr| {
        let is_theirs =
            |ip: &ObservedIp<'_>| ip.is_managed() && !ip.services.contains(&it.claim.key);
        let mut ips = network.ips.at(address).peekable();
        ips.peek().is_some()
            && ips.all(is_theirs)
            && it.rules().all(|(_, at)| at.address != Some(address))
            && it.frontends().all(|at| at.address != Some(address))
    };
    let passed_on: Vec<_> =
        it.claim.addresses.iter().copied().filter(|it| is_anothers(*it)).collect();
    let lapsed: Vec<_> = it.claim.addresses.iter().copied().filter(|it| !is_held(*it)).collect();
    // Its public IP in another resource group may be what holds the address.
    let elsewhere = it.claim.resources_of(Kind::PUBLIC_IP).filter(|_| !lapsed.is_empty());
    elsewhere.map(|ip| view.read_unless_denied(&ip_scope(ip))).fold(Ok(()), Step::and)?;
    it.claim.addresses.retain(|address| !passed_on.contains(address));
    let mut confirmed = Ok(());
    for address in lapsed {
        let may_be_listed = match &network.security_group {
            Ok(group) => {
                group.as_ref().is_some_and(|it| it.lists(address) || it.in_effect.is_err())
            }
            Err(_) => true,
        };
        if may_be_listed
            && it.claim.has_entries
            && !it.is_absent
            && !network.is_taken_by_another(address)
        {
            let home = Scope::PublicIps(input.config.public_ip_group.clone());
            let reads =
                [input.balancer_scope(), home].map(|it| view.confirm(&it, &address.to_string()));
            confirmed = reads.into_iter().fold(confirmed, Step::and);
        } else {
            it.claim.addresses.remove(&address);
        }
    }
    confirmed
}
