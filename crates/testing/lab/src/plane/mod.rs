//! What Azure's network does with packets, decided from the simulator's state. Nothing here does I/O.

mod health;
mod model;
mod parse;
mod ruleset;
#[cfg(test)]
mod tests;

pub use self::health::{Health, Reply};
pub use self::model::{Disk, Machine, Model, Probe, ProbeProtocol, Route, Target};
pub use self::ruleset::{Link, balancing, security};
