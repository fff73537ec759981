//! `lazuli autoscaler`.

use std::convert::Infallible;
use std::net::{SocketAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use azure::config::Env;
use azure::{Config, Parsed};
use clap::{Args, Parser};
use runtime::process::{Source, environment, log_warnings, read_file};
use scaling_grpc::{Access, Discovery, Drain, GroupSpec, Selection, Settings};
use tracing::info;

use crate::{logging, values};

/// With five more for retries, a deletion stays within the 15 minutes that the autoscaler gives a machine.
const LONGEST_DRAIN: Duration = Duration::from_secs(10 * 60);

const EXAMPLE: &str = "Example:
  lazuli autoscaler --cloud-config=/etc/kubernetes/azure.json --nodes=1:10:pool";

/// Serve node groups to cluster-autoscaler's externalgrpc provider
#[derive(Parser, Debug)]
#[command(after_help = EXAMPLE, args_override_self = true, mut_args(values::pflag_syntax))]
pub struct Flags {
    /// The path of azure.json. Without it, the ARM_* variables must say everything
    #[arg(long, value_name = "FILE")]
    cloud_config: Option<PathBuf>,
    /// Only `azure`
    #[arg(long, value_name = "NAME", default_value = "azure", value_parser = ["azure"], hide = true)]
    cloud_provider: String,
    /// Where to listen
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:8086", value_parser = address)]
    address: SocketAddr,
    #[command(flatten)]
    server: Server,
    #[command(flatten)]
    pub logging: logging::Flags,
}

/// The flags that `lazuli controller` takes too.
#[derive(Args, Debug)]
#[command(next_help_heading = "Node groups")]
pub struct Server {
    /// A scale set, or with vmType standard an agent pool. It may be repeated
    #[arg(long = "nodes", value_name = "MIN:MAX:NAME")]
    named_groups: Vec<GroupSpec>,
    /// Serve the scale sets that have these tags. It may be repeated
    #[arg(long, value_name = "label:KEY=VALUE,...")]
    node_group_auto_discovery: Vec<Discovery>,
    /// The longest that a deletion waits for the controller to drain its Nodes
    #[arg(long, value_name = "DURATION", default_value = "60s", value_parser = values::duration)]
    drain_timeout: Duration,
    /// How long their connections then have to end
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = values::duration)]
    drain_period: Duration,
    /// The node group server's certificate and its chain, in PEM
    #[arg(long, value_name = "FILE")]
    cert: Option<PathBuf>,
    /// That certificate's key, in PEM
    #[arg(long, value_name = "FILE")]
    key_cert: Option<PathBuf>,
    /// The authority that signs cluster-autoscaler's certificate, in PEM
    #[arg(long, value_name = "FILE")]
    ca_cert: Option<PathBuf>,
    /// Serve plaintext beyond loopback. Whoever reaches the port can delete machines
    #[arg(long)]
    insecure_plaintext: bool,
}

impl Server {
    pub fn names_groups(&self) -> bool {
        !(self.named_groups.is_empty() && self.node_group_auto_discovery.is_empty())
    }

    pub fn settings(&self, address: SocketAddr) -> Result<Settings> {
        let access = match (self.cert.clone(), self.key_cert.clone(), self.ca_cert.clone()) {
            (Some(certificate), Some(key), Some(authority)) => {
                Access::MutualTls { certificate, key, authority }
            }
            (None, None, None) if self.insecure_plaintext => Access::PlaintextAnywhere,
            (None, None, None) => Access::PlaintextOnLoopback,
            _ => bail!("--cert, --key-cert and --ca-cert go together"),
        };
        let selection = Selection {
            named: self.named_groups.clone(),
            discovery: self.node_group_auto_discovery.clone(),
        };
        let drain = Drain { timeout: self.drain_timeout, period: self.drain_period };
        ensure!(
            drain.timeout.saturating_add(drain.period) <= LONGEST_DRAIN,
            "--drain-timeout and --drain-period may add up to 10m at most"
        );
        let settings = Settings { address, access, selection, drain };
        settings.check().map(|()| settings)
    }
}

/// As in Go, an empty host means every address.
pub fn address(text: &str) -> Result<SocketAddr, String> {
    let text = if text.starts_with(':') { &format!("0.0.0.0{text}") } else { text };
    let mut found = text.to_socket_addrs().map_err(|error| error.to_string())?;
    found.next().ok_or_else(|| "the host has no address".into())
}

pub async fn run(flags: Flags) -> Result<Infallible> {
    info!(version = env!("CARGO_PKG_VERSION"), "starting Lazuli");
    let settings = flags.server.settings(flags.address)?;
    let file = flags.cloud_config.as_deref();
    let source = file.map_or("the environment".into(), Path::to_string_lossy);
    let config = log_warnings(&source, parse(file)?);
    if config.disabled {
        bail!("cannot use {source}: disableCloudProvider is set");
    }
    let credential_source = file.map(|path| {
        let parser = |text: &[u8], env: Env<'_>| Config::parse_for_autoscaler(Some(text), env);
        Source::File(path.into()).credentials(None, parser)
    });
    let options = arm::Options { credential_source, ..Default::default() };
    let arm = arm::Client::connect(&config, options).await?;
    scaling_grpc::serve(settings, arm, Arc::new(config)).await
}

fn parse(file: Option<&Path>) -> Result<Parsed> {
    let Some(path) = file else {
        return Config::parse_for_autoscaler(None, &environment)
            .context("cannot use the environment");
    };
    Source::File(path.into())
        .parse_with(read_file(path), |text, env| Config::parse_for_autoscaler(Some(text), env))
}
