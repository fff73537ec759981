//! A [`Network`] of what the controller has read for its plans.
//!
//! That has no virtual network, no route table and one security group. The group of `azure.json`
//! is taken to guard every member, as the planner takes it to, and nothing is said of any other.

use std::collections::HashMap;
use std::net::IpAddr;
use std::rc::Rc;

use azure::model::{Interface, LoadBalancer, Pool, SecurityGroup};
use azure::{Config, Model, ResourceId, Scope};
use reconcile::{Family, Observed};
use services_plan::{Cluster, Node};

use crate::gate::Gate;
use crate::network::{Backend, Network};
use crate::tags::Tags;

impl<'a> Network<'a> {
    /// `None` until the load balancers and the security group have been read.
    pub fn observed(config: &Config, cluster: &Cluster, observed: &'a Observed) -> Option<Self> {
        let balancers = Scope::Balancers(config.load_balancer_group.clone());
        let balancers = observed.listings.get(&balancers)?.values();
        let gate = match &config.security_group {
            Some(id) => {
                let group = observed.listings.get(&Scope::SecurityGroup(id.clone()))?.get(id);
                let group = group.and_then(SecurityGroup::within);
                group.map(|it| Gate::new(Tags::unread(), [(it, "the Nodes".into())], &[]).into())
            }
            None => None,
        };
        let nodes = cluster.nodes.values();
        let hosts = Hosts {
            observed,
            gate,
            by_machine: nodes.clone().filter_map(|it| Some((it.machine()?, it))).collect(),
            by_address: nodes.flat_map(|it| it.addresses.iter().map(move |at| (*at, it))).collect(),
        };
        Some(Self::new(
            balancers.filter_map(LoadBalancer::within),
            |id| find(observed, &Scope::PublicIps(id.group()), id),
            |pool| hosts.members(pool),
        ))
    }
}

fn find<'a, T: Model>(observed: &'a Observed, scope: &Scope, id: &ResourceId) -> Option<&'a T> {
    T::within(observed.listings.get(scope)?.get(id)?)
}

struct Hosts<'a> {
    observed: &'a Observed,
    gate: Option<Rc<Gate>>,
    by_machine: HashMap<&'a ResourceId, &'a Node>,
    by_address: HashMap<IpAddr, &'a Node>,
}

impl Hosts<'_> {
    fn members(&self, pool: &Pool) -> Vec<Backend> {
        let member = |address: IpAddr| {
            let name = self.by_address.get(&address).map(|node| node.name.clone());
            let name = name.unwrap_or_else(|| address.to_string());
            Backend::new(name, Some(address), self.gate.clone())
        };
        let addresses = pool.properties.members.iter().filter_map(|it| it.properties.address());
        let mut members: Vec<_> = addresses.map(member).collect();
        for link in pool.properties.interfaces.iter() {
            match self.addresses_of(&link.id).as_slice() {
                [] => members.push(Backend::new(link.id.short().into(), None, None)),
                addresses => members.extend(addresses.iter().copied().map(member)),
            }
        }
        members
    }

    /// The address of an IP configuration. An instance's NICs are seldom read, so its Node's first
    /// address of each family stands in, of which a trace takes the one in its own family.
    fn addresses_of(&self, configuration: &ResourceId) -> Vec<IpAddr> {
        let Some(nic) = configuration.parent() else { return Vec::new() };
        let Some(instance) = nic.parent() else {
            let nic = find::<Interface>(self.observed, &Scope::Interfaces(nic.group()), &nic);
            let all = nic.into_iter().flat_map(|it| it.properties.ip_configurations.iter());
            let named = all.filter(|it| it.name == configuration.name());
            return named.filter_map(|it| it.properties.address()).collect();
        };
        let addresses = self.by_machine.get(&instance).map_or(&[][..], |node| &node.addresses);
        let first = |family| addresses.iter().copied().find(|it| Family::of(*it) == family);
        Family::BOTH.into_iter().filter_map(first).collect()
    }
}
