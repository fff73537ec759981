//! What VMs, scale sets and scale set instances share.

use serde_json::{Value, json};

use super::{Write, addresses, machine_disks, membership};
use crate::exchange::{Outcome, Refusal, Request};
use crate::id::Id;
use crate::index::{Holds, Role};
use crate::json::Json;
use crate::store::{CREATING, Entry};

pub const VIEW: &str = "instanceView";
pub const NICS: &str = "networkInterfaceConfigurations";

pub fn marked_for_deletion(id: &Id) -> Refusal {
    Refusal::new(409, "OperationNotAllowed", format!("Resource {id} is marked for deletion."))
}

/// A machine's NICs, disks, names and share of the quota.
pub fn holds(id: &Id, body: &Value) -> Holds {
    let mut holds = Holds::default();
    holds.refer(Role::Machine, id, &body.prop("networkProfile")["networkInterfaces"]);
    holds.link(Role::Machine, id, id.subscription());
    machine_disks::hold(&mut holds, id, body);
    for name in [&body["name"], &body.prop("osProfile")["computerName"]]
        .into_iter()
        .filter_map(Value::as_str)
    {
        holds.link(Role::HostName, id, Id::new(name));
    }
    holds
}

/// The IP configurations of a model's or an instance's network profile, with the IDs they have on a NIC under `id`.
pub fn ip_configurations<'a>(
    id: &'a Id,
    profile: &'a Value,
) -> impl Iterator<Item = (Id, &'a Value)> {
    profile[NICS].items().iter().flat_map(move |nic| {
        let nic_id = id.child("networkInterfaces", nic["name"].text());
        let configurations = nic.prop("ipConfigurations").items().iter();
        configurations.map(move |configuration| {
            (nic_id.child("ipConfigurations", configuration["name"].text()), configuration)
        })
    })
}

pub fn hold_pools(holds: &mut Holds, role: Role, id: &Id, profile: &Value) {
    for (id, configuration) in ip_configurations(id, profile) {
        holds.refer(role, &id, configuration.prop(membership::FIELD));
    }
}

/// Checks and fills in the network profile of a model or an instance.
pub fn accept_network_profile(write: &Write, profile: &mut Value) -> Outcome {
    let invalid = |why: &str| {
        Err(Refusal::invalid_parameter(NICS, format!("The network profile of {} {why}.", write.id)))
    };
    let has_one_primary = |list: &[Value]| {
        list.len() == 1 || list.iter().filter(|item| item.prop("primary") == true).count() == 1
    };
    let is_named = |item: &Value| super::checks::name(item["name"].text(), 80).is_ok();
    let nics = profile.items_at(&[NICS]);
    if !has_one_primary(nics) || !nics.iter().all(is_named) {
        return invalid("needs named NICs, one of them primary");
    }
    for nic in nics {
        if write.fills_details() {
            nic.props().fill(&json!({
                "enableAcceleratedNetworking": false,
                "disableTcpStateTracking": false,
                "enableIPForwarding": false,
                "dnsSettings": {"dnsServers": []},
            }));
        }
        let configurations = nic.items_at(&["properties", "ipConfigurations"]);
        if !has_one_primary(configurations) || !configurations.iter().all(is_named) {
            return invalid("needs named IP configurations on each NIC, one of them primary");
        }
        for configuration in configurations {
            configuration.props().fill(&json!({"privateIPAddressVersion": "IPv4"}));
            configuration.props().shrink(&["subnet", membership::FIELD]);
            write.resolve(
                write.id,
                &Id::new(configuration.prop("subnet")["id"].text()),
                addresses::SUBNET_TYPE,
            )?;
        }
    }
    Ok(())
}

/// Fills in the OS and storage profiles of a VM or a model, and drops the password, which is never returned.
pub fn accept_profiles(write: &Write, profiles: &mut Value) {
    if let Some(os) = profiles.get_mut("osProfile") {
        os.unset("adminPassword");
    }
    if write.fills_details() {
        let windows = profiles["storageProfile"]["imageReference"]["offer"]
            .text()
            .to_lowercase()
            .contains("windows");
        profiles.fill(&json!({
            "osProfile": {"secrets": [], "allowExtensionOperations": true, "requireGuestProvisionSignal": true},
            "storageProfile": {"osDisk": {
                "osType": if windows { "Windows" } else { "Linux" },
                "createOption": "FromImage",
                "caching": "None",
                "diskSizeGB": if windows { 127 } else { 30 },
            }},
            "timeCreated": write.timestamp,
        }));
        let os_disk = profiles.slot("storageProfile").slot("osDisk");
        if os_disk["vhd"].is_null() {
            os_disk.fill(&json!({"managedDisk": {"storageAccountType": "Premium_LRS"}}));
        }
    }
}

/// The instance view of a machine that was just made.
pub fn running(computer_name: &str, fault_domain: u64) -> Value {
    json!({
        "computerName": computer_name,
        "platformFaultDomain": fault_domain,
        "platformUpdateDomain": 0,
        "statuses": [{"code": "PowerState/running", "level": "Info", "displayStatus": "VM running"}],
    })
}

/// Makes the instance view agree with the provisioning state.
pub fn show_view(entry: &Entry, body: &mut Value) {
    const PREFIX: &str = "ProvisioningState/";
    let state = body.prop("provisioningState").text().to_ascii_lowercase();
    let code = format!("{PREFIX}{state}");
    let view = body.props().slot(VIEW);
    // A failure's own code follows the state.
    if view["statuses"][0]["code"].text().starts_with(&code) {
        return;
    }
    let level = if state == "failed" { "Error" } else { "Info" };
    let provisioning =
        json!({"code": code, "level": level, "displayStatus": format!("Provisioning {state}")});
    // A machine has no power state until it exists.
    let others = view["statuses"]
        .items()
        .iter()
        .filter(|status| entry.state != CREATING && !status["code"].text().starts_with(PREFIX));
    let statuses: Value = [provisioning].into_iter().chain(others.cloned()).collect();
    view.set("statuses", statuses);
}

pub fn narrow(request: &Request, body: &mut Value) {
    if !request.query.has("$expand", VIEW) {
        body.props().unset(VIEW);
    }
}
