//! Scale sets, uniform and flexible.

use serde_json::{Value, json};

use super::{ResourceType, Style, Write, checks, instance_network, machine, membership, scaling};
use crate::exchange::{Outcome, Refusal};
use crate::id::Id;
use crate::index::{Holds, Role};
use crate::json::Json;
use crate::store::{DELETING, Entry, Store};
use crate::throttle::{Access, ComputePolicies, Policy, machine_write};

pub const TYPE: &str = "Microsoft.Compute/virtualMachineScaleSets";
pub const MODEL: &str = "virtualMachineProfile";
pub const HIGH_COST_GETS: Policy =
    Policy::per_minute("HighCostGetVMScaleSetSubscriptionMaximum", 1080, 360);

pub fn is_flexible(body: &Value) -> bool {
    body.prop("orchestrationMode").is("Flexible")
}

pub struct ScaleSet;

impl ResourceType for ScaleSet {
    fn name(&self) -> &'static str {
        TYPE
    }

    fn style(&self) -> Style {
        Style::Compute
    }

    fn policies(&self, access: Access) -> Option<ComputePolicies> {
        Some(match access {
            Access::Create => machine_write(
                "CreateVMScaleSetResource",
                "CreateVMScaleSetSubscriptionMaximum",
                375,
            ),
            Access::Update => machine_write(
                "UpdateVMScaleSetResource",
                "UpdateVMScaleSetSubscriptionMaximum",
                1500,
            ),
            Access::Delete => machine_write(
                "DeleteVMScaleSetResource",
                "DeleteVMScaleSetSubscriptionMaximum",
                525,
            ),
            Access::Get => (
                Some(Policy::per_minute("GetVMScaleSetResource", 36, 12)),
                Policy::per_minute("GetVMScaleSetSubscriptionMaximum", 2400, 800),
            ),
            Access::List => (None, HIGH_COST_GETS),
        })
    }

    fn holds(&self, id: &Id, body: &Value) -> Holds {
        let (mut holds, profile) = (Holds::default(), &body.prop(MODEL)["networkProfile"]);
        machine::hold_pools(&mut holds, Role::ModelMember, id, profile);
        for (_, configuration) in machine::ip_configurations(id, profile) {
            holds.refer(Role::Model, id, configuration.prop("subnet"));
        }
        holds
    }

    fn gather(&self, store: &Store, id: &Id, list: &str) -> Option<Vec<Id>> {
        instance_network::of_set(store, id, list)
    }

    fn accept(&self, write: &Write, body: &mut Value) -> Outcome {
        let id = write.id;
        body.props().copy_from(&write.old_body()["properties"], &["uniqueId", "timeCreated"]);
        match write.old {
            Some(old) if old.state == DELETING => return Err(machine::marked_for_deletion(id)),
            Some(old) if is_flexible(&old.body) != is_flexible(body) => {
                return Err(Refusal::new(
                    409,
                    "PropertyChangeNotAllowed",
                    format!("The orchestration mode of {id} cannot change."),
                ));
            }
            Some(_) => {}
            None => {
                checks::zones(write, body, None)?;
                fill_new(write, body);
            }
        }
        // A flexible set may have no model; it then only groups VMs that are created one by one.
        if !(is_flexible(body) && body.prop(MODEL).is_null()) {
            if body["sku"]["name"].text().is_empty() {
                return Err(Refusal::invalid_parameter(
                    "sku",
                    format!("Scale set {id} has no size."),
                ));
            }
            let model = body.props().slot(MODEL);
            machine::accept_profiles(write, model);
            machine::accept_network_profile(write, model.slot("networkProfile"))?;
        }
        membership::check(write, &self.holds(id, body).links)?;
        scaling::check(write, body)
    }

    fn begun(&self, store: &mut Store, id: &Id, timestamp: &str) {
        scaling::begin(store, id, timestamp);
    }

    fn ended(&self, store: &mut Store, id: &Id, before: Option<&Value>, succeeded: bool) {
        scaling::end(store, id, before, succeeded);
    }

    fn removed(&self, store: &mut Store, entry: &Entry) {
        scaling::remove_all(store, &entry.id);
    }
}

fn fill_new(write: &Write, body: &mut Value) {
    if !body["sku"].is_null() {
        body.fill(&json!({"sku": {"tier": "Standard", "capacity": 0}}));
    }
    let small = body["sku"]["capacity"].as_u64().is_none_or(|capacity| capacity <= 100)
        && !is_flexible(body);
    body.props().fill(&json!({
        "orchestrationMode": "Uniform",
        "singlePlacementGroup": small,
        "upgradePolicy": {"mode": "Manual"},
        "doNotRunExtensionsOnOverprovisionedVMs": false,
        "platformFaultDomainCount": 5,
        "uniqueId": write.store.guid(),
        "timeCreated": write.timestamp,
    }));
}
