//! The addresses behind service tags, as far as what was read can tell.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use azure::model::{Route, Subnet};
use reconcile::Family;
use serde_json::Value;

use crate::addresses::{Addresses, range};

pub const INTERNET: &str = "Internet";
pub const VIRTUAL_NETWORK: &str = "VirtualNetwork";
const LOAD_BALANCER: &str = "AzureLoadBalancer";

pub const PRIVATE: [&str; 5] =
    ["10.0.0.0/8", "100.64.0.0/10", "172.16.0.0/12", "192.168.0.0/16", "fc00::/7"];
const RESERVED: [&str; 5] =
    ["0.0.0.0/8", "127.0.0.0/8", "168.63.129.16", "169.254.0.0/16", "224.0.0.0/3"];

pub fn probe_source(family: Family) -> IpAddr {
    match family {
        Family::V4 => Ipv4Addr::new(168, 63, 129, 16).into(),
        Family::V6 => Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0x1234, 0x5678, 0x9abc).into(),
    }
}

pub fn public() -> Addresses {
    let others = Addresses::parse(PRIVATE.into_iter().chain(RESERVED));
    Addresses::parse(["0.0.0.0/0", "2000::/3"]).without(&others)
}

/// A set of addresses that is known only within bounds.
#[derive(Clone, Debug, Default)]
pub struct Members {
    pub surely: Addresses,
    /// Includes `surely`.
    pub possibly: Addresses,
    /// Why the two differ.
    pub doubt: Option<String>,
}

impl Members {
    pub fn exactly(addresses: Addresses) -> Self {
        Self { surely: addresses.clone(), possibly: addresses, doubt: None }
    }

    pub fn among(possibly: Addresses, doubt: String) -> Self {
        Self { surely: Addresses::default(), possibly, doubt: Some(doubt) }
    }

    pub fn or(self, other: Self) -> Self {
        Self {
            surely: self.surely.or(&other.surely),
            possibly: self.possibly.or(&other.possibly),
            doubt: other.doubt.or(self.doubt),
        }
    }
}

/// The tags as one subnet sees them.
pub struct Tags {
    pub virtual_network: Members,
    /// Not even the subnet was read.
    pub is_unread: bool,
}

impl Tags {
    /// `None` stands for what could not be read.
    pub fn new(subnet: &Subnet, network: Option<&Value>, routes: Option<&[Route]>) -> Self {
        let own = Addresses::parse(subnet.properties.all_prefixes());
        let mut members =
            Members::exactly(own.or(&Addresses::of([probe_source(Family::V4).into()])));
        let mut doubt = |among: Addresses, why: &str| {
            members.possibly = members.possibly.or(&among);
            members.doubt = Some(format!("{VIRTUAL_NETWORK} cannot be resolved in full: {why}"));
        };
        let properties = network.map_or(&Value::Null, |network| &network["properties"]);
        let peerings = items(&properties["virtualNetworkPeerings"]).iter();
        let peerings = peerings.map(|it| &it["properties"]);
        let peerings: Vec<_> = peerings.filter(|it| it["peeringState"] == "Connected").collect();
        let has_gateway = peerings.iter().any(|it| it["useRemoteGateways"] == true)
            || items(&properties["subnets"]).iter().any(|it| it["name"] == "GatewaySubnet");
        if network.is_none() || routes.is_none() {
            doubt(Addresses::parse(PRIVATE), "the network or its route table could not be read");
        } else if has_gateway {
            doubt(Addresses::parse(PRIVATE), "it holds the networks behind a gateway");
        }
        let spaces = peerings.iter().filter(|it| it["allowVirtualNetworkAccess"] != false);
        let spaces =
            spaces.map(|it| &it["remoteAddressSpace"]).chain([&properties["addressSpace"]]);
        let prefixes = spaces.flat_map(|space| items(&space["addressPrefixes"]));
        let mut known: Vec<_> = prefixes.filter_map(Value::as_str).filter_map(range).collect();
        for route in routes.into_iter().flatten() {
            match route.properties.prefix.as_deref().and_then(range) {
                Some(prefix) if prefix.prefix_len() > 0 => known.push(prefix),
                Some(all) => doubt(Addresses::of([all]), "it may hold a default route's prefix"),
                None => doubt(public(), "it may hold a route to a service tag"),
            }
        }
        let virtual_network = members.or(Members::exactly(Addresses::of(known)));
        Self { virtual_network, is_unread: false }
    }

    /// For a virtual network of which nothing was read.
    pub fn unread() -> Self {
        let why = format!("{VIRTUAL_NETWORK} cannot be resolved: the network was not read");
        let probes = Members::exactly(Addresses::of([probe_source(Family::V4).into()]));
        let virtual_network = probes.or(Members::among(Addresses::parse(PRIVATE), why));
        Self { virtual_network, is_unread: true }
    }

    /// The tags for the destinations of rules. A private address that a load balancer sends to is in the network.
    pub fn of_destinations(&self) -> Self {
        let virtual_network = match self.is_unread {
            true => Members::exactly(self.virtual_network.possibly.clone()),
            false => self.virtual_network.clone(),
        };
        Self { virtual_network, is_unread: self.is_unread }
    }

    /// `None` for a tag whose addresses only Azure knows.
    pub fn resolve(&self, tag: &str) -> Option<Members> {
        let is = |name: &str| tag.eq_ignore_ascii_case(name);
        match () {
            () if is("*") || is("Any") => Some(Members::exactly(Addresses::all())),
            () if is(VIRTUAL_NETWORK) => Some(self.virtual_network.clone()),
            () if is(INTERNET) => {
                Some(Members::exactly(public().without(&self.virtual_network.surely)))
            }
            () if is(LOAD_BALANCER) => Some(Members::exactly(Addresses::of(
                Family::BOTH.map(|it| probe_source(it).into()),
            ))),
            () => None,
        }
    }

    /// What one side of a rule names: ranges or a tag.
    pub fn members<'a>(&self, prefixes: impl Iterator<Item = &'a str>) -> Members {
        let (ranges, tags): (Vec<_>, Vec<_>) = prefixes.partition(|it| range(it).is_some());
        let unknown =
            |tag| Members::among(public(), format!("the service tag {tag} cannot be resolved"));
        let tags = tags.into_iter().map(|tag| self.resolve(tag).unwrap_or_else(|| unknown(tag)));
        tags.fold(Members::exactly(Addresses::parse(ranges)), Members::or)
    }

    /// An application security group stands for NICs of the virtual network.
    pub fn group_members(&self, name: &str) -> Members {
        let nics = self.virtual_network.surely.or(&Addresses::parse(PRIVATE));
        let nics = nics.and(&self.virtual_network.possibly).without(&Addresses::parse(RESERVED));
        Members::among(nics, format!("the application security group {name} cannot be resolved"))
    }
}

pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}
