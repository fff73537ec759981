//! Long-running operations: starting, ending and polling them.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::json;

use crate::actions::Action;
use crate::azure::Azure;
use crate::exchange::{Outcome, Refusal, Reply, Request};
use crate::id::Id;
use crate::json::Json;
use crate::store::{FAILED, SUCCEEDED};
use crate::types::{self, Style};
use crate::{Effect, groups, migration, render};

#[derive(Clone, PartialEq)]
pub enum Work {
    Put {
        moves_etag: bool,
    },
    Delete,
    DeleteGroup,
    /// On a machine, or on those members of a scale set that name the operation.
    Act(Action),
    /// `migrateToIpBased` of these pools.
    Migrate(Vec<Id>),
}

/// How long an operation takes and whether it fails, as the settings and faults decide.
pub struct Pace {
    pub duration: Duration,
    pub failure: Option<Refusal>,
}

impl Pace {
    /// Whether the first reply may already tell of success.
    pub fn is_instant(&self) -> bool {
        self.duration.is_zero() && self.failure.is_none()
    }
}

struct Operation {
    resource: Id,
    work: Work,
    region: String,
    /// Stands for the signed parameters of a poll URL, which a client must send back.
    signature: String,
    start: Duration,
    end: Duration,
    running: bool,
    /// The status and the error, if it ends badly.
    failure: Option<(&'static str, Refusal)>,
}

#[derive(Default)]
pub struct Operations {
    all: BTreeMap<String, Operation>,
    /// Running operations by their end, then in the order they started.
    due: BTreeMap<(Duration, usize), String>,
}

impl Operations {
    pub fn is_idle(&self) -> bool {
        self.due.is_empty()
    }

    /// The URL for `Azure-AsyncOperation`.
    pub fn status_url(&self, request: &Request, name: &str) -> Option<String> {
        let is_disk = types::of(&self.all.get(name)?.resource).style() == Style::Disk;
        self.url(request, name, if is_disk { "DiskOperations" } else { "operations" })
    }

    /// The URL for `Location`.
    pub fn result_url(&self, request: &Request, name: &str) -> Option<String> {
        match types::of(&self.all.get(name)?.resource).style() {
            Style::Compute | Style::Disk => {
                Some(format!("{}&monitor=true", self.status_url(request, name)?))
            }
            _ => self.url(request, name, "operationResults"),
        }
    }

    fn url(&self, request: &Request, name: &str, collection: &str) -> Option<String> {
        let Operation { resource, region, signature, .. } = self.all.get(name)?;
        let place = match types::of(resource).name().split_once('/') {
            Some(("Microsoft.Resources", _)) if collection == "operations" => {
                let deployment = request.path.segments().skip(2).collect::<Vec<_>>().join("/");
                format!("{deployment}/operationStatuses")
            }
            Some(("Microsoft.Resources", _)) | None => "operationresults".into(),
            Some((provider, _)) => format!("providers/{provider}/locations/{region}/{collection}"),
        };
        let (origin, subscription, version) =
            (&request.origin, resource.subscription(), request.query.get("api-version")?);
        Some(format!("{origin}{subscription}/{place}/{name}?api-version={version}&h={signature}"))
    }

    pub fn cancel(&mut self, name: &str, now: Duration, error: Refusal) {
        self.due.retain(|_, due| due != name);
        if let Some(operation) = self.all.get_mut(name) {
            (operation.running, operation.end, operation.failure) =
                (false, now, Some(("Canceled", error)));
        }
    }

    /// Gives an open-ended operation its end, counted from its start.
    pub fn close(&mut self, name: &str, pace: Pace) {
        let order = self.due.extract_if(.., |_, due| due == name).next();
        if let Some((operation, ((_, order), name))) = self.all.get_mut(name).zip(order) {
            operation.end = operation.start.saturating_add(pace.duration);
            operation.failure = pace.failure.map(|error| (FAILED, error));
            self.due.insert((operation.end, order), name);
        }
    }

    /// `None` while it runs.
    pub fn outcome(&self, name: &str) -> Option<Outcome> {
        let operation = self.all.get(name).filter(|operation| !operation.running)?;
        Some(operation.failure.as_ref().map_or(Ok(()), |(_, error)| Err(error.clone())))
    }

    pub fn remaining(&self, name: &str, now: Duration) -> Duration {
        self.all.get(name).map(|operation| operation.end.saturating_sub(now)).unwrap_or_default()
    }
}

impl Azure {
    pub fn pace(&mut self, request: &Request, type_name: &str) -> Pace {
        let duration = self.settings.duration_of(type_name.rsplit('/').next().unwrap_or_default());
        match self.faults.on_operation(request) {
            Some(Effect::SlowOperation(duration)) => Pace { duration, failure: None },
            Some(Effect::FailOperation { code, message }) => {
                Pace { duration, failure: Some(Refusal::new(400, &code, message)) }
            }
            _ => Pace { duration, failure: None },
        }
    }

    /// Registers an operation and returns its name.
    pub fn start(&mut self, resource: &Id, work: Work, pace: Pace, region: &str) -> String {
        let (name, start) = (self.store.guid(), self.clock.now());
        let operation = Operation {
            resource: resource.clone(),
            work,
            region: if region.is_empty() { "global" } else { region }.into(),
            signature: self.store.guid(),
            start,
            end: start.saturating_add(pace.duration),
            running: true,
            failure: pace.failure.map(|error| (FAILED, error)),
        };
        self.operations.due.insert((operation.end, self.operations.all.len()), name.clone());
        self.operations.all.insert(name.clone(), operation);
        name
    }

    /// Registers a PUT that lasts until [`Operations::close`].
    pub fn start_open_ended(&mut self, resource: &Id) -> String {
        let pace = Pace { duration: Duration::MAX, failure: None };
        self.start(resource, Work::Put { moves_etag: false }, pace, "")
    }

    /// Catches up with the clock. Everything that looks at the state calls this first.
    pub fn advance(&mut self) {
        self.end_due();
        while self.step_deployments() {
            self.end_due();
        }
    }

    fn end_due(&mut self) {
        let now = self.clock.now();
        while let Some(due) = self.operations.due.first_entry().filter(|due| due.key().0 <= now) {
            let name = due.remove();
            let Some(operation) = self.operations.all.get_mut(&name) else { continue };
            operation.running = false;
            let (id, work, succeeded) =
                (operation.resource.clone(), operation.work.clone(), operation.failure.is_none());
            if let Some((_, error)) = &operation.failure {
                types::capacity::show_failure(&mut self.store, &id, error.error());
            }
            self.end(&name, &id, work, succeeded);
            self.notify(&id);
        }
    }

    fn end(&mut self, name: &str, id: &Id, work: Work, succeeded: bool) {
        let (store, settings) = (&mut self.store, &self.settings);
        let pending = store.get(id).and_then(|entry| entry.pending.as_ref());
        match work {
            Work::Act(action) => self.end_action(name, id, action, succeeded),
            Work::DeleteGroup if succeeded => groups::remove(store, id),
            // The resource was removed from outside meanwhile.
            _ if pending.is_none_or(|pending| pending.operation != name) => {}
            Work::Migrate(pools) => migration::end(store, settings, id, &pools),
            Work::Delete if succeeded => types::remove(store, settings, id),
            _ => {
                let before = store.end(id, if succeeded { SUCCEEDED } else { FAILED });
                if work != (Work::Put { moves_etag: false }) {
                    store.touch(id);
                }
                types::of(id).ended(store, id, before.as_ref(), succeeded);
                types::tell_changed_targets(store, settings, id, before.as_ref());
            }
        }
    }

    pub fn poll(&self, request: &Request) -> Outcome<Reply> {
        let name = request.path.name();
        let operation = self.operations.all.get(name);
        let operation = operation
            .ok_or_else(|| Refusal::new(404, "NotFound", format!("Operation {name} not found.")))?;
        if request.query.get("h") != Some(&operation.signature) {
            return Err(Refusal::new(
                400,
                "InvalidAsyncOperationUri",
                "The poll URL's parameters were changed.",
            ));
        }
        let is_deployment = types::deployment::is(&operation.resource);
        let wait = self.settings.retry_after.filter(|_| operation.running);
        let failure = operation.failure.as_ref().filter(|_| !operation.running);
        if request.path.collection().key().ends_with("results")
            || request.query.has("monitor", "true")
        {
            return match failure {
                Some((_, error)) => Err(error.clone()),
                None if operation.running => Ok(Reply::empty(202)
                    .header("location", self.operations.result_url(request, name))
                    .retry_after(wait)),
                None => Ok(Reply::empty(if is_deployment { 204 } else { 200 })),
            };
        }
        let mut body = match failure {
            Some((status, refusal)) => json!({"status": status, "error": refusal.error()}),
            None if operation.running && is_deployment => {
                json!({"status": types::deployment::RUNNING})
            }
            None => json!({"status": if operation.running { "InProgress" } else { SUCCEEDED }}),
        };
        let style = types::of(&operation.resource).style();
        if style == Style::Disk && operation.work != Work::Delete && body["status"] == SUCCEEDED {
            body.props().set("output", render::get(&self.store, &operation.resource));
        }
        if matches!(style, Style::Compute | Style::Disk) {
            body.set("name", name);
            body.set("startTime", self.clock.timestamp(operation.start));
            if !operation.running {
                body.set("endTime", self.clock.timestamp(operation.end));
            }
        }
        Ok(Reply::ok(body).retry_after(wait))
    }
}
