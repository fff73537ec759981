//! What each Service has in Azure: its claim in the ledger, and what upstream's names and tags add.
//!
//! A Service without a usable claim is *adopted*: upstream or the first release served it, or the ledger is
//! lost. Its claim is then made from what Azure shows, and so names nothing that is not ours now.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use azure::model::{Rule, State};
use azure::{Kind, Name, ResourceGroup, ResourceId, Scope};
use foldhash::{HashMap, HashSet};
use md5::{Digest, Md5};
use reconcile::{Family, ServiceId, Step, View};

use crate::input::Input;
use crate::ledger::Claim;
use crate::names;
use crate::observe::{ObservedFrontend, Parts, ip_scope};
use crate::parse::{AddressSource, Condition, DesiredService, Ports, Protocol, Service};

pub type PartsByService<'a> = HashMap<ServiceId, Vec<Parts<'a>>>;

pub struct ObservedService<'a> {
    pub service: &'a Service,
    /// Kubernetes no longer has it.
    pub is_absent: bool,
    pub parts: Vec<Parts<'a>>,
    pub claim: Claim,
    /// The claim is complete, and belongs in the ledger. If not, it only tells what to leave alone.
    pub is_claimed: bool,
    /// The resources with an unconfirmed write on its behalf.
    pub pending: Vec<&'a ResourceId>,
    /// Passes if its rules and their addresses are just those that `parts` shows.
    pub rules_known: Step<()>,
}

impl<'a> ObservedService<'a> {
    pub fn id(&self) -> &'a ServiceId {
        &self.service.id
    }

    pub fn parts_on(&self, balancer: &ResourceId) -> Option<&Parts<'a>> {
        self.parts.iter().find(|parts| parts.balancer.id() == balancer)
    }

    pub fn frontends(&self) -> impl Iterator<Item = &'a ObservedFrontend<'a>> {
        self.parts.iter().flat_map(|parts| parts.frontends.iter().copied())
    }

    pub fn rules(&self) -> impl Iterator<Item = (&'a Rule, &'a ObservedFrontend<'a>)> {
        self.parts.iter().flat_map(|parts| parts.rules.iter().copied())
    }

    /// Its rules that send packets to the Nodes' own addresses.
    pub fn rules_to_nodes(&self) -> impl Iterator<Item = (&'a Rule, &'a ObservedFrontend<'a>)> {
        self.rules().filter(|(rule, frontend)| destination(rule, frontend) == Some(None))
    }

    /// The ports at which one of its rules' packets arrive.
    pub fn backend_ports(&self, rule: &Rule) -> Ports {
        backend_port(rule).map_or_else(|| self.claim.ports.clone(), |port| [port].into())
    }

    /// Whether the present settings, even if they are refused, rule out one of its rules.
    pub fn forbids(&self, rule: &Rule) -> bool {
        let (asked, it) = (self.service.asked(), &rule.properties);
        let node_port = backend_port(rule).filter(|_| it.floating_ip != Some(true));
        node_port.is_some_and(|port| !asked.has_node_port(port))
            || it.frontend_port.is_some_and(|port| asked.ports_without_rule.contains(&port))
    }

    /// Whether we have written other settings than those that its status, as last seen, records.
    pub fn is_status_behind(&self) -> bool {
        self.claim
            .moved_from
            .as_deref()
            .is_some_and(|it| self.service.recorded_digest() == Some(it))
    }

    /// Whether Azure has confirmed its present settings, though the watch has yet to show that report.
    pub fn is_ahead_of_status(&self) -> bool {
        self.is_status_behind()
            && !self.claim.is_changing
            && self.claim.confirmed.as_ref() == Some(&self.service.present.digest)
    }

    /// The claim that covers just what it has now.
    pub fn shown_claim(&self, input: Input<'a>) -> Claim {
        let mut claim = Claim { key: self.claim.key.clone(), ..Claim::default() };
        claim_shown(input, self.service, &self.parts, &mut claim);
        claim
    }

    /// The lists of public IPs outside the cluster's group that its frontends draw on.
    pub fn ip_scopes_in_use(&self, input: Input<'a>) -> impl Iterator<Item = Scope> {
        let ips = self.frontends().filter_map(ObservedFrontend::ip);
        ips.filter(move |ip| !is_at_home(input, ip)).map(ip_scope)
    }
}

/// Where a rule's packets go once they reach a Node: `None` stands for the Node's own address.
pub fn destination(rule: &Rule, frontend: &ObservedFrontend<'_>) -> Option<Option<IpAddr>> {
    if rule.properties.floating_ip == Some(true) { frontend.address.map(Some) } else { Some(None) }
}

/// The port that clients use. A rule for all ports has 0.
pub fn frontend_port(rule: &Rule) -> (Protocol, u16) {
    (Protocol::parse(&rule.properties.protocol), rule.properties.frontend_port.unwrap_or_default())
}

/// The port at which its packets arrive. A rule for all ports has none.
pub fn backend_port(rule: &Rule) -> Option<(Protocol, u16)> {
    let port = rule.properties.backend_port.filter(|port| *port != 0)?;
    Some((Protocol::parse(&rule.properties.protocol), port))
}

pub fn is_at_home(input: Input<'_>, ip: &ResourceId) -> bool {
    ip.is_in(&input.config.public_ip_group)
}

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
    let denying =
        input.memory.ledger.services.values().filter(|it| it.denies && !it.ports.is_empty());
    let denied: HashSet<_> = denying.flat_map(|it| it.all_addresses()).collect();
    let present = present.map(|service| (service, false));
    let mut services: Vec<_> =
        present.chain(absent.iter().map(|service| (service, true))).collect();
    services.sort_by_key(|(service, _)| (service.created, &service.key));
    let observe = |(service, is_absent): (&'a Service, bool)| {
        let mut it = ObservedService {
            service,
            is_absent,
            parts: parts.remove(&service.id).unwrap_or_default(),
            claim: Claim { key: service.key.clone(), ..Claim::default() },
            is_claimed: true,
            pending: pending.remove(&service.id).unwrap_or_default(),
            rules_known: Ok(()),
        };
        let stored = input.memory.ledger.services.get(&service.id);
        let stored = stored.filter(|claim| !(input.memory.is_restored && is_stale(claim, service)));
        match stored {
            Some(claim) => {
                it.claim = Claim::clone(claim);
                claim_shown(input, service, &it.parts, &mut it.claim);
            }
            None => claim_by_clues(input, &mut it),
        }
        if stored.is_none() || input.memory.is_restored {
            claim_unfinished(input, &mut it, stored.is_some());
        }
        claim_entries(input, &mut it, &denied, stored.is_some());
        it.rules_known = are_rules_known(input, view, &it);
        if it.rules_known.is_ok() {
            it.rules_known = drop_lapsed_addresses(input, view, &mut it);
        }
        it
    };
    services.into_iter().map(observe).collect()
}

/// A status with an address that a settled claim lacks was written by another program.
fn is_stale(claim: &Claim, service: &Service) -> bool {
    !claim.is_changing
        && !service.reported.iter().all(|it| claim.all_addresses().any(|at| at == *it))
}

/// Adds what the names and tags in Azure give to the Service.
fn claim_shown(input: Input<'_>, service: &Service, parts: &[Parts<'_>], claim: &mut Claim) {
    for parts in parts {
        let balancer = parts.balancer.id();
        claim.resources.insert(balancer.clone());
        for frontend in &parts.frontends {
            claim.addresses.extend(frontend.address);
            let link = input.network.private_link_on(balancer, frontend.name());
            claim.resources.extend(link.filter(|it| it.is_ours).map(|it| it.resource.id.clone()));
        }
        for (rule, _) in &parts.rules {
            let it = &rule.properties;
            claim.ports.extend(Some(frontend_port(rule)).filter(|(_, port)| *port != 0));
            claim.node_ports.extend(backend_port(rule).filter(|_| it.floating_ip != Some(true)));
            // The name alone proves nothing: `egress/pool` does not own a pool `egress-pool`.
            let pool = it.pool_name();
            let is_named = |family: &Family| names::local_pool(&claim.key, *family) == pool;
            if !names::is_cluster_pool(input.settings, pool) && Family::BOTH.iter().any(is_named) {
                claim.resources.insert(names::pool_id(balancer, pool));
            }
        }
    }
    for ip in input.network.ips.tagged_with(&service.key) {
        claim.addresses.extend(ip.address);
        claim.resources.extend(Some(ip.id()).filter(|id| !is_at_home(input, id)).cloned());
    }
}

/// Adds what a Service without a claim may have besides, going by its settings and its status.
fn claim_by_clues<'a>(input: Input<'a>, it: &mut ObservedService<'a>) {
    let (network, service) = (input.network, it.service);
    it.is_claimed = !it.is_absent || service.is_leaving;
    let mut claim = it.shown_claim(input);
    // A shared frontend keeps the name of its first Service, which may be long gone.
    if it.is_absent && !service.is_leaving {
        claim.addresses = it.rules().filter_map(|(_, frontend)| frontend.address).collect();
    }
    for desired in service.versions().filter(|_| service.has_finalizer) {
        claim_ports(desired, &mut claim);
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
    // A group that is forbidden holds up only those that may have had settings which no record shows.
    let may_have_had_others = !it.parts.is_empty() && !service.was_served_with(&service.present);
    claim.has_entries = service.has_finalizer
        && (input.hides_entries_for_now()
            || (network.security_group.is_err() && may_have_had_others));
    let digest = service.recorded_digest().unwrap_or(&service.present.digest);
    claim.confirmed = (!service.reported.is_empty()).then(|| digest.into());
    migrate_format_1(input, service, &mut claim);
    it.claim = claim;
}

/// Adds what an earlier process may have left half done. A load balancer that it was writing already
/// omits what it is losing.
fn claim_unfinished<'a>(input: Input<'a>, it: &mut ObservedService<'a>, is_stored: bool) {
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
        State::Failed => !is_settled && !is_stored,
        _ => state.is_busy() && !(is_settled && is_stored),
    };
    let hiding = input.network.balancers.iter().filter(|it| it.is_ours && hides(it.state()));
    let hiding = hiding.filter(|_| service.has_finalizer);
    it.claim.resources.extend(hiding.map(|it| it.id().clone()));
    // A write for a private link service may have left its subnet Failed.
    let subnets = it.frontends().filter_map(|it| it.resource.properties.subnet.as_ref());
    let subnets: Vec<_> = subnets.filter(|_| !is_settled).map(|link| link.id.clone()).collect();
    it.claim.resources.extend(subnets);
}

/// Adds the entries on its addresses, whatever an old claim says. A denial of all ports is a neighbour's only
/// if the ledger says so: `denied` has the addresses of the claims that deny on some port.
fn claim_entries<'a>(
    input: Input<'a>,
    it: &mut ObservedService<'a>,
    denied: &HashSet<IpAddr>,
    is_stored: bool,
) {
    let (mut has_entries, mut denies) = (false, false);
    let applied = it.service.applied.as_ref();
    let has_denied = applied.is_some_and(|it| it.revision.desired.access.denies_others);
    for address in it.claim.all_addresses() {
        let Some(group) = input.network.group() else {
            has_entries |= denied.contains(&address);
            continue;
        };
        let rules = group.rules_at(address).filter(|rule| rule.is_ours);
        let is_shared =
            input.network.frontend_at(address).is_some_and(|at| at.user_besides(it.id()).is_some());
        has_entries |= rules.clone().any(|rule| !is_shared || rule.concerns(&it.claim.ports));
        denies |= rules.clone().any(|rule| match rule.ports() {
            Some(_) => rule.denies() && rule.concerns(&it.claim.ports),
            None => rule.denies_all() && (has_denied || !is_stored || !denied.contains(&address)),
        });
    }
    let has_any = !it.parts.is_empty() || it.claim.all_addresses().next().is_some();
    let mut versions = it.service.versions().filter(|_| has_any && !it.is_absent);
    it.claim.has_entries |= has_entries || versions.any(|desired| desired.access.needs_rules());
    it.claim.denies |= denies;
}

/// Claims the ports that these settings open.
pub fn claim_ports(desired: &DesiredService, claim: &mut Claim) {
    claim.ports.extend(desired.frontend_ports());
    if !desired.floating_ip || !desired.addresses.keys().all(|family| desired.floats(*family)) {
        claim.node_ports.extend(desired.node_ports());
    }
    // Upstream opens the node ports, and not the Service's, on additional addresses too.
    if !desired.floating_ip && !desired.additional_addresses.is_empty() {
        claim.ports.extend(desired.node_ports());
    }
}

/// Format 1, which the first release stored, kept two lists in conditions: the resource groups of a Service's public IPs, and its
/// addresses with a deny entry.
fn migrate_format_1(input: Input<'_>, service: &Service, claim: &mut Claim) {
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
        (claim.denies, claim.has_entries) = (true, true);
    }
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
    let lapsed: Vec<_> = it.claim.addresses.iter().copied().filter(|it| !is_held(*it)).collect();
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

/// The Services that the ledger or our load balancers name, and Kubernetes does not have. One is
/// leaving if its orphans are to be removed, or if a successor asks for its address.
pub fn absent_services(input: Input<'_>, parts: &PartsByService<'_>) -> Vec<Service> {
    let (living, ledger) = (&input.cluster.services, &input.memory.ledger);
    let on_ours = parts.iter().filter(|(_, parts)| parts.iter().any(|it| it.balancer.is_ours));
    let ids = on_ours.map(|(id, _)| id).chain(ledger.services.keys());
    let mut absent: BTreeMap<ServiceId, (Vec<&Name>, bool)> = ids
        .filter(|id| !living.contains_key(id))
        .map(|id| (id.clone(), Default::default()))
        .collect();
    for orphan in &input.memory.expired_orphans {
        let unnamed = || ServiceId::from_uid(&format!("{:x}", Md5::digest(orphan.id.as_str())));
        let (keys, is_expired) =
            absent.entry(orphan.service.clone().unwrap_or_else(unnamed)).or_default();
        keys.extend(&orphan.keys);
        *is_expired = true;
    }
    absent.retain(|id, _| !living.contains_key(id));
    let keys_in_use: HashSet<&Name> =
        living.values().filter(|_| !absent.is_empty()).map(|it| &it.key).collect();
    let service = |(id, (keys, is_expired)): (ServiceId, (Vec<&Name>, bool))| {
        let recorded = ledger.services.get(&id).map(|claim| &claim.key);
        let key = recorded.into_iter().chain(keys).find(|key| !keys_in_use.contains(key));
        let mut rules = parts.get(&id).into_iter().flatten().flat_map(|parts| &parts.rules);
        let is_leaving =
            is_expired || rules.any(|(rule, at)| has_successor(input, recorded, rule, at));
        let key = key.cloned().unwrap_or_else(|| id.as_str().into());
        Service::absent(id, key, is_leaving, input.config)
    };
    absent.into_iter().map(service).collect()
}

/// Whether a Service was made anew on the frontend of an absent one's rule. Without the ledger's
/// word for the name, it must ask for that very port of a rule that leads to our Nodes.
fn has_successor(
    input: Input<'_>,
    key: Option<&Name>,
    rule: &Rule,
    frontend: &ObservedFrontend<'_>,
) -> bool {
    let (it, port) = (&rule.properties, frontend_port(rule));
    let asks_for_port = |service: &Service| {
        names::is_cluster_pool(input.settings, it.pool_name())
            && service.asked().frontend_ports().contains(&port)
    };
    let is_pinned_to_it = |source: &AddressSource| source.pins(frontend.ip(), frontend.address);
    input.cluster.services.values().any(|service| {
        service.asked().addresses.values().any(is_pinned_to_it)
            && service.has_finalizer
            && !service.is_leaving
            && service.problem.is_none()
            && key.map_or_else(|| asks_for_port(service), |key| *key == service.key)
    })
}
