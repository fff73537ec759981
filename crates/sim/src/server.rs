//! The simulator on a socket.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response, StatusCode};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair,
};
use rustls::pki_types::PrivatePkcs8KeyDer;
use serde_json::{Value, json};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;

use crate::{Error, LostReply, Result, Sim, cluster};

/// Far above ARM's own limit, which has its own reply, and large enough to seed thousands of machines.
const LARGEST_BODY: usize = 256 << 20;

/// A running simulator. Dropping it closes the listeners and every connection.
pub struct Server {
    address: SocketAddr,
    imds_address: SocketAddr,
    ca_pem: String,
    client_secret: Option<String>,
    _listeners: JoinSet<()>,
}

impl Server {
    pub(crate) async fn start(
        sim: &Sim,
        address: SocketAddr,
        imds_address: SocketAddr,
    ) -> Result<Self> {
        let (listener, address) = listen(address).await?;
        let (imds_listener, imds_address) = listen(imds_address).await?;
        let (tls, ca_pem) = generate_tls(address)?;
        let mut listeners = JoinSet::new();
        listeners.spawn(accept(sim.clone(), listener, Some(tls)));
        listeners.spawn(accept(sim.clone(), imds_listener, None));
        Ok(Self {
            address,
            imds_address,
            ca_pem,
            client_secret: sim.settings().client_secret,
            _listeners: listeners,
        })
    }

    /// The base URL of ARM and of login, such as `https://127.0.0.1:8443`, with no trailing slash.
    pub fn url(&self) -> String {
        format!("https://{}", self.address)
    }

    /// The certificate that a client must trust, generated for this server alone.
    pub fn ca_pem(&self) -> &str {
        &self.ca_pem
    }

    /// The plain HTTP base URL under which the machine with this VM name or computer name finds `/metadata/...`.
    pub fn imds_url(&self, vm: &str) -> String {
        format!("http://{}/imds/{vm}", self.imds_address)
    }

    /// An `azure.json` that points at this server and describes a [`cluster::Cluster`].
    pub fn cloud_config(&self) -> Value {
        let mut config = cluster::cloud_config(&self.url());
        if let Some(secret) = &self.client_secret {
            config["aadClientSecret"] = json!(secret);
        }
        config
    }
}

/// Binds, and returns the address at which a local client reaches the listener.
async fn listen(address: SocketAddr) -> Result<(TcpListener, SocketAddr)> {
    let failed = |source| Error::Listen { address, source };
    let listener = TcpListener::bind(address).await.map_err(failed)?;
    let mut bound = listener.local_addr().map_err(failed)?;
    if bound.ip().is_unspecified() {
        bound.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    Ok((listener, bound))
}

#[expect(
    deprecated,
    reason = "ring has no post-quantum key exchange, which a local simulator can do without"
)]
fn generate_tls(address: SocketAddr) -> Result<(TlsAcceptor, String)> {
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    authority.distinguished_name.push(DnType::CommonName, "Lazuli simulator CA");
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;

    let mut leaf = CertificateParams::new([
        "localhost".to_owned(),
        address.ip().to_string(),
        format!("*.{}", crate::REGISTRY_DOMAIN),
    ])?;
    leaf.distinguished_name.push(DnType::CommonName, "Lazuli simulator");
    leaf.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    let key = KeyPair::generate()?;
    let certificate = leaf.signed_by(&key, &authority)?;

    let config = rustls::ServerConfig::builder_with_provider(Arc::new(
        rustls::crypto::ring::default_provider(),
    ))
    .with_safe_default_protocol_versions()?
    .with_no_client_auth()
    .with_single_cert(
        vec![certificate.der().clone()],
        PrivatePkcs8KeyDer::from(key.serialize_der()).into(),
    )?;
    Ok((TlsAcceptor::from(Arc::new(config)), authority.pem()))
}

async fn accept(sim: Sim, listener: TcpListener, tls: Option<TlsAcceptor>) {
    let mut connections = JoinSet::new();
    loop {
        let stream = match listener.accept().await {
            Ok((stream, _)) => stream,
            Err(error) => {
                // Usually a lack of file descriptors, which only time cures.
                tracing::warn!(%error, "cannot accept a connection");
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            }
        };
        while connections.try_join_next().is_some() {}
        let (sim, tls) = (sim.clone(), tls.clone());
        connections.spawn(async move {
            let served = async {
                stream.set_nodelay(true)?;
                match tls {
                    Some(tls) => converse(&sim, tls.accept(stream).await?, true).await,
                    None => converse(&sim, stream, false).await,
                }
            };
            if let Err(error) = served.await {
                tracing::debug!(%error, "a connection ended early");
            }
        });
    }
}

async fn converse(
    sim: &Sim,
    stream: impl AsyncRead + AsyncWrite + Unpin,
    encrypted: bool,
) -> io::Result<()> {
    let service = hyper::service::service_fn(|request| answer(sim, request, encrypted));
    let connection =
        hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(stream), service);
    connection.await.map_err(io::Error::other)
}

/// An error from here closes the connection without a reply.
async fn answer(
    sim: &Sim,
    request: Request<Incoming>,
    encrypted: bool,
) -> io::Result<Response<Full<Bytes>>> {
    if !encrypted && !request.uri().path().starts_with("/imds/") {
        let mut response = Response::new(Full::default());
        *response.status_mut() = StatusCode::NOT_FOUND;
        return Ok(response);
    }
    let (head, body) = request.into_parts();
    let body =
        Limited::new(body, LARGEST_BODY).collect().await.map_err(io::Error::other)?.to_bytes();
    let response = sim.handle(Request::from_parts(head, body)).await;
    if response.extensions().get::<LostReply>().is_some() {
        return Err(io::Error::other("the reply was lost on purpose"));
    }
    Ok(response.map(Full::new))
}
