//! The whole simulated Azure, and the way a request takes through it.

use std::collections::VecDeque;
use std::time::Duration;

use bytes::Bytes;
use http::Method;

use crate::clock::Clock;
use crate::deployments::Run;
use crate::exchange::{Outcome, Refusal, Reply, Request};
use crate::faults::Faults;
use crate::id::Id;
use crate::login::Tokens;
use crate::operations::Operations;
use crate::permissions::Permissions;
use crate::registry::{self, Grants};
use crate::store::Store;
use crate::throttle::Buckets;
use crate::{Call, CallKind, Effect, LostReply, Settings, Snapshot, groups, providers, types};

/// Bounds the memory of a simulator that is left running.
const CALLS_KEPT: usize = 1_000_000;

pub type Observer = Box<dyn FnMut(&str, &Snapshot) + Send>;

pub struct Azure {
    pub settings: Settings,
    pub clock: Clock,
    pub store: Store,
    pub operations: Operations,
    /// The deployments that are running.
    pub runs: Vec<Run>,
    pub tokens: Tokens,
    pub grants: Grants,
    pub permissions: Permissions,
    pub buckets: Buckets,
    pub faults: Faults,
    pub events: crate::events::Events,
    pub calls: VecDeque<Call>,
    pub observers: Vec<Observer>,
}

impl Azure {
    pub fn new(settings: Settings) -> Self {
        Self {
            settings,
            clock: Clock::new(),
            store: Store::new(),
            operations: Operations::default(),
            runs: Vec::new(),
            tokens: Tokens::default(),
            grants: Grants::default(),
            permissions: Permissions::default(),
            buckets: Buckets::default(),
            faults: Faults::default(),
            events: Default::default(),
            calls: VecDeque::new(),
            observers: Vec::new(),
        }
    }

    /// Returns the response and how long to hold it back.
    pub fn answer(&mut self, request: &Request) -> (http::Response<Bytes>, Duration) {
        if request.route().first() == Some(&"sim") {
            return (self.control(request).unwrap_or_else(Reply::from).into_http(), Duration::ZERO);
        }
        let (time, kind, fault) =
            (self.clock.now(), classify(request), self.faults.on_arrival(request));
        let reply = match (&fault, kind) {
            (Some(Effect::Reply { status, code, message, retry_after }), _) => {
                Refusal::new(*status, code, message).retry_after(*retry_after).into()
            }
            _ if request.route().first() == Some(&"imds") => self.metadata(request),
            _ if request.route().first() == Some(&"blob") => self.blob(request),
            _ if registry::is_addressed(request) => self.registry(request),
            (_, CallKind::Login) => self.login(request),
            _ => self.arm(request, kind),
        };
        let (status, error_code, delay) = (reply.status, reply.error_code(), reply.delay);
        let mut response = reply.into_http();
        self.log(Call {
            method: request.method.clone(),
            path: request.uri.path().into(),
            query: request.uri.query().unwrap_or_default().into(),
            status,
            error_code,
            request_bytes: request.body.len(),
            response_bytes: response.body().len(),
            time,
            kind,
        });
        match fault {
            Some(Effect::SlowReply(extra)) => return (response, delay + extra),
            Some(Effect::LoseReply) => {
                response = Reply::from(Refusal::new(504, "GatewayTimeout", "The reply was lost."))
                    .into_http();
                response.extensions_mut().insert(LostReply);
            }
            _ => {}
        }
        (response, delay)
    }

    pub fn notify(&mut self, written: &Id) {
        for observer in &mut self.observers {
            observer(written.as_str(), &Snapshot(&self.store));
        }
    }

    fn log(&mut self, call: Call) {
        let Call { method, path, status, error_code: code, .. } = &call;
        match call.kind {
            CallKind::Write => tracing::info!(%method, path, status, code, "write"),
            _ => tracing::debug!(%method, path, status, code, "read"),
        }
        if self.calls.len() == CALLS_KEPT {
            self.calls.pop_front();
        }
        self.calls.push_back(call);
    }

    fn arm(&mut self, request: &Request, kind: CallKind) -> Reply {
        let principal = match self.tokens.authenticate(request, self.clock.now()) {
            Ok(principal) => principal.to_owned(),
            Err(refusal) => return refusal.into(),
        };
        let (headers, admitted) = self.throttle(request, &principal, kind);
        let mut reply = admitted
            .and_then(|()| self.authorize(request, &principal))
            .and_then(|answered| answered.map_or_else(|| self.route(request, kind), Ok))
            .unwrap_or_else(Reply::from);
        reply.headers.extend(headers);
        reply
    }

    fn route(&mut self, request: &Request, kind: CallKind) -> Outcome<Reply> {
        providers::check_api_version(request)?;
        let limit = self.settings.limits.request_bytes;
        if request.body.len() > limit {
            return Err(Refusal::new(
                413,
                "RequestEntityTooLarge",
                format!("The body is larger than {limit} bytes."),
            ));
        }
        match request.route()[..] {
            _ if kind == CallKind::Poll => self.poll(request),
            ["subscriptions", _, "resourcegroups", _] => self.group(request),
            ["subscriptions", _, "resourcegroups", _, "providers", _, _, ..] => {
                self.route_in_group(request)
            }
            _ if !request.is_read() => Err(request.not_allowed()),
            ["subscriptions", _, "resourcegroups"] => Ok(self.list_groups(request)),
            ["subscriptions", _, "providers", _] => self.provider(request),
            ["subscriptions", _, "providers", "microsoft.compute", "skus"] => {
                self.list_skus(request)
            }
            ["subscriptions", _, "providers", provider, "locations", _, "usages"] => {
                self.list_usages(request, provider)
            }
            ["subscriptions", _, "providers", _, _] => types::check_known(&self.store, request)
                .and_then(|()| self.list_subscription(request)),
            _ => Err(request.no_route()),
        }
    }

    fn route_in_group(&mut self, request: &Request) -> Outcome<Reply> {
        groups::find(&self.store, &request.path)?;
        crate::locks::enforce(&self.store, request)?;
        types::check_known(&self.store, request)?;
        types::of(&request.path).check_path(&self.store, request)?;
        match (&request.method, request.path.is_resource()) {
            (&Method::GET, true) => self.read(request),
            (&Method::GET, false) => self.list(request),
            (_, true) if types::deployment::is(&request.path) => self.write_deployment(request),
            (_, true) => self.write(request),
            (&Method::POST, false) => self.act(request),
            _ => Err(request.not_allowed()),
        }
    }
}

fn classify(request: &Request) -> CallKind {
    match request.route()[..] {
        _ if registry::is_addressed(request) => CallKind::Login,
        ["imds", _, "metadata", "identity", ..] => CallKind::Login,
        ["imds", ..] => CallKind::Metadata,
        ["metadata", "endpoints"] | [_, "oauth2", ..] | ["common", "discovery", "instance"] => {
            CallKind::Login
        }
        [.., ".well-known", "openid-configuration"] => CallKind::Login,
        _ if !request.is_read() => CallKind::Write,
        ["subscriptions", _, "operationresults", _]
        | [.., "deployments", _, "operationstatuses", _]
        | ["subscriptions", _, "providers", _, "locations", _, _, _] => CallKind::Poll,
        _ => CallKind::Read,
    }
}
