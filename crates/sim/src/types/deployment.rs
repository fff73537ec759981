//! Deployments as resources. `crate::deployments` writes and runs them.

use serde_json::{Value, json};

use super::{ResourceType, Style};
use crate::exchange::{Outcome, Reply, Request};
use crate::id::Id;
use crate::json::Json;
use crate::store::{Entry, Store};

pub const TYPE: &str = "Microsoft.Resources/deployments";
pub const RUNNING: &str = "Running";

pub fn is(id: &Id) -> bool {
    super::of(id).name() == TYPE
}

pub struct Deployment;

impl ResourceType for Deployment {
    fn name(&self) -> &'static str {
        TYPE
    }

    fn style(&self) -> Style {
        Style::Plain
    }

    fn newest_version(&self) -> &'static str {
        "2021-04-01"
    }

    fn show(&self, _store: &Store, entry: &Entry, body: &mut Value) {
        body.props().set("provisioningState", entry.state.as_str());
    }

    fn narrow(&self, _request: &Request, body: &mut Value) {
        body.props().unset("template");
    }

    fn act(&self, store: &mut Store, id: &Id, request: &Request) -> Outcome<Reply> {
        let entry = store.get(id).filter(|_| request.route().last() == Some(&"exporttemplate"));
        let entry = entry.ok_or_else(|| request.not_allowed())?;
        Ok(Reply::ok(json!({"template": entry.body.prop("template")})))
    }
}
