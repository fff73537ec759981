//! With several Standard load balancers, each Node serves one of them and its internal twin.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use azure::Name;
use azure::config::BalancerConfig;
use foldhash::HashSet;

use super::joining;
use crate::observed::Step;
use crate::planner::{Round, names};
use crate::{Family, Node};

pub struct Assignment<'a>(Step<BTreeMap<&'a Name, Vec<&'a Node>>>);

impl<'a> Assignment<'a> {
    /// `in_use` names the load balancers whose cluster pool a Service uses.
    pub(super) fn new(round: &Round<'a>, in_use: BTreeSet<Name>) -> Self {
        let exists = |entry: &&BalancerConfig| {
            in_use.contains(&entry.name)
                || round.balancers.iter().any(|built| names::stem(built.id()) == entry.name)
        };
        let entries: Vec<_> = round.config.balancers.iter().filter(exists).collect();
        Self(if entries.is_empty() { Ok(BTreeMap::new()) } else { assign(round, &entries) })
    }

    pub fn nodes_of(&self, balancer: &Name) -> Step<Vec<&'a Node>> {
        self.0
            .as_ref()
            .map(|nodes| nodes.get(balancer).cloned().unwrap_or_default())
            .map_err(Clone::clone)
    }
}

fn assign<'a>(
    round: &Round<'a>,
    entries: &[&'a BalancerConfig],
) -> Step<BTreeMap<&'a Name, Vec<&'a Node>>> {
    let present = LazyCell::new(|| -> BTreeMap<&Name, _> {
        entries.iter().map(|entry| (&entry.name, present_addresses(round, &entry.name))).collect()
    });
    let mut assigned: BTreeMap<&Name, Vec<&Node>> = BTreeMap::new();
    let mut newcomers = Vec::new();
    for node in joining(round) {
        let set = round.machines.set_name(node)?;
        if let Some(primary) = entries.iter().find(|it| set.as_ref() == Some(&it.primary_vm_set)) {
            assigned.entry(&primary.name).or_default().push(node);
            continue;
        }
        let candidates = by_selector(entries, node);
        let is_in = |name: &&&Name| {
            present
                .get(**name)
                .is_some_and(|it| node.addresses.iter().any(|address| it.contains(address)))
        };
        match candidates.iter().find(is_in) {
            Some(name) => assigned.entry(name).or_default().push(node),
            None => newcomers.push((node, candidates)),
        }
    }
    for (node, candidates) in newcomers {
        match candidates.into_iter().min_by_key(|name| assigned.get(name).map_or(0, Vec::len)) {
            Some(name) => assigned.entry(name).or_default().push(node),
            None => round.warn_node(
                node,
                "FailedToFindLoadBalancerForNode",
                "no existing load balancer takes this Node: see primaryVMSet and nodeSelector"
                    .into(),
            ),
        }
    }
    Ok(assigned)
}

/// Those whose selector matches; failing that, those without one.
fn by_selector<'a>(entries: &[&'a BalancerConfig], node: &Node) -> Vec<&'a Name> {
    let verdict = |entry: &BalancerConfig| {
        entry.node_selector.as_ref().filter(|it| !it.is_empty()).map(|it| it.matches(&node.labels))
    };
    let with = |wanted| -> Vec<_> {
        entries.iter().filter(|entry| verdict(entry) == wanted).map(|entry| &entry.name).collect()
    };
    Some(with(Some(true))).filter(|matching| !matching.is_empty()).unwrap_or_else(|| with(None))
}

fn present_addresses(round: &Round<'_>, stem: &Name) -> HashSet<IpAddr> {
    let twins = round.balancers.iter().filter(|built| names::stem(built.id()) == *stem);
    let pools = twins.flat_map(|built| {
        Family::BOTH
            .map(|it| built.resource.properties.pool(&names::cluster_pool(round.settings, it)))
    });
    pools
        .flatten()
        .flat_map(|pool| pool.properties.members.iter())
        .filter_map(|member| member.properties.address())
        .collect()
}
