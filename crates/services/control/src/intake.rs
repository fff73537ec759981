//! Carries what the watches see into the plan's picture of the cluster.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::{self as core, ObjectReference};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::runtime::watcher;
use kube::{Api, Resource, ResourceExt};
use reconcile::ServiceId;
use runtime::Context;
use runtime::watch::{Change, watch};
use services_plan::{Node, Outcome, Plan, Service, ready_nodes};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use crate::reconciler::Reconciler;
use crate::reporter::Reporter;

const SLICE_OWNER: &str = "kubernetes.io/service-name";

pub enum Sighting {
    Services(Change<Box<(Service, ObjectReference)>>),
    Nodes(Change<Node>),
    Slices(Change<Slice>),
}

#[derive(PartialEq)]
pub struct Slice {
    service: String,
    nodes: BTreeSet<String>,
    ready: BTreeSet<String>,
}

/// What is known of the watched objects, by UID.
pub struct Intake {
    /// Only with several load balancers does a Local Service have a pool of its own.
    pools_follow_slices: bool,
    services: Option<BTreeMap<String, ServiceId>>,
    nodes: Option<BTreeMap<String, String>>,
    slices: Option<BTreeMap<String, Slice>>,
}

pub fn start_watches(
    context: &Context,
    mut nodes: mpsc::UnboundedReceiver<Change<Node>>,
    tasks: &mut JoinSet<()>,
) -> mpsc::UnboundedReceiver<Sighting> {
    let (sender, receiver) = mpsc::unbounded_channel();
    let (config, to) = (context.config.clone(), sender.clone());
    let (wants_slices, mut slices_wanted) =
        tokio::sync::watch::channel(!config.balancers.is_empty());
    let parse = move |object: &core::Service| {
        let reference = ObjectReference {
            resource_version: object.resource_version(),
            ..object.object_ref(&())
        };
        let service = Service::parse(object, &config)?;
        if service.is_local() {
            wants_slices.send_replace(true);
        }
        Some(Box::new((service, reference)))
    };
    let all = watcher::Config::default;
    tasks.spawn(watch(Api::all(context.kube.clone()), all(), parse, move |change| {
        drop(to.send(Sighting::Services(change)))
    }));

    let to = sender.clone();
    tasks.spawn(async move {
        while let Some(change) = nodes.recv().await {
            drop(to.send(Sighting::Nodes(change)));
        }
    });

    let deliver = move |change| drop(sender.send(Sighting::Slices(change)));
    let slices =
        watch(Api::all(context.kube.clone()), all().labels(SLICE_OWNER), Slice::parse, deliver);
    // Many clusters have no Local Service, and some do not grant the right.
    tasks.spawn(async move {
        if slices_wanted.wait_for(|it| *it).await.is_ok() {
            slices.await;
        }
    });
    receiver
}

impl Slice {
    fn parse(slice: &EndpointSlice) -> Option<Self> {
        let service = format!("{}/{}", slice.namespace()?, slice.labels().get(SLICE_OWNER)?);
        let nodes = slice.endpoints.iter().filter_map(|endpoint| endpoint.node_name.clone());
        Some(Self { service, nodes: nodes.collect(), ready: ready_nodes(slice).collect() })
    }
}

impl Intake {
    pub fn new(config: &azure::Config) -> Self {
        let pools_follow_slices = !config.balancers.is_empty();
        Self { pools_follow_slices, services: None, nodes: None, slices: None }
    }

    /// Whether every watch has given a complete list.
    pub fn is_synced(&self) -> bool {
        self.services.is_some()
            && self.nodes.is_some()
            && (self.slices.is_some() || !self.pools_follow_slices)
    }

    pub fn node_reference(&self, name: &str) -> Option<ObjectReference> {
        let (uid, _) = self.nodes.as_ref()?.iter().find(|(_, known)| *known == name)?;
        let (kind, api_version) = (Some("Node".into()), Some("v1".into()));
        Some(ObjectReference {
            kind,
            api_version,
            name: Some(name.into()),
            uid: Some(uid.clone()),
            ..Default::default()
        })
    }

    /// Returns whether the plan may have changed.
    pub fn absorb(
        &mut self,
        sighting: Sighting,
        reconciler: &mut Reconciler,
        reporter: &mut Reporter,
        plan: &Plan,
    ) -> bool {
        match sighting {
            Sighting::Services(change) => self.absorb_services(change, reconciler, reporter, plan),
            Sighting::Nodes(change) => self.absorb_nodes(change, reconciler),
            Sighting::Slices(change) => self.absorb_slices(change, reconciler),
        }
    }

    fn absorb_services(
        &mut self,
        change: Change<Box<(Service, ObjectReference)>>,
        reconciler: &mut Reconciler,
        reporter: &mut Reporter,
        plan: &Plan,
    ) -> bool {
        let known = self.services.get_or_insert_default();
        let mut is_news = false;
        for (uid, seen) in change.against(known.keys()) {
            if let Some((service, reference)) = seen.map(|seen| *seen) {
                let before = reconciler.cluster().services.get(&service.id);
                let outcome = plan.services.get(&service.id).map(|report| &report.outcome);
                is_news |= match (before, outcome) {
                    (Some(before), Some(Outcome::Ready(addresses)))
                        if service.is_echo_of(before, addresses) =>
                    {
                        false
                    }
                    _ => before.is_none_or(|before| **before != service),
                };
                reporter.track(
                    &service,
                    reference,
                    before.is_some_and(|before| !before.asks_the_same(&service)),
                );
                known.insert(uid, service.id.clone());
                reconciler.set_service(service);
            } else if let Some(id) = known.remove(&uid) {
                reconciler.remove_service(&id);
                reporter.forget(&id);
                is_news = true;
            }
        }
        is_news
    }

    fn absorb_nodes(&mut self, change: Change<Node>, reconciler: &mut Reconciler) -> bool {
        let known = self.nodes.get_or_insert_default();
        let mut is_news = false;
        for (uid, seen) in change.against(known.keys()) {
            if let Some(node) = seen {
                is_news |= reconciler.cluster().nodes.get(&node.name) != Some(&node);
                known.insert(uid, node.name.clone());
                reconciler.set_node(node);
            } else if let Some(name) = known.remove(&uid) {
                reconciler.remove_node(&name);
                is_news = true;
            }
        }
        is_news
    }

    fn absorb_slices(&mut self, change: Change<Slice>, reconciler: &mut Reconciler) -> bool {
        let is_first = self.slices.is_none();
        let known = self.slices.get_or_insert_default();
        let mut touched: BTreeMap<String, Option<BTreeSet<String>>> = BTreeMap::new();
        for (uid, seen) in change.against(known.keys()) {
            if known.get(&uid) != seen.as_ref() {
                let before = known.remove(&uid);
                touched
                    .extend(before.iter().chain(&seen).map(|slice| (slice.service.clone(), None)));
                known.extend(seen.map(|slice| (uid, slice)));
            }
        }
        let mut ready: BTreeMap<_, _> =
            touched.keys().map(|it| (it.clone(), BTreeSet::new())).collect();
        for slice in known.values() {
            if let Some(nodes) = touched.get_mut(&slice.service) {
                nodes.get_or_insert_default().extend(slice.nodes.iter().cloned());
                ready.entry(slice.service.clone()).or_default().extend(slice.ready.iter().cloned());
            }
        }
        let cluster = reconciler.cluster();
        let mut local = cluster.services.values().filter(|it| it.is_local());
        let is_news = (is_first || local.any(|service| touched.contains_key(service.key.as_str())))
            && (self.pools_follow_slices || cluster.nodes.values().any(|it| it.is_leaving));
        reconciler.set_ready_endpoints(ready);
        touched.into_iter().for_each(|(service, nodes)| reconciler.set_endpoints(service, nodes));
        is_news
    }
}
