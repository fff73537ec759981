//! How one disk is attached.

use std::collections::BTreeSet;

use azure::ResourceId;
use azure::model::{BlobEntry, Disk, DiskEntry, DiskHost, Link, ManagedEntry};

use super::class::{Sku, WRITE_ACCELERATOR};
use super::{Handle, Parameters};
use reconcile::Provider;

/// From this size on, Azure refuses a host cache.
const UNCACHED_GIB: u64 = 4096;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Attach {
    caching: &'static str,
    write_accelerator: bool,
    encryption_set: Option<ResourceId>,
    /// The LUNs that Kubernetes has told the Node of, if that is known.
    recorded_luns: Option<BTreeSet<u32>>,
}

impl Attach {
    /// `disk` is `None` for a blob.
    pub fn new(
        disk: Option<&Disk>,
        caching: Option<&'static str>,
        recorded_luns: Option<BTreeSet<u32>>,
    ) -> Self {
        let takes_no_cache = disk.is_some_and(|disk| {
            Sku(disk.sku_name()).is_tunable() || disk.gib() >= UNCACHED_GIB || disk.shares() > 1
        });
        let tag = disk.and_then(|disk| disk.tag(WRITE_ACCELERATOR));
        Self {
            caching: if takes_no_cache { "None" } else { caching.unwrap_or("ReadOnly") },
            write_accelerator: tag.is_some_and(|tag| tag.eq_ignore_ascii_case("true")),
            encryption_set: disk.and_then(Disk::encryption_set).cloned(),
            recorded_luns,
        }
    }

    pub(super) fn is_recorded(&self, lun: u32) -> Option<bool> {
        self.recorded_luns.as_ref().map(|luns| luns.contains(&lun))
    }

    /// The entry to add to `others`.
    pub(super) fn entry(
        &self,
        disk: &Handle,
        lun: u32,
        host: &DiskHost,
        others: &[DiskEntry],
    ) -> DiskEntry {
        let entry = DiskEntry {
            lun: Some(lun),
            name: Some(disk.name().into()),
            create_option: Some("Attach".into()),
            caching: Some(self.caching.into()),
            write_accelerator: self.write_accelerator.then_some(true),
            ..DiskEntry::default()
        };
        match disk {
            Handle::Managed(id) => {
                let set = self.encryption_set.as_ref().or(host.os_encryption_set());
                let (id, encryption_set) = (Some(id.clone()), set.cloned().map(Link::to));
                DiskEntry {
                    managed: Some(ManagedEntry { id, encryption_set, ..Default::default() }),
                    ..entry
                }
            }
            Handle::Blob(blob) => {
                // Blobs in two containers can share a name, and entries cannot.
                let is_taken = others.iter().any(|other| other.name == entry.name);
                let name = if is_taken {
                    Some(format!("{}-{lun}", disk.name()).into())
                } else {
                    entry.name.clone()
                };
                DiskEntry {
                    name,
                    vhd: Some(BlobEntry { uri: Some(blob.uri.clone()), ..Default::default() }),
                    ..entry
                }
            }
        }
    }
}

/// The machines that hold a disk, by the IDs that their Nodes have.
pub fn holders(disk: &Disk) -> BTreeSet<ResourceId> {
    let named = disk.managed_by.iter().chain(disk.managed_by_extended.iter());
    let named = named.filter(|id| !id.as_str().is_empty());
    named
        .map(|id| match Provider::parse(&format!("azure://{id}")) {
            Provider::Azure(machine) => machine,
            Provider::Unset | Provider::Other => id.clone(),
        })
        .collect()
}

/// One of the disk's holders, if they leave no share for `machine`.
pub fn holder_in_the_way(disk: &Disk, machine: &ResourceId) -> Option<ResourceId> {
    let mut holders = holders(disk);
    let is_taken = holders.len() >= disk.shares() as usize && !holders.contains(machine);
    holders.pop_first().filter(|_| is_taken)
}

/// What a node needs to tune a disk that no class describes.
pub fn describe(disk: &Disk) -> Parameters {
    let properties = &disk.properties;
    let facts = [
        ("skuname", disk.sku.as_ref().map(|sku| sku.name.to_string())),
        ("networkaccesspolicy", properties.network_access_policy.clone()),
        ("diskiopsreadwrite", properties.iops.map(|iops| iops.to_string())),
        ("diskmbpsreadwrite", properties.mbps.map(|mbps| mbps.to_string())),
        (
            "logicalsectorsize",
            properties.creation_data.logical_sector_size.map(|it| it.to_string()),
        ),
        ("diskencryptionsetid", disk.encryption_set().map(ResourceId::to_string)),
        ("maxshares", properties.max_shares.map(|shares| shares.to_string())),
    ];
    facts.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?))).collect()
}
