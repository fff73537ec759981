//! `cargo xtask lab`: the command line of the `lab` crate.

use std::ffi::OsString;
use std::fs;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Error, Result};
use clap::{ArgAction, Args, Subcommand};
use lab::{Lab, Launch, Network, Settings};
use serde_json::{Map, Value};

use crate::cargo::{self, Profile};
use crate::image::{Builder, Freshness};
use crate::servers;
use crate::shell::quoted;

#[derive(Args)]
pub struct Options {
    /// The lab's folder, instead of target/lab. It is made at the start and removed at the end
    #[arg(long, value_name = "FOLDER", global = true)]
    dir: Option<PathBuf>,
    /// The machines to start with
    #[arg(long, value_name = "COUNT", default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..=16))]
    nodes: u8,
    /// Give the cluster no IPv6 addresses
    #[arg(long = "ipv4-only", action = ArgAction::SetFalse)]
    dual_stack: bool,
    /// Run this binary instead of a development build
    #[arg(long, value_name = "PATH")]
    binary: Option<PathBuf>,
    /// An OCI or Docker archive for every machine to load
    #[arg(long = "image", value_name = "ARCHIVE", value_parser = existing_file)]
    images: Vec<PathBuf>,
    /// A program to make the image localhost/NAME:lab of, where NAME is its file's
    #[arg(long = "program", value_name = "PATH", value_parser = existing_file)]
    programs: Vec<PathBuf>,
    /// A value of the chart, as for `helm --set`
    #[arg(long = "set", value_name = "KEY=VALUE", value_parser = assignment)]
    values: Vec<String>,
    /// Keys for azure.json, as a JSON object
    #[arg(long, value_name = "JSON", default_value = "{}", value_parser = object)]
    cloud_config: Map<String, Value>,
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(Subcommand)]
enum Action {
    /// Run a command in the network of the running lab, with its kubeconfig and its Azure login
    Exec {
        /// Where the command's packets come from
        #[arg(long, value_name = "NETWORK", default_value = "internet")]
        from: Network,
        /// Run it on this machine instead, with the machine's files and none of the lab's variables
        #[arg(long, value_name = "NODE", conflicts_with = "from")]
        on: Option<String>,
        program: OsString,
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
}

fn object(text: &str) -> serde_json::Result<Map<String, Value>> {
    serde_json::from_str(text)
}

fn existing_file(text: &str) -> std::io::Result<PathBuf> {
    fs::metadata(text).map(|_| text.into())
}

fn assignment(text: &str) -> Result<String, &'static str> {
    text.contains('=').then(|| text.to_owned()).ok_or("it has no `=`")
}

pub async fn run(options: Options) -> Result<()> {
    lab::check_needs()?;
    let dir = options.dir.clone().unwrap_or_else(|| crate::root().join("target/lab"));
    if let Some(Action::Exec { from, on, program, arguments }) = options.action {
        let lab = Lab::open(&dir)?;
        let mut command = match on {
            Some(machine) => lab.command_on(&machine, program)?,
            None => lab.command(from, program),
        };
        return Err(Error::from(command.args(arguments).exec()).context("starting nsenter"));
    }
    servers::fetch_for_lab().await?;
    let binary = options.binary.clone().map_or_else(|| cargo::build(Profile::Dev), Ok)?;
    crate::until_interrupted(keep_up(options, dir, binary)).await
}

async fn keep_up(options: Options, dir: PathBuf, binary: PathBuf) -> Result<()> {
    let start = Instant::now();
    let progress = |step: &str| println!("{:>3} s  {step}", start.elapsed().as_secs());
    let launch = Launch::new(&dir, &binary)?;

    progress("Making the images");
    let (builder, images) = (Builder::new(&binary, Freshness::Cached)?, launch.images());
    builder.lazuli(&images)?;
    builder.toolbox(&images)?;
    options.programs.iter().try_for_each(|program| builder.program(program, &images).map(drop))?;
    options.images.iter().try_for_each(|archive| launch.add_image(archive))?;
    drop(builder);

    progress("Starting the simulator and the control plane");
    let Options { nodes, dual_stack, cloud_config, .. } = options;
    let mut running =
        launch.start(Settings { nodes: nodes.into(), dual_stack, cloud_config }).await?;
    progress("Starting the machines, and installing the chart");
    running.install_chart(&options.values).await?;
    progress("Waiting for Lazuli to initialise and route the Nodes");
    running.wait_for_nodes().await?;
    progress("The lab is up");

    let exec = match options.dir {
        Some(_) => format!("cargo xtask lab exec --dir {}", quoted(&fs::canonicalize(&dir)?)),
        None => "cargo xtask lab exec".to_owned(),
    };
    println!(
        "\n  export KUBECONFIG={}\n  {exec} kubectl apply -f examples/lab\n  {exec} kubectl get service hello\n  \
         {exec} curl ADDRESS\n\nCtrl-C removes the lab.",
        quoted(&running.lab.kubeconfig()),
    );
    Err(running.failure().await)
}
