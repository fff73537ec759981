//! The chart's alert rules.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use sim::{Effect, Fault};
use testkit::chart::render;
use testkit::{World, eventually, load_balancer};

use crate::LAZULI;
use crate::leader::ELECT;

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

/// The names of metrics and labels in an expression, and its `label="value"` matchers.
fn terms(expression: &str) -> impl Iterator<Item = &str> {
    let words = expression.split(|c: char| c.is_whitespace() || "(){}[],".contains(c));
    let terms = words.map(|word| word.split_once("=~").map_or(word, |(label, _)| label));
    let is_function = |word: &str| expression.contains(&format!("{word}(")) || word == "by";
    terms.filter(move |word| word.starts_with(char::is_alphabetic) && !is_function(word))
}

/// Whether a sample has the term as its name, as a label, or as a label with its value.
fn is_exported(term: &str, metrics: &str) -> bool {
    let samples = metrics.lines().filter(|line| !line.starts_with('#'));
    let mut parts = samples.flat_map(|line| line.split(['{', '}', ',', ' ']));
    parts.any(|part| part == term || part.split('=').next() == Some(term))
}

#[tokio::test]
async fn alerts_name_only_what_the_controller_exports_and_all_of_that_is_documented() -> Result<()>
{
    let object = rule_object(&["alerts.enabled=true"])?.context("none")?;
    let expressions = field_of_rules(&object, "expr")?.join(" ");
    let aggregations = ["min", "max", "sum"];
    let terms: Vec<_> = terms(&expressions).filter(|it| !aggregations.contains(it)).collect();
    assert!(terms.contains(&"lazuli_orphans") && terms.contains(&r#"outcome="refused""#));

    let world = World::start().await?;
    let throttled = Fault::new(Effect::throttle(Duration::from_secs(1)));
    world.sim.inject(throttled.path("/publicIPAddresses").times(1));
    let launch = world.launch(LAZULI).flags(ELECT);
    let controller =
        launch.flags(&["--authorization-always-allow-paths=/readyz,/metrics"]).start().await?;
    world.api.apply(load_balancer("web", 80)).await?;
    let metrics = eventually("every term to be exported", async || {
        let (_, metrics) = controller.get("/metrics", None).await?;
        let missing: Vec<_> = terms.iter().filter(|it| !is_exported(it, &metrics)).collect();
        ensure!(missing.is_empty(), "missing: {missing:?}");
        Ok(metrics)
    });
    for line in metrics.await?.lines() {
        if let Some((name, _)) = line.strip_prefix("# TYPE ").and_then(|it| it.split_once(' ')) {
            let is_listed = |suffix| PAGE.contains(&format!("| `{name}{suffix}` |"));
            assert!(is_listed("") || is_listed("_total"), "{name} is not in docs/monitoring.md");
        }
    }
    Ok(())
}
