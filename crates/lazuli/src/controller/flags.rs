//! The flags that take effect. As in Go, an empty string means that a flag is not set.

use std::time::Duration;

use clap::builder::NonEmptyStringValueParser;
use clap::{Args, Parser};

use super::ignored::Ignored;
use super::selection::{self, Choice};
use crate::logging;
use crate::values::{self, period};

const EXAMPLE: &str = r"Example:
  lazuli controller --cloud-config=/etc/kubernetes/azure.json --cluster-name=kubernetes \
    --allocate-node-cidrs --cluster-cidr=10.244.0.0/16";

/// Run the cloud controller manager. Its flags are those of cloud-provider-azure
#[derive(Parser, Debug)]
#[command(after_help = EXAMPLE, args_override_self = true, mut_args(values::pflag_syntax))]
pub struct Flags {
    /// The path of azure.json
    #[arg(long, value_name = "FILE", default_value = "", hide_default_value = true)]
    pub cloud_config: String,
    /// Any name but an empty one
    #[arg(long, value_name = "NAME", default_value = "azure", value_parser = NonEmptyStringValueParser::new())]
    cloud_provider: String,
    /// Names and tags the cluster's resources in Azure
    #[arg(long, value_name = "NAME", default_value = "kubernetes", value_parser = NonEmptyStringValueParser::new())]
    pub cluster_name: String,
    /// `*`, `NAME` or `-NAME`, from service, route, cloud-node, windows-node, cloud-node-lifecycle and node-ipam
    #[arg(long, value_name = "LIST", default_value = "*", value_delimiter = ',', value_parser = selection::parse)]
    pub controllers: Vec<Choice>,
    /// Let each controller write under its own ServiceAccount in kube-system
    #[arg(long)]
    pub use_service_account_credentials: bool,
    /// Replace the in-tree provider's security rules instead of reporting them
    #[arg(long)]
    pub migrate_legacy_rules: bool,
    /// Take no Lease and write nothing: log and count what would be done, every --drift-period
    #[arg(long)]
    pub dry_run: bool,
    /// Print the version
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL")]
    #[arg(value_parser = |text: &str| if text == "raw" { Ok(true) } else { values::boolean(text) })]
    version: Option<bool>,

    #[command(flatten)]
    pub policy: super::policy::Flags,
    #[command(flatten)]
    pub reloading: Reloading,
    #[command(flatten)]
    pub nodes: Nodes,
    #[command(flatten)]
    pub kube: Kube,
    #[command(flatten)]
    pub election: Election,
    #[command(flatten)]
    pub https: Https,
    #[command(flatten)]
    pub guests: super::guests::Flags,
    #[command(flatten)]
    pub logging: logging::Flags,
    /// Upstream passes over these, so manifests in use may have some.
    #[arg(hide = true)]
    pub stray: Vec<String>,
    #[command(flatten)]
    pub ignored: Ignored,
}

impl Flags {
    pub fn asks_for_version(&self) -> bool {
        self.version == Some(true)
    }
}

#[derive(Args, Debug)]
#[command(next_help_heading = "Reloading")]
pub struct Reloading {
    /// Restart the controllers when the configuration changes
    #[arg(long)]
    pub enable_dynamic_reloading: bool,
    /// Without --cloud-config, read the configuration from this Secret
    #[arg(long, value_name = "NAME", default_value = "", hide_default_value = true)]
    pub cloud_config_secret_name: String,
    /// The Secret's namespace
    #[arg(long, value_name = "NAME", default_value = "kube-system", value_parser = NonEmptyStringValueParser::new())]
    pub cloud_config_secret_namespace: String,
    /// The key within the Secret
    #[arg(long, value_name = "KEY", default_value = "cloud-config", value_parser = NonEmptyStringValueParser::new())]
    pub cloud_config_key: String,
}

#[derive(Args, Debug)]
#[command(next_help_heading = "Nodes, routes and pod ranges")]
pub struct Nodes {
    /// Write a route for each Node's pod range
    #[arg(long, default_value = "true")]
    pub configure_cloud_routes: bool,
    /// Give each Node a pod range
    #[arg(long)]
    pub allocate_node_cidrs: bool,
    /// The range of all pods, or one for each family
    #[arg(long, value_name = "CIDRS", default_value = "", hide_default_value = true)]
    pub cluster_cidr: String,
    /// Ranges that no Node is given
    #[arg(long, value_name = "CIDRS", default_value = "", hide_default_value = true)]
    pub service_cluster_ip_range: String,
    /// RangeAllocator or CloudAllocator
    #[arg(long, value_name = "TYPE", default_value = "RangeAllocator")]
    pub cidr_allocator_type: String,
    /// The prefix length of a Node's IPv4 range
    #[arg(long, value_name = "BITS", default_value_t = 24)]
    pub node_cidr_mask_size_ipv4: u8,
    /// The prefix length of a Node's IPv6 range
    #[arg(long, value_name = "BITS", default_value_t = 64)]
    pub node_cidr_mask_size_ipv6: u8,
    /// How often routes are checked
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = period)]
    pub route_reconciliation_period: Duration,
    /// How often the machines of Nodes that are not ready are checked
    #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = period)]
    pub node_monitor_period: Duration,
    /// How often Nodes' addresses are refreshed
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = period)]
    pub node_status_update_frequency: Duration,
    /// Manage only the Nodes that match this label selector
    #[arg(long, value_name = "SELECTOR", default_value = "", hide_default_value = true)]
    pub node_filter_requirements: String,
}

#[derive(Args, Debug)]
#[command(next_help_heading = "The API server")]
pub struct Kube {
    /// Without this or --master, the pod's ServiceAccount is used
    #[arg(long, value_name = "FILE", default_value = "", hide_default_value = true)]
    pub kubeconfig: String,
    /// Overrides the kubeconfig's server
    #[arg(long, value_name = "URL", default_value = "", hide_default_value = true)]
    pub master: String,
    /// Requests a second. There is no limit unless this or --kube-api-burst is set
    #[arg(long, value_name = "RATE")]
    pub kube_api_qps: Option<f64>,
    /// Requests that may go at once
    #[arg(long, value_name = "COUNT")]
    pub kube_api_burst: Option<i32>,
}

#[derive(Args, Debug)]
#[command(next_help_heading = "Leader election")]
pub struct Election {
    /// Act only while holding the Lease
    #[arg(long, default_value = "true")]
    pub leader_elect: bool,
    /// How long standbys wait after the last renewal they saw
    #[arg(long, value_name = "DURATION", default_value = "15s", value_parser = values::duration)]
    pub leader_elect_lease_duration: Duration,
    /// How long the leader goes on without a renewal
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = values::duration)]
    pub leader_elect_renew_deadline: Duration,
    /// The pause between attempts
    #[arg(long, value_name = "DURATION", default_value = "2s", value_parser = values::duration)]
    pub leader_elect_retry_period: Duration,
    /// Only `leases`
    #[arg(long, value_name = "KIND", default_value = "leases")]
    pub leader_elect_resource_lock: String,
    /// The Lease's name
    #[arg(long, value_name = "NAME", default_value = "cloud-controller-manager")]
    pub leader_elect_resource_name: String,
    /// The Lease's namespace
    #[arg(long, value_name = "NAME", default_value = "kube-system")]
    pub leader_elect_resource_namespace: String,
}

#[derive(Args, Debug)]
#[command(next_help_heading = "HTTPS")]
pub struct Https {
    /// The port of /healthz, /readyz and /metrics; 0 serves nothing
    #[arg(long, value_name = "PORT", default_value_t = 10258)]
    pub secure_port: u16,
    /// The address to listen on
    #[arg(long, value_name = "IP", default_value = "0.0.0.0")]
    pub bind_address: String,
    /// Let other processes listen on the port too
    #[arg(long)]
    pub permit_port_sharing: bool,
    /// The serving certificate and its chain, in PEM. Without one, it is self-signed
    #[arg(long, value_name = "FILE", default_value = "", hide_default_value = true)]
    pub tls_cert_file: String,
    /// The certificate's key, in PEM
    #[arg(long, value_name = "FILE", default_value = "", hide_default_value = true)]
    pub tls_private_key_file: String,
    /// Where cloud-controller-manager.crt and .key are, or are to be made
    #[arg(long, value_name = "FOLDER", default_value = "", hide_default_value = true)]
    pub cert_dir: String,
    /// Versions before 1.2 are never served
    #[arg(
        long,
        value_name = "VERSION",
        default_value = "VersionTLS12",
        hide_possible_values = true
    )]
    #[arg(value_parser = ["", "VersionTLS10", "VersionTLS11", "VersionTLS12", "VersionTLS13"])]
    pub tls_min_version: String,
    /// Paths that need no credentials; a trailing * matches any ending
    #[arg(
        long,
        value_name = "LIST",
        default_value = "/healthz,/readyz,/livez",
        value_delimiter = ','
    )]
    pub authorization_always_allow_paths: Vec<String>,
}
