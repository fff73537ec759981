//! Disks that do not attach or detach.

use k8s_openapi::api::storage::v1::VolumeAttachment;
use kube::ResourceExt;

use super::{Check, Cluster, Finding, Level};
use crate::words::count;

const DRIVER: &str = "disk.csi.azure.com";

impl Cluster<'_> {
    pub(super) fn attachments(&self) -> Finding {
        let ours = match &self.vitals.attachments {
            Ok(all) => all.iter().filter(|it| it.spec.attacher == DRIVER),
            Err(unread) => return Check::Attachments.unread(unread, "list VolumeAttachments"),
        };
        let stuck: Vec<_> = ours.filter_map(|it| self.why_stuck(it)).collect();
        let text = format!("{} stuck", count(stuck.len(), "VolumeAttachment"));
        let remedy = "Go by the error. Without one, check that the disk controller and its csi-attacher run.";
        let finding = Check::Attachments.finds(Level::Problem, text, remedy).listing(stuck);
        finding.unwrap_or_else(|| Check::Attachments.ok("none is stuck"))
    }

    fn why_stuck(&self, attachment: &VolumeAttachment) -> Option<String> {
        let VolumeAttachment { metadata, spec, status } = attachment;
        let status = status.clone().unwrap_or_default();
        let (verb, since, error) = match &metadata.deletion_timestamp {
            Some(since) => ("detach from", Some(since), status.detach_error),
            None if status.attached => return None,
            None => ("attach to", metadata.creation_timestamp.as_ref(), status.attach_error),
        };
        let volume = spec.source.persistent_volume_name.clone().unwrap_or(attachment.name_any());
        let error = error.and_then(|it| it.message).unwrap_or("no error is reported".into());
        let node = &spec.node_name;
        self.is_overdue(since).then(|| format!("{volume} does not {verb} Node {node}: {error}"))
    }
}
