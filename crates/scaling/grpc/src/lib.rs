//! Azure node groups for the stock cluster-autoscaler, served over its `externalgrpc` protocol.
//!
//! The caller waits five seconds for any answer, and Azure takes minutes. So a call checks its
//! request against the group's [`scaling_plan::Group`], enters it there, and leaves the rest to a
//! task. That task reads Azure afresh, checks again, writes, and enters the outcome.

mod attempt;
mod convert;
mod drain;
mod error;
mod grow;
mod options;
mod orphans;
mod provider;
mod read;
mod server;
mod service;
mod shrink;
mod teardown;

/// The messages and the service, generated from `proto/externalgrpc.proto`.
pub mod wire {
    tonic::include_proto!("clusterautoscaler.cloudprovider.v1.externalgrpc");
}

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use drain::Drain;
pub use provider::{Provider, Selection};
pub use scaling_plan::{Discovery, GroupSpec};
pub use server::{Access, Settings, serve};

/// No lock here is held across a step that can fail halfway, so poison means nothing.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
