//! The rules of long-running operations: where to look, when, and what the answer means.

use std::time::Duration;

use http::{Method, StatusCode};
use serde::Deserialize;
use serde_json::Value;

use crate::reply::{Reply, field, text};
use crate::{Error, ErrorKind, Result};

/// When to poll, counted from the write's first reply. Azure's operations tend to be either
/// instant or several seconds long.
const CHECKPOINTS_MS: [u64; 6] = [30, 300, 1050, 2500, 5050, 10_050];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Monitor {
    /// `Azure-AsyncOperation`: always 200, with a status in the body.
    Status,
    /// `Location`: 202 until it is done.
    Location,
    /// The resource itself, until its provisioning state is final.
    Resource,
    /// The resource itself, until it is gone.
    Absence,
}

pub enum Start<'a> {
    Done(Value),
    /// Without a link, poll the URL that was written.
    Poll(Monitor, Option<&'a str>),
}

pub enum Progress {
    Running,
    /// With the action's output, if it has any.
    Done(Value),
    Failed(Error),
    /// The poll failed, which says nothing about the operation.
    Unknown(Error),
}

#[derive(PartialEq, Eq)]
enum State {
    Running,
    Succeeded,
    Failed,
    Canceled,
}

/// Reads a write's first, successful reply.
pub fn start<'a>(method: &Method, reply: &'a Reply) -> Result<Start<'a>> {
    let accepted = reply.status == StatusCode::ACCEPTED;
    let returns_resource = matches!(*method, Method::GET | Method::PUT | Method::PATCH);
    let state = provisioning_state(reply).ok().flatten().filter(|_| returns_resource);
    if state == Some(State::Succeeded) && !accepted {
        return Ok(Start::Done(Value::Null));
    }
    if let Some(link) = reply.header("azure-asyncoperation") {
        return Ok(Start::Poll(Monitor::Status, Some(link)));
    }
    if let Some(link) = reply.header("location").filter(|_| accepted) {
        return Ok(Start::Poll(Monitor::Location, Some(link)));
    }
    match (state, accepted) {
        (Some(State::Running), _) => Ok(Start::Poll(Monitor::Resource, None)),
        (_, true) if returns_resource => Ok(Start::Poll(Monitor::Resource, None)),
        (_, true) if method == Method::DELETE => Ok(Start::Poll(Monitor::Absence, None)),
        (_, true) => Err(Error::unavailable("accepted, with no link to follow the operation by")),
        (Some(state), _) => Err(Error::from_operation(&own_error(reply), state == State::Canceled)),
        (None, _) if returns_resource => Ok(Start::Done(Value::Null)),
        (None, _) => Ok(Start::Done(reply.json_or_null())),
    }
}

pub fn progress(monitor: Monitor, poll: &Result<Reply>) -> Progress {
    let reply = match (poll, monitor) {
        (Ok(reply), _) => reply,
        (Err(error), Monitor::Absence) if error.kind() == ErrorKind::Missing => {
            return Progress::Done(Value::Null);
        }
        // `Location` reports a failed operation through the status of the poll.
        (Err(error), Monitor::Location)
            if matches!(error.kind(), ErrorKind::Refused | ErrorKind::Conflict) =>
        {
            return Progress::Failed(error.clone());
        }
        (Err(error), _) => return Progress::Unknown(error.clone()),
    };
    let (state, body) = match monitor {
        _ if reply.status == StatusCode::ACCEPTED => return Progress::Running,
        Monitor::Location => return Progress::Done(reply.json_or_null()),
        Monitor::Status => {
            let body = reply.json_or_null();
            match text(&body, "status") {
                Some(status) => (State::from(status), body),
                None => return Progress::Unknown(Error::unavailable("the reply has no status")),
            }
        }
        Monitor::Resource | Monitor::Absence => match provisioning_state(reply) {
            Ok(Some(state @ (State::Failed | State::Canceled))) => (state, own_error(reply)),
            Ok(state) => (state.unwrap_or(State::Succeeded), Value::Null),
            Err(error) => return Progress::Unknown(error),
        },
    };
    match state {
        State::Running => Progress::Running,
        State::Succeeded if monitor == Monitor::Absence => Progress::Running,
        State::Succeeded => {
            let output = field(&body, "properties").and_then(|inner| field(inner, "output"));
            Progress::Done(output.cloned().unwrap_or_default())
        }
        _ => Progress::Failed(Error::from_operation(&body, state == State::Canceled)),
    }
}

/// The wait before the next poll: never shorter than the hint, and longer as time passes.
pub fn poll_delay(elapsed: Duration, hint: Option<Duration>) -> Duration {
    let mut checkpoints = CHECKPOINTS_MS.into_iter().map(Duration::from_millis);
    let steady = Duration::from_secs(if elapsed.as_secs() < 60 { 5 } else { 10 });
    let own = checkpoints.find(|at| *at > elapsed).map_or(steady, |at| at - elapsed);
    own.max(hint.unwrap_or_default())
}

/// A failed deployment says why. Most resources do not.
fn own_error(reply: &Reply) -> Value {
    let body = reply.json_or_null();
    let error = field(&body, "properties").and_then(|inner| field(inner, "error"));
    error.cloned().unwrap_or_default()
}

/// Skips the rest of the body, which for a load balancer can be megabytes.
fn provisioning_state(reply: &Reply) -> Result<Option<State>> {
    #[derive(Deserialize)]
    struct Resource {
        properties: Option<Properties>,
    }
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Properties {
        provisioning_state: Option<String>,
    }
    let properties = reply.json::<Resource>()?.properties;
    Ok(properties.and_then(|found| found.provisioning_state).as_deref().map(State::from))
}

impl From<&str> for State {
    fn from(word: &str) -> Self {
        match word.to_ascii_lowercase().as_str() {
            "succeeded" | "completed" => Self::Succeeded,
            "failed" => Self::Failed,
            "canceled" | "cancelled" => Self::Canceled,
            _ => Self::Running,
        }
    }
}
