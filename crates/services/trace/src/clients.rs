//! Whose packets are followed.

use std::fmt;
use std::net::IpAddr;

use ipnet::IpNet;
use reconcile::Family;
use reconcile::words::some_of;
use services_plan::Listening;

use crate::addresses::{Addresses, range};
use crate::tags::{INTERNET, Tags, VIRTUAL_NETWORK, probe_source, public};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Clients {
    Address(IpAddr),
    Ranges(Vec<IpNet>),
    Tag(String),
}

impl Clients {
    /// Everyone who can reach a frontend of this kind.
    pub fn anyone(is_public: bool) -> Self {
        Self::Tag(if is_public { INTERNET } else { VIRTUAL_NETWORK }.into())
    }

    /// The sources that a Service names in one family; `None` if it names none in any.
    pub fn named_by(service: &Listening, family: Family) -> Option<Vec<Self>> {
        let (mut ranges, mut clients) = (Vec::new(), Vec::new());
        for source in service.sources.as_ref()? {
            match range(source) {
                Some(range) => ranges.extend((Family::of(range.addr()) == family).then_some(range)),
                None => clients.push(Self::Tag(source.to_string())),
            }
        }
        if !ranges.is_empty() {
            clients.insert(0, Self::Ranges(ranges));
        }
        Some(clients)
    }

    /// Their addresses; for a tag that cannot be resolved, where they lie and the tag.
    pub fn resolve(&self, tags: &Tags, family: Family) -> (Addresses, Option<&str>) {
        let (addresses, tag) = match self {
            Self::Address(address) => (Addresses::of([(*address).into()]), None),
            Self::Ranges(ranges) => (Addresses::of(ranges.iter().copied()), None),
            Self::Tag(tag) => match tags.resolve(tag) {
                Some(members) if tag == VIRTUAL_NETWORK => {
                    // No client has the probes' address.
                    let probes = Addresses::of([probe_source(family).into()]);
                    match tags.is_unread {
                        true => (members.possibly.without(&probes), Some(tag.as_str())),
                        false => (members.surely.without(&probes), None),
                    }
                }
                Some(members) => (members.surely, None),
                None => (public().without(&tags.virtual_network.surely), Some(tag.as_str())),
            },
        };
        (addresses.and(&Addresses::family(family)), tag)
    }
}

impl fmt::Display for Clients {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(address) => address.fmt(f),
            Self::Ranges(ranges) => f.write_str(&some_of(ranges)),
            Self::Tag(tag) if tag == INTERNET => f.write_str("the Internet"),
            Self::Tag(tag) if tag == VIRTUAL_NETWORK => f.write_str("the virtual network"),
            Self::Tag(tag) => write!(f, "the service tag {tag}"),
        }
    }
}
