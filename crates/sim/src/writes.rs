//! PUT, PATCH, DELETE and POST: what is common to every resource type.

use http::Method;
use serde_json::{Value, json};

use crate::azure::Azure;
use crate::exchange::{Outcome, Refusal, Reply, Request};
use crate::id::Id;
use crate::json::Json;
use crate::operations::Work;
use crate::reads::not_found;
use crate::store::{CREATING, DELETING, Entry, SUCCEEDED, UPDATING};
use crate::types::{self, Change, Form, ResourceType, Style, Write, checks, private_link_service};
use crate::{groups, policy, render};

/// A write that has passed every check and is running, or has already ended.
struct Accepted {
    operation: String,
    form: Form,
}

impl Azure {
    /// A PUT, PATCH or DELETE of a resource or of a child embedded in one.
    pub fn write(&mut self, request: &Request) -> Outcome<Reply> {
        let parent = types::of(&request.path.parent());
        match parent.child_collection(request.path.collection().name()) {
            Some(collection) if parent.writable_children().contains(&collection) => {
                self.write_child(request, collection)
            }
            None if types::of(&request.path).is_writable() => match request.method {
                Method::DELETE => self.delete(request),
                Method::PUT | Method::PATCH => self.put(request),
                _ => Err(request.not_allowed()),
            },
            _ => Err(request.not_allowed()),
        }
    }

    /// A POST to a resource's action.
    pub fn act(&mut self, request: &Request) -> Outcome<Reply> {
        let id = request.path.collection();
        let entry = self.store.get(&id).ok_or_else(|| not_found(&self.store, &id))?;
        if let Some(pending) = &entry.pending {
            return Err(self.locked(request, entry, &pending.operation));
        }
        let (id, kind) = (entry.id.clone(), entry.kind);
        if let Some(reply) = self.act_on_machines(request, &id) {
            return reply;
        }
        if let Some(reply) = self.migrate(request, &id) {
            return reply;
        }
        let reply = kind.act(&mut self.store, &id, request)?;
        self.notify(&id);
        Ok(reply)
    }

    fn put(&mut self, request: &Request) -> Outcome<Reply> {
        let (kind, mut sent) = (types::of(&request.path), request.json()?);
        let old = self.store.get(&request.path);
        let patches = request.method == Method::PATCH;
        let id = match old {
            Some(entry) => entry.id.clone(),
            None if patches => return Err(not_found(&self.store, &request.path)),
            None => {
                checks::name(request.path.name(), kind.longest_name())?;
                let group = Id::new(groups::find(&self.store, &request.path)?["id"].text());
                group.child("providers", kind.name()).join(request.path.name())
            }
        };
        self.check_access(request, &id, true)?;
        checks::tags(&sent, &self.settings.limits)?;
        let is_top_level = id == id.top();
        if is_top_level && !patches {
            sent.set("location", checks::location(&id, &sent, old.map(|entry| &entry.body))?);
            old.map(|old| checks::edge_zone(&id, &sent, &old.body)).transpose()?;
            policy::enforce(&self.settings, &id, &mut sent)?;
        }
        let mut body = match old {
            Some(old) if patches || matches!(kind.style(), Style::Compute | Style::Disk) => {
                merged(kind, &old.body, sent)
            }
            _ => sent,
        };
        if is_top_level && patches {
            policy::enforce(&self.settings, &id, &mut body)?;
        }
        let creates = old.is_none();
        let accepted = self.accept(request, &id, body, false)?;
        Ok(self.put_reply(request, &id, &accepted, creates))
    }

    fn write_child(&mut self, request: &Request, collection: &str) -> Outcome<Reply> {
        let (path, deletes) = (&request.path, request.method == Method::DELETE);
        let exists = self.store.find(path).is_some();
        if deletes && !exists {
            return Ok(Reply::empty(204));
        }
        let parent = self.store.get(&path.parent()).ok_or_else(|| not_found(&self.store, path))?;
        let child = match request.method {
            Method::DELETE => None,
            Method::PUT => {
                let mut child = request.json()?;
                child.set("name", path.name());
                parent.kind.fill_child(&mut child);
                Some(child)
            }
            _ => return Err(request.not_allowed()),
        };
        self.check_access(request, &parent.id, exists)?;
        let (id, mut body) = (parent.id.clone(), parent.body.clone());
        types::replace_child(&mut body, collection, path.name(), child);
        let accepted = self.accept(request, &id, body, true)?;
        if deletes {
            return Ok(self.operation_reply(request, 202, &accepted.operation));
        }
        Ok(self.put_reply(request, path, &accepted, !exists))
    }

    fn delete(&mut self, request: &Request) -> Outcome<Reply> {
        let Some(entry) = self.store.get(&request.path) else { return Ok(Reply::empty(204)) };
        self.check_access(request, &entry.id, true)?;
        entry.kind.check_delete(&self.store, entry)?;
        let (id, kind, body) = (entry.id.clone(), entry.kind, entry.body.clone());
        self.supersede(&id);
        let pace = self.pace(request, kind.name());
        let status = if pace.is_instant() { kind.delete_status(&body) } else { 202 };
        let synchronous = kind.style() == Style::Plain && pace.is_instant();
        let operation = self.start(&id, Work::Delete, pace, body["location"].text());
        self.store.begin(&id, body, DELETING, &operation);
        self.store.touch(&id);
        Ok(if synchronous {
            Reply::empty(200)
        } else {
            self.operation_reply(request, status, &operation)
        })
    }

    /// Validates a whole body, fills it in, and starts its operation.
    fn accept(
        &mut self,
        request: &Request,
        id: &Id,
        mut body: Value,
        through_child: bool,
    ) -> Outcome<Accepted> {
        let (kind, old) = (types::of(id), self.store.get(id));
        let timestamp = self.clock.timestamp(self.clock.now());
        let write = Write {
            store: &self.store,
            settings: &self.settings,
            id,
            old,
            through_child,
            timestamp: &timestamp,
        };
        checks::structure(kind, id, &mut body)?;
        render::strip(kind, &mut body, false);
        body.set("id", id.as_str());
        body.set("name", write.old_body()["name"].as_str().unwrap_or(id.name()));
        body.set("type", kind.name());
        if kind.style() == Style::Network {
            body.props().copy_from(&write.old_body()["properties"], &["resourceGuid"]);
            if old.is_none() {
                body.props().set("resourceGuid", self.store.guid());
            }
        }
        kind.accept(&write, &mut body)?;
        let shortage = types::capacity::shortage(&write, &body)?;

        let change = match old {
            None => Change::Create,
            Some(old) if old.body == body && old.state == SUCCEEDED => Change::Nothing,
            Some(_) => Change::Update,
        };
        let (form, moves_etag) = (kind.form(&write, &body, change), kind.moves_etag(change));
        self.supersede(id);
        let mut pace = self.pace(request, kind.name());
        pace.failure = pace.failure.or(shortage);
        let form = if form.is_instant() && !pace.is_instant() { Form::Operation } else { form };
        let operation = self.start(
            id,
            Work::Put { moves_etag: moves_etag.at_end },
            pace,
            body["location"].text(),
        );
        let state = if change == Change::Create && kind.style() == Style::Compute {
            CREATING
        } else {
            UPDATING
        };
        self.store.begin(id, body, state, &operation);
        if moves_etag.at_start {
            self.store.touch(id);
        }
        kind.begun(&mut self.store, id, &timestamp);
        if form.is_instant() {
            self.advance();
        }
        Ok(Accepted { operation, form })
    }

    fn put_reply(&self, request: &Request, id: &Id, accepted: &Accepted, created: bool) -> Reply {
        let kind = types::of(id);
        let mut body = self.shown(id).unwrap_or_default();
        kind.narrow(request, &mut body);
        if kind.style() == Style::Disk {
            return Reply {
                body: Some(body),
                ..self.operation_reply(request, 202, &accepted.operation)
            };
        }
        let etag =
            body["etag"].as_str().filter(|_| kind.style() == Style::Compute).map(String::from);
        let plain = kind.style() == Style::Plain && self.store.get(id).is_some();
        let has_url = matches!(accepted.form, Form::Operation | Form::EndedOperation);
        Reply::json(if created && !plain { 201 } else { 200 }, body)
            .header("etag", etag)
            .header(
                "azure-asyncoperation",
                self.operations.status_url(request, &accepted.operation).filter(|_| has_url),
            )
            .retry_after(self.settings.retry_after.filter(|_| !accepted.form.is_instant()))
    }

    pub fn operation_reply(&self, request: &Request, status: u16, operation: &str) -> Reply {
        Reply::empty(status)
            .header("azure-asyncoperation", self.operations.status_url(request, operation))
            .header("location", self.operations.result_url(request, operation))
            .retry_after(self.settings.retry_after)
    }

    /// Checks the request's conditions against the resource `id`, and that no operation locks it.
    fn check_access(&self, request: &Request, id: &Id, target_exists: bool) -> Outcome {
        let entry = self.store.get(id);
        if self.settings.honours_all_conditions || !has_unconfirmed_condition(request) {
            check_conditions(request, entry.filter(|_| target_exists))?;
        }
        let Some(entry) = entry else { return Ok(()) };
        let Some(pending) = &entry.pending else { return Ok(()) };
        // Compute lets a delete overtake anything.
        let overtakes = entry.kind.style() == Style::Compute && request.method == Method::DELETE;
        if overtakes || (self.settings.supersede && entry.state != DELETING) {
            return Ok(());
        }
        Err(self.locked(request, entry, &pending.operation))
    }

    fn locked(&self, request: &Request, entry: &Entry, operation: &str) -> Refusal {
        let url = self.operations.status_url(request, operation).unwrap_or_default();
        entry.kind.locked(entry, &url, self.operations.remaining(operation, self.clock.now()))
    }

    /// Cancels the operation, if any, that an accepted write has overtaken.
    pub fn supersede(&mut self, id: &Id) {
        let Some(Entry { pending: Some(pending), kind, .. }) = self.store.get(id) else { return };
        let message = format!("A later operation on {id} took this one's place.");
        let error = match kind.style() {
            Style::Compute => Refusal::new(409, "OperationPreempted", message),
            _ => Refusal::new(409, "Canceled", "Operation was canceled.").detail(
                json!({"code": "CanceledAndSupersededDueToAnotherOperation", "message": message}),
            ),
        };
        self.operations.cancel(&pending.operation, self.clock.now(), error);
    }
}

/// Compute overlays what was sent; a Network PATCH takes only tags. Tags are always replaced as a whole.
fn merged(kind: &dyn ResourceType, old: &Value, mut sent: Value) -> Value {
    let mut body = old.clone();
    if let Some(tags) = sent.unset("tags") {
        body.set("tags", tags);
    }
    if kind.style() != Style::Network {
        body.merge(sent);
    }
    body
}

/// Network is known to honour only `If-Match` on the PUT of a whole resource, and not for a private link service.
fn has_unconfirmed_condition(request: &Request) -> bool {
    let (path, kind) = (&request.path, types::of(&request.path.top()));
    let is_confirmed = request.method == Method::PUT
        && request.header("if-match").is_some()
        && *path == path.top()
        && kind.name() != private_link_service::TYPE;
    kind.style() == Style::Network && !is_confirmed
}

fn check_conditions(request: &Request, entry: Option<&Entry>) -> Outcome {
    let matches = |wanted: &str| {
        entry.is_some_and(|entry| {
            wanted == "*" || wanted.trim_start_matches("W/") == entry.etag.trim_start_matches("W/")
        })
    };
    let (id, current) = (&request.path, entry.map_or("(none)", |entry| &entry.etag));
    let message = match (request.header("if-match"), request.header("if-none-match")) {
        (Some(wanted), _) if !matches(wanted) => {
            format!("If-Match {wanted} does not match etag {current} of resource {id}.")
        }
        (_, Some(unwanted)) if matches(unwanted) => {
            format!("If-None-Match {unwanted} matches resource {id}.")
        }
        _ => return Ok(()),
    };
    Err(match types::of(&id.top()).style() {
        Style::Network => Refusal::new(412, "PreconditionFailed", "Precondition failed.")
            .detail(json!({"code": "PreconditionFailedEtagMismatch", "message": message})),
        _ => Refusal::new(412, "PreconditionFailed", message),
    })
}
