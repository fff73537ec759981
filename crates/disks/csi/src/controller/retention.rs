//! Keeping attached volumes from being deleted with their machines.
//!
//! Another driver may have attached a volume with `deleteOption: Delete`, and the attacher never
//! calls again for a volume that is attached. So the controller goes through them when it starts.

use std::collections::BTreeMap;
use std::time::Duration;

use azure::ResourceId;
use disks_plan::{Failure, Handle, Want};
use futures::future::join_all;
use futures::{StreamExt, stream};
use reconcile::backoff;
use tokio::time::sleep;
use tracing::warn;

use super::{Controller, Driver, Result, status};

const FIRST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(3600);
/// Few, so that the reads leave the request budget to attaches.
const NODES_AT_ONCE: usize = 4;

impl Controller {
    /// Ends once every attached volume is set to outlive its machine. It attaches nothing.
    pub(crate) async fn retain_attached_disks(&self) {
        let driver = &*self.0;
        let Some(cluster) = driver.cluster.as_ref().filter(|_| !driver.config.azure_stack) else {
            return;
        };
        let mut rounds = 0;
        let mut pause = || {
            rounds += 1;
            sleep(backoff(FIRST_PAUSE, rounds, LONGEST_PAUSE))
        };
        let mut pending = loop {
            match cluster.attached_disks().await {
                Ok(attached) => break attached,
                Err(error) => warn!(error = error.message(), "cannot list the attached volumes"),
            }
            pause().await;
        };
        loop {
            pending = driver.retain_all(pending).await;
            if pending.is_empty() {
                return;
            }
            pause().await;
        }
    }
}

type DisksByNode = BTreeMap<String, Vec<ResourceId>>;

impl Driver {
    /// Returns the Nodes to try again.
    async fn retain_all(&self, disks: DisksByNode) -> DisksByNode {
        let failures = stream::iter(disks).map(|(node, disks)| async move {
            let error = self.retain(&node, &disks).await.err()?;
            warn!(node, error = error.message(), "volumes may be deleted with their machine");
            Some((node, disks))
        });
        failures.buffer_unordered(NODES_AT_ONCE).filter_map(std::future::ready).collect().await
    }

    async fn retain(&self, node: &str, disks: &[ResourceId]) -> Result<()> {
        for machine in self.machines_of(node, self.node(node).await?.as_ref()).await? {
            let handles = disks.iter().cloned().map(Handle::Managed);
            let requests =
                handles.map(|disk| self.queues.submit(&machine, disk, Want::Retain, None));
            for answer in join_all(requests).await {
                match answer {
                    Ok(_) | Err(Failure::MachineGone) => {}
                    Err(why) => return Err(status::of_failure("set deleteOption", why)),
                }
            }
        }
        Ok(())
    }
}
