//! The disks of a VM or a scale set instance.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{Write, disk};
use crate::exchange::{Outcome, Refusal};
use crate::id::Id;
use crate::index::{Holds, Role};
use crate::json::Json;
use crate::store::Store;

const STORAGE: &str = "storageProfile";
const DATA_DISKS: [&str; 3] = ["properties", STORAGE, "dataDisks"];
const MANAGED: &str = "managedDisk";
/// From this size in GiB on, a disk takes no host cache.
const UNCACHED_SIZE: u64 = 4096;

fn data_disks(machine: &Value) -> &[Value] {
    machine.prop(STORAGE)["dataDisks"].items()
}

fn entries(machine: &Value) -> impl Iterator<Item = &Value> {
    std::iter::once(&machine.prop(STORAGE)["osDisk"]).chain(data_disks(machine))
}

/// The managed disk or the blob that an entry names.
fn backing(entry: &Value) -> Option<Id> {
    entry[MANAGED].id().or_else(|| entry["vhd"]["uri"].as_str().map(Id::new))
}

pub fn hold(holds: &mut Holds, id: &Id, machine: &Value) {
    entries(machine).filter_map(backing).for_each(|disk| holds.link(Role::Disk, id, disk));
}

/// Checks the list of data disks, and fills in its new entries.
pub fn accept(write: &Write, machine: &mut Value) -> Outcome {
    let (id, before) = (write.id, data_disks(write.old_body()));
    if data_disks(machine) == before {
        return Ok(());
    }
    let (mut luns, mut disks) = (BTreeSet::new(), BTreeSet::new());
    for entry in data_disks(machine) {
        if !entry["lun"].as_u64().is_some_and(|lun| lun < 64 && luns.insert(lun)) {
            let message = format!("Each data disk of {id} needs a LUN of its own, from 0 to 63.");
            return Err(Refusal::invalid_parameter("dataDisk.lun", message));
        }
        let Some(disk) = backing(entry) else {
            if entry["createOption"].is("Attach") {
                let message = format!("A data disk of {id} names nothing to attach.");
                return Err(Refusal::invalid_parameter("dataDisk.managedDisk.id", message));
            }
            continue;
        };
        if !disks.insert(disk.clone()) {
            return Err(Refusal::invalid_parameter("dataDisks", format!("{disk} occurs twice.")));
        }
        let old = before.iter().find(|old| backing(old).as_ref() == Some(&disk));
        check_entry(write, machine, entry, &disk, old)?;
    }
    check_count(write, machine)?;
    let is_flexible = machine.prop("virtualMachineScaleSet").id().is_some();
    let deletes = is_flexible && write.settings.flexible_sets_delete_disks;
    for entry in machine.items_at(&DATA_DISKS) {
        let disk = entry[MANAGED].id().and_then(|disk| write.store.get(&disk));
        // A shared disk cannot have `Delete`.
        let is_owned = deletes && disk.is_some_and(|disk| disk::shares(&disk.body) == 1);
        let option = if is_owned { "Delete" } else { "Detach" };
        entry.fill(&json!({"caching": "None", "deleteOption": option, "toBeDetached": false}));
        if let Some(disk) = disk {
            entry.fill(&json!({"name": disk.id.name()}));
            entry.copy_from(&disk.body["properties"], &[disk::SIZE]);
        }
    }
    Ok(())
}

/// A disk that is leaving still takes its place.
fn check_count(write: &Write, machine: &Value) -> Outcome {
    let name = &machine.prop("hardwareProfile")["vmSize"];
    let size = write.settings.sizes.iter().find(|size| name.is(&size.name));
    match size.filter(|size| data_disks(machine).len() > size.data_disks) {
        None => Ok(()),
        Some(size) => Err(Refusal::new(
            409,
            "OperationNotAllowed",
            format!("VM {} takes at most {} data disks.", write.id, size.data_disks),
        )),
    }
}

fn check_entry(
    write: &Write,
    machine: &Value,
    entry: &Value,
    disk: &Id,
    old: Option<&Value>,
) -> Outcome {
    let refuse = |status, code, why: &str| {
        Err(Refusal::new(status, code, format!("Disk {disk} of VM {} {why}.", write.id)))
    };
    let (is_managed, is_leaving) = (entry[MANAGED].id().is_some(), entry["toBeDetached"] == true);
    let found = write.store.get(disk).filter(|found| found.kind.name() == disk::TYPE);
    match old {
        _ if is_managed && !found.is_some_and(|found| found.provisioned) => {
            return refuse(404, "NotFound", "is not found");
        }
        _ if entry.get("detachOption").is_some() && !(is_managed && is_leaving) => {
            return refuse(400, "InvalidParameter", "cannot be detached by force");
        }
        Some(old) if old["lun"] != entry["lun"] => {
            return refuse(409, "PropertyChangeNotAllowed", "cannot change its LUN");
        }
        Some(old) if old["toBeDetached"] == true && !is_leaving => {
            return refuse(409, "AttachDiskWhileBeingDetached", "is being detached");
        }
        Some(_) => return Ok(()),
        None => {}
    }
    let os_disk = &machine.prop(STORAGE)["osDisk"];
    if !os_disk[if is_managed { "vhd" } else { MANAGED }].is_null() {
        return refuse(409, "OperationNotAllowed", "would mix managed disks and blobs");
    }
    let others = disk::holders(write.store, disk).filter(|holder| *holder != write.id).count();
    let Some(found) = found.map(|found| &found.body) else {
        return if others > 0 {
            refuse(409, "AcquireDiskLeaseFailed", "is leased")
        } else {
            Ok(())
        };
    };
    if others >= disk::shares(found) {
        return refuse(409, "ConflictingUserInput", "is attached to another VM");
    }
    let is_zonal = !found["zones"].items().is_empty();
    if found["location"] != machine["location"] || (is_zonal && found["zones"] != machine["zones"])
    {
        return refuse(400, "BadRequest", "is in another region or zone");
    }
    let is_large = found.prop(disk::SIZE).as_u64().is_some_and(|size| size >= UNCACHED_SIZE);
    let is_cached = !entry["caching"].is_null() && !entry["caching"].is("None");
    if is_cached && (is_large || disk::is_tunable(found) || disk::shares(found) > 1) {
        return refuse(400, "InvalidParameter", "takes no host cache");
    }
    Ok(())
}

/// After a write that succeeded: drops the entries that were leaving, and makes the disks that were asked for.
pub fn settle(store: &mut Store, id: &Id) {
    let Some(mut machine) = store.get(id).map(|entry| entry.body.clone()) else { return };
    if data_disks(&machine).iter().any(|entry| entry["toBeDetached"] == true) {
        let staying = data_disks(&machine).iter().filter(|entry| entry["toBeDetached"] != true);
        let staying: Value = staying.cloned().collect();
        machine.props().slot(STORAGE).set("dataDisks", staying);
    }
    // An instance's own disks are not resources of the group.
    if *id == id.top() {
        let place = json!({"location": machine["location"], "zones": machine["zones"]});
        if let Some(os_disk) = machine.pointer_mut("/properties/storageProfile/osDisk")
            && !os_disk[MANAGED].is_null()
        {
            make(store, id, &place, os_disk);
        }
        machine.items_at(&DATA_DISKS).iter_mut().for_each(|entry| make(store, id, &place, entry));
    }
    store.amend(id, machine);
}

fn make(store: &mut Store, vm: &Id, place: &Value, entry: &mut Value) {
    if backing(entry).is_some() {
        return;
    }
    let generated = format!("{}_disk{}", vm.name(), entry["lun"].as_u64().unwrap_or_default());
    entry.fill(&json!({"name": generated}));
    let id = vm.group().child("providers", disk::TYPE).join(entry["name"].text());
    if store.get(&id).is_none() {
        let mut body = json!({"sku": {"name": entry[MANAGED]["storageAccountType"]}, "properties": {
            "osType": entry["osType"],
            "creationData": {"createOption": entry["createOption"]},
            disk::SIZE: entry[disk::SIZE],
        }});
        body.fill(place);
        disk::create(store, &id, body);
    }
    entry.slot(MANAGED).set("id", id.as_str());
}

/// Removes the managed disks that are set to go with their machine.
pub fn remove_owned(store: &mut Store, machine: &Value) {
    let owned = entries(machine).filter(|entry| entry["deleteOption"].is("Delete"));
    for disk in owned.filter_map(|entry| entry[MANAGED].id()) {
        store.remove(&disk);
    }
}
