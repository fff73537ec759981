//! The standing of each address that is or was a machine's of the cluster.

use std::collections::BTreeMap;
use std::net::IpAddr;

use azure::model::State;
use azure::{ResourceId, Scope};
use foldhash::{HashMap, HashMapExt};
use reconcile::brake::Directory;
use reconcile::{Blocked, Step, View};

use super::departures::Departures;
use super::membership::PoolMembership;
use super::roster::Roster;
use crate::input::Input;
use crate::ledger::NodeRecords;
use crate::parse::Ports;

/// Why an address is one of the cluster's machines'. Each standing grants what those before it do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Standing {
    /// Its security entries are ours to remove.
    Departed,
    /// It may still get a pool's traffic, so what denies there stays.
    Leaving,
    /// It is in a pool, or is joining one.
    Backend,
    /// A Node has it, so every entry on it is ours.
    Node,
}

pub struct NodeAddresses {
    standings: HashMap<IpAddr, Standing>,
    /// Passes once every departed address is among them.
    pub is_whole: Step<()>,
    /// The addresses and their machines, as the ledger is to have them.
    pub recorded: NodeRecords,
}

impl NodeAddresses {
    /// `node_ports` are those that any Service may have entries for.
    pub fn new<'a>(
        input: Input<'a>,
        view: &mut View<'a>,
        roster: &Roster<'a>,
        pools: &BTreeMap<ResourceId, PoolMembership<'a>>,
        departures: &Departures<'a>,
        node_ports: &Ports,
    ) -> Self {
        let returned = roster.silent.iter().filter_map(|it| roster.former.get(it)).flatten();
        let standings =
            roster.present.iter().chain(returned).map(|it| (*it, Standing::Node)).collect();
        let unknown = pools.values().find_map(|pool| pool.backends.as_ref().err());
        let is_whole = unknown.cloned().map_or(Ok(()), Err);
        let ledger = &input.memory.ledger.nodes;
        let mut it = Self { standings, is_whole, recorded: ledger.clone() };
        // What leaves one pool may stay in another that is not known yet.
        let leaving = if unknown.is_none() { Standing::Leaving } else { Standing::Backend };
        for backends in pools.values().flat_map(|pool| &pool.backends) {
            it.raise(&backends.leaving, leaving);
            it.raise(&backends.serving, Standing::Backend);
        }
        let lingering = departures.lingering.keys().filter_map(|it| roster.former.get(it));
        it.raise(lingering.flatten(), leaving);

        let mut records = HashMap::with_capacity(it.standings.len());
        for node in input.cluster.nodes.values() {
            records.extend(node.addresses.iter().map(|at| (*at, node.machine())));
        }
        for address in it.standings.keys() {
            records.entry(*address).or_insert_with(|| ledger.get(address)?.as_ref());
        }
        // A load balancer that is being written already omits the members that it is losing, or lacks those that it gains.
        let mut balancers = pools.values().filter_map(|pool| Some(pool.observed?.0));
        let may_hide =
            balancers.any(|it| it.state() != State::Succeeded || view.is_pending(it.id()));
        let gone = ledger.iter().filter(|(address, _)| !it.standings.contains_key(address));
        let mut gone = gone.collect();
        it.sort_out(input, view, &mut gone, node_ports, may_hide);
        records.extend(gone.into_iter().map(|(address, machine)| (*address, machine.as_ref())));
        let is_the_same = records.len() == ledger.len()
            && ledger.iter().all(|(at, machine)| records.get(at) == Some(&machine.as_ref()));
        if !is_the_same {
            let records = records.into_iter().map(|(at, machine)| (at, machine.cloned()));
            it.recorded = BTreeMap::from_iter(records).into();
        }
        it.standings.retain(|address, _| input.network.may_be_a_machines(*address));
        it
    }

    pub fn standing(&self, address: IpAddr) -> Option<Standing> {
        self.standings.get(&address).copied()
    }

    pub fn is_at_least(&self, address: IpAddr, standing: Standing) -> bool {
        self.standing(address) >= Some(standing)
    }

    fn raise<'i>(&mut self, addresses: impl IntoIterator<Item = &'i IpAddr>, to: Standing) {
        for address in addresses {
            self.standings.entry(*address).and_modify(|it| *it = to.max(*it)).or_insert(to);
        }
    }

    /// A departed address stays in the ledger for as long as a security rule may name it.
    fn sort_out<'a>(
        &mut self,
        input: Input<'a>,
        view: &mut View<'a>,
        gone: &mut Vec<(&IpAddr, &Option<ResourceId>)>,
        node_ports: &Ports,
        may_hide: bool,
    ) {
        let (group, are_pools_known) = (input.network.group(), self.is_whole.is_ok());
        let mut directory = None;
        gone.retain(|&(address, machine)| {
            let is_listed = group.is_some_and(|group| {
                let mut rules =
                    group.rules_at(*address).filter(|it| it.is_ours && it.ports().is_some());
                group.is_changing(*address) || rules.any(|rule| rule.concerns(node_ports))
            });
            if is_listed && are_pools_known {
                let directory =
                    directory.get_or_insert_with(|| Directory::read(view, std::iter::empty()));
                match directory.machine_at(*address) {
                    // Another machine has the address, and its entries may be another cluster's. But an
                    // old list may show the machine before ours, so the record goes only after a fresh one.
                    Ok(Some(other)) if machine.as_ref().is_some_and(|it| it != other) => {
                        match view.confirm(&nics_of(other), &address.to_string()) {
                            Ok(()) => return false,
                            waiting @ Err(Blocked::Wait(_)) => self.is_whole = waiting,
                            Err(Blocked::Refuse(_)) => {}
                        }
                    }
                    Err(waiting @ Blocked::Wait(_)) => self.is_whole = Err(waiting),
                    _ if may_hide => self.raise([address], Standing::Leaving),
                    _ => self.raise([address], Standing::Departed),
                }
            }
            is_listed || may_hide || !are_pools_known || input.network.shows_entries().is_err()
        });
    }
}

fn nics_of(machine: &ResourceId) -> Scope {
    machine.parent().map_or_else(|| Scope::Interfaces(machine.group()), Scope::InstanceInterfaces)
}
