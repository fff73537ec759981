use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

use crate::{Name, ResourceId};

/// An entry of a resource group's deployment history.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Deployment {
    pub id: ResourceId,
    pub properties: DeploymentProperties,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct DeploymentProperties {
    #[serde(rename = "provisioningState")]
    pub state: Option<Name>,
    /// In RFC 3339 form and UTC, so it sorts as text.
    pub timestamp: String,
    parameters: Option<BTreeMap<Name, Parameter>>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
struct Parameter {
    value: Value,
}

impl Deployment {
    /// Azure does not show a secure parameter's value.
    pub fn parameter(&self, name: &str) -> Option<&Value> {
        Some(&self.properties.parameters.as_ref()?.get(&Name::from(name))?.value)
    }
}
