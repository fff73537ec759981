//! Resources as Azure Resource Manager sends them.
//!
//! A Network PUT replaces the whole resource, so those models keep every field they do not name.
//! A Compute PUT merges, so those keep only what is read or sent back.

use std::ops::Deref;

use serde::{Deserialize, Serialize};

use crate::{Name, ResourceId};

/// Declares an object whose unnamed fields survive a read and a write.
macro_rules! model {
    ($($(#[$doc:meta])* $name:ident $(<$param:ident>)? {
        $($(#[$field_doc:meta])* $field:ident: $type:ty = $json:literal,)*
    })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
        #[serde(default)]
        pub struct $name $(<$param: Default + PartialEq>)? {
            $(
                $(#[$field_doc])*
                #[serde(rename = $json, skip_serializing_if = "crate::model::is_unset")]
                pub $field: $type,
            )*
            #[serde(flatten)]
            pub rest: crate::model::Rest,
        }
    )*};
}

mod balancer;
mod compute;
mod deployment;
mod disk;
mod network;
mod scheduled_event;
mod security;
mod size;
mod tags;

pub use balancer::*;
pub use compute::*;
pub use deployment::*;
pub use disk::*;
pub use network::*;
pub use scheduled_event::ScheduledEvent;
pub use security::*;
pub use size::*;
pub use tags::{Tags, tag_value};

/// The fields of an object that Lazuli has no use for.
pub type Rest = serde_json::Map<String, serde_json::Value>;

fn is_unset<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// An array that may be missing. It reads as empty, and stays missing until it is changed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct List<T>(Option<Vec<T>>);

impl<T> List<T> {
    pub fn edit(&mut self) -> &mut Vec<T> {
        self.0.get_or_insert_default()
    }
}

impl<T> Default for List<T> {
    fn default() -> Self {
        Self(None)
    }
}

impl<T> Deref for List<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        self.0.as_deref().unwrap_or_default()
    }
}

impl<T> FromIterator<T> for List<T> {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        Self(Some(items.into_iter().collect()))
    }
}

/// `provisioningState`, reduced to what a caller does about it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Succeeded,
    Failed,
    Deleting,
    Changing,
}

impl State {
    pub fn of(word: &Option<Name>) -> Self {
        match word {
            None => Self::Succeeded,
            Some(word) if word == "Succeeded" => Self::Succeeded,
            Some(word) if word == "Failed" || word == "Canceled" => Self::Failed,
            Some(word) if word == "Deleting" => Self::Deleting,
            Some(_) => Self::Changing,
        }
    }

    /// Whether an operation is still running.
    pub fn is_busy(self) -> bool {
        matches!(self, Self::Deleting | Self::Changing)
    }
}

model! {
    /// A Network resource with an ID of its own.
    Tracked<P> {
        id: ResourceId = "id",
        name: Name = "name",
        etag: Option<String> = "etag",
        location: Option<String> = "location",
        extended_location: Option<serde_json::Value> = "extendedLocation",
        sku: Option<Sku> = "sku",
        zones: List<String> = "zones",
        tags: Option<Tags> = "tags",
        properties: P = "properties",
    }

    /// An element of a resource's array, known by its name.
    Child<P> {
        name: Name = "name",
        zones: List<String> = "zones",
        properties: P = "properties",
    }

    /// A reference to another resource.
    Link {
        id: ResourceId = "id",
    }

    Sku {
        name: Name = "name",
        tier: Option<Name> = "tier",
        capacity: Option<i64> = "capacity",
    }
}

impl<P: Default + PartialEq> Tracked<P> {
    pub fn tag(&self, key: &str) -> Option<&str> {
        self.tags.iter().flatten().find(|(name, _)| *name == key).map(|(_, value)| value.as_str())
    }

    pub fn is_basic(&self) -> bool {
        self.sku.as_ref().is_some_and(|sku| sku.name == "Basic")
    }
}

impl<P: Default + PartialEq> Child<P> {
    pub fn new(name: Name, properties: P) -> Self {
        Self { name, properties, ..Self::default() }
    }
}

impl Link {
    pub fn to(id: ResourceId) -> Self {
        Self { id, rest: Rest::new() }
    }
}

impl Sku {
    pub fn named(name: &str) -> Self {
        Self { name: name.into(), ..Self::default() }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn fields_never_heard_of_go_back_as_they_came() {
        let sent = json!({
            "id": "/x", "novel": {"a": [1]}, "sku": {"name": "Standard", "tier": "Regional"},
            "properties": {
                "novel": 1, "probes": [],
                "loadBalancingRules": [{"name": "r", "novel": null, "properties": {
                    "frontendPort": 0, "enableFloatingIP": false, "probe": {"id": "/p", "novel": true},
                }}],
            },
        });
        let balancer: LoadBalancer = serde_json::from_value(sent.clone()).unwrap();
        assert_eq!(serde_json::to_value(balancer).unwrap(), sent);
    }

    #[test]
    fn a_null_array_reads_as_empty() {
        let group: SecurityGroup =
            serde_json::from_value(json!({"properties": {"securityRules": null}})).unwrap();
        assert!(group.properties.rules.is_empty());
    }
}
