//! Lazuli's own flags for what it does unasked.

use std::time::Duration;

use clap::{Args, ValueEnum, value_parser};
use reconcile::Policy;

use crate::values::{duration, period};

#[derive(Args, Debug)]
#[group(id = "policy")]
#[command(next_help_heading = "Drift, orphans, the brake and draining")]
pub struct Flags {
    /// What to do when something of a Service's was changed in Azure
    #[arg(long, value_name = "MODE", default_value = "repair")]
    drift: Drift,
    /// How often Azure is compared with the Services
    #[arg(long, value_name = "DURATION", default_value = "60s", value_parser = period)]
    drift_period: Duration,
    /// Remove what belongs to Services that no longer exist, instead of only reporting it
    #[arg(long)]
    remove_orphans: bool,
    /// How long something must have been an orphan before --remove-orphans removes it
    #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = duration)]
    orphan_grace_period: Duration,
    /// Hold removals when more than this share of routes, pool members or Nodes would go; 100 never holds
    #[arg(long, value_name = "PERCENT", default_value_t = Policy::default().brake_percent)]
    #[arg(value_parser = value_parser!(u8).range(..=100))]
    brake_percent: u8,
    /// With =false, a leaving Node gets new connections until its health probe fails
    #[arg(long, default_value = "true")]
    drain_leaving_nodes: bool,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Drift {
    Repair,
    Report,
    Off,
}

impl Flags {
    pub fn policy(&self) -> Policy {
        let mut policy = Policy::default();
        policy.drift = match self.drift {
            Drift::Repair => reconcile::Drift::Repair,
            Drift::Report => reconcile::Drift::Report,
            Drift::Off => reconcile::Drift::Off,
        };
        policy.drift_period = self.drift_period;
        policy.orphan_grace = self.remove_orphans.then_some(self.orphan_grace_period);
        policy.brake_percent = self.brake_percent;
        policy.drains = self.drain_leaving_nodes;
        policy
    }
}
