//! `lazuli plan` without its command line: against the simulator on a paused clock, and on manifests.

#![allow(clippy::unwrap_used, clippy::panic)]

mod agreement;
mod manifests;
mod predictions;
mod rig;
mod scenes;
mod traffic;
