//! What the API server would refuse, as far as the planner relies on it never getting through.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::{Service, ServiceSpec};

use super::tree::{Fault, Tree};

const LONGEST_NAME: usize = 63;
const PORTS: std::ops::RangeInclusive<i32> = 1..=65535;

pub fn service(service: &Service, tree: &Tree) -> Result<(), Fault> {
    let check = Check(tree);
    let (name, namespace) = (&service.metadata.name, &service.metadata.namespace);
    check.that(name.is_some(), "metadata.name", "is missing")?;
    let label = "expected at most 63 lower-case letters, digits and inner dashes";
    check.that(name.iter().all(|it| is_label(it)), "metadata.name", label)?;
    check.that(
        namespace.iter().all(|it| it.is_empty() || is_label(it)),
        "metadata.namespace",
        label,
    )?;
    let spec = service.spec.as_ref().ok_or_else(|| tree.fault_at("spec", "is missing"))?;
    check.one_of(
        &spec.type_,
        "spec.type",
        &["ClusterIP", "NodePort", "LoadBalancer", "ExternalName"],
    )?;
    if spec.type_.as_deref() != Some("LoadBalancer") {
        return Ok(());
    }
    check.one_of(
        &spec.external_traffic_policy,
        "spec.externalTrafficPolicy",
        &["Cluster", "Local"],
    )?;
    check.one_of(&spec.session_affinity, "spec.sessionAffinity", &["None", "ClientIP"])?;
    let policies = ["SingleStack", "PreferDualStack", "RequireDualStack"];
    check.one_of(&spec.ip_family_policy, "spec.ipFamilyPolicy", &policies)?;
    for (at, family) in spec.ip_families.iter().flatten().enumerate() {
        check.one_of(&Some(family.clone()), &format!("spec.ipFamilies.{at}"), &["IPv4", "IPv6"])?;
    }
    check.ports(spec)
}

fn is_label(name: &str) -> bool {
    let is_allowed = |it: u8| it.is_ascii_lowercase() || it.is_ascii_digit() || it == b'-';
    (1..=LONGEST_NAME).contains(&name.len())
        && name.bytes().all(is_allowed)
        && name.trim_matches('-') == name
}

struct Check<'a>(&'a Tree);

impl Check<'_> {
    fn that(&self, holds: bool, path: &str, otherwise: &str) -> Result<(), Fault> {
        if holds { Ok(()) } else { Err(self.0.fault_at(path, otherwise)) }
    }

    /// The API server takes an empty word for none.
    fn one_of(&self, word: &Option<String>, path: &str, words: &[&str]) -> Result<(), Fault> {
        let word = word.as_deref().unwrap_or_default();
        let otherwise = format!("{word:?} is not one of {}", words.join(", "));
        self.that(word.is_empty() || words.contains(&word), path, &otherwise)
    }

    fn ports(&self, spec: &ServiceSpec) -> Result<(), Fault> {
        let ports = spec.ports.as_deref().unwrap_or_default();
        self.that(!ports.is_empty(), "spec.ports", "a load balancer needs at least one port")?;
        let (mut seen, range) = (BTreeSet::new(), "expected a number from 1 to 65535");
        for (at, port) in ports.iter().enumerate() {
            let path = |field| format!("spec.ports.{at}.{field}");
            self.that(PORTS.contains(&port.port), &path("port"), range)?;
            self.that(
                port.node_port.is_none_or(|it| it == 0 || PORTS.contains(&it)),
                &path("nodePort"),
                range,
            )?;
            self.one_of(&port.protocol, &path("protocol"), &["TCP", "UDP", "SCTP"])?;
            let is_named = port.name.as_ref().is_some_and(|name| !name.is_empty());
            self.that(
                is_named || ports.len() == 1,
                &path("name"),
                "each of several ports needs one",
            )?;
            let is_first = seen.insert((port.port, super::admit::protocol(port)));
            self.that(is_first, &path("port"), "is listed twice for one protocol")?;
        }
        Ok(())
    }
}
