//! Follows a Service's packets from its address to the Nodes. It has no I/O and no clock.
//!
//! `lazuli explain` reads a [`Network`] for one Service, and goes on from the Nodes to the Pods.
//! The controller makes one of what it has read anyway, and asks for each Service's [`reachability`].
//! What cannot be known from the configuration is [`Verdict::Unknown`], never a guess.

pub mod addresses;
mod admission;
mod clients;
pub mod gate;
mod network;
mod observed;
mod path;
mod reachability;
mod ruling;
mod security;
mod step;
pub mod tags;

pub use clients::Clients;
pub use network::{Backend, Front, Network, ROUTE_TABLE, SECURITY_GROUP, linked};
pub use path::{Forwarding, REPAIR, Tracer};
pub use reachability::{Unreachable, reachability};
pub use security::{Considered, Filter, Match, Packets};
pub use step::{Cause, Path, Stage, Step, Verdict};
