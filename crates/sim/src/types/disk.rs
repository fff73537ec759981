//! Managed disks and their snapshots.

use serde_json::{Value, json};

use super::{ResourceType, Style, Write, checks};
use crate::exchange::{Outcome, Refusal, Request};
use crate::id::Id;
use crate::index::Role;
use crate::json::Json;
use crate::store::{Entry, SUCCEEDED, Store};
use crate::throttle::{Access, ComputePolicies, Policy};

pub const TYPE: &str = "Microsoft.Compute/disks";
const SNAPSHOT_TYPE: &str = "Microsoft.Compute/snapshots";
const VERSION: &str = "2025-01-02";
pub const SIZE: &str = "diskSizeGB";
const CREATION: &str = "creationData";
const SKUS: [&str; 7] = [
    "Standard_LRS",
    "StandardSSD_LRS",
    "StandardSSD_ZRS",
    "Premium_LRS",
    "Premium_ZRS",
    "PremiumV2_LRS",
    "UltraSSD_LRS",
];

/// Whether the disk's speed is set apart from its size. Such a disk takes no host cache.
pub fn is_tunable(disk: &Value) -> bool {
    ["PremiumV2_LRS", "UltraSSD_LRS"].iter().any(|sku| disk["sku"]["name"].is(sku))
}

pub fn shares(disk: &Value) -> usize {
    disk.prop("maxShares").as_u64().map_or(1, |shares| shares as usize)
}

/// The machines that have the disk, or have not let go of it yet.
pub fn holders<'a>(store: &'a Store, disk: &Id) -> impl Iterator<Item = &'a Id> + use<'a> {
    store.index.referrers(disk, Role::Disk).keys()
}

pub struct Disk;

impl ResourceType for Disk {
    fn name(&self) -> &'static str {
        TYPE
    }

    fn style(&self) -> Style {
        Style::Disk
    }

    fn newest_version(&self) -> &'static str {
        VERSION
    }

    fn policies(&self, access: Access) -> Option<ComputePolicies> {
        Some(policies(access, Policy::per_minute("CreateUpdateDisks3Min", 3000, 1000)))
    }

    fn show(&self, store: &Store, entry: &Entry, body: &mut Value) {
        // A scale set instance goes by its name here, not by its number.
        let by_name =
            |id| Some(format!("{}/{}", Id::collection(id), store.get(id)?.body["name"].text()));
        let holders: Vec<_> = holders(store, &entry.id).filter_map(by_name).collect();
        body.copy_from(&Value::Null, &["managedBy", "managedByExtended"]);
        if let Some(first) = holders.first() {
            body.set("managedBy", first.as_str());
            body.props().set("diskState", "Attached");
            if shares(body) > 1 {
                body.set("managedByExtended", holders);
            }
        } else if entry.provisioned && !body.prop("diskState").is("ActiveSAS") {
            body.props().set("diskState", "Unattached");
        }
    }

    fn narrow(&self, request: &Request, body: &mut Value) {
        narrow(request, body);
    }

    fn accept(&self, write: &Write, body: &mut Value) -> Outcome {
        accept_creation(write, body, &["Empty", "Copy"])?;
        let (id, old, sku) = (write.id, write.old_body(), body["sku"]["name"].text());
        if !sku.is_empty() && !SKUS.contains(&sku) {
            return Err(Refusal::invalid_parameter("sku.name", format!("{id} has no valid SKU.")));
        }
        if sku.ends_with("_ZRS") && !body["zones"].items().is_empty() {
            return Err(bad_request(format!("Disk {id} is zone-redundant, so it takes no zone.")));
        }
        let largest = if is_tunable(body) { 65_536 } else { 32_767 };
        if !(1..=largest).contains(&size(body)) {
            let message = format!("The size of {id} must be from 1 to {largest}.");
            return Err(Refusal::invalid_parameter("disk.diskSizeGB", message));
        }
        if size(body) < size(old) {
            return Err(bad_request(format!("Disk {id} can only grow.")));
        }
        let tuned = ["diskIOPSReadWrite", "diskMBpsReadWrite"]
            .into_iter()
            .find(|key| body.prop(key) != old.prop(key));
        if let Some(key) = tuned.filter(|_| !is_tunable(body)) {
            return Err(Refusal::invalid_parameter(key, format!("The SKU of {id} fixes {key}.")));
        }
        checks::zones(write, body, write.old.map(|old| &old.body))?;
        match holders(write.store, id).next() {
            Some(machine) if body["sku"]["name"] != old["sku"]["name"] => Err(in_use(id, machine)),
            _ => Ok(()),
        }
    }

    fn check_delete(&self, store: &Store, entry: &Entry) -> Outcome {
        holders(store, &entry.id).next().map_or(Ok(()), |machine| Err(in_use(&entry.id, machine)))
    }

    fn ended(&self, store: &mut Store, id: &Id, _before: Option<&Value>, succeeded: bool) {
        if succeeded {
            complete(store, id, &json!({"diskIOPSReadWrite": 500, "diskMBpsReadWrite": 60}));
        }
    }
}

pub struct Snapshot;

impl ResourceType for Snapshot {
    fn name(&self) -> &'static str {
        SNAPSHOT_TYPE
    }

    fn style(&self) -> Style {
        Style::Disk
    }

    fn newest_version(&self) -> &'static str {
        VERSION
    }

    fn policies(&self, access: Access) -> Option<ComputePolicies> {
        Some(policies(access, Policy::per_minute("HighCostSnapshotCreate3Min", 1000, 333)))
    }

    fn narrow(&self, request: &Request, body: &mut Value) {
        narrow(request, body);
    }

    fn accept(&self, write: &Write, body: &mut Value) -> Outcome {
        accept_creation(write, body, &["Copy", "CopyStart"])?;
        if body.prop(CREATION)["createOption"].is("CopyStart") && body.prop("incremental") != true {
            return Err(bad_request(format!("Snapshot {} is not incremental.", write.id)));
        }
        Ok(())
    }

    fn ended(&self, store: &mut Store, id: &Id, _before: Option<&Value>, succeeded: bool) {
        let mut defaults = json!({"incremental": false, "snapshotAccessState": "Available"});
        if store.get(id).is_some_and(|entry| entry.body.prop("incremental") == true) {
            defaults.set("completionPercent", 100.0);
        }
        if succeeded {
            complete(store, id, &defaults);
        }
    }
}

/// Puts in a disk that a machine's write asked for.
pub fn create(store: &mut Store, id: &Id, mut body: Value) {
    body.fill(&json!({"id": id.as_str(), "name": id.name(), "type": TYPE}));
    body.drop_nulls();
    store.insert(id, body, SUCCEEDED);
    Disk.ended(store, id, None, true);
}

fn policies(access: Access, write: Policy) -> ComputePolicies {
    let shared = match access {
        Access::Create | Access::Update => write,
        Access::Delete => Policy::per_minute("DeleteDisks3Min", 3000, 1000),
        Access::Get => Policy::per_minute("LowCostGet3Min", 15_000, 5000),
        Access::List => Policy::per_minute("HighCostGet3Min", 240, 80),
    };
    (None, shared)
}

fn size(body: &Value) -> u64 {
    body.prop(SIZE).as_u64().unwrap_or(0)
}

fn bad_request(message: String) -> Refusal {
    Refusal::new(400, "BadRequest", message)
}

fn unchangeable(id: &Id, field: &str) -> Refusal {
    Refusal::new(409, "PropertyChangeNotAllowed", format!("The {field} of {id} cannot change."))
}

fn in_use(id: &Id, machine: &Id) -> Refusal {
    Refusal::new(409, "OperationNotAllowed", format!("Disk {id} is attached to VM {machine}."))
}

/// Checks where the content comes from, and takes the size from there.
fn accept_creation(write: &Write, body: &mut Value, options: &[&str]) -> Outcome {
    let (id, old, creation) = (write.id, write.old_body(), body.prop(CREATION).clone());
    body.props().copy_from(&old["properties"], &["uniqueId", "timeCreated", "diskSizeBytes"]);
    if write.old.is_some() {
        return if creation == *old.prop(CREATION) {
            Ok(())
        } else {
            Err(unchangeable(id, CREATION))
        };
    }
    let option = &creation["createOption"];
    if !options.iter().any(|known| option.is(known)) {
        let message = format!("The createOption of {id} must be one of {options:?}.");
        return Err(Refusal::invalid_parameter("createOption", message));
    }
    body.props().set("timeCreated", write.timestamp);
    if option.is("Empty") {
        return Ok(());
    }
    let source_id = Id::new(creation["sourceResourceId"].text());
    let source = write.store.get(&source_id).filter(|source| source.kind.style() == Style::Disk);
    let Some(Entry { body: source, provisioned: true, .. }) = source else {
        return Err(Refusal::new(404, "NotFound", format!("Source {source_id} is not found.")));
    };
    if source.prop("completionPercent").as_f64().is_some_and(|percent| percent < 100.0) {
        return Err(Refusal::new(409, "Conflict", format!("Source {source_id} is still copying.")));
    }
    if !option.is("CopyStart") && source["location"] != body["location"] {
        return Err(bad_request(format!("Source {source_id} is in another region than {id}.")));
    }
    body.props().fill(&json!({SIZE: size(source)}));
    if size(body) < size(source) {
        return Err(bad_request(format!("{id} is smaller than its source {source_id}.")));
    }
    if let Some(unique) = source.prop("uniqueId").as_str() {
        body.props().slot(CREATION).set("sourceUniqueId", unique);
    }
    Ok(())
}

/// The reply to a write holds little more than was sent.
fn narrow(request: &Request, body: &mut Value) {
    if let Some(sent) = request.json().ok().filter(|_| !request.is_read()) {
        let shown = std::mem::replace(body.props(), sent["properties"].clone());
        body.props().copy_from(&shown, &["provisioningState", "diskSizeBytes"]);
    }
}

/// Fills in what Azure shows only once the resource is made.
fn complete(store: &mut Store, id: &Id, defaults: &Value) {
    let unique = store.guid();
    store.update(id, |body| {
        body.fill(&json!({"sku": {"name": "Standard_LRS"}, "properties": {
            "encryption": {"type": "EncryptionAtRestWithPlatformKey"},
            "networkAccessPolicy": "AllowAll",
            "publicNetworkAccess": "Enabled",
            "diskState": "Unattached",
            "uniqueId": unique,
        }}));
        body.props().fill(defaults);
        let tier = ["Premium", "Ultra"]
            .into_iter()
            .find(|tier| body["sku"]["name"].text().starts_with(tier));
        body.slot("sku").set("tier", tier.unwrap_or("Standard"));
        let bytes = size(body).saturating_mul(1 << 30);
        body.props().set("diskSizeBytes", bytes);
    });
}
