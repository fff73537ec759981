//! What the resource providers say of themselves: API versions, types and zones.

use std::collections::BTreeSet;

use serde_json::json;

use crate::azure::Azure;
use crate::exchange::{Outcome, Refusal, Reply, Request};
use crate::json::Json;
use crate::{cluster, types};

pub fn check_api_version(request: &Request) -> Outcome {
    let Some(version) = request.query.get("api-version") else {
        return Err(Refusal::new(
            400,
            "MissingApiVersionParameter",
            "Every request needs the api-version parameter.",
        ));
    };
    let date = version.strip_suffix("-preview").unwrap_or(version);
    let shape =
        date.chars().map(|character| if character.is_ascii_digit() { '0' } else { character });
    if !shape.eq("0000-00-00".chars()) {
        return Err(Refusal::new(
            400,
            "InvalidApiVersionParameter",
            format!("The api-version '{version}' is invalid."),
        ));
    }
    match types::newest_version(&request.path) {
        Some(newest) if date > newest => {
            let message = format!(
                "Type '{}' has no API version '{version}'. Its newest is '{newest}'.",
                request.path.type_name()
            );
            Err(Refusal::new(400, "NoRegisteredProviderFound", message))
        }
        _ => Ok(()),
    }
}

impl Azure {
    pub fn provider(&self, request: &Request) -> Outcome<Reply> {
        let names = types::ALL.iter().filter_map(|kind| kind.name().split_once('/'));
        let names: Vec<_> = names
            .filter(|(namespace, _)| namespace.eq_ignore_ascii_case(request.path.name()))
            .collect();
        let Some((namespace, _)) = names.first() else {
            let message = format!("The resource namespace '{}' is invalid.", request.path.name());
            return Err(Refusal::new(404, "InvalidResourceNamespace", message));
        };
        let in_use = self.store.groups.values().map(|group| group["location"].text());
        let regions: BTreeSet<_> = in_use.chain([cluster::LOCATION]).collect();
        let zones = &self.settings.zones;
        let mappings: Vec<_> =
            regions.iter().map(|region| json!({"location": region, "zones": zones})).collect();
        let describe = |(_, name): &(&str, &str)| json!({"resourceType": name, "locations": regions, "zoneMappings": mappings});
        Ok(Reply::ok(json!({
            "id": request.path.as_str(),
            "namespace": namespace,
            "registrationState": "Registered",
            "resourceTypes": names.iter().map(describe).collect::<Vec<_>>(),
        })))
    }
}
