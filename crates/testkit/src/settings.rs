use std::sync::Arc;

use plan::Settings;
use serde_json::Value;

/// The settings of the cluster `kubernetes` on an in-process simulator, with these keys added to its `azure.json`.
#[expect(clippy::expect_used, reason = "the keys are a test's own")]
pub fn settings(keys: Value) -> Settings {
    let mut config = sim::cluster::cloud_config("https://sim.test");
    for (key, value) in keys.as_object().expect("the keys are an object") {
        config[key] = value.clone();
    }
    let parsed = azure::Config::parse(config.to_string().as_bytes(), &|_| None);
    Settings {
        config: Arc::new(parsed.expect("the keys are valid").config),
        cluster_name: "kubernetes".into(),
        migrate_legacy_rules: false,
    }
}
