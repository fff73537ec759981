//! The binary against a real API server and the simulator. One test binary, since linking each is slow.

mod alerts;
mod autoscaler;
mod chart;
mod confinement;
mod diagnose;
mod disk;
mod distributions;
mod events;
mod flags;
mod leader;
mod leaving;
mod ledger;
mod nodes;
mod parity;
mod plan;
mod plans;
mod probe_proxy;
mod process;
mod registry;
mod relay;
mod reload;
mod roles;
mod services;
mod status;
mod stuck;
mod webhook;

const LAZULI: &str = env!("CARGO_BIN_EXE_lazuli");
