use std::net::IpAddr;

use azure::{Name, ResourceId};
use ipnet::IpNet;
use k8s_openapi::api::core::v1::{self as core, NodeAddress, NodeCondition, Taint};
use k8s_openapi::jiff::Timestamp;

use reconcile::provider::{GROUP_LABEL, MANAGED_LABEL};
use reconcile::{Labels, Provider, SystemUuid};

pub(crate) const UNINITIALISED: &str = "node.cloudprovider.kubernetes.io/uninitialized";
pub(crate) const PROVIDED_ADDRESSES: &str = "alpha.kubernetes.io/provided-node-ip";
pub(crate) const NETWORK_UNAVAILABLE: &str = "NetworkUnavailable";
pub(crate) const INTERNAL: &str = "InternalIP";
pub(crate) const SIZE: &str = "node.kubernetes.io/instance-type";
pub(crate) const REGION: &str = "topology.kubernetes.io/region";
pub(crate) const ZONE: &str = "topology.kubernetes.io/zone";
pub(crate) const BETA_LABELS: [(&str, &str); 3] = [
    (SIZE, "beta.kubernetes.io/instance-type"),
    (REGION, "failure-domain.beta.kubernetes.io/region"),
    (ZONE, "failure-domain.beta.kubernetes.io/zone"),
];
/// Lists the keys of the taints that Lazuli set. It comes and goes in the same patch as they do.
pub(crate) const SHUTDOWN_RECORD: &str = "lazuli/shutdown-taints";

/// What the Node controllers need of a Node. A heartbeat changes none of it.
#[derive(Clone, Debug, PartialEq)]
pub struct Host {
    pub name: String,
    pub uid: String,
    pub health: Health,
    /// `None` until it has some. They never change afterwards.
    pub pod_ranges: Option<Vec<IpNet>>,
    pub(crate) created: Option<Timestamp>,
    pub(crate) provider: Provider,
    pub(crate) system_uuid: SystemUuid,
    pub(crate) is_managed: bool,
    pub(crate) is_deleting: bool,
    pub(crate) is_windows: bool,
    /// Its machine's resource group, if a label names one.
    pub(crate) group: Option<Name>,
    pub(crate) taints: Vec<Taint>,
    pub(crate) shutdown_record: Option<String>,
    pub(crate) addresses: Vec<NodeAddress>,
    /// The kubelet's `--node-ip`.
    pub(crate) provided_addresses: String,
    pub(crate) is_network_unavailable: Option<bool>,
    /// The deprecated labels that do not yet repeat their successors.
    pub(crate) beta_labels_due: Labels,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    Ready,
    /// The kubelet itself says what it lacks, as it does on every new Node.
    Starting,
    /// The kubelet is silent, or says that the machine is shutting down.
    Lost,
}

impl Host {
    pub fn parse(node: &core::Node) -> Self {
        let metadata = &node.metadata;
        let label = |key: &str| metadata.labels.as_ref()?.get(key);
        let (spec, status) = (node.spec.as_ref(), node.status.as_ref());
        let condition = |kind: &str| {
            status?.conditions.iter().flatten().find(|condition| condition.type_ == kind)
        };
        let ranges = spec.and_then(|spec| spec.pod_cidrs.as_ref()).filter(|it| !it.is_empty());
        let annotation = |key: &str| metadata.annotations.as_ref()?.get(key).cloned();
        Self {
            name: metadata.name.clone().unwrap_or_default(),
            uid: metadata.uid.clone().unwrap_or_default(),
            health: condition("Ready").map_or(Health::Lost, Health::of),
            pod_ranges: ranges
                .map(|ranges| ranges.iter().filter_map(|it| parse_range(it)).collect()),
            created: metadata.creation_timestamp.as_ref().map(|time| time.0),
            provider: Provider::of(node),
            system_uuid: SystemUuid::of(node),
            is_managed: !label(MANAGED_LABEL).is_some_and(|it| it.eq_ignore_ascii_case("false")),
            is_deleting: metadata.deletion_timestamp.is_some(),
            is_windows: label("kubernetes.io/os").is_some_and(|it| it == "windows"),
            group: label(GROUP_LABEL).filter(|it| !it.is_empty()).map(|it| it.as_str().into()),
            taints: spec.and_then(|spec| spec.taints.clone()).unwrap_or_default(),
            shutdown_record: annotation(SHUTDOWN_RECORD),
            addresses: status.and_then(|status| status.addresses.clone()).unwrap_or_default(),
            provided_addresses: annotation(PROVIDED_ADDRESSES).unwrap_or_default(),
            is_network_unavailable: condition(NETWORK_UNAVAILABLE).map(|it| it.status != "False"),
            beta_labels_due: (BETA_LABELS.iter())
                .filter(|(stable, beta)| label(stable) != label(beta))
                .filter_map(|(stable, beta)| Some(((*beta).to_owned(), label(stable)?.clone())))
                .collect(),
        }
    }

    pub(crate) fn machine(&self) -> Option<&ResourceId> {
        match &self.provider {
            Provider::Azure(id) => Some(id),
            Provider::Unset | Provider::Other => None,
        }
    }

    pub fn is_uninitialised(&self) -> bool {
        self.taints.iter().any(|taint| taint.key == UNINITIALISED)
    }

    pub(crate) fn internal_addresses(&self) -> Vec<IpAddr> {
        let internal = self.addresses.iter().filter(|address| address.type_ == INTERNAL);
        internal.filter_map(|address| address.address.parse().ok()).collect()
    }

    pub(crate) fn ranges(&self) -> &[IpNet] {
        self.pod_ranges.as_deref().unwrap_or_default()
    }
}

impl Health {
    fn of(ready: &NodeCondition) -> Self {
        let is_shutting_down =
            ready.message.as_ref().is_some_and(|it| it.contains("shutting down"));
        match (ready.status.as_str(), ready.reason.as_deref()) {
            ("True", _) => Self::Ready,
            ("False", Some("KubeletNotReady")) if !is_shutting_down => Self::Starting,
            _ => Self::Lost,
        }
    }
}

pub(crate) fn parse_range(text: &str) -> Option<IpNet> {
    Some(text.parse::<IpNet>().ok()?.trunc())
}
