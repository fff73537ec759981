//! Virtual machines: alone, in an availability set, or in a flexible scale set.

use serde_json::{Value, json};

use super::machine::{self, VIEW};
use super::{
    Change, EtagMoves, Form, ResourceType, Style, Write, availability_set, interface,
    machine_disks, scale_set, scaling,
};
use crate::exchange::{Outcome, Refusal, Request, refuse};
use crate::id::Id;
use crate::index::{Holds, Role};
use crate::json::Json;
use crate::store::{DELETING, Entry, Store};
use crate::throttle::{Access, ComputePolicies, Policy, machine_write};

pub const TYPE: &str = "Microsoft.Compute/virtualMachines";
const SETS: [(&str, &str); 2] =
    [("availabilitySet", availability_set::TYPE), ("virtualMachineScaleSet", scale_set::TYPE)];

pub struct VirtualMachine;

impl ResourceType for VirtualMachine {
    fn name(&self) -> &'static str {
        TYPE
    }

    fn style(&self) -> Style {
        Style::Compute
    }

    fn views(&self) -> &'static [&'static str] {
        &[VIEW]
    }

    fn policies(&self, access: Access) -> Option<ComputePolicies> {
        Some(match access {
            Access::Create => machine_write("PutVMResource", "PutVMSubscriptionMaximum", 1500),
            Access::Update => {
                machine_write("UpdateVMResource", "UpdateVMSubscriptionMaximum", 1500)
            }
            Access::Delete => {
                machine_write("DeleteVMResource", "DeleteVMSubscriptionMaximum", 1500)
            }
            Access::Get => (
                Some(Policy::per_minute("LowCostGetResource", 36, 12)),
                Policy::per_minute("LowCostGetSubscriptionMaximum", 24_000, 8000),
            ),
            Access::List => (None, Policy::per_minute("HighCostGetSubscriptionMaximum", 900, 300)),
        })
    }

    fn holds(&self, id: &Id, body: &Value) -> Holds {
        let mut holds = machine::holds(id, body);
        SETS.iter().for_each(|(field, _)| holds.refer(Role::Machine, id, body.prop(field)));
        holds
    }

    fn show(&self, _store: &Store, entry: &Entry, body: &mut Value) {
        machine::show_view(entry, body);
    }

    fn narrow(&self, request: &Request, body: &mut Value) {
        let subscription_wide = request.route().get(2) == Some(&"providers");
        if subscription_wide && request.query.has("statusOnly", "true") {
            let properties = body.props().take();
            body.props().copy_from(&properties, &["vmId", "provisioningState", VIEW]);
        } else {
            machine::narrow(request, body);
        }
    }

    fn select(&self, store: &Store, request: &Request, mut ids: Vec<Id>) -> Outcome<Vec<Id>> {
        let Some(filter) = request.query.get("$filter") else {
            if request.query.has("$expand", VIEW) && !ids.is_empty() {
                return Err(Refusal::new(
                    400,
                    "BadRequest",
                    "A list shows instance views only with a scale set filter.",
                ));
            }
            return Ok(ids);
        };
        let filter = filter.replace('\'', "").to_ascii_lowercase();
        let Some(set) = filter.strip_prefix("virtualmachinescaleset/id eq ") else {
            return Err(Refusal::invalid_parameter(
                "$filter",
                "The only filter is 'virtualMachineScaleSet/id' eq 'ID'.",
            ));
        };
        let members = store.index.referrers(&Id::new(set.trim()), Role::Machine);
        ids.retain(|id| members.contains_key(id));
        Ok(ids)
    }

    fn accept(&self, write: &Write, body: &mut Value) -> Outcome {
        let (id, old) = (write.id, &write.old_body()["properties"]);
        if write.old.is_some_and(|old| old.state == DELETING) {
            return Err(machine::marked_for_deletion(id));
        }
        if body.prop("hardwareProfile")["vmSize"].text().is_empty() {
            return Err(Refusal::invalid_parameter("vmSize", format!("VM {id} has no size.")));
        }
        check_nics(write, body)?;
        for (field, type_name) in SETS {
            let set = body.prop(field).id();
            if write.old.is_some() && set != old[field].id() {
                return Err(Refusal::new(
                    409,
                    "PropertyChangeNotAllowed",
                    format!("The {field} of {id} cannot change."),
                ));
            }
            set.filter(|_| write.old.is_none())
                .map(|set| write.resolve(id, &set, type_name))
                .transpose()?;
        }
        if body["identity"]["type"].is("None") {
            body.unset("identity");
        }
        body.props().copy_from(old, &["vmId", "timeCreated", VIEW]);
        machine::accept_profiles(write, body.props());
        if write.old.is_none() {
            super::capacity::check_quota(write.store, write.settings, id, 1)?;
            body.props().fill(&json!({
                "vmId": write.store.guid(),
                "osProfile": {"computerName": id.name()},
                "storageProfile": {"osDisk": {"name": format!("{}_OsDisk", id.name()), "deleteOption": "Detach"}, "dataDisks": []},
            }));
            let view = machine::running(body.prop("osProfile")["computerName"].text(), 0);
            body.props().set(VIEW, view);
        }
        machine_disks::accept(write, body)
    }

    fn ended(&self, store: &mut Store, id: &Id, _before: Option<&Value>, succeeded: bool) {
        if succeeded {
            machine_disks::settle(store, id);
            crate::blobs::make_os_disk(store, id);
        }
    }

    fn form(&self, _write: &Write, _body: &Value, change: Change) -> Form {
        if change == Change::Nothing { Form::Unannounced } else { Form::Operation }
    }

    fn moves_etag(&self, change: Change) -> EtagMoves {
        EtagMoves { at_start: change != Change::Create, at_end: change != Change::Nothing }
    }

    fn removed(&self, store: &mut Store, entry: &Entry) {
        scaling::remove_owned_nics(store, &entry.body);
        machine_disks::remove_owned(store, &entry.body);
        if let Some(set) = entry.body.prop("virtualMachineScaleSet").id() {
            scaling::count_out(store, &set);
        }
    }
}

fn check_nics(write: &Write, body: &Value) -> Outcome {
    let (id, nics) = (write.id, body.prop("networkProfile")["networkInterfaces"].ids());
    if nics.is_empty() {
        return Err(Refusal::invalid_parameter("networkProfile", format!("VM {id} has no NIC.")));
    }
    for nic in &nics {
        write.resolve(id, nic, interface::TYPE)?;
        if let Some(other) =
            write.store.index.referrers(nic, Role::Machine).keys().find(|other| *other != id)
        {
            refuse!("NicInUse", "NIC {nic} is used by {other}.");
        }
    }
    Ok(())
}
