//! What the API server makes of a Service's manifest.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::{Service, ServicePort, ServiceSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use reconcile::{Family, Labels};
use serde_json::json;

use super::Manifests;
use crate::preview::{Request, Unassigned};
use crate::survey::Objects;

const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";
const NAME_LABEL: &str = "kubernetes.io/metadata.name";

pub fn key(service: &Service) -> String {
    format!("{}/{}", service.namespace().unwrap_or_default(), service.name_any())
}

pub fn protocol(port: &ServicePort) -> &str {
    port.protocol.as_deref().filter(|protocol| !protocol.is_empty()).unwrap_or("TCP")
}

impl Manifests {
    /// Changes the request's Services as applying the manifests would.
    pub fn apply_services(&self, request: &mut Request) -> Result<()> {
        let Request { objects, unassigned, .. } = request;
        for service in objects.services.iter().chain(self.services.values().map(|(it, _)| it)) {
            unassigned.avoid(&json!([service.annotations(), service.spec]).to_string());
        }
        let families = cluster_families(objects);
        let is_replaced = |it: &mut Service| self.positions.contains_key(&key(it));
        let replaced = objects.services.extract_if(.., is_replaced);
        let mut replaced: BTreeMap<_, _> = replaced.map(|it| (key(&it), it)).collect();
        for (number, (manifest, place)) in (0..).zip(self.services.values()) {
            let live = replaced.remove(&key(manifest));
            let live = live.unwrap_or_else(|| blank(manifest, number, unassigned));
            let service = admitted(manifest, live, &families, unassigned);
            objects.services.push(service.map_err(|error| error.context(place.clone()))?);
        }
        Ok(())
    }

    /// Adds the manifests' Namespaces, and a bare one for each that is still missing.
    pub fn apply_namespaces(&self, request: &mut Request) {
        let missing = request.objects.missing_namespaces(&request.settings.config);
        let bare = missing.into_iter().map(|name| (name, Labels::new()));
        for (name, labels) in bare.chain(self.namespaces.clone()) {
            let known = request.objects.namespaces.entry(name.clone()).or_default();
            known.extend(labels.into_iter().chain([(NAME_LABEL.into(), name)]));
        }
    }
}

/// The primary one first. A cluster without Nodes is taken to have both.
fn cluster_families(objects: &Objects) -> Vec<String> {
    let own = objects
        .service("default", "kubernetes")
        .and_then(|it| it.spec.as_ref()?.ip_families.clone());
    let mut families = own.unwrap_or_else(|| vec![Family::V4.to_string()]);
    let addresses =
        objects.nodes.iter().filter_map(|node| node.status.as_ref()?.addresses.as_ref());
    let present: Vec<_> =
        addresses.flatten().filter_map(|it| it.address.parse().ok().map(Family::of)).collect();
    for family in Family::BOTH.iter().filter(|it| objects.nodes.is_empty() || present.contains(it))
    {
        if !families.contains(&family.to_string()) {
            families.push(family.to_string());
        }
    }
    families
}

/// A Service that is younger than all others, and has nothing yet. The server ignores a UID or a status sent to it.
fn blank(manifest: &Service, number: i64, unassigned: &mut Unassigned) -> Service {
    let created = Timestamp::from_second(Timestamp::now().as_second() + 1 + number).ok();
    let metadata = ObjectMeta {
        name: manifest.metadata.name.clone(),
        namespace: manifest.namespace(),
        uid: Some(unassigned.uid(&key(manifest))),
        creation_timestamp: created.map(Time),
        ..ObjectMeta::default()
    };
    Service { metadata, ..Service::default() }
}

fn admitted(
    manifest: &Service,
    mut live: Service,
    families: &[String],
    unassigned: &mut Unassigned,
) -> Result<Service> {
    let last = live
        .annotations()
        .get(LAST_APPLIED)
        .and_then(|it| serde_json::from_str::<Service>(it).ok());
    // These deployers leave kubectl's record behind, and remove what their manifest lacks.
    let is_taken_over = live.managed_fields().iter().any(|it| {
        matches!(it.manager.as_deref(), Some("helm" | "kubectl-replace"))
            || (it.operation.as_deref() == Some("Apply") && it.subresource.is_none())
    });
    let last = last.as_ref().filter(|_| !is_taken_over);
    merge(live.labels_mut(), manifest.labels(), last.map(ResourceExt::labels));
    merge(live.annotations_mut(), manifest.annotations(), last.map(ResourceExt::annotations));
    let (mut spec, old) =
        (manifest.spec.clone().unwrap_or_default(), live.spec.take().unwrap_or_default());
    if let Some(last) = last {
        spec = with_others_fields(spec, &old, &last.spec.clone().unwrap_or_default())?;
    }
    if spec.type_.as_deref() == Some("LoadBalancer") {
        let keeps_class =
            old.type_ != spec.type_ || old.load_balancer_class == spec.load_balancer_class;
        ensure!(
            keeps_class,
            "spec.loadBalancerClass: it cannot change on a load balancer that exists"
        );
        set_families(&mut spec, &old, families);
        set_node_ports(&mut spec, &old, &key(manifest), unassigned)?;
    }
    Ok(Service { spec: Some(spec), ..live })
}

/// kubectl leaves what others have set. Without its record of the last manifest, nothing tells theirs from ours.
fn merge(live: &mut Labels, manifest: &Labels, last: Option<&Labels>) {
    live.retain(|key, _| last.is_some_and(|last| !last.contains_key(key)));
    live.extend(manifest.clone());
}

/// kubectl also leaves the fields and ports of the spec that no manifest of its own has had.
fn with_others_fields(
    mut spec: ServiceSpec,
    live: &ServiceSpec,
    last: &ServiceSpec,
) -> Result<ServiceSpec> {
    let has = |spec: &ServiceSpec, port: &ServicePort| {
        spec.ports.iter().flatten().any(|it| it.port == port.port)
    };
    let others = live.ports.iter().flatten().filter(|it| !has(last, it) && !has(&spec, it));
    let others = Vec::from_iter(others.cloned());
    spec.ports.get_or_insert_default().extend(others);
    let (mut merged, live, last) = (json!(spec), json!(live), json!(last));
    for (field, value) in live.as_object().into_iter().flatten() {
        if merged[field].is_null() && last[field].is_null() {
            merged[field] = value.clone();
        }
    }
    Ok(serde_json::from_value(merged)?)
}

fn set_families(spec: &mut ServiceSpec, old: &ServiceSpec, cluster: &[String]) {
    let stated = spec.ip_families.take().filter(|families| !families.is_empty());
    let mut families = stated
        .or(old.ip_families.clone())
        .unwrap_or_else(|| cluster.iter().take(1).cloned().collect());
    let policy = spec.ip_family_policy.as_deref().filter(|policy| !policy.is_empty());
    let other = match policy {
        Some("RequireDualStack") => Family::BOTH.map(|it| it.to_string()).to_vec(),
        // A Service that has this policy already is not upgraded.
        Some("PreferDualStack") if old.ip_family_policy.as_deref() != policy => cluster.to_vec(),
        _ => Vec::new(),
    };
    families.extend(other.into_iter().find(|family| !families.contains(family)));
    if policy == Some("SingleStack") {
        families.truncate(1);
    }
    spec.ip_families = Some(families);
}

fn set_node_ports(
    spec: &mut ServiceSpec,
    old: &ServiceSpec,
    key: &str,
    unassigned: &mut Unassigned,
) -> Result<()> {
    let given = |port: Option<i32>| port.filter(|port| *port != 0);
    let (allocates, before) = (
        spec.allocate_load_balancer_node_ports != Some(false),
        old.ports.as_deref().unwrap_or_default(),
    );
    let name = |port: &ServicePort| port.name.clone().unwrap_or_default();
    let mut ports = spec.ports.take().unwrap_or_default();
    // kubectl pairs ports by number. The server then pairs the rest by name, if that node port is still free.
    for port in &mut ports {
        let same = before.iter().find(|it| (it.port, protocol(it)) == (port.port, protocol(port)));
        port.node_port = given(port.node_port).or(same.and_then(|it| it.node_port));
        port.protocol = Some(protocol(port).into());
    }
    let mut done: Vec<ServicePort> = Vec::new();
    for port in &ports {
        let namesake = before.iter().find(|it| name(it) == name(port)).and_then(|it| it.node_port);
        let inherited =
            namesake.filter(|_| allocates && ports.iter().all(|it| it.node_port != namesake));
        // A new Service's ports of one number share a node port.
        let twin = done
            .iter()
            .find(|it| it.port == port.port && before.is_empty())
            .and_then(|it| it.node_port);
        let mut node_port = port.node_port.or(inherited).or(twin);
        if node_port.is_none() && allocates {
            node_port = Some(unassigned.port(&format!("node port of {key}:{}", port.port))?);
        }
        done.push(ServicePort { node_port, ..port.clone() });
    }
    spec.ports = Some(done);
    if spec.external_traffic_policy.as_deref() == Some("Local") {
        let known = given(spec.health_check_node_port).or(old.health_check_node_port);
        let fresh = || unassigned.port(&format!("health check port of {key}"));
        spec.health_check_node_port = Some(known.map_or_else(fresh, Ok)?);
    }
    Ok(())
}
