//! The HTTPS listener for probes and metrics.

mod access;
mod routes;
mod tls;

use std::collections::VecDeque;
use std::convert::Infallible;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use prometheus_client::registry::Registry;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{interval, sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tracing::{debug, info, warn};

use self::access::Access;
use self::routes::Routes;
pub use self::tls::Certificate;
use self::tls::Tls;
use super::readiness::Readiness;

/// A connection serves one request, and has this long for all of it.
const CONNECTION_LIFETIME: Duration = Duration::from_secs(30);

/// Beyond this the oldest connection is closed, so idle ones can neither shut out a probe nor use up descriptors.
const MOST_CONNECTIONS: usize = 128;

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
        let listener =
            listen(&settings).with_context(|| format!("cannot listen on {}", settings.address))?;
        info!(address = %settings.address, "serving HTTPS");
        let routes =
            Routes { access: Access::new(client, settings.open_paths), registry, readiness };
        Ok(Self { listener, tls, routes: Arc::new(routes) })
    }

    pub async fn serve(mut self) -> Result<Infallible> {
        let mut tasks = JoinSet::new();
        let mut oldest_first = VecDeque::<AbortHandle>::new();
        let mut certificate_poll = interval(CERTIFICATE_POLL);
        loop {
            let accepted = tokio::select! {
                accepted = self.listener.accept() => accepted,
                Some(_) = tasks.join_next() => continue,
                _ = certificate_poll.tick() => {
                    self.tls.refresh();
                    continue;
                }
            };
            let Ok((stream, _)) =
                accepted.inspect_err(|error| warn!(%error, "cannot accept a connection"))
            else {
                sleep(Duration::from_millis(100)).await;
                continue;
            };
            oldest_first.retain(|connection| !connection.is_finished());
            if oldest_first.len() >= MOST_CONNECTIONS
                && let Some(oldest) = oldest_first.pop_front()
            {
                oldest.abort();
            }
            let served = timeout(
                CONNECTION_LIFETIME,
                converse(stream, self.tls.acceptor(), self.routes.clone()),
            );
            oldest_first.push_back(tasks.spawn(async {
                if let Err(error) = served.await.unwrap_or_else(|elapsed| Err(elapsed.into())) {
                    debug!(%error, "an HTTPS connection failed");
                }
            }));
        }
    }
}

/// As in Go, either unspecified address means every address of both families.
fn listen(&HttpsSettings { address, share_port, .. }: &HttpsSettings) -> io::Result<TcpListener> {
    let bind = |address: SocketAddr| {
        let socket = if address.is_ipv6() { TcpSocket::new_v6() } else { TcpSocket::new_v4() }?;
        socket.set_reuseaddr(true)?;
        socket.set_reuseport(share_port)?;
        socket.bind(address)?;
        socket.listen(1024)
    };
    if address.ip().is_unspecified() {
        let port = address.port();
        bind((Ipv6Addr::UNSPECIFIED, port).into())
            .or_else(|_| bind((Ipv4Addr::UNSPECIFIED, port).into()))
    } else {
        bind(address)
    }
}

async fn converse(stream: TcpStream, tls: TlsAcceptor, routes: Arc<Routes>) -> Result<()> {
    stream.set_nodelay(true)?;
    let stream = TokioIo::new(tls.accept(stream).await?);
    let service = service_fn(|request| {
        let (routes, (head, _)) = (routes.clone(), request.into_parts());
        async move { Ok::<_, Infallible>(routes.answer(&head).await) }
    });
    Ok(http1::Builder::new()
        .keep_alive(false)
        .max_buf_size(64 * 1024)
        .serve_connection(stream, service)
        .await?)
}
