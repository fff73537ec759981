//! The changes that the controller makes to a Service.

use std::collections::BTreeSet;
use std::net::IpAddr;

use k8s_openapi::api::core::v1::{self as core, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client};
use serde_json::{Value, json};
use services_plan::{Condition, FINALIZER, Outcome, Report, Service};

/// One patch, so that a Service's address and its conditions never disagree.
pub struct Change {
    /// Whether it should have the finalizer, if that is to change.
    finalizer: Option<bool>,
    addresses: Option<Vec<IpAddr>>,
    conditions: Vec<Value>,
}

impl Change {
    pub fn wanted(
        service: &Service,
        report: &Report,
        is_overdue: bool,
        unreachable: Option<&Condition>,
    ) -> Option<Self> {
        let mut wanted = report.conditions(service, is_overdue);
        wanted.extend(unreachable.cloned());
        let finalizer = match report.outcome {
            Outcome::NeedsFinalizer => Some(true),
            Outcome::Released => Some(false),
            _ => None,
        };
        let is_new = |it: &&[_]| BTreeSet::from_iter(*it) != BTreeSet::from_iter(&service.reported);
        let change = Self {
            finalizer: finalizer.filter(|wanted| *wanted != service.has_finalizer),
            addresses: report.addresses().filter(is_new).map(Vec::from),
            conditions: conditions(&service.conditions, &wanted),
        };
        (change.is_essential() || !change.conditions.is_empty()).then_some(change)
    }

    /// Whether it changes more than conditions.
    pub fn is_essential(&self) -> bool {
        self.finalizer.is_some() || self.addresses.is_some()
    }

    /// Applies only to the version of the Service that the plan was made from.
    pub async fn apply(self, client: Client, service: &ObjectReference) -> kube::Result<()> {
        let namespace = service.namespace.as_deref().unwrap_or_default();
        let api = Api::<core::Service>::namespaced(client, namespace);
        let mut patch =
            json!({"metadata": {"uid": service.uid, "resourceVersion": service.resource_version}});
        if let Some(is_wanted) = self.finalizer {
            let key = if is_wanted { "finalizers" } else { "$deleteFromPrimitiveList/finalizers" };
            patch["metadata"][key] = json!([FINALIZER]);
        }
        if let Some(addresses) = self.addresses {
            let ingress: Vec<_> = addresses.iter().map(|address| json!({"ip": address})).collect();
            patch["status"]["loadBalancer"] = json!({"ingress": ingress});
        }
        if !self.conditions.is_empty() {
            patch["status"]["conditions"] = self.conditions.into();
        }
        // As upstream does: through the status, an admission policy on Services cannot block a finalizer.
        let name = service.name.as_deref().unwrap_or_default();
        api.patch_status(name, &PatchParams::default(), &Patch::Strategic(patch)).await.map(drop)
    }
}

/// Conditions merge by type, so those of others stay.
fn conditions(present: &[Condition], wanted: &[Condition]) -> Vec<Value> {
    let gone = present.iter().filter(|it| wanted.iter().all(|wanted| wanted.kind != it.kind));
    let changed = wanted.iter().filter(|it| !present.contains(it)).map(|it| {
        let status = if it.is_true { "True" } else { "False" };
        let mut condition =
            json!({"type": it.kind, "status": status, "reason": it.reason, "message": it.message});
        if !present.iter().any(|before| (before.kind, before.is_true) == (it.kind, it.is_true)) {
            condition["lastTransitionTime"] = json!(Time(Timestamp::now()));
        }
        condition
    });
    changed.chain(gone.map(|it| json!({"type": it.kind, "$patch": "delete"}))).collect()
}
