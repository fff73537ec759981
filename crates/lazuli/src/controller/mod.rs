//! `lazuli controller`: upstream's command line, turned into the process's settings.

mod dry_run;
mod flags;
mod guests;
mod ignored;
mod loops;
mod node_watch;
mod policy;
mod selection;
mod settings;
#[cfg(test)]
mod tests;

use anyhow::{Result, bail, ensure};
use prometheus_client::registry::Registry;
use runtime::Context;
use tracing::{info, warn};

pub use self::flags::{Flags, Https, Kube, Nodes};
pub use self::ignored::{Group, Ignored, Table};
pub use self::selection::{Choice, parse as parse_choice};

pub async fn run(flags: Flags, stop: impl Future<Output = ()>) -> Result<()> {
    announce(&flags.ignored, &flags.stray);
    let (settings, mut registry) = (flags.settings()?, Registry::default());
    let guests = guests::Guests::new(&flags.guests, &mut registry)?;
    if flags.dry_run {
        ensure!(
            guests.is_empty(),
            "--dry-run cannot go with --disk-endpoint or --autoscaler-address, which write"
        );
        let dry_run = dry_run::DryRun::new(flags.policy.policy(), &mut registry);
        return tokio::select! {
            ended = runtime::process::run_dry(settings, registry, async |it| dry_run.run(it).await) => ended.map(drop),
            () = stop => Ok(()),
        };
    }
    let policy = flags.policy.policy();
    let controllers = async |context: Context| {
        info!("starting the controllers");
        tokio::select! {
            () = loops::run(context.clone(), policy) => bail!("the controllers stopped"),
            ended = guests.serve(context) => ended,
        }
    };
    runtime::process::run(settings, registry, stop, controllers).await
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
