//! Nodes that wait in vain to be initialised.

use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use nodes_plan::Host;

use super::{Check, Cluster, Finding, Level};
use crate::words::count;

impl Cluster<'_> {
    pub(super) fn nodes(&self) -> Finding {
        let is_stuck = |node: &&Node| {
            Host::parse(node).is_uninitialised()
                && self.is_overdue(node.metadata.creation_timestamp.as_ref())
        };
        let stuck: Vec<_> =
            self.objects.nodes.iter().filter(is_stuck).map(Node::name_any).collect();
        let text = format!("{} not initialised, and closed to pods", count(stuck.len(), "Node"));
        let remedy = "Read the Node's Events, and the log of lazuli node on it. Without that pod, the controller needs cloud-node in --controllers.";
        let finding = Check::Nodes.finds(Level::Problem, text, remedy).listing(stuck);
        finding.unwrap_or_else(|| Check::Nodes.ok("none is stuck uninitialised"))
    }
}
