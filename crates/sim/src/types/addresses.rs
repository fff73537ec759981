//! Handing out addresses, lowest free first, and the IP configurations that use them.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;

use ipnet::IpNet;
use serde_json::{Value, json};

use super::{Write, checks, public_ip};
use crate::exchange::{Outcome, refuse};
use crate::id::Id;
use crate::index::{Holds, Role};
use crate::json::Json;
use crate::store::Store;

pub const SUBNET_TYPE: &str = "Microsoft.Network/virtualNetworks/subnets";

pub type Span = RangeInclusive<IpAddr>;

pub fn offset(address: IpAddr, by: i32) -> Option<IpAddr> {
    Some(match address {
        IpAddr::V4(address) => {
            Ipv4Addr::from_bits(address.to_bits().checked_add_signed(by)?).into()
        }
        IpAddr::V6(address) => {
            Ipv6Addr::from_bits(address.to_bits().checked_add_signed(by.into())?).into()
        }
    })
}

/// The addresses of a span that nothing holds, in order.
pub fn free<'a>(
    store: &'a Store,
    space: &Id,
    span: Span,
) -> impl Iterator<Item = IpAddr> + use<'a> {
    let (first, last) = span.into_inner();
    let mut taken =
        store.index.addresses(space).range(first..).map(|(address, _)| *address).peekable();
    let all = std::iter::successors(Some(first), |address| offset(*address, 1));
    all.take_while(move |address| *address <= last)
        .filter(move |address| taken.next_if_eq(address).is_none())
}

/// A subnet's prefixes, from either of its two fields.
pub fn prefixes(subnet: &Value) -> impl Iterator<Item = &str> {
    subnet
        .prop("addressPrefix")
        .as_str()
        .into_iter()
        .chain(subnet.prop("addressPrefixes").items().iter().map(Json::text))
}

fn networks(subnet: &Value, ipv6: bool) -> impl Iterator<Item = IpNet> {
    prefixes(subnet)
        .filter_map(|prefix| prefix.parse::<IpNet>().ok())
        .filter(move |network| network.addr().is_ipv6() == ipv6)
}

/// Azure keeps a subnet's first four addresses and its last.
fn usable(network: IpNet) -> Option<Span> {
    Some(offset(network.network(), 4)?..=offset(network.broadcast(), -1)?)
}

pub fn free_in_subnet(store: &Store, id: &Id, ipv6: bool) -> impl Iterator<Item = IpAddr> {
    let subnet = store.find(id).map_or(&Value::Null, |(_, subnet)| subnet);
    networks(subnet, ipv6).filter_map(usable).flat_map(move |span| free(store, id, span))
}

/// The answer of `CheckIPAddressAvailability`, or `None` if the address is outside the subnet.
pub fn availability(store: &Store, id: &Id, subnet: &Value, address: IpAddr) -> Option<Value> {
    let network = networks(subnet, address.is_ipv6()).find(|it| it.contains(&address))?;
    let is_reserved = !usable(network).is_some_and(|span| span.contains(&address));
    let is_free = !is_reserved && !store.index.addresses(id).contains_key(&address);
    let mut answer = json!({"available": is_free, "isPlatformReserved": is_reserved});
    if !is_free {
        let others = free_in_subnet(store, id, address.is_ipv6()).take(5);
        answer.set("availableIPAddresses", json!(others.collect::<Vec<_>>()));
    }
    Some(answer)
}

pub fn is_ipv6(configuration: &Value) -> bool {
    configuration.prop("privateIPAddressVersion").is("IPv6")
}

/// Records the subnet, private address and public IP of a frontend or IP configuration.
pub fn hold(holds: &mut Holds, id: &Id, configuration: &Value) {
    holds.refer(Role::IpConfiguration, id, configuration.prop("publicIPAddress"));
    if let Some(subnet) = configuration.prop("subnet").id() {
        holds.claim(subnet.clone(), configuration.prop("privateIPAddress").text(), id);
        holds.link(Role::IpConfiguration, id, subnet);
    }
}

/// Checks the public IPs that the children in `collection` use, and returns each with its user.
pub fn check_public<'a>(
    write: &Write<'a>,
    body: &Value,
    collection: &str,
) -> Outcome<Vec<(Id, &'a Value)>> {
    let (mut users, mut found) = (BTreeMap::new(), Vec::new());
    for (id, user) in super::children(body, collection) {
        let Some(ip_id) = user.prop("publicIPAddress").id() else { continue };
        let ip = write.resolve_ready(&id, &ip_id, public_ip::TYPE)?;
        if let Some(other) = users.insert(ip_id.clone(), id.clone()) {
            refuse!(
                "PublicIPReferencedByMultipleIPConfigs",
                "Public IP {ip_id} is referenced by both {other} and {id}."
            );
        }
        let mut holders = write.store.index.referrers(&ip_id, Role::IpConfiguration).iter();
        if let Some((holder, _)) = holders.find(|(_, owner)| *owner != write.id) {
            refuse!(
                "PublicIPAddressInUse",
                "Resource {id} references public IP {ip_id}, which is allocated to {holder}."
            );
        }
        found.push((id, ip));
    }
    Ok(found)
}

/// Gives each child in `collection` that has a subnet its address. A dynamic one keeps what it had, and a new one
/// gets an address only if `shows_dynamic`.
pub fn assign_private(
    write: &Write,
    body: &mut Value,
    collection: &str,
    shows_dynamic: bool,
) -> Outcome {
    let old: BTreeMap<_, _> = super::children(write.old_body(), collection).collect();
    let mut taken = BTreeMap::new();
    let mut waiting = Vec::new();
    for configuration in body.items_at(&["properties", collection]) {
        let (Some(id), Some(subnet_id)) = (configuration.id(), configuration.prop("subnet").id())
        else {
            continue;
        };
        let subnet = write.resolve_ready(&id, &subnet_id, SUBNET_TYPE)?;
        configuration.props().fill(
            &json!({"privateIPAllocationMethod": "Dynamic", "privateIPAddressVersion": "IPv4"}),
        );
        let ipv6 =
            checks::word(configuration, "privateIPAddressVersion", &["IPv4", "IPv6"])? == "IPv6";
        let address =
            if checks::word(configuration, "privateIPAllocationMethod", &["Dynamic", "Static"])?
                == "Static"
            {
                Some(check_static(write, &id, configuration, &subnet_id, subnet)?)
            } else {
                let same = old.get(&id).filter(|old| {
                    old.prop("subnet").id().as_ref() == Some(&subnet_id) && is_ipv6(old) == ipv6
                });
                same.and_then(|old| old.prop("privateIPAddress").text().parse().ok())
            };
        configuration.props().unset("privateIPAddress");
        match address {
            Some(address) => {
                if let Some(other) = taken.insert((subnet_id, address), id.clone()) {
                    refuse!(
                        "PrivateIPAddressIsAllocated",
                        "IP configurations {id} and {other} both use address {address}."
                    );
                }
                configuration.props().set("privateIPAddress", address.to_string());
            }
            None if shows_dynamic => waiting.push((id, subnet_id, configuration)),
            None => {}
        }
    }
    let mut supplies = BTreeMap::new();
    for (id, subnet, configuration) in &mut waiting {
        let (subnet, ipv6) = (&*subnet, is_ipv6(configuration));
        let supply = supplies
            .entry((subnet, ipv6))
            .or_insert_with(|| free_in_subnet(write.store, subnet, ipv6));
        let Some(address) = supply.find(|address| !taken.contains_key(&(subnet.clone(), *address)))
        else {
            refuse!(
                "SubnetIsFull",
                "Subnet {subnet} has no free address of the family that {id} needs."
            );
        };
        configuration.props().set("privateIPAddress", address.to_string());
    }
    Ok(())
}

fn check_static(
    write: &Write,
    id: &Id,
    configuration: &Value,
    subnet_id: &Id,
    subnet: &Value,
) -> Outcome<IpAddr> {
    let text = configuration.prop("privateIPAddress").text();
    let Ok(address) = text.parse::<IpAddr>() else {
        refuse!(
            "InvalidIPAddressFormat",
            "The static address '{text}' of {id} is not an IP address."
        );
    };
    let Some(network) =
        networks(subnet, is_ipv6(configuration)).find(|network| network.contains(&address))
    else {
        refuse!(
            "PrivateIPAddressNotInSubnet",
            "The static address {address} of {id} is outside subnet {subnet_id}."
        );
    };
    if !usable(network).is_some_and(|span| span.contains(&address)) {
        refuse!(
            "PrivateIPAddressInReservedRange",
            "The static address {address} of {id} is reserved in {network}."
        );
    }
    match write.store.index.addresses(subnet_id).get(&address) {
        Some(holder) if !holder.is_under(write.id) => {
            refuse!(
                "PrivateIPAddressIsAllocated",
                "IP configuration {id} uses address {address}, which is allocated to {holder}."
            )
        }
        _ => Ok(address),
    }
}
