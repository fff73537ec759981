//! What every planner shares. It has no I/O, no clock and no interior mutability.
//!
//! A planner asks a [`View`] about what was [`Observed`] in Azure, and returns [`Write`]s together
//! with the [`Reads`] that its answer rests on. The `apply` crate carries both out.

mod backoff;
pub mod brake;
mod family;
pub mod leaving;
mod machines;
mod namesakes;
mod observed;
mod policy;
mod problem;
pub mod provider;
mod quarantine;
mod service_id;
mod taggings;
mod view;
pub mod words;
mod write;

pub use backoff::backoff;
pub use family::Family;
pub use namesakes::{Namesakes, SystemUuid, instance_named};
pub use observed::{FailedRead, FreshRead, Observed, Reads};
pub use policy::{Drift, Policy};
pub use problem::{Blocked, Notice, Problem, Step, refuse, wait};
pub use provider::Provider;
pub use quarantine::{Quarantine, Refusal, Strike};
pub use service_id::ServiceId;
pub use taggings::{OverriddenTags, Taggings};
pub use view::View;
pub use write::{Action, Effect, Precondition, Write, new_resource};

/// Kubernetes labels or annotations.
pub type Labels = std::collections::BTreeMap<String, String>;
