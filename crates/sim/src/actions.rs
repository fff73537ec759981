//! What a POST does to machines: power changes, eviction, and a scale set's batch delete.

use serde_json::{Value, json};

use crate::Settings;
use crate::azure::Azure;
use crate::exchange::{Outcome, Refusal, Reply, Request};
use crate::id::Id;
use crate::json::Json;
use crate::operations::Work;
use crate::store::{DELETING, FAILED, SUCCEEDED, Store, UPDATING};
use crate::types::{self, scale_set, scaling};

const VIEW: &str = "instanceView";

#[derive(Clone, Copy, PartialEq)]
pub enum Action {
    Delete,
    Power(&'static str),
}

impl Azure {
    /// `None` for a POST that is no such action. `id` exists and is not locked.
    pub fn act_on_machines(&mut self, request: &Request, id: &Id) -> Option<Outcome<Reply>> {
        let is_set = types::of(id).name() == scale_set::TYPE;
        let is_machine = types::of(id).name().ends_with("/virtualMachines");
        let action = match *request.route().last()? {
            _ if !is_set && !is_machine => return None,
            "simulateeviction" if is_machine => {
                return Some(
                    evict(&mut self.store, &self.settings, id).map(|()| Reply::empty(204)),
                );
            }
            "delete" if is_set => Action::Delete,
            "deallocate" => Action::Power("deallocated"),
            "poweroff" => Action::Power("stopped"),
            "start" => Action::Power("running"),
            _ => return None,
        };
        let machines = if is_set { self.chosen(request, id, action) } else { Ok(vec![id.clone()]) };
        Some(machines.map(|machines| self.start_action(request, id, &machines, action)))
    }

    fn chosen(&self, request: &Request, set: &Id, action: Action) -> Outcome<Vec<Id>> {
        let is_dedicated =
            self.store.get(set).is_some_and(|it| !it.body.prop("hostGroup").is_null());
        if is_dedicated && request.query.has("forceDeletion", "true") {
            let message = "Deletion cannot be forced on a dedicated host.";
            return Err(Refusal::new(409, "OperationNotAllowed", message));
        }
        let members = scaling::members(&self.store, set);
        let body = if request.body.is_empty() { Value::Null } else { request.json()? };
        match body["instanceIds"].items() {
            [] if action == Action::Delete => {
                Err(Refusal::invalid_parameter("instanceIds", "No instance is named."))
            }
            [] => Ok(members.iter().map(|member| member.id.clone()).collect()),
            names => (names.iter())
                .map(|name| {
                    let member = members.iter().find(|member| name.is(member.id.name()));
                    member.map(|member| member.id.clone()).ok_or_else(|| {
                        Refusal::invalid_parameter(
                            "instanceIds",
                            format!("{name} is not in {set}."),
                        )
                    })
                })
                .collect(),
        }
    }

    fn start_action(
        &mut self,
        request: &Request,
        id: &Id,
        machines: &[Id],
        action: Action,
    ) -> Reply {
        let pace = self.pace(request, types::of(id).name());
        let region = self.store.get(id).map(|entry| entry.body["location"].text().to_owned());
        let operation = self.start(id, Work::Act(action), pace, &region.unwrap_or_default());
        for machine in machines {
            self.supersede(machine);
            let Some(body) = self.store.get(machine).map(|entry| entry.body.clone()) else {
                continue;
            };
            let state = if action == Action::Delete { DELETING } else { UPDATING };
            self.store.begin(machine, body, state, &operation);
        }
        self.operation_reply(request, 202, &operation)
    }

    pub fn end_action(&mut self, operation: &str, id: &Id, action: Action, succeeded: bool) {
        let store = &mut self.store;
        let machines = scaling::members(store, id).into_iter().chain(store.get(id));
        let own =
            machines.filter(|it| it.pending.as_ref().is_some_and(|it| it.operation == operation));
        for machine in own.map(|entry| entry.id.clone()).collect::<Vec<_>>() {
            // The action may have superseded a write that took the machine out of a pool.
            let before = store.end(&machine, if succeeded { SUCCEEDED } else { FAILED });
            types::tell_changed_targets(store, &self.settings, &machine, before.as_ref());
            match action {
                _ if !succeeded => {}
                Action::Delete => types::remove(store, &self.settings, &machine),
                Action::Power(state) => set_power(store, &machine, state),
            }
        }
    }
}

/// Takes a spot machine's host away, at once.
pub fn evict(store: &mut Store, settings: &Settings, id: &Id) -> Outcome {
    let machine = store.get(id).map_or(&Value::Null, |entry| &entry.body);
    let set =
        store.get(&machine.prop("virtualMachineScaleSet").id().unwrap_or_else(|| id.parent()));
    let profile = set.map_or(&machine["properties"], |set| set.body.prop(scale_set::MODEL));
    if machine.is_null() || !profile["priority"].is("Spot") {
        return Err(Refusal::new(409, "OperationNotAllowed", format!("{id} is no spot machine.")));
    }
    if profile["evictionPolicy"].is("Delete") {
        types::remove(store, settings, id);
    } else {
        set_power(store, id, "deallocated");
    }
    Ok(())
}

fn set_power(store: &mut Store, machine: &Id, state: &str) {
    let status = json!({"code": format!("PowerState/{state}"), "level": "Info", "displayStatus": format!("VM {state}")});
    store.update(machine, |body| body.props().slot(VIEW).set("statuses", json!([status])));
}
