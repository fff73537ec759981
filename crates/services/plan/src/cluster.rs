//! What Kubernetes asks for.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use k8s_openapi::api::discovery::v1::{Endpoint, EndpointSlice};
use reconcile::{Labels, ServiceId};

use crate::node::{Membership, Node};
use crate::parse::Service;

/// The lists must be complete: a missing Service or Node counts as gone.
#[derive(Clone, Debug, Default)]
pub struct Cluster {
    pub services: BTreeMap<ServiceId, Arc<Service>>,
    pub nodes: BTreeMap<String, Node>,
    /// The Nodes in the EndpointSlices of each Service that has any, by `namespace/name`.
    pub endpoints: BTreeMap<String, BTreeSet<String>>,
    /// Those of them with a ready endpoint. `None` until EndpointSlices have been listed.
    pub ready_endpoints: Option<BTreeMap<String, BTreeSet<String>>>,
    /// The labels of the namespaces read so far, or why they cannot be read.
    pub namespaces: BTreeMap<String, Result<Labels, String>>,
}

impl Cluster {
    /// The Nodes that belong in a backend pool.
    pub(crate) fn joining_nodes(&self) -> impl Iterator<Item = &Node> {
        self.nodes.values().filter(|node| node.membership == Membership::Joins)
    }
}

/// Kubernetes reads a missing condition as ready.
pub fn is_ready(endpoint: &Endpoint) -> bool {
    endpoint.conditions.as_ref().and_then(|it| it.ready) != Some(false)
}

/// The Nodes on which a slice has a ready endpoint.
pub fn ready_nodes(slice: &EndpointSlice) -> impl Iterator<Item = String> {
    slice.endpoints.iter().filter(|it| is_ready(it)).filter_map(|it| it.node_name.clone())
}
