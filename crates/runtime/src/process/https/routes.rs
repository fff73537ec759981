use std::convert::Infallible;
use std::future::ready;
use std::sync::Arc;

use anyhow::Result;
use http::header::{CACHE_CONTROL, CONTENT_TYPE};
use http::request::Parts;
use http::{HeaderValue, Response, StatusCode};
use prometheus_client::encoding::text::encode;
use prometheus_client::registry::Registry;
use tokio::net::TcpListener;

use super::access::Access;
use crate::process::listener;
use crate::process::readiness::Readiness;

pub const PLAIN: &str = "text/plain; charset=utf-8";
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub struct Routes {
    pub access: Access,
    pub registry: Registry,
    pub readiness: Readiness,
}

impl Routes {
    pub async fn answer(&self, request: &Parts) -> Response<String> {
        if let Err(refusal) = self.access.check(request).await {
            return bare(refusal);
        }
        match request.uri.path() {
            "/healthz" => reply(StatusCode::OK, PLAIN, "ok".into()),
            "/readyz" if self.readiness.is_ready() => reply(StatusCode::OK, PLAIN, "ok".into()),
            "/readyz" => bare(StatusCode::SERVICE_UNAVAILABLE),
            "/metrics" | "/metrics/v2" => metrics(&self.registry),
            _ => bare(StatusCode::NOT_FOUND),
        }
    }
}

/// Serves `/metrics` in plain HTTP and to anyone, as upstream's disk driver does.
pub async fn serve_plain_metrics(listener: TcpListener, registry: Registry) -> Result<Infallible> {
    let registry = Arc::new(registry);
    listener::serve(listener, |stream| {
        let registry = registry.clone();
        listener::answer_once(stream, move |request| {
            ready(match request.uri.path() {
                "/metrics" => metrics(&registry),
                _ => bare(StatusCode::NOT_FOUND),
            })
        })
    })
    .await
}

fn metrics(registry: &Registry) -> Response<String> {
    let mut text = String::new();
    match encode(&mut text, registry) {
        Ok(()) => reply(StatusCode::OK, OPEN_METRICS, text),
        Err(_) => bare(StatusCode::INTERNAL_SERVER_ERROR),
    }
}

pub fn bare(status: StatusCode) -> Response<String> {
    reply(status, PLAIN, format!("{status}\n"))
}

pub fn reply(status: StatusCode, content_type: &'static str, body: String) -> Response<String> {
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-cache, private"));
    response
}
