//! Chores, run as `cargo xtask <chore>`.

mod bench;
mod cargo;
mod cluster;
mod demo;
mod dist;
mod image;
mod servers;
mod shell;
mod table;

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::Parser;
use tokio::signal::unix::{SignalKind, signal};

use self::cargo::Profile;

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about = "Chores for working on Lazuli")]
enum Chore {
    /// Start a cluster on a simulated Azure and serve the Services in examples/
    Demo {
        /// Exit once the Services have their addresses
        #[arg(long)]
        once: bool,
    },
    /// Run a real cluster on this machine: the chart's pods, kubelets, and packets that obey a simulated Azure
    Lab(cluster::Options),
    #[command(name = lab::ROLE_COMMAND, hide = true, subcommand)]
    LabRole(lab::Role),
    /// Write the container images as archives
    Image(image::Options),
    /// Run every test, the end-to-end ones included
    Test {
        /// Passed on to `cargo test`
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// Measure the controller against a simulated Azure
    Bench(bench::Options),
    /// Pack a release: an archive with the binary, its completions, the manual and the chart
    Dist {
        /// Pack this binary instead of a release build
        #[arg(long, value_name = "PATH")]
        binary: Option<PathBuf>,
        /// Where to write the archive and its checksum, instead of target/dist
        #[arg(long, value_name = "FOLDER")]
        out: Option<PathBuf>,
    },
    /// Play random histories under faults, and check the promises. `soak --help` has the flags
    #[command(disable_help_flag = true)]
    Soak {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// Fetch etcd, kube-apiserver, kubectl and Helm, and print their folder
    Servers,
}

#[tokio::main]
async fn main() -> Result<()> {
    let chore = Chore::parse();
    #[expect(
        deprecated,
        reason = "ring has no post-quantum key exchange; downloads are checked by hash"
    )]
    let _ = rustls::crypto::ring::default_provider().install_default();
    if !matches!(chore, Chore::Dist { .. } | Chore::Image(_) | Chore::Lab(_) | Chore::LabRole(_)) {
        servers::fetch().await?;
    }
    match chore {
        Chore::Demo { once } => {
            until_interrupted(demo::run(&cargo::build(Profile::Dev)?, once)).await
        }
        Chore::Lab(options) => cluster::run(options).await,
        Chore::LabRole(role) => role.play().await,
        Chore::Image(options) => image::run(options),
        // Read again as typed: clap drops a leading `--`, which cargo needs.
        Chore::Test { .. } => Err(cargo::test(std::env::args_os().skip(2))),
        // Unoptimised, the simulator would be most of what is measured.
        Chore::Bench(_) if cfg!(debug_assertions) => {
            Err(cargo::run_optimised(std::env::args_os().skip(1)))
        }
        Chore::Bench(options) => {
            let binary =
                options.binary.clone().map_or_else(|| cargo::build(Profile::Release), Ok)?;
            until_interrupted(bench::run(&binary, &options)).await
        }
        Chore::Dist { binary, out } => {
            let binary = binary.map_or_else(|| cargo::build(Profile::Release), Ok)?;
            let out = out.unwrap_or_else(|| root().join("target/dist"));
            println!("{}", dist::pack(&binary, &out)?.display());
            Ok(())
        }
        Chore::Soak { arguments } => Err(cargo::soak(arguments)),
        Chore::Servers => {
            println!("{}", servers::fetch().await?.display());
            Ok(())
        }
    }
}

/// A signal drops `work`, and with it the processes and files that it made.
async fn until_interrupted(work: impl Future<Output = Result<()>>) -> Result<()> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut hangup = signal(SignalKind::hangup())?;
    tokio::select! {
        outcome = work => return outcome,
        _ = interrupt.recv() => {}
        _ = terminate.recv() => {}
        _ = hangup.recv() => return Ok(()),
    }
    println!("\nStopped.");
    Ok(())
}

/// The workspace's folder.
fn root() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))
}
