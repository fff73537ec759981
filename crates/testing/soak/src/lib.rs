//! The whole system under random faults, in one process on a paused clock. A seed replays a history.
//!
//! The real planners and executors of the controller, the disk driver and the autoscaler run against the simulator.
//! The checker judges Azure's JSON after every write, and shares no code with them. See `docs/testing.md`.
#![allow(clippy::unwrap_used, reason = "a panic fails its history, as a broken promise does")]

mod actors;
mod api;
mod ask;
mod check;
mod history;
mod json;
mod ledgers;
mod line;
mod meddling;
mod run;
mod seed;
pub mod traffic;
mod world;

pub use check::{Promise, Violation};
pub use history::History;
pub use line::Sabotage;
pub use run::{Counts, Outcome};
pub use seed::Seed;
