//! Machine sizes, from the resource SKU API.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::List;
use crate::Name;

/// What a machine of one size has. A figure that Azure leaves out, or that is no number, is `None`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Size {
    pub vcpus: Option<u32>,
    pub memory_mib: Option<u64>,
    pub gpus: u32,
    pub max_data_disks: Option<u32>,
    pub is_arm64: bool,
}

/// The sizes of one region, by a name such as `Standard_D4s_v5`.
pub type Sizes = BTreeMap<Name, Size>;

/// One item of the SKU list, cut down as it is parsed: a region's list runs to megabytes.
#[derive(Deserialize)]
#[serde(from = "Listed")]
pub struct ResourceSku(
    /// `None` for a SKU of anything but machines.
    pub Option<(Name, Size)>,
);

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Listed {
    resource_type: Name,
    name: Name,
    capabilities: List<Capability>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Capability {
    name: Name,
    value: Name,
}

impl From<Listed> for ResourceSku {
    fn from(sku: Listed) -> Self {
        let text =
            |name: &str| sku.capabilities.iter().find(|it| it.name == name).map(|it| &it.value);
        let count = |name: &str| text(name)?.parse::<u32>().ok();
        let gib = text("MemoryGB").and_then(|text| text.parse::<f64>().ok());
        let size = Size {
            // A constrained size has fewer cores in use than it is billed and named for.
            vcpus: count("vCPUsAvailable").or_else(|| count("vCPUs")),
            memory_mib: gib
                .filter(|gib| gib.is_normal() && *gib > 0.0)
                .map(|gib| (gib * 1024.0) as u64),
            gpus: count("GPUs").unwrap_or(0),
            max_data_disks: count("MaxDataDiskCount"),
            is_arm64: text("CpuArchitectureType").is_some_and(|name| name == "Arm64"),
        };
        Self((sku.resource_type == "virtualMachines").then_some((sku.name, size)))
    }
}
