//! The port. Whoever reaches it can delete machines.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use azure::Config;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Certificate, Identity, Server, ServerTlsConfig};
use tracing::{info, warn};

use crate::wire::cloud_provider_server::CloudProviderServer;
use crate::{Drain, Provider, Selection};

#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    pub address: SocketAddr,
    pub access: Access,
    pub selection: Selection,
    pub drain: Drain,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Access {
    /// Clients need a certificate from this authority. All three are PEM files.
    MutualTls {
        certificate: PathBuf,
        key: PathBuf,
        authority: PathBuf,
    },
    PlaintextOnLoopback,
    PlaintextAnywhere,
}

impl Settings {
    /// Finds what is wrong without opening the port or calling Azure.
    pub fn check(&self) -> Result<()> {
        self.selection.check()?;
        self.server().map(drop)
    }

    fn server(&self) -> Result<Server> {
        let Access::MutualTls { certificate, key, authority } = &self.access else {
            ensure!(
                self.access == Access::PlaintextAnywhere || self.is_loopback(),
                "whoever reaches {} could delete machines: set --cert, --key-cert and --ca-cert, \
                 listen on loopback, or set --insecure-plaintext",
                self.address
            );
            return Ok(Server::builder());
        };
        let read = |path: &Path| {
            std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))
        };
        let tls = ServerTlsConfig::new()
            .identity(Identity::from_pem(read(certificate)?, read(key)?))
            .client_ca_root(Certificate::from_pem(read(authority)?));
        Server::builder().tls_config(tls).context("cannot use the certificates")
    }

    fn is_loopback(&self) -> bool {
        self.address.ip().to_canonical().is_loopback()
    }
}

/// Serves until the start fails. Dropping the future closes every connection and stops all work.
pub async fn serve(
    settings: Settings,
    arm: arm::Client,
    config: Arc<Config>,
) -> Result<Infallible> {
    let (mut server, address) = (settings.server()?, settings.address);
    if settings.access == Access::PlaintextAnywhere && !settings.is_loopback() {
        warn!(%address, "serving plaintext: whoever reaches this port can delete machines");
    }
    let incoming = TcpIncoming::bind(address)
        .with_context(|| format!("cannot listen on {address}"))?
        .with_nodelay(Some(true));
    let provider = Provider::start(arm, config, settings.selection, settings.drain)?;
    info!(address = %incoming.local_addr()?, "serving node groups");
    // Only with a shutdown signal do the connections notice that this future was dropped.
    server
        .add_service(CloudProviderServer::new(provider))
        .serve_with_incoming_shutdown(incoming, std::future::pending())
        .await?;
    bail!("the autoscaler's server stopped")
}
