//! The last applied settings: what a Service goes on with when an edit is refused.
//!
//! They are the message of a condition, so they change in the same patch as the Service's address.

use std::net::IpAddr;
use std::sync::Arc;

use azure::{Config, Name};
use k8s_openapi::api::core::v1 as core;
use md5::{Digest, Md5};
use reconcile::Labels;
use serde::{Deserialize, Serialize};
use serde_json::json;
use serde_json::value::RawValue;

use super::access::Access;
use super::annotation::PREFIX;
use super::condition::{Condition, LONGEST_MESSAGE};
use super::desired::{DesiredService, is_local};
use super::port::Port;
use super::reader::Reader;

const INTRODUCTION: &str = "Azure confirmed the settings with the digest ";

/// The part of one version of a Service that Lazuli reads.
#[derive(Clone, Debug, PartialEq)]
pub struct Revision {
    pub digest: String,
    /// As JSON. `None` if it is too long to be recorded.
    text: Option<Arc<str>>,
    pub desired: Arc<DesiredService>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Applied {
    /// It is narrowed by the Service's present restrictions.
    pub revision: Revision,
    pub balancer: Name,
    pub addresses: Vec<IpAddr>,
    /// It was recorded while the Service was refused, so it may admit less than the settings with its digest.
    pub is_narrowed: bool,
    /// The present settings have changed what the record says.
    pub is_amended: bool,
    /// Among those changes is where the Nodes take its traffic or its probes.
    pub follows_node_ports: bool,
}

#[derive(Serialize, Deserialize)]
struct Fields {
    /// Without the prefix that they all have.
    annotations: Labels,
    spec: core::ServiceSpec,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Record<'r> {
    load_balancer: Name,
    addresses: Vec<IpAddr>,
    #[serde(borrow)]
    service: &'r RawValue,
    /// Replaces the access that `service` asks for, once a refused edit has narrowed it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    access: Option<Access>,
}

impl Revision {
    pub fn new(annotations: &Labels, spec: &core::ServiceSpec, desired: DesiredService) -> Self {
        let ours = annotations.iter().filter(|(key, _)| key.starts_with(PREFIX));
        let port = |it: &core::ServicePort| core::ServicePort { target_port: None, ..it.clone() };
        let fields = Fields {
            annotations: ours.clone().map(|(k, v)| (k[PREFIX.len()..].into(), v.clone())).collect(),
            spec: core::ServiceSpec {
                ports: Some(spec.ports.iter().flatten().map(port).collect()),
                load_balancer_source_ranges: spec.load_balancer_source_ranges.clone(),
                load_balancer_ip: spec.load_balancer_ip.clone(),
                ip_families: spec.ip_families.clone(),
                external_traffic_policy: spec.external_traffic_policy.clone(),
                health_check_node_port: spec.health_check_node_port,
                session_affinity: spec.session_affinity.clone(),
                ..Default::default()
            },
        };
        let text = serde_json::to_string(&fields).ok().filter(|it| it.len() < LONGEST_MESSAGE);
        Self {
            digest: digest(ours.collect(), spec),
            text: text.map(Arc::from),
            desired: desired.into(),
        }
    }

    /// The condition that records it. Where that would be too long, it has only the digest.
    pub fn condition(&self, balancer: &str, addresses: &[IpAddr], is_narrowed: bool) -> Condition {
        let short = self.digest_condition();
        let record = self.text.as_deref().and_then(|text| {
            let record = Record {
                // Azure's replies spell it in any case, and the record must not change with them.
                load_balancer: balancer.to_ascii_lowercase().into(),
                addresses: addresses.into(),
                service: serde_json::from_str(text).ok()?,
                access: is_narrowed.then(|| self.desired.access.clone()),
            };
            Some(format!("{}: {}", short.message, serde_json::to_string(&record).ok()?))
        });
        let message = record.filter(|it| it.len() <= LONGEST_MESSAGE);
        Condition { message: message.unwrap_or(short.message), ..short }
    }

    pub fn digest_condition(&self) -> Condition {
        let message = format!("{INTRODUCTION}{}", self.digest);
        Condition { kind: Condition::APPLIED, is_true: true, reason: "Confirmed".into(), message }
    }
}

/// Format 1 stored this alone, so what goes into it must never change.
fn digest(annotations: Vec<(&String, &String)>, spec: &core::ServiceSpec) -> String {
    let ports = spec.ports.iter().flatten();
    let ports: Vec<_> =
        ports.map(|it| (&it.name, &it.protocol, &it.app_protocol, it.port, it.node_port)).collect();
    let asked = json!([
        annotations,
        ports,
        spec.load_balancer_source_ranges,
        spec.load_balancer_ip,
        spec.ip_families,
        spec.external_traffic_policy,
        spec.health_check_node_port,
        spec.session_affinity,
    ]);
    format!("{:.16x}", Md5::digest(asked.to_string()))
}

/// The digest in a condition's message, and the record after it if there is one.
pub fn split(message: &str) -> Option<(&str, &str)> {
    let rest = message.strip_prefix(INTRODUCTION)?;
    Some(rest.split_once(": ").unwrap_or((rest, "")))
}

impl Applied {
    /// `None` if there is no record, or if the configuration no longer takes it.
    pub fn parse(
        message: &str,
        present: &Revision,
        present_spec: &core::ServiceSpec,
        config: &Config,
    ) -> Option<Self> {
        let (digest, record) = split(message)?;
        let record: Record<'_> = serde_json::from_str(record).ok()?;
        let text = record.service.get();
        let Fields { annotations, spec: recorded } = serde_json::from_str(text).ok()?;
        let mut spec = recorded.clone();
        follow_node_ports(&mut spec, &present.desired);
        // The Nodes answer probes by the present policy, whatever Lazuli makes of the edit.
        spec.external_traffic_policy.clone_from(&present_spec.external_traffic_policy);
        spec.health_check_node_port = present_spec.health_check_node_port;
        let annotations =
            annotations.into_iter().map(|(k, v)| (format!("{PREFIX}{k}"), v)).collect();
        let mut reader = Reader::new(&annotations);
        reader.is_of_record = true;
        let mut desired = DesiredService::read(&spec, &mut reader, config);
        if reader.finish().0.is_some() {
            return None;
        }
        // Only its probes follow the policy. Its pool stays.
        desired.is_local = is_local(&recorded);
        let is_narrowed = record.access.is_some();
        desired.access = record.access.unwrap_or(desired.access);
        let follows_node_ports = desired.leave_removed_ports(&present.desired) || spec != recorded;
        let unnarrowed = desired.clone();
        desired.narrow(&present.desired);
        let is_amended = follows_node_ports || desired != unnarrowed;
        // A settled Service keeps one copy of its settings.
        let revision = match desired == *present.desired && digest == present.digest {
            true => present.clone(),
            false => {
                Revision { digest: digest.into(), text: Some(text.into()), desired: desired.into() }
            }
        };
        Some(Self {
            revision,
            balancer: record.load_balancer,
            addresses: record.addresses,
            is_narrowed,
            is_amended,
            follows_node_ports,
        })
    }

    /// Whether a refused edit has taken sources from settings with its digest. Undoing that edit is then a change.
    pub fn is_narrower_than(&self, desired: &DesiredService) -> bool {
        self.is_narrowed && self.revision.desired.access != desired.access
    }
}

/// Kubernetes serves only a Service's present node ports.
fn follow_node_ports(spec: &mut core::ServiceSpec, present: &DesiredService) {
    for declared in spec.ports.iter_mut().flatten() {
        let is_lost = |it: &Port| {
            it.node_port.is_none_or(|number| !present.has_node_port((it.protocol, number)))
        };
        let Some(old) = Port::of(declared).filter(is_lost) else { continue };
        let same =
            present.ports.iter().find(|it| (it.protocol, it.number) == (old.protocol, old.number));
        declared.node_port = same.map_or(old.node_port, |it| it.node_port).map(i32::from);
    }
}
