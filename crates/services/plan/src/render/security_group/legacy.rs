//! The in-tree provider's security rules.
//!
//! An entry goes with its Service, or the last that shares it, or as soon as it admits more than a Service asks
//! for. Until then it is only reported, unless the operator asks for more: the oldest have the
//! destination `*`, so other traffic may have come to rely on them.

use std::net::IpAddr;

use azure::Name;
use reconcile::{Family, Notice};

use crate::advance::{Keeps, Progress};
use crate::assign::{Assignment, Intent};
use crate::input::Input;
use crate::observe::{LegacyRule, ObservedGroup, admits_more_than};
use crate::security_rule::ANY;

#[derive(Default)]
pub struct LegacyChanges<'a> {
    /// The rule and the destination of each entry that goes, and the Services that it goes for.
    pub removed: Vec<(&'a Name, &'a str, Vec<usize>)>,
    pub notices: Vec<(usize, Notice)>,
}

type Subject<'a> = (usize, (&'a Assignment<'a>, &'a Progress<'a>));

pub fn render<'a>(
    input: Input<'a>,
    group: &'a ObservedGroup<'a>,
    services: &'a [Assignment<'a>],
    progress: &'a [Progress<'a>],
) -> LegacyChanges<'a> {
    let mut changes = LegacyChanges::default();
    for rule in &group.legacy_rules {
        let name = &rule.resource.name;
        for destination in rule.resource.properties.all_destinations() {
            let address = destination.parse::<IpAddr>().ok();
            let all = services
                .iter()
                .zip(progress)
                .enumerate()
                .filter(|(_, (it, _))| it.observed.is_claimed);
            // Once its owner is forgotten, a rule is left to the Services at its address.
            let owner = all.clone().find(|(_, (it, _))| rule.owner.as_ref() == Some(it.id()));
            let others = all.clone().filter(|(_, (it, _))| {
                owner.is_none() && is_behind(rule, destination, address, it)
            });
            let behind: Vec<Subject<'_>> = owner.into_iter().chain(others).collect();
            let users: Vec<_> = behind
                .iter()
                .filter(|(_, (it, progress))| uses(rule, address, it, progress))
                .collect();
            let is_undercut = |(_, (it, _)): &Subject<'_>| {
                let is_wider = |at: &IpAddr| {
                    address.is_none_or(|it| it == *at)
                        && admits_more_than(rule.resource, &it.limit(input), Family::of(*at))
                };
                let pinned = it
                    .target()
                    .into_iter()
                    .flat_map(|target| target.frontends().filter_map(|it| it.address));
                let is_paused = matches!(it.intent, Intent::Pause) || it.service().is_leaving;
                let has_port =
                    it.claim.ports.contains(&rule.port) || it.claim.node_ports.contains(&rule.port);
                !is_paused
                    && has_port
                    && it.claim.addresses.iter().copied().chain(pinned).any(|at| is_wider(&at))
            };
            let undercut: Vec<_> = all.filter(is_undercut).collect();
            let is_replaced = |(_, (it, progress)): &&Subject<'_>| {
                input.settings.migrate_legacy_rules
                    && progress.is_retiring
                    && input.admit_to_security_group(it.id()).is_ok()
            };
            if !undercut.is_empty() || (!behind.is_empty() && users.iter().all(is_replaced)) {
                changes.removed.push((
                    name,
                    destination,
                    behind.iter().chain(&undercut).map(|it| it.0).collect(),
                ));
                continue;
            }
            let message = format!(
                "security rule {name} is the in-tree provider's; --migrate-legacy-rules replaces it"
            );
            changes.notices.extend(users.iter().map(|it| {
                (it.0, Notice { reason: "LegacySecurityRule", message: message.clone() })
            }));
        }
    }
    changes
}

fn is_behind(
    rule: &LegacyRule<'_>,
    destination: &str,
    address: Option<IpAddr>,
    service: &Assignment<'_>,
) -> bool {
    match (&rule.owner, address) {
        (_, Some(address)) => service.claim.addresses.contains(&address),
        (Some(_), None) => false,
        (None, None) => {
            destination == ANY
                && service.service().asked().has_legacy_shared_rule
                && service.claim.ports.contains(&rule.port)
        }
    }
}

/// Whether the Service still has the port that the rule is for, on that address.
fn uses(
    rule: &LegacyRule<'_>,
    address: Option<IpAddr>,
    service: &Assignment<'_>,
    progress: &Progress<'_>,
) -> bool {
    let is_asked = progress.flows.iter().any(|flow| {
        flow.ports.contains(&rule.port) && address.is_none_or(|address| flow.reaches(address))
    });
    // As with our own entries, those on the address of a Service that is gone close without its rules.
    if service.observed.is_absent
        && service.observed.is_known_to_have_no_rule()
        && address.is_some()
    {
        return false;
    }
    match progress.keeps {
        Keeps::Everything => {
            service.claim.ports.contains(&rule.port)
                || service.claim.node_ports.contains(&rule.port)
        }
        Keeps::Denials => is_asked || rule.resource.properties.denies(),
        Keeps::Nothing => is_asked,
    }
}
