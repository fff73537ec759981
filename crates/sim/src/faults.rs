//! Injected faults.

use std::time::Duration;

use http::Method;

/// What goes wrong, and for which requests.
///
/// ```
/// # use lazuli_sim::{Effect, Fault};
/// Fault::new(Effect::reply(503, "ServiceUnavailable")).method(http::Method::PUT).path("/loadBalancers/").times(2);
/// ```
#[derive(Clone, Debug)]
pub struct Fault {
    pub method: Option<Method>,
    /// A part of the path, in any case. Empty matches every path.
    pub path: String,
    /// A part of the request body.
    pub body: Option<String>,
    /// How many requests it hits. With `None` it lasts until the faults are cleared.
    pub times: Option<usize>,
    pub effect: Effect,
}

#[derive(Clone, Debug)]
pub enum Effect {
    /// The request is refused and changes nothing.
    Reply { status: u16, code: String, message: String, retry_after: Option<Duration> },
    /// The write is accepted, then its operation fails and leaves the resource `Failed`.
    FailOperation { code: String, message: String },
    /// The request takes effect, and the connection closes with no reply.
    LoseReply,
    /// The write's operation takes this long.
    SlowOperation(Duration),
    /// The request takes effect at once, and the reply comes this much later.
    SlowReply(Duration),
}

const INJECTED: &str = "A fault was injected into the simulator.";

impl Effect {
    pub fn reply(status: u16, code: &str) -> Self {
        Self::Reply { status, code: code.into(), message: INJECTED.into(), retry_after: None }
    }

    pub fn throttle(retry_after: Duration) -> Self {
        let code = "SubscriptionRequestsThrottled".into();
        Self::Reply { status: 429, code, message: INJECTED.into(), retry_after: Some(retry_after) }
    }

    pub fn fail_operation(code: &str) -> Self {
        Self::FailOperation { code: code.into(), message: INJECTED.into() }
    }
}

impl Fault {
    /// A fault that hits every request until it is narrowed.
    pub fn new(effect: Effect) -> Self {
        Self { method: None, path: String::new(), body: None, times: None, effect }
    }

    #[must_use]
    pub fn method(self, method: Method) -> Self {
        Self { method: Some(method), ..self }
    }

    #[must_use]
    pub fn path(self, part: impl Into<String>) -> Self {
        Self { path: part.into(), ..self }
    }

    #[must_use]
    pub fn body(self, part: impl Into<String>) -> Self {
        Self { body: Some(part.into()), ..self }
    }

    #[must_use]
    pub fn times(self, times: usize) -> Self {
        Self { times: Some(times), ..self }
    }
}
