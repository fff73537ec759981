//! The Kubernetes half.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;

use anyhow::{Context, Result};
use azure::Config;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Namespace, Node, Service};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::api::ListParams;
use kube::{Api, Client, Resource, ResourceExt};
use reconcile::Labels;
use serde::de::DeserializeOwned;
use services_plan::Cluster;

use super::Ledgers;

const SLICE_OWNER: &str = "kubernetes.io/service-name";
const PAGE: u32 = 500;

/// Kubernetes' objects at one moment. Tests can fill it in by hand.
#[derive(Clone, Debug, Default)]
pub struct Objects {
    /// Of every type.
    pub services: Vec<Service>,
    pub nodes: Vec<Node>,
    /// By their Service's `namespace/name`.
    pub slices: BTreeMap<String, Vec<EndpointSlice>>,
    /// The labels of the namespaces that a `serviceNamespaceSelector` has to see.
    pub namespaces: BTreeMap<String, Labels>,
    pub ledgers: Ledgers,
}

impl Objects {
    /// Lists what the controller would watch, with no more rights than it has. So there are slices only with
    /// several load balancers; [`Objects::list_slices`] adds others.
    pub async fn list(kube: &Client, leases: &Api<Lease>, config: &Config) -> Result<Self> {
        let (services, nodes) = tokio::try_join!(
            list(Api::all(kube.clone()), ListParams::default(), |_| {}),
            list(Api::all(kube.clone()), ListParams::default(), drop_images),
        )?;
        // The controller stores a record before it reports on a Service, so the ledgers are read last.
        let ledgers = Ledgers::read(leases).await;
        let mut objects = Self { services, nodes, ledgers, ..Self::default() };
        if !config.balancers.is_empty() {
            objects.add_slices(Api::all(kube.clone()), SLICE_OWNER).await?;
        }
        objects.read_namespaces(kube, config).await?;
        Ok(objects)
    }

    /// Adds the slices of one Service, which must be one of `services`.
    pub async fn list_slices(&mut self, kube: &Client, namespace: &str, name: &str) -> Result<()> {
        self.slices.remove(&format!("{namespace}/{name}"));
        let api = Api::namespaced(kube.clone(), namespace);
        self.add_slices(api, &format!("{SLICE_OWNER}={name}")).await
    }

    /// Adds the slices of every Service, or of those in one namespace.
    pub async fn list_all_slices(&mut self, kube: &Client, namespace: Option<&str>) -> Result<()> {
        // With several load balancers, `list` has them already.
        if !self.slices.is_empty() {
            return Ok(());
        }
        let all = || Api::all(kube.clone());
        let api = namespace.map_or_else(all, |name| Api::namespaced(kube.clone(), name));
        self.add_slices(api, SLICE_OWNER).await
    }

    async fn add_slices(&mut self, api: Api<EndpointSlice>, selector: &str) -> Result<()> {
        for slice in list(api, ListParams::default().labels(selector), |_| {}).await? {
            if let Some((namespace, name)) = slice.namespace().zip(slice.labels().get(SLICE_OWNER))
            {
                self.slices.entry(format!("{namespace}/{name}")).or_default().push(slice);
            }
        }
        Ok(())
    }

    /// Reads the [missing](Self::missing_namespaces) namespaces that exist. One by one: that is the controller's right.
    pub async fn read_namespaces(&mut self, kube: &Client, config: &Config) -> Result<()> {
        let api = Api::<Namespace>::all(kube.clone());
        for name in self.missing_namespaces(config) {
            let found = api.get_metadata_opt(&name).await;
            let found = found.with_context(|| format!("cannot read namespace {name}"))?;
            self.namespaces.extend(found.map(|it| (name, it.metadata.labels.unwrap_or_default())));
        }
        Ok(())
    }

    /// The namespaces whose labels a plan may need, and which are not in `namespaces`.
    pub fn missing_namespaces(&self, config: &Config) -> BTreeSet<String> {
        if config.balancers.iter().all(|entry| entry.namespace_selector.is_none()) {
            return BTreeSet::new();
        }
        let ours = self.services.iter().filter_map(|it| services_plan::Service::parse(it, config));
        ours.map(|it| it.namespace).filter(|name| !self.namespaces.contains_key(name)).collect()
    }

    pub fn service(&self, namespace: &str, name: &str) -> Option<&Service> {
        self.services.iter().find(|service| is_named(service, namespace, name))
    }

    /// The objects as the Service planner takes them.
    pub fn cluster(&self, config: &Config) -> Cluster {
        let services =
            self.services.iter().filter_map(|it| services_plan::Service::parse(it, config));
        let nodes = self.nodes.iter().map(|it| services_plan::Node::parse(it, config));
        let hosts = |slices: &[EndpointSlice]| {
            let endpoints = slices.iter().flat_map(|slice| &slice.endpoints);
            endpoints.filter_map(|endpoint| endpoint.node_name.clone()).collect()
        };
        Cluster {
            services: services.map(|service| (service.id.clone(), service.into())).collect(),
            nodes: nodes.map(|node| (node.name.clone(), node)).collect(),
            endpoints: self
                .slices
                .iter()
                .map(|(service, slices)| (service.clone(), hosts(slices)))
                .collect(),
            ready_endpoints: Some(
                self.slices
                    .iter()
                    .map(|(service, slices)| {
                        (
                            service.clone(),
                            slices.iter().flat_map(services_plan::ready_nodes).collect(),
                        )
                    })
                    .collect(),
            ),
            namespaces: (self.namespaces.iter())
                .map(|(name, labels)| (name.clone(), Ok(labels.clone())))
                .collect(),
        }
    }
}

pub(crate) fn is_named(Service { metadata, .. }: &Service, namespace: &str, name: &str) -> bool {
    (metadata.namespace.as_deref(), metadata.name.as_deref()) == (Some(namespace), Some(name))
}

/// The UIDs of the Nodes that match a label selector.
pub async fn selected_nodes(kube: &Client, selector: &str) -> Result<BTreeSet<String>> {
    let params = ListParams::default().labels(selector);
    let nodes = Api::<Node>::all(kube.clone()).list_metadata(&params).await;
    Ok(nodes.context("cannot select Nodes")?.iter().filter_map(ResourceExt::uid).collect())
}

/// They are most of a Node.
fn drop_images(node: &mut Node) {
    node.status.iter_mut().for_each(|status| status.images = None);
}

/// Every page or an error. `slim` drops what is not worth keeping.
pub(super) async fn list<K>(api: Api<K>, params: ListParams, slim: fn(&mut K)) -> Result<Vec<K>>
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug,
{
    let (mut params, mut all) = (params.limit(PAGE), Vec::new());
    loop {
        let page = api.list(&params).await;
        let page = page.with_context(|| format!("cannot list {}s", K::kind(&())))?;
        for mut object in page.items {
            object
                .meta_mut()
                .managed_fields
                .iter_mut()
                .flatten()
                .for_each(|it| it.fields_v1 = None);
            slim(&mut object);
            all.push(object);
        }
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            return Ok(all);
        }
    }
}
