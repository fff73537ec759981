//! Injected faults.

use std::time::Duration;

use http::Method;

use crate::exchange::Request;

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

pub(crate) const INJECTED: &str = "A fault was injected into the simulator.";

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

/// The faults in force, oldest first.
#[derive(Default)]
pub(crate) struct Faults(Vec<Fault>);

impl Faults {
    pub fn add(&mut self, fault: Fault) {
        self.0.push(fault);
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }

    pub fn on_arrival(&mut self, request: &Request) -> Option<Effect> {
        self.take(request, false)
    }

    /// Asked only once a write is accepted, so that a refused one does not use the fault up.
    pub fn on_operation(&mut self, request: &Request) -> Option<Effect> {
        self.take(request, true)
    }

    fn take(&mut self, request: &Request, of_operation: bool) -> Option<Effect> {
        let fault = self.0.iter_mut().find(|fault| {
            matches!(fault.effect, Effect::FailOperation { .. } | Effect::SlowOperation(_))
                == of_operation
                && fault.times != Some(0)
                && fault.method.as_ref().is_none_or(|method| *method == request.method)
                && request.path.key().contains(&fault.path.to_ascii_lowercase())
                && fault
                    .body
                    .as_ref()
                    .is_none_or(|part| String::from_utf8_lossy(&request.body).contains(part))
        })?;
        fault.times = fault.times.map(|times| times - 1);
        Some(fault.effect.clone())
    }
}
