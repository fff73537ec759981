//! The published role definitions, which are also the lists of what each command needs.

use std::fmt;
use std::str::FromStr;

use serde::Deserialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Controller,
    Node,
    Disk,
    Autoscaler,
    Reader,
}

impl Role {
    pub const ALL: [Self; 5] =
        [Self::Controller, Self::Node, Self::Disk, Self::Autoscaler, Self::Reader];

    pub fn name(self) -> &'static str {
        match self {
            Self::Controller => "controller",
            Self::Node => "node",
            Self::Disk => "disk",
            Self::Autoscaler => "autoscaler",
            Self::Reader => "reader",
        }
    }

    /// As `az role definition create` takes it, but for the subscription.
    pub fn definition(self) -> &'static str {
        match self {
            Self::Controller => include_str!("../../../../roles/controller.json"),
            Self::Node => include_str!("../../../../roles/node.json"),
            Self::Disk => include_str!("../../../../roles/disk.json"),
            Self::Autoscaler => include_str!("../../../../roles/autoscaler.json"),
            Self::Reader => include_str!("../../../../roles/reader.json"),
        }
    }

    pub fn actions(self) -> Vec<&'static str> {
        #[derive(Deserialize)]
        struct Definition<'a> {
            #[serde(borrow, rename = "Actions")]
            actions: Vec<&'a str>,
        }
        serde_json::from_str(self.definition())
            .map_or_else(|_| Vec::new(), |it: Definition<'_>| it.actions)
    }

    pub(super) fn sees_balancers(self) -> bool {
        matches!(self, Self::Controller | Self::Reader)
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for Role {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        Self::ALL
            .into_iter()
            .find(|role| role.name() == name)
            .ok_or_else(|| format!("no role is named {name}"))
    }
}
