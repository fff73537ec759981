//! `lazuli node`: the command line of upstream's cloud-node-manager.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Parser;
use nodes_control::process::{Maintenance, Origin, Settings, Style};

use crate::controller::{Https, Ignored, Kube, announce};
use crate::logging;
use crate::values::{self, period};

const EXAMPLE: &str = "Example:
  lazuli node --node-name=pool000000 --wait-routes";

/// Initialise this machine's Node and keep its addresses. The flags are those of cloud-node-manager
#[derive(Parser, Debug)]
#[command(version, after_help = EXAMPLE, args_override_self = true, mut_args(values::pflag_syntax))]
#[command(mut_arg("secure_port", |port| port.default_value("0")))]
pub struct Flags {
    /// The Node's name, if it is not the host's
    #[arg(long, value_name = "NAME", default_value = "", hide_default_value = true)]
    node_name: String,
    /// With =false, ask Azure Resource Manager instead, which takes --cloud-config
    #[arg(long, default_value = "true")]
    use_instance_metadata: bool,
    /// Where instance metadata is served, if not at $AZURE_INSTANCE_METADATA_ENDPOINT or Azure's address
    #[arg(long, value_name = "URL", default_value = "", hide_default_value = true)]
    instance_metadata_endpoint: String,
    /// The path of azure.json
    #[arg(long, value_name = "FILE", default_value = "", hide_default_value = true)]
    cloud_config: String,
    /// Mark a new Node's network unavailable until the controller has routed it
    #[arg(long)]
    wait_routes: bool,
    /// How often the addresses are refreshed
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = period)]
    node_status_update_frequency: Duration,
    /// Set the beta labels for size, region and zone too
    #[arg(long)]
    enable_deprecated_beta_topology_labels: bool,
    /// With =false, Azure's scheduled events are not read, and drain nothing
    #[arg(long, default_value = "true")]
    scheduled_events: bool,
    /// Taint the Node and evict its pods before a scheduled event
    #[arg(long)]
    evict_on_scheduled_event: bool,
    /// Let an event that names only this machine start early, after --approval-delay and any eviction
    #[arg(long)]
    approve_scheduled_events: bool,
    /// How long the controller has to drain the Node before that. The drain itself is not checked
    #[arg(long, value_name = "DURATION", default_value = "60s", value_parser = values::duration)]
    approval_delay: Duration,

    #[command(flatten)]
    kube: Kube,
    #[command(flatten)]
    https: Https,
    #[command(flatten)]
    pub logging: logging::Flags,
    #[arg(hide = true)]
    stray: Vec<String>,
    #[command(flatten)]
    ignored: Ignored,
}

pub async fn run(flags: Flags) -> Result<Infallible> {
    announce(&flags.ignored, &flags.stray);
    nodes_control::process::run(flags.settings()?).await
}

impl Flags {
    pub fn settings(&self) -> Result<Settings> {
        let origin = match self.instance_metadata_endpoint.as_str() {
            _ if !self.use_instance_metadata => {
                ensure!(
                    !self.cloud_config.is_empty(),
                    "--use-instance-metadata=false needs --cloud-config"
                );
                Origin::Arm(self.cloud_config.clone().into())
            }
            "" => Origin::Metadata(azure::config::instance_metadata_endpoint(&|name| {
                std::env::var(name).ok()
            })),
            endpoint => Origin::Metadata(endpoint.into()),
        };
        ensure!(
            (self.scheduled_events && self.use_instance_metadata)
                || !(self.evict_on_scheduled_event || self.approve_scheduled_events),
            "eviction and approval need --scheduled-events and --use-instance-metadata"
        );
        Ok(Settings {
            maintenance: Maintenance {
                reads: self.scheduled_events,
                evicts: self.evict_on_scheduled_event,
                approves_after: self.approve_scheduled_events.then_some(self.approval_delay),
            },
            name: Some(self.node_name.trim().to_owned()).filter(|name| !name.is_empty()),
            origin,
            style: Style {
                wait_routes: self.wait_routes,
                beta_labels: self.enable_deprecated_beta_topology_labels,
                windows_only: false,
            },
            period: self.node_status_update_frequency,
            kube: self.kube.settings()?,
            https: (self.https.secure_port != 0).then(|| self.https.settings()).transpose()?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(line: &str) -> Result<Settings> {
        Flags::try_parse_from(["cloud-node-manager"].into_iter().chain(line.split(' ')))?.settings()
    }

    #[test]
    fn everything_that_upstreams_chart_passes_is_taken() {
        let settings = settings(
            "--node-name=a --cloud-config=/azure.json --kube-api-burst=100 --kube-api-qps=50.0 \
             --kube-api-content-type=application/vnd.kubernetes.protobuf --kubeconfig=/kubeconfig \
             --master=127.0.0.1 --min-resync-period=100m --node-status-update-frequency=10m \
             --use-instance-metadata=false --wait-routes=true --v=2",
        )
        .unwrap();
        assert_eq!(settings.origin, Origin::Arm("/azure.json".into()));
        assert_eq!(settings.style, Style { wait_routes: true, ..Style::default() });
        assert_eq!((settings.period, settings.https), (Duration::from_secs(600), None));
    }

    #[test]
    fn without_metadata_it_needs_a_configuration() {
        let error = settings("--use-instance-metadata=false").unwrap_err();
        assert!(error.to_string().contains("--cloud-config"), "{error}");
    }
}
