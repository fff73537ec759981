//! The controller side: volumes, snapshots, and attaching them.
//!
//! It keeps no state. Every call starts from a fresh read, and its work goes on when the caller
//! stops waiting, so a retry finds it done. The decisions are in [`disks_plan`].

mod arrivals;
mod attachments;
mod bursts;
mod cluster;
mod listing;
mod locks;
mod machines;
mod publish;
mod queues;
mod request;
mod retention;
mod service;
mod snapshots;
mod status;
mod volumes;

use std::sync::Arc;
use std::time::Duration;

use arm::if_present;
use azure::model::Disk;
use azure::{Config, ResourceId};
use disks_plan::{Force, Rules};
use reconcile::backoff;
use tokio::time::{Instant, sleep};
use tonic::Status;

use self::attachments::RecordedLuns;
use self::bursts::Bursts;
use self::cluster::Cluster;
use self::locks::Locks;
use self::queues::DiskQueues;

type Result<T> = std::result::Result<T, Status>;

const FIRST_POLL: Duration = Duration::from_millis(500);
const LONGEST_POLL: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Options {
    pub driver_name: String,
    pub list_volumes: bool,
    pub list_snapshots: bool,
    /// Whether an attached disk may grow.
    pub online_resize: bool,
    /// Whether to keep clear of the LUNs that a Node's VolumeAttachments record.
    pub avoid_recorded_luns: bool,
    pub force_detach: Force,
    /// How long a plain detach may take.
    pub detach_timeout: Duration,
    /// Whether a detach ends only when the disk itself no longer names the machine.
    pub await_release: bool,
    /// Whether creating a snapshot ends only when it is ready to use.
    pub await_snapshots: bool,
    /// Whether a volume of the in-tree driver gets a ReadOnly cache in place of ReadWrite.
    pub read_only_cache_for_in_tree: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            driver_name: crate::DRIVER_NAME.into(),
            list_volumes: false,
            list_snapshots: false,
            online_resize: true,
            avoid_recorded_luns: true,
            force_detach: Force::WhenIdle,
            detach_timeout: Duration::from_secs(240),
            await_release: true,
            await_snapshots: false,
            read_only_cache_for_in_tree: false,
        }
    }
}

/// The CSI Controller service. Clones share everything.
#[derive(Clone)]
pub struct Controller(Arc<Driver>);

struct Driver {
    arm: arm::Client,
    config: Arc<Config>,
    options: Options,
    cluster: Option<Cluster>,
    recorded_luns: Option<RecordedLuns>,
    bursts: Bursts,
    queues: DiskQueues,
    locks: Locks,
}

impl Controller {
    /// Without `kube`, machines are found by name, and no disk is ever taken from another machine.
    pub fn new(
        arm: arm::Client,
        config: Arc<Config>,
        kube: Option<kube::Client>,
        options: Options,
    ) -> Self {
        let rules = Rules {
            force_detach: options.force_detach,
            detach_timeout: options.detach_timeout,
            detach_by_omission: config.azure_stack,
            has_delete_option: !config.azure_stack,
        };
        let name = &options.driver_name;
        let watched = kube.clone().filter(|_| options.avoid_recorded_luns);
        Self(Arc::new(Driver {
            bursts: Bursts::new(arm.clone()),
            queues: DiskQueues::new(arm.clone(), &config, rules),
            recorded_luns: watched.map(|kube| RecordedLuns::new(kube, name.clone())),
            cluster: kube.map(|kube| Cluster::new(kube, name.clone())),
            locks: Locks::default(),
            arm,
            config,
            options,
        }))
    }
}

impl Driver {
    fn zone_key(&self) -> String {
        format!("topology.{}/zone", self.options.driver_name)
    }

    /// A disk or a snapshot. `None` only if Azure says that it does not exist.
    async fn find(&self, id: &ResourceId) -> Result<Option<Disk>> {
        if_present(self.arm.get(id).await).map_err(status::of_azure)
    }

    async fn get(&self, id: &ResourceId) -> Result<Disk> {
        self.find(id).await?.ok_or_else(|| Status::not_found(format!("{id} does not exist")))
    }

    /// Reads a disk or snapshot until it is gone, or `is_done`, or `patience` is over. Returns the last read.
    async fn watch(
        &self,
        id: &ResourceId,
        patience: Duration,
        is_done: impl Fn(&Disk) -> bool,
    ) -> Result<Option<Disk>> {
        let (deadline, mut reads) = (Instant::now() + patience, 0);
        loop {
            let found = self.find(id).await?;
            if found.as_ref().is_none_or(&is_done) || Instant::now() >= deadline {
                return Ok(found);
            }
            reads += 1;
            sleep(backoff(FIRST_POLL, reads, LONGEST_POLL)).await;
        }
    }
}
