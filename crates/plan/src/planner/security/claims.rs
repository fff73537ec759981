//! What each Service wants of the security group, entry by entry. An entry is one destination of
//! one of our rules. It goes only if its address traces to us and nobody wants or keeps it.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::net::IpAddr;

use azure::Name;
use azure::model::{Rule, SecurityRule};

use super::shape::{self, Shape};
use crate::planner::built::Holding;
use crate::planner::case::{Case, Stance};
use crate::planner::frontend::Anchor;
use crate::planner::pools::Pools;
use crate::planner::target::Target;
use crate::planner::{Round, public_ip, rules};
use crate::service::{Port, Protocol};
use crate::{Family, ServiceId};

pub type Entry<'r> = (&'r Name, IpAddr);
pub type Cases<'r, 'a> = Vec<&'r Case<'a>>;
type Ports = BTreeSet<(Protocol, u16)>;

pub struct Claims<'r, 'a> {
    round: &'r Round<'a>,
    pools: &'r Pools<'a>,
    /// Our rules, by the addresses in them.
    pub entries: HashMap<IpAddr, Vec<&'r SecurityRule>>,
    pub granted: BTreeMap<Shape, BTreeMap<IpAddr, Cases<'r, 'a>>>,
    /// Entries of Services that are left as they are.
    pub kept: HashSet<Entry<'r>>,
    /// Entries that are to go, but not yet.
    pub lingering: HashSet<Entry<'r>>,
    /// Entries of a kept Service that admit more than it asks for.
    pub revoked: HashMap<Entry<'r>, &'r Case<'a>>,
    /// The Services that an address traces to.
    pub traced: HashMap<IpAddr, Cases<'r, 'a>>,
    /// The destinations of each Service that gets exactly what it asks for.
    pub exact: HashMap<&'a ServiceId, Vec<IpAddr>>,
    /// The destinations that must be restricted before a Service's new rules take traffic.
    pub guarded: HashMap<&'a ServiceId, Vec<IpAddr>>,
    pub node_addresses: HashSet<IpAddr>,
    tagged: HashMap<Name, Vec<IpAddr>>,
}

impl<'r, 'a> Claims<'r, 'a> {
    pub(super) fn new(
        round: &'r Round<'a>,
        pools: &'r Pools<'a>,
        rules: &'r [SecurityRule],
    ) -> Self {
        let mut entries: HashMap<_, Vec<_>> = HashMap::new();
        for rule in rules.iter().filter(|rule| shape::is_ours(rule)) {
            shape::addresses(rule)
                .for_each(|address| entries.entry(address).or_default().push(rule));
        }
        let mut tagged: HashMap<_, Vec<_>> = HashMap::new();
        for ip in public_ip::all_known(round) {
            for key in public_ip::bound_services(round, ip) {
                tagged.entry(key).or_default().extend(ip.properties.address());
            }
        }
        let on_nodes = round.cluster.nodes.values().flat_map(|node| node.addresses.iter().copied());
        Self {
            round,
            pools,
            node_addresses: on_nodes.filter(|address| entries.contains_key(address)).collect(),
            entries,
            granted: BTreeMap::new(),
            kept: HashSet::new(),
            lingering: HashSet::new(),
            revoked: HashMap::new(),
            traced: HashMap::new(),
            exact: HashMap::new(),
            guarded: HashMap::new(),
            tagged,
        }
    }

    pub fn add(&mut self, case: &'r Case<'a>, group: &azure::ResourceId) {
        let holds = &self.round.memory.holds;
        if case.is_kept() {
            if holds.is_deferred(case.id(), group) {
                return self.freeze(case);
            }
            let was_refused =
                case.holdings.iter().any(|it| holds.has_strike(case.id(), it.balancer.id()));
            return self.keep(case, was_refused, holds.leaves_out(case.id(), group));
        }
        for address in self.traces(case) {
            self.traced.entry(address).or_default().push(case);
        }
        let destinations = case.may_change(self.round, group).and_then(|()| match case.target() {
            Some(target) => self.destinations(case, target),
            None => Ok(Vec::new()),
        });
        let Some(destinations) = case.pass(destinations) else { return self.freeze(case) };
        self.keep_denying_while_rules_stand(case);
        if let Stance::Serve(target) = &case.stance {
            self.serve(case, target, destinations);
        }
    }

    fn serve(&mut self, case: &'r Case<'a>, target: &Target<'a>, destinations: Vec<IpAddr>) {
        let footprint = &case.service.footprint;
        let is_complete =
            !footprint.floating_ip || target.addresses().count() == target.halves.len();
        if is_complete || !footprint.access.denies_others {
            self.guarded.insert(case.id(), destinations.clone());
        }
        self.deny(case, &destinations);
        // After a refusal the load balancer goes first, or each new try would close what works.
        if !target.is_built && self.round.memory.holds.has_strike(case.id(), &target.balancer) {
            return self.keep(case, true, false);
        }
        self.allow(case, &destinations, &asked_ports(&footprint.ports, footprint.floating_ip));
        let is_elsewhere =
            case.holdings.iter().any(|holding| *holding.balancer.id() != target.balancer);
        if is_elsewhere && !target.is_built && !target.moves() {
            return self.keep(case, false, false);
        }
        self.exact.insert(case.id(), destinations);
    }

    fn destinations(
        &self,
        case: &Case<'a>,
        target: &Target<'a>,
    ) -> crate::observed::Step<Vec<IpAddr>> {
        let footprint = &case.service.footprint;
        let mut destinations = match footprint.floating_ip || !footprint.access.needs_rules() {
            true => target.addresses().collect(),
            false => self.pools.addresses(
                self.round,
                &target.balancer,
                target.halves.iter().map(|half| &half.pool),
            )?,
        };
        destinations.extend(&footprint.additional);
        Ok(destinations)
    }

    /// Leaves a Service its entries, except those that admit more than it now asks for.
    fn keep(&mut self, case: &'r Case<'a>, restore: bool, only_close: bool) {
        let access = &case.service.footprint.access;
        let mut is_too_wide = false;
        for (rule, address) in self.entries_of(case, self.built_addresses(case)) {
            if rule.properties.denies()
                || rule.properties.all_sources().all(|source| access.admits(source))
            {
                self.kept.insert((&rule.name, address));
            } else {
                self.revoked.insert((&rule.name, address), case);
                is_too_wide = true;
            }
        }
        if !(access.restricted || restore) {
            return;
        }
        let openings = self.built_openings(case);
        let is_denied = |address| {
            self.entries.get(address).into_iter().flatten().any(|rule| rule.properties.denies())
        };
        let lacks_deny = access.denies_others && !openings.keys().all(is_denied);
        for (address, ports) in openings {
            self.deny(case, &[address]);
            if (is_too_wide || lacks_deny || restore) && !only_close {
                self.allow(case, &[address], &ports);
            }
        }
    }

    /// Leaves everything of a Service for a later write.
    fn freeze(&mut self, case: &Case<'a>) {
        let addresses = self.traces(case).into_iter().chain(self.built_addresses(case)).collect();
        let entries = self.entries_of(case, addresses);
        self.lingering.extend(entries.into_iter().map(|(rule, address)| (&rule.name, address)));
    }

    /// A deny entry outlives the load-balancing rules that it guards.
    fn keep_denying_while_rules_stand(&mut self, case: &Case<'a>) {
        for holding in &case.holdings {
            let target = case.target().filter(|target| target.balancer == *holding.balancer.id());
            let is_current = |rule: &Rule| {
                target.is_some_and(|it| {
                    it.is_built || it.rules().any(|wanted| rules::same_rule(rule, wanted))
                })
            };
            for rule in holding.rules.iter().filter(|rule| !is_current(rule)) {
                let nodes = self.node_addresses.iter().copied().filter(|_| !floats(rule));
                for address in self.frontend_address(holding, rule).into_iter().chain(nodes) {
                    let denying = self
                        .entries
                        .get(&address)
                        .into_iter()
                        .flatten()
                        .filter(|it| it.properties.denies());
                    self.lingering.extend(denying.map(|it| (&it.name, address)));
                }
            }
        }
    }

    fn allow(&mut self, case: &'r Case<'a>, destinations: &[IpAddr], ports: &Ports) {
        let protocols: BTreeSet<Protocol> = ports.iter().map(|(protocol, _)| *protocol).collect();
        for (family, protocol) in Family::BOTH
            .into_iter()
            .flat_map(|family| protocols.iter().map(move |it| (family, *it)))
        {
            let of_family: Vec<IpAddr> =
                destinations.iter().copied().filter(|it| Family::of(*it) == family).collect();
            for sources in
                case.service.footprint.access.sources(family).filter(|_| !of_family.is_empty())
            {
                let ports = ports
                    .iter()
                    .filter(|(it, _)| *it == protocol)
                    .map(|(_, port)| port.to_string())
                    .collect();
                let granted = self
                    .granted
                    .entry(Shape::Allow { family, protocol, sources, ports })
                    .or_default();
                of_family
                    .iter()
                    .for_each(|address| granted.entry(*address).or_default().push(case));
            }
        }
    }

    fn deny(&mut self, case: &'r Case<'a>, destinations: &[IpAddr]) {
        for address in destinations.iter().filter(|_| case.service.footprint.access.denies_others) {
            self.granted
                .entry(Shape::Deny(Family::of(*address)))
                .or_default()
                .entry(*address)
                .or_default()
                .push(case);
        }
    }

    /// The addresses that are or were the Service's.
    fn traces(&self, case: &Case<'a>) -> BTreeSet<IpAddr> {
        let (round, service) = (self.round, case.service);
        let mut traces: BTreeSet<_> = self.frontend_addresses(case).collect();
        traces.extend(service.reported.iter().chain(&service.footprint.additional));
        traces.extend(self.tagged.get(&service.key).into_iter().flatten());
        match case.target() {
            Some(target) => traces.extend(target.addresses()),
            // The user's IP is opened while its frontend is still being built.
            None => {
                let footprint = &service.footprint;
                let pinned = public_ip::all_known(round).filter(|ip| {
                    footprint.pinned_ips.contains(&ip.id)
                        || (!footprint.pinned_addresses.is_empty()
                            && ip
                                .properties
                                .address()
                                .is_some_and(|it| footprint.pinned_addresses.contains(&it)))
                });
                let is_elsewhere = |id: &azure::ResourceId| {
                    Anchor::Ip(id.clone())
                        .holder(round)
                        .is_some_and(|(host, _)| !round.is_named_as_ours(host.id()))
                };
                let free = pinned.filter(|ip| {
                    public_ip::outside_holder(round, ip).is_none() && !is_elsewhere(&ip.id)
                });
                traces.extend(free.filter_map(|ip| ip.properties.address()));
            }
        }
        traces
    }

    fn frontend_addresses<'c>(
        &self,
        case: &'c Case<'a>,
    ) -> impl Iterator<Item = IpAddr> + use<'c, 'r, 'a> {
        let round = self.round;
        case.holdings
            .iter()
            .flat_map(|holding| &holding.seats)
            .filter_map(move |seat| public_ip::address_of(round, seat))
    }

    fn frontend_address(&self, holding: &Holding<'a>, rule: &Rule) -> Option<IpAddr> {
        public_ip::address_of(
            self.round,
            holding.balancer.seat(&rule.properties.frontend_name().into())?,
        )
    }

    /// The destinations that its traffic may have today.
    pub fn built_addresses(&self, case: &Case<'a>) -> BTreeSet<IpAddr> {
        let nodes = self.node_addresses.iter().filter(|_| may_target_nodes(case));
        self.frontend_addresses(case)
            .chain(case.service.reported.iter().chain(nodes).copied())
            .collect()
    }

    /// The destinations and ports that its built rules need.
    fn built_openings(&self, case: &Case<'a>) -> BTreeMap<IpAddr, Ports> {
        let footprint = &case.service.footprint;
        let mut openings: BTreeMap<IpAddr, Ports> = BTreeMap::new();
        for (holding, rule) in case
            .holdings
            .iter()
            .flat_map(|holding| holding.rules.iter().map(move |rule| (holding, *rule)))
        {
            let frontend = self.frontend_address(holding, rule);
            let cannot_float = frontend.is_some_and(|it| it.is_ipv6())
                && crate::planner::names::is_internal(holding.balancer.id());
            let on_frontend = if rules::takes_all_ports(rule) || cannot_float {
                footprint.floating_ip
            } else {
                floats(rule)
            };
            let ports = match if on_frontend {
                rule.properties.frontend_port
            } else {
                rule.properties.backend_port
            } {
                _ if rules::takes_all_ports(rule) => asked_ports(&footprint.ports, on_frontend),
                port => port
                    .map(|port| (Protocol::parse(&rule.properties.protocol), port))
                    .into_iter()
                    .collect(),
            };
            let pool = Name::from(rule.properties.pool_name());
            let nodes = || {
                self.pools.addresses(self.round, holding.balancer.id(), [&pool]).unwrap_or_default()
            };
            let additional =
                footprint.additional.iter().filter(|it| case.service.reported.contains(it));
            for address in if on_frontend { frontend.into_iter().collect() } else { nodes() }
                .iter()
                .chain(additional)
            {
                openings.entry(*address).or_default().extend(&ports);
            }
        }
        openings
    }

    /// The entries on `addresses` that are the Service's, as far as ports tell.
    fn entries_of(
        &self,
        case: &Case<'a>,
        addresses: BTreeSet<IpAddr>,
    ) -> Vec<(&'r SecurityRule, IpAddr)> {
        let on = |address| {
            self.entries.get(&address).into_iter().flatten().map(move |rule| (*rule, address))
        };
        addresses.into_iter().flat_map(on).filter(|(rule, _)| concerns(rule, case)).collect()
    }
}

fn floats(rule: &Rule) -> bool {
    rule.properties.floating_ip == Some(true)
}

pub fn may_target_nodes(case: &Case<'_>) -> bool {
    !case.service.footprint.floating_ip
        || case.holdings.iter().flat_map(|it| &it.rules).any(|rule| !floats(rule))
}

fn asked_ports(ports: &[Port], floating_ip: bool) -> Ports {
    ports
        .iter()
        .filter_map(|port| {
            Some((port.protocol, if floating_ip { port.number } else { port.node_port? }))
        })
        .collect()
}

/// Whether a rule touches a port that the Service asks for or has. Services that share an address differ in these.
pub fn concerns(rule: &SecurityRule, case: &Case<'_>) -> bool {
    let asked = case
        .service
        .footprint
        .ports
        .iter()
        .map(|port| (port.protocol, [Some(port.number), port.node_port]));
    let built = case.holdings.iter().flat_map(|holding| &holding.rules).map(|it| &it.properties);
    let built =
        built.map(|it| (Protocol::parse(&it.protocol), [it.frontend_port, it.backend_port]));
    let protocol = Protocol::parse(&rule.properties.protocol);
    let is_listed =
        |port: u16| rule.properties.all_ports().any(|listed| listed.parse() == Ok(port));
    rule.properties.denies()
        || case
            .holdings
            .iter()
            .flat_map(|holding| &holding.rules)
            .any(|it| rules::takes_all_ports(it))
        || asked
            .chain(built)
            .any(|(it, ports)| it == protocol && ports.into_iter().flatten().any(is_listed))
}
