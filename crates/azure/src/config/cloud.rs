//! Which Azure to talk to.

use std::path::PathBuf;

use super::document::printable;
use super::table::Table;
use super::{Env, Result};
use crate::Name;

const METADATA_VARIABLE: &str = "AZURE_INSTANCE_METADATA_ENDPOINT";
const METADATA_DEFAULT: &str = "http://169.254.169.254";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Cloud {
    /// The public cloud, or else the first one that `resourceManagerEndpoint` describes.
    Unnamed,
    Public,
    China,
    UsGovernment,
    Stack {
        environment_file: Option<PathBuf>,
    },
    /// One that only `resourceManagerEndpoint` can describe.
    Other(Name),
}

impl Cloud {
    /// The cloud that goes by `name`, in `azure.json` or in an endpoint's metadata.
    pub fn named(name: &str) -> Self {
        match name.to_ascii_lowercase().as_str() {
            "azurepubliccloud" | "azurecloud" => Self::Public,
            "azurechinacloud" => Self::China,
            "azureusgovernment" | "azureusgovernmentcloud" => Self::UsGovernment,
            "azurestackcloud" => Self::Stack { environment_file: None },
            _ => Self::Other(name.into()),
        }
    }

    pub(super) fn read(file: &Table<'_>, env: Env<'_>, has_endpoint: bool) -> Result<Self> {
        match file.text("cloud")?.map_or(Self::Unnamed, Self::named) {
            Self::Other(name) if !has_endpoint => Err(file.error(
                "cloud",
                format!(
                    "\"{}\" is not one of AzurePublicCloud, AzureChinaCloud, \
                     AzureUSGovernmentCloud, AzureStackCloud, and no resourceManagerEndpoint \
                     describes it",
                    printable(&name)
                ),
            )),
            Self::Stack { .. } => match variable(env, "AZURE_ENVIRONMENT_FILEPATH") {
                None if !has_endpoint => Err(file.error(
                    "cloud",
                    "AzureStackCloud needs resourceManagerEndpoint or AZURE_ENVIRONMENT_FILEPATH",
                )),
                path => Ok(Self::Stack { environment_file: path.map(PathBuf::from) }),
            },
            cloud => Ok(cloud),
        }
    }
}

/// The instance metadata endpoint for a program that reads no `azure.json`.
pub fn instance_metadata_endpoint(env: Env<'_>) -> String {
    variable(env, METADATA_VARIABLE).unwrap_or_else(|| METADATA_DEFAULT.to_owned())
}

pub(super) fn metadata_endpoint(file: &Table<'_>, env: Env<'_>) -> Result<String> {
    let in_file = endpoint(file, "instanceMetadataEndpoint")?;
    Ok(variable(env, METADATA_VARIABLE).or(in_file).unwrap_or_else(|| METADATA_DEFAULT.to_owned()))
}

pub(super) fn endpoint(file: &Table<'_>, key: &'static str) -> Result<Option<String>> {
    let Some(text) = file.text(key)? else { return Ok(None) };
    if !["https://", "http://"].iter().any(|scheme| Name::from(text).has_prefix(scheme)) {
        return Err(file.error(key, "must be a URL that starts with https:// or http://"));
    }
    Ok(Some(text.to_owned()))
}

pub(super) fn user_agent(file: &Table<'_>) -> Result<Option<String>> {
    match file.text("userAgent")? {
        Some(text) if text.contains(char::is_control) => {
            Err(file.error("userAgent", "must be one line of text"))
        }
        text => Ok(text.map(str::to_owned)),
    }
}

/// An empty variable counts as unset.
pub(super) fn variable(env: Env<'_>, name: &str) -> Option<String> {
    env(name).filter(|value| !value.is_empty())
}
