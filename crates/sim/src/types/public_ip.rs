//! Public IP addresses.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use serde_json::{Value, json};

use super::addresses::{self, Span};
use super::{BackReference, ResourceType, Write, checks, public_ip_prefix};
use crate::Settings;
use crate::exchange::{Outcome, refuse};
use crate::id::Id;
use crate::index::{Holds, Link, Role};
use crate::json::Json;
use crate::store::{Entry, Store};

pub const TYPE: &str = "Microsoft.Network/publicIPAddresses";

/// Ranges set aside for benchmarks and documentation, so that no address handed out is anyone's.
fn pool(ipv6: bool) -> Span {
    if ipv6 {
        let address = |last| IpAddr::from(Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, last));
        address(4)..=address(0xffff)
    } else {
        Ipv4Addr::new(198, 18, 0, 4).into()..=Ipv4Addr::new(198, 18, 255, 254).into()
    }
}

pub fn space() -> Id {
    Id::new("public addresses")
}

pub fn next_address(store: &Store, ipv6: bool) -> Option<IpAddr> {
    addresses::free(store, &space(), pool(ipv6)).next()
}

pub fn is_ipv6(ip: &Value) -> bool {
    ip.prop("publicIPAddressVersion").is("IPv6")
}

pub struct PublicIp;

impl ResourceType for PublicIp {
    fn name(&self) -> &'static str {
        TYPE
    }

    fn back_references(&self) -> &'static [BackReference] {
        const { &[BackReference::one("", "ipConfiguration", &[Role::IpConfiguration])] }
    }

    fn holds(&self, id: &Id, body: &Value) -> Holds {
        let mut holds = Holds::default();
        holds.claim(space(), body.prop("ipAddress").text(), id);
        holds.link(Role::PublicIp, id, id.subscription());
        holds.refer(Role::PublicIp, id, body.prop("publicIPPrefix"));
        if let Some(name) = dns_name(body) {
            holds.link(Role::DnsName, id, name);
        }
        holds
    }

    /// The address is set aside when the request arrives, and shows once the operation has succeeded.
    fn show(&self, _store: &Store, entry: &Entry, body: &mut Value) {
        if !entry.provisioned {
            body.props().unset("ipAddress");
        }
    }

    fn accept(&self, write: &Write, body: &mut Value) -> Outcome {
        let id = write.id;
        let basic = checks::sku(id, body)?;
        body.props().fill(&json!({
            "publicIPAddressVersion": "IPv4",
            "publicIPAllocationMethod": "Dynamic",
            "idleTimeoutInMinutes": 4,
            "ipTags": [],
        }));
        if !basic && write.fills_details() {
            body.props()
                .fill(&json!({"ddosSettings": {"protectionMode": "VirtualNetworkInherited"}}));
        }
        body.props().shrink(&["publicIPPrefix"]);
        checks::word(body, "publicIPAddressVersion", &["IPv4", "IPv6"])?;
        checks::number(body, "idleTimeoutInMinutes", 4..=30, "PublicIpIdleTimeoutIsOutOfRange")?;
        checks::zones(write, body, write.old.map(|old| &old.body))?;
        let is_static =
            checks::word(body, "publicIPAllocationMethod", &["Static", "Dynamic"])? == "Static";
        if !basic && !is_static {
            refuse!(
                "StandardSkuPublicIPAddressesMustBeStatic",
                "Standard public IP {id} must be static."
            );
        }
        match write.old {
            Some(old) => check_update(write, &old.body, body)?,
            None => {
                let count =
                    write.store.index.referrers(&id.subscription(), Role::PublicIp).len() + 1;
                let limit = write.settings.limits.public_ips;
                if count > limit {
                    refuse!(
                        "PublicIPCountLimitReached",
                        "Cannot create {id}: the subscription is limited to {limit} public IPs."
                    );
                }
            }
        }
        accept_dns_label(write, body)?;
        body.props().copy_from(&write.old_body()["properties"], &["ipAddress"]);
        if is_static && body.prop("ipAddress").is_null() {
            let address = allocate(write, body)?;
            body.props().set("ipAddress", address.to_string());
        }
        Ok(())
    }

    fn check_delete(&self, store: &Store, entry: &Entry) -> Outcome {
        if let Some(user) = store.index.first_referrer(&entry.id, &[Role::IpConfiguration]) {
            refuse!(
                "PublicIPAddressCannotBeDeleted",
                "Public IP {} is still allocated to resource {user}.",
                entry.id
            );
        }
        Ok(())
    }

    /// The ETag moves, and a dynamic IP has an address only while it is in use.
    fn referrer_changed(&self, store: &mut Store, _settings: &Settings, link: &Link) {
        let Some(Entry { body, .. }) = store.get(&link.target) else { return };
        let in_use = store.index.first_referrer(&link.target, &[Role::IpConfiguration]).is_some();
        let dynamic = body.prop("publicIPAllocationMethod").is("Dynamic");
        let new = (dynamic && in_use && body.prop("ipAddress").is_null())
            .then(|| next_address(store, is_ipv6(body)));
        store.update(&link.target, |body| match new.flatten() {
            Some(address) => body.props().set("ipAddress", address.to_string()),
            None if dynamic && !in_use => drop(body.props().unset("ipAddress")),
            None => {}
        });
    }
}

fn check_update(write: &Write, old: &Value, body: &Value) -> Outcome {
    let id = write.id;
    if is_ipv6(old) != is_ipv6(body)
        || old.prop("publicIPPrefix").id() != body.prop("publicIPPrefix").id()
    {
        refuse!(
            "PublicIPAddressPropertyCannotBeChanged",
            "The IP version and prefix of {id} cannot change."
        );
    }
    let (was_standard, is_standard) =
        (old["sku"]["name"].is("Standard"), body["sku"]["name"].is("Standard"));
    let in_use = write.store.index.first_referrer(id, &[Role::IpConfiguration]).is_some();
    if was_standard != is_standard && (was_standard || in_use) {
        refuse!(
            "SkuCannotBeChangedOnUpdate",
            "The SKU of {id} can only go from Basic to Standard, while it is unused."
        );
    }
    Ok(())
}

fn dns_name(body: &Value) -> Option<Id> {
    let label =
        body.prop("dnsSettings")["domainNameLabel"].as_str().filter(|label| !label.is_empty())?;
    // An IPv4 and an IPv6 address may share a label: one makes the A record, the other the AAAA.
    Some(Id::new(&format!("{label} {} {}", body["location"].text(), is_ipv6(body))))
}

fn accept_dns_label(write: &Write, body: &mut Value) -> Outcome {
    let Some(name) = dns_name(body) else {
        body.props().unset("dnsSettings");
        return Ok(());
    };
    let (id, label) = (write.id, body.prop("dnsSettings")["domainNameLabel"].text());
    let valid = (3..=63).contains(&label.len())
        && label.starts_with(|first: char| first.is_ascii_lowercase())
        && !label.ends_with('-')
        && label.chars().all(|character| matches!(character, 'a'..='z' | '0'..='9' | '-'));
    if !valid {
        refuse!("InvalidDomainNameLabel", "The domain name label {label} of {id} is invalid.");
    }
    let fqdn = format!("{label}.{}.cloudapp.azure.com", body["location"].text());
    if write.store.index.referrers(&name, Role::DnsName).keys().any(|holder| holder != id) {
        refuse!("DnsRecordInUse", "DNS record {fqdn} is already used by another public IP.");
    }
    body.props().slot("dnsSettings").set("fqdn", fqdn);
    Ok(())
}

fn allocate(write: &Write, body: &Value) -> Outcome<IpAddr> {
    let (id, ipv6) = (write.id, is_ipv6(body));
    let Some(prefix_id) = body.prop("publicIPPrefix").id() else {
        let Some(address) = next_address(write.store, ipv6) else {
            refuse!("PublicIPCountLimitReached", "No address is left for {id}.");
        };
        return Ok(address);
    };
    let prefix = write.resolve_ready(id, &prefix_id, public_ip_prefix::TYPE)?;
    let network = prefix
        .prop("ipPrefix")
        .text()
        .parse::<IpNet>()
        .ok()
        .filter(|network| network.addr().is_ipv6() == ipv6);
    let Some(network) = network else {
        refuse!(
            "PublicIPAndPrefixVersionsDoNotMatch",
            "Public IP {id} and prefix {prefix_id} differ in IP version."
        );
    };
    let lowest = *pool(ipv6).start();
    let first = if network.contains(&lowest) { lowest } else { network.network() };
    match addresses::free(write.store, &space(), first..=network.broadcast()).next() {
        Some(address) => Ok(address),
        None => refuse!(
            "PublicIpPrefixOutOfIpAddressesForPublicIP",
            "Prefix {prefix_id} has no address left for {id}."
        ),
    }
}
