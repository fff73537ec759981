//! The client against scripted replies, recordings of Azure, and the simulator.

#![cfg(test)]

mod budget;
mod certificates;
mod clouds;
mod errors;
mod fake;
mod login;
mod metadata;
mod network;
mod observability;
mod operations;
mod reads;
mod recordings;
mod registries;
mod retries;
mod simulator;
