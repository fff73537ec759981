//! The deployment behind a [`crate::cluster::Cluster`]'s agent pools, in the manner of AKS Engine.

use serde_json::{Value, json};

use crate::blobs;
use crate::cluster::{GROUP, LOCATION, OsDisks, SIZE, SUBSCRIPTION, compute_id, network_id};
use crate::id::Id;
use crate::json::Json;
use crate::types::{deployment, storage_account};

pub const DEPLOYMENT: &str = "cluster";
const ACCOUNT: &str = "osdisks";

pub struct Pool<'a> {
    pub name: &'a str,
    pub size: usize,
    pub disks: OsDisks,
    pub is_dual_stack: bool,
}

pub fn name_prefix(pool: &str) -> String {
    format!("k8s-{pool}-11290731-")
}

fn id(type_name: &str, name: &str) -> String {
    format!("/subscriptions/{SUBSCRIPTION}/resourceGroups/{GROUP}/providers/{type_name}/{name}")
}

/// Makes `vm` a member of the pool, and returns the disk or the blob that it starts from.
pub fn enrol(vm: &mut Value, pool: &str, disks: OsDisks) -> Value {
    let name = format!("{}-osdisk", vm["name"].text());
    vm.set("tags", json!({"poolName": pool}));
    let os_disk = vm.props().slot("storageProfile").slot("osDisk");
    os_disk.set("name", name.as_str());
    os_disk.set("diskSizeGB", 30);
    match disks {
        OsDisks::Managed => {
            let id = compute_id(&format!("disks/{name}"));
            os_disk.set("managedDisk", json!({"id": id, "storageAccountType": "Premium_LRS"}));
            json!({"id": id, "location": LOCATION, "properties": {"diskSizeGB": 30}})
        }
        OsDisks::Blobs => {
            let account = Id::new(&id(storage_account::TYPE, ACCOUNT));
            let blob = blobs::resource(&account, &format!("vhds/{name}.vhd"));
            os_disk.set("vhd", json!({"uri": blob.prop("uri")}));
            blob
        }
    }
}

/// The ended deployment, and the storage account if a pool needs one.
pub fn resources(pools: &[Pool]) -> Vec<Value> {
    let properties = json!({"template": template(pools), "timestamp": "2020-01-01T00:00:00Z"});
    let mut resources =
        vec![json!({"id": id(deployment::TYPE, DEPLOYMENT), "properties": properties})];
    if pools.iter().any(|pool| pool.disks == OsDisks::Blobs) {
        resources.push(json!({"id": id(storage_account::TYPE, ACCOUNT), "location": LOCATION}));
    }
    resources
}

pub fn parameters(pools: &[Pool]) -> Value {
    let counts = pools
        .iter()
        .map(|pool| (format!("{}Count", pool.name), json!({"value": pool.size.max(1)})));
    counts.chain([("servicePrincipalClientSecret".into(), json!({"value": "secret"}))]).collect()
}

fn template(pools: &[Pool]) -> Value {
    let mut parameters = json!({"servicePrincipalClientSecret": {"type": "securestring"}});
    let mut resources = vec![
        json!({"type": "Microsoft.Network/networkSecurityGroups", "name": "nsg", "location": LOCATION}),
        json!({"type": "Microsoft.Network/routeTables", "name": "routes", "location": LOCATION}),
    ];
    for pool in pools {
        parameters.set(&format!("{}Count", pool.name), json!({"type": "int", "minValue": 1}));
        parameters.set(&format!("{}Offset", pool.name), json!({"type": "int", "defaultValue": 0}));
        resources.extend(loops(pool));
    }
    let variables =
        json!({"nsgID": "[resourceId('Microsoft.Network/networkSecurityGroups', 'nsg')]"});
    json!({"parameters": parameters, "variables": variables, "resources": resources})
}

fn loops(Pool { name: pool, disks, is_dual_stack, .. }: &Pool) -> [Value; 2] {
    let vm = format!("'{}', copyIndex(parameters('{pool}Offset'))", name_prefix(pool));
    let nic = format!("[resourceId('Microsoft.Network/networkInterfaces', concat({vm}, '-nic'))]");
    let count = format!("[sub(parameters('{pool}Count'), parameters('{pool}Offset'))]");
    let mut os_disk =
        json!({"name": format!("[concat({vm}, '-osdisk')]"), "createOption": "FromImage"});
    if *disks == OsDisks::Blobs {
        let endpoint =
            format!("reference('{}/{ACCOUNT}').primaryEndpoints.blob", storage_account::TYPE);
        os_disk.set(
            "vhd",
            json!({"uri": format!("[concat({endpoint}, 'vhds/', {vm}, '-osdisk.vhd')]")}),
        );
    }
    let subnet = json!({"id": network_id("virtualNetworks/vnet/subnets/nodes")});
    let mut configurations =
        vec![json!({"name": "ipconfig1", "properties": {"subnet": subnet, "primary": true}})];
    if *is_dual_stack {
        let properties = json!({"subnet": subnet, "privateIPAddressVersion": "IPv6"});
        configurations.push(json!({"name": "ipconfig2", "properties": properties}));
    }
    [
        json!({
            "type": "Microsoft.Network/networkInterfaces",
            "name": format!("[concat({vm}, '-nic')]"),
            "location": "[resourceGroup().location]",
            "copy": {"name": "nics", "count": count},
            "dependsOn": ["[variables('nsgID')]", "Microsoft.Network/routeTables/routes"],
            "properties": {"ipConfigurations": configurations},
        }),
        json!({
            "type": "Microsoft.Compute/virtualMachines",
            "name": format!("[concat({vm})]"),
            "location": "[resourceGroup().location]",
            "copy": {"name": "vms", "count": count},
            "dependsOn": [nic],
            "tags": {"poolName": pool},
            "properties": {
                "availabilitySet": {"id": compute_id(&format!("availabilitySets/{pool}"))},
                "hardwareProfile": {"vmSize": SIZE},
                "networkProfile": {"networkInterfaces": [{"id": nic}]},
                "storageProfile": {"osDisk": os_disk},
            },
        }),
    ]
}
