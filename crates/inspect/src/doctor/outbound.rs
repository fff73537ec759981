//! Machines that lose their way to the Internet by being in a backend pool.

use std::collections::BTreeSet;

use azure::model::{Interface, InterfaceProperties, LoadBalancer, Pool, RouteTable, Subnet, Vm};
use azure::{ResourceId, Scope};

use super::stock::Stock;
use super::{Check, Finding, Level};
use crate::explain::linked;

impl Stock<'_> {
    /// Azure takes default outbound access from a NIC in the pool of a Standard load balancer.
    pub fn outbound_access(&self) -> Option<Finding> {
        if self.subnet_leads_out()? {
            return None;
        }
        let standard = self.balancers().into_iter().filter(|it| !it.is_basic());
        let pools = standard.flat_map(|it| it.properties.pools.iter());
        let mut cut_off: BTreeSet<_> = pools.flat_map(members).collect();
        let translated = self.all::<LoadBalancer>().flat_map(translated_pools).flat_map(members);
        for member in translated.chain(self.with_public_ips()) {
            cut_off.remove(&member);
        }
        let text = "machines in a Standard load balancer's pool with no explicit way to the Internet, \
                    which may have ended their outbound access";
        let remedy =
            "Give the subnet a NAT gateway or a default route, or the machines an outbound rule.";
        let finding = Check::Resources.finds(Level::Warning, text, remedy);
        (!cut_off.is_empty()).then(|| finding.about(cut_off.iter().map(ResourceId::short)))
    }

    /// `None` if the subnet or its route table has not been read.
    fn subnet_leads_out(&self) -> Option<bool> {
        let id = self.settings.config.subnet()?;
        let fields = &self.get::<Subnet>(&Scope::Subnet(id.clone()), &id)??.properties.rest;
        if linked(fields, "natGateway").is_some() {
            return Some(true);
        }
        let Some(id) = linked(fields, "routeTable") else { return Some(false) };
        let table = self.get::<RouteTable>(&Scope::RouteTable(id.clone()), &id)??;
        Some(table.properties.routes.iter().map(|route| &route.properties).any(|route| {
            route.prefix.as_deref() == Some("0.0.0.0/0")
                && route.hop_type.as_ref().is_some_and(|hop| hop != "Internet")
        }))
    }

    /// The NICs and instances that have a public IP of their own.
    fn with_public_ips(&self) -> impl Iterator<Item = ResourceId> {
        let has_one = |nic: &InterfaceProperties| {
            nic.ip_configurations.iter().map(|it| &it.properties).any(|it| {
                it.public_ip.is_some() || it.rest.contains_key("publicIPAddressConfiguration")
            })
        };
        let nics = self.all::<Interface>().filter(move |nic| has_one(&nic.properties));
        let instances = self.all::<Vm>().filter(move |vm| {
            let template = vm.properties.network_profile_configuration.iter();
            template.flat_map(|it| it.interfaces.iter()).any(|nic| has_one(&nic.properties))
        });
        nics.map(|nic| nic.id.clone()).chain(instances.map(|vm| vm.id.clone()))
    }
}

/// The pool's NICs, and in place of an instance's NIC the instance.
fn members(pool: &Pool) -> impl Iterator<Item = ResourceId> {
    let nics = pool.properties.interfaces.iter().filter_map(|link| link.id.parent());
    nics.map(|nic| nic.parent().unwrap_or(nic))
}

/// The pools whose outbound traffic leaves by a public frontend of the load balancer.
fn translated_pools(balancer: &LoadBalancer) -> impl Iterator<Item = &Pool> {
    let all = &balancer.properties;
    let is_public = all.frontends.iter().any(|it| it.properties.subnet.is_none());
    all.pools.iter().filter(move |pool| {
        let mut rules = all.rules.iter().map(|it| &it.properties);
        let mut outbound = all.outbound_rules.iter().filter_map(|it| it.properties.pool.as_ref());
        is_public
            && (rules.any(|it| it.no_outbound_snat != Some(true) && pool.name == it.pool_name())
                || outbound.any(|link| pool.name == link.id.name()))
    })
}
