//! Turns versions of `azure.json` into clients.

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use azure::Config;
use futures::stream::{BoxStream, StreamExt};
use tokio::sync::watch;
use tokio::time::sleep;
use tracing::{error, info};

use super::gate::Gate;
use super::source::{self, Source, Version};

/// How soon a valid configuration is tried again when no client could be made from it.
const RETRY: Duration = Duration::from_secs(10);

/// A configuration and its client. `disableCloudProvider` gives none.
#[derive(Clone)]
pub struct Cloud {
    pub config: Arc<Config>,
    pub arm: arm::Client,
}

/// Reports a broken file before anything else is tried.
pub fn check_file(source: &Source) -> Result<()> {
    if let Source::File(path) = source {
        source.parse(source::read_file(path))?;
    }
    Ok(())
}

/// Reads a file once, for a process that neither reloads nor takes part in an election.
pub async fn from_file(path: PathBuf) -> Result<Option<Cloud>> {
    let (version, source) = (source::read_file(&path), Source::File(path));
    let config = source.load(version)?;
    if config.disabled {
        return Ok(None);
    }
    let credential_source = Some(source.credentials(None, Config::parse_login));
    let options = arm::Options { credential_source, ..Default::default() };
    Ok(Some(Cloud { arm: arm::Client::connect(&config, options).await?, config: Arc::new(config) }))
}

/// One of several load balancers has to be the cluster's own.
pub fn check_cluster_name(config: &Config, name: &str) -> Result<()> {
    ensure!(
        config.balancers.is_empty() || config.balancers.iter().any(|entry| entry.name == *name),
        "multipleStandardLoadBalancerConfigurations: no entry is named after the cluster, {name}"
    );
    Ok(())
}

pub struct Loader {
    source: Source,
    cluster_name: String,
    versions: BoxStream<'static, Version>,
    metrics: arm::Metrics,
    gate: Gate,
    in_force: Option<Arc<Config>>,
}

impl Loader {
    pub fn new(
        source: Source,
        cluster_name: String,
        client: kube::Client,
        metrics: arm::Metrics,
        gate: Gate,
    ) -> Self {
        Self {
            versions: source.versions(client),
            source,
            cluster_name,
            metrics,
            gate,
            in_force: None,
        }
    }

    /// The configuration to start with.
    pub async fn first(&mut self) -> Result<Option<Cloud>> {
        let config = self.next().await?;
        self.connect(config).await
    }

    /// Publishes each new configuration that works. One that does not is logged, and changes nothing.
    pub async fn follow(mut self, publish: watch::Sender<Option<Cloud>>) -> Result<Infallible> {
        let keep = |error| error!("keeping the configuration in force: {error:#}");
        let mut to_retry: Option<Arc<Config>> = None;
        loop {
            let config = match to_retry.take() {
                Some(config) => tokio::select! {
                    newer = self.next() => newer,
                    () = sleep(RETRY) => Ok(config),
                },
                None => self.next().await,
            };
            match config {
                Err(error) => keep(error),
                Ok(config) if self.in_force.as_ref() == Some(&config) => {
                    info!("the configuration means the same as before")
                }
                Ok(config) => match self.connect(config.clone()).await {
                    Ok(cloud) => drop(publish.send_replace(cloud)),
                    Err(error) => {
                        keep(error);
                        to_retry = Some(config);
                    }
                },
            }
        }
    }

    /// Safe to cancel.
    async fn next(&mut self) -> Result<Arc<Config>> {
        let Some(version) = self.versions.next().await else { return std::future::pending().await };
        let config = self.source.load(version)?;
        check_cluster_name(&config, &self.cluster_name)
            .with_context(|| format!("cannot use {}", self.source))?;
        Ok(Arc::new(config))
    }

    async fn connect(&mut self, config: Arc<Config>) -> Result<Option<Cloud>> {
        let mut cloud = None;
        if !config.disabled {
            let gate = self.gate.clone();
            // A Secret is only ever used with reloading, which brings a new client.
            let file = Some(&self.source).filter(|it| matches!(it, Source::File(_)));
            let options = arm::Options {
                credential_source: file.map(|it| it.credentials(None, Config::parse_login)),
                metrics: self.metrics.clone(),
                transport: Some(through(gate.clone())?),
                write_gate: Some(Arc::new(move || gate.is_open())),
                ..Default::default()
            };
            let arm = arm::Client::connect(&config, options)
                .await
                .with_context(|| format!("cannot use {}", self.source))?;
            cloud = Some(Cloud { config: config.clone(), arm });
        }
        info!("loaded {}", self.source);
        self.in_force = Some(config);
        Ok(cloud)
    }
}

/// The network, with each write holding a pass. Logins are among them, so only a shut gate refuses here.
fn through(gate: Gate) -> Result<Arc<dyn arm::Transport>> {
    let network = Arc::new(arm::HttpTransport::new()?);
    Ok(Arc::new(move |request: http::Request<_>| {
        let (network, is_write) = (network.clone(), request.method() != http::Method::GET);
        let pass = is_write.then(|| gate.pass().ok_or("this process is stopping")).transpose();
        async move {
            let _pass = pass?;
            arm::Transport::send(&*network, request).await
        }
    }))
}
