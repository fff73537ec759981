//! The Helm chart.

use std::process::Command;

use anyhow::{Context, Result};
use serde_json::{Value, json};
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

#[test]
fn of_the_hosts_configuration_each_pod_mounts_only_what_it_reads() -> Result<()> {
    let all = "disk.enabled=true,autoscaler.enabled=true,autoscaler.nodes={1:2:pool},\
        autoscaler.tlsSecretName=tls,cloudConfig.extraHostPaths={/etc/kubernetes/login.pfx}";
    let mut readers = Vec::new();
    for object in render(&[all])? {
        let pod = &object["spec"]["template"]["spec"];
        let items = |list: &Value| list.as_array().cloned().unwrap_or_default();
        let mut paths = Vec::new();
        for volume in items(&pod["volumes"]) {
            let Some(path) =
                volume["hostPath"]["path"].as_str().filter(|it| it.starts_with("/etc"))
            else {
                continue;
            };
            let mounts =
                items(&pod["containers"]).into_iter().flat_map(|it| items(&it["volumeMounts"]));
            let mounts = Vec::from_iter(mounts.filter(|it| it["name"] == volume["name"]));
            assert_eq!(
                mounts,
                [json!({"name": volume["name"], "mountPath": path, "readOnly": true})]
            );
            paths.push(path.to_owned());
        }
        if !paths.is_empty() {
            assert_eq!(paths, ["/etc/kubernetes/azure.json", "/etc/kubernetes/login.pfx"]);
            readers.push(
                object["metadata"]["name"].as_str().context("no name")?.replace("lazuli-", ""),
            );
        }
    }
    readers.sort();
    assert_eq!(readers, ["autoscaler", "controller", "disk-controller", "disk-node"]);
    Ok(())
}

#[test]
fn the_disk_controller_may_read_pods_only_if_its_resizer_does() -> Result<()> {
    for (arguments, may) in [(None, false), (Some("disk.sidecars.resizer.args={--v=2}"), true)] {
        let objects = render(&Vec::from_iter(arguments.into_iter().chain(["disk.enabled=true"])))?;
        assert_eq!(objects.iter().any(|it| it["rules"].to_string().contains("\"pods\"")), may);
    }
    Ok(())
}

/// After `--reuse-values`, the null that once removed a default meets a chart that no longer has that key.
#[test]
fn a_null_selector_or_resource_stays_removed() -> Result<()> {
    let components = ["controller", "node", "disk.controller", "disk.node", "autoscaler"];
    let nulls = components
        .map(|it| format!("{it}.nodeSelector.gone=null,{it}.resources.requests.gone=null"));
    let objects = testkit::chart::render(&[
        "disk.enabled=true,disk.sidecars.resources.requests.gone=null",
        "autoscaler.enabled=true,autoscaler.nodes={1:2:pool},autoscaler.tlsSecretName=tls",
        &nulls.join(","),
    ])?;
    let pods = objects.iter().filter_map(|it| it.pointer("/spec/template/spec"));
    assert_eq!(pods.clone().count(), components.len());
    for pod in pods {
        assert_eq!(pod["nodeSelector"].as_object().map(|it| it.len()), Some(1), "{pod}");
        assert!(pod["containers"][0]["resources"]["requests"]["memory"].is_string(), "{pod}");
        assert!(!pod.to_string().contains("gone"), "{pod}");
    }
    Ok(())
}

#[tokio::test]
async fn the_api_server_accepts_the_chart() -> Result<()> {
    let api = ApiServer::start().await?;
    let unusual = [
        "cloudConfig.secretName=azure",
        "cloudConfig.extraHostPaths={/etc/kubernetes/login.pfx}",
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
    assert!(may("controller", "update leases/lazuli-services-ledger-15")?);
    assert!(may("controller", "update leases/lazuli-nodes-ledger-7")?);
    assert!(!may("controller", "update leases/kube-scheduler")?);
    assert!(!may("controller", "list secrets")?);
    assert!(!may("node", "delete nodes")?);
    Ok(())
}
