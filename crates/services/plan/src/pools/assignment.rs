//! With several Standard load balancers, each Node serves one of them and its internal twin.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use azure::Name;
use azure::config::BalancerConfig;
use foldhash::HashMap;
use reconcile::{Notice, Step, View};

use crate::input::Input;
use crate::names;
use crate::node::{Node, NodeSets};

type NodesByBalancer<'a> = BTreeMap<&'a Name, Vec<&'a Node>>;

pub struct NodeAssignment<'a> {
    assigned: Step<NodesByBalancer<'a>>,
    /// The Nodes whose sets are unknown. They neither join nor leave any pool.
    pub unplaced: Vec<&'a Node>,
}

impl<'a> NodeAssignment<'a> {
    /// `in_use` names the load balancers whose cluster pool a Service uses.
    pub fn new(
        input: Input<'a>,
        view: &mut View<'a>,
        in_use: BTreeSet<Name>,
        notices: &mut BTreeSet<(String, Notice)>,
    ) -> Self {
        let exists = |entry: &&BalancerConfig| {
            input.network.balancers.iter().any(|it| names::stem(it.id()) == entry.name)
        };
        let all =
            input.config.balancers.iter().filter(|it| exists(it) || in_use.contains(&it.name));
        let all: Vec<_> = all.collect();
        let existing: Vec<_> = all.iter().copied().filter(exists).collect();
        let nodes = input.cluster.joining_nodes().filter(|_| !all.is_empty());
        let sets = match NodeSets::read(view, nodes) {
            Ok(sets) => sets,
            Err(blocked) => return Self { assigned: Err(blocked), unplaced: Vec::new() },
        };
        notices.extend(sets.notices());
        let mut assigned = assign(input, &sets, &all, notices);
        // A load balancer that Azure has yet to make takes no Node from one that serves.
        if existing.len() < all.len() {
            assigned.extend(assign(input, &sets, &existing, &mut BTreeSet::new()));
        }
        Self { assigned: Ok(assigned), unplaced: sets.unplaced() }
    }

    pub fn nodes_of(&self, balancer: &Name) -> Step<Vec<&'a Node>> {
        let assigned = self.assigned.as_ref().map_err(Clone::clone)?;
        Ok(assigned.get(balancer).cloned().unwrap_or_default())
    }
}

fn assign<'a>(
    input: Input<'a>,
    sets: &NodeSets<'a>,
    entries: &[&'a BalancerConfig],
    notices: &mut BTreeSet<(String, Notice)>,
) -> NodesByBalancer<'a> {
    let (mut assigned, mut others) = (NodesByBalancer::new(), Vec::new());
    for (node, set) in &sets.known {
        match entries.iter().find(|entry| set.as_ref() == Some(&entry.primary_vm_set)) {
            Some(primary) => assigned.entry(&primary.name).or_default().push(node),
            None => others.push((*node, by_selector(entries, node))),
        }
    }
    let present = if others.is_empty() { HashMap::default() } else { present_addresses(input) };
    others.retain(|(node, candidates)| {
        let places = node.addresses.iter().filter_map(|it| present.get(it)).flatten();
        let places = places.filter_map(|(is_idle, name)| {
            Some((is_idle, candidates.iter().position(|it| *it == name)?))
        });
        // A pool without a rule is left as it was, so a Node may be in several. It stays where it serves.
        let home = places.min().and_then(|(_, position)| candidates.get(position));
        if let Some(name) = home {
            assigned.entry(name).or_default().push(node);
        }
        home.is_none()
    });
    for (node, candidates) in others {
        match candidates.into_iter().min_by_key(|name| assigned.get(name).map_or(0, Vec::len)) {
            Some(name) => assigned.entry(name).or_default().push(node),
            None => {
                let message =
                    "no existing load balancer takes this Node: see primaryVMSet and nodeSelector";
                let notice =
                    Notice { reason: "FailedToFindLoadBalancerForNode", message: message.into() };
                notices.insert((node.name.clone(), notice));
            }
        }
    }
    assigned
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

/// The load balancers whose cluster pools have each address, each with whether no rule uses that pool.
fn present_addresses(input: Input<'_>) -> HashMap<IpAddr, Vec<(bool, Name)>> {
    let mut present: HashMap<_, Vec<_>> = HashMap::default();
    for balancer in &input.network.balancers {
        let (stem, all) = (names::stem(balancer.id()), &balancer.resource.properties);
        for pool in all.pools.iter().filter(|it| names::is_cluster_pool(input.settings, &it.name)) {
            let is_idle = !balancer.has_rule_to(&pool.name);
            for address in pool.properties.members.iter().filter_map(|it| it.properties.address()) {
                present.entry(address).or_default().push((is_idle, stem.clone()));
            }
        }
    }
    present
}
