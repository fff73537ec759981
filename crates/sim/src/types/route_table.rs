//! Route tables.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;
use serde_json::{Value, json};

use super::{BackReference, ResourceType, Write, checks};
use crate::exchange::{Outcome, refuse};
use crate::index::Role;
use crate::json::Json;
use crate::store::{Entry, Store};

pub const TYPE: &str = "Microsoft.Network/routeTables";
const ROUTES: &str = "routes";
const HOP_TYPES: [&str; 5] =
    ["VirtualAppliance", "VirtualNetworkGateway", "VnetLocal", "Internet", "None"];

pub struct RouteTable;

impl ResourceType for RouteTable {
    fn name(&self) -> &'static str {
        TYPE
    }

    fn children(&self) -> &'static [&'static str] {
        &[ROUTES]
    }

    fn writable_children(&self) -> &'static [&'static str] {
        &[ROUTES]
    }

    fn back_references(&self) -> &'static [BackReference] {
        const { &[BackReference::many("", "subnets", &[Role::Subnet])] }
    }

    fn accept(&self, write: &Write, body: &mut Value) -> Outcome {
        body.props().fill(&json!({ROUTES: []}));
        if write.fills_details() {
            body.props().fill(&json!({"disableBgpRoutePropagation": false}));
        }
        let count = body.prop(ROUTES).items().len();
        checks::count(
            write.id,
            "routes",
            count,
            write.settings.limits.routes,
            "RouteCountLimitReached",
        )?;
        let mut seen = BTreeMap::new();
        for route in body.items_at(&["properties", ROUTES]) {
            let to_appliance =
                checks::word(route, "nextHopType", &HOP_TYPES)? == "VirtualAppliance";
            let (id, prefix) = (route["id"].text(), route.prop("addressPrefix").text());
            let network = prefix.parse::<IpNet>().ok();
            let is_tag = prefix.starts_with(|first: char| first.is_ascii_alphabetic())
                && !prefix.contains([':', '/']);
            if !is_tag && network.is_none_or(|network| network != network.trunc()) {
                refuse!(
                    "InvalidAddressPrefixFormat",
                    "Route {id} has the invalid address prefix '{prefix}'."
                );
            }
            if let Some(other) =
                seen.insert(network.ok_or_else(|| prefix.to_ascii_lowercase()), id.to_owned())
            {
                refuse!("RouteConflict", "Routes {other} and {id} have the same address prefix.");
            }
            let hop = route.prop("nextHopIpAddress").text();
            let fits = |hop: IpAddr| {
                network.is_none_or(|network| network.addr().is_ipv6() == hop.is_ipv6())
            };
            let suits = if to_appliance { hop.parse().is_ok_and(fits) } else { hop.is_empty() };
            if !suits {
                refuse!(
                    "InvalidNextHopIpAddress",
                    "The next hop '{hop}' does not suit the type and prefix of route {id}."
                );
            }
        }
        Ok(())
    }

    fn check_delete(&self, store: &Store, entry: &Entry) -> Outcome {
        if let Some(subnet) = store.index.first_referrer(&entry.id, &[Role::Subnet]) {
            refuse!(
                "InUseRouteTableCannotBeDeleted",
                "Route table {} is in use by {subnet}.",
                entry.id
            );
        }
        Ok(())
    }
}
