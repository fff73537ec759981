//! What the commands that only read have in common: their flags, their clients and how they end.

use std::path::PathBuf;
use std::process::ExitCode;
use std::str::FromStr;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use azure::{Config, Parsed};
use clap::builder::NonEmptyStringValueParser;
use clap::{Args, ValueEnum};
use inspect::survey::{Azure, Objects};
use inspect::terminal::{self, progress};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::Secret;
use kube::config::{KubeConfigOptions, Kubeconfig, KubeconfigError};
use runtime::process::{self, Source};

#[derive(Args, Debug)]
#[command(next_help_heading = "The cluster")]
#[group(id = "reading")]
pub struct Flags {
    /// The path of azure.json
    #[arg(long, value_name = "FILE")]
    pub cloud_config: Option<PathBuf>,
    /// Without --cloud-config, read the configuration from this Secret
    #[arg(long, value_name = "NAME")]
    pub cloud_config_secret_name: Option<String>,
    /// The Secret's namespace
    #[arg(long, value_name = "NAME", default_value = "kube-system")]
    cloud_config_secret_namespace: String,
    /// The key within the Secret
    #[arg(long, value_name = "KEY", default_value = "cloud-config")]
    cloud_config_key: String,
    /// The controller's --cluster-name, which names and tags the cluster's resources in Azure
    #[arg(long, value_name = "NAME", default_value = "kubernetes", value_parser = NonEmptyStringValueParser::new())]
    pub cluster_name: String,
    /// The controller's, where it also keeps its ledger
    #[arg(long, value_name = "NAME", default_value = "kube-system", value_parser = NonEmptyStringValueParser::new())]
    leader_elect_resource_namespace: String,
    /// Without this: $KUBECONFIG, then ~/.kube/config, then the pod's ServiceAccount
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context, if not the current one
    #[arg(long, value_name = "NAME")]
    pub context: Option<String>,
    /// For Services and manifests that name none, in place of the context's. doctor judges only the Services there
    #[arg(long, short, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    pub namespace: Option<String>,
    /// How the result is written
    #[arg(long, short, value_name = "FORMAT", default_value = "text", help_heading = None::<&str>)]
    pub output: Output,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Output {
    Text,
    Json,
}

/// A Service as the command line names it.
#[derive(Clone, Debug)]
pub struct ServiceName {
    pub namespace: Option<String>,
    pub name: String,
}

impl FromStr for ServiceName {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (namespace, name) = text.split_once('/').map_or((None, text), |(a, b)| (Some(a), b));
        match namespace == Some("") || name.is_empty() || name.contains('/') {
            true => Err("expected NAMESPACE/NAME"),
            false => Ok(Self { namespace: namespace.map(String::from), name: name.into() }),
        }
    }
}

impl ServiceName {
    /// The namespace that it or `--namespace` gives. With that flag, kubectl's `service/NAME` is understood.
    pub fn namespace<'a>(&'a self, flags: &'a Flags) -> Result<Option<&'a str>> {
        match (self.namespace.as_deref(), flags.namespace.as_deref()) {
            (Some("svc" | "service" | "services"), Some(flag)) => Ok(Some(flag)),
            (Some(own), Some(flag)) if own != flag => {
                bail!("{own}/{} is not in the namespace {flag}", self.name)
            }
            (own, flag) => Ok(own.or(flag)),
        }
    }
}

/// Everything that a command needs to start with. Neither client can write.
pub struct Session {
    pub kube: kube::Client,
    pub azure: Azure,
    pub settings: services_plan::Settings,
    pub objects: Objects,
}

impl Flags {
    /// Loads the configuration, notes its warnings, makes both clients and lists Kubernetes' objects.
    pub async fn open(&self) -> Result<Session> {
        let Parsed { config, warnings } = self.config().await?;
        warnings.iter().for_each(|warning| terminal::note(format_args!("warning: {warning}")));
        let settings = self.settings(config)?;
        let kube = self.kube().await?;
        let objects = progress("reading Kubernetes", self.objects(&kube, &settings.config)).await?;
        let azure = Azure::connect(settings.config.clone(), arm::Options::default());
        let azure = progress("finding Azure's endpoints", azure).await?;
        Ok(Session { kube, azure, settings, objects })
    }

    pub async fn objects(&self, kube: &kube::Client, config: &Config) -> Result<Objects> {
        Objects::list(kube, &self.leases(kube), config).await
    }

    pub fn leases(&self, kube: &kube::Client) -> kube::Api<Lease> {
        kube::Api::namespaced(kube.clone(), &self.leader_elect_resource_namespace)
    }

    /// Fails for a configuration that the controller would not run with.
    pub fn settings(&self, config: Config) -> Result<services_plan::Settings> {
        ensure!(!config.disabled, "disableCloudProvider is set, so no controller would run");
        process::check_cluster_name(&config, &self.cluster_name)?;
        Ok(services_plan::Settings {
            config: Arc::new(config),
            cluster_name: self.cluster_name.clone(),
            migrate_legacy_rules: false,
        })
    }

    /// It goes to the API server only for a Secret.
    pub async fn config(&self) -> Result<Parsed> {
        let source = self.source()?;
        let read = async {
            anyhow::Ok(match &source {
                Source::File(path) => process::read_file(path),
                Source::Secret { namespace, name, key } => {
                    let secrets = kube::Api::<Secret>::namespaced(self.kube().await?, namespace);
                    let secret = progress("reading the Secret", secrets.get_opt(name)).await?;
                    process::value_of(secret, key)
                }
            })
        };
        source.parse(read.await.with_context(|| format!("cannot use {source}"))?)
    }

    fn source(&self) -> Result<Source> {
        match (&self.cloud_config, &self.cloud_config_secret_name) {
            (Some(path), _) => Ok(Source::File(path.clone())),
            (None, Some(name)) => Ok(Source::Secret {
                namespace: self.cloud_config_secret_namespace.clone(),
                name: name.clone(),
                key: self.cloud_config_key.clone(),
            }),
            (None, None) => bail!("set --cloud-config or --cloud-config-secret-name"),
        }
    }

    /// A client that sends nothing but GET.
    pub async fn kube(&self) -> Result<kube::Client> {
        let options = KubeConfigOptions { context: self.context.clone(), ..Default::default() };
        let file = self.kubeconfig.as_ref().map_or_else(Kubeconfig::read, Kubeconfig::read_from);
        let is_named = self.kubeconfig.is_some()
            || self.context.is_some()
            || std::env::var_os("KUBECONFIG").is_some_and(|paths| !paths.is_empty());
        let config = match file {
            Err(KubeconfigError::FindPath | KubeconfigError::ReadConfig(..)) if !is_named => {
                kube::Config::incluster().map_err(|_| {
                    anyhow!("no cluster: set --kubeconfig or KUBECONFIG, or write ~/.kube/config")
                })?
            }
            file => {
                let file = file.map_err(process::without_quotation)?;
                let config = kube::Config::from_custom_kubeconfig(file, &options).await;
                config.map_err(process::without_quotation)?
            }
        };
        process::read_only_client(config)
    }
}

/// Runs a command to its end. An error is one line on standard error, and exit code 1.
pub fn finish(command: impl Future<Output = Result<ExitCode>>) -> ExitCode {
    let run = || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let outcome = runtime.block_on(command);
        // A name lookup that hangs must not hold up the exit.
        runtime.shutdown_background();
        outcome
    };
    run().unwrap_or_else(|error| {
        terminal::note(format_args!("error: {}", terminal::causes(&error)));
        ExitCode::FAILURE
    })
}
