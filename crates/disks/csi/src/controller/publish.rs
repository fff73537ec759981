//! Attaching and detaching.

use std::sync::Arc;
use std::time::Duration;

use azure::ResourceId;
use azure::model::Disk;
use disks_plan::{Attach, Caching, Failure, Handle, Parameters, Usage, Want};
use disks_plan::{describe, holder_in_the_way, holders};
use tokio::time::sleep;
use tonic::{Code, Status};
use tracing::{info, warn};

use super::arrivals::Arrival;
use super::cluster::usage;
use super::machines::only;
use super::request::{self, required};
use super::{Driver, Result, status};
use crate::csi::{ControllerPublishVolumeRequest, ControllerUnpublishVolumeRequest};

/// How long a disk may go on naming a machine that has let go of it.
const RELEASE_PATIENCE: Duration = Duration::from_secs(60);

/// Orders the attaches and detaches of one disk on one Node. A detach takes only this lock, so one
/// that hangs does not keep a shared disk from other Nodes.
fn pairing(disk: &Handle, node: &str) -> String {
    format!("{} {node}", disk.key())
}

impl Driver {
    /// Returns the publish context.
    pub(super) async fn publish(
        self: &Arc<Self>,
        request: ControllerPublishVolumeRequest,
    ) -> Result<Parameters> {
        let volume_id = required("volume_id", &request.volume_id)?;
        let node = required("node_id", &request.node_id)?.to_owned();
        let capability =
            [request.volume_capability.ok_or_else(|| request::missing("volume_capability"))?];
        request::check(&capability, u32::MAX)?;
        let context = request.volume_context;
        let Caching { mut mode, delay } = Caching::of(&context).map_err(status::of_refusal)?;
        let is_in_tree =
            context.get("kind").is_some_and(|kind| kind.eq_ignore_ascii_case("Managed"));
        if self.options.read_only_cache_for_in_tree && is_in_tree && mode == Some("ReadWrite") {
            mode = Some("ReadOnly");
        }
        let handle = request::handle(volume_id)?;
        if !delay.is_zero() {
            sleep(delay).await;
        }

        let (this, keys) = (self.clone(), [pairing(&handle, &node), handle.key()]);
        let work = async move {
            let mut arrival = Some(this.queues.announce(&node));
            let disk = match &handle {
                Handle::Managed(id) => match this.bursts.free_disk(id).await {
                    Some(disk) => Some(disk),
                    None => Some(this.get(id).await?),
                },
                Handle::Blob(_) => None,
            };
            request::check(&capability, disk.as_ref().map_or(1, Disk::shares))?;
            let machines = this.machines_of(&node, this.node(&node).await?.as_ref()).await?;
            let machine = only(&node, machines)?;
            if let Some(disk) = &disk
                && let Some(holder) = holder_in_the_way(disk, &machine)
            {
                // Making way takes a write of its own, which the Node's other requests must not wait for.
                arrival = None;
                this.make_way(disk, &node, &holder).await?;
            }
            let recorded = match &this.recorded_luns {
                Some(recorded) => Some(recorded.of(&node).await?),
                None => None,
            };
            let want = Want::Attach(Attach::new(disk.as_ref(), mode, recorded));
            let lun = this.queues.submit(&machine, handle.clone(), want, arrival).await;
            let lun = lun.and_then(|lun| lun.ok_or(Failure::Unconfirmed));
            let lun = lun.map_err(|why| {
                status::of_failure(format!("attach {} to {node}", handle.name()), why)
            })?;
            info!(disk = %handle, node, lun, "attached");
            let is_static = !context.contains_key("requestedsizegib");
            let mut published =
                disk.filter(|_| is_static).as_ref().map(describe).unwrap_or_default();
            published.insert("LUN".into(), lun.to_string());
            Ok(published)
        };
        self.locks.run(&[&keys[0], &keys[1]], work).await
    }

    /// Takes a disk from a machine that still holds it, but only on evidence that it is not in use there:
    /// the machine is gone, or it is a Node of this cluster for which Kubernetes has no attachment
    /// and whose kubelet does not report the disk.
    async fn make_way(&self, disk: &Disk, node: &str, holder: &ResourceId) -> Result<()> {
        let name = disk.id.name();
        let refuse =
            |why: String| Err(status::new(Code::FailedPrecondition, format!("disk {name} {why}")));
        if disk.shares() > 1 {
            return refuse(format!(
                "is attached to as many machines as it has shares, {}",
                disk.shares()
            ));
        }
        if self.host(holder).await?.is_none() {
            return self.await_release(&disk.id, holder).await;
        }
        let Some(cluster) = &self.cluster else {
            return refuse(format!("is attached to {holder}"));
        };
        let Some(other) = self.node_names([holder.clone()].into()).await?.remove(holder) else {
            return refuse(format!("is attached to {holder}, which is no Node of this cluster"));
        };
        if other == node || cluster.has_attachment(&other, &disk.id).await? {
            return refuse(format!(
                "is attached to node {other}, and has a VolumeAttachment there"
            ));
        }
        let handle = Handle::Managed(disk.id.clone());
        if usage(cluster.node(&other).await?.as_ref(), &handle) == Usage::InUse {
            return refuse(format!("is attached to node {other}, whose kubelet has it in use"));
        }
        warn!(disk = %disk.id, node = other, "detaching a disk that has no VolumeAttachment");
        // Someone may have attached and mounted the disk by hand, which the kubelet would not know.
        self.detach(&handle, holder, Usage::Unknown, true, None).await
    }

    pub(super) async fn unpublish(
        self: &Arc<Self>,
        request: ControllerUnpublishVolumeRequest,
    ) -> Result<()> {
        let volume_id = required("volume_id", &request.volume_id)?;
        let node = required("node_id", &request.node_id)?.to_owned();
        let Some(handle) = Handle::parse(volume_id) else { return Ok(()) };
        let (this, key) = (self.clone(), pairing(&handle, &node));
        let work = async move {
            let mut arrival = Some(this.queues.announce(&node));
            let object = this.node(&node).await?;
            let mut machines = this.machines_of(&node, object.as_ref()).await?;
            let mut reported = usage(object.as_ref(), &handle);
            if let Handle::Managed(disk) = &handle
                && machines.len() != 1
            {
                let uuid = object.as_ref().map(reconcile::SystemUuid::of).unwrap_or_default();
                machines = this.holder_named(disk, &node, &uuid).await?.into_iter().collect();
                // The kubelet may be that of another machine with the same name.
                reported = Usage::Unknown;
            }
            // A blob does not name its holder, and only a machine that has it is written to.
            for machine in machines {
                let awaits_release = this.options.await_release;
                this.detach(&handle, &machine, reported, awaits_release, arrival.take()).await?;
            }
            Ok(())
        };
        self.locks.run(&[&key], work).await
    }

    async fn detach(
        &self,
        disk: &Handle,
        machine: &ResourceId,
        usage: Usage,
        awaits_release: bool,
        arrival: Option<Arrival>,
    ) -> Result<()> {
        match (self.queues.submit(machine, disk.clone(), Want::Detach(usage), arrival).await, disk)
        {
            (Ok(_), Handle::Managed(id)) if awaits_release => {
                self.await_release(id, machine).await?
            }
            (Err(Failure::MachineGone | Failure::MachineDeleting), Handle::Managed(id)) => {
                self.await_release(id, machine).await?;
            }
            (Ok(_) | Err(Failure::MachineGone), _) => {}
            (Err(why), _) => {
                return Err(status::of_failure(
                    format!("detach {} from {}", disk.name(), machine.short()),
                    why,
                ));
            }
        }
        info!(%disk, machine = machine.short(), "detached");
        Ok(())
    }

    async fn await_release(&self, disk: &ResourceId, machine: &ResourceId) -> Result<()> {
        let is_released = |disk: &Disk| !holders(disk).contains(machine);
        match self.watch(disk, RELEASE_PATIENCE, is_released).await? {
            Some(disk) if !is_released(&disk) => Err(Status::unavailable(format!(
                "disk {} is still held by {machine}",
                disk.id.name()
            ))),
            _ => Ok(()),
        }
    }
}
