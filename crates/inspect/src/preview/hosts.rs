//! The Node controllers' side of a rehearsal.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use k8s_openapi::api::core::v1::Node;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use nodes_plan::{Cluster, Edit, Host, Memory, Now, Plan, Settings};
use reconcile::{Observed, Policy};

use super::Remark;
use crate::survey::Ledgers;

pub struct Hosts {
    settings: Settings,
    cluster: Cluster,
    memory: Memory,
    /// By UID.
    nodes: BTreeMap<String, Node>,
    /// What was done to them.
    pub changes: Vec<Remark>,
    pub deleted: Vec<String>,
}

/// What became of a Node that was edited.
pub enum Edited<'a> {
    Changed(&'a Node),
    Deleted(Box<Node>),
}

impl Hosts {
    pub fn new(
        settings: Settings,
        policy: Policy,
        nodes: Vec<Node>,
        selected: Option<BTreeSet<String>>,
        ledgers: &Ledgers,
    ) -> Self {
        let nodes: BTreeMap<_, _> =
            nodes.into_iter().map(|node| (node.uid().unwrap_or_default(), node)).collect();
        let hosts = nodes.iter().map(|(uid, node)| (uid.clone(), Host::parse(node))).collect();
        let cluster = Cluster { hosts, selected, ..Cluster::default() };
        let memory = ledgers.node_memory(policy, &cluster);
        Self { settings, cluster, memory, nodes, changes: Vec::new(), deleted: Vec::new() }
    }

    pub fn plan(&self, observed: &Observed, instant: Instant) -> Plan {
        let now = Now { instant, time: Timestamp::now() };
        nodes_plan::plan(&self.settings, &self.cluster, observed, &self.memory, now)
    }

    pub fn learn(&mut self, plan: &Plan) {
        self.memory.learn(&self.cluster, plan);
    }

    pub fn name(&self, uid: &str) -> &str {
        self.cluster.hosts.get(uid).map_or("", |host| &host.name)
    }

    /// `None` if nothing changed. The network condition only repeats what the route table says, and is left out.
    pub fn edit(&mut self, uid: &str, edit: &Edit) -> Option<Edited<'_>> {
        let subject = format!("Node {}", self.name(uid));
        let mut tell = |message: String| self.changes.push(Remark::new(&subject, message));
        if edit.deletes {
            tell("is deleted".into());
            self.deleted.push(subject);
            self.cluster.hosts.remove(uid);
            return self.nodes.remove(uid).map(|node| Edited::Deleted(Box::new(node)));
        }
        let node = self.nodes.get_mut(uid)?;
        let before = node.clone();
        let spec = node.spec.get_or_insert_default();
        if let Some(id) = &edit.provider_id {
            tell(format!("gets the provider ID {id}"));
            spec.provider_id = Some(id.clone());
        }
        if let Some(taints) = &edit.taints {
            let had = spec.taints.replace(taints.clone()).unwrap_or_default();
            let (lost, got) = (
                had.iter().filter(|it| !taints.contains(it)),
                taints.iter().filter(|it| !had.contains(it)),
            );
            lost.for_each(|taint| tell(format!("loses the taint {}", taint.key)));
            got.for_each(|taint| tell(format!("gets the taint {}", taint.key)));
        }
        if let Some(ranges) = &edit.pod_ranges {
            let ranges: Vec<_> = ranges.iter().map(ToString::to_string).collect();
            tell(format!("gets the pod range {}", ranges.join(" and ")));
            spec.pod_cidrs = Some(ranges);
        }
        if let Some(addresses) = &edit.addresses {
            let listed: Vec<_> = addresses.iter().map(|it| it.address.as_str()).collect();
            tell(format!("gets the addresses {}", listed.join(", ")));
            node.status.get_or_insert_default().addresses = Some(addresses.clone());
        }
        if !edit.labels.is_empty() {
            let listed: Vec<_> =
                edit.labels.iter().map(|(key, it)| format!("{key}={it}")).collect();
            tell(format!("gets the labels {}", listed.join(", ")));
            node.labels_mut().extend(edit.labels.clone());
        }
        self.cluster.hosts.insert(uid.to_owned(), Host::parse(node));
        (*node != before).then_some(Edited::Changed(node))
    }
}
