//! Maintenance that instance metadata announces.

use serde::Deserialize;

use crate::Name;

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct ScheduledEvent {
    #[serde(rename = "EventId")]
    pub id: String,
    #[serde(rename = "EventType")]
    pub kind: Name,
    /// `Scheduled` or `Started`. An event that has ended is not listed.
    #[serde(rename = "EventStatus")]
    pub status: Name,
    /// The names of the machines.
    pub resources: Vec<Name>,
    /// Like `Mon, 11 Apr 2022 22:26:58 GMT`, and empty once it has started.
    pub not_before: String,
    pub description: String,
    /// The length of the interruption, or -1 if that is unknown.
    #[serde(rename = "DurationInSeconds")]
    pub seconds: Option<i64>,
}
