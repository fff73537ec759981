//! What was read of the part of Azure that one Service's packets cross, and how it links up.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::rc::Rc;

use azure::ResourceId;
use azure::model::{
    Interface, IpConfiguration, LoadBalancer, Pool, PublicIp, Route, RouteTable, SecurityGroup,
    Subnet,
};
use serde_json::Value;
use services_plan::Node;
use services_trace::gate::Gate;
use services_trace::tags::Tags;
use services_trace::{Backend, ROUTE_TABLE, SECURITY_GROUP, linked};

/// What is linked to and is not here could not be read.
#[derive(Clone, Debug, Default)]
pub struct Network {
    pub(super) balancers: Vec<LoadBalancer>,
    pub(super) public_ips: BTreeMap<ResourceId, PublicIp>,
    pub(super) interfaces: BTreeMap<ResourceId, Interface>,
    pub(super) subnets: BTreeMap<ResourceId, Subnet>,
    pub(super) virtual_networks: BTreeMap<ResourceId, Value>,
    pub(super) security_groups: BTreeMap<ResourceId, SecurityGroup>,
    pub(super) route_tables: BTreeMap<ResourceId, RouteTable>,
    pub(super) failures: Vec<String>,
}

/// A member of a pool.
#[derive(Clone, Debug)]
pub struct Member {
    /// Its Node's name, if it has a Node.
    pub name: String,
    /// `None` if its NIC was not found.
    pub seat: Option<(Place, IpAddr)>,
}

/// What decides which security groups guard a NIC.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub subnet: ResourceId,
    pub nic_group: Option<ResourceId>,
}

impl Network {
    /// The same in the form that a trace takes.
    pub(super) fn indexed(&self, nodes: &[Node]) -> services_trace::Network<'_> {
        let mut gates = BTreeMap::new();
        let mut backend = |Member { name, seat }| {
            let (place, address) = seat.unzip();
            let gate = |place: &Place| self.gate(place).map(Rc::new);
            let gate = place.and_then(|it| gates.entry(it).or_insert_with_key(gate).clone());
            Backend::new(name, address, gate)
        };
        let members = |pool| self.members(&[pool], nodes).into_iter().map(&mut backend).collect();
        services_trace::Network::new(&self.balancers, |id| self.public_ips.get(id), members)
    }

    /// A packet meets the subnet's group, then the NIC's. `None` if one of those could not be read.
    fn gate(&self, place: &Place) -> Option<Gate> {
        let subnet = self.subnets.get(&place.subnet)?;
        let parent = place.subnet.parent().and_then(|id| self.virtual_networks.get(&id));
        let routes = self.routes(subnet);
        let on_subnet = linked(&subnet.properties.rest, SECURITY_GROUP);
        let on_subnet = on_subnet.map(|id| (id, format!("subnet {}", place.subnet.name())));
        let on_nic = place.nic_group.clone().map(|id| (id, "the NIC".to_owned()));
        let groups = on_subnet.into_iter().chain(on_nic);
        let groups = groups.map(|(id, place)| Some((self.security_groups.get(&id)?, place)));
        let groups: Vec<_> = groups.collect::<Option<_>>()?;
        Some(Gate::new(Tags::new(subnet, parent, routes), groups, routes.unwrap_or_default()))
    }

    pub(super) fn members(&self, pools: &[&Pool], nodes: &[Node]) -> Vec<Member> {
        let by_address: HashMap<_, _> = (self.interfaces.values())
            .flat_map(|nic| nic.properties.ip_configurations.iter().map(move |it| (nic, it)))
            .filter_map(|(nic, it)| Some((it.properties.address()?, (nic, it))))
            .collect();
        let by_id = |id: &ResourceId| {
            let nic = self.interfaces.get(&id.parent()?)?;
            Some((nic, nic.properties.ip_configurations.iter().find(|it| it.name == id.name())?))
        };
        let hosts: HashMap<_, _> = nodes
            .iter()
            .flat_map(|node| node.addresses.iter().map(|it| (*it, &node.name)))
            .collect();
        let machines: HashMap<_, _> =
            nodes.iter().filter_map(|node| Some((node.machine()?, &node.name))).collect();
        let backend = |label: &str, found: Option<(&Interface, &IpConfiguration)>| {
            let seat = found.and_then(|(nic, it)| {
                let subnet = it.properties.subnet.as_ref()?.id.clone();
                let nic_group = linked(&nic.properties.rest, SECURITY_GROUP);
                Some((Place { subnet, nic_group }, it.properties.address()?))
            });
            let address = seat.as_ref().map(|(_, address)| *address).or(label.parse().ok());
            let by_machine = || machines.get(&found?.0.properties.machine.as_ref()?.id);
            let node = address.and_then(|it| hosts.get(&it)).or_else(by_machine);
            Member { name: node.map_or(label, |name| name).to_owned(), seat }
        };
        let mut backends = Vec::new();
        for pool in pools.iter().map(|pool| &pool.properties) {
            backends.extend(pool.interfaces.iter().map(|it| backend(it.id.short(), by_id(&it.id))));
            let addresses = pool.members.iter().filter_map(|it| it.properties.address());
            backends
                .extend(addresses.map(|it| backend(&it.to_string(), by_address.get(&it).copied())));
        }
        backends
    }

    /// `None` if the subnet's table could not be read.
    fn routes(&self, subnet: &Subnet) -> Option<&[Route]> {
        match linked(&subnet.properties.rest, ROUTE_TABLE) {
            Some(id) => Some(&self.route_tables.get(&id)?.properties.routes),
            None => Some(&[]),
        }
    }
}
