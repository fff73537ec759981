//! The way of every ARM request: budget, token, write gate, send, and again if that may help.

use std::time::Duration;

use azure::config::Backoff;
use http::{Method, StatusCode};
use tokio::time::{Instant, sleep};

use crate::auth::{Auth, Tokens};
use crate::budget::{Budget, Class, Permit, Priority, remaining_in_subscription};
use crate::metrics::Recorder;
use crate::reply::Reply;
use crate::retry::Retries;
use crate::target::Target;
use crate::wire::{Request, Wire};
use crate::{Error, ErrorKind, Metrics, Result, WriteGate};

/// ARM itself waits a minute for a provider, and its answer is worth having.
const TIMEOUT: Duration = Duration::from_secs(70);

pub struct Pipeline {
    pub wire: Wire,
    pub auth: Auth,
    pub budget: Budget,
    pub backoff: Backoff,
    pub metrics: Metrics,
    pub write_gate: Option<WriteGate>,
}

impl Pipeline {
    /// A successful reply. The caller has made sure that the URL is on ARM's origin.
    pub async fn send(&self, request: &Request, priority: Priority) -> Result<Reply> {
        let class = Class::of(&request.method);
        let target = Target::of(request.url.path());
        let recorder = self.metrics.of(&request.method, &target);
        let mut retries = Retries::new(self.backoff);
        let mut token_dropped = false;
        loop {
            let permit = self.budget.admit(class, &target, priority).await;
            if permit.as_ref().map_or(true, |permit| permit.was_held) {
                recorder.held();
            }
            let permit = permit?;
            let tokens = self.auth.tokens(&target.subscription).await;
            let tokens = tokens.inspect_err(|error| recorder.error(error))?;
            if class != Class::Read {
                self.check_gate()?;
            }
            let error = match self.attempt(request, &tokens, &permit, &recorder).await {
                Ok(reply) => return Ok(reply),
                Err(error) => error,
            };
            if error.status() == Some(StatusCode::UNAUTHORIZED) && !token_dropped {
                token_dropped = true;
                tokens.discard();
                continue;
            }
            // An action that may have run is not safe to run again. A deployment that ran twice would
            // put its NICs back as the template has them, without their pools.
            let is_deployment =
                request.method == Method::PUT && request.url.path().contains("/deployments/");
            if (request.method == Method::POST || is_deployment)
                && error.kind() == ErrorKind::Unavailable
            {
                return Err(error);
            }
            sleep(retries.next_delay(&error, fastrand::f64()).ok_or(error)?).await;
        }
    }

    pub fn check_gate(&self) -> Result<()> {
        if self.write_gate.as_ref().is_some_and(|open| !open()) {
            return Err(Error::new(ErrorKind::Fenced, "not sent: this process may not write"));
        }
        Ok(())
    }

    async fn attempt(
        &self,
        request: &Request,
        tokens: &Tokens<'_>,
        permit: &Permit,
        recorder: &Recorder<'_>,
    ) -> Result<Reply> {
        let started = Instant::now();
        let reply = self.wire.send(tokens.sign(request.clone()), TIMEOUT).await;
        let took = started.elapsed();
        recorder.request(took);
        let class = Class::of(&request.method);
        if let Some(count) = reply.iter().find_map(|it| remaining_in_subscription(it, class)) {
            recorder.remaining(class, count);
        }
        let status = reply.as_ref().ok().map(|reply| reply.status.as_u16());
        tracing::debug!(method = %request.method, path = request.url.path(), status, ?took, "ARM");
        reply.inspect(|reply| permit.hear(reply)).and_then(Reply::success).inspect_err(|error| {
            recorder.error(error);
            if error.kind() == ErrorKind::Throttled {
                permit.throttled(error);
            }
        })
    }
}
