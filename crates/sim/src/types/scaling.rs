//! Making and removing the machines of a scale set when its capacity changes.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::scale_set::{self, MODEL};
use super::{
    Write, addresses, interface, machine, machine_disks, membership, public_ip, scale_set_instance,
    virtual_machine,
};
use crate::cluster::computer_name;
use crate::exchange::{Outcome, Refusal, refuse};
use crate::id::Id;
use crate::index::Role;
use crate::json::{Json, reference};
use crate::store::{CREATING, DELETING, Entry, FAILED, Pending, SUCCEEDED, Store};

const INSTANCES: &str = "virtualMachines";

fn capacity(set: &Value) -> Option<usize> {
    set["sku"]["capacity"].as_u64().and_then(|capacity| capacity.try_into().ok())
}

/// A set's machines, oldest first.
pub fn members<'a>(store: &'a Store, set: &Id) -> Vec<&'a Entry> {
    let ids =
        store.list(&set.join(INSTANCES)).chain(store.index.referrers(set, Role::Machine).keys());
    let mut members: Vec<_> = ids.filter_map(|id| store.get(id)).collect();
    members.sort_by_key(|member| {
        let host = member.body.prop("osProfile")["computerName"].text();
        (
            member.id.name().parse::<u64>().ok(),
            member.body.prop("timeCreated").text(),
            host.len(),
            host,
        )
    });
    members
}

fn staying(store: &Store, set: &Id) -> Vec<Id> {
    members(store, set)
        .iter()
        .filter(|member| member.state != DELETING)
        .map(|member| member.id.clone())
        .collect()
}

/// Checks that a new capacity can be met in full.
pub fn check(write: &Write, set: &Value) -> Outcome {
    if set["sku"]["capacity"] == write.old_body()["sku"]["capacity"] {
        return Ok(());
    }
    let one_group = set.prop("singlePlacementGroup") == true;
    let limit =
        if set.prop(MODEL).is_null() { 0 } else { write.settings.limits.scale_set_instances };
    let limit = if one_group { limit.min(100) } else { limit };
    let Some(wanted) = capacity(set).filter(|wanted| *wanted <= limit) else {
        return Err(Refusal::invalid_parameter(
            "sku.capacity",
            format!("The capacity of {} must be from 0 to {limit}.", write.id),
        ));
    };
    let added = wanted.saturating_sub(staying(write.store, write.id).len());
    super::capacity::check_quota(write.store, write.settings, write.id, added)?;
    let mut needs = BTreeMap::<_, usize>::new();
    for (_, configuration) in
        machine::ip_configurations(write.id, &set.prop(MODEL)["networkProfile"])
    {
        let subnet = Id::new(configuration.prop("subnet")["id"].text());
        *needs.entry((subnet, addresses::is_ipv6(configuration))).or_default() += added;
    }
    for ((subnet, ipv6), needed) in needs {
        if addresses::free_in_subnet(write.store, &subnet, ipv6).take(needed).count() < needed {
            refuse!(
                "SubnetIsFull",
                "Subnet {subnet} does not have the {needed} free addresses that {} needs.",
                write.id
            );
        }
    }
    Ok(())
}

/// New machines appear as `Creating` and surplus ones turn `Deleting`, until the set's operation ends.
pub fn begin(store: &mut Store, id: &Id, timestamp: &str) {
    let Some(Entry { body, pending: Some(Pending { before, .. }), .. }) = store.get(id) else {
        return;
    };
    let before = before.as_ref().and_then(|(before, _)| capacity(before));
    let Some(wanted) = capacity(body).filter(|wanted| Some(*wanted) != before) else { return };
    let (set, present) = (body.clone(), staying(store, id));
    present.iter().skip(wanted).for_each(|surplus| store.set_state(surplus, DELETING));

    let numbers =
        members(store, id).into_iter().filter_map(|member| member.id.name().parse::<u64>().ok());
    let first = numbers
        .map(|number| number.saturating_add(1))
        .chain(store.next_instance.get(id).copied())
        .max()
        .unwrap_or(0);
    for number in (first..u64::MAX).take(wanted.saturating_sub(present.len())) {
        create(store, id, &set, number, timestamp);
        store.next_instance.insert(id.clone(), number + 1);
    }
}

pub fn end(store: &mut Store, id: &Id, before: Option<&Value>, succeeded: bool) {
    if store.get(id).and_then(|set| capacity(&set.body)) == before.and_then(capacity) {
        return;
    }
    let waiting = members(store, id).into_iter().filter(|member| member.pending.is_none());
    for (member, state) in
        waiting.map(|member| (member.id.clone(), member.state.clone())).collect::<Vec<_>>()
    {
        match state.as_str() {
            CREATING | DELETING if !succeeded => store.set_state(&member, FAILED),
            CREATING => store.set_state(&member, SUCCEEDED),
            DELETING => remove(store, &member),
            _ => {}
        }
    }
}

fn remove(store: &mut Store, member: &Id) {
    retire_number(store, member);
    if let Some(entry) = store.remove(member) {
        remove_owned_nics(store, &entry.body);
        machine_disks::remove_owned(store, &entry.body);
    }
}

pub fn remove_all(store: &mut Store, set: &Id) {
    let members: Vec<_> = members(store, set).iter().map(|member| member.id.clone()).collect();
    members.iter().for_each(|member| remove(store, member));
    store.next_instance.remove(set);
}

/// Removes the NICs that are set to go with their VM.
pub fn remove_owned_nics(store: &mut Store, vm: &Value) {
    let nics = vm.prop("networkProfile")["networkInterfaces"].items().iter();
    for nic in nics.filter(|nic| nic.prop("deleteOption").is("Delete")).filter_map(Json::id) {
        store.remove(&nic);
    }
}

pub fn retire_number(store: &mut Store, instance: &Id) {
    if let Ok(number) = instance.name().parse::<u64>() {
        let next = store.next_instance.entry(instance.parent()).or_default();
        *next = number.saturating_add(1).max(*next);
    }
}

/// Lowers the capacity for a machine that was deleted by itself.
pub fn count_out(store: &mut Store, set: &Id) {
    let lower = |body: &mut Value| {
        if let Some(capacity) = capacity(body) {
            body.slot("sku").set("capacity", capacity.saturating_sub(1));
        }
    };
    if store.get(set).is_some_and(|set| capacity(&set.body).is_some()) {
        store.update(set, lower);
        // Or a running write would seem to change the capacity, and one that supersedes it would not.
        store.replaced_body(set).into_iter().for_each(lower);
    }
}

fn create(store: &mut Store, set_id: &Id, set: &Value, number: u64, timestamp: &str) {
    let (model, flexible, guid) = (set.prop(MODEL), scale_set::is_flexible(set), store.guid());
    let host = computer_name(
        model["osProfile"]["computerNamePrefix"].as_str().unwrap_or(set_id.name()),
        number,
    );
    let name = format!(
        "{}_{}",
        set_id.name(),
        if flexible { guid[..8].to_owned() } else { number.to_string() }
    );
    let id = match flexible {
        true => set_id.group().child("providers", virtual_machine::TYPE).join(&name),
        false => set_id.child(INSTANCES, &number.to_string()),
    };

    let mut nics = Vec::new();
    for configuration in model["networkProfile"][machine::NICS].items() {
        let nic_name = configuration["name"].text();
        let nic = match flexible {
            true => set_id
                .group()
                .child("providers", interface::TYPE)
                .join(&format!("{name}-{nic_name}")),
            false => id.child("networkInterfaces", nic_name),
        };
        create_nic(store, &nic, configuration, &set["location"]);
        let mut link = reference(&nic);
        if flexible {
            link.set(
                "properties",
                json!({"primary": configuration.prop("primary") == true, "deleteOption": "Delete"}),
            );
        }
        nics.push(link);
    }

    let mut body = json!({"id": id.as_str(), "name": name, "type": id.type_name(), "location": set["location"]});
    body.copy_from(set, if flexible { &["tags", "extendedLocation"] } else { &["tags"] });
    body.props().copy_from(model, &["osProfile", "storageProfile"]);
    body.props().slot("osProfile").unset("computerNamePrefix");
    body.props().fill(&json!({
        "vmId": guid,
        "timeCreated": timestamp,
        "hardwareProfile": {"vmSize": set["sku"]["name"]},
        "osProfile": {"computerName": host},
        "storageProfile": {"osDisk": {"osType": "Linux", "name": format!("{name}_OsDisk")}, "dataDisks": []},
        "networkProfile": {"networkInterfaces": nics},
        machine::VIEW: machine::running(&host, number % 3),
    }));
    let zones = set["zones"].items();
    if let Some(zone) = (number as usize).checked_rem(zones.len()).and_then(|at| zones.get(at)) {
        body.set("zones", json!([zone]));
    }
    body.fill(&match flexible {
        true => json!({"properties": {"virtualMachineScaleSet": reference(set_id)}}),
        false => json!({
            "instanceId": number.to_string(),
            "sku": {"name": set["sku"]["name"], "tier": "Standard"},
            "properties": {
                "latestModelApplied": true,
                "modelDefinitionApplied": "VirtualMachineScaleSet",
                scale_set_instance::NETWORK: model["networkProfile"],
            },
        }),
    });
    store.insert(&id, body, CREATING);
}

fn create_nic(store: &mut Store, id: &Id, model: &Value, location: &Value) {
    let standalone = *id == id.top();
    let body = json!({"id": id.as_str(), "name": id.name(), "type": id.type_name(), "location": location, "properties": {
        "primary": model.prop("primary") == true,
        "macAddress": interface::mac_address(store),
    }});
    store.insert(id, body, SUCCEEDED);
    let wanted = model.prop(interface::CONFIGURATIONS).items();
    for model in wanted {
        let (name, ipv6) = (model["name"].text(), addresses::is_ipv6(model));
        let configuration_id = id.child(interface::CONFIGURATIONS, name);
        let address = model
            .prop("subnet")
            .id()
            .and_then(|subnet| addresses::free_in_subnet(store, &subnet, ipv6).next());
        let mut configuration = json!({"id": configuration_id.as_str(), "name": name, "properties": {
            "primary": wanted.len() == 1 || model.prop("primary") == true,
            "privateIPAddress": address,
            "privateIPAllocationMethod": "Dynamic",
        }});
        configuration
            .props()
            .copy_from(&model["properties"], &["subnet", "privateIPAddressVersion"]);
        if standalone {
            configuration.props().copy_from(&model["properties"], &[membership::FIELD]);
        } else if let Some(ip_name) = model.prop("publicIPAddressConfiguration")["name"].as_str() {
            let ip = configuration_id.child("publicIPAddresses", ip_name);
            let body = json!({"id": ip.as_str(), "name": ip_name, "type": ip.type_name(), "properties": {
                "ipAddress": public_ip::next_address(store, ipv6),
                "publicIPAddressVersion": if ipv6 { "IPv6" } else { "IPv4" },
                "publicIPAllocationMethod": "Dynamic",
            }});
            store.insert(&ip, body, SUCCEEDED);
            configuration.props().set("publicIPAddress", reference(&ip));
        }
        // Stored one by one, so that the next configuration sees this address as taken.
        store.update(id, |body| {
            super::replace_child(body, interface::CONFIGURATIONS, name, Some(configuration))
        });
    }
}
