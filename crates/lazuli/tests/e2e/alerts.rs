//! The chart's alert rules.

use anyhow::{Context, Result};
use serde_json::Value;
use testkit::chart::render;

const PAGE: &str = include_str!("../../../../docs/monitoring.md");

fn rule_object(settings: &[&str]) -> Result<Option<Value>> {
    Ok(render(settings)?.into_iter().find(|object| object["kind"] == "PrometheusRule"))
}

fn field_of_rules(object: &Value, field: &str) -> Result<Vec<String>> {
    let rules = object["spec"]["groups"][0]["rules"].as_array().context("no rules")?;
    Ok(rules.iter().filter_map(|rule| rule[field].as_str()).map(str::to_owned).collect())
}

#[test]
fn alerts_are_installed_on_request_and_each_is_documented() -> Result<()> {
    assert_eq!(rule_object(&[])?, None);
    let mut all =
        field_of_rules(&rule_object(&["alerts.enabled=true"])?.context("none")?, "alert")?;
    assert_eq!(all.iter().find(|alert| !PAGE.contains(&format!("`{alert}`"))), None);

    let settings =
        ["alerts.enabled=true", "alerts.labels.release=mine", "alerts.disabled={LazuliOrphans}"];
    let object = rule_object(&settings)?.context("none")?;
    let labels = &object["metadata"]["labels"];
    assert!(labels["release"] == "mine" && labels["app.kubernetes.io/name"] == "lazuli");
    assert_eq!(all.extract_if(.., |alert| alert == "LazuliOrphans").count(), 1);
    assert_eq!(field_of_rules(&object, "alert")?, all);
    Ok(())
}
