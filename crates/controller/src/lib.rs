//! The cloud controller: watches Kubernetes and applies plans.

mod context;
mod events;
mod metrics;
pub mod process;
mod reconciler;
mod services;
mod watch;

use std::sync::atomic::Ordering;

pub use context::{Context, Options};
pub use metrics::Metrics;
pub use reconciler::{Reconciler, Round};

/// Runs the enabled controllers until the future is dropped.
pub async fn run(context: Context) {
    if context.options.services {
        return services::run(context).await;
    }
    context.ready.store(true, Ordering::Relaxed);
    std::future::pending().await
}
