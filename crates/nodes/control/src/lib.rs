//! The Node controllers (initialisation, lifecycle, pod ranges and routes) as one loop.

mod controller;
mod editor;
mod maintenance;
mod metadata;
pub mod probe_proxy;
pub mod process;
mod reconciler;
mod store;

pub use controller::{run, settings};
pub use reconciler::{Periods, Reconciler};
pub use store::{NodeChange, VersionedHost};
