//! Building URLs that cannot leave their server.

use std::fmt;

use url::{Host, Url};

use crate::{Error, Result};

#[derive(Clone, Debug)]
pub struct Endpoint(Url);

impl Endpoint {
    /// A server that will be sent credentials: HTTPS, or plain HTTP on loopback.
    pub fn secure(text: &str) -> Result<Self> {
        let endpoint = Self::new(text)?;
        if endpoint.0.scheme() != "https" && !is_loopback(&endpoint.0) {
            return Err(Error::refused(format!("{endpoint} must use https")));
        }
        Ok(endpoint)
    }

    pub fn new(text: &str) -> Result<Self> {
        let url =
            Url::parse(text).map_err(|error| Error::refused(format!("not a URL: {error}")))?;
        if !matches!(url.scheme(), "http" | "https") || has_user(&url) || url.query().is_some() {
            return Err(Error::refused("must be an http or https URL without a user or a query"));
        }
        Ok(Self(url))
    }

    pub fn base(&self) -> &Url {
        &self.0
    }

    /// Appends `path`, whose segments are taken as plain text.
    pub fn url(&self, path: &str, query: &[(&str, &str)]) -> Result<Url> {
        let segments = path.strip_prefix('/').unwrap_or(path).split('/');
        let unsafe_segment = |segment| matches!(segment, "" | "." | "..");
        if segments.clone().any(unsafe_segment) || path.contains(char::is_control) {
            return Err(Error::refused(format!("{path:?} holds an empty or invalid name")));
        }
        let mut url = self.0.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop_if_empty().extend(segments);
        }
        if !query.is_empty() {
            url.query_pairs_mut().extend_pairs(query);
        }
        Ok(url)
    }

    /// A link from a reply, if it stays on this server.
    pub fn link(&self, link: &str) -> Result<Url> {
        match self.0.join(link) {
            Ok(url)
                if url.origin() == self.0.origin()
                    && url.scheme() == self.0.scheme()
                    && !has_user(&url) =>
            {
                Ok(url)
            }
            _ => Err(Error::unavailable(format!("the reply has a link that leaves {self}"))),
        }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0.as_str().trim_end_matches('/'))
    }
}

pub fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Domain(name)) => name == "localhost",
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        None => false,
    }
}

fn has_user(url: &Url) -> bool {
    !url.username().is_empty() || url.password().is_some()
}
