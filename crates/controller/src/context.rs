use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use ipnet::IpNet;
use plan::nodes::{RangeSettings, Settings, Style};

use crate::Metrics;

/// What the controllers run with.
#[derive(Clone)]
pub struct Context {
    pub kube: kube::Client,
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
    /// What the Node planner runs with; `None` if all its controllers are off.
    pub fn node_settings(&self, config: Arc<azure::Config>) -> Option<Settings> {
        self.manages_nodes().then(|| Settings {
            config,
            initialise: self.cloud_node.then_some(Style { wait_routes: false, beta_labels: true }),
            lifecycle: self.node_lifecycle,
            routes: self.routes.then(|| self.cluster_cidrs.clone()),
            ranges: self.node_ipam.then(|| RangeSettings {
                cluster: self.cluster_cidrs.clone(),
                withheld: self.service_cidrs.clone(),
                mask_ipv4: self.mask_ipv4,
                mask_ipv6: self.mask_ipv6,
                reads_tags: self.cloud_allocator,
            }),
        })
    }

    pub(crate) fn manages_nodes(&self) -> bool {
        self.cloud_node || self.node_lifecycle || self.routes || self.node_ipam
    }
}
