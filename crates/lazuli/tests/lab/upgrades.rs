//! Traffic goes on while the controller is replaced.

use std::cell::Cell;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{Api, ListParams};
use lab::Network::{self, Internet, Vnet};
use serde_json::json;
use testkit::chart::NAMESPACE;

use crate::client::Client;
use crate::rig::{Rig, eventually, program};

/// Between two requests of one stream.
const PAUSE: Duration = Duration::from_millis(100);
const UPSTREAM: &str = "cloud-controller-manager";

#[tokio::test]
#[ignore = "it takes minutes"]
async fn no_request_is_lost_through_an_upgrade_a_rollback_and_a_leaders_death() -> Result<()> {
    Rig::run(&[], async |rig| {
        let services = serve(rig).await?;
        without_loss(rig, &services, async || {
            // One image for every component, as releases before the three images had it.
            rig.upgrade("image.repository=localhost/lazuli-disk").await?;
            ensure_led_from(rig, "localhost/lazuli-disk:", "upgraded").await?;

            rig.helm(&["rollback", "lazuli"]).await?;
            ensure_led_from(rig, "localhost/lazuli-controller:", "rolled-back").await?;

            kill_leader(rig).await?;
            ensure_led_from(rig, "localhost/lazuli-controller:", "succeeded").await
        })
        .await
    })
    .await
}

#[tokio::test]
#[ignore = "it needs upstream's controller"]
async fn no_request_is_lost_through_a_swap_from_upstream_and_back() -> Result<()> {
    Rig::run(&[&program(UPSTREAM)?], async |rig| {
        // Upstream must be the one that has made every Service's resources.
        rig.kubectl("delete service hello").await?;
        rig.upgrade("controller.enabled=false").await?;
        rig.add_administrator(UPSTREAM).await?;
        let upstream = format!("localhost/{UPSTREAM}:lab");
        deploy_as_upstream_does(rig, &upstream).await?;
        ensure_led_from(rig, &upstream, "hello").await?;

        let services = serve(rig).await?;
        without_loss(rig, &services, async || {
            let lazuli = concat!("localhost/lazuli-controller:", env!("CARGO_PKG_VERSION"));
            for (image, name) in [(lazuli, "swapped"), (&upstream, "swapped-back")] {
                deploy_as_upstream_does(rig, image).await?;
                ensure_led_from(rig, image, name).await?;
            }
            Ok(())
        })
        .await
    })
    .await
}

/// Makes Services of several kinds, and returns their addresses once every member takes their traffic.
async fn serve(rig: &Rig) -> Result<Vec<(Network, IpAddr)>> {
    let restricted = json!({"externalTrafficPolicy": "Local", "ipFamilyPolicy": "SingleStack"});
    rig.expose("internal", &[("load-balancer-internal", "true")], json!({})).await?;
    rig.expose("restricted", &[("allowed-ip-ranges", "203.0.113.0/24")], restricted).await?;
    let mut all = Vec::new();
    for (name, network) in [("hello", Internet), ("internal", Vnet), ("restricted", Internet)] {
        all.extend(rig.reach(name, network).await?.into_iter().map(|it| (network, it)));
    }
    rig.settle().await?;
    Ok(all)
}

/// Sends a stream of requests to each address for as long as `work` takes. Each has a connection of its own.
async fn without_loss(
    rig: &Rig,
    addresses: &[(Network, IpAddr)],
    work: impl AsyncFnOnce() -> Result<()>,
) -> Result<()> {
    let (start, is_done, sent) = (Instant::now(), Cell::new(false), Cell::new(0));
    let stream = async |&(network, address): &(Network, IpAddr)| {
        let client = Client::toward(address, network)?;
        while !is_done.get() {
            let reply = client.get(&rig.lab, (address, 80)).await;
            reply.with_context(|| format!("a request was lost after {:?}", start.elapsed()))?;
            sent.set(sent.get() + 1);
            tokio::time::sleep(PAUSE).await;
        }
        Ok(())
    };
    let work = async {
        work().await?;
        // The last controller's writes, if it has any, must have taken effect too.
        rig.settle().await?;
        is_done.set(true);
        anyhow::Ok(())
    };
    tokio::try_join!(futures::future::try_join_all(addresses.iter().map(stream)), work)?;
    println!(
        "{} requests to {} addresses in {:.0?}, none lost",
        sent.get(),
        addresses.len(),
        start.elapsed()
    );
    Ok(())
}

/// Waits until all controllers run from `image`, and has their leader serve a new Service.
async fn ensure_led_from(rig: &Rig, image: &str, service: &str) -> Result<()> {
    eventually(&format!("every controller to run from {image}"), async || {
        let pods = controllers(rig).await?;
        let images: Vec<_> =
            pods.iter().flat_map(|it| &it.spec).flat_map(|it| &it.containers[0].image).collect();
        ensure!(!images.is_empty() && images.iter().all(|it| it.starts_with(image)), "{images:?}");
        Ok(())
    })
    .await?;
    rig.expose(service, &[], json!({})).await?;
    rig.reach(service, Internet).await.map(drop)
}

async fn controllers(rig: &Rig) -> Result<Vec<Pod>> {
    let selection = ListParams::default().labels("app.kubernetes.io/component=controller");
    Ok(Api::<Pod>::namespaced(rig.kube.clone(), NAMESPACE).list(&selection).await?.items)
}

/// A SIGKILL gives the leader no chance to release its Lease.
async fn kill_leader(rig: &Rig) -> Result<()> {
    let holder = async || {
        let lease = Api::<Lease>::namespaced(rig.kube.clone(), NAMESPACE).get(UPSTREAM).await?;
        lease.spec.and_then(|it| it.holder_identity).context("nobody leads")
    };
    let leader = holder().await?;
    let node = leader.split('_').next().unwrap_or_default();
    let is_there = |pod: &Pod| pod.spec.iter().any(|it| it.node_name.as_deref() == Some(node));
    let pod = controllers(rig).await?.into_iter().find(is_there).context("no pod leads")?;
    let container = pod.status.and_then(|it| it.container_statuses?.pop()?.container_id);
    let container = container.context("the leader has no container")?.replace("containerd://", "");
    let kill = ["--namespace=k8s.io", "tasks", "kill", "--signal=SIGKILL", &container];
    testkit::output(rig.lab.command_on(node, "ctr")?.args(kill))?;
    eventually("another leader", async || {
        ensure!(holder().await? != leader, "the Lease is still the dead one's");
        Ok(())
    })
    .await
}

/// The pods give only `args`, so each image's own entry point must be the controller.
async fn deploy_as_upstream_does(rig: &Rig, image: &str) -> Result<()> {
    let metadata = json!({"name": UPSTREAM, "namespace": NAMESPACE});
    let labels = json!({"app.kubernetes.io/component": "controller"});
    let container = json!({
        "name": "controller",
        "image": image,
        "args": [
            "--cloud-provider=azure",
            "--cloud-config=/etc/kubernetes/azure.json",
            "--cluster-name=kubernetes",
            "--controllers=*,-cloud-node",
            "--cluster-cidr=10.244.0.0/16,fd00:244::/56",
            "--allocate-node-cidrs=true",
            "--configure-cloud-routes=true",
            "--leader-elect=true",
            "--secure-port=10267",
            "--v=2",
        ],
        "ports": [{"containerPort": 10267}],
        "env": [{"name": "SSL_CERT_FILE", "value": "/etc/kubernetes/azure-ca.pem"}],
        "volumeMounts": [{"name": "config", "mountPath": "/etc/kubernetes", "readOnly": true}],
    });
    rig.apply(json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": {
        "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels}, "spec": {
            "serviceAccountName": UPSTREAM,
            "hostNetwork": true,
            "containers": [container],
            "volumes": [{"name": "config", "hostPath": {"path": "/etc/kubernetes"}}],
        }},
    }}))
    .await
}
