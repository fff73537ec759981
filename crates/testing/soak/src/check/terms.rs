//! What one version of a Service entitles its clients to.

use std::net::IpAddr;

use super::picture::Flow;
use crate::ask::{Access, Ask, CLIENTS};
use crate::traffic::Network;

/// A set of the [`CLIENTS`], one bit each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Clients(u16);

impl Clients {
    fn that(test: impl Fn(IpAddr) -> bool) -> Self {
        Self(CLIENTS.iter().enumerate().map(|(at, it)| u16::from(test(*it)) << at).sum())
    }

    pub fn has(self, client: IpAddr) -> bool {
        CLIENTS.iter().position(|it| *it == client).is_some_and(|at| self.0 >> at & 1 == 1)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Terms {
    /// The address, port and rule. Its access is in the other fields.
    pub ask: Ask,
    /// Who must get through.
    pub owed: Clients,
    /// Who may get through. What Azure's default rules admit is the user's to close.
    pub allowed: Clients,
    pub denies_others: bool,
    is_restricted: bool,
    /// Its rule leads to a node port that the Service no longer has, and so must go.
    pub is_withdrawn: bool,
}

impl Terms {
    pub fn of(ask: Ask, network: &Network) -> Self {
        let by_default = |client| network.is_inside(client) && !ask.denies_others();
        Self {
            ask: Ask { is_bad: false, access: Access::Open, ..ask },
            owed: Clients::that(|it| ask.names(it)),
            allowed: Clients::that(|it| ask.names(it) || by_default(it)),
            denies_others: ask.denies_others(),
            is_restricted: ask.access != Access::Open,
            is_withdrawn: false,
        }
    }

    /// What it becomes when someone opens its entries to all.
    pub fn widened(&self, network: &Network) -> Self {
        Self { is_restricted: self.is_restricted, ..Self::of(self.ask, network) }
    }

    /// What a refused Service goes on with.
    pub fn narrowed_by(&self, present: &Self) -> Self {
        // A public Service that is to be internal admits only the sources that it names.
        let closes = present.ask.is_internal() && !self.ask.is_internal() && !present.is_restricted;
        let both = |old: Clients, new: Clients| Clients(if closes { 0 } else { old.0 & new.0 });
        let node_port = |it: &Ask| (it.protocol(), it.ports(0).1);
        Self {
            ask: self.ask,
            owed: both(self.owed, present.owed),
            allowed: both(self.allowed, present.allowed),
            denies_others: self.denies_others || present.denies_others,
            is_restricted: self.is_restricted || present.is_restricted || closes,
            is_withdrawn: !self.ask.floats && node_port(&self.ask) != node_port(&present.ask),
        }
    }

    /// An internal Service that is open to all leaves it to Azure's default rules.
    pub fn needs_entries(&self) -> bool {
        self.is_restricted || !self.ask.is_internal()
    }

    /// Whether two versions of one Service send their traffic to the same port of the Nodes.
    pub fn shares_node_port_with(&self, other: &Self) -> bool {
        let node_port = |it: &Ask| (!it.floats).then(|| (it.protocol(), it.ports(0).1));
        !self.ask.floats && node_port(&self.ask) == node_port(&other.ask)
    }

    /// Whether a flow goes to an address and a port that this version may have.
    pub fn covers(&self, number: u16, flow: &Flow, network: &Network) -> bool {
        let (ask, packet) = (&self.ask, flow.packet);
        !self.is_withdrawn
            && (ask.protocol(), ask.ports(number).0) == (packet.protocol, packet.port)
            && ask.is_internal() == network.is_inside(packet.destination)
            && ask.pinned_address().is_none_or(|it| it == packet.destination)
    }
}
