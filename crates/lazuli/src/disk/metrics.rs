//! `/metrics` in plain HTTP, as upstream serves it.

use std::future::pending;

use anyhow::{Context, Result};
use prometheus_client::registry::Registry;
use runtime::process::serve_plain_metrics;
use tokio::net::TcpListener;

/// Never returns unless it fails. With an empty address it serves nothing.
pub async fn serve(address: &str, registry: Registry, is_optional: bool) -> Result<()> {
    if address.is_empty() {
        return pending().await;
    }
    let full =
        if address.starts_with(':') { format!("0.0.0.0{address}") } else { address.to_owned() };
    let bound = async {
        TcpListener::bind(full)
            .await
            .map(Some)
            .with_context(|| format!("--metrics-address {address}"))
    };
    let Some(listener) = super::tolerate(is_optional, bound).await? else { return pending().await };
    match serve_plain_metrics(listener, registry).await? {}
}
