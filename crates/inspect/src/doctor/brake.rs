//! Removals that the brake holds.

use super::{Check, Finding, Level};
use crate::survey::Ledgers;
use crate::words::count;

const RELEASE: &str = "Restart the machines' kubelets to get the Nodes back, or delete the machines. To remove the entries while they run, set --brake-percent=100 for a while.";

/// The ledgers say what the running controller holds. It stores nothing of held Nodes, so those come from a plan.
pub fn held(
    ledgers: &Ledgers,
    cluster: &nodes_plan::Cluster,
    plan: &nodes_plan::Plan,
) -> Vec<Finding> {
    let mut findings = Vec::new();
    for (what, machines) in ["pool entries", "routes"].into_iter().zip(ledgers.held()) {
        let text =
            format!("it holds the {what} of {} without a Node", count(machines.len(), "machine"));
        let machines = machines.into_iter().map(String::from).collect();
        findings.extend(Check::Brake.finds(Level::Problem, text, RELEASE).listing(machines));
    }
    let kept = plan.notices.iter().filter(|(_, it)| it.reason == reconcile::brake::REASON);
    let nodes: Vec<_> =
        kept.filter_map(|(uid, _)| Some(cluster.hosts.get(uid)?.name.clone())).collect();
    let text = format!("it keeps {} whose machines seem gone", count(nodes.len(), "Node"));
    let remedy = "If the machines are gone, delete the Nodes: kubectl delete node.";
    findings.extend(Check::Brake.finds(Level::Problem, text, remedy).listing(nodes));
    if findings.is_empty() && ledgers.failure.is_some() {
        let remedy = "Let the kubeconfig get its Leases, to have this checked.";
        findings.push(Check::Brake.finds(Level::Skipped, "the ledger cannot be read", remedy));
    }
    findings
}
