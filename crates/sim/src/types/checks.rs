//! Checks that several resource types share.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use serde_json::Value;

use super::{ResourceType, Write};
use crate::Limits;
use crate::exchange::{Outcome, Refusal, refuse};
use crate::id::Id;
use crate::json::Json;

pub fn dangling(source: &Id, target: &Id) -> Refusal {
    let message = format!("Resource {target} referenced by resource {source} was not found.");
    Refusal::network(400, "InvalidResourceReference", message)
}

pub fn name(name: &str, longest: usize) -> Outcome {
    let valid = name.len() <= longest
        && name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.ends_with(|last: char| last.is_ascii_alphanumeric() || last == '_')
        && name
            .chars()
            .all(|character| character.is_ascii_alphanumeric() || "_.-".contains(character));
    if !valid {
        refuse!(
            "InvalidResourceName",
            "Resource name {name} is invalid. It takes up to {longest} letters, digits, '_', '.' and '-'."
        );
    }
    Ok(())
}

pub fn tags(body: &Value, limits: &Limits) -> Outcome {
    let refusal = |code, message: String| Err(Refusal::new(400, code, message));
    let tags = match &body["tags"] {
        Value::Null => return Ok(()),
        Value::Object(tags) => tags,
        _ => return refusal("InvalidRequestContent", "The tags are not an object.".into()),
    };
    if tags.len() > limits.tags {
        return refusal(
            "InvalidTag",
            format!("There are {} tags, and at most {} are allowed.", tags.len(), limits.tags),
        );
    }
    let mut seen = BTreeSet::new();
    for (key, value) in tags {
        if key.is_empty() || key.chars().count() > 512 {
            return refusal(
                "InvalidTagNameLength",
                format!("The tag name '{key}' must have 1 to 512 characters."),
            );
        }
        if key.contains(['<', '>', '%', '&', '\\', '?', '/']) {
            return refusal(
                "InvalidTagNameCharacters",
                format!("The tag name '{key}' has a reserved character."),
            );
        }
        if !seen.insert(key.to_lowercase()) {
            return refusal(
                "DuplicateTagName",
                format!("The tag name '{key}' occurs twice, in different case."),
            );
        }
        if value.is("null") {
            return refusal("InvalidTagValue", format!("Tag '{key}' has the reserved value null."));
        }
        if value.as_str().is_none_or(|value| value.chars().count() > 256) {
            return refusal(
                "InvalidTagValueLength",
                format!("The value of tag '{key}' must be text of up to 256 characters."),
            );
        }
    }
    Ok(())
}

/// The sent location in its short form, such as `eastus`.
pub fn location(id: &Id, sent: &Value, old: Option<&Value>) -> Outcome<String> {
    let short = |body: &Value| body["location"].text().replace(' ', "").to_lowercase();
    let location = short(sent);
    if location.is_empty() || !location.chars().all(|character| character.is_ascii_alphanumeric()) {
        return Err(Refusal::new(
            400,
            "LocationRequired",
            format!("Resource {id} needs a valid location."),
        ));
    }
    match old.map(short) {
        Some(old) if !old.is_empty() && old != location => Err(Refusal::new(
            409,
            "InvalidResourceLocation",
            format!("Resource {id} already exists in {old}."),
        )),
        _ => Ok(location),
    }
}

/// A PUT of a resource in an edge zone must name that zone, and no resource can move into one.
pub fn edge_zone(id: &Id, sent: &Value, old: &Value) -> Outcome {
    let zone = old["extendedLocation"]["name"].text();
    if sent["extendedLocation"]["name"].is(zone) {
        return Ok(());
    }
    let message = format!("Resource {id} already exists, with the extended location '{zone}'.");
    Err(Refusal::new(409, "InvalidExtendedLocation", message))
}

/// Checks that the children are objects with valid, distinct names, and gives them their IDs and types.
pub fn structure(kind: &dyn ResourceType, id: &Id, body: &mut Value) -> Outcome {
    let has_properties =
        |part: &Value| part.is_object() && part.get("properties").is_none_or(Value::is_object);
    if !has_properties(body) {
        refuse!("InvalidRequestFormat", "The properties of {id} are not an object.");
    }
    for collection in kind.children() {
        let list = body.prop(collection);
        if !(list.is_null() || list.is_array()) || !list.items().iter().all(has_properties) {
            refuse!("InvalidRequestFormat", "The {collection} of {id} are not a list of objects.");
        }
        let (mut seen, type_name) = (BTreeSet::new(), format!("{}/{collection}", kind.name()));
        for child in body.items_at(&["properties", collection]) {
            let child_id = id.child(collection, child["name"].text());
            if name(child["name"].text(), 80).is_err() {
                refuse!("InvalidResourceName", "Resource {child_id} has an invalid name.");
            }
            child.set("id", child_id.as_str());
            child.set("type", type_name.as_str());
            if !seen.insert(child_id.clone()) {
                refuse!("DuplicateResourceName", "Resource {child_id} occurs twice.");
            }
        }
    }
    Ok(())
}

/// A required whole-number property within a range.
pub fn number(part: &Value, key: &str, range: RangeInclusive<i64>, code: &str) -> Outcome<i64> {
    match part.prop(key).as_i64() {
        Some(number) if range.contains(&number) => Ok(number),
        _ => refuse!(
            code,
            "{key} of {} is {}. It must be from {} to {}.",
            part["id"].text(),
            part.prop(key),
            range.start(),
            range.end()
        ),
    }
}

/// A required property that is one of some words, in any case. It is stored as Azure spells it.
pub fn word(part: &mut Value, key: &str, words: &[&'static str]) -> Outcome<&'static str> {
    let Some(word) = words.iter().find(|word| part.prop(key).is(word)) else {
        refuse!(
            "InvalidRequestFormat",
            "{key} of {} is {}. It must be one of {}.",
            part["id"].text(),
            part.prop(key),
            words.join(", ")
        );
    };
    part.props().set(key, *word);
    Ok(word)
}

pub fn count(id: &Id, what: &str, count: usize, limit: usize, code: &str) -> Outcome {
    if count > limit {
        refuse!(code, "Resource {id} would have {count} {what}. The limit is {limit}.");
    }
    Ok(())
}

/// Fills in the SKU, which is Basic unless given, and returns whether it is Basic.
pub fn sku(id: &Id, body: &mut Value) -> Outcome<bool> {
    body.slot("sku").fill(&serde_json::json!({"name": "Basic", "tier": "Regional"}));
    let Some(name) = ["Basic", "Standard"].into_iter().find(|name| body["sku"]["name"].is(name))
    else {
        refuse!("InvalidRequestFormat", "Resource {id} has the unknown SKU {}.", body["sku"]);
    };
    body.slot("sku").set("name", name);
    Ok(name == "Basic")
}

/// Zones must exist, and cannot change once the resource does.
pub fn zones(write: &Write, part: &Value, old: Option<&Value>) -> Outcome {
    let zones = |part: &Value| {
        part["zones"].items().iter().map(|zone| zone.text().to_owned()).collect::<BTreeSet<_>>()
    };
    let (id, wanted) = (part["id"].text(), zones(part));
    match old {
        Some(old) if zones(old) != wanted => {
            refuse!(
                "ResourceAvailabilityZonesCannotBeModified",
                "The zones of resource {id} cannot change."
            )
        }
        None if wanted.iter().any(|zone| !write.settings.zones.contains(zone)) => {
            refuse!(
                "InvalidAvailabilityZone",
                "Resource {id} names a zone that the region does not have."
            )
        }
        _ => Ok(()),
    }
}
