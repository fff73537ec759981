//! Who may reach a Service.

use std::collections::BTreeSet;
use std::sync::Arc;

use azure::Name;
use ipnet::IpNet;
use k8s_openapi::api::core::v1 as core;
use reconcile::Family;
use serde::{Deserialize, Serialize};

use super::annotation::{self as a, Annotation};
use super::reader::{Reader, invalid, too_long};
use super::value::{Sifted, Value, exceeded_limit};

const INTERNET: &str = "Internet";
/// The service tag of the health probes.
pub const PROBES: &str = "AzureLoadBalancer";
const SPEC_RANGES: &str = "spec.loadBalancerSourceRanges";

/// The sources of one allow rule, sorted as text: one service tag, or ranges.
pub type Sources = Arc<[Name]>;

/// It is stored as JSON in the last applied settings and in the ledger, so a field keeps its name there, and an
/// older record gives a new field its default. The methods that decide take it apart without `..`, so that
/// the compiler leads a new field to them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Access {
    /// Aggregated and sorted, since Azure refuses overlapping ranges in one rule.
    ranges: Vec<IpNet>,
    #[serde(rename = "tags")]
    service_tags: BTreeSet<String>,
    /// The Service lists the sources to admit, even if none of them is valid.
    pub is_restricted: bool,
    /// It has deny entries. The stages go by this alone to put those ahead of rules and of new Nodes.
    pub denies_others: bool,
    /// Its owner keeps the security rules.
    opts_out: bool,
}

impl Access {
    /// Those of both families; `None` unless it is restricted.
    pub fn all_sources(&self) -> Option<Vec<Name>> {
        let lists = Family::BOTH.into_iter().flat_map(|family| self.sources(family));
        let all: BTreeSet<_> = lists.flat_map(|list| list.to_vec()).collect();
        self.is_restricted.then(|| all.into_iter().collect())
    }

    pub fn read(spec: &core::ServiceSpec, reader: &mut Reader<'_>) -> Self {
        let mut access = Self::named_sources(spec, reader);
        let is_internal = reader.is_on(&a::INTERNAL);
        let denies_others = reader.is_on(&a::DENY_OTHERS);
        access.denies_others |= denies_others && access.is_restricted;
        if denies_others && !access.is_restricted {
            let effect = "has no effect without source ranges or service tags";
            reader.warn("ConflictConfiguration", format!("{}: {effect}", a::DENY_OTHERS.key()));
        }
        // A Service that may have been meant to be private admits only the sources that it names.
        if has_subnet_alone(reader)
            | reader.is_presumed_on(&a::INTERNAL)
            | reader.is_presumed_on(&a::NO_SECURITY_RULES)
        {
            return Self { is_restricted: true, ..access };
        }
        if reader.is_on(&a::NO_SECURITY_RULES) {
            if access.is_restricted {
                let key = a::NO_SECURITY_RULES.key();
                let message = format!("{key}: Azure does not enforce the Service's sources");
                reader.warn("ConflictConfiguration", message);
            }
            return Self { opts_out: true, ..Self::default() };
        }
        if !access.is_restricted && !is_internal {
            access.service_tags.insert(INTERNET.to_owned());
        }
        access
    }

    fn named_sources(spec: &core::ServiceSpec, reader: &mut Reader<'_>) -> Self {
        let mut sieve = Sieve { reader, any_invalid: false };
        let listed = || spec.load_balancer_source_ranges.iter().flatten().map(String::as_str);
        let mut ranges: Vec<IpNet> = match exceeded_limit::<IpNet>(listed()) {
            Some(limit) => sieve.refuse(SPEC_RANGES, limit),
            None => sieve.valid("InvalidSourceRanges", SPEC_RANGES, Sifted::of(listed())),
        };
        let in_spec = !ranges.is_empty();
        for annotation in [a::ALLOWED_RANGES, a::SOURCE_RANGES] {
            let annotated = sieve.annotated("InvalidAllowedIPRanges", &annotation);
            if in_spec && !annotated.is_empty() {
                let key = annotation.key();
                sieve.reader.reject(format!("{key}: cannot be set together with {SPEC_RANGES}"));
            }
            ranges.extend(annotated);
        }
        let tags = sieve.annotated("InvalidAllowedServiceTags", &a::ALLOWED_TAGS);
        if in_spec && !tags.is_empty() {
            let key = a::ALLOWED_TAGS.key();
            let message = format!("kube-proxy drops what {key} admits from outside {SPEC_RANGES}");
            sieve.reader.warn("ConflictConfiguration", message);
        }
        Self {
            is_restricted: sieve.any_invalid || !ranges.is_empty() || !tags.is_empty(),
            denies_others: sieve.any_invalid,
            ranges: IpNet::aggregate(&ranges),
            service_tags: tags.into_iter().map(|tag| tag.0).collect(),
            opts_out: false,
        }
    }

    /// What a public Service admits if it names no source.
    pub fn internet() -> Self {
        Self::of_rule(std::iter::once(INTERNET))
    }

    /// What an allow rule with these sources admits.
    pub fn of_rule<'s>(sources: impl Iterator<Item = &'s str>) -> Self {
        let (mut ranges, mut tags) = (Vec::new(), BTreeSet::new());
        for source in sources {
            match IpNet::parse(source) {
                Some(range) => ranges.push(range),
                None => drop(tags.insert(source.to_owned())),
            }
        }
        let is_restricted = !tags.iter().any(|it| it == "*" || it.eq_ignore_ascii_case(INTERNET));
        Self {
            ranges: IpNet::aggregate(&ranges),
            service_tags: tags,
            is_restricted,
            ..Self::default()
        }
    }

    /// What both admit. A refused Service gets its last applied access, narrowed by its present one.
    #[must_use]
    pub fn narrowed_by(&self, other: &Self) -> Self {
        let Self { ranges, service_tags, is_restricted, denies_others, opts_out: _ } = other;
        if !is_restricted {
            return self.clone();
        }
        if !self.is_restricted && !self.opts_out {
            return other.clone();
        }
        let ranges = self.ranges.iter().chain(ranges).copied();
        let ranges = ranges.filter(|range| self.covers(range) && other.covers(range));
        let both_admit = |tag: &&String| {
            Family::BOTH
                .iter()
                .all(|family| self.admits(tag, *family) && other.admits(tag, *family))
        };
        Self {
            ranges: IpNet::aggregate(&ranges.collect()),
            service_tags: self
                .service_tags
                .union(service_tags)
                .filter(both_admit)
                .cloned()
                .collect(),
            is_restricted: true,
            denies_others: self.denies_others || *denies_others,
            opts_out: false,
        }
    }

    /// Whether it needs security rules. If not, Azure's default rules or its owner's decide.
    pub fn needs_rules(&self) -> bool {
        let Self { ranges: _, service_tags, is_restricted, denies_others: _, opts_out: _ } = self;
        *is_restricted || !service_tags.is_empty()
    }

    /// The sources of each allow rule: one rule for each tag and one for all ranges.
    pub fn sources(&self, family: Family) -> impl Iterator<Item = Sources> {
        let ranges = self.ranges.iter().filter(|range| Family::of(range.addr()) == family);
        let mut ranges: Vec<String> = ranges.map(IpNet::to_string).collect();
        ranges.sort();
        let tags = self.service_tags.iter().map(|tag| Sources::from([tag.as_str().into()]));
        tags.chain((!ranges.is_empty()).then(|| ranges.into_iter().map(Name::from).collect()))
    }

    /// Whether a rule's source lies within what was asked for. Health probes always do.
    pub fn admits(&self, source: &str, family: Family) -> bool {
        let is_everyone = |it: &IpNet| it.prefix_len() == 0 && Family::of(it.addr()) == family;
        let Self { ranges, service_tags, is_restricted, denies_others: _, opts_out: _ } = self;
        !is_restricted
            || source == PROBES
            || match IpNet::parse(source) {
                Some(range) => self.covers(&range),
                None => {
                    service_tags.iter().any(|tag| tag.eq_ignore_ascii_case(source))
                        || ranges.iter().any(is_everyone)
                }
            }
    }

    fn covers(&self, range: &IpNet) -> bool {
        let after = self.ranges.partition_point(|it| it.network() <= range.network());
        self.ranges[..after].last().is_some_and(|it| it.contains(range))
    }
}

/// A subnet without the switch that gives it a meaning would leave the Service public.
fn has_subnet_alone(reader: &mut Reader<'_>) -> bool {
    let has_subnet = reader.text(&a::SUBNET).is_some_and(|it| !it.trim().is_empty());
    let is_alone = has_subnet && reader.text(&a::INTERNAL).is_none();
    if is_alone {
        let (subnet, internal) = (a::SUBNET.key(), a::INTERNAL.key());
        reader.reject(format!(
            "{subnet}: a subnet is for an internal Service; set {internal} to `true` or `false`"
        ));
    }
    is_alone
}

/// Passes the valid entries of source lists, and warns of the rest.
struct Sieve<'r, 'a> {
    reader: &'r mut Reader<'a>,
    any_invalid: bool,
}

impl Sieve<'_, '_> {
    fn annotated<T: Value>(
        &mut self,
        reason: &'static str,
        list: &Annotation<Sifted<T>>,
    ) -> Vec<T> {
        let Some(text) = self.reader.text(list) else { return Vec::new() };
        if self.reader.is_guessed(list) {
            self.any_invalid = true;
            return Vec::new();
        }
        match Sifted::<T>::exceeded_limit(text) {
            Some(limit) => self.refuse(&list.key(), limit),
            None => self.valid(reason, &list.key(), Sifted::of(text.split(','))),
        }
    }

    /// A list that is not read still restricts.
    fn refuse<T>(&mut self, field: &str, limit: usize) -> Vec<T> {
        self.any_invalid = true;
        self.reader.reject(format!("{}, so none of them is admitted", too_long(field, limit)));
        Vec::new()
    }

    fn valid<T: Value>(&mut self, reason: &'static str, field: &str, list: Sifted<T>) -> Vec<T> {
        if !list.invalid.is_empty() {
            self.any_invalid = true;
            let problem = invalid::<T>(field, &list.invalid.join(", "));
            let effect = "only the valid entries are admitted, and all other sources are denied";
            self.reader.warn(reason, format!("{problem}; {effect}"));
        }
        list.valid
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn narrowed(applied: &str, present: &str) -> String {
        let access = |sources: &str| Access::of_rule(sources.split(' '));
        let access = access(applied).narrowed_by(&access(present));
        let sources =
            Family::BOTH.map(|family| access.sources(family).collect::<Vec<_>>().concat());
        let sources = BTreeSet::from_iter(sources.concat());
        sources.iter().map(Name::as_str).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn narrowing_keeps_only_what_both_admit() {
        for (applied, present, both) in [
            ("Internet", "10.0.0.0/8", "10.0.0.0/8"),
            ("10.0.0.0/8", "Internet", "10.0.0.0/8"),
            ("10.0.0.0/8 192.0.2.0/25", "10.1.0.0/16 192.0.2.0/24", "10.1.0.0/16 192.0.2.0/25"),
            ("10.0.0.0/8", "11.0.0.0/8", ""),
            ("ApiManagement 10.0.0.0/8", "ApiManagement", "ApiManagement"),
            ("ApiManagement", "::/0", ""),
        ] {
            assert_eq!(narrowed(applied, present), both, "{applied} by {present}");
        }
    }
}
