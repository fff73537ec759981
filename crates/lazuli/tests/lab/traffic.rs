//! The short test, which CI runs.

use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::api::{Api, ListParams};
use lab::Network::{Internet, Vnet};
use serde_json::{Value, json};
use sim::cluster::network_id;

use crate::client::{Client, Reply};
use crate::companions;
use crate::rig::{Rig, can_run, eventually};

/// What a kubelet or kube-proxy would change, and where a link or a route would show.
const HOST_FILES: [&str; 7] = [
    "/proc/sys/kernel/panic",
    "/proc/sys/kernel/panic_on_oops",
    "/proc/sys/vm/overcommit_memory",
    "/proc/sys/net/ipv4/ip_forward",
    "/proc/sys/net/netfilter/nf_conntrack_max",
    "/proc/net/route",
    "/proc/sys/kernel/hostname",
];

#[tokio::test]
async fn clients_reach_pods_as_services_say_and_a_kill_leaves_nothing() -> Result<()> {
    if !can_run()? {
        return Ok(());
    }
    let host = || HOST_FILES.map(|file| fs::read_to_string(file).ok());
    let before = host();
    Rig::run(&["--nodes=2"], async |rig| {
        services_admit_whom_they_name(rig).await?;
        companions::a_kubelet_logs_in_to_a_registry(rig).await?;
        companions::probes_pass_through_the_proxy(rig).await?;
        pods_need_the_routes(rig).await?;
        // `nf_conntrack_max` appears only once the kernel has loaded its module.
        let kept = before.iter().zip(host()).all(|(old, new)| old.is_none() || *old == new);
        ensure!(kept, "the host had {before:?}, and has {:?}", host());
        a_kill_leaves_nothing(rig).await
    })
    .await
}

async fn services_admit_whom_they_name(rig: &Rig) -> Result<()> {
    let ranges = ["203.0.113.0/24", "2001:db8:1::/64"];
    rig.expose("internal", &[("load-balancer-internal", "true")], json!({})).await?;
    rig.expose("by-field", &[], json!({"loadBalancerSourceRanges": ranges})).await?;
    // kube-proxy does not know this annotation, so only the security group can enforce it.
    rig.expose("by-annotation", &[("allowed-ip-ranges", &ranges.join(","))], json!({})).await?;

    let outsiders = ["198.51.100.7".parse()?, "2001:db8:1:1::7".parse()?];
    let outsiders = outsiders.map(|address| Client { network: Internet, address });
    let public = rig.reach("hello", Internet).await?;
    ensure!(public.len() == outsiders.len(), "the Service has only {public:?}");
    for (address, outsider) in public.into_iter().zip(outsiders) {
        eventually("a reply to anyone", async || outsider.get(&rig.lab, (address, 80)).await)
            .await?;
    }
    for address in rig.reach("internal", Vnet).await? {
        Client::toward(address, Internet)?.ensure_dropped(&rig.lab, (address, 80)).await?;
    }
    for name in ["by-field", "by-annotation"] {
        for (address, outsider) in rig.reach(name, Internet).await?.into_iter().zip(outsiders) {
            outsider.ensure_dropped(&rig.lab, (address, 80)).await.context(name)?;
        }
    }
    Ok(())
}

async fn pods_need_the_routes(rig: &Rig) -> Result<()> {
    let pods = Api::<Pod>::namespaced(rig.kube.clone(), "default");
    let pods = pods.list(&ListParams::default()).await?.items;
    let [one, other] = &pods[..] else { anyhow::bail!("there are {} pods", pods.len()) };
    let get = async |from: &Pod, to: IpAddr| {
        let (pod, url) = (from.name_any(), SocketAddr::new(to, 8080));
        Reply::parse(
            &rig.kubectl(&format!("exec {pod} -- timeout 3 wget -qO- http://{url}/")).await?,
        )
    };
    for (from, to) in [(one, other), (other, one)] {
        ensure!(addresses(to)?.len() == 2, "a pod lacks a family");
        for (source, destination) in addresses(from)?.into_iter().zip(addresses(to)?) {
            let reply = eventually("a pod's reply", async || get(from, destination).await).await?;
            ensure!(reply.source == source && reply.node != node(from), "{reply:?}");
        }
    }

    let without_routes = |subnet: &mut Value| subnet["properties"]["routeTable"] = Value::Null;
    rig.edit(&network_id("virtualNetworks/vnet/subnets/nodes"), without_routes).await?;
    for (own, far) in addresses(one)?.into_iter().zip(addresses(other)?) {
        eventually("a pod's reply to itself", async || get(one, own).await).await?;
        ensure!(get(one, far).await.is_err(), "{far} is reached without the route table");
    }
    Ok(())
}

async fn a_kill_leaves_nothing(rig: &mut Rig) -> Result<()> {
    let cgroups: Vec<Value> = serde_json::from_slice(&fs::read(rig.dir.join("cgroups.json"))?)?;
    let mut made: Vec<_> =
        cgroups.iter().filter_map(|it| it["path"].as_str()).map(PathBuf::from).collect();
    let kubelets_group =
        made.first().context("the lab has no cgroup")?.join("vm-pool000000/daemons");
    let processes = fs::read_to_string(kubelets_group.join("cgroup.procs"))?;
    made.extend(processes.lines().map(|id| PathBuf::from(format!("/proc/{id}/exe"))));
    made.push(rig.dir.clone());
    ensure!(processes.lines().count() > 3, "the machine runs only {processes:?}");

    rig.process.kill()?;
    eventually("the lab to vanish", async || {
        let left: Vec<_> = made.iter().filter(|path| path.exists()).collect();
        ensure!(left.is_empty(), "{left:?} are left");
        Ok(())
    })
    .await
}

fn addresses(pod: &Pod) -> Result<Vec<IpAddr>> {
    let listed = pod.status.iter().flat_map(|it| it.pod_ips.iter().flatten());
    listed.map(|it| Ok(it.ip.parse()?)).collect()
}

fn node(pod: &Pod) -> &str {
    pod.spec.as_ref().and_then(|it| it.node_name.as_deref()).unwrap_or_default()
}
