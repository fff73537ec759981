//! The controller side against the simulator, in one process and on a paused clock.

mod attaching;
mod blobs;
mod bursts;
mod detaching;
mod failing;
mod kubernetes;
mod neighbours;
mod parameters;
mod policies;
mod rig;
mod snapshots;
mod volumes;
