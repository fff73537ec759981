//! The Service controller.
//!
//! [`run`] feeds what the watches see to a [`Reconciler`], which plans and writes to Azure, and
//! hands each plan to the reporter, which writes statuses and Events.

mod admission;
mod controller;
mod gathering;
mod intake;
mod locker;
mod namespaces;
mod orphans;
mod patches;
mod reachability;
mod reconciler;
mod reporter;
mod rest;

pub use admission::admit;
pub use controller::run;
pub use reachability::Reachability;
pub use reconciler::{Reconciler, Round};
