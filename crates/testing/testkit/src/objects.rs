//! Reading and writing Kubernetes objects. A Service is named `name`, in `default`, or `namespace/name`.

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::{Event, Node, Service};
use kube::ResourceExt;
use kube::api::{
    Api, ApiResource, DeleteParams, DynamicObject, GroupVersionKind, ListParams, Patch, PatchParams,
};
use kube::core::TypeMeta;
use serde_json::{Value, json};

use crate::{ApiServer, eventually};

/// A public Service with one TCP port, to apply as it is or to edit first.
pub fn load_balancer(name: &str, port: u16) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": { "name": name, "namespace": "default" },
        "spec": { "type": "LoadBalancer", "ports": [{ "name": "main", "port": port, "protocol": "TCP" }] },
    })
}

/// The addresses in a Service's status.
pub fn addresses(service: &Service) -> Vec<String> {
    let ingress = service
        .status
        .iter()
        .flat_map(|status| &status.load_balancer)
        .flat_map(|status| &status.ingress);
    ingress.flatten().filter_map(|ingress| ingress.ip.clone()).collect()
}

/// Server-side apply of any built-in kind. An object of a namespaced kind must name its namespace.
pub async fn apply(client: kube::Client, manifest: Value) -> Result<DynamicObject> {
    let object: DynamicObject = serde_json::from_value(manifest)?;
    let kind =
        GroupVersionKind::try_from(object.types.as_ref().context("the manifest has no kind")?)?;
    let name = object.metadata.name.as_deref().context("the manifest has no name")?;
    let resource = ApiResource::from_gvk(&kind);
    let api = match &object.metadata.namespace {
        Some(namespace) => Api::namespaced_with(client, namespace, &resource),
        None => Api::all_with(client, &resource),
    };
    let applied =
        api.patch(name, &PatchParams::apply("testkit").force(), &Patch::Apply(&object)).await;
    applied.with_context(|| format!("applying {} {name}", kind.kind))
}

impl ApiServer {
    /// Selects all Events but the API server's own. Its repair loops may warn of a Service that was just made.
    pub const OTHERS_EVENTS: &str = "reportingComponent!=ipallocator-repair-controller,\
        reportingComponent!=portallocator-repair-controller";

    /// See [`apply`].
    pub async fn apply(&self, manifest: Value) -> Result<DynamicObject> {
        apply(self.client(), manifest).await
    }

    /// Gives a ServiceAccount these RBAC rules throughout the cluster, in place of any granted before.
    pub async fn grant(&self, namespace: &str, account: &str, rules: Value) -> Result<()> {
        let (version, name) = ("rbac.authorization.k8s.io/v1", format!("{namespace}-{account}"));
        let metadata = json!({ "name": name });
        self.apply(json!({ "apiVersion": version, "kind": "ClusterRole", "metadata": metadata, "rules": rules })).await?;
        let binding = json!({
            "apiVersion": version,
            "kind": "ClusterRoleBinding",
            "metadata": metadata,
            "roleRef": { "apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": name },
            "subjects": [{ "kind": "ServiceAccount", "namespace": namespace, "name": account }],
        });
        self.apply(binding).await.map(drop)
    }

    /// Creates a Node, or updates it, with the status in the manifest.
    pub async fn apply_node(&self, mut manifest: Value) -> Result<()> {
        // Server-side apply refuses two addresses of one type, as a dual-stack Node has.
        let status =
            json!({ "status": manifest.as_object_mut().and_then(|it| it.remove("status")) });
        let node = self.apply(manifest).await?;
        if status["status"].is_object() {
            let nodes = Api::<Node>::all(self.client());
            nodes
                .patch_status(&node.name_any(), &PatchParams::default(), &Patch::Merge(status))
                .await?;
        }
        Ok(())
    }

    /// Creates a Service, or replaces what was applied before. The kind and the namespace may be left out.
    pub async fn apply_service(&self, manifest: Value) -> Result<Service> {
        let mut manifest: DynamicObject = serde_json::from_value(manifest)?;
        manifest.types = Some(TypeMeta::resource::<Service>());
        manifest.metadata.namespace.get_or_insert_with(|| "default".to_owned());
        Ok(self.apply(serde_json::to_value(manifest)?).await?.try_parse()?)
    }

    /// Sends a JSON merge patch.
    pub async fn patch_service(&self, service: &str, patch: Value) -> Result<Service> {
        let (api, name) = self.services(service);
        Ok(api.patch(name, &PatchParams::default(), &Patch::Merge(patch)).await?)
    }

    /// Asks for the deletion, and does not wait for finalizers.
    pub async fn delete_service(&self, service: &str) -> Result<()> {
        let (api, name) = self.services(service);
        api.delete(name, &DeleteParams::default()).await?;
        Ok(())
    }

    pub async fn service(&self, service: &str) -> Result<Service> {
        let (api, name) = self.services(service);
        Ok(api.get(name).await?)
    }

    /// Waits until the Service has an address, and returns the first.
    pub async fn wait_for_address(&self, service: &str) -> Result<String> {
        eventually(&format!("an address for {service}"), async || {
            addresses(&self.service(service).await?).into_iter().next().context("it has none")
        })
        .await
    }

    pub async fn wait_until_gone(&self, service: &str) -> Result<()> {
        let (api, name) = self.services(service);
        eventually(&format!("{service} to go"), async || {
            ensure!(api.get_opt(name).await?.is_none(), "it is still there");
            Ok(())
        })
        .await
    }

    /// The Service's Events, oldest first.
    pub async fn events(&self, service: &str) -> Result<Vec<Event>> {
        let (namespace, name) = split(service);
        let about = format!("involvedObject.kind=Service,involvedObject.name={name}");
        let about = ListParams::default().fields(&format!("{about},{}", Self::OTHERS_EVENTS));
        let mut events =
            Api::<Event>::namespaced(self.client(), namespace).list(&about).await?.items;
        // Timestamps are whole seconds. With etcd behind the server, resource versions count up.
        events.sort_by_key(|event| {
            event.resource_version().and_then(|version| version.parse::<u64>().ok())
        });
        Ok(events)
    }

    /// Waits until the Service has an Event with this reason, and returns the newest.
    pub async fn wait_for_event(&self, service: &str, reason: &str) -> Result<Event> {
        eventually(&format!("the Event {reason} on {service}"), async || {
            let events = self.events(service).await?;
            let found =
                events.iter().rfind(|event| event.reason.as_deref() == Some(reason)).cloned();
            found.with_context(|| {
                format!("it has {:?}", events.iter().flat_map(|e| &e.reason).collect::<Vec<_>>())
            })
        })
        .await
    }

    fn services<'a>(&self, service: &'a str) -> (Api<Service>, &'a str) {
        let (namespace, name) = split(service);
        (Api::namespaced(self.client(), namespace), name)
    }
}

fn split(service: &str) -> (&str, &str) {
    service.split_once('/').unwrap_or(("default", service))
}
