//! Kubernetes' Azure integration as one binary.

mod autoscale;
mod ceiling;
mod completions;
mod controller;
mod credential_provider;
mod disk;
mod doctor;
mod explain;
mod logging;
mod node;
mod plan;
mod probe_proxy;
mod reading;
mod simulate;
#[cfg(test)]
mod tests;
mod values;
mod webhook;

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};
use runtime::process::watchdog;
use tokio::signal::unix::{SignalKind, signal};

const EXAMPLES: &str = "Examples:
  lazuli sim                # a simulated Azure to try things against
  lazuli help controller    # a command's flags, with an example";

/// Kubernetes' Azure integration as one binary
#[derive(Parser)]
#[command(name = "lazuli", version, after_help = EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Controller(Box<controller::Flags>),
    Node(Box<node::Flags>),
    Disk(Box<disk::Flags>),
    Autoscaler(autoscale::Flags),
    HealthProbeProxy(probe_proxy::Flags),
    AcrCredentialProvider(Box<credential_provider::Flags>),
    Webhook(webhook::Flags),
    Plan(Box<plan::Flags>),
    Explain(explain::Flags),
    Doctor(doctor::Flags),
    /// Run a simulated Azure Resource Manager
    Sim(simulate::Flags),
    Completions(completions::Flags),
}

fn main() -> ExitCode {
    let outcome = match parse(std::env::args_os().collect()) {
        Command::Controller(flags) if flags.asks_for_version() => {
            inspect::terminal::print(concat!("lazuli ", env!("CARGO_PKG_VERSION"), "\n"))
                .map_err(Into::into)
        }
        Command::Controller(flags) => {
            logging::init(&flags.logging);
            in_runtime(async { controller::run(*flags, stop_signal()?).await })
        }
        Command::Node(flags) => {
            logging::init(&flags.logging);
            until_stopped(node::run(*flags))
        }
        Command::Disk(flags) => {
            logging::init(&flags.logging);
            until_stopped(disk::run(*flags))
        }
        Command::Autoscaler(flags) => {
            logging::init(&flags.logging);
            until_stopped(autoscale::run(flags))
        }
        Command::HealthProbeProxy(flags) => {
            logging::init(&flags.logging);
            until_stopped(probe_proxy::run(flags))
        }
        Command::AcrCredentialProvider(flags) => {
            logging::init(&flags.logging);
            until_stopped(credential_provider::run(*flags))
        }
        Command::Webhook(flags) => {
            logging::init(&flags.logging);
            until_stopped(webhook::run(flags))
        }
        Command::Plan(flags) => return reading::finish(plan::run(*flags)),
        Command::Explain(flags) => return reading::finish(explain::run(flags)),
        Command::Doctor(flags) => return reading::finish(doctor::run(flags)),
        Command::Sim(flags) => {
            logging::init(&flags.logging);
            until_stopped(simulate::run(flags))
        }
        Command::Completions(flags) => {
            return reading::finish(async { completions::run(&flags, Cli::command()) });
        }
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            tracing::error!("{error:#}");
            ExitCode::FAILURE
        }
    }
}

/// Started under the name of a program that it replaces, the binary is that program.
fn parse(arguments: Vec<OsString>) -> Command {
    let name = arguments.first().and_then(|path| Path::new(path).file_name()?.to_str());
    let in_gos_way = || arguments.iter().cloned().map(values::with_two_dashes);
    match name.map(|it| it.strip_prefix("azure-").unwrap_or(it)) {
        Some("cloud-controller-manager") => Command::Controller(Parser::parse_from(arguments)),
        Some("cloud-node-manager") => Command::Node(Parser::parse_from(arguments)),
        Some("acr-credential-provider") => {
            Command::AcrCredentialProvider(Parser::parse_from(arguments))
        }
        Some("azurediskplugin") => Command::Disk(Parser::parse_from(in_gos_way())),
        Some("health-probe-proxy") => Command::HealthProbeProxy(Parser::parse_from(in_gos_way())),
        _ if arguments.get(1).is_some_and(|command| command == "disk") => {
            Cli::parse_from(in_gos_way()).command
        }
        _ => Cli::parse_from(arguments).command,
    }
}

/// Runs `work` until it ends, or until SIGTERM or SIGINT.
fn until_stopped<T>(work: impl Future<Output = Result<T>>) -> Result<()> {
    in_runtime(async {
        tokio::select! {
            () = stop_signal()? => Ok(()),
            ended = work => ended.map(drop),
        }
    })
}

fn stop_signal() -> Result<impl Future<Output = ()>> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        let signal = tokio::select! {
            _ = terminate.recv() => "SIGTERM",
            _ = interrupt.recv() => "SIGINT",
        };
        tracing::info!(signal, "stopped");
    })
}

fn in_runtime(work: impl Future<Output = Result<()>>) -> Result<()> {
    // The work is waiting on the network. A thread for each core of a large node would only cost memory.
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(2)
        // A busy worker shows the watchdog its progress after this many polls.
        .event_interval(16)
        .enable_all()
        .build()?;
    let outcome = runtime.block_on(async { watchdog::guard(work).await? });
    // A name lookup that hangs must not hold up the exit.
    runtime.shutdown_background();
    outcome
}
