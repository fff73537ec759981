//! A running deployment. Its resources take the same way as any other PUT, faults included.

use std::collections::BTreeSet;

use serde_json::{Map, Value, json};

use super::expression::Context;
use super::invalid;
use super::template::{self, Step};
use crate::azure::Azure;
use crate::exchange::{Outcome, Refusal, Request};
use crate::id::Id;
use crate::json::{Json, reference};
use crate::operations::Pace;
use crate::store::Store;

pub struct Run {
    id: Id,
    group: Id,
    operation: String,
    template: Value,
    parameters: Map<String, Value>,
    pace: Pace,
    waiting: Vec<Step>,
    /// Resources with the names of their operations.
    running: Vec<(Id, String)>,
    made: BTreeSet<Id>,
    failed: BTreeSet<Id>,
    errors: Vec<Refusal>,
}

impl Run {
    pub(super) fn new(
        id: Id,
        operation: String,
        template: Value,
        parameters: Map<String, Value>,
        steps: Vec<Step>,
        pace: Pace,
    ) -> Self {
        // A fault on the deployment itself strikes before anything is made.
        let errors: Vec<_> = pace.failure.iter().cloned().collect();
        Self {
            group: id.group(),
            waiting: if errors.is_empty() { steps } else { Vec::new() },
            running: Vec::new(),
            made: BTreeSet::new(),
            failed: BTreeSet::new(),
            id,
            operation,
            template,
            parameters,
            pace,
            errors,
        }
    }

    fn context<'a>(&'a self, store: &'a Store, index: Option<i64>) -> Context<'a> {
        let Self { group, parameters, template, .. } = self;
        Context { store, group, parameters, variables: &template["variables"], index }
    }

    fn record(&mut self, id: Id, outcome: Outcome) {
        let list = if outcome.is_ok() { &mut self.made } else { &mut self.failed };
        list.insert(id);
        self.errors.extend(outcome.err());
    }
}

impl Azure {
    /// Takes each deployment as far as it can go now. Returns whether anything happened.
    pub fn step_deployments(&mut self) -> bool {
        let mut has_moved = false;
        // A write below may come back here, and must then find none.
        for mut run in std::mem::take(&mut self.runs) {
            let before = (run.waiting.len(), run.running.len());
            self.step(&mut run);
            has_moved |= before != (run.waiting.len(), run.running.len());
            if run.waiting.is_empty() && run.running.is_empty() {
                self.conclude(run);
                has_moved = true;
            } else {
                self.runs.push(run);
            }
        }
        has_moved
    }

    fn step(&mut self, run: &mut Run) {
        for (id, operation) in std::mem::take(&mut run.running) {
            match self.operations.outcome(&operation) {
                Some(outcome) => run.record(id, outcome),
                None => run.running.push((id, operation)),
            }
        }
        for step in std::mem::take(&mut run.waiting) {
            let is_locked = self.store.get(&step.id).is_some_and(|entry| entry.pending.is_some());
            if !step.after.is_disjoint(&run.failed) {
                run.failed.insert(step.id);
            } else if is_locked || !step.after.is_subset(&run.made) {
                run.waiting.push(step);
            } else {
                let outcome = self.put_step(run, &step);
                match self.store.get(&step.id).and_then(|entry| entry.pending.as_ref()) {
                    Some(pending) => run.running.push((step.id, pending.operation.clone())),
                    None => run.record(step.id, outcome),
                }
            }
        }
    }

    fn put_step(&mut self, run: &Run, step: &Step) -> Outcome {
        let mut resource = step.resource.clone();
        for key in ["apiVersion", "copy", "dependsOn", "name", "type"] {
            resource.unset(key);
        }
        let body = run.context(&self.store, step.index).evaluate(&resource).map_err(invalid)?;
        let request = http::Request::put(step.id.as_str())
            .header("content-type", "application/json")
            .body(body.to_string().into())
            .map_err(|error| invalid(error.to_string()))?;
        let request = Request::new(request);
        self.permissions.check_deployed(&run.id, &request)?;
        self.write(&request).map(drop)
    }

    fn conclude(&mut self, mut run: Run) {
        let declared = run.template["outputs"].as_object().into_iter().flatten();
        let outputs: Outcome<Map<_, _>> = declared
            .map(|(name, output)| {
                let value = run.context(&self.store, None).evaluate(&output["value"]);
                Ok((name.clone(), template::shown(output, &value.map_err(invalid)?)))
            })
            .collect();
        match outputs {
            _ if !run.errors.is_empty() => {}
            Ok(outputs) => self.store.update(&run.id, |body| {
                body.props().set("outputs", outputs);
                body.props()
                    .set("outputResources", run.made.iter().map(reference).collect::<Value>());
            }),
            Err(error) => run.errors.push(error),
        }
        // Azure passes the provider's error on as text.
        let failure = run.errors.first().map(|cause| {
            let text = json!({"status": "Failed", "error": cause.error()}).to_string();
            Refusal::new(400, "DeploymentFailed", "At least one resource could not be deployed.")
                .detail(json!({"code": "Conflict", "message": text}))
        });
        if let Some(failure) = &failure {
            self.store.update(&run.id, |body| body.props().set("error", failure.error().clone()));
        }
        self.operations.close(&run.operation, Pace { failure, ..run.pace });
    }
}
