//! The HTTPS listener for probes and metrics.

mod access;
mod routes;
mod tls;

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use prometheus_client::registry::Registry;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::Instant;
use tokio_rustls::TlsAcceptor;
use tracing::info;

use self::access::Access;
use self::routes::Routes;
pub use self::routes::serve_plain_metrics;
pub use self::tls::Certificate;
use self::tls::Tls;
use super::listener;
use super::readiness::Readiness;

/// A connection reads the certificate's files again if this long has passed.
const CERTIFICATE_POLL: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, PartialEq)]
pub struct HttpsSettings {
    pub address: SocketAddr,
    /// Whether other processes may listen on the port too.
    pub share_port: bool,
    pub certificate: Certificate,
    pub only_tls13: bool,
    /// Paths that need no credentials. One that ends in `*` is a prefix.
    pub open_paths: Vec<String>,
}

pub struct Server {
    listener: TcpListener,
    tls: Tls,
    routes: Arc<Routes>,
}

impl Server {
    pub fn bind(
        settings: HttpsSettings,
        client: kube::Client,
        registry: Registry,
        readiness: Readiness,
    ) -> Result<Self> {
        let tls = Tls::new(&settings)?;
        let listener = listener::listen(settings.address, settings.share_port)
            .with_context(|| format!("cannot listen on {}", settings.address))?;
        info!(address = %settings.address, "serving HTTPS");
        let routes =
            Routes { access: Access::new(client, settings.open_paths), registry, readiness };
        Ok(Self { listener, tls, routes: Arc::new(routes) })
    }

    pub async fn serve(self) -> Result<Infallible> {
        let (Self { listener, mut tls, routes }, mut refreshed) = (self, Instant::now());
        listener::serve(listener, move |stream| {
            if refreshed.elapsed() >= CERTIFICATE_POLL {
                tls.refresh();
                refreshed = Instant::now();
            }
            converse(stream, tls.acceptor(), routes.clone())
        })
        .await
    }
}

async fn converse(stream: TcpStream, tls: TlsAcceptor, routes: Arc<Routes>) -> Result<()> {
    stream.set_nodelay(true)?;
    let (stream, routes) = (tls.accept(stream).await?, &*routes);
    listener::answer_once(stream, |head| async move { routes.answer(&head).await }).await
}
