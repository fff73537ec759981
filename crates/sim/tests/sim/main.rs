//! The simulator's behaviour, as a client sees it.

#![cfg(test)]

mod compute;
mod disks;
mod faults;
mod load_balancers;
mod login;
mod members;
mod network;
mod operations;
mod parity;
mod permissions;
mod policies;
mod pools;
mod recordings;
mod requests;
mod scaling;
mod server;
mod support;
