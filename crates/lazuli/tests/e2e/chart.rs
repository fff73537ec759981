//! The Helm chart.

use std::process::Command;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use testkit::ApiServer;
use testkit::chart::render;

/// What follows the program's name in the command line of the chart's `component`.
pub fn arguments(settings: &[&str], component: &str) -> Result<Vec<String>> {
    let name = format!("lazuli-{component}");
    let is_workload =
        |it: &Value| it["metadata"]["name"] == name && it["spec"]["template"].is_object();
    let workload = render(settings)?.into_iter().find(is_workload).context("no such workload")?;
    let container = &workload["spec"]["template"]["spec"]["containers"][0];
    let words = |key: &str| serde_json::from_value::<Vec<String>>(container[key].clone());
    Ok([words("command")?, words("args")?].concat().split_off(1))
}

const EVERY_COMPONENT: &str = "disk.enabled=true,webhook.enabled=true,\
    autoscaler.enabled=true,autoscaler.nodes={1:2:pool},autoscaler.tlsSecretName=tls";
const DEPLOYMENTS: [&str; 4] = ["controller", "disk.controller", "autoscaler", "webhook"];

fn usual_settings() -> String {
    let for_all = [
        "resources.limits.memory=1Gi",
        "tolerations[0].key=mine",
        "tolerations[0].operator=Exists",
        "priorityClassName=mine",
        "affinity.podAntiAffinity.requiredDuringSchedulingIgnoredDuringExecution[0].topologyKey=mine",
        "podLabels.mine=1",
        r"podLabels.app\.kubernetes\.io/name=other",
        "podAnnotations.mine=true",
        "extraArgs={--mine}",
        "env[0].name=MINE",
        "extraVolumes[0].name=ca",
        "extraVolumes[0].configMap.name=ca",
        "extraVolumeMounts[0].name=ca",
        "extraVolumeMounts[0].mountPath=/ca",
    ];
    let components = DEPLOYMENTS.iter().chain(&["node", "disk.node"]);
    let settings = components.flat_map(|it| for_all.map(|setting| format!("{it}.{setting}")));
    let budgets = DEPLOYMENTS.map(|it| format!("{it}.podDisruptionBudget.enabled=true"));
    Vec::from_iter(settings.chain(budgets)).join(",")
}

#[test]
fn every_component_takes_the_usual_settings() -> Result<()> {
    let secret = "image.pullSecrets[0].name=mine";
    let objects = render(&[EVERY_COMPONENT, &usual_settings(), secret])?;
    let workloads = objects.iter().filter(|it| it["spec"]["template"].is_object());
    assert_eq!(workloads.clone().count(), 6);
    for workload in workloads {
        let (name, template) = (&workload["metadata"]["name"], &workload["spec"]["template"]);
        let its =
            |kind| objects.iter().find(|it| it["kind"] == kind && it["metadata"]["name"] == *name);
        let (pod, container) = (&template["spec"], &template["spec"]["containers"][0]);
        let last =
            |list: &Value| list.as_array().and_then(|it| it.last().cloned()).unwrap_or_default();
        let found = json!([
            container["resources"]["limits"]["memory"],
            pod["tolerations"][0]["key"],
            pod["priorityClassName"],
            pod["affinity"]["podAntiAffinity"].is_object(),
            template["metadata"]["labels"]["mine"],
            template["metadata"]["labels"]["app.kubernetes.io/name"],
            template["metadata"]["annotations"]["mine"],
            last(&container["args"]),
            last(&container["env"])["name"],
            last(&pod["volumes"])["name"],
            last(&container["volumeMounts"])["name"],
            its("ServiceAccount").context("no account")?["imagePullSecrets"][0]["name"],
        ]);
        let expected = json!([
            "1Gi", "mine", "mine", true, "1", "lazuli", "true", "--mine", "MINE", "ca", "ca",
            "mine"
        ]);
        assert_eq!(found, expected, "{name}");
        let budget = json!({"maxUnavailable": 1, "selector": workload["spec"]["selector"]});
        let budget = (workload["kind"] == "Deployment").then_some(&budget);
        assert_eq!(its("PodDisruptionBudget").map(|it| &it["spec"]), budget, "{name}");
    }
    Ok(())
}

#[test]
fn the_schema_names_a_misspelt_key_or_a_wrong_value() {
    for (setting, named) in [
        ("clustername=a", "clustername"),
        ("controller.replica=1", "replica"),
        ("disk.node.resources.limit.cpu=1", "limit"),
        ("controller.securePort=70000", "securePort"),
        ("node.scheduledEvents.evictPods=no", "evictPods"),
        ("image.pullSecrets={registry}", "pullSecrets"),
    ] {
        let error = render(&[setting]).unwrap_err().to_string();
        assert!(error.contains("schema") && error.contains(named), "{setting}: {error}");
    }
}

/// An upgrade with `--reuse-values` has none of the values that are newer than the release.
#[test]
fn without_the_newer_values_the_objects_are_the_same() -> Result<()> {
    let keys = ["priorityClassName", "affinity", "podLabels", "podAnnotations", "extraVolumes"];
    let components = ["controller", "node", "disk.controller", "disk.node", "autoscaler"];
    let nulls = components.iter().flat_map(|it| keys.map(|key| format!("{it}.{key}=null")));
    let others = "webhook=null,dashboard=null,serviceMonitor=null,node.scheduledEvents=null,\
        node.healthProbeProxy=null,controller.podDisruptionBudget=null";
    let older = &EVERY_COMPONENT.replace("webhook.enabled=true,", "");
    assert_eq!(render(&[older, &Vec::from_iter(nulls).join(","), others])?, render(&[older])?);
    Ok(())
}

#[test]
fn the_node_gets_flags_rights_and_a_proxy_only_for_what_is_asked() -> Result<()> {
    let usual = arguments(&[], "node")?;
    let may_evict = |settings: &[&str]| {
        anyhow::Ok(
            render(settings)?.iter().any(|it| it["rules"].to_string().contains("pods/eviction")),
        )
    };
    assert!(!may_evict(&[])? && !usual.concat().contains("scheduled"));
    for (setting, flag) in [
        ("enabled=false", "--scheduled-events=false"),
        ("evictPods=true", "--evict-on-scheduled-event=true"),
        ("approve=true", "--approve-scheduled-events=true"),
    ] {
        let setting = format!("node.scheduledEvents.{setting}");
        assert_eq!(arguments(&[&setting], "node")?, [&usual[..], &[flag.into()]].concat());
        assert_eq!(may_evict(&[&setting])?, flag.contains("evict"));
    }
    let proxy = |settings: &[&str]| {
        let pods = render(settings)?.into_iter().find(|it| it["kind"] == "DaemonSet");
        anyhow::Ok(pods.context("none")?["spec"]["template"]["spec"]["containers"][1].clone())
    };
    assert_eq!(proxy(&[])?, Value::Null);
    let proxy = proxy(&["node.healthProbeProxy.enabled=true,node.healthProbeProxy.targetPort=9"])?;
    assert_eq!(proxy["command"], json!(["lazuli", "health-probe-proxy"]));
    assert_eq!(proxy["args"], json!(["--health-check-port=10356", "--target-port=9"]));
    Ok(())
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
    let usual = usual_settings();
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
        "node.waitRoutes=true,node.healthProbeProxy.enabled=true,node.scheduledEvents.evictPods=true",
        "webhook.enabled=true,dashboard.enabled=true",
        EVERY_COMPONENT,
        &usual,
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
    assert!(may("node", "create events")? && may("node", "create pods --subresource=eviction")?);
    assert!(!may("node", "delete pods")? && !may("webhook", "list services")?);
    Ok(())
}
