//! Follows the links from a Service's frontend to its security groups.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use arm::{Client, if_present};
use azure::model::{Pool, Tracked};
use azure::{Config, Kind, Listed, ResourceId, Scope};
use futures::future::join_all;
use k8s_openapi::api::core::v1::Service;
use reconcile::Family;
use serde::de::DeserializeOwned;
use services_plan::Node;
use services_trace::{ROUTE_TABLE, SECURITY_GROUP, linked};

use super::asked::Asked;
use super::network::Network;

impl Network {
    /// Only the load balancers must be readable. Any other failure leaves a step undecided.
    pub async fn read(
        arm: &Client,
        config: &Config,
        service: &Service,
        nodes: &[Node],
    ) -> Result<Self> {
        let Some(asked) = Asked::new(service, &[]) else { return Ok(Self::default()) };
        let path = config.load_balancer_group.collection(Kind::LOAD_BALANCER);
        let balancers =
            if_present(arm.list(&path, &[]).await).context("cannot read the load balancers")?;
        let mut reader = Reader { arm, failures: Vec::new() };
        let balancers = reader.readable(balancers.unwrap_or_default());
        let mut network = Self { balancers, ..Self::default() };

        let frontends = network.balancers.iter().flat_map(|it| it.properties.frontends.iter());
        let ips = frontends.filter_map(|it| it.properties.public_ip.as_ref());
        network.public_ips =
            reader.lists(ips.map(|it| Scope::PublicIps(it.id.group())).collect()).await;
        network.interfaces = reader.lists(nic_lists(&network.pools(&asked, config), nodes)).await;

        let backends = network.members(&network.pools(&asked, config), nodes);
        let places: BTreeSet<_> = backends.into_iter().filter_map(|it| Some(it.seat?.0)).collect();
        network.subnets = reader.each(places.iter().map(|it| it.subnet.clone()).collect()).await;
        let attached = |field| -> BTreeSet<_> {
            network.subnets.values().filter_map(|it| linked(&it.properties.rest, field)).collect()
        };
        let (mut groups, tables) = (attached(SECURITY_GROUP), attached(ROUTE_TABLE));
        groups.extend(places.iter().filter_map(|it| it.nic_group.clone()));
        network.security_groups = reader.each(groups).await;
        network.route_tables = reader.each(tables).await;
        network.virtual_networks =
            reader.each(places.iter().filter_map(|it| it.subnet.parent()).collect()).await;
        network.failures = reader.failures;
        Ok(network)
    }

    fn pools(&self, asked: &Asked<'_>, config: &Config) -> Vec<&Pool> {
        let public_ip = |id: &_| self.public_ips.get(id);
        let network = services_trace::Network::new(&self.balancers, public_ip, |_| Vec::new());
        let service = asked.listening(config);
        let fronts = Family::BOTH.into_iter().filter_map(|it| network.front_of(&service, it));
        fronts.flat_map(|front| front.balancer.properties.pools.iter()).collect()
    }
}

/// A member that is given by address is looked for among the Nodes' machines.
fn nic_lists(pools: &[&Pool], nodes: &[Node]) -> BTreeSet<Scope> {
    let mut members = pools.iter().flat_map(|pool| pool.properties.members.iter());
    let has_addresses = members.any(|member| member.properties.address.is_some());
    let machines = nodes.iter().filter_map(Node::machine).filter(|_| has_addresses);
    let nics = pools.iter().flat_map(|pool| pool.properties.interfaces.iter().map(|it| &it.id));
    let list = |id: &ResourceId| {
        let top = std::iter::successors(Some(id.clone()), ResourceId::parent).last();
        let set = top.filter(|top| top.is(Kind::SCALE_SET));
        set.map_or_else(|| Scope::Interfaces(id.group()), Scope::InstanceInterfaces)
    };
    nics.chain(machines).map(list).collect()
}

struct Reader<'a> {
    arm: &'a Client,
    failures: Vec<String>,
}

impl Reader<'_> {
    async fn lists<P>(&mut self, scopes: BTreeSet<Scope>) -> BTreeMap<ResourceId, Tracked<P>>
    where
        P: Default + PartialEq + DeserializeOwned,
    {
        let paths: Vec<_> = scopes.iter().filter_map(Scope::path).collect();
        let lists = join_all(paths.iter().map(|path| self.arm.list::<Tracked<P>>(path, &[]))).await;
        let lists: Vec<_> = lists.into_iter().filter_map(|list| self.keep(list)).collect();
        let found = lists.into_iter().flat_map(|listed| self.readable(listed));
        found.map(|resource| (resource.id.clone(), resource)).collect()
    }

    async fn each<T: DeserializeOwned>(
        &mut self,
        ids: BTreeSet<ResourceId>,
    ) -> BTreeMap<ResourceId, T> {
        let replies = join_all(ids.iter().map(|id| self.arm.get(id))).await;
        ids.into_iter()
            .zip(replies)
            .filter_map(|(id, reply)| Some((id, self.keep(reply)?)))
            .collect()
    }

    fn readable<T>(&mut self, listed: Listed<T>) -> Vec<T> {
        self.failures.extend(listed.unreadable.iter().map(ToString::to_string));
        listed.items
    }

    fn keep<T>(&mut self, reply: arm::Result<T>) -> Option<T> {
        reply.inspect_err(|error| self.failures.push(error.to_string())).ok()
    }
}
