//! The in-tree provider's security rules: `{Service}-TCP-80-Internet` and `shared-TCP-80-Internet`.
//!
//! One goes with the last Service behind it. Until then it is only reported, unless the operator
//! asks for more: the oldest have the destination `*`, so other traffic may have come to rely on them.

use std::net::IpAddr;

use azure::model::SecurityRule;

use super::claims::{Cases, Claims, concerns};
use super::shape;
use crate::planner::Round;
use crate::planner::case::Case;
use crate::{Family, ServiceId};

/// A destination to take out of a rule, and on whose behalf.
pub type Retired<'r, 'a> = (String, Cases<'r, 'a>);

pub struct Legacy<'c, 'r, 'a> {
    pub(super) round: &'r Round<'a>,
    pub cases: &'r [Case<'a>],
    pub claims: &'c Claims<'r, 'a>,
    pub group: &'r azure::ResourceId,
}

impl<'r, 'a> Legacy<'_, 'r, 'a> {
    pub fn retire(&self, rule: &SecurityRule) -> Vec<Retired<'r, 'a>> {
        if !has_legacy_name(rule) {
            return Vec::new();
        }
        let owner = ServiceId::in_name(&rule.name);
        let destinations = rule.properties.all_destinations();
        let retired = destinations.filter_map(|destination| {
            let address = destination.parse::<IpAddr>().ok();
            let is_behind = |case: &&Case<'a>| match (&owner, address) {
                (Some(owner), _) => case.id() == owner,
                (None, Some(address)) => self.has(case, address),
                (None, None) => {
                    destination == "*"
                        && case.service.footprint.has_legacy_shared_rule
                        && concerns(rule, case)
                }
            };
            let behind: Cases<'r, 'a> = self.cases.iter().filter(is_behind).collect();
            self.is_over(rule, address, &behind).then(|| (destination.to_owned(), behind))
        });
        retired.collect()
    }

    fn has(&self, case: &Case<'a>, address: IpAddr) -> bool {
        let traced = self.claims.traced.get(&address);
        traced.is_some_and(|cases| cases.iter().any(|it| it.id() == case.id()))
            || (case.is_kept() && self.claims.built_addresses(case).contains(&address))
    }

    fn is_over(
        &self,
        rule: &SecurityRule,
        address: Option<IpAddr>,
        behind: &[&'r Case<'a>],
    ) -> bool {
        if behind.iter().any(|case| case.may_change(self.round, self.group).is_err()) {
            return false;
        }
        let exact = |case: &Case<'a>| self.claims.exact.get(case.id());
        let has_left = |case: &Case<'a>| {
            // A deny rule outlives the load-balancing rules that it guards.
            let is_guarding = rule.properties.denies()
                && case.holdings.iter().any(|holding| !holding.rules.is_empty());
            let is_removed = !case.is_kept()
                && case.target().is_none()
                && (case.service.is_leaving() || address.is_some());
            let has_moved = address.zip(case.target()).is_some_and(|(address, target)| {
                exact(case).is_some_and(|now| !now.contains(&address))
                    && !target.addresses().any(|it| it == address)
                    && self.has(case, address)
            });
            (is_removed && !is_guarding) || has_moved
        };
        let (left, staying): (Cases<'r, 'a>, Cases<'r, 'a>) =
            behind.iter().partition(|case| has_left(case));
        let is_own = ServiceId::in_name(&rule.name).is_some();
        if !left.is_empty() && !staying.iter().any(|case| is_own || concerns(rule, case)) {
            return true;
        }
        if self.round.settings.migrate_legacy_rules
            && !staying.is_empty()
            && staying.iter().all(|case| exact(case).is_some())
        {
            return true;
        }
        for case in staying {
            if case.service.is_leaving() {
                case.wait("removing its load-balancing rules");
                continue;
            }
            let access = &case.service.footprint.access;
            let is_wider = !rule.properties.denies()
                && !rule
                    .properties
                    .all_sources()
                    .all(|source| access.admits(source, address.map_or(Family::V4, Family::of)));
            let wider =
                if is_wider { ", and admits sources that the Service does not" } else { "" };
            let remedy = "--migrate-legacy-rules replaces it";
            case.warn(
                "LegacySecurityRule",
                format!("security rule {} is the in-tree provider's{wider}; {remedy}", rule.name),
            );
        }
        false
    }
}

fn has_legacy_name(rule: &SecurityRule) -> bool {
    let mut parts = rule.name.split('-');
    let is_ours =
        parts.next().is_some_and(|start| start == "shared" || ServiceId::in_name(start).is_some());
    let parts: Vec<&str> = parts.collect();
    let is_port = |pair: &[&str]| matches!(pair, ["TCP" | "UDP" | "SCTP", port, _] if port.parse::<u16>().is_ok());
    is_ours && !shape::is_ours(rule) && parts.windows(3).any(is_port)
}
