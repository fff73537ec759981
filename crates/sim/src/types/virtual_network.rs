//! Virtual networks and their subnets.

use std::time::Duration;

use ipnet::IpNet;
use serde_json::{Value, json};

use super::{BackReference, ResourceType, Write, addresses, children, route_table, security_group};
use crate::exchange::{Outcome, Refusal, Request, refuse};
use crate::id::Id;
use crate::index::{Holds, Role};
use crate::json::Json;
use crate::store::{Entry, Store};

pub const TYPE: &str = "Microsoft.Network/virtualNetworks";
const SUBNETS: &str = "subnets";
const ATTACHMENTS: [(&str, &str); 2] =
    [("networkSecurityGroup", security_group::TYPE), ("routeTable", route_table::TYPE)];

pub struct VirtualNetwork;

impl ResourceType for VirtualNetwork {
    fn name(&self) -> &'static str {
        TYPE
    }

    fn children(&self) -> &'static [&'static str] {
        &[SUBNETS]
    }

    fn writable_children(&self) -> &'static [&'static str] {
        &[SUBNETS]
    }

    fn views(&self) -> &'static [&'static str] {
        &["CheckIPAddressAvailability"]
    }

    fn view(&self, store: &Store, entry: &Entry, _name: &str, request: &Request) -> Outcome<Value> {
        let text = request.query.get("ipAddress").unwrap_or_default();
        let Ok(address) = text.parse() else {
            refuse!("InvalidIPAddressFormat", "'{text}' is not an IP address.");
        };
        let mut subnets = children(&entry.body, SUBNETS);
        match subnets.find_map(|(id, subnet)| addresses::availability(store, &id, subnet, address))
        {
            Some(availability) => Ok(availability),
            None => refuse!(
                "PrivateIPAddressNotInAnySubnet",
                "The address {address} is in no subnet of {}.",
                entry.id
            ),
        }
    }

    fn back_references(&self) -> &'static [BackReference] {
        const { &[BackReference::many(SUBNETS, "ipConfigurations", &[Role::IpConfiguration])] }
    }

    fn holds(&self, _id: &Id, body: &Value) -> Holds {
        let mut holds = Holds::default();
        for (id, subnet) in children(body, SUBNETS) {
            ATTACHMENTS
                .iter()
                .for_each(|(field, _)| holds.refer(Role::Subnet, &id, subnet.prop(field)));
        }
        holds
    }

    fn accept(&self, write: &Write, body: &mut Value) -> Outcome {
        body.props().fill(&json!({SUBNETS: []}));
        if write.fills_details() {
            body.fill(&json!({"properties": {
                "privateEndpointVNetPolicies": "Disabled",
                "virtualNetworkPeerings": [],
                "enableDdosProtection": false,
            }}));
        }
        let space = body.prop("addressSpace")["addressPrefixes"]
            .items()
            .iter()
            .map(|prefix| network(write.id, prefix.text()));
        let space = space.collect::<Outcome<Vec<_>>>()?;
        if space.is_empty() && write.fills_details() {
            refuse!("InvalidRequestFormat", "Virtual network {} has no address space.", write.id);
        }
        let mut used: Vec<(IpNet, Id)> = Vec::new();
        for subnet in body.items_at(&["properties", SUBNETS]) {
            let id = Id::new(subnet["id"].text());
            for range in accept_subnet(write, &id, subnet)? {
                if !space.is_empty() && !space.iter().any(|space| space.contains(&range)) {
                    refuse!(
                        "NetcfgSubnetRangeOutsideVnet",
                        "Subnet {id} lies outside its virtual network."
                    );
                }
                if let Some((_, other)) =
                    used.iter().find(|(other, _)| other.contains(&range) || range.contains(other))
                {
                    refuse!("NetcfgSubnetRangesOverlap", "Subnets {id} and {other} overlap.");
                }
                used.push((range, id.clone()));
            }
        }
        check_removals(write.store, write.old_body(), body)
    }

    fn check_delete(&self, store: &Store, entry: &Entry) -> Outcome {
        check_removals(store, &entry.body, &Value::Null)
    }

    fn locked(&self, entry: &Entry, poll_url: &str, _remaining: Duration) -> Refusal {
        let message = format!(
            "Another operation on {} is in progress. Its status is at {poll_url}.",
            entry.id
        );
        Refusal::network(409, "AnotherOperationInProgress", message)
    }
}

fn network(id: &Id, prefix: &str) -> Outcome<IpNet> {
    match prefix.parse::<IpNet>() {
        Ok(network) if network == network.trunc() => Ok(network),
        _ => refuse!(
            "InvalidAddressPrefixFormat",
            "Resource {id} has the invalid address prefix '{prefix}'."
        ),
    }
}

/// Returns the subnet's ranges.
fn accept_subnet(write: &Write, id: &Id, subnet: &mut Value) -> Outcome<Vec<IpNet>> {
    subnet.props().fill(&json!({
        "delegations": [],
        "privateEndpointNetworkPolicies": "Disabled",
        "privateLinkServiceNetworkPolicies": "Enabled",
    }));
    for (field, type_name) in ATTACHMENTS {
        subnet.props().shrink(&[field]);
        if let Some(target) = subnet.prop(field).id() {
            write.resolve(id, &target, type_name)?;
        }
    }
    let ranges = addresses::prefixes(subnet)
        .map(|prefix| network(id, prefix))
        .collect::<Outcome<Vec<_>>>()?;
    if ranges.is_empty() {
        refuse!("NoAddressPrefixOrPoolProvided", "Subnet {id} has no address prefix.");
    }
    let mut in_use = write.store.index.addresses(id).iter();
    if let Some((address, holder)) =
        in_use.find(|(address, _)| !ranges.iter().any(|range| range.contains(*address)))
    {
        refuse!(
            "InUseSubnetCannotBeUpdated",
            "Subnet {id} would lose address {address}, which {holder} uses."
        );
    }
    Ok(ranges)
}

fn check_removals(store: &Store, old: &Value, new: &Value) -> Outcome {
    for (id, _) in
        children(old, SUBNETS).filter(|(id, _)| new.prop(SUBNETS).named(id.name()).is_none())
    {
        if let Some(user) = store.index.first_referrer(&id, &[Role::IpConfiguration, Role::Model]) {
            refuse!("InUseSubnetCannotBeDeleted", "Subnet {id} is in use by {user}.");
        }
    }
    Ok(())
}
