//! Applying gives just the changes that were shown.

use std::path::Path;

use kube::ResourceExt;
use lazuli_inspect::manifest::Manifests;
use lazuli_inspect::preview::{Request, State, Verdict};
use lazuli_inspect::survey::Objects;
use serde_json::{Value, json};
use testkit::parity::{Record, Step};

use crate::rig::{Rig, parsed, settings, text};
use crate::scenes::service;

fn records() -> Vec<Record> {
    let mut records = Record::of_services().unwrap();
    records.extend(["routes", "routes-dual-stack"].map(|name| Record::load(name).unwrap()));
    assert_eq!(records.len(), 44);
    records
}

fn rig(record: &Record, resources: &[Value]) -> Rig {
    let mut rig = Rig::of(resources.to_vec(), record.config.clone().into());
    record
        .flags
        .iter()
        .filter_map(|flag| flag.strip_prefix("--cluster-cidr="))
        .for_each(|it| rig.route(it));
    rig
}

fn set_surroundings(rig: &mut Rig, step: &Step) {
    rig.objects.nodes = parsed(&step.nodes);
    rig.objects.slices.clear();
    for slice in parsed::<k8s_openapi::api::discovery::v1::EndpointSlice>(&step.endpoint_slices) {
        let key = format!("default/{}", slice.labels()["kubernetes.io/service-name"]);
        rig.objects.slices.entry(key).or_default().push(slice);
    }
}

#[tokio::test(start_paused = true)]
async fn each_step_of_each_record_is_predicted() {
    let mut changes = 0;
    for record in records() {
        let mut rig = rig(&record, &record.azure);
        for (number, step) in record.steps.iter().enumerate() {
            rig.sim.seed(step.appeared.clone()).unwrap();
            set_surroundings(&mut rig, step);
            rig.set_services(&step.services);
            let preview = rig.predict(&format!("{}, step {number}", record.name)).await;
            let unexplained = preview.changes.iter().find(|change| change.causes.is_empty());
            assert_eq!(unexplained, None, "{}, step {number}", record.name);
            changes += preview.changes.len();
        }
    }
    assert!(changes > 350, "only {changes} changes were compared");
}

#[tokio::test(start_paused = true)]
async fn what_upstream_has_settled_gives_an_empty_plan_and_so_do_its_manifests() {
    for record in records() {
        for (number, step) in record.steps.iter().enumerate() {
            let mut rig = rig(&record, &step.azure);
            set_surroundings(&mut rig, step);
            rig.objects.services = parsed(&step.services);
            let preview = rig.preview().await;
            let at = format!("{}, step {number}: {}", record.name, text(&preview));
            assert!(preview.changes.is_empty() && preview.verdict != Verdict::Changes, "{at}");
            assert_eq!(rig.try_preview(&manifests(step)).await.unwrap(), preview, "{at}");
        }
    }
}

#[tokio::test]
async fn a_simulation_refuses_the_services_that_upstream_refused() {
    for record in records() {
        for step in &record.steps {
            let mut request =
                Request::new(settings(record.config.clone().into()), Objects::default());
            let mut read = Manifests::new("default");
            read.read("record", manifests(step).as_bytes()).unwrap();
            read.apply_services(&mut request).unwrap();
            let preview = request.simulate().await.unwrap();
            for report in &preview.services {
                let is_it = |it: &&Value| {
                    report.name.ends_with(&format!("/{}", it["metadata"]["name"].as_str().unwrap()))
                };
                let is_served = step.services.iter().find(is_it).unwrap()["status"]["loadBalancer"]
                    ["ingress"]
                    .is_array();
                // Upstream found no such public IP or subnet. A simulation takes them to exist, and says so.
                let is_assumed = ["default/address", "default/subnet"].contains(&&*report.name)
                    && !preview.assumed.is_empty();
                let expected = if is_served || is_assumed { State::Ready } else { State::Refused };
                assert_eq!(report.state, expected, "{}: {}", record.name, text(&preview));
            }
            let all = json!(preview).to_string();
            assert!(
                !["251.0.", "100::", "feedface", "6499"].iter().any(|it| all.contains(it)),
                "{all}"
            );
        }
    }
}

/// The step's Services without what the API server and the controller filled in.
fn manifests(step: &Step) -> String {
    let manifest = |service: &Value| {
        let Value::Object(mut spec) = service["spec"].clone() else { panic!("no spec") };
        spec.retain(|key, _| !key.starts_with("clusterIP") && key != "healthCheckNodePort");
        spec["ports"]
            .as_array_mut()
            .unwrap()
            .iter_mut()
            .for_each(|port| port["nodePort"] = Value::Null);
        let it = &service["metadata"];
        let metadata =
            json!({"name": it["name"], "labels": it["labels"], "annotations": it["annotations"]});
        format!(
            "---\n{}\n",
            json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec})
        )
    };
    step.services.iter().map(manifest).collect()
}

#[tokio::test(start_paused = true)]
async fn resources_as_real_azure_sent_them_show_no_change_but_ours() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/azure-recordings");
    if !folder.is_dir() {
        return eprintln!("skipped: no recordings in {}", folder.display());
    }
    let recorded = |file: &str, collection: &str, name: &str, group: &str| {
        let text = std::fs::read_to_string(folder.join(file)).unwrap();
        let text = text
            .replace(
                &format!("00000000-0000-0000-0000-000000000000/resourceGroups/{group}"),
                &format!("{}/resourceGroups/rg", sim::cluster::SUBSCRIPTION),
            )
            .replace("testResource", name);
        let replies = text
            .lines()
            .map(|line| serde_json::from_str::<Value>(line).unwrap()["response"].take());
        let is_it = |it: &Value| it["id"].as_str().is_some_and(|id| id.contains(collection));
        replies
            .filter(is_it)
            .find(|it| it["properties"]["provisioningState"] == "Succeeded")
            .unwrap()
    };
    let mut rig = Rig::new(json!({}));
    let resources = [
        recorded("loadbalancer.jsonl", "/loadBalancers/", "kubernetes", "aks-cit-LoadBalancer"),
        recorded("loadbalancer.jsonl", "/publicIPAddresses/", "kubernetes", "aks-cit-LoadBalancer"),
        recorded("securitygroup.jsonl", "/networkSecurityGroups/", "nsg", "aks-cit-SecurityGroup"),
    ];
    rig.sim.seed(resources).unwrap();
    rig.set_services(&[service("web", &[80], &[])]);
    let preview = rig.predict("a new Service").await;
    assert!(
        text(&preview).contains("~ load balancer kubernetes") && preview.destructive.is_empty()
    );
    rig.set_services(&[]);
    assert!(!text(&rig.predict("its deletion").await).contains("frontendConfig1"));
}
