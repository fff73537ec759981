//! Which Service decides the sources of each port of an address, and how far.

use std::collections::BTreeMap;
use std::net::IpAddr;

use azure::model::{Rule, State};
use reconcile::Blocked;

use super::ownership::Ownership;
use crate::advance::{Keeps, Progress};
use crate::assign::{Assignment, Intent};
use crate::input::Input;
use crate::observe::{
    Destination, ObservedFrontend, ObservedGroup, ObservedRule, backend_port, destination, floats,
};
use crate::parse::{Ports, Protocol};
use crate::pools::Pools;

pub struct Deciders<'a> {
    pub input: Input<'a>,
    pub group: &'a ObservedGroup<'a>,
    pub services: &'a [Assignment<'a>],
    pub progress: &'a [Progress<'a>],
    pub pools: &'a Pools<'a>,
    pub ownership: Ownership<'a>,
    /// One for each Service.
    pub roles: Vec<Role>,
}

#[derive(Clone, Copy)]
pub struct Role {
    pub say: Say,
    pub keeps: Keeps,
}

/// How far a Service's entries follow what it asks for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Say {
    /// They stay even where they admit too much.
    Frozen,
    /// They are closed where they admit too much, and nothing is opened.
    Closes,
    Full,
}

/// An entry for one port.
#[derive(Clone, Copy)]
struct Entry {
    address: IpAddr,
    is_on_node: bool,
    port: (Protocol, u16),
    is_guard: bool,
}

impl<'a> Deciders<'a> {
    pub fn new(
        input: Input<'a>,
        group: &'a ObservedGroup<'a>,
        services: &'a [Assignment<'a>],
        progress: &'a [Progress<'a>],
        pools: &'a Pools<'a>,
    ) -> Self {
        let has_failed = group.state() == State::Failed;
        let role = |(service, progress): (&Assignment<'a>, &Progress<'a>)| {
            let (say, keeps) = match (input.admit(service.id(), group.id()), &service.intent) {
                (_, Intent::Pause) => (Say::Frozen, Keeps::Everything),
                (Ok(()), _) if service.service().is_leaving => (Say::Closes, progress.keeps),
                (Ok(()), _) => (Say::Full, progress.keeps),
                // What a failed write left in the group has to come out again.
                (Err(_), Intent::Withdraw) if has_failed => (Say::Closes, Keeps::Denials),
                (Err(_), Intent::Serve(_)) if has_failed => (Say::Full, progress.keeps),
                (Err(Blocked::Wait(_)), _) => (Say::Frozen, Keeps::Everything),
                (Err(Blocked::Refuse(_)), _) => (Say::Closes, Keeps::Everything),
            };
            Role { say, keeps }
        };
        let roles = services.iter().zip(progress).map(role).collect();
        let ownership = Ownership::new(input, services, &pools.addresses);
        Self { input, group, services, progress, pools, ownership, roles }
    }

    /// Whether its denials are left as they are. Those of an absent Service have nobody else to look after them.
    pub fn is_left_alone(&self, service: usize) -> bool {
        self.roles[service].say == Say::Frozen && !self.services[service].observed.is_absent
    }

    /// The Service that keeps one port of an address, unless a Service asks for that port. Among several,
    /// it is the one whose rule leads there.
    pub fn keeper(&self, address: IpAddr, port: (Protocol, u16), is_guard: bool) -> Option<usize> {
        let entry = Entry { address, is_on_node: self.ownership.is_node(address), port, is_guard };
        let claimers = self.ownership.at_port(address, port).map(|(service, _)| service);
        if claimers.clone().any(|service| self.asks_for(service, entry)) {
            return None;
        }
        let keepers: Vec<_> = claimers.filter(|service| self.would_keep(*service, entry)).collect();
        let rightful = keepers
            .iter()
            .find(|it| keepers.len() > 1 && entry.takes_traffic_of(&self.services[**it]));
        rightful.or(keepers.first()).copied()
    }

    /// Sorts addresses by which of these ports the Service keeps there. A node port may have passed to
    /// another Service on some Nodes only, so no Node can stand for the rest.
    pub fn kept_by(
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

    /// Whether an allow entry there may be for a rule that the Service has in Azure.
    pub fn may_be_in_use(&self, service: &Assignment<'_>, address: IpAddr, ports: &Ports) -> bool {
        let is_on_node = self.ownership.is_node(address);
        let mut entries =
            ports.iter().map(|&port| Entry { address, is_on_node, port, is_guard: false });
        let may_hide_rules =
            service.observed.parts.iter().any(|it| it.balancer.state() != State::Succeeded);
        // A frontend whose public IP is unread may have any address, but not one that another frontend has.
        let is_anothers = !service.claim.additional_addresses.contains(&address)
            && self
                .input
                .network
                .frontend_at(address)
                .is_some_and(|it| !it.has_rule_of(service.id()));
        entries.any(|it| match is_on_node {
            true => may_hide_rules || it.takes_traffic_of(service),
            false => !is_anothers && it.may_serve_a_rule_of(service),
        })
    }

    /// The addresses of the Nodes that the Service's observed rules send traffic to.
    pub fn nodes_behind(&self, service: &Assignment<'a>) -> Vec<IpAddr> {
        let rules = service.observed.rules_to_nodes();
        let pools = rules.map(|(rule, frontend)| (frontend.balancer, rule.properties.pool_name()));
        self.pools.backends(pools).unwrap_or_default().serving
    }

    /// Whether an entry concerns these ports there. Any Node counts, since a pool's members may all have changed.
    pub fn has_entry(&self, at: Destination, ports: &Ports) -> bool {
        match at {
            Destination::Frontend(address) => {
                self.group.rules_at(address).any(|it| it.concerns(ports))
            }
            Destination::Nodes => {
                self.group.rules.iter().any(|it| it.concerns(ports) && self.lists_a_node(it))
            }
        }
    }

    pub fn lists_a_node(&self, rule: &ObservedRule<'_>) -> bool {
        rule.addresses.iter().any(|it| self.ownership.is_node(*it))
    }

    fn asks_for(&self, service: usize, entry: Entry) -> bool {
        let mut flows = self.progress[service].flows.iter();
        self.roles[service].say == Say::Full
            && flows.any(|it| it.ports.contains(&entry.port) && it.reaches(entry.address))
    }

    fn would_keep(&self, service: usize, entry: Entry) -> bool {
        let it = &self.services[service];
        let is_of_a_kept_kind = match self.roles[service].keeps {
            Keeps::Everything => true,
            Keeps::Denials => entry.is_guard,
            Keeps::Nothing => false,
        };
        let may_hide_rules = it.observed.rules_known.is_err();
        // A node port that the Service has given up is only denied, and only while its rule may lead there.
        let has_the_port = || {
            !entry.is_on_node
                || it.service().asked().has_node_port(entry.port)
                || (entry.is_guard && (may_hide_rules || entry.takes_traffic_of(it)))
        };
        // Where no settings are known, the entries are left to the rules, and close without them.
        let has_no_settings = it.observed.is_absent || it.is_refused_without_settings();
        is_of_a_kept_kind
            && has_the_port()
            && (!has_no_settings || may_hide_rules || entry.may_serve_a_rule_of(it))
    }
}

impl Entry {
    /// Whether one of the Service's rules sends packets to this very address and port.
    fn takes_traffic_of(self, service: &Assignment<'_>) -> bool {
        let here =
            if self.is_on_node { Destination::Nodes } else { Destination::Frontend(self.address) };
        let mut rules = service.observed.rules();
        rules.any(|(rule, at)| self.is_for_port_of(rule) && destination(rule, at) == Some(here))
    }

    /// Whether the entry may have been written for one of the Service's rules.
    fn may_serve_a_rule_of(self, service: &Assignment<'_>) -> bool {
        let is_for_any = service.claim.additional_addresses.contains(&self.address);
        let is_for = |rule: &Rule, frontend: &ObservedFrontend<'_>| {
            // A rule for all ports always floats, and upstream may open the Nodes for it all the same.
            if self.is_on_node {
                return !floats(rule) || backend_port(rule).is_none();
            }
            // An internal IPv6 rule never floats, and upstream opens its frontend all the same.
            let names_frontend =
                floats(rule) || (self.address.is_ipv6() && frontend.ip().is_none());
            // A denial serves only the ports that have a rule, or that are meant to have none.
            let is_for_port = !self.is_guard
                || self.is_for_port_of(rule)
                || service.service().asked().ports_without_rule.contains(&self.port.1);
            // A frontend whose public IP cannot be read may have any address.
            names_frontend && is_for_port && frontend.address.is_none_or(|it| it == self.address)
        };
        service.observed.rules().any(|(rule, frontend)| is_for_any || is_for(rule, frontend))
    }

    fn is_for_port_of(self, rule: &Rule) -> bool {
        backend_port(rule).is_none_or(|it| it == self.port)
    }
}
