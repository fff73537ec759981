//! The cloud controller: watches Kubernetes and applies plans.

mod context;
mod metrics;
pub mod process;

pub use context::{Context, Options};
pub use metrics::Metrics;

/// Runs the enabled controllers until the future is dropped.
pub async fn run(_context: Context) {
    std::future::pending().await
}
