//! The Services that Kubernetes no longer has, and that may have left something in Azure.

use std::collections::BTreeMap;
use std::net::IpAddr;

use azure::Name;
use azure::model::{PoolMember, Rule};
use foldhash::HashSet;
use md5::{Digest, Md5};
use reconcile::ServiceId;

use super::service::{ObservedService, Origin, PartsByService};
use crate::input::Input;
use crate::ledger::Claim;
use crate::names;
use crate::observe::{ObservedFrontend, frontend_port};
use crate::parse::{AddressSource, Ports, Service};
use crate::tags::CLUSTER;

/// The Services that the ledger or our load balancers name, and Kubernetes does not have. One is
/// leaving if its orphans are to be removed, or if a successor asks for its address.
pub fn absent_services(input: Input<'_>, parts: &PartsByService<'_>) -> Vec<Service> {
    let (living, ledger) = (&input.cluster.services, &input.memory.ledger);
    let on_ours = parts.iter().filter(|(_, parts)| parts.iter().any(|it| it.balancer.is_ours));
    let ids = on_ours.map(|(id, _)| id).chain(ledger.services.keys());
    let mut absent: BTreeMap<ServiceId, (Vec<&Name>, bool)> = ids
        .filter(|id| !living.contains_key(id))
        .map(|id| (id.clone(), Default::default()))
        .collect();
    for orphan in &input.memory.expired_orphans {
        let unnamed = || ServiceId::from_uid(&format!("{:x}", Md5::digest(orphan.id.as_str())));
        let (keys, is_expired) =
            absent.entry(orphan.service.clone().unwrap_or_else(unnamed)).or_default();
        keys.extend(&orphan.keys);
        *is_expired = true;
    }
    absent.retain(|id, _| !living.contains_key(id));
    let keys_in_use: HashSet<&Name> =
        living.values().filter(|_| !absent.is_empty()).map(|it| &it.key).collect();
    let service = |(id, (keys, is_expired)): (ServiceId, (Vec<&Name>, bool))| {
        let claim = ledger.services.get(&id);
        let recorded = claim.map(|claim| &claim.key);
        let key = recorded.into_iter().chain(keys).find(|key| !keys_in_use.contains(key));
        let mut rules = parts.get(&id).into_iter().flatten().flat_map(|parts| &parts.rules);
        let is_leaving = is_expired
            || rules.any(|(rule, at)| has_successor(input, recorded, rule, at))
            || claim.is_some_and(|it| has_namesake_at_its_address(input, it));
        let key = key.cloned().unwrap_or_else(|| id.as_str().into());
        Service::absent(id, key, is_leaving, input.config)
    };
    absent.into_iter().map(service).collect()
}

/// Whether a Service was made anew on the frontend of an absent one's rule. Without the ledger's
/// word for the name, it must ask for that very port of a rule that leads to our Nodes.
fn has_successor(
    input: Input<'_>,
    key: Option<&Name>,
    rule: &Rule,
    frontend: &ObservedFrontend<'_>,
) -> bool {
    let (it, port) = (&rule.properties, frontend_port(rule));
    let asks_for_port = |service: &Service| {
        names::is_cluster_pool(input.settings, it.pool_name())
            && service.asked().frontend_ports().contains(&port)
    };
    let is_pinned_to_it = |source: &AddressSource| source.pins(frontend.ip(), frontend.address);
    sound_services(input).any(|service| {
        service.asked().addresses.values().any(is_pinned_to_it)
            && key.map_or_else(|| asks_for_port(service), |key| *key == service.key)
    })
}

/// Whether the ledger shows a successor. Unlike the rules, it does so to the end of the removal.
fn has_namesake_at_its_address(input: Input<'_>, claim: &Claim) -> bool {
    let namesakes = sound_services(input).filter(|it| it.key == claim.key);
    let mut sources = namesakes.flat_map(|it| it.asked().addresses.values());
    sources.any(|it| input.pinned_address(it).is_some_and(|it| claim.addresses.contains(&it)))
}

/// The node ports that lead to the Pods of a living Service. Kubernetes gives each to one Service at a time.
pub fn held_node_ports(input: Input<'_>) -> Ports {
    let staying = input.cluster.services.values().filter(|it| !it.is_leaving);
    staying.flat_map(|it| it.asked().node_ports()).collect()
}

/// Whose an absent Service was. Another cluster may share a load balancer, and only its rules' pools and
/// public IPs tell.
pub fn origin(
    input: Input<'_>,
    absent: &ObservedService<'_>,
    node_addresses: &HashSet<IpAddr>,
) -> Origin {
    let is_our_node = |it: &PoolMember| {
        it.properties.address().is_some_and(|it| {
            node_addresses.contains(&it) || input.memory.ledger.nodes.contains_key(&it)
        })
    };
    let of_rule = |(rule, frontend): (&Rule, &ObservedFrontend<'_>)| {
        let name = rule.properties.pool_name();
        let pool = input.network.balancer(frontend.balancer).and_then(|it| it.pool(name));
        let members = pool.map(|it| &it.properties.members).filter(|it| !it.is_empty());
        let ip = frontend.ip().and_then(|it| input.network.ips.get(it));
        match () {
            () if names::is_cluster_pool(input.settings, name) => Origin::OurCluster,
            () if absent.claim.resources.contains(&names::pool_id(frontend.balancer, name)) => {
                Origin::OurCluster
            }
            // Only with several load balancers may a Service of ours have a pool of its own.
            () if input.config.balancers.is_empty() => Origin::OtherCluster,
            () if ip.is_some_and(|it| it.is_managed() && CLUSTER.on(it.resource).is_some()) => {
                Origin::OurCluster
            }
            // Azure gives a deleted machine's address to the next, so all of its traffic must come to our Nodes.
            () if members.is_some_and(|it| it.iter().all(is_our_node)) => Origin::OurCluster,
            () => Origin::Unknown,
        }
    };
    absent.rules().map(of_rule).min().unwrap_or(Origin::OurCluster)
}

fn sound_services(input: Input<'_>) -> impl Iterator<Item = &Service> {
    let all = input.cluster.services.values().map(|it| &**it);
    all.filter(|it| it.has_finalizer && !it.is_leaving && it.problem.is_none())
}
