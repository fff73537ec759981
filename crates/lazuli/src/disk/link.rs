//! The disk driver's connection to Azure, which a node may get only after its start.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result};
use azure::Config;
use disks_csi::Controller;
use disks_csi::node::DiskLimit;
use tokio::sync::Semaphore;

/// The sidecars make hundreds of calls at once, and each exchange in flight takes a TLS connection.
const EXCHANGES_AT_ONCE: usize = 32;
const FIRST_RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(60);

pub struct Link {
    pub config: Arc<Config>,
    pub credentials: arm::CredentialSource,
    pub metrics: arm::Metrics,
    pub kube: Option<kube::Client>,
    pub options: disks_csi::controller::Options,
    pub arm: Arc<OnceLock<arm::Client>>,
    pub controller: Arc<OnceLock<Controller>>,
}

impl Link {
    pub async fn connect(&self) -> Result<()> {
        let shared = Arc::new((arm::HttpTransport::new()?, Semaphore::new(EXCHANGES_AT_ONCE)));
        let transport = move |request| {
            let shared = shared.clone();
            async move {
                let (network, turns) = &*shared;
                let _turn = turns.acquire().await?;
                arm::Transport::send(network, request).await
            }
        };
        let options = arm::Options {
            metrics: self.metrics.clone(),
            transport: Some(Arc::new(transport)),
            credential_source: Some(self.credentials.clone()),
            ..Default::default()
        };
        let arm =
            arm::Client::connect(&self.config, options).await.context("cannot reach Azure")?;
        let (arm, config) = (self.arm.get_or_init(|| arm).clone(), self.config.clone());
        self.controller
            .get_or_init(|| Controller::new(arm, config, self.kube.clone(), self.options.clone()));
        Ok(())
    }

    pub async fn keep_trying(self) {
        for failures in (1..).take_while(|_| self.arm.get().is_none()) {
            tokio::time::sleep(reconcile::backoff(FIRST_RETRY, failures, LONGEST_RETRY)).await;
            if let Err(error) = self.connect().await {
                tracing::debug!("{error:#}");
            }
        }
    }

    /// The kubelet asks once, so the list is not kept.
    pub fn disk_limit(&self) -> DiskLimit {
        let (arm, subscription) = (self.arm.clone(), self.config.group.subscription.clone());
        Arc::new(move |location, size| {
            let catalog = arm
                .get()
                .map(|it| apply::SizeCatalog::new(it.clone(), subscription.clone(), location));
            Box::pin(async move { catalog?.get().await.get(&size)?.max_data_disks })
        })
    }
}
