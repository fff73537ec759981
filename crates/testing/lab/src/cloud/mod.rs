//! The first process of the lab's namespaces. It serves the simulator, and makes the lab what the simulator says.

mod control_plane;
pub mod disks;
mod fabric;
mod machines;
mod prober;

use std::fs;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use sim::Sim;
use sim::cluster::Cluster;

use self::control_plane::ControlPlane;
use self::fabric::Fabric;
use self::machines::Machines;
use self::prober::Prober;
use crate::addresses::{INSTANCE_METADATA, RESOURCE_MANAGER, metadata_url};
use crate::cgroups::Cgroups;
use crate::folder::{Folder, Record, write_whole};
use crate::launch::Stored;
use crate::plane::{self, Model};

const PAUSE: Duration = Duration::from_millis(250);
const WRITE_DURATION: Duration = Duration::from_secs(1);

/// The last moment whose state in the simulator the data plane and its probes have wholly taken up.
#[derive(Serialize, Deserialize)]
pub struct Settled(pub SystemTime);

impl Record for Settled {
    const FILE: &str = "settled.json";
}

pub async fn run(folder: &Folder) -> Result<()> {
    let Stored { settings, .. } = folder.load()?;
    let own = folder.load::<Cgroups>()?.child("cloud");
    own.create()?;
    own.join()?;
    let mut fabric = Fabric::new(folder, settings.dual_stack)?;

    let sim = Sim::new(sim::Settings {
        write_duration: WRITE_DURATION,
        retry_after: Some(WRITE_DURATION),
        ..sim::Settings::default()
    });
    let cluster = Cluster::new().scale_set(crate::SCALE_SET, settings.nodes);
    sim.seed(if settings.dual_stack { cluster.dual_stack() } else { cluster }.resources())?;
    let _roles = testkit::roles::enforce(&sim)?;
    let server = sim.serve_with_imds(RESOURCE_MANAGER, INSTANCE_METADATA).await?;
    let mut config = server.cloud_config();
    config["instanceMetadataEndpoint"] = metadata_url("none").into();
    for (key, value) in &settings.cloud_config {
        config[key] = Value::clone(value);
    }
    fs::write(folder.cloud_config(), format!("{config:#}\n"))?;
    fs::write(folder.azure_ca(), server.ca_pem())?;

    let mut control_plane = ControlPlane::start(folder, &settings).await?;
    write_whole(&folder.inner_kubeconfig(), &fs::read(control_plane.api.kubeconfig())?)?;

    let (mut machines, mut prober) = (Machines::new(folder), Prober::default());
    let mut secured_at = SystemTime::now();
    loop {
        control_plane.ensure_running()?;
        let read_at = SystemTime::now();
        let model = Model::parse(&sim.settled());
        let running = machines.start(&model, &fabric, &control_plane.api)?;
        prober.follow(model.probe_targets());
        // Asked first, so that the rules below have the verdicts that this answer is about.
        let has_caught_up = prober.has_caught_up(secured_at);
        fabric.route(&model.routes, &running)?;
        let is_newly_secured = fabric.load("security", plane::security(&model, &running))?;
        fabric.load("balancing", plane::balancing(&model, &running, |it| prober.is_healthy(it)))?;
        machines.stop_others(&model, &fabric)?;
        machines.sync_disks(&model)?;
        if is_newly_secured {
            secured_at = SystemTime::now();
        } else if has_caught_up {
            folder.store(&Settled(read_at))?;
        }
        tokio::time::sleep(PAUSE).await;
    }
}
