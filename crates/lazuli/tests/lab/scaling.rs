//! The stock cluster-autoscaler, the chart's provider, and machines that really start and stop.

use anyhow::{Result, ensure};
use lab::Network::Internet;
use serde_json::json;
use testkit::chart::NAMESPACE;
use testkit::pki::Authority;

use crate::client::Client;
use crate::rig::{Rig, eventually, program};

pub const AUTOSCALER: &str = "cluster-autoscaler";
const PROVIDER: &str = "lazuli-autoscaler.kube-system.svc";
const NEW_NODE: &str = "pool000001";

#[tokio::test]
#[ignore = "it needs cluster-autoscaler"]
async fn a_pending_pod_grows_the_scale_set_and_runs_on_the_new_node() -> Result<()> {
    Rig::run(&["--nodes=1", &program(AUTOSCALER)?], async |rig| {
        start_autoscaler(rig).await?;
        rig.expose("local", &[], json!({"externalTrafficPolicy": "Local"})).await?;
        let addresses = rig.reach("local", Internet).await?;

        // Two pods with one host port cannot share a Node.
        for name in ["first", "second"] {
            let ports = json!([{"containerPort": 9, "hostPort": 9}]);
            rig.apply(json!({
                "apiVersion": "v1",
                "kind": "Pod",
                "metadata": {"name": name, "namespace": "default"},
                "spec": {
                    "terminationGracePeriodSeconds": 1,
                    "containers": [{"name": "main", "image": "localhost/toolbox:lab", "ports": ports}],
                },
            }))
            .await?;
            rig.kubectl(&format!("wait pod/{name} --for=condition=Ready --timeout=7m")).await?;
        }
        let node = rig.kubectl("get pod second --output=jsonpath={.spec.nodeName}").await?;
        ensure!(node == NEW_NODE, "the pod runs on {node}");
        for address in addresses {
            eventually("the new machine to take traffic", async || {
                let reply = Client::toward(address, Internet)?.get(&rig.lab, (address, 80)).await?;
                ensure!(reply.node == NEW_NODE, "{reply:?}");
                Ok(())
            })
            .await?;
        }

        rig.kubectl("delete pod second").await?;
        rig.kubectl(&format!("wait node/{NEW_NODE} --for=delete --timeout=7m")).await?;
        ensure!(rig.lab.command_on(NEW_NODE, "true").is_err(), "the machine still runs");
        eventually("its routes to go", async || {
            let state = rig.azure("GET", "/sim/state", None).await?.to_string();
            ensure!(!state.contains(NEW_NODE), "Azure still names the Node");
            Ok(())
        })
        .await
    })
    .await
}

/// As docs/autoscaler.md has it: the provider from the chart, and mutual TLS between the two.
pub async fn start_autoscaler(rig: &Rig) -> Result<()> {
    let authority = Authority::new()?;
    let provider_file = format!(
        "address: {PROVIDER}:8086\ncert: /tls/tls.crt\nkey: /tls/tls.key\ncacert: /tls/ca.crt\n"
    );
    let identities = [
        ("provider", authority.server_named(&[PROVIDER])?),
        (AUTOSCALER, authority.user(AUTOSCALER)?),
    ];
    for (name, identity) in identities {
        let files = json!({
            "tls.crt": identity.certificate,
            "tls.key": identity.key,
            "ca.crt": authority.pem(),
            "provider.yaml": provider_file,
        });
        let metadata = json!({"name": name, "namespace": NAMESPACE});
        rig.apply(json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": files})).await?;
    }
    let values =
        "autoscaler.enabled=true,autoscaler.nodes={1:3:pool},autoscaler.tlsSecretName=provider";
    rig.upgrade(values).await?;

    rig.add_administrator(AUTOSCALER).await?;
    let service =
        "get service lazuli-autoscaler --namespace=kube-system --output=jsonpath={.spec.clusterIP}";
    rig.apply(json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": AUTOSCALER, "namespace": NAMESPACE},
        "spec": {
            "serviceAccountName": AUTOSCALER,
            "nodeName": "pool000000",
            // The lab has no DNS.
            "hostAliases": [{"ip": rig.kubectl(service).await?, "hostnames": [PROVIDER]}],
            "containers": [{
                "name": "main",
                "image": format!("localhost/{AUTOSCALER}:lab"),
                "args": [
                    "--cloud-provider=externalgrpc",
                    "--cloud-config=/tls/provider.yaml",
                    "--scale-down-delay-after-add=10s",
                    "--scale-down-unneeded-time=20s",
                    "--daemonset-eviction-for-occupied-nodes=false",
                    "--unremovable-node-recheck-timeout=10s",
                ],
                "volumeMounts": [{"name": "tls", "mountPath": "/tls"}],
            }],
            "volumes": [{"name": "tls", "secret": {"secretName": AUTOSCALER}}],
        },
    }))
    .await
}
