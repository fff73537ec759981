//! `/metrics` in plain HTTP, as upstream serves it.

use std::future::pending;
use std::sync::Arc;

use anyhow::{Context, Result};
use axum::Router;
use axum::routing::get;
use http::StatusCode;
use http::header::CONTENT_TYPE;
use prometheus_client::encoding::text::encode;
use prometheus_client::registry::Registry;
use tokio::net::TcpListener;

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Never returns unless it fails. With an empty address it serves nothing.
pub async fn serve(address: &str, registry: Registry) -> Result<()> {
    if address.is_empty() {
        return pending().await;
    }
    let full =
        if address.starts_with(':') { format!("0.0.0.0{address}") } else { address.to_owned() };
    let listener =
        TcpListener::bind(full).await.with_context(|| format!("--metrics-address {address}"))?;
    let registry = Arc::new(registry);
    let metrics = async move || {
        let mut text = String::new();
        match encode(&mut text, &registry) {
            Ok(()) => Ok(([(CONTENT_TYPE, OPEN_METRICS)], text)),
            Err(_) => Err(StatusCode::INTERNAL_SERVER_ERROR),
        }
    };
    Ok(axum::serve(listener, Router::new().route("/metrics", get(metrics))).await?)
}
