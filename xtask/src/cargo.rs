//! Running cargo.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Error, Result, ensure};
use serde_json::Value;
use testkit::cargo;

pub enum Profile {
    Dev,
    Release,
}

/// Builds `lazuli` and returns its path.
pub fn build(profile: Profile) -> Result<PathBuf> {
    run_build(cargo().arg("build").args(matches!(profile, Profile::Release).then_some("--release")))
}

/// Builds a release for Linux on another processor, such as `aarch64`, and returns its path.
pub fn cross_build(processor: &str) -> Result<PathBuf> {
    let (target, gcc) =
        (format!("{processor}-unknown-linux-gnu"), format!("{processor}-linux-gnu-gcc"));
    let mut command = cargo();
    let linker = format!("CARGO_TARGET_{}_LINKER", target.to_uppercase().replace('-', "_"));
    if std::env::var_os(&linker).is_none() {
        command.env(linker, &gcc);
    }
    run_build(command.args(["build", "--release", "--target", &target]))
        .with_context(|| format!("this build needs `rustup target add {target}` and {gcc}"))
}

fn run_build(command: &mut Command) -> Result<PathBuf> {
    command.args(["--package=lazuli", "--message-format=json-render-diagnostics"]);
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
