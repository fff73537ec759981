//! The Helm chart.

use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;
use testkit::ApiServer;
use testkit::chart::render;

/// What follows the program's name in the command line of the chart's `component`.
pub fn arguments(settings: &[&str], component: &str) -> Result<Vec<String>> {
    let name = format!("lazuli-{component}");
    let is_workload = |it: &Value| it["metadata"]["name"] == name && it["spec"].is_object();
    let workload = render(settings)?.into_iter().find(is_workload).context("no such workload")?;
    let container = &workload["spec"]["template"]["spec"]["containers"][0];
    let words = |key: &str| serde_json::from_value::<Vec<String>>(container[key].clone());
    Ok([words("command")?, words("args")?].concat().split_off(1))
}

#[test]
fn a_daemon_set_gets_the_users_variables_after_its_own() -> Result<()> {
    for (values, name) in [("node", "lazuli-node"), ("disk.node", "lazuli-disk-node")] {
        let setting = format!("{values}.env[0].name=NO_PROXY,{values}.env[0].value=127.0.0.1");
        let objects = render(&["disk.enabled=true", &setting])?;
        let is_it = |it: &&Value| it["kind"] == "DaemonSet" && it["metadata"]["name"] == name;
        let pod = &objects.iter().find(is_it).context(name)?["spec"]["template"]["spec"];
        let variables = pod["containers"][0]["env"].as_array().context("no variables")?;
        assert_eq!(variables[0]["valueFrom"]["fieldRef"]["fieldPath"], "spec.nodeName");
        assert_eq!(variables[variables.len() - 1]["name"], "NO_PROXY");
    }
    Ok(())
}

#[tokio::test]
async fn the_api_server_accepts_the_chart() -> Result<()> {
    let api = ApiServer::start().await?;
    let unusual = [
        "cloudConfig.secretName=azure",
        "workloadIdentity=true",
        "image.pullSecrets[0].name=registry",
        r"controller.clusterCIDR=10.244.0.0/16\,fd00:244::/56",
        "controller.extraArgs={--cidr-allocator-type=CloudAllocator}",
        "controller.env[0].name=HTTPS_PROXY,controller.env[0].value=http://127.0.0.1:3128",
        "controller.extraVolumes[0].name=ca,controller.extraVolumes[0].configMap.name=ca",
        "controller.extraVolumeMounts[0].name=ca,controller.extraVolumeMounts[0].mountPath=/ca",
        "node.waitRoutes=true",
        "node.env[0].name=NO_PROXY,node.env[0].value=127.0.0.1",
    ];
    for settings in [&[][..], &unusual] {
        let objects = api.install_chart(settings).await?;
        for (kind, name) in [("Deployment", "lazuli-controller"), ("DaemonSet", "lazuli-node")] {
            assert!(objects.iter().any(|it| it["kind"] == kind && it["metadata"]["name"] == name));
        }
    }

    let may = |account: &str, action: &str| {
        let status = Command::new(testkit::servers::locate("kubectl")?)
            .env_clear()
            .env("HOME", api.folder())
            .env("KUBECONFIG", api.kubeconfig())
            .args(["auth", "can-i", "--quiet", "--namespace=kube-system"])
            .arg(format!("--as=system:serviceaccount:kube-system:lazuli-{account}"))
            .args(action.split(' '))
            .output()?
            .status;
        anyhow::Ok(status.success())
    };
    assert!(may("controller", "update leases/cloud-controller-manager")?);
    assert!(!may("controller", "update leases/kube-scheduler")?);
    assert!(!may("controller", "list secrets")?);
    assert!(!may("node", "delete nodes")?);
    Ok(())
}
