//! Incremental deployments: the request, and the checks before anything is made.

mod expression;
mod run;
mod template;

use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hash, Hasher};

use http::Method;
use serde_json::{Map, Value, json};

use self::expression::Context;
pub use self::run::Run;
use self::template::Step;
use crate::azure::Azure;
use crate::exchange::{Outcome, Refusal, Reply, Request};
use crate::id::Id;
use crate::json::Json;
use crate::operations::Work;
use crate::reads::not_found;
use crate::store::DELETING;
use crate::types::deployment::{RUNNING, TYPE};
use crate::types::{self, capacity, checks};
use crate::{groups, render};

fn invalid(why: String) -> Refusal {
    Refusal::new(400, "InvalidTemplate", format!("The template cannot be deployed: {why}."))
}

impl Azure {
    pub fn write_deployment(&mut self, request: &Request) -> Outcome<Reply> {
        let id = &request.path;
        match (&request.method, self.store.get(id)) {
            (_, Some(entry)) if entry.pending.is_some() => {
                let message = format!("Deployment '{}' is still active.", id.name());
                Err(Refusal::new(409, "DeploymentActive", message))
            }
            (&Method::PUT, _) => self.deploy(request),
            (&Method::DELETE, None) => Ok(Reply::empty(204)),
            (&Method::DELETE, Some(entry)) => {
                let (id, body) = (entry.id.clone(), entry.body.clone());
                let pace = self.pace(request, TYPE);
                let operation = self.start(&id, Work::Delete, pace, "");
                self.store.begin(&id, body, DELETING, &operation);
                Ok(Reply::empty(202)
                    .header("location", self.operations.result_url(request, &operation))
                    .retry_after(self.settings.retry_after))
            }
            (_, None) => Err(not_found(&self.store, id)),
            _ => Err(request.not_allowed()),
        }
    }

    fn deploy(&mut self, request: &Request) -> Outcome<Reply> {
        let sent = request.json()?;
        let group = Id::new(groups::find(&self.store, &request.path)?["id"].text());
        let id = group.child("providers", TYPE).join(request.path.name());
        checks::name(id.name(), 64)?;
        if !sent.prop("mode").is("Incremental") {
            return Err(invalid("only the mode Incremental is simulated".into()));
        }
        let is_new = self.store.get(&id).is_none();
        if is_new && self.store.list(&id.collection()).count() >= self.settings.limits.deployments {
            let message = "The resource group's deployment history is full.";
            return Err(Refusal::new(409, "DeploymentQuotaExceeded", message));
        }
        let template = sent.prop("template");
        let parameters = template::bind(template, sent.prop("parameters")).map_err(invalid)?;
        let context = Context {
            store: &self.store,
            group: &group,
            parameters: &parameters,
            variables: &template["variables"],
            index: None,
        };
        let steps = template::steps(context, template).map_err(invalid)?;
        self.preflight(context, &steps)?;
        let body = self.describe(context, &id, template, &steps);

        let pace = self.pace(request, TYPE);
        let operation = self.start_open_ended(&id);
        self.store.begin(&id, body, RUNNING, &operation);
        let mut shown = render::get(&self.store, &id).unwrap_or_default();
        types::of(&id).narrow(request, &mut shown);
        shown.props().set("provisioningState", "Accepted");
        let reply = Reply::json(if is_new { 201 } else { 200 }, shown)
            .header("azure-asyncoperation", self.operations.status_url(request, &operation))
            .retry_after(self.settings.retry_after);
        self.runs.push(Run::new(id, operation, template.clone(), parameters, steps, pace));
        self.advance();
        Ok(reply)
    }

    /// Compute is asked beforehand whether it can make the new VMs.
    fn preflight(&self, context: Context, steps: &[Step]) -> Outcome {
        let refuse = |code: &str, why: &Refusal| {
            Refusal::new(400, "InvalidTemplateDeployment", "The preflight validation failed.")
                .detail(json!({"code": code, "message": why.error()["message"]}))
        };
        let mut added = 0;
        for step in steps.iter().filter(|step| self.store.get(&step.id).is_none()) {
            if let Some(size) = step.resource.prop("hardwareProfile").get("vmSize") {
                let size = Context { index: step.index, ..context }.text(size).map_err(invalid)?;
                capacity::check_size(&self.settings, &size)
                    .map_err(|why| refuse("SkuNotAvailable", &why))?;
                added += 1;
            }
        }
        capacity::check_quota(&self.store, &self.settings, context.group, added)
            .map_err(|why| refuse("QuotaExceeded", &why))
    }

    fn describe(&self, context: Context, id: &Id, template: &Value, steps: &[Step]) -> Value {
        let parameters: Map<_, _> = (context.parameters.iter())
            .map(|(name, value)| {
                (name.clone(), template::shown(&template["parameters"][name], value))
            })
            .collect();
        let kinds: BTreeSet<_> = (steps.iter())
            .map(|step| {
                let place =
                    Context { index: step.index, ..context }.text(&step.resource["location"]);
                (step.id.type_name(), place.unwrap_or_default().replace(' ', "").to_lowercase())
            })
            .collect();
        let providers = kinds.iter().filter_map(|(kind, location)| {
            let (namespace, name) = kind.split_once('/')?;
            let kind = json!({"resourceType": name, "locations": [location]});
            Some(json!({"namespace": namespace, "resourceTypes": [kind]}))
        });
        let dependencies = steps.iter().filter(|step| !step.after.is_empty()).map(|step| {
            let after: Value = step.after.iter().map(crate::json::reference).collect();
            json!({"id": step.id.as_str(), "dependsOn": after})
        });
        let mut hash = DefaultHasher::new();
        template.hash(&mut hash);
        json!({"id": id.as_str(), "name": id.name(), "type": TYPE, "properties": {
            "template": template,
            "templateHash": hash.finish().to_string(),
            "parameters": parameters,
            "mode": "Incremental",
            "timestamp": self.clock.timestamp(self.clock.now()),
            "duration": "PT0S",
            "correlationId": self.store.guid(),
            "providers": providers.collect::<Value>(),
            "dependencies": dependencies.collect::<Value>(),
        }})
    }
}
