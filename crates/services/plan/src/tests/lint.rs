use reconcile::{Action, Write};
use serde_json::{Value, json};

use super::diff::body;
use super::world::*;
use crate::lint::lint;

/// The lint's objection to a real write to `path`, once `spoil` has changed it.
fn objection(path: &str, spoil: impl FnOnce(&mut Write)) -> String {
    let mut world = World::serving(&[80], &[]);
    let theirs = json!({"name": "theirs", "properties": {"access": "Allow", "priority": 100}});
    world.resource(GROUP)["properties"]["securityRules"].as_array_mut().unwrap().push(theirs);
    world.apply("2", &[443], &[RANGES]);
    world.step();
    let mut write = world.plan().writes.into_iter().find(|it| it.target.short() == path).unwrap();
    assert_eq!(lint(&write, &world.cluster, &world.observed()), Ok(()));
    spoil(&mut write);
    lint(&write, &world.cluster, &world.observed()).unwrap_err()
}

fn list<'w>(write: &'w mut Write, name: &str) -> &'w mut Vec<Value> {
    body(write)["properties"][name].as_array_mut().unwrap()
}

#[test]
fn a_write_must_not_remove_what_is_not_its_services() {
    let rule = objection(BALANCER, |it| drop(list(it, "loadBalancingRules").remove(0)));
    assert!(rule.contains("-TCP-80, which no Service in it owns"), "{rule}");
    let theirs =
        objection(GROUP, |it| list(it, "securityRules").retain(|it| it["name"] != "theirs"));
    assert!(theirs.contains("theirs, which is not the cluster's"), "{theirs}");
}

#[test]
fn a_write_must_not_open_more_than_was_asked() {
    let why = objection(GROUP, |it| {
        let rule = &mut list(it, "securityRules").last_mut().unwrap()["properties"];
        rule["sourceAddressPrefixes"] = json!(["0.0.0.0/0"]);
    });
    assert!(why.contains("would open 198.18.0.2"), "{why}");
}

#[test]
fn a_write_must_not_repeat_a_name_or_a_priority() {
    let name = objection(BALANCER, |it| list(it, "probes").extend_from_within(..1));
    assert!(name.ends_with("twice"), "{name}");
    let priority = objection(GROUP, |it| {
        let rules = list(it, "securityRules");
        rules.last_mut().unwrap()["properties"]["priority"] =
            rules[0]["properties"]["priority"].clone();
    });
    assert!(priority.ends_with("would repeat a priority"), "{priority}");
}

#[test]
fn a_write_must_not_release_an_open_address() {
    let mut world = World::serving(&[80], &[]);
    world.apply("1", &[80], &[("azure-pip-tags", "team=web")]);
    let write = Write { action: Action::Delete, ..world.plan().writes.remove(0) };
    let why = lint(&write, &world.cluster, &world.observed()).unwrap_err();
    assert!(why.starts_with("it would release 198.18.0.1"), "{why}");
}

#[test]
fn a_write_must_not_drop_the_denial_of_a_rule_that_takes_traffic() {
    let mut world = World::serving(&[80], &[INTERNAL, RANGES, DENY]);
    world.apply("2", &[443], &[INTERNAL, RANGES]);
    world.step();
    let mut write = world.plan().writes.into_iter().find(|it| it.target.short() == GROUP).unwrap();
    assert_eq!(lint(&write, &world.cluster, &world.observed()), Ok(()));
    list(&mut write, "securityRules").retain(|it| it["properties"]["access"] != "Deny");
    let why = lint(&write, &world.cluster, &world.observed()).unwrap_err();
    assert!(why.starts_with("10.224.0.1 would no longer be denied"), "{why}");
}
