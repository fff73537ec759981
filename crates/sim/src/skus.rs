//! `Microsoft.Compute/skus`: the machine sizes on offer.

use serde_json::{Value, json};

use crate::azure::Azure;
use crate::cluster;
use crate::exchange::{Outcome, Refusal, Reply, Request};

/// A machine size, offered in every region and zone.
#[derive(Clone, Debug)]
pub struct Size {
    pub name: String,
    pub vcpus: u32,
    pub memory_gib: f64,
    pub data_disks: usize,
    pub gpus: u32,
    pub is_arm: bool,
}

impl Size {
    pub fn new(name: &str, vcpus: u32, memory_gib: f64, data_disks: usize) -> Self {
        Self { name: name.into(), vcpus, memory_gib, data_disks, gpus: 0, is_arm: false }
    }

    pub(crate) fn usual() -> Vec<Self> {
        vec![
            Self::new("Standard_DS1_v2", 1, 3.5, 4),
            Self::new("Standard_DS2_v2", 2, 7.0, 8),
            Self::new("Standard_D2_v2", 2, 7.0, 8),
            Self::new("Standard_D2s_v3", 2, 8.0, 4),
            Self::new("Standard_D4s_v3", 4, 16.0, 8),
            Self::new("Standard_D8s_v3", 8, 32.0, 16),
            Self::new("Standard_D16s_v3", 16, 64.0, 32),
            Self::new("Standard_D2s_v5", 2, 8.0, 4),
            Self::new("Standard_D4s_v5", 4, 16.0, 8),
            Self::new("Standard_D32s_v6", 32, 128.0, 64),
            Self { is_arm: true, ..Self::new("Standard_D4ps_v5", 4, 16.0, 8) },
            Self { gpus: 1, ..Self::new("Standard_NC6s_v3", 6, 112.0, 12) },
            Self { gpus: 4, ..Self::new("Standard_NC24s_v3", 24, 448.0, 32) },
        ]
    }

    fn capabilities(&self) -> Vec<Value> {
        let mut all = vec![
            ("vCPUs", self.vcpus.to_string()),
            ("MemoryGB", self.memory_gib.to_string()),
            ("MaxDataDiskCount", self.data_disks.to_string()),
            ("CpuArchitectureType", if self.is_arm { "Arm64" } else { "x64" }.to_owned()),
        ];
        all.extend((self.gpus > 0).then(|| ("GPUs", self.gpus.to_string())));
        all.into_iter().map(|(name, value)| json!({"name": name, "value": value})).collect()
    }
}

impl Azure {
    pub fn list_skus(&self, request: &Request) -> Outcome<Reply> {
        let region = match request.query.get("$filter") {
            None => cluster::LOCATION,
            Some(filter) => filter
                .strip_prefix("location eq '")
                .and_then(|rest| rest.strip_suffix('\''))
                .ok_or_else(|| {
                    Refusal::invalid_parameter("$filter", "The only filter is location eq 'NAME'.")
                })?,
        };
        let offer = |kind: &str, name: &str, capabilities: Vec<Value>| {
            json!({
                "resourceType": kind,
                "name": name,
                "locations": [region],
                "locationInfo": [{"location": region, "zones": self.settings.zones}],
                "capabilities": capabilities,
                "restrictions": [],
            })
        };
        let sizes = self.settings.sizes.iter();
        let sizes = sizes.map(|size| offer("virtualMachines", &size.name, size.capabilities()));
        // Azure lists other kinds of SKU among the sizes.
        let others = [offer("disks", "Premium_LRS", Vec::new())];
        Ok(Reply::ok(json!({"value": others.into_iter().chain(sizes).collect::<Value>()})))
    }
}
