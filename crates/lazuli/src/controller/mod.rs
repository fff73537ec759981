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

pub use self::flags::Flags;
pub use self::ignored::{Group, Ignored, Table};

pub async fn run(flags: Flags) -> Result<Infallible> {
    info!(version = env!("CARGO_PKG_VERSION"), "starting Lazuli");
    for (flag, reason) in &flags.ignored.0 {
        info!("--{flag} has no effect: {reason}");
    }
    for argument in &flags.stray {
        warn!(
            argument,
            "ignoring an argument that is no flag; a boolean takes its value after `=`"
        );
    }
    controller::process::run(flags.settings()?).await
}
