//! Pod ranges that the route table does not send to their Nodes.

use std::collections::{BTreeMap, BTreeSet};

use azure::model::RouteTable;
use azure::{Config, Model, Scope};
use ipnet::IpNet;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use nodes_plan::{Host, ROUTE_FAILED};
use reconcile::Observed;

use super::{Check, Cluster, Finding, Level};
use crate::words::count;

/// The reasons that a route controller, Lazuli's or upstream's, gives the condition `NetworkUnavailable`.
const REASONS: [&str; 2] = ["RouteCreated", "NoRouteCreated"];
/// The reason while a Node waits for its first route.
const AWAITING: &str = "NodeInitialization";

fn has_network_reason(node: &Node, reasons: &[&str]) -> bool {
    let mut conditions = node.status.iter().flat_map(|it| it.conditions.iter().flatten());
    let condition = conditions.find(|it| it.type_ == "NetworkUnavailable");
    condition.and_then(|it| it.reason.as_deref()).is_some_and(|it| reasons.contains(&it))
}

impl Cluster<'_> {
    /// The Nodes' pod ranges, if a Node's condition or a route shows that the cluster routes them through Azure.
    pub(super) fn routed_ranges(&self, config: &Config, observed: &Observed) -> Option<Vec<IpNet>> {
        let nodes = &self.objects.nodes;
        let ranges: BTreeSet<_> =
            nodes.iter().filter_map(|node| Host::parse(node).pod_ranges).flatten().collect();
        let table = config.route_table.as_ref().and_then(|id| {
            RouteTable::within(observed.listings.get(&Scope::RouteTable(id.clone()))?.get(id)?)
        });
        let routes = table.into_iter().flat_map(|table| table.properties.routes.iter());
        let mut prefixes = routes.filter_map(|it| it.properties.prefix.as_ref()?.parse().ok());
        let is_routed = prefixes.any(|prefix| ranges.contains(&prefix))
            || nodes
                .iter()
                .any(|it| has_network_reason(it, &REASONS) || has_network_reason(it, &[AWAITING]));
        is_routed.then(|| ranges.into_iter().collect())
    }

    pub(super) fn missing_routes(
        &self,
        cluster: &nodes_plan::Cluster,
        plan: &nodes_plan::Plan,
    ) -> Option<Finding> {
        let unrouted =
            plan.unrouted.iter().map(|uid| (uid, "its route is missing or leads elsewhere"));
        let refused = plan.notices.iter().filter(|(_, notice)| notice.reason == ROUTE_FAILED);
        let causes: BTreeMap<_, _> =
            unrouted.chain(refused.map(|(uid, notice)| (uid, notice.message.as_str()))).collect();
        // A new Node is given time for its first route.
        let is_due = |node: &&Node| {
            has_network_reason(node, &REASONS)
                || self.is_overdue(node.metadata.creation_timestamp.as_ref())
        };
        let describe = |node: &Node| {
            let uid = node.uid()?;
            let (cause, host) = (causes.get(&uid)?, cluster.hosts.get(&uid)?);
            let ranges: Vec<_> = host.pod_ranges.iter().flatten().map(IpNet::to_string).collect();
            Some(format!("{} ({}): {cause}", host.name, ranges.join(", ")))
        };
        let items: Vec<_> = self.objects.nodes.iter().filter(is_due).filter_map(describe).collect();
        let text = format!("other Nodes cannot reach the pods of {}", count(items.len(), "Node"));
        let remedy = "The controller writes routes unless --configure-cloud-routes is off. If one stays missing, the Node's Event FailedToCreateRoute has Azure's answer.";
        Check::Routes.finds(Level::Problem, text, remedy).listing(items)
    }
}
