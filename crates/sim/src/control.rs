//! The routes under `/sim/`, which offer the library's controls to other processes.

use std::time::Duration;

use http::Method;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::azure::Azure;
use crate::exchange::{Outcome, Refusal, Reply, Request};
use crate::id::Id;
use crate::{Call, Effect, Fault, render, seeding};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct FaultBody {
    method: Option<String>,
    #[serde(default)]
    path: String,
    body: Option<String>,
    times: Option<usize>,
    effect: EffectBody,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase", deny_unknown_fields)]
enum EffectBody {
    Reply { status: u16, code: String, message: Option<String>, retry_after_seconds: Option<u64> },
    FailOperation { code: String, message: Option<String> },
    LoseReply,
    SlowOperation { milliseconds: u64 },
    SlowReply { milliseconds: u64 },
}

impl Azure {
    pub fn control(&mut self, request: &Request) -> Outcome<Reply> {
        let store = &mut self.store;
        match (&request.method, &request.route()[..]) {
            (&Method::GET, [_, "state"]) => {
                let resources: Value =
                    store.entries().map(|entry| render::resource(store, entry)).collect();
                return Ok(Reply::ok(
                    json!({"idle": self.operations.is_idle(), "resources": resources}),
                ));
            }
            (&Method::GET, [_, "calls"]) => {
                return Ok(Reply::ok(self.calls.iter().map(describe).collect()));
            }
            (&Method::DELETE, [_, "calls"]) => self.calls.clear(),
            (&Method::POST, [_, "seed"]) => {
                seeding::seed(store, parse(request)?).map_err(invalid)?
            }
            (&Method::DELETE, [_, "state", _, ..]) => {
                let id = Id::new(&request.path.as_str()["/sim/state".len()..]);
                if !seeding::remove(store, &self.settings, &id) {
                    return Err(request.no_route());
                }
            }
            (&Method::POST, [_, "events"]) => {
                self.events.schedule(parse(request)?, self.clock.now())
            }
            (&Method::DELETE, [_, "events"]) => self.events.end_all(),
            (&Method::POST, [_, "faults"]) => self.faults.add(fault(parse(request)?)?),
            (&Method::DELETE, [_, "faults"]) => self.faults.clear(),
            _ => return Err(request.no_route()),
        }
        Ok(Reply::empty(204))
    }
}

fn invalid(cause: impl ToString) -> Refusal {
    Refusal::new(400, "InvalidRequestContent", cause.to_string())
}

fn parse<T: DeserializeOwned>(request: &Request) -> Outcome<T> {
    serde_json::from_slice(&request.body).map_err(invalid)
}

fn describe(call: &Call) -> Value {
    json!({
        "method": call.method.as_str(),
        "path": call.path,
        "query": call.query,
        "status": call.status,
        "errorCode": call.error_code,
        "requestBytes": call.request_bytes,
        "responseBytes": call.response_bytes,
        "seconds": call.time.as_secs_f64(),
        "kind": call.kind,
    })
}

fn fault(FaultBody { method, path, body, times, effect }: FaultBody) -> Outcome<Fault> {
    let or_default =
        |message: Option<String>| message.unwrap_or_else(|| crate::faults::INJECTED.into());
    let effect = match effect {
        EffectBody::Reply { status, code, message, retry_after_seconds } => {
            if !(400..600).contains(&status) {
                return Err(invalid("the status must be from 400 to 599"));
            }
            Effect::Reply {
                status,
                code,
                message: or_default(message),
                retry_after: retry_after_seconds.map(Duration::from_secs),
            }
        }
        EffectBody::FailOperation { code, message } => {
            Effect::FailOperation { code, message: or_default(message) }
        }
        EffectBody::LoseReply => Effect::LoseReply,
        EffectBody::SlowOperation { milliseconds } => {
            Effect::SlowOperation(Duration::from_millis(milliseconds))
        }
        EffectBody::SlowReply { milliseconds } => {
            Effect::SlowReply(Duration::from_millis(milliseconds))
        }
    };
    let method =
        method.map(|method| method.to_ascii_uppercase().parse()).transpose().map_err(invalid)?;
    Ok(Fault { method, path, body, times, effect })
}
