//! What a Node says of its machine.

use azure::{Kind, ResourceId};
use k8s_openapi::api::core::v1::Node;

/// With the value `false`, the Node is no machine of the cluster's.
pub const MANAGED_LABEL: &str = "kubernetes.azure.com/managed";
/// The resource group of the Node's machine, if it is not the cluster's.
pub const GROUP_LABEL: &str = "kubernetes.azure.com/resource-group";

/// What `spec.providerID` says.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Provider {
    Azure(ResourceId),
    /// Not initialised yet: the machine is found by name.
    Unset,
    /// Such as k3s gives. The machine is found by name too, and its absence proves nothing.
    Other,
}

impl Provider {
    pub fn of(node: &Node) -> Self {
        Self::parse(node.spec.as_ref().and_then(|it| it.provider_id.as_deref()).unwrap_or_default())
    }

    pub fn machine(&self) -> Option<&ResourceId> {
        if let Self::Azure(id) = self { Some(id) } else { None }
    }

    pub fn parse(text: &str) -> Self {
        if text.is_empty() {
            return Self::Unset;
        }
        let Some(Ok(id)) = text.strip_prefix("azure://").map(str::parse::<ResourceId>) else {
            return Self::Other;
        };
        match id.parent() {
            None if id.is(Kind::VM) => Self::Azure(id),
            // Some Nodes end in the instance's name, `{set}_{id}`.
            Some(set) if set.is(Kind::SCALE_SET) => {
                let instance = id.name().rsplit('_').next().unwrap_or_default();
                // What follows the underscore may be nothing, or `..`.
                let id = set.child("virtualMachines", instance);
                id.as_str().parse().map_or(Self::Other, Self::Azure)
            }
            _ => Self::Other,
        }
    }
}
