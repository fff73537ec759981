//! The node side, on loop devices under a made-up sysfs tree, and on a real API server.

#![cfg(test)]

mod cluster;
mod controller;
mod finding;
mod formatting;
mod growing;
mod machine;
mod publishing;
mod staging;
mod volume;
