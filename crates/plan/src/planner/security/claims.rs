//! What each Service wants of the security group, entry by entry. An entry is one destination of
//! one of our rules. It goes only if its address traces to us and nobody wants or keeps it.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::net::IpAddr;

use azure::model::{Rule, SecurityRule};
use azure::{Kind, Name, ResourceId};

use super::shape::{self, Form, Shape};
use crate::observed::{Setback, Step};
use crate::planner::built::Holding;
use crate::planner::case::{Case, Stance};
use crate::planner::pools::{self, Pools};
use crate::planner::target::Target;
use crate::planner::{Round, names, public_ip, rules};
use crate::service::{Port, Protocol};
use crate::{Family, ServiceId};

pub type Entry<'r> = (&'r Name, IpAddr);
pub type Cases<'r, 'a> = Vec<&'r Case<'a>>;
type Ports = BTreeSet<(Protocol, u16)>;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Keeping {
    AsItIs,
    /// Reopen what was closed for a change that the load balancer then refused.
    Restore,
    /// Azure refused its new entries, so it gets none.
    OnlyClose,
    /// Even what admits too much stays, since someone wants their edit to stand.
    Untouched,
}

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

    /// Addresses whose entries stay until their Service is rebuilt.
    pub held: HashSet<IpAddr>,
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

            held: HashSet::new(),
            revoked: HashMap::new(),
            traced: HashMap::new(),
            exact: HashMap::new(),
            guarded: HashMap::new(),
            tagged,
        }
    }

    pub fn add(&mut self, case: &'r Case<'a>, group: &ResourceId) {
        let holds = &self.round.memory.holds;
        if case.is_kept() {
            if holds.is_deferred(case.id(), group) {
                return self.freeze(case);
            }
            let was_refused =
                case.holdings.iter().any(|it| holds.has_strike(case.id(), it.balancer.id()));
            let mode = match () {
                () if case.is_paused => Keeping::Untouched,
                () if holds.leaves_out(case.id(), group) => Keeping::OnlyClose,
                () if was_refused => Keeping::Restore,
                () => Keeping::AsItIs,
            };
            return self.keep(case, &BTreeSet::new(), mode);
        }
        for address in self.traces(case) {
            self.traced.entry(address).or_default().push(case);
        }
        let destinations = case.may_change(self.round, group).and_then(|()| match case.target() {
            Some(target) => self.destinations(case, target),
            None => Ok(Vec::new()),
        });
        let is_unreadable =
            matches!(destinations, Err(Setback::Refuse(_))) && !holds.leaves_out(case.id(), group);
        let Some(destinations) = case.pass(destinations) else {
            self.freeze(case);
            if is_unreadable {
                self.keep(case, &BTreeSet::new(), Keeping::OnlyClose);
            }
            return;
        };
        self.keep_denying_while_rules_stand(case);
        if let Stance::Serve(target) = &case.stance {
            self.serve(case, target, destinations);
        }
    }

    /// Leaves the entries of rules whose Service is gone, though a living one has the same address.
    pub fn keep_for_orphans(&mut self, cases: &[Case<'a>]) {
        let round = self.round;
        let known: HashSet<&ServiceId> = cases.iter().map(Case::id).collect();
        let is_orphan =
            |rule: &&Rule| ServiceId::in_name(&rule.name).is_some_and(|it| !known.contains(&it));
        for balancer in round.balancers.iter().filter(|it| round.is_named_as_ours(it.id())) {
            for built in balancer.resource.properties.rules.iter().filter(is_orphan) {
                let it = &built.properties;
                let seat = balancer.seat(&it.frontend_name().into());
                let frontend = seat.and_then(|seat| public_ip::address_of(round, seat));
                let nodes = self.node_addresses.iter().filter(|_| !floats(built));
                for address in frontend.iter().chain(nodes) {
                    // Its node port may have gone to a Service that admits less.
                    let is_its = |rule: &&&SecurityRule| {
                        rule.properties.denies()
                            || (opens(
                                rule,
                                Protocol::parse(&it.protocol),
                                [it.frontend_port, it.backend_port],
                            ) && (frontend == Some(*address)
                                || !cases
                                    .iter()
                                    .any(|case| may_target_nodes(case) && concerns(rule, case))))
                    };
                    let entries = self.entries.get(address).into_iter().flatten().filter(is_its);
                    self.kept.extend(entries.map(|rule| (&rule.name, *address)));
                }
            }
        }
    }

    /// Grants each port by itself.
    pub fn split_by_port(&mut self) {
        for (shape, wanted) in std::mem::take(&mut self.granted) {
            for part in shape.parts() {
                let granted = self.granted.entry(part).or_default();
                for (address, cases) in &wanted {
                    granted.entry(*address).or_default().extend(cases);
                }
            }
        }
    }

    /// Whether an entry that nobody is granted is about to be removed.
    pub fn is_going(&self, rule: &SecurityRule, address: IpAddr) -> bool {
        let entry = (&rule.name, address);
        (self.traced.contains_key(&address) || self.is_machine(address))
            && !self.kept.contains(&entry)
            && !self.lingering.contains(&entry)
    }

    pub fn is_machine(&self, address: IpAddr) -> bool {
        self.node_addresses.contains(&address)
            || self.round.memory.departed_addresses.contains_key(&address)
    }

    fn serve(&mut self, case: &'r Case<'a>, target: &Target<'a>, destinations: Vec<IpAddr>) {
        let footprint = &case.service.footprint;
        let is_complete =
            !footprint.floating_ip || target.addresses().count() == target.halves.len();
        // A new private address has no entries, but a public one may have any from its past.
        if is_complete || (target.spec.internal && !footprint.access.denies_others) {
            self.guarded.insert(case.id(), destinations.clone());
        }
        self.deny(case, &destinations);
        let sources = |family| footprint.access.sources(family).collect();
        self.allow(
            case,
            sources,
            &destinations,
            &asked_ports(&footprint.ports, footprint.floating_ip),
        );
        if target.is_built || target.moves() {
            self.exact.insert(case.id(), destinations);
            return;
        }
        self.held.extend(case.addresses(self.round));
        // What is built stays open until its replacement is, except an address that must go first.
        let displaced = target.halves.iter().flat_map(|half| &half.frontend.displaces);
        let mut given_up =
            displaced.clone().filter_map(|seat| public_ip::given_up(self.round, seat));
        // After a refusal all else stays open, or each new try would interrupt the Service.
        if self.round.memory.holds.has_strike(case.id(), &target.balancer)
            && given_up.all(|it| destinations.contains(&it))
        {
            return self.keep(case, &BTreeSet::new(), Keeping::Restore);
        }
        let displaced = displaced.filter_map(|seat| public_ip::address_of(self.round, seat));
        let going: BTreeSet<_> = displaced.filter(|it| !destinations.contains(it)).collect();
        self.keep(case, &going, Keeping::AsItIs);
        if !going.is_empty() {
            self.exact.insert(case.id(), destinations);
        }
    }

    fn destinations(&self, case: &Case<'a>, target: &Target<'a>) -> Step<Vec<IpAddr>> {
        let footprint = &case.service.footprint;
        // Like upstream, it opens the Nodes in the other family's pool too.
        let pools = Family::BOTH
            .map(|family| pools::name_for(self.round, case.service, target.spec, family));
        let mut destinations = match footprint.floating_ip || !footprint.access.needs_rules() {
            true => target.addresses().collect(),
            false => self.pools.addresses(self.round, &target.balancer, &pools)?,
        };
        destinations.extend(&footprint.additional);
        Ok(destinations)
    }

    /// Leaves a Service the entries of its built rules, except those that admit more than it now asks for.
    fn keep(&mut self, case: &'r Case<'a>, except: &BTreeSet<IpAddr>, mode: Keeping) {
        let access = &case.service.footprint.access;
        let mut is_too_wide = false;
        let mut covered = HashSet::new();
        let mut kept_sources = BTreeSet::new();
        let left = self.left_addresses(case);
        for (rule, address) in self.entries_of(case, &self.built_addresses(case) - except) {
            let (family, entry) = (Family::of(address), (&rule.name, address));
            if rule.properties.denies() {
                self.kept.extend((!left.contains(&address)).then_some(entry));
            } else if !rule.properties.all_sources().all(|source| access.admits(source, family)) {
                if mode == Keeping::Untouched {
                    self.kept.insert(entry);
                    covered.insert(address);
                } else {
                    self.revoked.insert(entry, case);
                    is_too_wide = true;
                }
            } else if carries(rule, case) {
                self.kept.insert(entry);
                covered.insert(address);
                let sources: BTreeSet<_> =
                    rule.properties.all_sources().map(str::to_owned).collect();
                kept_sources.insert((family, Vec::from_iter(sources)));
            } else if mode == Keeping::Untouched
                // In a plain rule this port would have stayed with the others.
                || (Form::of(rule) == Form::Part && is_for_port_without_rule(rule, case))
            {
                self.kept.insert(entry);
            }
        }
        let mut openings = self.built_openings(case);
        openings.retain(|address, _| !except.contains(address));
        let own: Vec<_> = case.addresses(self.round).collect();
        let is_own =
            |it: &IpAddr| own.contains(it) || case.service.footprint.additional.contains(it);
        let on_nodes: HashSet<_> = openings.keys().copied().filter(|it| !is_own(it)).collect();
        let is_denied = |address| {
            self.entries.get(address).into_iter().flatten().any(|rule| rule.properties.denies())
        };
        // A deny rule that is meant for its own address would close the Nodes to everyone else.
        let may_deny = |address: &IpAddr| {
            mode != Keeping::Untouched
                && (!case.service.footprint.floating_ip || !on_nodes.contains(address))
        };
        let lacks_deny =
            access.denies_others && !openings.keys().filter(|it| may_deny(it)).all(is_denied);
        for (address, ports) in openings {
            if may_deny(&address) {
                self.deny(case, &[address]);
            }
            if mode == Keeping::OnlyClose {
                continue;
            }
            if is_too_wide
                || lacks_deny
                || (mode == Keeping::Restore && !covered.contains(&address))
            {
                self.allow(case, |family| access.sources(family).collect(), &[address], &ports);
            } else if !covered.contains(&address) && may_target_nodes(case) {
                // A new Node gets what the others have, which may be less than is asked for.
                let as_before = |family| {
                    kept_sources
                        .iter()
                        .filter(|(it, _)| *it == family)
                        .map(|(_, sources)| sources.clone())
                        .collect()
                };
                self.allow(case, as_before, &[address], &ports);
            }
        }
    }

    /// The addresses that it once had, and on which it has no rule and is not about to get one.
    fn left_addresses(&self, case: &Case<'a>) -> BTreeSet<IpAddr> {
        if case.is_paused || case.pending.iter().any(|id| id.is(Kind::LOAD_BALANCER)) {
            return BTreeSet::new();
        }
        let present =
            case.addresses(self.round).chain(case.service.footprint.additional.iter().copied());
        &case.former_addresses(self.round).collect() - &present.collect::<BTreeSet<_>>()
    }

    /// Leaves everything of a Service for a later write.
    fn freeze(&mut self, case: &Case<'a>) {
        let addresses = self.traces(case).into_iter().chain(self.built_addresses(case)).collect();
        let entries = self.entries_of(case, addresses);
        self.lingering.extend(entries.into_iter().map(|(rule, address)| (&rule.name, address)));
    }

    /// A deny entry outlives the load-balancing rules that it guards, those under way included.
    fn keep_denying_while_rules_stand(&mut self, case: &Case<'a>) {
        let round = self.round;
        let is_changing = case.pending.iter().any(|id| id.is(Kind::LOAD_BALANCER))
            || round
                .balancers
                .iter()
                .any(|it| it.state().is_busy() && round.is_named_as_ours(it.id()));
        let is_outdated = |holding: &&Holding<'a>| {
            !case.target().is_some_and(|it| it.is_built && it.balancer == *holding.balancer.id())
        };
        let mut guarded = if is_changing { self.traces(case) } else { BTreeSet::new() };
        let mut on_nodes = is_changing && may_target_nodes(case);
        for holding in case.holdings.iter().filter(is_outdated) {
            guarded.extend(
                holding.rules.iter().filter_map(|rule| self.frontend_address(holding, rule)),
            );
            on_nodes |= !holding.rules.iter().all(|rule| floats(rule));
        }
        for address in guarded.iter().chain(self.node_addresses.iter().filter(|_| on_nodes)) {
            let denying =
                self.entries.get(address).into_iter().flatten().filter(|it| it.properties.denies());
            self.lingering.extend(denying.map(|it| (&it.name, *address)));
        }
    }

    /// `sources` gives those of each rule in a family.
    fn allow(
        &mut self,
        case: &'r Case<'a>,
        sources: impl Fn(Family) -> Vec<Vec<String>>,
        destinations: &[IpAddr],
        ports: &Ports,
    ) {
        let protocols: BTreeSet<Protocol> = ports.iter().map(|(protocol, _)| *protocol).collect();
        for (family, protocol) in Family::BOTH
            .into_iter()
            .flat_map(|family| protocols.iter().map(move |it| (family, *it)))
        {
            let of_family: Vec<IpAddr> =
                destinations.iter().copied().filter(|it| Family::of(*it) == family).collect();
            for sources in sources(family).into_iter().filter(|_| !of_family.is_empty()) {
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
        let mut traces: BTreeSet<_> = case.addresses(self.round).collect();
        traces.extend(case.former_addresses(self.round));
        traces.extend(&case.service.footprint.additional);
        traces.extend(self.tagged.get(&case.service.key).into_iter().flatten());
        traces
    }

    /// Whether an entry on one of its traces is the Service's to remove. An additional IP is named, not
    /// owned, so there only the entries count that the Service could have made.
    pub fn may_remove(&self, case: &Case<'a>, rule: &SecurityRule, address: IpAddr) -> bool {
        let remembered = self.round.memory.addresses.get(case.id()).into_iter().flatten();
        let tagged = self.tagged.get(&case.service.key).into_iter().flatten();
        let owned: Vec<IpAddr> =
            case.addresses(self.round).chain(remembered.chain(tagged).copied()).collect();
        let nodes = self.node_addresses.iter().filter(|_| may_target_nodes(case));
        let mut own_rules =
            owned.iter().chain(nodes).filter_map(|it| self.entries.get(it)).flatten();
        let digest = |rule: &SecurityRule| rule.name.rsplit('_').next().map(Name::from);
        owned.contains(&address)
            || concerns(rule, case)
            || own_rules.any(|own| digest(own) == digest(rule))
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
        case.addresses(self.round)
            .chain(case.former_addresses(self.round))
            .chain(nodes.copied())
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
                && names::is_internal(holding.balancer.id());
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

/// Whether a rule is for a port that the Service has built. Services on one address differ in these.
fn carries(rule: &SecurityRule, case: &Case<'_>) -> bool {
    case.holdings.iter().flat_map(|holding| &holding.rules).any(|built| {
        let it = &built.properties;
        rules::takes_all_ports(built)
            || opens(rule, Protocol::parse(&it.protocol), [it.frontend_port, it.backend_port])
    })
}

/// The same for a port that it has or asks for. A deny rule is for every port.
pub fn concerns(rule: &SecurityRule, case: &Case<'_>) -> bool {
    rule.properties.denies()
        || carries(rule, case)
        || opens_any(rule, &case.service.footprint.ports)
}

fn is_for_port_without_rule(rule: &SecurityRule, case: &Case<'_>) -> bool {
    !case.holdings.is_empty() && opens_any(rule, &case.service.footprint.ports_without_rule)
}

fn opens_any(rule: &SecurityRule, ports: &[Port]) -> bool {
    ports.iter().any(|port| opens(rule, port.protocol, [Some(port.number), port.node_port]))
}

fn opens(rule: &SecurityRule, protocol: Protocol, ports: [Option<u16>; 2]) -> bool {
    let is_listed =
        |port: u16| rule.properties.all_ports().any(|listed| listed.parse() == Ok(port));
    Protocol::parse(&rule.properties.protocol) == protocol
        && ports.into_iter().flatten().any(is_listed)
}
