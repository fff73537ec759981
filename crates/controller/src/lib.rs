//! The cloud controller: watches Kubernetes and applies plans.

mod context;
mod events;
mod metrics;
mod node_watch;
pub mod nodes;
pub mod process;
mod reconciler;
mod services;
mod watch;

use std::sync::atomic::Ordering;

use plan::Policy;
use tokio::task::JoinSet;

pub use context::{Context, Options};
pub use metrics::Metrics;
pub use reconciler::{Reconciler, Round};

/// Runs the enabled controllers until the future is dropped.
pub async fn run(context: Context) {
    run_with(context, Policy::default()).await;
}

/// [`run`] with a policy other than the default.
pub async fn run_with(context: Context, policy: Policy) {
    let mut tasks = JoinSet::new();
    let (for_services, for_nodes) = node_watch::start(&context, &mut tasks);
    let services = async {
        match for_services {
            Some(nodes) => services::run(context.clone(), policy, nodes).await,
            None => std::future::pending().await,
        }
    };
    match for_nodes {
        // A task of its own, so that a large plan for Services delays no Node.
        Some(sightings) => drop(tasks.spawn(nodes::run(context.clone(), policy, sightings))),
        None if !context.options.services => context.ready.store(true, Ordering::Relaxed),
        None => {}
    }
    tokio::select! {
        () = services => {}
        Some(_) = tasks.join_next() => {}
    }
}
