//! A process that takes part in no election and reloads nothing, such as the one on each machine.

use std::convert::Infallible;

use anyhow::Result;
use prometheus_client::registry::Registry;

use super::gate::Gate;
use super::https::{self, HttpsSettings};
use super::kubernetes::{self, KubeSettings};
use super::readiness::Readiness;

/// Runs `work` beside the HTTPS endpoints. Dropping the future stops both.
pub async fn run_unelected(
    kube: KubeSettings,
    https: Option<HttpsSettings>,
    work: impl AsyncFnOnce(kube::Client, Readiness) -> Result<Infallible>,
) -> Result<Infallible> {
    let connection = kubernetes::connect(&kube).await?;
    let direct = kubernetes::direct_client(connection.clone());
    let client = kubernetes::client(connection, kube.rate, Gate::always_open());
    let readiness = Readiness::default();
    let mut registry = Registry::default();
    super::vitals::register(&mut registry);
    let bind = |https| https::Server::bind(https, direct, registry, readiness.clone());
    let server = https.map(bind).transpose()?;
    tokio::select! {
        Some(failed) = async { Some(server?.serve().await) } => failed,
        ended = work(client, readiness) => ended,
    }
}
