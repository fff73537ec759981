//! `explain` and `doctor` on the simulator, with what a real reconciler has built there.

#![allow(clippy::unwrap_used, clippy::panic)]

mod agreement;
mod doctor;
mod explain;
mod health;
mod outbound;
mod rig;
