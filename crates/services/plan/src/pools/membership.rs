//! One backend pool: who should be in it, and who is.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::net::IpAddr;

use azure::model::{Pool, PoolMember};
use azure::{Config, ResourceId};
use reconcile::{Family, Observed, Problem, Step};

use super::member::{Member, Slot};
use crate::adopt::ObservedService;
use crate::node::Node;
use crate::observe::ObservedBalancer;
use crate::output::KnownMembers;

pub struct PoolMembership<'a> {
    pub id: ResourceId,
    pub balancer: ResourceId,
    pub family: Family,
    pub observed: Option<(&'a ObservedBalancer<'a>, &'a Pool)>,
    /// The members that Azure lists by address.
    pub listed: Vec<(IpAddr, &'a PoolMember)>,
    /// The positions of the Services that use it.
    pub users: Vec<usize>,
    /// A rule uses it and is to stay. A machine that joins any other pool may lose its way out to
    /// the Internet, and cannot join the load balancer that the Services move to.
    pub takes_members: bool,
    pub is_local: bool,
    /// Someone else fills it.
    pub is_pre_configured: bool,
    /// The Nodes that should join, if their machines can.
    pub nodes: Step<Vec<&'a Node>>,
    /// The Nodes that may belong in it, since their machines cannot be read.
    pub unplaced: Vec<&'a Node>,
    /// For a pool of addresses: the members that it should have. Those that it has already are borrowed.
    pub members: Vec<(IpAddr, Cow<'a, PoolMember>)>,
    /// For a pool of NICs: the machines that are to join, and those that are known to be in.
    pub joins: Vec<Join<'a>>,
    pub known_members: KnownMembers,
    /// Passes if all of its machines could be read.
    pub is_read: Step<()>,
    pub fill: Fill,
    /// For a pool of NICs: no member is a Node yet. An instance is born in it before it can have entries.
    pub lacks_nodes: bool,
    /// For a pool of NICs it is empty unless a Service sends traffic to the Nodes' addresses.
    pub backends: Step<Backends>,
}

#[derive(Default)]
pub struct Backends {
    /// The addresses of the Nodes that are in the pool or about to join, and of other machines that stay in it.
    pub serving: Vec<IpAddr>,
    /// Those of the machines without a Node that may get its traffic until they have left.
    pub leaving: Vec<IpAddr>,
    /// Why a machine's addresses are missing, if they are.
    pub unread: Option<Problem>,
}

impl<'a> PoolMembership<'a> {
    /// The addresses that a write puts in, until a read shows them.
    pub fn joining(&self, observed: &'a Observed) -> Option<&'a BTreeSet<IpAddr>> {
        let pending = observed.pending.get(&self.balancer)?;
        pending.joined_pools.contains(&self.id).then_some(&pending.addresses)
    }

    /// Whether it has no member whose entries could show what a rule of the Service was to admit. Only a Service
    /// that is gone has nothing else to tell, and no traffic to lose.
    pub fn is_empty_for(&self, service: &ObservedService<'_>) -> bool {
        self.fill < Fill::Changing || (self.lacks_nodes && service.is_absent)
    }

    /// The instances and NICs that Azure lists.
    pub fn nics(&self) -> impl Iterator<Item = ResourceId> + use<'a> {
        let links = self.observed.into_iter().flat_map(|(_, it)| it.properties.interfaces.iter());
        links.filter_map(|link| Member::id_behind(&link.id))
    }

    /// While Azure turns a pool's NICs into addresses, it lists neither reliably.
    pub fn is_migrating(&self, config: &Config) -> bool {
        let is_busy = self.observed.is_some_and(|(balancer, _)| balancer.state().is_busy());
        self.has_nics() || (config.migrate_to_ip_pools && is_busy)
    }

    pub fn has_nics(&self) -> bool {
        self.observed.is_some_and(|(_, it)| !it.properties.interfaces.is_empty())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fill {
    /// It has no member, and nothing can join it.
    Empty,
    /// It has no member yet, or none that our own writes leave in it.
    Coming,
    /// It has members, but a write that is under way may take them away.
    Changing,
    Confirmed,
}

pub struct Join<'a> {
    pub member: Member<'a>,
    pub slot: Slot,
    pub node: &'a Node,
}
