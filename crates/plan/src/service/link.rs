//! The private link service that a Service asks for.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use azure::Name;

use super::annotation::{self as a, Annotation};
use super::reader::Reader;
use super::value::Spaces;

const EVERYONE: &str = "*";

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct LinkSpec {
    pub name: Option<Name>,
    pub subnet: Option<Name>,
    /// The first is the primary one.
    pub static_addresses: Vec<Ipv4Addr>,
    pub dynamic_addresses: usize,
    pub fqdns: BTreeSet<String>,
    pub visibility: BTreeSet<String>,
    pub auto_approval: BTreeSet<String>,
    pub proxy_protocol: bool,
    /// Only a Service that sets no option may use another's private link service.
    pub has_options: bool,
}

impl LinkSpec {
    pub(super) fn read(reader: &Reader<'_>) -> Option<Self> {
        if !reader.at(&a::LINK).is_on() {
            return None;
        }
        reader.at(&a::LINK_GROUP).get();
        let mut static_addresses =
            reader.at(&a::LINK_ADDRESSES).get().map(|list| list.0).unwrap_or_default();
        let mut seen = BTreeSet::new();
        static_addresses.retain(|address| seen.insert(*address));
        let entry = reader.at(&a::LINK_ADDRESS_COUNT);
        let count = entry.get().map_or(0, |count| count.0 as usize);
        if count < static_addresses.len() {
            reader.reject(format!(
                "{}: {count} is less than the {} static addresses",
                entry.key,
                seen.len()
            ));
        }
        let set = |annotation: &Annotation<Spaces<String>>| -> BTreeSet<String> {
            reader.at(annotation).get().into_iter().flat_map(|list| list.0).collect()
        };
        let mut visibility = set(&a::LINK_VISIBILITY);
        if visibility.contains(EVERYONE) {
            visibility.retain(|subscription| subscription == EVERYONE);
        }
        let options = [
            reader.at(&a::LINK_NAME).text().is_some(),
            reader.at(&a::LINK_SUBNET).text().is_some(),
            reader.at(&a::LINK_ADDRESS_COUNT).text().is_some(),
            reader.at(&a::LINK_ADDRESSES).text().is_some(),
            reader.at(&a::LINK_FQDNS).text().is_some(),
            reader.at(&a::LINK_VISIBILITY).text().is_some(),
            reader.at(&a::LINK_AUTO_APPROVAL).text().is_some(),
            reader.at(&a::LINK_PROXY_PROTOCOL).text().is_some(),
        ];
        Some(Self {
            name: reader.at(&a::LINK_NAME).get(),
            subnet: reader.at(&a::LINK_SUBNET).get(),
            dynamic_addresses: count.saturating_sub(static_addresses.len()),
            static_addresses,
            fqdns: set(&a::LINK_FQDNS),
            visibility,
            auto_approval: set(&a::LINK_AUTO_APPROVAL),
            proxy_protocol: reader.at(&a::LINK_PROXY_PROTOCOL).is_on(),
            has_options: options.contains(&true),
        })
    }
}
