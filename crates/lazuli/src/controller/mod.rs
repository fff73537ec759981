//! `lazuli controller`: upstream's command line, turned into the process's settings.

mod dry_run;
mod flags;
mod guests;
mod ignored;
mod policy;
mod selection;
mod settings;
#[cfg(test)]
mod tests;

use std::convert::Infallible;

use anyhow::{Result, ensure};
use prometheus_client::registry::Registry;
use tracing::{info, warn};

pub use self::flags::{Flags, Https, Kube, Nodes};
pub use self::ignored::{Group, Ignored, Table};
pub use self::selection::{Choice, parse as parse_choice};

pub async fn run(flags: Flags) -> Result<Infallible> {
    announce(&flags.ignored, &flags.stray);
    let (settings, mut registry) = (flags.settings()?, Registry::default());
    let guests = guests::Guests::new(&flags.guests, &mut registry)?;
    if flags.dry_run {
        ensure!(
            guests.is_empty(),
            "--dry-run cannot go with --disk-endpoint or --autoscaler-address, which write"
        );
        let dry_run = dry_run::DryRun::new(flags.policy.policy(), &mut registry);
        return controller::process::run_dry(settings, registry, async |it| dry_run.run(it).await)
            .await;
    }
    let guests = async |context| guests.serve(context).await;
    controller::process::run_with(settings, flags.policy.policy(), registry, guests).await
}

/// Logs the version, and the parts of the command line that do nothing.
pub fn announce<T>(ignored: &Ignored<T>, stray: &[String]) {
    info!(version = env!("CARGO_PKG_VERSION"), "starting Lazuli");
    for (flag, reason) in &ignored.0 {
        info!("--{flag} has no effect: {reason}");
    }
    for argument in stray {
        warn!(
            argument,
            "ignoring an argument that is no flag; a boolean takes its value after `=`"
        );
    }
}
