//! Our conditions in a Service's status.

use k8s_openapi::api::core::v1 as core;

/// The API server takes messages of this many bytes.
pub const LONGEST_MESSAGE: usize = 32_768;
/// A longer message helps nobody who reads a status.
const LONGEST_EXPLANATION: usize = 2048;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Condition {
    pub kind: &'static str,
    pub is_true: bool,
    pub reason: String,
    pub message: String,
}

impl Condition {
    pub const READY: &str = "LoadBalancerReady";
    pub const APPLIED: &str = "LoadBalancerSettingsApplied";
    /// It is there only while it is false, so that a healthy Service costs no write.
    pub const REACHABLE: &str = "LoadBalancerReachable";
    /// Format 1 kept in these two what the ledger has now. They are read once, and then removed.
    pub const ADDRESS_GROUPS: &str = "LoadBalancerAddressGroups";
    pub const GUARDED_ADDRESSES: &str = "LoadBalancerGuardedAddresses";

    /// One whose message is for people. That is cut, and cleared of control characters.
    pub fn new(kind: &'static str, is_true: bool, reason: &str, message: &str) -> Self {
        let message = &message[..message.floor_char_boundary(LONGEST_EXPLANATION)];
        let message = message.replace(char::is_control, " ");
        Self { kind, is_true, reason: reason.into(), message }
    }

    pub(crate) fn all(service: &core::Service) -> Vec<Self> {
        let found = service.status.iter().flat_map(|status| status.conditions.iter().flatten());
        let read = |kind| {
            let it = found.clone().find(|it| it.type_ == kind)?;
            let (reason, message) = (it.reason.clone(), it.message.clone());
            Some(Self { kind, is_true: it.status == "True", reason, message })
        };
        let kinds = [
            Self::READY,
            Self::APPLIED,
            Self::REACHABLE,
            Self::ADDRESS_GROUPS,
            Self::GUARDED_ADDRESSES,
        ];
        kinds.into_iter().filter_map(read).collect()
    }
}
