//! The cluster that a scenario starts from.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use sim::Settings;
use sim::cluster::Cluster;
use testkit::World;
use tokio::time::timeout;

use super::pace::Pace;
use super::trial::Trial;
use super::{nodes, services};

/// The largest cluster takes about a minute.
const BUILD_LIMIT: Duration = Duration::from_secs(600);

#[derive(Clone, Copy)]
pub struct Stage {
    /// Scale sets, named `pool`, `pool1x` and so on.
    pub sets: usize,
    pub set_size: usize,
    pub pools: Pools,
    /// The public Services that are served already.
    pub services: usize,
    pub is_throttled: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Pools {
    ByNic,
    ByAddress,
    /// By address, and each scale set has a load balancer of its own.
    OneForEachSet,
}

impl Stage {
    /// Three Nodes and no Service.
    pub const EMPTY: Self =
        Self { sets: 1, set_size: 3, pools: Pools::ByNic, services: 0, is_throttled: true };

    pub fn nodes(&self) -> usize {
        self.sets * self.set_size
    }

    fn configure(&self, config: &mut Value) {
        if self.pools != Pools::ByNic {
            config["loadBalancerBackendPoolConfigurationType"] = json!("nodeIP");
        }
        if self.pools == Pools::OneForEachSet {
            let entry = |number| json!({"name": numbered("kubernetes", number), "primaryVMSet": numbered("pool", number)});
            config["multipleStandardLoadBalancerConfigurations"] =
                (0..self.sets).map(entry).collect();
        }
    }
}

fn numbered(stem: &str, number: usize) -> String {
    if number == 0 { stem.into() } else { format!("{stem}{number}x") }
}

/// Builds the cluster on an Azure without delays or limits.
/// `builder` serves its Services, so that every contender finds the same cluster.
pub async fn set(stage: &Stage, builder: &Path) -> Result<World> {
    let mut settings =
        Settings { throttle: false, reported_room: Some(100_000), ..Settings::default() };
    // A quota, which a cluster of this size has had raised.
    settings.limits.public_ips = 2000;
    let world = World::start_with(settings, &Cluster::new()).await?;
    let add_set =
        |cluster: Cluster, number| cluster.scale_set(&numbered("pool", number), stage.set_size);
    let cluster = (0..stage.sets).fold(Cluster::new(), add_set);
    world.sim.seed(cluster.resources())?;
    nodes::register(&world.api, cluster.nodes()).await?;
    world.edit_cloud_config(|config| stage.configure(config))?;

    if stage.services > 0 {
        let mut building = Trial::new(&world, builder, Pace::OneSecond);
        let built = timeout(BUILD_LIMIT, services::serve(&mut building, stage.services)).await;
        built.context("the cluster was not built in time")??;
        building.hide_log()?;
    }
    Ok(world)
}

/// Gives Azure its pace and its buckets.
pub fn open(world: &World, stage: &Stage, pace: Pace) {
    world.sim.configure(|settings| {
        pace.apply(settings);
        settings.throttle = stage.is_throttled;
    });
    world.sim.clear_calls();
}
