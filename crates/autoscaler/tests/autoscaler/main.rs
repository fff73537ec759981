//! The service against the simulator, in one process and on a paused clock.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod failures;
mod identity;
mod pools;
mod protocol;
mod rig;
mod scale_sets;
mod teardown;
mod templates;
