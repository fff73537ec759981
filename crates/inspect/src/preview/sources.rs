//! Who may send packets, as sets of addresses and in the words of security rules.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use azure::Name;
use azure::model::{SecurityGroup, Subnet};
use ipnet::{IpNet, Ipv4Net, Ipv6Net};
use reconcile::Family;
use serde_json::Value;

use services_trace::addresses::{Addresses, range};
use services_trace::tags::{
    INTERNET, Members, PRIVATE, Tags, VIRTUAL_NETWORK, probe_source, public,
};

/// Within 240.0.0.0/4 and 100::/64, which no host can have.
const FIRST_IPV4: Ipv4Addr = Ipv4Addr::new(240, 0, 0, 0);
const FIRST_IPV6: Ipv6Addr = Ipv6Addr::new(0x100, 0, 0, 0, 0, 0, 0, 0);

pub struct Sources {
    virtual_network: Addresses,
    /// Only Azure knows the addresses of these service tags, so each gets a stand-in on the Internet.
    opaque_tags: Vec<Name>,
}

impl Sources {
    /// Without the `virtual_network`, or if it has a gateway, every private address counts as inside it.
    pub fn new<'a>(
        virtual_network: Option<&Value>,
        groups: impl Iterator<Item = &'a SecurityGroup>,
    ) -> Self {
        let tags = Tags::new(&Subnet::default(), virtual_network, Some(&[]));
        let rules = groups.flat_map(|group| group.properties.rules.iter());
        let named = rules.flat_map(|rule| rule.properties.all_sources());
        let opaque: BTreeSet<_> = named.filter(|it| is_opaque(it, &tags)).map(Name::from).collect();
        let probes = Addresses::of([probe_source(Family::V4).into()]);
        Self {
            virtual_network: tags.virtual_network.possibly.without(&probes),
            opaque_tags: opaque.into_iter().collect(),
        }
    }

    /// The tags as the security group sees them. An address that is yet to be assigned is `inside` too.
    pub fn tags(&self, inside: impl Iterator<Item = IpAddr>) -> Tags {
        let all = self.virtual_network.or(&Addresses::of(inside.map(IpNet::from)));
        let mut tags = Tags::new(&Subnet::default(), None, None);
        tags.virtual_network = Members::exactly(all);
        tags
    }

    /// A rule's source with the stand-ins that it covers.
    pub fn spell_out(&self, source: &str) -> Vec<String> {
        let is_internet = source.eq_ignore_ascii_case(INTERNET);
        let covered = self.stand_ins().filter(|(tag, _)| is_internet || *tag == source);
        let mut spelled: Vec<_> = covered.map(|(_, address)| address.to_string()).collect();
        if is_internet || spelled.is_empty() {
            spelled.push(source.into());
        }
        spelled
    }

    /// All who have a route to a frontend.
    pub fn toward(&self, is_public: bool, family: Family) -> Addresses {
        let all = match is_public {
            true => self.internet(),
            false => self.virtual_network.or(&Addresses::parse(PRIVATE)),
        };
        all.and(&Addresses::family(family))
    }

    /// The names of `set`, and of what those names cover beyond it.
    pub fn name(&self, set: &Addresses, is_public: bool, family: Family) -> [Vec<String>; 2] {
        let (tag, whole) = match is_public {
            true => (INTERNET, self.internet()),
            false => (VIRTUAL_NETWORK, self.virtual_network.clone()),
        };
        let (listed, except) = (self.list(set, family), self.list(&whole.without(set), family));
        let beyond = self.list(&set.without(&whole), family);
        if set.and(&whole).is_empty() || listed.len() <= except.len() + beyond.len() {
            return [listed, Vec::new()];
        }
        [[vec![tag.to_owned()], beyond].concat(), except]
    }

    fn internet(&self) -> Addresses {
        let stand_ins = Addresses::of(self.stand_ins().map(|(_, address)| address.into()));
        public().without(&self.virtual_network).or(&stand_ins)
    }

    fn stand_ins(&self) -> impl Iterator<Item = (&Name, IpAddr)> {
        self.opaque_tags.iter().zip(0..).flat_map(|(tag, number)| {
            let v4 = Ipv4Addr::from_bits(FIRST_IPV4.to_bits() + number);
            let v6 = Ipv6Addr::from_bits(FIRST_IPV6.to_bits() + u128::from(number));
            [(tag, v4.into()), (tag, v6.into())]
        })
    }

    fn list(&self, set: &Addresses, family: Family) -> Vec<String> {
        let tagged =
            self.stand_ins().filter(|(_, it)| Family::of(*it) == family && set.contains(*it));
        let (mut names, stand_ins): (Vec<_>, Vec<_>) =
            tagged.map(|(tag, address)| (tag.to_string(), IpNet::from(address))).unzip();
        let whole = match family {
            Family::V4 => Ipv4Net::default().into(),
            Family::V6 => Ipv6Net::default().into(),
        };
        add_ranges(&set.without(&Addresses::of(stand_ins)), whole, &mut names);
        names
    }
}

pub fn is_opaque(prefix: &str, tags: &Tags) -> bool {
    range(prefix).is_none() && tags.resolve(prefix).is_none()
}

/// Adds the fewest ranges that make up the part of `set` that lies `within`.
fn add_ranges(set: &Addresses, within: IpNet, ranges: &mut Vec<String>) {
    let whole = Addresses::of([within]);
    let part = set.and(&whole);
    if part.is_empty() {
        return;
    }
    if part == whole {
        return ranges.push(within.to_string());
    }
    for half in within.subnets(within.prefix_len() + 1).into_iter().flatten() {
        add_ranges(&part, half, ranges);
    }
}
