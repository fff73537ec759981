//! Public IP prefixes.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use serde_json::{Value, json};

use super::{BackReference, ResourceType, Write, addresses, checks};
use crate::exchange::{Outcome, refuse};
use crate::id::Id;
use crate::index::{Holds, Role};
use crate::json::Json;
use crate::store::{Entry, Store};

pub const TYPE: &str = "Microsoft.Network/publicIPPrefixes";

/// Each prefix gets a block of the largest size, away from the single addresses.
const BLOCK: i32 = 16;
const BLOCKS: i32 = 2048;
const FIRST_IPV4: IpAddr = IpAddr::V4(Ipv4Addr::new(198, 19, 128, 0));
const FIRST_IPV6: IpAddr = IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 1, 0, 0, 0, 0, 0));

fn space() -> Id {
    Id::new("public prefixes")
}

pub struct PublicIpPrefix;

impl ResourceType for PublicIpPrefix {
    fn name(&self) -> &'static str {
        TYPE
    }

    fn back_references(&self) -> &'static [BackReference] {
        const { &[BackReference::many("", "publicIPAddresses", &[Role::PublicIp])] }
    }

    fn holds(&self, id: &Id, body: &Value) -> Holds {
        let mut holds = Holds::default();
        holds.claim(
            space(),
            body.prop("ipPrefix").text().split('/').next().unwrap_or_default(),
            id,
        );
        holds
    }

    fn show(&self, _store: &Store, entry: &Entry, body: &mut Value) {
        if !entry.provisioned {
            body.props().unset("ipPrefix");
        }
    }

    fn accept(&self, write: &Write, body: &mut Value) -> Outcome {
        body.fill(&json!({
            "sku": {"name": "Standard", "tier": "Regional"},
            "properties": {"publicIPAddressVersion": "IPv4", "ipTags": []},
        }));
        checks::zones(write, body, write.old.map(|old| &old.body))?;
        let (first, lengths) =
            match checks::word(body, "publicIPAddressVersion", &["IPv4", "IPv6"])? {
                "IPv4" => (FIRST_IPV4, 28..=31),
                _ => (FIRST_IPV6, 124..=127),
            };
        let length =
            checks::number(body, "prefixLength", lengths, "PublicIpPrefixLengthOutOfRange")?;
        if let Some(old) = write.old {
            if old.body.prop("prefixLength") != length {
                refuse!(
                    "PublicIpPrefixLengthCannotBeChanged",
                    "The length of prefix {} cannot change.",
                    write.id
                );
            }
            body.props().copy_from(&old.body["properties"], &["ipPrefix"]);
            return Ok(());
        }
        let taken = write.store.index.addresses(&space());
        let mut blocks = (0..BLOCKS).filter_map(|block| addresses::offset(first, block * BLOCK));
        let Some(start) = blocks.find(|start| !taken.contains_key(start)) else {
            refuse!("PublicIPCountLimitReached", "No address is left for {}.", write.id);
        };
        body.props().set("ipPrefix", format!("{start}/{length}"));
        Ok(())
    }

    fn check_delete(&self, store: &Store, entry: &Entry) -> Outcome {
        if let Some(ip) = store.index.first_referrer(&entry.id, &[Role::PublicIp]) {
            refuse!("InUsePublicIpPrefixCannotBeDeleted", "Prefix {} is in use by {ip}.", entry.id);
        }
        Ok(())
    }
}
