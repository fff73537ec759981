//! The instances of a uniform scale set.

use http::Method;
use serde_json::Value;

use super::machine::{self, VIEW};
use super::{ResourceType, Style, Write, machine_disks, membership, scale_set, scaling};
use crate::exchange::{Outcome, Refusal, Request};
use crate::id::Id;
use crate::index::{Holds, Role};
use crate::json::Json;
use crate::reads::not_found;
use crate::store::{DELETING, Entry, Store};
use crate::throttle::{Access, ComputePolicies, Policy, machine_write};

pub const TYPE: &str = "Microsoft.Compute/virtualMachineScaleSets/virtualMachines";
pub const NETWORK: &str = "networkProfileConfiguration";

pub struct ScaleSetInstance;

impl ResourceType for ScaleSetInstance {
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
            Access::Create | Access::Update => machine_write(
                "UpdateVMScaleSetVMResource",
                "UpdateVMScaleSetVMSubscriptionMaximum",
                1500,
            ),
            Access::Delete => machine_write(
                "DeleteVMScaleSetVMResource",
                "DeleteVMScaleSetVMSubscriptionMaximum",
                1500,
            ),
            Access::Get => (
                Some(Policy::per_minute("GetVMScaleSetVMResource", 36, 12)),
                Policy::per_minute("GetVMScaleSetVMSubscriptionMaximum", 6000, 2000),
            ),
            Access::List => (
                Some(Policy::per_minute("HighCostGetVMScaleSetResource", 30, 10)),
                scale_set::HIGH_COST_GETS,
            ),
        })
    }

    fn holds(&self, id: &Id, body: &Value) -> Holds {
        let mut holds = machine::holds(id, body);
        machine::hold_pools(&mut holds, Role::InstanceMember, id, body.prop(NETWORK));
        holds
    }

    fn show(&self, _store: &Store, entry: &Entry, body: &mut Value) {
        machine::show_view(entry, body);
    }

    fn narrow(&self, request: &Request, body: &mut Value) {
        machine::narrow(request, body);
    }

    fn check_path(&self, store: &Store, request: &Request) -> Outcome {
        let path = &request.path;
        let set = store.get(&path.top()).ok_or_else(|| not_found(store, path))?;
        if scale_set::is_flexible(&set.body) {
            return Err(Refusal::new(
                400,
                "BadRequest",
                format!("Scale set {} is flexible: its members are VMs.", set.id),
            ));
        }
        if path.is_resource() && path.name().parse::<u64>().is_err() {
            return Err(Refusal::invalid_parameter(
                "instanceId",
                "The instance ID must be a number.",
            ));
        }
        let active = set.state != DELETING
            && store.get(path).is_some_and(|instance| instance.state != DELETING);
        if matches!(request.method, Method::PUT | Method::PATCH) && !active {
            let message = format!(
                "The provided instanceId {} is not an active Virtual Machine Scale Set VM instanceId.",
                path.name()
            );
            return Err(Refusal::invalid_parameter("instanceIds", message));
        }
        Ok(())
    }

    fn accept(&self, write: &Write, body: &mut Value) -> Outcome {
        let old = write.old_body();
        body.copy_from(old, &["location", "tags", "instanceId", "sku", "zones"]);
        let fixed = [
            "vmId",
            "timeCreated",
            "latestModelApplied",
            "hardwareProfile",
            "osProfile",
            "networkProfile",
            VIEW,
        ];
        body.props().copy_from(&old["properties"], &fixed);
        if body.prop(NETWORK) != old.prop(NETWORK) {
            machine::accept_network_profile(write, body.props().slot(NETWORK))?;
        }
        machine_disks::accept(write, body)?;
        membership::check(write, &self.holds(write.id, body).links)
    }

    /// A changed instance moves its scale set's ETag, but only now.
    fn ended(&self, store: &mut Store, id: &Id, before: Option<&Value>, succeeded: bool) {
        if succeeded {
            machine_disks::settle(store, id);
        }
        if store.get(id).map(|entry| &entry.body) != before {
            store.touch(&id.parent());
        }
    }

    fn removed(&self, store: &mut Store, entry: &Entry) {
        machine_disks::remove_owned(store, &entry.body);
        scaling::retire_number(store, &entry.id);
        scaling::count_out(store, &entry.id.parent());
    }
}
