//! `lazuli health-probe-proxy`.

use std::convert::Infallible;
use std::net::IpAddr;

use anyhow::Result;
use clap::Parser;

use crate::{logging, values};

const EXAMPLE: &str = "Example:
  lazuli health-probe-proxy --health-check-port=10356 --target-port=10256";

/// Pass health probes on to kube-proxy, with or without a PROXY protocol header
#[derive(Parser, Debug)]
#[command(version, after_help = EXAMPLE, args_override_self = true, mut_args(values::pflag_syntax))]
pub struct Flags {
    /// The port that the load balancer probes
    #[arg(long, value_name = "PORT", default_value_t = 10356)]
    health_check_port: u16,
    /// The port of kube-proxy's health check, on loopback
    #[arg(long, value_name = "PORT", default_value_t = 10256)]
    target_port: u16,
    /// The address to listen on
    #[arg(long, value_name = "IP", default_value = "0.0.0.0")]
    bind_address: IpAddr,
    #[command(flatten)]
    pub logging: logging::Flags,
}

pub async fn run(flags: Flags) -> Result<Infallible> {
    let address = (flags.bind_address, flags.health_check_port).into();
    nodes_control::probe_proxy::run(address, flags.target_port).await
}
