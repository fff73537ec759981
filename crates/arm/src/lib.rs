//! A client for Azure Resource Manager.
//!
//! [`Client`] turns a read or a write into requests, follows pages and long-running operations,
//! and sends each request down one pipeline:
//!
//! ```text
//! budget ─► token ─► write gate ─► transport ─► reply headers correct the budget
//!    ▲──────────────── retry, with backoff ───────────────┘
//! ```
//!
//! All waiting is on Tokio's clock, so tests can pause it.

mod auth;
mod blob;
mod budget;
mod client;
mod cloud;
mod endpoint;
mod error;
pub mod metadata;
mod metrics;
mod operation;
mod pipeline;
pub mod registry;
mod reply;
mod retry;
mod sizes;
mod target;
mod transport;
mod wire;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use auth::{CredentialSource, certificate_expiry};
pub use client::{Client, Condition, Operation, Options, WriteGate};
pub use error::{Cause, Error, ErrorKind, Result, if_present};
pub use metadata::Metadata;
pub use metrics::Metrics;
pub use transport::{
    HttpTransport, MAX_REPLY_BYTES, Transport, TransportError, TransportFuture, TransportResult,
};

/// What this crate keeps under a lock is valid after every single step, so poison means nothing.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
