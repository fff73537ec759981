//! Replays recorded ARM traffic, and compares statuses, operation headers, error codes and bodies.

use std::mem::discriminant;

use serde_json::Value;

use crate::support::{Answer, Arm, differences, shared, unthrottled};

const RECORDINGS: [&str; 16] = [
    "availabilityset",
    "backendaddresspool",
    "deployment",
    "disk",
    "interface",
    "loadbalancer",
    "privatelinkservice",
    "publicipaddress",
    "publicipprefix",
    "routetable",
    "securitygroup",
    "snapshot",
    "subnet",
    "virtualmachine",
    "virtualmachinescaleset",
    "virtualmachinescalesetvm",
];

/// Fields that are generated or worded freely, of which only the JSON type is compared.
const FREE: &[&str] = &[
    "/resourceGuid",
    "/vmId",
    "/uniqueId",
    "/timeCreated",
    "/startTime",
    "/endTime",
    "/message",
    "/description",
    "/ipAddress",
    "/ipPrefix",
    "/alias",
    "/templateHash",
    "/timestamp",
    "/duration",
    "/internalDomainNameSuffix",
    "/osDisk/name",
];

/// Fields that the simulator does not have: facts of images, guest agents and disks, and features that it lacks.
const NOT_SIMULATED: &[&str] = &[
    "/exactVersion",
    "/internalData",
    "/windowsConfiguration",
    "/osName",
    "/osVersion",
    "/vmAgent",
    "/hyperVGeneration",
    "/disks",
    "/managedDisk/id",
    "/statuses/time",
    "/placementGroupId",
    "/useRollingUpgradePolicy",
    "/resilientVMDeletionStatus",
    "/virtualMachineScaleSetMigrationInfo",
];

const DEPLOYMENT_TIME: std::time::Duration = std::time::Duration::from_secs(5);
const ZERO_GUID: &str = "00000000-0000-0000-0000-000000000000";

fn same(path: &str, recorded: &Value, simulated: &Value) -> bool {
    let among = |fields: &[&str]| fields.iter().any(|field| path.ends_with(field));
    // The recordings' GUIDs are all zero, the subscription's included.
    let has_guid =
        recorded.as_str().is_some_and(|text| text.ends_with(ZERO_GUID) || text.starts_with("W/"));
    // Azure had finished a private link service's IP configurations before the service itself.
    let child_state = path.ends_with("/ipConfigurations/properties/provisioningState");
    // No request sent this tag: something in the recorded subscription added it to some groups.
    let added_tag =
        path == "/tags" && recorded.as_object().is_some_and(|tags| tags.keys().eq(["createdAt"]));
    recorded == simulated
        || added_tag
        || (among(NOT_SIMULATED) && simulated.is_null())
        || ((among(FREE) || has_guid || child_state)
            && discriminant(recorded) == discriminant(simulated))
}

/// A poll URL's path up to the operation's name, and whether it monitors.
fn poll_form(url: &str) -> (&str, bool) {
    let path = &url[url.find("/subscriptions").unwrap()..url.find('?').unwrap()];
    (path.rsplit_once('/').unwrap().0, url.contains("monitor=true"))
}

fn compare(exchange: &Value, answer: &Answer) -> Vec<String> {
    let mut found = differences("", &exchange["response"], &answer.body, &same);
    // The other way round, to find what the simulator invents.
    found.extend(differences("extra ", &answer.body, &exchange["response"], &|_, _, recorded| {
        !recorded.is_null() || answer.body.is_null()
    }));
    if exchange["status"] != answer.status {
        found.push(format!("status: expected {}, got {}", exchange["status"], answer.status));
    }
    for name in ["azure-asyncoperation", "location", "etag"] {
        let agree = match (exchange["headers"][name].as_str(), answer.headers.contains_key(name)) {
            (Some(_), true) if name == "etag" => answer.body["etag"] == answer.header(name),
            (Some(recorded), true) => poll_form(recorded) == poll_form(answer.header(name)),
            (recorded, simulated) => recorded.is_none() && !simulated,
        };
        if !agree {
            found.push(format!(
                "{name}: expected {}, got {:?}",
                exchange["headers"][name],
                answer.headers.get(name)
            ));
        }
    }
    found
}

#[tokio::test(start_paused = true)]
async fn answers_as_azure_did() {
    let Some(folder) = shared("azure-recordings") else { return };
    let mut failures = Vec::new();
    for name in RECORDINGS {
        let arm = Arm::empty(unthrottled());
        arm.sim.configure(|it| _ = it.durations.insert("deployments".into(), DEPLOYMENT_TIME));
        let mut poll_url = String::new();
        let recording = std::fs::read_to_string(folder.join(format!("{name}.jsonl"))).unwrap();
        assert!(!recording.is_empty());
        for (line, number) in recording.lines().zip(1..) {
            let exchange: Value = serde_json::from_str(line).unwrap();
            let url = exchange["url"].as_str().unwrap();
            let url = if url.contains("/operation") || url.contains("/DiskOperations/") {
                &poll_url
            } else {
                &url[url.find("/subscriptions").unwrap()..]
            };
            let condition: Vec<_> = exchange["request_headers"]["if-match"]
                .as_str()
                .map(|tag| ("if-match", tag))
                .into_iter()
                .collect();
            let answer = arm
                .send(exchange["method"].as_str().unwrap(), url, &condition, &exchange["request"])
                .await;
            failures.extend(
                compare(&exchange, &answer)
                    .iter()
                    .map(|failure| format!("{name}:{number} {failure}")),
            );
            // The recorded client polled its deployment once before it had ended.
            if name == "deployment" && exchange["method"] != "PUT" {
                tokio::time::sleep(DEPLOYMENT_TIME).await;
            }
            if let Some(url) = ["azure-asyncoperation", "location"]
                .iter()
                .find_map(|name| answer.headers.get(*name))
            {
                poll_url = url.to_str().unwrap().to_owned();
            }
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}
