//! What others have in the same Azure, and what they do there.

use bytes::Bytes;
use http::Request;
use serde_json::{Value, json};
use sim::Sim;
use sim::cluster::{compute_id, network_id};

use crate::api::uid;
use crate::ask::{Port, USERS_ADDRESS};
use crate::json::{of_type, parts, text};
use crate::world::World;

/// The start of the name of everything that is not the cluster's.
pub const THEIRS: &str = "theirs";
pub const NOVEL_FIELD: &str = "fieldFromTheFuture";
/// An address of a second cluster that shares the security group.
pub const OTHER_CLUSTERS_ADDRESS: &str = "198.19.9.9";
/// With this many destinations of others', a third one of ours makes the rules compact.
const CROWD: u32 = 3797;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Meddling {
    AddSecurityRule,
    JoinOurSecurityRule,
    AddProbe,
    AddFrontend,
    AddRoute,
    AttachDisk,
    /// Writes a resource back as it is, which may supersede a running operation.
    Rewrite,
    MarkFailed,
    DeleteOurSecurityRule,
    WidenOurSecurityRule,
    DeleteOurRule,
    DeleteOurRoute,
}

impl Meddling {
    pub const ALL: [Self; 12] = [
        Self::AddSecurityRule,
        Self::JoinOurSecurityRule,
        Self::AddProbe,
        Self::AddFrontend,
        Self::AddRoute,
        Self::AttachDisk,
        Self::Rewrite,
        Self::MarkFailed,
        Self::DeleteOurSecurityRule,
        Self::WidenOurSecurityRule,
        Self::DeleteOurRule,
        Self::DeleteOurRoute,
    ];

    /// `choice` picks among the possible targets.
    pub async fn act(self, world: &World, choice: usize) {
        let azure = world.sim.dump();
        let collections: &[&str] = match self {
            Self::AddProbe | Self::AddFrontend | Self::DeleteOurRule => &["loadBalancers"],
            Self::AddRoute | Self::DeleteOurRoute => &["routeTables"],
            Self::AttachDisk => &["virtualMachines"],
            Self::Rewrite => &["loadBalancers", "networkSecurityGroups", "routeTables"],
            Self::MarkFailed => {
                &["loadBalancers", "networkSecurityGroups", "publicIPAddresses", "routeTables"]
            }
            _ => &["networkSecurityGroups"],
        };
        let targets = collections.iter().flat_map(|it| of_type(&azure, it));
        let targets = targets.filter(|it| !text(&it["name"]).starts_with(THEIRS));
        let Some(target) = pick(targets.collect(), choice) else { return };
        if self == Self::Rewrite {
            world.state().counts.meddlings += 1;
            return rewrite(&world.sim, target).await;
        }
        // Azure would refuse them as well.
        if target["properties"]["provisioningState"] != "Succeeded" {
            return;
        }
        let has_spare = |balancer| parts(balancer, "frontendIPConfigurations").any(has_their_ip);
        let is_public = !text(&target["name"]).ends_with("-internal");
        if self == Self::AddFrontend && is_public && of_type(&azure, "loadBalancers").any(has_spare)
        {
            return;
        }
        let serial = {
            let meddlings = &mut world.state().counts.meddlings;
            *meddlings += 1;
            *meddlings as u16
        };
        if self == Self::AttachDisk {
            world.sim.seed([their_disk(serial)]).unwrap();
        }
        world.sim.edit(text(&target["id"]), |it| self.edit(it, choice, serial).unwrap_or(()));
        world.meddled();
    }

    fn edit(self, resource: &mut Value, choice: usize, serial: u16) -> Option<()> {
        let name = format!("{THEIRS}-{serial}");
        let is_ours = |part: &Value| !text(&part["name"]).starts_with(THEIRS);
        let is_internal = text(&resource["name"]).ends_with("-internal");
        let array = match self {
            Self::MarkFailed => {
                resource["properties"]["provisioningState"] = "Failed".into();
                return None;
            }
            Self::AttachDisk => &mut resource["properties"]["storageProfile"]["dataDisks"],
            Self::AddProbe => &mut resource["properties"]["probes"],
            Self::AddFrontend => &mut resource["properties"]["frontendIPConfigurations"],
            Self::DeleteOurRule => &mut resource["properties"]["loadBalancingRules"],
            Self::AddRoute | Self::DeleteOurRoute => &mut resource["properties"]["routes"],
            _ => &mut resource["properties"]["securityRules"],
        };
        let parts = array.as_array_mut()?;
        let ours = (0..parts.len()).filter(|at| is_ours(&parts[*at]));
        let is_allow = |at: &usize| parts[*at]["properties"]["access"] == "Allow";
        let (allowing, ours) = (ours.clone().filter(is_allow).collect(), ours.collect());
        match self {
            Self::AddSecurityRule => parts.push(their_security_rule(serial)),
            Self::AddProbe => parts.push(json!({"name": name, "properties": {
                "protocol": "Tcp", "port": 9000 + serial, "intervalInSeconds": 5, NOVEL_FIELD: 1,
            }})),
            Self::AddFrontend if is_internal => parts.push(json!({"name": name, "properties": {
                "subnet": {"id": network_id("virtualNetworks/vnet/subnets/ilb")},
                "privateIPAllocationMethod": "Static", "privateIPAddress": format!("10.225.0.{}", 100 + serial),
            }})),
            Self::AddFrontend => {
                let address = json!({"id": network_id(&format!("publicIPAddresses/{THEIRS}-spare"))});
                parts.push(json!({"name": name, "properties": {"publicIPAddress": address}}));
            }
            Self::AddRoute => parts.push(json!({"name": name, "properties": {
                "addressPrefix": format!("172.16.{serial}.0/24"), "nextHopType": "Internet",
            }})),
            Self::AttachDisk => {
                let lun = (0..4).find(|lun| parts.iter().all(|disk| disk["lun"] != *lun))?;
                let disk = json!({"id": their_disk(serial)["id"]});
                parts.push(json!({"lun": lun, "name": name, "createOption": "Attach", "managedDisk": disk}));
            }
            Self::JoinOurSecurityRule => {
                let is_v4 = |at: &usize| text(&parts[*at]["name"]).contains("IPv4");
                let at = pick(allowing, choice).filter(is_v4)?;
                let rule = &mut parts[at];
                let one = rule["properties"].as_object_mut()?.remove("destinationAddressPrefix");
                let mut all: Vec<_> =
                    self::parts(rule, "destinationAddressPrefixes").cloned().collect();
                all.extend(one);
                all.retain(|address| address != OTHER_CLUSTERS_ADDRESS);
                all.push(OTHER_CLUSTERS_ADDRESS.into());
                rule["properties"]["destinationAddressPrefixes"] = all.into();
            }
            Self::WidenOurSecurityRule => {
                let at = pick(allowing, choice)?;
                let rule = parts[at]["properties"].as_object_mut()?;
                rule.remove("sourceAddressPrefixes");
                rule.insert("sourceAddressPrefix".into(), "*".into());
            }
            _ => drop(parts.remove(pick(ours, choice)?)),
        }
        None
    }
}

fn has_their_ip(frontend: &Value) -> bool {
    text(&frontend["name"]).starts_with(THEIRS)
        && !frontend["properties"]["publicIPAddress"].is_null()
}

fn pick<T>(mut options: Vec<T>, choice: usize) -> Option<T> {
    choice.checked_rem(options.len()).map(|at| options.swap_remove(at))
}

async fn rewrite(sim: &Sim, resource: &Value) {
    let request = Request::put(format!("{}?api-version=2024-05-01", text(&resource["id"])))
        .header("authorization", format!("Bearer {}", sim.token()))
        .header("content-type", "application/json")
        .header("if-match", text(&resource["etag"]))
        .body(Bytes::from(resource.to_string()));
    // What is being deleted is not brought back.
    if resource["properties"]["provisioningState"] != "Deleting" {
        sim.handle(request.unwrap()).await;
    }
}

/// What is there from the start.
pub fn furnish(sim: &Sim, is_crowded: bool) {
    let address = |id: String, address: &str, tags: Value| {
        json!({"id": id, "location": "eastus", "sku": {"name": "Standard"}, "tags": tags, "properties": {
            "ipAddress": address, "publicIPAllocationMethod": "Static", "publicIPAddressVersion": "IPv4",
        }})
    };
    let id = |name: &str| network_id(&format!("publicIPAddresses/{THEIRS}-{name}"));
    // The second cluster has a Service of the same name as one of ours.
    let tags = json!({"k8s-azure-cluster-name": "other", "k8s-azure-service": "default/s0"});
    let addresses = [
        address(id("ip"), USERS_ADDRESS, json!({"team": "web"})),
        address(id("spare"), "198.19.0.3", json!({})),
        address(id("other-cluster"), OTHER_CLUSTERS_ADDRESS, tags),
        address(id("elsewhere").replace("/rg/", "/ips/"), "198.19.0.2", json!({})),
    ];
    sim.seed(addresses).unwrap();
    sim.edit(&network_id("networkSecurityGroups/nsg"), |group| {
        let crowd = is_crowded.then(crowding_rule);
        group["properties"]["securityRules"] =
            crowd.into_iter().chain([their_security_rule(0)]).collect();
    });
}

fn crowding_rule() -> Value {
    let mut rule = their_security_rule(100);
    let address = |number: u32| format!("100.64.{}.{}", number / 256, number % 256);
    rule["properties"]["destinationAddressPrefix"] = Value::Null;
    rule["properties"]["destinationAddressPrefixes"] = (0..CROWD).map(address).collect();
    rule
}

/// Adds the rule that the in-tree provider would have left for a Service that is open to all.
pub fn add_legacy_rule(world: &World, service: &Value, to_anywhere: bool) -> Option<()> {
    let group = world.sim.get(&network_id("networkSecurityGroups/nsg"))?;
    let (ask, number, address) = world.state().checker.open_to_all(service)?;
    let (port, protocol) = (ask.ports(number).0, ask.protocol());
    let prefix = format!("a{}", uid(service).replace('-', ""));
    let name = format!("{}-{}-{port}-Internet", &prefix[..32], protocol.to_uppercase());
    let is_there = parts(&group, "securityRules").any(|rule| rule["name"] == name);
    if is_there || group["properties"]["provisioningState"] != "Succeeded" {
        return None;
    }
    let priority = (400..).find(|it| {
        parts(&group, "securityRules").all(|rule| rule["properties"]["priority"] != *it)
    })?;
    // A rule to anywhere on a port that others use too would open them at once.
    let destination =
        if to_anywhere && ask.port != Port::Common { "*".into() } else { address.to_string() };
    let rule = json!({"name": name, "properties": {
        "access": "Allow", "direction": "Inbound", "protocol": protocol, "priority": priority,
        "sourceAddressPrefix": "Internet", "sourcePortRange": "*", "destinationAddressPrefix": destination,
        "destinationPortRange": port.to_string(),
    }});
    world.sim.edit(text(&group["id"]), |it| {
        it["properties"]["securityRules"].as_array_mut().unwrap().push(rule)
    });
    world.state().counts.meddlings += 1;
    world.meddled();
    Some(())
}

fn their_security_rule(serial: u16) -> Value {
    json!({"name": format!("{THEIRS}-{serial}"), "properties": {
        "access": "Allow", "direction": "Inbound", "protocol": "Tcp", "priority": 200 + serial,
        "sourceAddressPrefix": "*", "sourcePortRange": "*", "destinationAddressPrefix": "*",
        "destinationPortRange": "22", NOVEL_FIELD: {"kept": true},
    }})
}

fn their_disk(serial: u16) -> Value {
    json!({
        "id": compute_id(&format!("disks/{THEIRS}-{serial}")), "location": "eastus", "sku": {"name": "Premium_ZRS"},
        "properties": {"creationData": {"createOption": "Empty"}, "diskSizeGB": 10},
    })
}
