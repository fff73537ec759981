//! `lazuli acr-credential-provider`. As in Go, an empty string means that a flag is not set.

use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use azure::Config;
use clap::Parser;
use nodes_registry::{Bindings, Provider, Request};
use runtime::process::{Source, read_file};

use crate::controller::{Group, Ignored, Table};
use crate::{logging, values};

/// The kubelet kills a provider after a minute, and would then not learn why.
const PATIENCE: Duration = Duration::from_secs(50);

const EXAMPLE: &str = "Example:
  lazuli acr-credential-provider /etc/kubernetes/azure.json";

/// Give the kubelet its credentials for Azure Container Registry
#[derive(Parser, Debug)]
#[command(version, after_help = EXAMPLE, args_override_self = true, mut_args(values::pflag_syntax))]
pub struct Flags {
    /// The path of azure.json
    config_file: PathBuf,
    /// Registries whose images the container runtime pulls from one in Azure
    #[arg(
        long,
        short = 'r',
        value_name = "SOURCE:TARGET,...",
        default_value = "",
        hide_default_value = true
    )]
    registry_mirror: String,
    /// Identity bindings: the server name under which the API server takes pods' tokens
    #[arg(long, value_name = "NAME", default_value = "", hide_default_value = true)]
    ib_sni_name: String,
    /// Identity bindings: the API server's address or name
    #[arg(long, value_name = "SERVER", default_value = "", hide_default_value = true)]
    ib_apiserver_ip: String,
    /// Identity bindings: the client ID of a ServiceAccount that names none
    #[arg(long, value_name = "ID", default_value = "", hide_default_value = true)]
    ib_default_client_id: String,
    /// Identity bindings: the cluster's certificate authority
    #[arg(long, value_name = "FILE", default_value = "/etc/kubernetes/certs/ca.crt")]
    ib_ca_file: PathBuf,
    #[command(flatten)]
    pub logging: logging::Flags,
    #[command(flatten)]
    _ignored: Ignored<ProviderTable>,
}

#[derive(Debug)]
struct ProviderTable;

impl Table for ProviderTable {
    const GROUPS: &[Group] = &[Group {
        reason: "it changes no reply",
        switches: &[],
        with_value: &["ib-default-tenant-id", "log-flush-frequency", "vmodule"],
    }];
}

pub async fn run(flags: Flags) -> Result<()> {
    ensure!(
        flags.ib_sni_name.is_empty() == flags.ib_apiserver_ip.is_empty(),
        "--ib-sni-name and --ib-apiserver-ip go together"
    );
    // One bad entry must not cost the pulls from all other registries.
    let entries = flags.registry_mirror.split(',').filter(|it| !it.trim().is_empty());
    let mirrors = entries.filter_map(|entry| {
        entry.parse().inspect_err(|why| tracing::warn!(entry, "--registry-mirror: {why}")).ok()
    });
    let text = read_file(&flags.config_file);
    let provider = Provider {
        config: Source::File(flags.config_file).parse_with(text, Config::parse_host_login)?.config,
        mirrors: mirrors.collect(),
        bindings: (!flags.ib_sni_name.is_empty()).then(|| Bindings {
            server_name: flags.ib_sni_name,
            server: flags.ib_apiserver_ip,
            authority: flags.ib_ca_file,
            default_client_id: Some(flags.ib_default_client_id).filter(|it| !it.is_empty()),
        }),
    };
    let request = tokio::task::spawn_blocking(|| Request::read(std::io::stdin().lock())).await??;
    let answer = tokio::time::timeout(PATIENCE, provider.answer(&request));
    let response = answer.await.context("Azure did not answer in time")??;
    Ok(std::io::stdout().write_all(response.expose().as_bytes())?)
}
