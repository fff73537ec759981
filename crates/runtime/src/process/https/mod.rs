//! The HTTPS listener for probes and metrics, and the one for a webhook.

mod access;
mod posts;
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
use tokio_rustls::server::TlsStream;
use tracing::info;

use self::access::Access;
pub use self::posts::serve_posts;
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
    port: Port,
    routes: Arc<Routes>,
}

/// A socket that listens, and its certificate.
struct Port {
    listener: TcpListener,
    tls: Tls,
}

impl Server {
    pub fn bind(
        settings: HttpsSettings,
        client: kube::Client,
        registry: Registry,
        readiness: Readiness,
    ) -> Result<Self> {
        let port = Port::bind(&settings)?;
        let routes =
            Routes { access: Access::new(client, settings.open_paths), registry, readiness };
        Ok(Self { port, routes: Arc::new(routes) })
    }

    pub async fn serve(self) -> Result<Infallible> {
        let Self { port, routes } = self;
        port.serve(move |stream| converse(stream, routes.clone())).await
    }
}

impl Port {
    fn bind(settings: &HttpsSettings) -> Result<Self> {
        let tls = Tls::new(settings)?;
        let listener = listener::listen(settings.address, settings.share_port)
            .with_context(|| format!("cannot listen on {}", settings.address))?;
        info!(address = %settings.address, "serving HTTPS");
        Ok(Self { listener, tls })
    }

    /// Runs `converse` for each connection, after its handshake.
    async fn serve<Conversation: Future<Output = Result<()>> + Send>(
        self,
        converse: impl Fn(TlsStream<TcpStream>) -> Conversation + Clone + Send + 'static,
    ) -> Result<Infallible> {
        let (Self { listener, mut tls }, mut refreshed) = (self, Instant::now());
        listener::serve(listener, move |stream| {
            if refreshed.elapsed() >= CERTIFICATE_POLL {
                tls.refresh();
                refreshed = Instant::now();
            }
            let (acceptor, converse) = (tls.acceptor(), converse.clone());
            async move {
                stream.set_nodelay(true)?;
                let stream = acceptor.accept(stream).await?;
                converse(stream).await
            }
        })
        .await
    }
}

async fn converse(stream: TlsStream<TcpStream>, routes: Arc<Routes>) -> Result<()> {
    let routes = &*routes;
    listener::answer_once(stream, |head| async move { routes.answer(&head).await }).await
}
