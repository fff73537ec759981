//! Every state that cloud-provider-azure was recorded to reach must be one that the simulator shows and accepts.

use serde_json::Value;

use crate::support::{Arm, differences, list, shared, unthrottled};

#[tokio::test]
async fn shows_and_accepts_every_recorded_state() {
    let Some(folder) = shared("parity") else { return };
    let (mut failures, mut written) = (Vec::new(), 0);
    for file in std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        if file.extension().is_none_or(|extension| extension != "json") {
            continue;
        }
        let record: Value = serde_json::from_slice(&std::fs::read(&file).unwrap()).unwrap();
        let arm = Arm::empty(unthrottled());
        arm.sim.seed(list(&record["azure"]).to_vec()).unwrap();
        for step in list(&record["steps"]) {
            arm.sim.seed([list(&step["appeared"]), list(&step["changed"])].concat()).unwrap();
            assert!(list(&step["removed"]).iter().all(|id| arm.sim.remove(id.as_str().unwrap())));
            for resource in list(&step["changed"]) {
                let id = resource["id"].as_str().unwrap();
                let mut found = Vec::new();
                if !(id.contains("virtualMachineScaleSets") && id.contains("networkInterfaces")) {
                    let answer = arm.put(id, resource).await;
                    found.extend((answer.status != 200).then(|| answer.body.to_string()));
                    written += 1;
                }
                let same = |path: &str, recorded: &Value, shown: &Value| {
                    recorded == shown || path.ends_with("/etag")
                };
                found.extend(differences(
                    "",
                    &ordered(resource.clone()),
                    &ordered(arm.sim.get(id).unwrap()),
                    &same,
                ));
                failures.extend(
                    found.iter().map(|failure| format!("{} {id} {failure}", file.display())),
                );
            }
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    assert!(written > 0);
}

/// The order of lists is free.
fn ordered(value: Value) -> Value {
    match value {
        Value::Object(fields) => {
            fields.into_iter().map(|(key, field)| (key, ordered(field))).collect()
        }
        Value::Array(mut items) => {
            items.sort_by_key(|item| item["id"].to_string());
            items.into_iter().map(ordered).collect()
        }
        leaf => leaf,
    }
}
