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

pub struct NodeAssignment<'a>(Step<NodesByBalancer<'a>>);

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
        let mut assigned = assign(input, view, &all, notices);
        // A load balancer that Azure has yet to make takes no Node from one that serves.
        if existing.len() < all.len() {
            let now = assign(input, view, &existing, &mut BTreeSet::new());
            assigned = assigned.and_then(|later| Ok(later.into_iter().chain(now?).collect()));
        }
        Self(assigned)
    }

    pub fn nodes_of(&self, balancer: &Name) -> Step<Vec<&'a Node>> {
        let assigned = self.0.as_ref().map_err(Clone::clone)?;
        Ok(assigned.get(balancer).cloned().unwrap_or_default())
    }
}

fn assign<'a>(
    input: Input<'a>,
    view: &mut View<'a>,
    entries: &[&'a BalancerConfig],
    notices: &mut BTreeSet<(String, Notice)>,
) -> Step<NodesByBalancer<'a>> {
    let (mut assigned, mut others) = (NodesByBalancer::new(), Vec::new());
    let sets = NodeSets::read(view, input.cluster.joining_nodes().filter(|_| !entries.is_empty()))?;
    for (node, set) in &sets.known {
        match entries.iter().find(|entry| set.as_ref() == Some(&entry.primary_vm_set)) {
            Some(primary) => assigned.entry(&primary.name).or_default().push(node),
            None => others.push((*node, by_selector(entries, node))),
        }
    }
    let is_done = others.is_empty() && sets.unreadable.is_empty();
    let present = if is_done { HashMap::default() } else { present_addresses(input) };
    let mut stays = |node: &'a Node, candidates: &[&'a Name]| {
        let is_in = |name: &&&Name| {
            node.addresses.iter().filter_map(|it| present.get(it)).flatten().any(|it| it == **name)
        };
        candidates
            .iter()
            .find(is_in)
            .map(|name| assigned.entry(name).or_default().push(node))
            .is_some()
    };
    others.retain(|(node, candidates)| !stays(node, candidates));
    // A Node whose set is unknown stays wherever it is.
    let all: Vec<_> = entries.iter().map(|entry| &entry.name).collect();
    for (node, _) in &sets.unreadable {
        stays(node, &all);
    }
    notices.extend(sets.notices());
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

/// The load balancers whose cluster pools have each address.
fn present_addresses(input: Input<'_>) -> HashMap<IpAddr, Vec<Name>> {
    let mut present: HashMap<_, Vec<_>> = HashMap::default();
    for balancer in &input.network.balancers {
        let (stem, pools) = (names::stem(balancer.id()), balancer.resource.properties.pools.iter());
        let pools = pools.filter(|pool| names::is_cluster_pool(input.settings, &pool.name));
        for address in pools
            .flat_map(|it| it.properties.members.iter())
            .filter_map(|it| it.properties.address())
        {
            present.entry(address).or_default().push(stem.clone());
        }
    }
    present
}
