//! Managed disks, snapshots, and the part of a machine that holds disks.

use serde::Deserialize;

use super::{Compute, InstanceView, Link, List, OsProfile, Sku, State, Tags, Writable};
use crate::{Name, ResourceId};

pub const GIB: u64 = 1 << 30;

/// A managed disk or a snapshot: only the fields in use, since changes are sent by PATCH.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Disk {
    pub id: ResourceId,
    pub location: Name,
    pub zones: List<String>,
    pub sku: Option<Sku>,
    pub tags: Option<Tags>,
    pub managed_by: Option<ResourceId>,
    /// Every holder of a shared disk.
    pub managed_by_extended: List<ResourceId>,
    pub properties: DiskProperties,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DiskProperties {
    #[serde(rename = "provisioningState")]
    pub state: Option<Name>,
    pub creation_data: Creation,
    #[serde(rename = "diskSizeGB")]
    pub size_gib: Option<u32>,
    #[serde(rename = "diskSizeBytes")]
    pub size_bytes: Option<u64>,
    #[serde(rename = "diskIOPSReadWrite")]
    pub iops: Option<u64>,
    #[serde(rename = "diskMBpsReadWrite")]
    pub mbps: Option<u64>,
    pub disk_state: Option<Name>,
    pub max_shares: Option<u32>,
    pub encryption: Option<Encryption>,
    pub network_access_policy: Option<String>,
    pub os_type: Option<Name>,
    pub time_created: Option<String>,
    pub completion_percent: Option<f64>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Creation {
    pub source_resource_id: Option<ResourceId>,
    pub logical_sector_size: Option<u32>,
    pub instant_access_duration_minutes: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Encryption {
    pub disk_encryption_set_id: Option<ResourceId>,
}

impl Disk {
    pub fn state(&self) -> State {
        State::of(&self.properties.state)
    }

    pub fn sku_name(&self) -> &str {
        self.sku.as_ref().map_or("", |sku| &sku.name)
    }

    pub fn tag(&self, key: &str) -> Option<&str> {
        self.tags.as_ref()?.get(&Name::from(key)).map(String::as_str)
    }

    pub fn bytes(&self) -> u64 {
        let from_gib = self.properties.size_gib.map(|gib| u64::from(gib) * GIB);
        self.properties.size_bytes.or(from_gib).unwrap_or(0)
    }

    /// The size, rounded up.
    pub fn gib(&self) -> u64 {
        self.bytes().div_ceil(GIB)
    }

    pub fn shares(&self) -> u32 {
        self.properties.max_shares.unwrap_or(1)
    }

    pub fn encryption_set(&self) -> Option<&ResourceId> {
        self.properties.encryption.as_ref()?.disk_encryption_set_id.as_ref()
    }
}

/// A VM or scale set instance, seen as a holder of disks.
pub type DiskHost = Compute<DiskHostProperties>;

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DiskHostProperties {
    #[serde(rename = "provisioningState")]
    pub state: Option<Name>,
    pub vm_id: Option<String>,
    pub hardware_profile: Option<serde_json::Value>,
    pub os_profile: Option<OsProfile>,
    pub storage_profile: Option<HostStorage>,
    /// Only in a read that asks for it.
    pub instance_view: Option<InstanceView>,
}

impl Writable for DiskHostProperties {
    fn hardware_profile(&self) -> Option<&serde_json::Value> {
        self.hardware_profile.as_ref()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct HostStorage {
    pub os_disk: Option<DiskEntry>,
    pub data_disks: List<DiskEntry>,
}

model! {
    /// A disk in a machine's storage profile. The list of data disks is sent back whole.
    DiskEntry {
        lun: Option<u32> = "lun",
        name: Option<Name> = "name",
        create_option: Option<Name> = "createOption",
        caching: Option<Name> = "caching",
        write_accelerator: Option<bool> = "writeAcceleratorEnabled",
        managed: Option<ManagedEntry> = "managedDisk",
        vhd: Option<BlobEntry> = "vhd",
        to_be_detached: Option<bool> = "toBeDetached",
        detach_option: Option<Name> = "detachOption",
        delete_option: Option<Name> = "deleteOption",
    }

    ManagedEntry {
        id: Option<ResourceId> = "id",
        encryption_set: Option<Link> = "diskEncryptionSet",
    }

    BlobEntry {
        uri: Option<String> = "uri",
    }
}

impl DiskEntry {
    pub fn managed_id(&self) -> Option<&ResourceId> {
        self.managed.as_ref()?.id.as_ref()
    }

    pub fn is_leaving(&self) -> bool {
        self.to_be_detached == Some(true)
    }

    pub fn is_deleted_with_machine(&self) -> bool {
        self.delete_option == Some("Delete".into())
    }
}

impl DiskHost {
    pub fn state(&self) -> State {
        State::of(&self.properties.state)
    }

    pub fn size(&self) -> Option<Name> {
        let own = self.properties.hardware_profile.as_ref().and_then(|it| it["vmSize"].as_str());
        own.map(Name::from).or_else(|| self.sku.as_ref().map(|sku| sku.name.clone()))
    }

    pub fn computer_name(&self) -> Option<&Name> {
        self.properties.os_profile.as_ref()?.computer_name.as_ref()
    }

    pub fn data_disks(&self) -> &[DiskEntry] {
        self.properties.storage_profile.as_ref().map_or(&[], |storage| &storage.data_disks)
    }

    pub fn os_encryption_set(&self) -> Option<&ResourceId> {
        let os_disk = self.properties.storage_profile.as_ref()?.os_disk.as_ref()?;
        os_disk.managed.as_ref()?.encryption_set.as_ref().map(|set| &set.id)
    }
}
