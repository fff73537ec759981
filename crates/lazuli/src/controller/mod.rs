//! `lazuli controller`: upstream's command line, turned into the process's settings.

mod flags;
mod ignored;
mod selection;
mod settings;
#[cfg(test)]
mod tests;

use std::convert::Infallible;

use anyhow::Result;
use tracing::{info, warn};

pub use self::flags::{Flags, Https, Kube};
pub use self::ignored::{Group, Ignored, Table};

pub async fn run(flags: Flags) -> Result<Infallible> {
    announce(&flags.ignored, &flags.stray);
    controller::process::run(flags.settings()?).await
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
