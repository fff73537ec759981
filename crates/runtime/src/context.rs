use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use ipnet::IpNet;
use k8s_openapi::api::coordination::v1::Lease;

use crate::Metrics;
use crate::process::Accounts;

/// What the controllers run with.
#[derive(Clone)]
pub struct Context {
    /// The process's own account, which watches and lists.
    pub kube: kube::Client,
    pub accounts: Accounts,
    /// The Leases beside the leader's. Calls are not paced, so they wait behind no burst of patches.
    pub leases: kube::Api<Lease>,
    pub arm: arm::Client,
    pub config: Arc<azure::Config>,
    pub options: Options,
    pub metrics: Metrics,
    /// Set once the watches have their first complete lists.
    pub ready: Arc<AtomicBool>,
}

/// The command line's choices.
#[derive(Clone, Debug, PartialEq)]
pub struct Options {
    pub cluster_name: String,
    pub services: bool,
    pub migrate_legacy_rules: bool,
    pub cloud_node: bool,
    /// `cloud_node` for the Windows Nodes, on which no agent of ours runs.
    pub windows_node: bool,
    pub node_lifecycle: bool,
    pub routes: bool,
    pub node_ipam: bool,
    pub cluster_cidrs: Vec<IpNet>,
    pub service_cidrs: Vec<IpNet>,
    pub cloud_allocator: bool,
    pub mask_ipv4: u8,
    pub mask_ipv6: u8,
    pub route_period: Duration,
    pub node_monitor_period: Duration,
    pub node_status_period: Duration,
    pub node_selector: Option<String>,
}

impl Options {
    pub fn manages_nodes(&self) -> bool {
        self.cloud_node || self.windows_node || self.node_lifecycle || self.routes || self.node_ipam
    }
}
