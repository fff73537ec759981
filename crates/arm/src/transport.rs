//! The one place where bytes leave the process.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response};
use rustls::RootCertStore;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls_native_certs::load_certs_from_paths;

use crate::endpoint::is_loopback;
use crate::{Error, Result};

/// ARM's own limit on a reply is 8 MB.
pub const MAX_REPLY_BYTES: usize = 32 * 1024 * 1024;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

pub type TransportError = Box<dyn std::error::Error + Send + Sync>;
pub type TransportResult = std::result::Result<Response<Bytes>, TransportError>;
pub type TransportFuture<'a> = Pin<Box<dyn Future<Output = TransportResult> + Send + 'a>>;

/// One exchange: no retry and no redirect. Any `Fn(Request<Bytes>) -> impl Future` is one.
pub trait Transport: Send + Sync {
    fn send(&self, request: Request<Bytes>) -> TransportFuture<'_>;
}

impl<F, R> Transport for F
where
    F: Fn(Request<Bytes>) -> R + Send + Sync,
    R: Future<Output = TransportResult> + Send + 'static,
{
    fn send(&self, request: Request<Bytes>) -> TransportFuture<'_> {
        Box::pin(self(request))
    }
}

/// The real network. It obeys `SSL_CERT_FILE`, `SSL_CERT_DIR`, `HTTPS_PROXY` and `NO_PROXY`.
pub struct HttpTransport {
    proxied: reqwest::Client,
    direct: reqwest::Client,
}

impl HttpTransport {
    /// Trusts the system's certificate authorities, and those that the environment names.
    pub fn new() -> Result<Self> {
        Self::with_roots(authorities(), None)
    }

    /// Trusts only the authorities in `pem`.
    pub fn trusting(pem: &str) -> Result<Self> {
        Self::with_roots(certificates_in(pem)?, None)
    }

    /// Likewise, and finds `host` at these addresses with no proxy.
    pub fn pinned(pem: &str, host: &str, addresses: &[SocketAddr]) -> Result<Self> {
        Self::with_roots(certificates_in(pem)?, Some((host, addresses)))
    }

    fn with_roots(
        certificates: Vec<CertificateDer<'static>>,
        pin: Option<(&str, &[SocketAddr])>,
    ) -> Result<Self> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(certificates);
        #[expect(deprecated, reason = "the alternative, aws-lc, is a heavy C build")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls = rustls::ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(Error::refused)?
            .with_root_certificates(roots)
            .with_no_client_auth();
        let builder = || {
            let builder = reqwest::Client::builder()
                .tls_backend_preconfigured(tls.clone())
                .redirect(reqwest::redirect::Policy::none())
                .retry(reqwest::retry::never())
                .connect_timeout(CONNECT_TIMEOUT);
            match pin {
                Some((host, addresses)) => builder.no_proxy().resolve_to_addrs(host, addresses),
                None => builder,
            }
        };
        Ok(Self {
            proxied: builder().build().map_err(Error::refused)?,
            direct: builder().no_proxy().build().map_err(Error::refused)?,
        })
    }

    async fn exchange(&self, request: Request<Bytes>) -> TransportResult {
        let request = reqwest::Request::try_from(request).map_err(reqwest::Error::without_url)?;
        let client = if bypasses_proxy(&request) { &self.direct } else { &self.proxied };
        let mut reply = client.execute(request).await.map_err(reqwest::Error::without_url)?;
        let too_large = || Err(format!("the reply is larger than {MAX_REPLY_BYTES} bytes").into());
        if reply.content_length().is_some_and(|length| length > MAX_REPLY_BYTES as u64) {
            return too_large();
        }
        let mut body = Vec::new();
        while let Some(chunk) = reply.chunk().await.map_err(reqwest::Error::without_url)? {
            if body.len() + chunk.len() > MAX_REPLY_BYTES {
                return too_large();
            }
            body.extend_from_slice(&chunk);
        }
        let mut response = Response::new(Bytes::from(body));
        *response.status_mut() = reply.status();
        *response.headers_mut() = std::mem::take(reply.headers_mut());
        Ok(response)
    }
}

impl Transport for HttpTransport {
    fn send(&self, request: Request<Bytes>) -> TransportFuture<'_> {
        Box::pin(self.exchange(request))
    }
}

/// As in Go, `SSL_CERT_FILE` stands for the system's file and `SSL_CERT_DIR` for its folders, and what
/// cannot be read is passed over. A system has its authorities in both, so one variable only adds.
fn authorities() -> Vec<CertificateDer<'static>> {
    let variable = |name| std::env::var_os(name).filter(|it| !it.is_empty());
    let file =
        variable("SSL_CERT_FILE").map(PathBuf::from).or_else(|| openssl_probe::probe().cert_file);
    let folders: Vec<_> = match variable("SSL_CERT_DIR") {
        Some(list) => std::env::split_paths(&list).collect(),
        None => openssl_probe::candidate_cert_dirs().map(PathBuf::from).collect(),
    };
    let in_file = load_certs_from_paths(file.as_deref(), None);
    in_file.errors.iter().for_each(|error| tracing::warn!("cannot load certificates: {error}"));
    let in_folders = folders.iter().flat_map(|it| load_certs_from_paths(None, Some(it)).certs);
    let mut all: Vec<_> = in_file.certs.into_iter().chain(in_folders).collect();
    all.sort_by(|a, b| a.cmp(b));
    all.dedup();
    if all.is_empty() {
        tracing::warn!("no certificate authority is trusted, so no call to Azure can succeed");
    }
    all
}

fn certificates_in(pem: &str) -> Result<Vec<CertificateDer<'static>>> {
    CertificateDer::pem_slice_iter(pem.as_bytes()).map(|it| it.map_err(Error::refused)).collect()
}

/// A proxy would reach its own machine's metadata, or its own loopback.
fn bypasses_proxy(request: &reqwest::Request) -> bool {
    request.headers().contains_key("metadata") || is_loopback(request.url())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn metadata_and_loopback_bypass_the_proxy() {
        let get = |url: &str| reqwest::Request::new(http::Method::GET, url.parse().unwrap());
        let mut request = get("http://metadata.test/metadata/instance");
        assert!(!bypasses_proxy(&request));
        request.headers_mut().insert("metadata", "true".parse().unwrap());
        assert!(bypasses_proxy(&request));
        assert!(bypasses_proxy(&get("https://[::1]:8443/")));
    }
}
