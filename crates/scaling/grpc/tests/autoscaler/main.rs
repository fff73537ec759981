//! The service against the simulator, in one process and on a paused clock.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod draining;
mod failures;
mod flexible_states;
mod identity;
mod namesakes;
mod options;
mod orphans;
mod policies;
mod pools;
mod protocol;
mod rig;
mod scale_sets;
mod slow_deletions;
mod teardown;
mod templates;
mod unreadable;
