//! A scale set as a node group, and the bodies of its two writes.

use azure::model::{ScaleSet, Sku, State};
use azure::{Name, ResourceId};
use serde_json::{Value, json};

use super::Shape;

#[derive(Clone, Debug, PartialEq)]
pub struct Set {
    pub id: ResourceId,
    pub etag: Option<String>,
    pub is_flexible: bool,
    pub is_spot: bool,
    /// On a dedicated host Azure refuses a forced deletion.
    pub is_on_dedicated_hosts: bool,
    pub(super) is_busy: bool,
    pub(super) capacity: Option<u32>,
    pub(super) shape: Shape,
    tier: Option<Name>,
    /// The body of a PUT that changes nothing.
    unchanged: Value,
}

impl Set {
    pub fn of(set: &ScaleSet) -> Self {
        let Sku { tier, capacity, .. } = set.sku.clone().unwrap_or_default();
        let model = set.properties.virtual_machine_profile.as_ref();
        let priority = model.and_then(|model| model.priority.as_ref());
        Self {
            id: set.id.clone(),
            etag: set.etag.clone(),
            is_flexible: set.properties.is_flexible(),
            is_spot: priority.is_some_and(|priority| priority == "Spot" || priority == "Low"),
            is_on_dedicated_hosts: set.properties.host_group.is_some(),
            is_busy: State::of(&set.properties.state).is_busy(),
            capacity: capacity.and_then(|capacity| capacity.try_into().ok()),
            shape: Shape::of_set(set),
            tier,
            unchanged: set.partial_put([]),
        }
    }

    /// A PUT merges, so this leaves the model alone.
    pub fn resize_body(&self, capacity: u32) -> Value {
        let mut body = self.unchanged.clone();
        body["sku"] = json!({"name": self.shape.size, "capacity": capacity});
        if let Some(tier) = &self.tier {
            body["sku"]["tier"] = json!(tier);
        }
        body
    }

    /// A flexible set takes its VMs' names as instance IDs.
    pub fn delete_body(machines: &[ResourceId]) -> Value {
        json!({"instanceIds": machines.iter().map(ResourceId::name).collect::<Vec<_>>()})
    }
}
