//! Network interfaces (NICs) that are resources of their own.

use serde_json::{Value, json};

use super::{
    BackReference, Change, Form, ResourceType, Write, addresses, children, membership,
    security_group,
};
use crate::Settings;
use crate::exchange::{Outcome, refuse};
use crate::id::Id;
use crate::index::{Holds, Link, Role};
use crate::json::Json;
use crate::store::{Entry, Store};

pub const TYPE: &str = "Microsoft.Network/networkInterfaces";
pub const CONFIGURATIONS: &str = "ipConfigurations";
pub const BACK_REFERENCES: &[BackReference] =
    &[BackReference::one("", "virtualMachine", &[Role::Machine])];

pub fn mac_address(store: &Store) -> String {
    let digits = store.guid().to_ascii_uppercase();
    format!("00-0D-3A-{}-{}-{}", &digits[..2], &digits[2..4], &digits[4..6])
}

fn machine<'a>(store: &'a Store, nic: &Id) -> Option<&'a Id> {
    store.index.first_referrer(nic, &[Role::Machine])
}

pub struct Interface;

impl ResourceType for Interface {
    fn name(&self) -> &'static str {
        TYPE
    }

    fn children(&self) -> &'static [&'static str] {
        &[CONFIGURATIONS]
    }

    fn back_references(&self) -> &'static [BackReference] {
        BACK_REFERENCES
    }

    fn holds(&self, id: &Id, body: &Value) -> Holds {
        let mut holds = Holds::default();
        holds.refer(Role::Nic, id, body.prop("networkSecurityGroup"));
        for (id, configuration) in children(body, CONFIGURATIONS) {
            addresses::hold(&mut holds, &id, configuration);
            holds.refer(Role::NicMember, &id, configuration.prop(membership::FIELD));
        }
        holds
    }

    fn accept(&self, write: &Write, body: &mut Value) -> Outcome {
        let id = write.id;
        body.props().copy_from(&write.old_body()["properties"], &["macAddress", "primary"]);
        body.props().shrink(&["networkSecurityGroup"]);
        if write.fills_details() {
            body.fill(&details());
        }
        if let Some(group) = body.prop("networkSecurityGroup").id() {
            write.resolve_ready(id, &group, security_group::TYPE)?;
        }
        let configurations = body.items_at(&["properties", CONFIGURATIONS]);
        let alone = configurations.len() == 1;
        for configuration in configurations.iter_mut() {
            configuration.props().shrink(&["subnet", "publicIPAddress", membership::FIELD]);
            let primary = alone || configuration.prop("primary") == true;
            configuration.props().set("primary", primary);
            if configuration.prop("subnet").is_null() {
                refuse!(
                    "SubnetIsRequired",
                    "IP configuration {} names no subnet.",
                    configuration["id"].text()
                );
            }
        }
        if configurations
            .iter()
            .filter(|configuration| configuration.prop("primary") == true)
            .count()
            != 1
        {
            refuse!(
                "NicMustHaveOnePrimaryIpConfiguration",
                "NIC {id} needs exactly one primary IP configuration."
            );
        }
        addresses::check_public(write, body, CONFIGURATIONS)?;
        addresses::assign_private(write, body, CONFIGURATIONS, true)?;
        membership::check(write, &self.holds(id, body).links)
    }

    fn check_delete(&self, store: &Store, entry: &Entry) -> Outcome {
        if let Some(vm) = machine(store, &entry.id) {
            refuse!("NicInUse", "NIC {} is used by {vm}.", entry.id);
        }
        Ok(())
    }

    fn form(&self, write: &Write, _body: &Value, _change: Change) -> Form {
        if machine(write.store, write.id).is_some() { Form::Operation } else { Form::Synchronous }
    }

    /// Only a NIC that was once on a machine has anything to tear down.
    fn delete_status(&self, body: &Value) -> u16 {
        if body.prop("macAddress").is_null() { 200 } else { 202 }
    }

    fn referrer_changed(&self, store: &mut Store, _settings: &Settings, link: &Link) {
        let address = json!({"macAddress": mac_address(store)});
        store.update(&link.target, |body| body.props().fill(&address));
    }
}

fn details() -> Value {
    json!({"kind": "Regular", "properties": {
        "dnsSettings": {"dnsServers": [], "appliedDnsServers": [], "internalDomainNameSuffix": "internal.invalid"},
        "enableAcceleratedNetworking": false,
        "vnetEncryptionSupported": false,
        "enableIPForwarding": false,
        "disableTcpStateTracking": false,
        "hostedWorkloads": [],
        "tapConfigurations": [],
        "nicType": "Standard",
        "allowPort25Out": true,
        "defaultOutboundConnectivityEnabled": false,
        "auxiliaryMode": "None",
        "auxiliarySku": "None",
    }})
}
