//! Our entries in the security group: a function of the flows that Services ask for, and of those
//! that their old rules may still carry.
//!
//! Each port of an address has one Service that decides its sources: the one that asks for it, or
//! else the one that keeps it. What nobody decides for is closed.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use azure::Name;
use azure::model::State;
use foldhash::HashSet;
use reconcile::{Blocked, Family};

use super::legacy_rules::{self, LegacyChanges};
use super::ownership::Ownership;
use crate::adopt::{backend_port, destination};
use crate::advance::{Keeps, Progress};
use crate::assign::{Assignment, Intent};
use crate::input::Input;
use crate::observe::{ObservedGroup, ObservedRule, admits_more_than};
use crate::parse::{Access, Ports, Protocol};
use crate::pools::{Fill, Pools, Standing};
use crate::security_rule::{Form, Shape, Verdict};

pub struct RenderedGroup<'a> {
    pub entries: BTreeMap<Shape, BTreeSet<IpAddr>>,
    /// For each observed rule, the addresses that stay as they are: others', and those of a rule edited by hand.
    pub untouched: Vec<BTreeSet<IpAddr>>,
    /// The Services that lack an entry, each with whether that can be drift. A new Node is none.
    pub lacking: BTreeMap<usize, bool>,
    /// What each Service that has no settings to go by admits on the Nodes, for its claim.
    pub admitted: BTreeMap<usize, Option<Access>>,
    /// The Services whose only entries on the Nodes are on machines that have left.
    pub losing_last_node: BTreeSet<usize>,
    /// The rules that a paused Service leaves as someone has edited them, so that their names are taken.
    pub left_edited: BTreeSet<&'a Name>,
    pub legacy: LegacyChanges<'a>,
    pub ownership: Ownership<'a>,
}

/// How far a Service's entries follow what it asks for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Say {
    /// They stay even where they admit too much.
    Frozen,
    /// They are closed where they admit too much, and nothing is opened.
    Closes,
    Full,
}

pub fn render<'a>(
    input: Input<'a>,
    group: &'a ObservedGroup<'a>,
    services: &'a [Assignment<'a>],
    progress: &'a [Progress<'a>],
    pools: &'a Pools<'a>,
) -> RenderedGroup<'a> {
    let has_failed = group.state() == State::Failed;
    let role = |(service, progress): (&Assignment<'a>, &Progress<'a>)| {
        match (input.admit(service.id(), group.id()), &service.intent) {
            (_, Intent::Pause) => (Say::Frozen, Keeps::Everything),
            (Ok(()), _) if service.service().is_leaving => (Say::Closes, progress.keeps),
            (Ok(()), _) => (Say::Full, progress.keeps),
            // What a failed write left in the group has to come out again.
            (Err(_), Intent::Withdraw) if has_failed => (Say::Closes, Keeps::Denials),
            (Err(_), Intent::Serve(_)) if has_failed => (Say::Full, progress.keeps),
            (Err(Blocked::Wait(_)), _) => (Say::Frozen, Keeps::Everything),
            (Err(Blocked::Refuse(_)), _) => (Say::Closes, Keeps::Everything),
        }
    };
    let mut it = Renderer {
        input,
        group,
        services,
        progress,
        pools,
        roles: services.iter().zip(progress).map(role).collect(),
        open_by_default: HashSet::default(),
        may_hide_rules: input.network.balancers.iter().any(|it| match it.state() {
            State::Failed => services.iter().any(|service| service.depends_on(input, it.id())),
            state => it.is_ours && state.is_busy(),
        }),
        rendered: RenderedGroup {
            entries: BTreeMap::new(),
            untouched: Vec::new(),
            lacking: BTreeMap::new(),
            admitted: BTreeMap::new(),
            losing_last_node: BTreeSet::new(),
            left_edited: BTreeSet::new(),
            legacy: legacy_rules::render(input, group, services, progress),
            ownership: Ownership::new(input, services, &pools.addresses),
        },
    };
    it.open_by_default = it.find_open_by_default();
    (0..services.len()).for_each(|service| it.grant_asked(service));
    for rule in &group.rules {
        let untouched = it.keep(rule);
        it.rendered.untouched.push(untouched);
    }
    for (service, assignment) in services.iter().enumerate() {
        it.guard_old_rules(service);
        if it.loses_last_node(assignment) {
            it.rendered.losing_last_node.insert(service);
        }
        it.reopen_nodes(service);
    }
    it.rendered
}

pub(super) struct Renderer<'a> {
    pub input: Input<'a>,
    pub group: &'a ObservedGroup<'a>,
    pub services: &'a [Assignment<'a>],
    progress: &'a [Progress<'a>],
    pub pools: &'a Pools<'a>,
    pub roles: Vec<(Say, Keeps)>,
    /// The addresses on which a Service relies on Azure's default rules, which a deny-all entry would override.
    open_by_default: HashSet<IpAddr>,
    /// A load balancer that is being written, or has failed, omits the rules that it is losing.
    may_hide_rules: bool,
    pub rendered: RenderedGroup<'a>,
}

impl<'a> Renderer<'a> {
    fn find_open_by_default(&self) -> HashSet<IpAddr> {
        let mut addresses = HashSet::default();
        for (service, (_, keeps)) in self.services.iter().zip(&self.roles) {
            let is_open = |access: &Access| !access.needs_rules();
            if let Some(target) = service.target().filter(|it| is_open(&it.desired().access)) {
                addresses.extend(target.held_addresses());
            }
            let applied = service.service().applied.as_ref().map(|it| &*it.revision.desired);
            let was_open = is_open(&applied.unwrap_or(service.service().asked()).access);
            let may_stand = *keeps == Keeps::Everything && !service.observed.is_absent;
            // One that only waits for a read counts as it did before, with or without a rule.
            addresses.extend(service.service().reported.iter().filter(|_| may_stand && was_open));
            for (rule, frontend) in service.observed.rules().filter(|_| may_stand) {
                let ports = service.observed.backend_ports(rule);
                let floats = rule.properties.floating_ip == Some(true) && frontend.ip().is_none();
                let is_open = |at: &_| was_open || (floats && !self.has_entry(Some(*at), &ports));
                addresses.extend(frontend.address.filter(is_open));
            }
        }
        addresses
    }

    /// Whether an entry concerns these ports of the address. `None` stands for every Node, since a pool's
    /// members may all have changed.
    fn has_entry(&self, address: Option<IpAddr>, ports: &Ports) -> bool {
        let is_on_a_node = |rule: &ObservedRule<'_>| {
            rule.addresses.iter().any(|it| self.rendered.ownership.is_node(*it))
        };
        match address {
            Some(address) => self.group.rules_at(address).any(|it| it.concerns(ports)),
            None => self.group.rules.iter().any(|it| it.concerns(ports) && is_on_a_node(it)),
        }
    }

    /// Upstream denies every port of any address, and such an entry stays. The other ports of an additional
    /// address are its owner's, so we add none there.
    fn may_deny_every_port(&self, address: IpAddr) -> bool {
        let mut claimers = self.rendered.ownership.at_address(address);
        !self.open_by_default.contains(&address)
            && (claimers.any(|(_, it)| it.claim.addresses.contains(&address))
                || self.group.rules_at(address).any(ObservedRule::denies_all))
    }

    pub(super) fn grant(
        &mut self,
        service: usize,
        shape: &Shape,
        addresses: impl IntoIterator<Item = IpAddr>,
    ) {
        let (mut all, mut whole, mut lacks) = (Vec::new(), Vec::new(), None);
        let is_granted =
            |it: &IpAddr| Family::of(*it) == shape.family && !self.gives_way(service, *it);
        for address in addresses.into_iter().filter(is_granted) {
            let is_node = self.rendered.ownership.is_node(address);
            let is_whole =
                shape.verdict == Verdict::Deny && !is_node && self.may_deny_every_port(address);
            if is_whole {
                whole.push(address)
            } else {
                all.push(address)
            }
            if !self.group.has(shape, address) {
                lacks = Some(lacks == Some(true) || !is_node);
            }
        }
        if let Some(is_drift) = lacks {
            let has_any = || {
                self.group.rules.iter().filter_map(|it| it.shape.as_ref()).any(|it| {
                    it.family == shape.family
                        && shape.ports.iter().any(|port| it.covers(shape, *port))
                })
            };
            let mut pools = self.pools.all.values().filter(|pool| pool.users.contains(&service));
            let mut was_open = || pools.any(|pool| pool.fill == Fill::Confirmed);
            *self.rendered.lacking.entry(service).or_default() |=
                is_drift || (!has_any() && was_open());
        }
        let entries = &mut self.rendered.entries;
        if !whole.is_empty() {
            entries.entry(Shape::deny_all(shape.family)).or_default().extend(whole);
        }
        match entries.get_mut(shape) {
            Some(granted) => granted.extend(all),
            None => entries
                .extend((!all.is_empty()).then(|| (shape.clone(), all.into_iter().collect()))),
        }
    }

    /// A Service that only names an address must not keep its holders from closing and releasing it.
    fn gives_way(&self, service: usize, address: IpAddr) -> bool {
        let claim = &self.services[service].claim;
        let is_done = |(position, it): (usize, &Assignment<'_>)| {
            self.progress[position].is_retiring
                && it.target().is_none_or(|target| target.held_addresses().all(|it| it != address))
        };
        let holders = || {
            self.rendered
                .ownership
                .at_address(address)
                .filter(|(_, it)| it.claim.addresses.contains(&address))
        };
        claim.additional_addresses.contains(&address)
            && !claim.addresses.contains(&address)
            && holders().next().is_some()
            && holders().all(is_done)
    }

    fn grant_asked(&mut self, service: usize) {
        let say = self.roles[service].0;
        for flow in &self.progress[service].flows {
            for shape in &flow.shapes {
                if say == Say::Full || (say == Say::Closes && shape.is_guard()) {
                    self.grant(service, shape, flow.addresses.iter().copied());
                } else if !flow.entries().all(|(shape, address)| self.group.has(shape, address)) {
                    self.rendered.lacking.entry(service).or_default();
                }
            }
        }
    }

    /// The Service that keeps one port of an address, unless a Service asks for that port.
    pub(super) fn keeper(
        &self,
        address: IpAddr,
        port: (Protocol, u16),
        is_guard: bool,
    ) -> Option<usize> {
        let is_node = self.rendered.ownership.is_node(address);
        let claimers = self.rendered.ownership.at_port(address, port);
        let asks = |(service, _): (usize, _)| {
            let mut flows =
                self.progress[service].flows.iter().filter(|flow| flow.ports.contains(&port));
            self.roles[service].0 == Say::Full && flows.any(|it| it.addresses.contains(&address))
        };
        if claimers.clone().any(asks) {
            return None;
        }
        let has_the_rule = |it: &Assignment<'_>| {
            it.observed.rules().any(|(rule, frontend)| {
                backend_port(rule).is_none_or(|it| it == port)
                    && destination(rule, frontend) == Some((!is_node).then_some(address))
            })
        };
        let may_have_the_rule =
            |it: &Assignment<'_>| it.observed.rules_known.is_err() || has_the_rule(it);
        let keeps = |(service, it): &(usize, &Assignment<'_>)| {
            let is_additional = it.claim.additional_addresses.contains(&address);
            let has_rule = || {
                it.observed.rules().any(|(rule, frontend)| {
                    // An internal IPv6 rule never floats, and upstream opens its frontend all the same.
                    let floats = rule.properties.floating_ip == Some(true)
                        || (address.is_ipv6() && frontend.ip().is_none());
                    // A denial serves only the ports that have a rule, or that are meant to have none.
                    let is_for_port = !is_guard
                        || backend_port(rule).is_none_or(|it| it == port)
                        || it.service().asked().ports_without_rule.contains(&port.1);
                    // A frontend whose public IP cannot be read may have any address.
                    is_node
                        || is_additional
                        || (floats
                            && is_for_port
                            && frontend.address.is_none_or(|it| it == address))
                })
            };
            let keeps = self.roles[*service].1;
            // Where no settings are known, the entries are left to the rules, and close without them.
            let is_left_to_rules =
                it.observed.is_absent || (matches!(it.intent, Intent::Keep) && it.is_refused());
            (keeps == Keeps::Everything || (keeps == Keeps::Denials && is_guard))
                && (!is_node
                    || it.service().asked().has_node_port(port)
                    || (is_guard && may_have_the_rule(it)))
                && (!is_left_to_rules || it.observed.rules_known.is_err() || has_rule())
        };
        let keepers: Vec<_> = claimers.filter(keeps).collect();
        let rightful = keepers.iter().find(|(_, it)| keepers.len() > 1 && has_the_rule(it));
        rightful.or(keepers.first()).map(|(service, _)| *service)
    }

    /// Renders what stays of an observed rule. Returns the addresses that stay in it as they are.
    fn keep(&mut self, rule: &'a ObservedRule<'a>) -> BTreeSet<IpAddr> {
        let granted = rule
            .shape
            .as_ref()
            .filter(|_| rule.is_as_written)
            .and_then(|it| self.rendered.entries.get(it));
        let (mut untouched, mut kept) =
            (BTreeSet::new(), BTreeMap::<(usize, Ports), Vec<IpAddr>>::new());
        let is_guard = rule.is_guard();
        for &address in
            rule.addresses.iter().filter(|it| !granted.is_some_and(|all| all.contains(it)))
        {
            let ownership = &self.rendered.ownership;
            if !rule.is_ours || !ownership.owns(rule, address) {
                untouched.insert(address);
                continue;
            }
            let is_node = ownership.is_node(address);
            let is_at_least = |standing| self.pools.addresses.is_at_least(address, standing);
            // Nobody looks after the pool of a Service that is gone or going, nor that of a rule which is still being
            // written, so any Node may be in it.
            let is_unwatched = || {
                let mut claimers = rule
                    .ports()
                    .into_iter()
                    .flatten()
                    .flat_map(|it| ownership.at_port(address, it));
                claimers.any(|(_, it)| {
                    let has_rules_coming =
                        it.observed.pending.iter().any(|id| id.is(azure::Kind::LOAD_BALANCER));
                    it.observed.is_absent || it.service().is_leaving || has_rules_coming
                })
            };
            let is_needed = is_at_least(Standing::Backend)
                || (is_guard && (is_at_least(Standing::Leaving) || is_unwatched()));
            if is_node && (rule.denies_all() || !is_needed) {
                continue;
            }
            let (ports, mut by_keeper) =
                (self.ports_of(rule, address), BTreeMap::<_, Ports>::new());
            // Without the ledger no claim names a hidden rule.
            let is_unclaimed = |port: &_| ownership.at_port(address, *port).next().is_none();
            let network = self.input.network;
            let is_unsettled = || {
                network
                    .frontend_at(address)
                    .and_then(|it| network.balancer(it.balancer))
                    .is_some_and(|it| it.state() != State::Succeeded)
            };
            if is_guard
                && self.may_hide_rules
                && (ports.iter().any(is_unclaimed) || (rule.denies_all() && is_unsettled()))
            {
                untouched.insert(address);
                continue;
            }
            for port in ports {
                let keeper = self.keeper(address, port, is_guard);
                // A stale claim may not know its denial, and a rule that is going loses nothing by a neighbour's.
                let may_deny = |it: &usize| {
                    self.services[*it].claim.denies || self.roles[*it].1 == Keeps::Denials
                };
                let keeper = keeper.filter(|it| !rule.denies_all() || may_deny(it));
                if let Some(keeper) = keeper {
                    by_keeper.entry(keeper).or_default().insert(port);
                }
            }
            by_keeper.into_iter().for_each(|key| kept.entry(key).or_default().push(address));
        }
        for ((service, ports), addresses) in kept {
            untouched.extend(self.keep_for(service, rule, &ports, addresses));
        }
        untouched
    }

    /// The ports of an address that a rule may be for.
    fn ports_of(&self, rule: &ObservedRule<'_>, address: IpAddr) -> Ports {
        let claimed = || {
            let on_nodes =
                self.services.iter().filter(|_| self.rendered.ownership.is_node(address));
            let at_address =
                self.rendered.ownership.at_address(address).flat_map(|(_, it)| &it.claim.ports);
            at_address.chain(on_nodes.flat_map(|it| &it.claim.node_ports)).copied().collect()
        };
        rule.ports().map_or_else(claimed, Iterator::collect)
    }

    /// Keeps a rule's entries for one Service, narrowed by its present restrictions. Returns those that stay as they are.
    fn keep_for(
        &mut self,
        service: usize,
        rule: &ObservedRule<'a>,
        ports: &Ports,
        mut addresses: Vec<IpAddr>,
    ) -> Vec<IpAddr> {
        let (it, say) = (&self.services[service], self.roles[service].0);
        let present = &it.limit(self.input);
        let Some(family) = addresses.first().map(|address| Family::of(*address)) else {
            return addresses;
        };
        let is_too_wide = say > Say::Frozen && admits_more_than(rule.resource, present, family);
        let narrowed = |ports: &Ports| {
            let admitted = Access::of_rule(rule.resource.properties.all_sources());
            Shape::allowing(&admitted.narrowed_by(present), family, ports)
        };
        let stays_edited = !rule.is_as_written && !is_too_wide;
        let shapes = |ports: &Ports| match &rule.shape {
            _ if is_too_wide && say < Say::Full => Vec::new(),
            // Only its name tells what a rule admitted before someone edited it.
            _ if is_too_wide && !rule.is_as_written => {
                let listed = rule.ports().into_iter().flatten().collect();
                let is_its = |access: &&Access| {
                    let shapes = Shape::allowing(access, family, &listed);
                    shapes.iter().any(|it| it.name(Form::of(rule.resource)) == rule.resource.name)
                };
                let was = it.service().versions().map(|it| &it.access).find(is_its);
                was.map_or(Vec::new(), |it| {
                    Shape::allowing(&it.narrowed_by(present), family, ports)
                })
            }
            Some(_) if rule.denies() => Shape::for_ports(&Verdict::Deny, family, ports),
            Some(_) if is_too_wide || (stays_edited && !rule.is_guard()) => narrowed(ports),
            Some(shape) => Shape::for_ports(&shape.verdict, family, ports),
            None => Vec::new(),
        };
        // A new Node gets what the others have, but of an edit by hand only what the Service admits.
        let is_on_nodes =
            addresses.iter().any(|it| self.pools.addresses.is_at_least(*it, Standing::Backend));
        let may_open = !it.service().is_leaving
            && !it.observed.is_absent
            && self.input.admit(it.id(), self.group.id()).is_ok();
        let untouched = if stays_edited { std::mem::take(&mut addresses) } else { Vec::new() };
        if stays_edited && is_on_nodes && say == Say::Frozen {
            self.rendered.left_edited.insert(&rule.resource.name);
        }
        let mut kept = vec![(ports.clone(), addresses)];
        if is_on_nodes && (may_open || shapes(ports).iter().all(Shape::is_guard)) {
            let is_edited_twin = |it: &ObservedRule<'_>| {
                !it.is_as_written
                    && (it.denies(), it.is_guard()) == (rule.denies(), rule.is_guard())
                    && it.concerns(ports)
            };
            let mut others = self.nodes_behind(it);
            others.retain(|it| {
                !rule.addresses.contains(it) && !self.group.rules_at(*it).any(is_edited_twin)
            });
            kept.extend(self.kept_by(service, others, ports, rule.is_guard()));
        }
        for (ports, addresses) in kept {
            for shape in shapes(&ports) {
                self.grant(service, &shape, addresses.iter().copied());
            }
        }
        untouched
    }

    /// Sorts addresses by which of these ports the Service keeps there. A node port may have passed to
    /// another Service on some Nodes only, so no Node can stand for the rest.
    pub(super) fn kept_by(
        &self,
        service: usize,
        addresses: Vec<IpAddr>,
        ports: &Ports,
        is_guard: bool,
    ) -> BTreeMap<Ports, Vec<IpAddr>> {
        let mut all = BTreeMap::<Ports, Vec<_>>::new();
        for address in addresses {
            let is_kept = |port: &_| self.keeper(address, *port, is_guard) == Some(service);
            all.entry(ports.iter().copied().filter(is_kept).collect()).or_default().push(address);
        }
        all
    }

    /// A Service that denies other sources does so also where its old rules still take traffic.
    fn guard_old_rules(&mut self, service: usize) {
        let (it, (say, keeps)) = (&self.services[service], self.roles[service]);
        let access = &it.service().asked().access;
        let is_frozen = say == Say::Frozen && !it.observed.is_absent;
        if is_frozen || keeps != Keeps::Everything || it.service().is_leaving {
            return;
        }
        let mut old: BTreeMap<(Option<IpAddr>, bool), Ports> = BTreeMap::new();
        for (rule, frontend) in it.observed.rules() {
            let pool = self.pools.get(frontend.balancer, rule.properties.pool_name());
            let has_empty_pool = destination(rule, frontend) == Some(None)
                && pool.is_some_and(|it| it.fill < Fill::Changing);
            if !it.denies_on(frontend.balancer, has_empty_pool) {
                continue;
            }
            let pending = self.input.observed.pending.get(frontend.balancer);
            let is_being_dropped =
                |at: &IpAddr| pending.is_some_and(|it| it.addresses.contains(at));
            let state = self.input.network.balancer(frontend.balancer).map(|it| it.state());
            let is_held = |at: &IpAddr| {
                !is_being_dropped(at)
                    && (state != Some(State::Deleting) || frontend.has_managed_ip)
                    && (state == Some(State::Succeeded)
                        || frontend.has_managed_ip
                        || self.group.lists(*at)
                        || it.service().reported.contains(at))
            };
            if let Some(at) =
                destination(rule, frontend).filter(|at| at.as_ref().is_none_or(is_held))
            {
                old.entry((at, frontend.ip().is_none()))
                    .or_default()
                    .extend(it.observed.backend_ports(rule));
            }
        }
        let kept = old.into_iter().flat_map(|((at, is_private), ports)| {
            let addresses = at.map_or_else(|| self.nodes_behind(it), |address| vec![address]);
            self.kept_by(service, addresses, &ports, true)
                .into_iter()
                .map(move |it| (at, is_private, it))
        });
        for (at, is_private, (ports, addresses)) in kept.collect::<Vec<_>>() {
            // The default rules admitted its sources so far, and the denial must not shut them out.
            // Entries also go with a pool's last Node, so its last applied settings must agree.
            let applied = it.service().applied.as_ref().filter(|_| at.is_none());
            let was_open_by_default = is_private
                && !it.service().reported.is_empty()
                && !self.has_entry(at, &ports)
                && applied.is_none_or(|it| !it.revision.desired.access.denies_others);
            let mut open = ports.clone();
            open.retain(|port| at.is_some() || it.service().asked().has_node_port(*port));
            for family in Family::BOTH {
                let allowing = (say == Say::Full && access.denies_others && was_open_by_default)
                    .then(|| Shape::allowing(access, family, &open));
                for shape in Shape::denying(family, &ports, at.is_none())
                    .into_iter()
                    .chain(allowing.into_iter().flatten())
                {
                    self.grant(service, &shape, addresses.iter().copied());
                }
            }
        }
    }

    /// The addresses of the Nodes that the Service's observed rules send traffic to.
    pub(super) fn nodes_behind(&self, service: &Assignment<'a>) -> Vec<IpAddr> {
        let rules = service.observed.rules_to_nodes();
        let pools = rules.map(|(rule, frontend)| (frontend.balancer, rule.properties.pool_name()));
        self.pools.backends(pools).unwrap_or_default().serving
    }
}
