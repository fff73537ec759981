//! The security group of `azure.json` at one moment, with one answer for every packet.
//!
//! `explain` may answer "unknown". Two such answers cannot be compared, so what cannot be resolved matches nothing here.

use std::net::IpAddr;

use azure::model::SecurityGroup;

use super::sources::{Sources, is_opaque};
use services_trace::addresses::Addresses;
use services_trace::tags::Tags;
use services_trace::{Filter, Packets};

const ANY_PORT: [&str; 3] = ["*", "0-65535", "1-65535"];

pub struct Guard {
    filter: Filter,
    tags: Tags,
}

impl Guard {
    /// Without a group, Azure's default rules decide.
    pub fn new(group: Option<&SecurityGroup>, sources: &Sources, tags: Tags) -> Self {
        let mut group = group.cloned().unwrap_or_default();
        group.properties.rules.edit().retain_mut(|rule| {
            let it = &mut rule.properties;
            it.set_sources(it.all_sources().flat_map(|it| sources.spell_out(it)).collect());
            let known = it.all_destinations().filter(|it| !is_opaque(it, &tags));
            it.set_destinations(known.map(String::from).collect());
            it.destination_groups.edit().clear();
            it.rest.remove("sourceApplicationSecurityGroups");
            it.all_source_ports().any(|ports| ANY_PORT.contains(&ports))
        });
        Self { filter: Filter::new(&group, &tags), tags }
    }

    /// Those of `sources` whose packets get through.
    pub fn admitted(
        &self,
        sources: &Addresses,
        protocol: &str,
        (destination, port): (IpAddr, u16),
    ) -> Addresses {
        self.filter.pass(&Packets { sources, tag: None, protocol, destination, port }).admitted
    }

    /// Whether all of a rule's `source` gets through.
    pub fn admits(&self, source: &str, protocol: &str, to: (IpAddr, u16)) -> bool {
        let all = self.tags.members([source].into_iter()).surely;
        !all.is_empty() && self.admitted(&all, protocol, to) == all
    }

    /// Destinations that the same rules name get the same answers, so one can stand for a thousand.
    pub fn rules_naming(&self, destination: IpAddr) -> Vec<(usize, bool)> {
        self.filter.rules_for(destination)
    }
}
