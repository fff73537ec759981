//! The log of requests.

use std::time::Duration;

use http::Method;
use serde::Serialize;

/// One request and its reply. Bodies are not kept, so no secret is.
#[derive(Clone, Debug)]
pub struct Call {
    pub method: Method,
    /// The path as sent, without the query.
    pub path: String,
    pub query: String,
    pub status: u16,
    /// Azure's error code, when the request was refused.
    pub error_code: Option<String>,
    pub request_bytes: usize,
    pub response_bytes: usize,
    /// When the request arrived, counted from the simulator's start.
    pub time: Duration,
    pub kind: CallKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum CallKind {
    Read,
    /// A read of an operation's status.
    Poll,
    /// A PUT, PATCH, POST or DELETE, accepted or not.
    Write,
    /// A token request, or the discovery that precedes one.
    Login,
    /// A read of instance metadata.
    Metadata,
}
