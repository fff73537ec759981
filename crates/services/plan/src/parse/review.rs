//! What to tell whoever creates or edits a Service, before Kubernetes stores it.
//!
//! It knows the two versions and the configuration, and nothing of Azure or of other Services.

use std::collections::BTreeSet;

use azure::{Config, Name};
use k8s_openapi::api::core::v1 as core;
use reconcile::words::first_of;
use reconcile::{Family, Labels};

use super::desired::{AddressSource, DesiredService};
use super::reader::{MOST_REPORTED, Reader};
use super::service::Service;

/// The most sources or ports that a warning lists.
const MOST_LISTED: usize = 5;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Review {
    /// The problems that this version brings, for which the controller would refuse it.
    pub refusals: Vec<String>,
    pub warnings: Vec<String>,
}

/// `old` is `None` for a new Service.
pub fn review(old: Option<&core::Service>, new: &core::Service, config: &Config) -> Review {
    if new.metadata.deletion_timestamp.is_some() {
        return Review::default();
    }
    let before = old.and_then(|it| parse(it, config));
    let Some(after) = parse(new, config) else {
        let lost = before.iter().flat_map(|it| &it.reported);
        let warnings = lost.map(|it| format!("the Service loses its address {it}")).collect();
        return Review { refusals: Vec::new(), warnings };
    };
    let known = old.filter(|_| before.is_some()).map_or(Vec::new(), |it| problems(it, config));
    // A list that was cut short may have had any problem.
    let is_known = |it: &String| known.contains(it) || known.len() >= MOST_REPORTED;
    let (standing, refusals): (Vec<_>, Vec<_>) =
        problems(new, config).into_iter().partition(is_known);

    let mut warnings: Vec<_> =
        standing.iter().map(|it| format!("the Service is still refused: {it}")).collect();
    let notices = after.notices.iter();
    let notices = notices.filter(|it| before.as_ref().is_none_or(|old| !old.notices.contains(it)));
    warnings.extend(notices.map(|it| it.message.clone()));
    if old.is_some() && after.problem.is_none() {
        let served = before.as_ref().and_then(|it| Some((it, in_effect(it)?)));
        warnings.extend(exposure(served.map(|(_, it)| it), after.asked()));
        warnings.extend(link_exposure(served.map(|(_, it)| it), after.asked()));
        warnings.extend(served.iter().flat_map(|it| lost_addresses(*it, after.asked(), config)));
    }
    Review { refusals, warnings }
}

/// `None` unless Lazuli is to serve it.
fn parse(service: &core::Service, config: &Config) -> Option<Service> {
    let mut service = service.clone();
    // An API server may give a new Service its UID only after admission.
    service.metadata.uid.get_or_insert_default();
    service.metadata.name.get_or_insert_default();
    Service::parse(&service, config).filter(|it| !it.is_leaving)
}

fn problems(service: &core::Service, config: &Config) -> Vec<String> {
    let none = Labels::new();
    let mut reader = Reader::new(service.metadata.annotations.as_ref().unwrap_or(&none));
    service.spec.iter().for_each(|spec| drop(DesiredService::read(spec, &mut reader, config)));
    reader.into_problems()
}

/// A refused Service goes on with its last applied settings. Without a record, one that has an
/// address is at most what its present restrictions leave.
fn in_effect(service: &Service) -> Option<&DesiredService> {
    match (&service.problem, &service.applied) {
        (None, _) => Some(service.asked()),
        (Some(_), Some(applied)) => Some(&applied.revision.desired),
        (Some(_), None) => (!service.reported.is_empty()).then(|| service.asked()),
    }
}

fn exposure(before: Option<&DesiredService>, after: &DesiredService) -> Vec<String> {
    let access = &after.access;
    let families = || after.addresses.keys().copied();
    let mut all = Vec::new();
    for family in families() {
        for list in access.sources(family) {
            all.extend(list.iter().map(|source| (family, source.clone())));
        }
    }
    let sources = || all.iter().cloned();
    let clients = match (access.is_restricted, after.is_internal) {
        (true, _) => listed(sources().map(|(_, it)| it).collect()),
        (false, true) => "the whole virtual network".into(),
        (false, false) if access.needs_rules() => "the Internet".into(),
        (false, false) => "whatever your own security rules admit".into(),
    };
    if clients.is_empty() {
        return Vec::new();
    }
    let opened = format!("the Service becomes reachable from {clients}");
    let Some(before) = before.filter(|it| !it.is_internal || after.is_internal) else {
        return Vec::from_iter((!after.is_internal).then_some(opened));
    };
    let mut warnings = Vec::new();
    let is_new = |(family, source): &(Family, Name)| !before.access.admits(source, *family);
    let added: BTreeSet<_> = sources().filter(is_new).map(|(_, it)| it).collect();
    let gains_rules = !after.is_internal && !before.is_internal && !before.access.needs_rules();
    if !access.is_restricted && before.access.is_restricted || gains_rules && access.needs_rules() {
        warnings.push(opened);
    } else if !added.is_empty() {
        warnings.push(format!("the Service becomes reachable from {}", listed(added)));
    }
    if before.access.denies_others && !access.denies_others && access.is_restricted {
        warnings.push("the Service no longer denies other sources in the virtual network".into());
    }
    let ports = &served_ports(after) - &served_ports(before);
    if !ports.is_empty() && !after.is_internal {
        warnings.push(format!("{} becomes reachable from {clients}", listed(ports)));
    }
    for family in families().filter(|it| !before.addresses.contains_key(it)) {
        let has_clients = !access.is_restricted || sources().any(|(at, _)| at == family);
        if has_clients && !after.is_internal {
            warnings.push(format!("the Service gets a public {family} address"));
        }
    }
    warnings
}

fn link_exposure(before: Option<&DesiredService>, after: &DesiredService) -> Option<String> {
    let (old, new) = (before.and_then(|it| it.private_link.as_ref()), after.private_link.as_ref()?);
    let is_wider =
        |old: &BTreeSet<String>, new: &BTreeSet<String>| !old.contains("*") && !new.is_subset(old);
    let Some(old) = old else {
        return Some("the Service becomes reachable through a private link service".into());
    };
    (is_wider(&old.visibility, &new.visibility) || is_wider(&old.auto_approval, &new.auto_approval))
        .then(|| "the Service becomes reachable from more subscriptions".into())
}

fn served_ports(service: &DesiredService) -> BTreeSet<Name> {
    let ports = service.listeners.iter().map(|it| it.port);
    ports.map(|it| format!("port {}/{}", it.number, it.protocol.in_names()).into()).collect()
}

fn listed(items: BTreeSet<Name>) -> String {
    first_of(MOST_LISTED, items)
}

/// Only Azure knows which address a named public IP has, or which subnet holds one, so some may stay.
fn lost_addresses(
    (service, before): (&Service, &DesiredService),
    after: &DesiredService,
    config: &Config,
) -> Vec<String> {
    let is_retagged = after.ip_tags.is_some() && after.ip_tags != before.ip_tags;
    let is_moved = match after.is_internal {
        true => after.subnet.is_some() && after.subnet != before.subnet,
        false => after.ip_group != before.ip_group || (is_retagged && !config.mutate_ip_tags),
    };
    let own = service.reported.iter().filter(|it| !before.additional_addresses.contains(it));
    let fate = |address: &std::net::IpAddr| {
        let family = Family::of(*address);
        let verb = match (before.addresses.get(&family)?, after.addresses.get(&family)) {
            (_, None) => "loses",
            _ if before.is_internal != after.is_internal => "loses",
            (_, Some(source)) if source.pins(None, Some(*address)) => return None,
            (old, Some(new)) if old == new && !is_moved => return None,
            (_, Some(AddressSource::Address { .. })) => "loses",
            // A private frontend keeps the address that it has.
            (_, Some(AddressSource::Any)) if after.is_internal && !is_moved => return None,
            _ => "may lose",
        };
        Some(format!("the Service {verb} its address {address}"))
    };
    own.filter_map(fate).collect()
}
