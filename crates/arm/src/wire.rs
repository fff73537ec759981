//! Sending with a timeout, for ARM and for the services around it: login, metadata, Key Vault.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::{ACCEPT, AUTHORIZATION, CONTENT_LENGTH, CONTENT_TYPE, USER_AGENT};
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode};
use url::{Url, form_urlencoded};

use crate::reply::Reply;
use crate::retry::Retries;
use crate::{Error, ErrorKind, Result, Transport};

const DEFAULT_USER_AGENT: &str = concat!("lazuli/", env!("CARGO_PKG_VERSION"));
const FETCH_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Clone)]
pub struct Request {
    pub method: Method,
    pub url: Url,
    headers: HeaderMap,
    body: Bytes,
}

impl Request {
    pub fn new(method: Method, url: Url) -> Self {
        Self { method, url, headers: HeaderMap::new(), body: Bytes::new() }
    }

    pub fn get(url: Url) -> Self {
        Self::new(Method::GET, url)
    }

    /// A request to the instance metadata service.
    pub fn metadata(url: Url) -> Self {
        let mut request = Self::get(url);
        request.headers.insert("metadata", HeaderValue::from_static("true"));
        request
    }

    pub fn form(url: Url, fields: &[(&str, &str)]) -> Self {
        let body = form_urlencoded::Serializer::new(String::new()).extend_pairs(fields).finish();
        Self::new(Method::POST, url).body("application/x-www-form-urlencoded", body.into())
    }

    pub fn body(mut self, content_type: &'static str, body: Bytes) -> Self {
        self.headers.insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
        Self { body, ..self }
    }

    pub fn header(mut self, name: HeaderName, value: HeaderValue) -> Self {
        self.headers.insert(name, value);
        self
    }

    pub fn authorized(self, bearer: HeaderValue) -> Self {
        self.header(AUTHORIZATION, bearer)
    }
}

#[derive(Clone)]
pub struct Wire {
    transport: Arc<dyn Transport>,
    user_agent: HeaderValue,
}

impl Wire {
    pub fn new(transport: Arc<dyn Transport>, user_agent: Option<&str>) -> Result<Self> {
        let user_agent = HeaderValue::from_str(user_agent.unwrap_or(DEFAULT_USER_AGENT))
            .map_err(|error| Error::refused(error).during("userAgent"))?;
        Ok(Self { transport, user_agent })
    }

    /// One attempt. Any status is a reply.
    pub async fn send(&self, request: Request, timeout: Duration) -> Result<Reply> {
        let Request { method, url, mut headers, body } = request;
        headers.insert(USER_AGENT, self.user_agent.clone());
        headers.insert(ACCEPT, HeaderValue::from_static("application/json"));
        if method == Method::POST {
            // The HTTP library would leave it out for an empty body, and servers may insist on it.
            headers.insert(CONTENT_LENGTH, body.len().into());
        }
        let request = http::Request::builder().method(method).uri(url.as_str()).body(body);
        let mut request = request.map_err(Error::refused)?;
        *request.headers_mut() = headers;

        let host = url.authority();
        match tokio::time::timeout(timeout, self.transport.send(request)).await {
            Ok(Ok(response)) => {
                let (head, body) = response.into_parts();
                Ok(Reply { status: head.status, headers: head.headers, body })
            }
            Ok(Err(error)) => {
                let error: &dyn std::error::Error = &*error;
                let causes = std::iter::successors(Some(error), |error| error.source());
                let causes = causes.map(ToString::to_string).collect::<Vec<_>>().join(": ");
                Err(Error::unavailable(format!("no reply from {host}: {causes}")))
            }
            Err(_) => Err(Error::unavailable(format!("no reply from {host} in {timeout:?}"))),
        }
    }

    /// A successful reply to a request that is safe to repeat and is outside ARM's budget.
    pub async fn fetch(&self, request: &Request) -> Result<Reply> {
        self.fetch_retrying(request, &[]).await
    }

    /// Like [`Self::fetch`], for a service where these statuses also mean "not yet".
    pub async fn fetch_retrying(&self, request: &Request, early: &[StatusCode]) -> Result<Reply> {
        let mut retries = Retries::default();
        loop {
            let error =
                match self.send(request.clone(), FETCH_TIMEOUT).await.and_then(Reply::success) {
                    Ok(reply) => return Ok(reply),
                    Err(error) => match error.status() {
                        Some(status) if early.contains(&status) => {
                            error.with_kind(ErrorKind::Unavailable)
                        }
                        Some(StatusCode::NOT_FOUND) => return Err(error),
                        _ => error,
                    },
                };
            tokio::time::sleep(retries.next_delay(&error, fastrand::f64()).ok_or(error)?).await;
        }
    }
}
