//! `lazuli sim`.

use std::convert::Infallible;
use std::fs;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use clap::{ArgAction, Args};
use serde_json::{Value, json};
use sim::cluster::Cluster;
use sim::{Settings, Sim};

use crate::{logging, values};

const EXAMPLE: &str = "Example:
  lazuli sim --nodes=10 --write-duration=5s --dir=/tmp/lazuli-sim";

#[derive(Args, Debug)]
#[command(after_help = EXAMPLE)]
pub struct Flags {
    /// Where to serve ARM and login. Port 0 picks a free one. The simulator has no access control
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:8443")]
    listen: SocketAddr,
    /// Where to write azure.json, ca.pem and nodes.json
    #[arg(long, value_name = "FOLDER", default_value = "lazuli-sim")]
    dir: PathBuf,
    /// Machines in the default cluster's scale set
    #[arg(long, value_name = "COUNT", default_value_t = 3, value_parser = clap::value_parser!(u16).range(..=1000))]
    nodes: u16,
    /// Start from this JSON array of Azure resources instead of the default cluster
    #[arg(long, value_name = "FILE", conflicts_with = "nodes")]
    seed: Option<PathBuf>,
    /// How long each write takes
    #[arg(long, value_name = "DURATION", default_value = "1s", value_parser = values::duration)]
    write_duration: Duration,
    /// The Retry-After sent with a running write; 0 sends none
    #[arg(long, value_name = "DURATION", default_value = "1s", value_parser = values::duration)]
    retry_after: Duration,
    /// Leave out Azure's limits on the request rate
    #[arg(long = "no-throttle", action = ArgAction::SetFalse)]
    throttle: bool,
    #[command(flatten)]
    pub logging: logging::Flags,
}

pub async fn run(flags: Flags) -> Result<Infallible> {
    let sim = Sim::new(Settings {
        write_duration: flags.write_duration,
        retry_after: Some(flags.retry_after).filter(|wait| !wait.is_zero()),
        throttle: flags.throttle,
        ..Settings::default()
    });
    let cluster = Cluster::new().scale_set("pool", flags.nodes.into());
    let (resources, nodes) = match &flags.seed {
        Some(file) => {
            (read_seed(file).with_context(|| format!("--seed {}", file.display()))?, None)
        }
        None => (cluster.resources(), Some(cluster.nodes())),
    };
    sim.seed(resources)?;
    let server = sim.serve(flags.listen).await?;

    let write = |name: &str, text: &str| {
        let path = flags.dir.join(name);
        let written = fs::create_dir_all(&flags.dir).and_then(|()| fs::write(&path, text));
        written
            .with_context(|| format!("cannot write {}", path.display()))
            .map(|()| path.display().to_string())
    };
    let config = write("azure.json", &format!("{:#}\n", server.cloud_config()))?;
    let ca = write("ca.pem", server.ca_pem())?;
    let list = nodes.map(|nodes| json!({ "apiVersion": "v1", "kind": "List", "items": nodes }));
    let nodes = list.map(|list| write("nodes.json", &format!("{list:#}\n"))).transpose()?;

    let register = |nodes| {
        format!("Register its machines with a test cluster:\n  kubectl create -f {nodes}\n\n")
    };
    inspect::terminal::print(&format!(
        "A simulated Azure is listening on {}\n\n{}Run the controller against it:\n  \
         SSL_CERT_FILE={ca} lazuli controller --cloud-config={config} \\\n    \
         --kubeconfig=\"$KUBECONFIG\" --configure-cloud-routes=false\n",
        server.url(),
        nodes.map(register).unwrap_or_default(),
    ))?;
    std::future::pending().await
}

fn read_seed(file: &Path) -> Result<Vec<Value>> {
    Ok(serde_json::from_slice(&fs::read(file)?)?)
}
