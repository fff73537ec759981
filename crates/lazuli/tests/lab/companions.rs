//! The programs beside the kubelet and kube-proxy. The short test runs these.

use anyhow::{Result, ensure};
use lab::Network::Internet;
use lab::addresses::{CONTAINER_REGISTRY, RESOURCE_MANAGER};
use serde_json::json;

use crate::client::Client;
use crate::rig::{Rig, eventually};

/// The simulator's registry holds no image, and says so only to a client that has logged in.
pub async fn a_kubelet_logs_in_to_a_registry(rig: &Rig) -> Result<()> {
    let image = format!("{CONTAINER_REGISTRY}:{}/app:1", RESOURCE_MANAGER.port());
    rig.kubectl(&format!("run pulling --image={image} --grace-period=0")).await?;
    eventually("the registry to admit the kubelet", async || {
        let events = rig.kubectl("events --for=pod/pulling").await?;
        ensure!(events.contains(&format!("{image}: not found")), "{events}");
        Ok(())
    })
    .await?;
    rig.kubectl("delete pod pulling --now").await.map(drop)
}

pub async fn probes_pass_through_the_proxy(rig: &Rig) -> Result<()> {
    let mut service = testkit::load_balancer("proxied", 80);
    service["spec"]["ports"][0]["targetPort"] = json!(8080);
    service["spec"]["selector"] = json!({"app": "hello"});
    for (key, value) in [("port", "10356"), ("protocol", "http"), ("request-path", "/healthz")] {
        let key = format!("service.beta.kubernetes.io/port_80_health-probe_{key}");
        service["metadata"]["annotations"][key] = json!(value);
    }
    rig.apply(service).await?;
    let address = rig.addresses("proxied").await?[0];
    rig.settle().await?;
    Client::toward(address, Internet)?.ensure_dropped(&rig.lab, (address, 80)).await?;

    // The script is of the kind with which OpenShift starts its programs.
    let script = "[[ -x /bin/azure-cloud-node-manager ]] && exec /usr/local/bin/health-probe-proxy";
    let container = json!({
        "name": "proxy",
        "image": concat!("localhost/lazuli-node:", env!("CARGO_PKG_VERSION")),
        "command": ["/bin/bash", "-c", script],
    });
    let spec = json!({"hostNetwork": true, "containers": [container]});
    let metadata = json!({"name": "proxy", "namespace": "default"});
    rig.apply(json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}))
        .await?;
    rig.reach("proxied", Internet).await?;
    rig.kubectl("delete pod proxy").await.map(drop)
}
