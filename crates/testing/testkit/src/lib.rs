//! A real API server and a simulated Azure for tests, the demo and the benchmark.
//!
//! Everything listens on loopback or inside the lab, and ends when its value is dropped.

mod api_server;
pub mod autoscaler;
pub mod chart;
mod command;
mod config;
mod controller;
mod disk_driver;
pub mod fuzz;
pub mod namesakes;
pub mod nodes;
mod objects;
pub mod parity;
pub mod pki;
mod port;
mod process;
pub mod roles;
pub mod servers;
pub mod simulated;
mod wait;
mod world;

pub use api_server::{ApiServer, Setup, connect};
pub use command::{cargo, output};
pub use config::config;
pub use controller::{Controller, Launch};
pub use disk_driver::DiskDriver;
pub use objects::{addresses, apply, load_balancer};
pub use port::free_port;
pub use process::Process;
pub use wait::{eventually, eventually_within};
pub use world::World;
