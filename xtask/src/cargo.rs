//! Running cargo.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Error, Result, ensure};
use serde_json::Value;

pub enum Profile {
    Dev,
    Release,
}

/// Builds `lazuli` and returns its path.
pub fn build(profile: Profile) -> Result<PathBuf> {
    let mut command = cargo();
    command.args(["build", "--package=lazuli", "--message-format=json-render-diagnostics"]);
    command.args(matches!(profile, Profile::Release).then_some("--release"));
    let output = command.stderr(Stdio::inherit()).output().context("starting cargo")?;
    ensure!(output.status.success(), "the build failed");
    let mut messages = serde_json::Deserializer::from_slice(&output.stdout)
        .into_iter::<Value>()
        .map_while(Result::ok);
    messages
        .find_map(|message| message["executable"].as_str().map(PathBuf::from))
        .context("cargo built no binary")
}

/// Becomes `cargo test`. It returns only if that cannot start.
pub fn test(arguments: impl Iterator<Item = OsString>) -> Error {
    let mut command = cargo();
    // At the root of the workspace this covers every crate, unless the arguments name one.
    command.arg("test").args(arguments);
    if std::env::var_os("RUST_TEST_THREADS").is_none() {
        // Each end-to-end test has its own API server, which needs a core to start and some 300 MiB.
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        command.env("RUST_TEST_THREADS", cores.min(8).to_string());
    }
    Error::from(command.exec()).context("starting cargo")
}

/// Becomes an optimised build of this program, in the same folder. It returns only if that cannot start.
pub fn run_optimised(arguments: impl Iterator<Item = OsString>) -> Error {
    let mut command = cargo();
    command.args(["run", "--profile=soak", "--package=xtask", "--"]).args(arguments);
    Error::from(command.current_dir(".").exec()).context("starting cargo")
}

/// Becomes the optimised simulation. It returns only if that cannot start.
pub fn soak(arguments: Vec<OsString>) -> Error {
    let mut command = cargo();
    command.args(["run", "--profile=soak", "--package=lazuli-soak", "--"]).args(arguments);
    Error::from(command.exec()).context("starting cargo")
}

fn cargo() -> Command {
    let mut command = Command::new(std::env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    command.current_dir(crate::root());
    // `cargo run` set these for this program. Build scripts that watch them would rebuild at every turn.
    let is_ours = |name: &OsString| {
        ["CARGO_PKG_", "CARGO_MANIFEST_"]
            .iter()
            .any(|prefix| name.to_string_lossy().starts_with(prefix))
    };
    for name in std::env::vars_os().map(|(name, _)| name).filter(is_ours) {
        command.env_remove(name);
    }
    command
}
