//! The binary as pods under real kubelets, judged by real packets. Each test starts a lab as a user would.
//!
//! Those that are ignored take minutes, or need programs from elsewhere. `docs/lab.md` says how to run them.

mod breakages;
mod client;
mod companions;
mod draining;
mod explain;
mod plane;
mod rig;
mod scaling;
mod traffic;
mod upgrades;
mod volumes;
