//! One look at Kubernetes and at Azure, and what the controller's planner makes of it.

mod cloud;
mod ledgers;
mod objects;
mod vitals;

use k8s_openapi::jiff::Timestamp;
use nodes_plan::{Host, Now};
use reconcile::Policy;
use services_plan::{Plan, Settings};

pub use self::cloud::{Azure, read_only};
pub use self::ledgers::Ledgers;
pub(crate) use self::objects::is_named;
pub use self::objects::{Objects, selected_nodes};
pub use self::vitals::{Election, Unread, Vitals};

/// The plan of a controller that has just started, once all its reads have been answered and every
/// Service has its finalizer. Without that, the planner does not say what it would refuse.
///
/// A read that failed is in [`Azure::failures`], and the plan refuses what depends on it.
pub async fn plan_once_taken_up(settings: &Settings, objects: &Objects, azure: &mut Azure) -> Plan {
    let mut cluster = objects.cluster(&settings.config);
    cluster.services.values_mut().for_each(|it| std::sync::Arc::make_mut(it).has_finalizer = true);
    let memory = objects.ledgers.service_memory(Policy::default());
    loop {
        let plan = services_plan::plan(settings, &cluster, azure.observed(), &memory);
        if !azure.read(&plan.reads).await {
            return plan;
        }
    }
}

/// The first plan of the Node controllers, with the Nodes that it is about. Failed reads are as above.
pub async fn plan_nodes(
    settings: &nodes_plan::Settings,
    objects: &Objects,
    azure: &mut Azure,
) -> (nodes_plan::Cluster, nodes_plan::Plan) {
    let hosts = objects.nodes.iter().map(Host::parse).map(|host| (host.uid.clone(), host));
    let cluster = nodes_plan::Cluster { hosts: hosts.collect(), ..Default::default() };
    let memory = objects.ledgers.node_memory(Policy::default(), &cluster);
    loop {
        let now = Now { instant: apply::now(), time: Timestamp::now() };
        let plan = nodes_plan::plan(settings, &cluster, azure.observed(), &memory, now);
        if !azure.read(&plan.reads).await {
            return (cluster, plan);
        }
    }
}
