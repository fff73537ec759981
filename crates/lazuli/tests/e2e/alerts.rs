//! The chart's alert rules, dashboard and ServiceMonitor, and the reference of metrics.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use disks_csi::csi::ControllerPublishVolumeRequest;
use disks_csi::csi::controller_client::ControllerClient;
use serde_json::{Value, json};
use sim::{Effect, Fault};
use testkit::chart::{CHART, NAMESPACE, render};
use testkit::{World, eventually, free_port, load_balancer};

use crate::LAZULI;
use crate::disk::{creating, scrape};
use crate::leader::ELECT;

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/monitoring.md");
const MARK: &str = "<!-- The rest of this page is generated from what the processes export. -->\n";
const CASES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/e2e/alerts.test.yaml");

fn rule_object(settings: &[&str]) -> Result<Option<Value>> {
    Ok(render(settings)?.into_iter().find(|object| object["kind"] == "PrometheusRule"))
}

fn field_of_rules(object: &Value, field: &str) -> Result<Vec<String>> {
    let rules = object["spec"]["groups"][0]["rules"].as_array().context("no rules")?;
    Ok(rules.iter().filter_map(|rule| rule[field].as_str()).map(str::to_owned).collect())
}

#[test]
fn alerts_are_installed_on_request_and_each_is_documented_and_has_a_case() -> Result<()> {
    assert_eq!(rule_object(&[])?, None);
    let mut all =
        field_of_rules(&rule_object(&["alerts.enabled=true"])?.context("none")?, "alert")?;
    let (page, cases) = (fs::read_to_string(PAGE)?, fs::read_to_string(CASES)?);
    assert_eq!(all.iter().find(|alert| !page.contains(&format!("`{alert}`"))), None);
    assert_eq!(all.iter().find(|alert| !cases.contains(&format!("=\"{alert}\""))), None);

    let settings =
        ["alerts.enabled=true", "alerts.labels.release=mine", "alerts.disabled={LazuliOrphans}"];
    let object = rule_object(&settings)?.context("none")?;
    let labels = &object["metadata"]["labels"];
    assert!(labels["release"] == "mine" && labels["app.kubernetes.io/name"] == "lazuli");
    assert_eq!(all.extract_if(.., |alert| alert == "LazuliOrphans").count(), 1);
    assert_eq!(field_of_rules(&object, "alert")?, all);
    Ok(())
}

fn promtool(arguments: &[&str]) -> Result<()> {
    let output = Command::new("promtool").args(arguments).output();
    let output = output.context("starting promtool, which comes with Prometheus")?;
    let said = [output.stdout, output.stderr].concat();
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&said));
    Ok(())
}

/// The queries of the dashboard that the chart installs, with an interval for Grafana's variable.
fn dashboard_queries() -> Result<Vec<String>> {
    let objects = render(&["dashboard.enabled=true"])?;
    let is_it = |it: &&Value| it["metadata"]["labels"]["grafana_dashboard"] == "1";
    let text = objects.iter().find(is_it).and_then(|it| it["data"]["lazuli.json"].as_str());
    let dashboard: Value = serde_json::from_str(text.context("no dashboard")?)?;
    let panels = dashboard["panels"].as_array().context("no panels")?;
    let targets = panels.iter().filter_map(|panel| panel["targets"].as_array()).flatten();
    let query = |it: &Value| Some(it["expr"].as_str()?.replace("$__rate_interval", "5m"));
    targets.map(query).collect::<Option<_>>().context("a target has no query")
}

#[test]
fn promtool_takes_the_rules_and_the_dashboards_queries_and_each_alert_fires_on_its_case()
-> Result<()> {
    let mut rules = rule_object(&["alerts.enabled=true"])?.context("none")?["spec"].take();
    let queries = dashboard_queries()?.into_iter().enumerate();
    let records: Value =
        queries.map(|(at, it)| json!({"record": format!("q{at}"), "expr": it})).collect();
    let groups = rules["groups"].as_array_mut().context("no groups")?;
    groups.push(json!({"name": "dashboard", "rules": records}));
    let file = tempfile::NamedTempFile::new()?;
    fs::write(&file, rules.to_string())?;
    promtool(&["check", "rules", &format!("{CHART}/alerts.yaml"), &file.path().to_string_lossy()])?;
    promtool(&["test", "rules", CASES])
}

#[tokio::test]
async fn the_service_monitor_finds_each_port_and_its_account_may_read_only_metrics() -> Result<()> {
    let objects = render(&["serviceMonitor.enabled=true,disk.enabled=true"])?;
    let of_kind = |kind: &'static str| objects.iter().filter(move |it| it["kind"] == kind);
    let selects = |selector: &Value, labels: &Value| {
        selector.as_object().is_some_and(|all| all.iter().all(|(key, it)| labels[key] == *it))
    };
    let monitor = &of_kind("ServiceMonitor").next().context("none")?["spec"];
    let mut scraped = Vec::new();
    for service in of_kind("Service") {
        assert!(selects(&monitor["selector"]["matchLabels"], &service["metadata"]["labels"]));
        let port = &service["spec"]["ports"][0];
        let mut endpoints = monitor["endpoints"].as_array().into_iter().flatten();
        assert!(endpoints.any(|it| it["port"] == port["name"]), "{service}");
        let mut pods = objects.iter().map(|it| &it["spec"]["template"]);
        let pod = pods.find(|it| selects(&service["spec"]["selector"], &it["metadata"]["labels"]));
        let pod = pod.context("it selects no pod")?;
        assert_eq!(pod["spec"]["containers"][0]["ports"][0]["name"], port["targetPort"]);
        scraped.push(pod["metadata"]["labels"]["app.kubernetes.io/component"].clone());
    }
    assert_eq!(scraped, ["controller", "disk-controller", "disk-node"]);

    let world = World::start().await?;
    for object in objects.iter().filter(|it| it["kind"] != "ServiceMonitor") {
        world.api.apply(object.clone()).await?;
    }
    let name = &monitor["endpoints"][0]["authorization"]["credentials"]["name"];
    let secret =
        of_kind("Secret").find(|it| it["metadata"]["name"] == *name).context("no Secret")?;
    let account = secret["metadata"]["annotations"]["kubernetes.io/service-account.name"].as_str();
    let token = world.api.service_account_token(NAMESPACE, account.context("no account")?).await?;
    let controller = world.start_controller(LAZULI, &[]).await?;
    assert_eq!(controller.get("/metrics", Some(&token)).await?.0, 200);
    assert_eq!(controller.get("/other", Some(&token)).await?.0, 403);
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

/// The table of all metrics in a scrape, with their types, labels and help texts.
fn reference(metrics: &str) -> String {
    let mut families = BTreeMap::<_, (&str, &str, BTreeSet<_>)>::new();
    let (mut name, mut help) = ("", "");
    for line in metrics.lines() {
        let comment = |kind| line.strip_prefix(kind).and_then(|it: &str| it.split_once(' '));
        if let Some(found) = comment("# HELP ") {
            (name, help) = found;
        } else if let Some((_, kind)) = comment("# TYPE ") {
            families.entry(name).or_insert((kind, help.trim_end_matches('.'), BTreeSet::new()));
        } else if let Some((.., labels)) = families.get_mut(name) {
            let pairs = line.split(['{', ',']).filter_map(|it| it.split_once("=\""));
            labels.extend(pairs.map(|(label, _)| format!("`{label}`")).filter(|it| it != "`le`"));
        }
    }
    let row = |(name, (kind, help, labels)): (_, (_, _, BTreeSet<_>))| {
        let suffix = if kind == "counter" { "_total" } else { "" };
        format!("| `{name}{suffix}` | {kind} | {} | {help} |\n", Vec::from_iter(labels).join(", "))
    };
    let rows: String = families.into_iter().map(row).collect();
    format!("\n| Metric | Type | Labels | Meaning |\n|---|---|---|---|\n{rows}")
}

/// What a disk driver exports once it has attached one disk and refused another.
async fn disk_metrics(world: &World) -> Result<String> {
    let port = free_port()?;
    let address = format!("--metrics-address=127.0.0.1:{port}");
    let driver = world.start_disk_driver(Path::new(LAZULI), &[&address]).await?;
    let mut client = ControllerClient::new(driver.channel.clone());
    ensure!(client.create_volume(creating("")).await.is_err());
    let volume = client.create_volume(creating("pvc-1")).await?.into_inner().volume;
    let publishing = ControllerPublishVolumeRequest {
        volume_id: volume.context("no volume")?.volume_id,
        node_id: "pool000001".into(),
        volume_capability: creating("").volume_capabilities.pop(),
        ..Default::default()
    };
    client.controller_publish_volume(publishing).await?;
    scrape(port)
}

/// `LAZULI_UPDATE_DOCS=1` rewrites the table. A metric with labels is in it only if this test gives it a series.
#[tokio::test(flavor = "multi_thread")]
async fn rules_and_dashboard_name_only_what_is_exported_and_the_page_lists_all_of_that()
-> Result<()> {
    let object = rule_object(&["alerts.enabled=true"])?.context("none")?;
    let expressions = [field_of_rules(&object, "expr")?, dashboard_queries()?].concat().join(" ");
    let aggregations = ["min", "max", "sum"];
    let mut terms: Vec<_> = terms(&expressions).filter(|it| !aggregations.contains(it)).collect();
    assert!(terms.contains(&"lazuli_orphans") && terms.contains(&r#"outcome="refused""#));
    assert!(terms.contains(&"arm_operation_duration_seconds_bucket"));
    terms.extend([
        "cloudprovider_azure_op_failure_count_total",
        "arm_request_rate_limit_counter_total",
    ]);

    let world = World::start().await?;
    let of_disks = disk_metrics(&world).await?;
    // The controller's first reads start together, so a bucket of one holds some.
    world.edit_cloud_config(|config| {
        config["cloudProviderRateLimit"] = json!(true);
        config["cloudProviderRateLimitQPS"] = json!(3);
        config["cloudProviderRateLimitBucket"] = json!(1);
    })?;
    let throttled = Fault::new(Effect::throttle(Duration::from_secs(1)));
    world.sim.inject(throttled.path("/publicIPAddresses").times(1));
    let launch = world.launch(LAZULI).flags(ELECT);
    let controller =
        launch.flags(&["--authorization-always-allow-paths=/readyz,/metrics"]).start().await?;
    world.api.apply(load_balancer("web", 80)).await?;
    let mut refused = load_balancer("refused", 80);
    refused["spec"]["ports"][0]["protocol"] = json!("SCTP");
    world.api.apply(refused).await?;
    let metrics = eventually("every term to be exported", async || {
        let metrics = controller.get("/metrics", None).await?.1 + &of_disks;
        let missing: Vec<_> = terms.iter().filter(|it| !is_exported(it, &metrics)).collect();
        ensure!(missing.is_empty(), "missing: {missing:?}");
        Ok(metrics)
    });
    let (table, page) = (reference(&metrics.await?), fs::read_to_string(PAGE)?);
    let (introduction, written) = page.split_once(MARK).context("the page has no mark")?;
    if std::env::var_os("LAZULI_UPDATE_DOCS").is_some() {
        return Ok(fs::write(PAGE, [introduction, MARK, &table].concat())?);
    }
    assert_eq!(written, table, "run this test with LAZULI_UPDATE_DOCS=1");
    Ok(())
}
