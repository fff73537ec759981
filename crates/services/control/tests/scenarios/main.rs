//! The planner and the executor against the simulator, in one process on a paused clock.
#![allow(
    clippy::unwrap_used,
    clippy::panic,
    reason = "helpers fail a test as the test itself would"
)]

mod access;
mod addresses;
mod bad_input;
mod balancers;
mod brake;
mod cluster_name;
mod compaction;
mod costs;
mod deny_entries;
mod draining;
mod drift;
mod failed_group;
mod faults;
mod fuzz_annotations;
mod handovers;
mod histories;
mod isolation;
mod large_inputs;
mod leaving_members;
mod leftovers;
mod legacy;
mod long_lists;
mod machines;
mod namesakes;
mod neighbours;
mod orphans;
mod paused;
mod policies;
mod pool_migration;
mod pool_repairs;
mod private_link;
mod promises;
mod reachability;
mod readiness;
mod released_addresses;
mod restrictions;
mod rig;
mod settled_services;
mod strict_azure;
mod takeover;
mod traffic;
mod unreadable;
mod upgrade;
mod vanishing_nodes;
