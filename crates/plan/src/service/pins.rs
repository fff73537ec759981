//! What a Service names, and so expects to exist.

use std::net::IpAddr;

use azure::{Kind, Name, ResourceGroup, ResourceId};

use super::{Mode, Service, Source, Wish};
use crate::Family;

/// A public IP that the Service asks for and that Lazuli does not create.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Pin {
    Named { id: ResourceId, family: Family },
    Address { group: ResourceGroup, address: IpAddr },
}

impl Service {
    pub fn pins(&self) -> Vec<Pin> {
        let Wish::Serve(spec) = &self.wish else { return Vec::new() };
        let group = &self.footprint.ip_group;
        let pin = |(&family, source): (&Family, &Source)| match source {
            Source::Named { name, .. } => {
                Some(Pin::Named { id: group.resource(Kind::PUBLIC_IP, name), family })
            }
            Source::Address { address, .. } => {
                Some(Pin::Address { group: group.clone(), address: *address })
            }
            Source::Any | Source::Prefix(_) => None,
        };
        spec.sources.iter().filter(|_| !spec.internal).filter_map(pin).collect()
    }

    /// Those that it may be served by, on the Basic SKU.
    pub fn machine_sets(&self) -> &[Name] {
        match &self.wish {
            Wish::Serve(spec) if let Mode::Among(sets) = &spec.mode => sets,
            _ => &[],
        }
    }
}
