//! What Kubernetes shows of the cluster, and of the controller's ledger.

use std::time::Duration;

use azure::Config;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use services_plan::{Condition, Service};

use super::{Check, Finding, Level};
use crate::survey::{Objects, Unread, Vitals};
use crate::words::count;

/// Kubernetes as it was read, and what is asked about it.
#[derive(Clone, Copy)]
pub struct Cluster<'a> {
    pub objects: &'a Objects,
    pub vitals: &'a Vitals,
    pub now: Timestamp,
    /// Work that is younger than this counts as under way, and not as stuck.
    pub grace: Duration,
    /// The one namespace whose Services are judged, if not all.
    pub namespace: Option<&'a str>,
}

impl<'a> Cluster<'a> {
    pub(super) fn is_overdue(&self, since: Option<&Time>) -> bool {
        let age = since.and_then(|it| Duration::try_from(self.now.duration_since(it.0)).ok());
        age.is_some_and(|age| age >= self.grace)
    }

    /// Those that are Lazuli's, in the order of their names.
    pub(super) fn services(&self, config: &Config) -> Vec<(&'a core::Service, Service)> {
        let parsed = |it| Some((it, Service::parse(it, config)?));
        let mut all: Vec<_> = self.objects.services.iter().filter_map(parsed).collect();
        all.retain(|(_, service)| self.namespace.is_none_or(|name| name == service.namespace));
        all.sort_by(|(_, a), (_, b)| a.key.cmp(&b.key));
        all
    }
}

impl Check {
    /// `right` is what the kubeconfig needs, such as `list Nodes`.
    pub(super) fn unread(self, unread: &Unread, right: &str) -> Finding {
        match unread {
            Unread::Forbidden => self.finds(
                Level::Skipped,
                format!("the kubeconfig may not {right}"),
                "Grant it that, to have this checked.",
            ),
            Unread::Failed(why) => self.interrupted(why),
        }
    }
}

/// The controller's own rights cannot be asked about without a POST, so this goes by what it has stored.
pub fn examine_objects(objects: &Objects, config: &Config) -> Finding {
    let (cluster, ledgers) = (objects.cluster(config), &objects.ledgers);
    let (nodes, services) = (cluster.nodes.len(), cluster.services.len());
    let counts = format!("Nodes: {nodes}, LoadBalancer Services: {services}");
    if ledgers.failure.is_some() {
        return Check::Kubernetes
            .ok(format!("{counts}; the ledger cannot be read, and is left out"));
    }
    let is_served = |service: &Service| {
        !service.is_leaving && service.conditions.iter().any(|it| it.kind == Condition::APPLIED)
    };
    let served = cluster.services.values().filter(|it| is_served(it)).count();
    if served == 0 || !ledgers.services.is_empty() {
        return Check::Kubernetes.ok(counts);
    }
    let text = format!("Lazuli has served {}, but has stored no ledger", count(served, "Service"));
    let remedy = "Let the controller get, create and update the Leases lazuli-services-ledger-0 to -15. If it may, pass its --leader-elect-resource-namespace here too. It puts deleted ones back after 5 minutes.";
    Check::Kubernetes.finds(Level::Warning, text, remedy)
}
