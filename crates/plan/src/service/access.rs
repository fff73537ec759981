//! Who may reach a Service.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;
use k8s_openapi::api::core::v1 as core;

use super::annotation as a;
use super::reader::{Entry, Reader, quoted, too_long};
use super::value::{Sifted, Value, exceeded_limit};
use crate::Family;

const INTERNET: &str = "Internet";
const SPEC_RANGES: &str = "spec.loadBalancerSourceRanges";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Access {
    /// Aggregated, since Azure refuses overlapping ranges in one rule.
    ranges: Vec<IpNet>,
    tags: BTreeSet<String>,
    /// The Service names its sources, even if none of them is valid.
    pub restricted: bool,
    pub denies_others: bool,
}

impl Access {
    /// A Service that has opted out of the security group gets the default, which asks for no rule.
    pub(super) fn read(spec: &core::ServiceSpec, reader: &Reader<'_>) -> Self {
        if reader.at(&a::NO_SECURITY_RULES).is_on() {
            return Self::default();
        }
        let mut sieve = Sieve { reader, any_invalid: false };
        let listed = || spec.load_balancer_source_ranges.iter().flatten().map(String::as_str);
        let mut ranges: Vec<IpNet> = match exceeded_limit::<IpNet>(listed()) {
            Some(limit) => sieve.refuse(SPEC_RANGES, limit),
            None => sieve.valid("InvalidSourceRanges", SPEC_RANGES, Some(Sifted::of(listed()))),
        };
        let in_spec = !ranges.is_empty();
        for entry in [reader.at(&a::ALLOWED_RANGES), reader.at(&a::SOURCE_RANGES)] {
            let annotated = sieve.annotated("InvalidAllowedIPRanges", &entry);
            if in_spec && !annotated.is_empty() {
                reader.reject(format!("{}: cannot be set together with {SPEC_RANGES}", entry.key));
            }
            ranges.extend(annotated);
        }
        let entry = reader.at(&a::ALLOWED_TAGS);
        let tags = sieve.annotated("InvalidAllowedServiceTags", &entry);
        let mut tags: BTreeSet<String> = tags.into_iter().map(|tag| tag.0).collect();
        if in_spec && !tags.is_empty() {
            let message =
                format!("kube-proxy drops what {} admits from outside {SPEC_RANGES}", entry.key);
            reader.warn("ConflictConfiguration", message);
        }

        let restricted = sieve.any_invalid || !ranges.is_empty() || !tags.is_empty();
        // `True` does not make a Service internal, but whoever wrote it did not ask for the Internet.
        if !restricted && reader.at(&a::INTERNAL).peek() != Some(true) {
            tags.insert(INTERNET.to_owned());
        }
        let denies_others =
            sieve.any_invalid || (!ranges.is_empty() && reader.at(&a::DENY_OTHERS).is_on());
        Self { ranges: IpNet::aggregate(&ranges), tags, restricted, denies_others }
    }

    pub fn needs_rules(&self) -> bool {
        self.restricted || !self.tags.is_empty()
    }

    /// The sources of each allow rule, sorted as text: one rule for each tag and one for all ranges.
    pub fn sources(&self, family: Family) -> impl Iterator<Item = Vec<String>> {
        let ranges = self.ranges.iter().filter(|range| Family::of(range.addr()) == family);
        let mut ranges: Vec<String> = ranges.map(IpNet::to_string).collect();
        ranges.sort();
        self.tags
            .iter()
            .map(|tag| vec![tag.clone()])
            .chain(Some(ranges).filter(|ranges| !ranges.is_empty()))
    }

    /// Whether a rule's source lies within what was asked for.
    pub fn admits(&self, source: &str, family: Family) -> bool {
        let range =
            source.parse::<IpNet>().ok().or_else(|| source.parse::<IpAddr>().ok().map(IpNet::from));
        let covers =
            |asked: &IpNet| range.map_or(asked.prefix_len() == 0, |range| asked.contains(&range));
        !self.restricted
            || self.tags.iter().any(|tag| tag.eq_ignore_ascii_case(source))
            || self.ranges.iter().filter(|asked| Family::of(asked.addr()) == family).any(covers)
    }
}

/// Passes the valid entries of source lists, and warns of the rest.
struct Sieve<'a> {
    reader: &'a Reader<'a>,
    any_invalid: bool,
}

impl Sieve<'_> {
    fn annotated<T: Value>(
        &mut self,
        reason: &'static str,
        entry: &Entry<'_, Sifted<T>>,
    ) -> Vec<T> {
        match entry.exceeded_limit() {
            Some(limit) => self.refuse(&entry.key, limit),
            None => self.valid(reason, &entry.key, entry.get()),
        }
    }

    /// A list that is not read still restricts.
    fn refuse<T>(&mut self, field: &str, limit: usize) -> Vec<T> {
        self.any_invalid = true;
        self.reader.reject(format!("{}, so none of them is admitted", too_long(field, limit)));
        Vec::new()
    }

    fn valid<T: Value>(
        &mut self,
        reason: &'static str,
        field: &str,
        list: Option<Sifted<T>>,
    ) -> Vec<T> {
        let Some(Sifted { valid, invalid }) = list else { return Vec::new() };
        if !invalid.is_empty() {
            self.any_invalid = true;
            let (entries, expected) = (quoted(&invalid.join(", ")), T::describe());
            let effect = "only the valid entries are admitted, and all other sources are denied";
            self.reader.warn(reason, format!("{field}: {entries} is not {expected}; {effect}"));
        }
        valid
    }
}
