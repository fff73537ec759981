//! Whose an entry of the security group is. Two clusters that share a group share its rules too.

use std::net::IpAddr;

use foldhash::HashMap;

use crate::assign::Assignment;
use crate::input::Input;
use crate::ledger::Claim;
use crate::observe::ObservedRule;
use crate::parse::Protocol;
use crate::pools::{NodeAddresses, Standing};

pub struct Ownership<'a> {
    input: Input<'a>,
    services: &'a [Assignment<'a>],
    nodes: &'a NodeAddresses,
    /// The Services that claim each address, and each port of the Nodes.
    by_address: HashMap<IpAddr, Vec<usize>>,
    by_node_port: HashMap<(Protocol, u16), Vec<usize>>,
}

impl<'a> Ownership<'a> {
    pub fn new(input: Input<'a>, services: &'a [Assignment<'a>], nodes: &'a NodeAddresses) -> Self {
        let (mut by_address, mut by_node_port) =
            (HashMap::<_, Vec<_>>::default(), HashMap::<_, Vec<_>>::default());
        for (position, Assignment { claim, .. }) in services.iter().enumerate() {
            claim.all_addresses().for_each(|it| by_address.entry(it).or_default().push(position));
            claim
                .node_ports
                .iter()
                .for_each(|port| by_node_port.entry(*port).or_default().push(position));
        }
        Self { input, services, nodes, by_address, by_node_port }
    }

    pub fn is_node(&self, address: IpAddr) -> bool {
        self.nodes.standing(address).is_some()
    }

    pub fn at_address(
        &self,
        address: IpAddr,
    ) -> impl Iterator<Item = (usize, &'a Assignment<'a>)> + Clone {
        self.resolve(self.by_address.get(&address))
    }

    /// The Services that have the address as their own, and do not just name it.
    pub fn holders(&self, address: IpAddr) -> impl Iterator<Item = (usize, &'a Assignment<'a>)> {
        self.at_address(address).filter(move |(_, it)| it.claim.addresses.contains(&address))
    }

    /// The Services that claim one port of an address, which may be a Node's.
    pub fn at_port(
        &self,
        address: IpAddr,
        port: (Protocol, u16),
    ) -> impl Iterator<Item = (usize, &'a Assignment<'a>)> + Clone {
        let on_nodes = self.by_node_port.get(&port).filter(|_| self.is_node(address));
        self.at_address(address)
            .filter(move |(_, it)| it.claim.ports.contains(&port))
            .chain(self.resolve(on_nodes))
    }

    /// Every entry on an address that we hold is ours. On any other, only one for a port that a Service has claimed there.
    pub fn owns(&self, rule: &ObservedRule<'_>, address: IpAddr) -> bool {
        let claimers =
            || self.at_address(address).map(|(_, it)| it).filter(|it| it.observed.is_claimed);
        let holds = |it: &Assignment<'_>| {
            it.claim.addresses.contains(&address)
                && (self.input.network.holds(address)
                    || it.observed.frontends().any(|it| it.address == Some(address)))
        };
        let names = |claim: &Claim| {
            if rule.denies_all() {
                claim.denies_addresses
            } else {
                rule.ports().is_some() && rule.concerns(&claim.ports)
            }
        };
        // An address that has lapsed may have a new owner, whom only a fresh read would show.
        let is_sure = |it: &Assignment<'_>| {
            it.observed.rules_known.is_ok() || it.claim.additional_addresses.contains(&address)
        };
        let has_our_node_port = || {
            rule.ports()
                .is_some_and(|mut ports| ports.any(|it| self.by_node_port.contains_key(&it)))
        };
        self.nodes.is_at_least(address, Standing::Node)
            || claimers().any(|it| holds(it) || (is_sure(it) && names(&it.claim)))
            || (self.is_node(address) && has_our_node_port())
    }

    fn resolve<'p>(
        &self,
        positions: Option<&'p Vec<usize>>,
    ) -> impl Iterator<Item = (usize, &'a Assignment<'a>)> + Clone + use<'p, 'a> {
        let services = self.services;
        positions.into_iter().flatten().filter_map(move |it| Some((*it, services.get(*it)?)))
    }
}
