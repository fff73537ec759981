//! The security group without what a failed write of ours left in it.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::net::IpAddr;

use azure::model::{SecurityGroup, SecurityRule};

use super::compact;
use super::shape::{self, Form, Shape};
use crate::planner::Round;

/// See [`crate::planner::built::rewound`].
pub(super) fn rewound<'a>(round: &Round<'a>, found: &'a SecurityGroup) -> Cow<'a, SecurityGroup> {
    let Some(before) = round.view.before_failure::<SecurityGroup>(&found.id) else {
        return Cow::Borrowed(found);
    };
    let (ours, foreign): (Vec<_>, Vec<_>) =
        found.properties.rules.iter().partition(|rule| shape::is_ours(rule));
    let mut restored: Vec<SecurityRule> =
        before.properties.rules.iter().filter(|rule| shape::is_ours(rule)).cloned().collect();
    // A second cluster writes rules of the same names, and may have done so since.
    let attempted = round.view.observed.attempted.get(&found.id);
    let is_theirs = |address: &IpAddr| !attempted.is_some_and(|it| it.contains(address));
    let mut added = Vec::new();
    for rule in ours {
        let mut theirs: Vec<_> = shape::addresses(rule).filter(is_theirs).collect();
        match restored.iter_mut().find(|it| it.name == rule.name) {
            Some(old) => {
                // Someone may have moved it since, to put a rule of their own first.
                old.properties.priority = rule.properties.priority;
                theirs.retain(|address| shape::addresses(old).all(|it| it != *address));
                if !theirs.is_empty() {
                    let listed = old.properties.all_destinations().map(str::to_owned);
                    let all = listed.chain(theirs.iter().map(IpAddr::to_string)).collect();
                    old.properties.set_destinations(all);
                }
            }
            // Our write may have moved addresses here, between plain and compact rules.
            None if Form::of(rule) == Form::Compact || compact::is_in_use(before) => {}
            None if theirs.is_empty() => {}
            None => {
                let mut rule = rule.clone();
                rule.properties.set_destinations(theirs.iter().map(IpAddr::to_string).collect());
                added.push(rule);
            }
        }
    }
    let mut group = found.clone();
    group.properties.rules = foreign.into_iter().cloned().chain(restored).chain(added).collect();
    part_priorities(group.properties.rules.edit(), found);
    Cow::Owned(group)
}

/// Others may have taken the priority of a rule that our write removed. It then gets a free one.
fn part_priorities(rules: &mut Vec<SecurityRule>, found: &SecurityGroup) {
    let has_stayed =
        |rule: &SecurityRule| found.properties.rules.iter().any(|it| it.name == rule.name);
    let place = |it: &SecurityRule| (it.properties.direction.clone(), it.properties.priority);
    let held: BTreeSet<_> = rules.iter().filter(|it| has_stayed(it)).map(place).collect();
    let mut taken = rules.iter().filter_map(|it| it.properties.priority).collect();
    rules.retain_mut(|rule| {
        if has_stayed(rule) || !held.contains(&place(rule)) {
            return true;
        }
        rule.properties.priority = Shape::of(rule).and_then(|shape| shape.priority(&taken));
        taken.extend(rule.properties.priority);
        rule.properties.priority.is_some()
    });
}
