//! Azure Policy. It stands before the resource provider, so of a PUT it sees only what was sent.

use serde_json::Value;

use crate::Settings;
use crate::exchange::{Outcome, Refusal};
use crate::id::Id;
use crate::json::Json;
use crate::types::virtual_machine;

/// Applies the policies that modify, then those that deny, to the body of a top-level resource.
pub fn enforce(settings: &Settings, id: &Id, body: &mut Value) -> Outcome {
    for (name, value) in &settings.policy_tags {
        let name = spelling(body, name).unwrap_or(name).clone();
        body.slot("tags").set(&name, value.as_str());
    }
    let deny = |policy: String| {
        let message = format!("Resource '{}' was disallowed by the policy {policy}.", id.name());
        Err(Refusal::new(403, "RequestDisallowedByPolicy", message))
    };
    if let Some(name) = settings.required_tags.iter().find(|name| spelling(body, name).is_none()) {
        return deny(format!("that requires the tag '{name}'"));
    }
    let size = &body.prop("hardwareProfile")["vmSize"];
    if id.type_name().eq_ignore_ascii_case(virtual_machine::TYPE)
        && settings.allowed_sizes.as_ref().is_some_and(|all| !all.iter().any(|it| size.is(it)))
    {
        return deny("on VM sizes".into());
    }
    Ok(())
}

/// A tag's name matches in any case.
fn spelling<'a>(body: &'a Value, name: &str) -> Option<&'a String> {
    body["tags"].as_object()?.keys().find(|sent| sent.eq_ignore_ascii_case(name))
}
