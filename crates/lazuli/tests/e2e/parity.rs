//! The controller must reach what upstream reached in each step of each record.

use std::collections::BTreeMap;
use std::fs;
use std::net::Ipv4Addr;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::{Node, Service};
use kube::api::{DeleteParams, ListParams};
use kube::{Api, ResourceExt};
use serde_json::{Value, json};
use sim::{Settings, Sim};
use testkit::nodes::network;
use testkit::parity::{Record, Step, compare};
use testkit::{ApiServer, Launch, addresses, eventually};

use crate::LAZULI;

#[tokio::test]
async fn the_first_half_of_the_service_records_match() -> Result<()> {
    replay_every_other(0).await
}

#[tokio::test]
async fn the_second_half_of_the_service_records_match() -> Result<()> {
    replay_every_other(1).await
}

#[tokio::test]
async fn the_route_records_match() -> Result<()> {
    replay_all(&[Record::load("routes")?, Record::load("routes-dual-stack")?]).await
}

async fn replay_every_other(first: usize) -> Result<()> {
    let records = Record::of_services()?;
    assert_eq!(records.len(), 42);
    replay_all(records.iter().skip(first).step_by(2)).await
}

/// The records share an API server, since starting one takes longer than replaying one.
async fn replay_all(records: impl IntoIterator<Item = &Record>) -> Result<()> {
    let api = ApiServer::start().await?;
    let kubeconfig = api.chart_kubeconfig("controller").await?;
    for record in records {
        replay(&api, &kubeconfig, record)
            .await
            .with_context(|| format!("record {}", record.name))?;
        for service in Api::<Service>::default_namespaced(api.client())
            .list(&ListParams::default().labels("record"))
            .await?
        {
            api.patch_service(&service.name_any(), json!({"metadata": {"finalizers": null}}))
                .await?;
            api.delete_service(&service.name_any()).await?;
        }
        Api::<Node>::all(api.client())
            .delete_collection(&DeleteParams::default(), &ListParams::default())
            .await?;
    }
    Ok(())
}

async fn replay(api: &ApiServer, kubeconfig: &Path, record: &Record) -> Result<()> {
    let sim = Sim::new(Settings::default());
    let _roles = testkit::roles::enforce(&sim)?;
    sim.seed(record.azure.clone())?;
    let server = sim.serve((Ipv4Addr::LOCALHOST, 0).into()).await?;
    let (config_file, ca_file) =
        (api.folder().join("azure.json"), api.folder().join("azure-ca.pem"));
    let mut config = record.config.clone();
    config.insert(
        "resourceManagerEndpoint".into(),
        server.cloud_config()["resourceManagerEndpoint"].clone(),
    );
    fs::write(&config_file, Value::from(config).to_string())?;
    fs::write(&ca_file, server.ca_pem())?;

    let mut controller = None;
    let mut before = &Step::default();
    // The API server picks its own UIDs, and Azure's names start with them.
    let mut names = BTreeMap::new();
    for (number, step) in record.steps.iter().enumerate() {
        sim.seed(step.appeared.clone())?;
        set_nodes(api, before, step).await?;
        if controller.is_none() {
            let launch = Launch::new(LAZULI, api, config_file.clone(), ca_file.clone());
            let (kubeconfig, flags) = (kubeconfig.to_owned(), record.flags.clone());
            controller = Some(Launch { kubeconfig, flags, ..launch }.start().await?);
        }
        set_services(api, before, step, &mut names).await?;
        let expected = names
            .iter()
            .fold(json!(step.azure).to_string(), |text, (old, new)| text.replace(old, new));
        let mut expected: Vec<Value> = serde_json::from_str(&expected)?;
        keep_the_promises(&record.name, number, &mut expected);

        eventually(&format!("step {number}"), async || {
            let calls = sim.calls().len();
            compare(&expected, &sim.dump())?;
            check_services(api, before, step).await?;
            check_nodes(api, step).await?;
            tokio::time::sleep(Duration::from_millis(150)).await;
            ensure!(sim.calls().len() == calls, "the controller is still at work");
            Ok(())
        })
        .await?;
        before = step;
    }
    controller.iter_mut().for_each(|controller| controller.show_log_on_drop(false));
    Ok(())
}

/// The two places where Lazuli must not do as upstream did.
fn keep_the_promises(record: &str, step: usize, expected: &mut Vec<Value>) {
    let is = |resource: &Value, kind: &str| resource["type"] == format!("Microsoft.Network/{kind}");
    match (record, step) {
        // Upstream releases the public address and leaves it open to the Internet.
        ("flip-internal", 1) => {
            let groups =
                expected.iter_mut().filter(|resource| is(resource, "networkSecurityGroups"));
            groups.for_each(|group| group["properties"]["securityRules"] = json!([]));
        }
        // Upstream makes a public IP for a Service that it then refuses.
        ("invalid-values", _) => expected.retain(|resource| !is(resource, "publicIPAddresses")),
        _ => {}
    }
}

fn name(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap_or_default()
}

fn missing<'a>(before: &'a [Value], now: &'a [Value]) -> impl Iterator<Item = &'a str> {
    before.iter().map(name).filter(|old| !now.iter().any(|object| name(object) == *old))
}

/// A recorded object as a user would send it.
fn manifest(recorded: &Value, api_version: &str, kind: &str) -> Value {
    let mut object = recorded.clone();
    (object["apiVersion"], object["kind"]) = (api_version.into(), kind.into());
    if let Some(metadata) = object["metadata"].as_object_mut() {
        metadata.retain(|key, _| {
            matches!(key.as_str(), "name" | "namespace" | "labels" | "annotations")
        });
    }
    object
}

async fn set_nodes(api: &ApiServer, before: &Step, step: &Step) -> Result<()> {
    for node in step.nodes.iter().filter(|node| !before.nodes.contains(node)) {
        let mut node = manifest(node, "v1", "Node");
        if let Some(conditions) = node["status"]["conditions"].as_array_mut() {
            conditions.retain(|condition| condition["type"] != "NetworkUnavailable");
        }
        api.apply_node(node).await?;
    }
    for node in missing(&before.nodes, &step.nodes) {
        Api::<Node>::all(api.client()).delete(node, &DeleteParams::default()).await?;
    }
    Ok(())
}

async fn check_nodes(api: &ApiServer, step: &Step) -> Result<()> {
    for recorded in &step.nodes {
        let (expected, found) = (network(recorded), network(&api.node(name(recorded)).await?));
        ensure!(found == expected, "the network of Node {} is {found:?}", name(recorded));
    }
    Ok(())
}

async fn set_services(
    api: &ApiServer,
    before: &Step,
    step: &Step,
    names: &mut BTreeMap<String, String>,
) -> Result<()> {
    let prefix = |uid: &str| format!("a{}", &uid.replace('-', "")[..31]);
    for slice in &step.endpoint_slices {
        api.apply(manifest(slice, "discovery.k8s.io/v1", "EndpointSlice")).await?;
    }
    for recorded in &step.services {
        let mut service = manifest(recorded, "v1", "Service");
        service["metadata"]["labels"]["record"] = "true".into();
        service["status"] = json!({});
        service["spec"]
            .as_object_mut()
            .context("no spec")?
            .retain(|key, _| !key.starts_with("clusterIP"));
        let uid = api.apply_service(service).await?.uid().context("no UID")?;
        names.insert(prefix(recorded["metadata"]["uid"].as_str().context("no UID")?), prefix(&uid));
    }
    for service in missing(&before.services, &step.services) {
        api.delete_service(service).await?;
    }
    Ok(())
}

async fn check_services(api: &ApiServer, before: &Step, step: &Step) -> Result<()> {
    for gone in missing(&before.services, &step.services) {
        ensure!(api.service(gone).await.is_err(), "Service {gone} is still there");
    }
    for recorded in &step.services {
        let (expected, name): (Service, _) =
            (serde_json::from_value(recorded.clone())?, name(recorded));
        let found = api.service(name).await?;
        ensure!(
            addresses(&found) == addresses(&expected),
            "Service {name} has {:?}",
            addresses(&found)
        );
        ensure!(
            found.finalizers() == expected.finalizers(),
            "Service {name} has {:?}",
            found.finalizers()
        );
        let is_refused =
            addresses(&expected).is_empty() && step.warnings.iter().any(|warned| warned == name);
        let mut events = api
            .events(name)
            .await?
            .into_iter()
            .filter(|event| event.involved_object.uid == found.uid());
        let warning = events.find(|event| event.type_.as_deref() == Some("Warning"));
        ensure!(
            warning.is_some() == is_refused,
            "Service {name} has the Warning {:?}",
            warning.map(|it| it.message)
        );
    }
    Ok(())
}
