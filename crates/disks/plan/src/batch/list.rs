//! A machine's list of data disks, being edited. Entries that nobody asked about go back as they came.

use std::collections::BTreeSet;

use azure::ResourceId;
use azure::model::{DiskEntry, DiskHost};
use serde_json::{Value, json};

use super::request::Rules;
use crate::{Attach, Handle};

const LUNS: u32 = 64;
/// The `deleteOption` with which a disk outlives its machine. Flexible scale sets default to `Delete`.
const DETACH: &str = "Detach";

pub struct List {
    entries: Vec<DiskEntry>,
    /// A LUN is not used again in the write that frees it: the guest may still see the old disk there.
    used_luns: BTreeSet<u32>,
    rules: Rules,
    is_shrinking: bool,
}

impl List {
    pub fn of(host: &DiskHost, gone: &BTreeSet<ResourceId>, rules: Rules) -> Self {
        let mut entries = host.data_disks().to_vec();
        let used_luns = entries.iter().filter_map(|entry| entry.lun).collect();
        entries.retain(|entry| entry.managed_id().is_none_or(|id| !gone.contains(id)));
        Self { entries, used_luns, rules, is_shrinking: false }
    }

    /// Whether this write takes a disk away.
    pub fn is_shrinking(&self) -> bool {
        self.is_shrinking
    }

    /// Has Azure keep the disk when the machine is deleted.
    pub fn retain(&mut self, disk: &Handle) {
        let is_doomed =
            |entry: &&mut DiskEntry| disk.is_in(entry) && entry.is_deleted_with_machine();
        for entry in self.entries.iter_mut().filter(is_doomed) {
            entry.delete_option = Some(DETACH.into());
        }
    }

    pub fn remove(&mut self, disk: &Handle, with_force: bool) {
        self.is_shrinking |= self.entries.iter().any(|entry| disk.is_in(entry));
        if self.rules.detach_by_omission {
            return self.entries.retain(|entry| !disk.is_in(entry));
        }
        for entry in self.entries.iter_mut().filter(|entry| disk.is_in(entry)) {
            entry.to_be_detached = Some(true);
            if with_force {
                entry.detach_option = Some("ForceDetach".into());
            }
        }
    }

    /// Takes the lowest free LUN, or fails with the limit. A disk that is leaving still takes a place.
    pub fn add(
        &mut self,
        disk: &Handle,
        how: &Attach,
        host: &DiskHost,
        limit: Option<u32>,
    ) -> Result<(), u32> {
        let limit = limit.unwrap_or(LUNS).min(LUNS);
        let lun = (0..LUNS)
            .find(|lun| !self.used_luns.contains(lun) && how.is_recorded(*lun) != Some(true));
        let lun = lun.filter(|_| self.entries.len() < limit as usize).ok_or(limit)?;
        self.used_luns.insert(lun);
        let entry = how.entry(disk, lun, host, &self.entries);
        // Only a managed disk has the option.
        let has_option = self.rules.has_delete_option && entry.managed.is_some();
        self.entries.push(DiskEntry { delete_option: has_option.then(|| DETACH.into()), ..entry });
        Ok(())
    }

    pub fn body(self, host: &DiskHost) -> Value {
        host.partial_put([("storageProfile", json!({"dataDisks": self.entries}))])
    }
}
