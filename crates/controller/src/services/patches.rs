//! The three changes that the controller makes to a Service.

use std::net::IpAddr;

use k8s_openapi::api::core::v1::{ObjectReference, Service};
use kube::api::{Patch, PatchParams};
use kube::{Api, Client};
use plan::service::FINALIZER;
use serde_json::json;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    AddFinalizer,
    SetAddresses(Vec<IpAddr>),
    RemoveFinalizer,
}

/// Applies only to the version of the Service that the plan was made from.
pub async fn apply(client: Client, service: &ObjectReference, change: &Change) -> kube::Result<()> {
    let api = Api::<Service>::namespaced(client, service.namespace.as_deref().unwrap_or_default());
    let mut patch =
        json!({"metadata": {"uid": service.uid, "resourceVersion": service.resource_version}});
    match change {
        Change::AddFinalizer => patch["metadata"]["finalizers"] = json!([FINALIZER]),
        Change::RemoveFinalizer => {
            patch["metadata"]["$deleteFromPrimitiveList/finalizers"] = json!([FINALIZER])
        }
        Change::SetAddresses(addresses) => {
            let ingress: Vec<_> = addresses.iter().map(|address| json!({"ip": address})).collect();
            patch["status"] = json!({"loadBalancer": {"ingress": ingress}});
        }
    }
    // As upstream does: through the status, an admission policy on Services cannot block a finalizer.
    let name = service.name.as_deref().unwrap_or_default();
    api.patch_status(name, &PatchParams::default(), &Patch::Strategic(patch)).await.map(drop)
}
