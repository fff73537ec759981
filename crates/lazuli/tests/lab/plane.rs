//! The data plane obeys the simulator in what the other tests take for granted.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lab::Network::Internet;
use serde_json::{Value, json};
use sim::cluster::{compute_id, network_id};
use tokio::net::UdpSocket;

use crate::client::{Client, Reply, ask};
use crate::rig::{Rig, eventually};

const NODES: [&str; 2] = ["pool000000", "pool000001"];

#[tokio::test]
#[ignore = "it takes minutes"]
async fn members_probes_and_machines_decide_where_packets_go() -> Result<()> {
    let by_address = r#"--cloud-config={"loadBalancerBackendPoolConfigurationType": "nodeIP"}"#;
    Rig::run(&["--nodes=2", "--ipv4-only", by_address], async |rig| {
        // With this policy the Node that answers is the member that the packet went to.
        let local = json!({"externalTrafficPolicy": "Local"});
        rig.expose("local", &[], local.clone()).await?;
        rig.expose("translated", &[("disable-load-balancer-floating-ip", "true")], local).await?;
        for name in ["local", "translated"] {
            wait_for_members(rig, rig.reach(name, Internet).await?[0], &NODES).await?;
        }
        let address = rig.addresses("local").await?[0];
        datagrams_are_balanced(rig).await?;
        a_member_that_is_down_keeps_only_its_connections(rig, address).await?;

        let selector = json!({"spec": {"template": {"spec": {"nodeSelector": {"serves": "yes"}}}}});
        rig.kubectl(&format!("label node {} serves=yes", NODES[0])).await?;
        rig.kubectl(&format!("patch daemonset hello --patch={selector}")).await?;
        wait_for_members(rig, address, &NODES[..1]).await.context("a Node without a pod")?;
        rig.kubectl(&format!("label node {} serves=yes", NODES[1])).await?;
        wait_for_members(rig, address, &NODES).await?;

        let machine = compute_id("virtualMachineScaleSets/pool/virtualMachines/1");
        rig.azure("POST", &format!("{machine}/powerOff"), None).await?;
        wait_for_members(rig, address, &NODES[..1]).await.context("a machine that is off")?;
        ensure!(rig.lab.command_on(NODES[1], "true").is_err(), "the machine still runs");
        rig.azure("POST", &format!("{machine}/start"), None).await?;
        wait_for_members(rig, address, &NODES).await.context("a machine that is on again")
    })
    .await
}

/// Waits until a run of requests is answered in full, by these Nodes and no others, with the client's own address.
async fn wait_for_members(rig: &Rig, address: IpAddr, nodes: &[&str]) -> Result<()> {
    let client = Client::toward(address, Internet)?;
    eventually(&format!("replies from {nodes:?}"), async || {
        let mut seen = BTreeSet::new();
        for _ in 0..30 {
            let reply = client.get(&rig.lab, (address, 80)).await?;
            ensure!(reply.source == client.address, "{reply:?}");
            seen.insert(reply.node);
        }
        ensure!(seen.iter().eq(nodes), "they came from {seen:?}");
        Ok(())
    })
    .await
}

async fn a_member_that_is_down_keeps_only_its_connections(
    rig: &Rig,
    address: IpAddr,
) -> Result<()> {
    let client = Client::toward(address, Internet)?;
    let set_states = async |states: [&str; 2]| {
        let edit = |pool: &mut Value| {
            for member in pool["properties"]["loadBalancerBackendAddresses"]
                .as_array_mut()
                .into_iter()
                .flatten()
            {
                let is_second = member["properties"]["ipAddress"] == "10.224.10.5";
                member["properties"]["adminState"] = json!(states[usize::from(is_second)]);
            }
        };
        rig.edit(&network_id("loadBalancers/kubernetes/backendAddressPools/kubernetes"), edit).await
    };
    set_states(["Down", "None"]).await?;
    wait_for_members(rig, address, &NODES[1..]).await?;
    let open = client.connect(&rig.lab, (address, 80).into()).await?.context("no connection")?;
    set_states(["None", "Down"]).await?;
    wait_for_members(rig, address, &NODES[..1]).await?;
    ensure!(ask(open).await?.node == NODES[1], "the connection has moved");
    set_states(["None", "None"]).await?;
    wait_for_members(rig, address, &NODES).await
}

async fn datagrams_are_balanced(rig: &Rig) -> Result<()> {
    let answer = "SYSTEM:read line; echo $HOSTNAME saw $SOCAT_PEERADDR";
    let command = ["socat", "-t", "30", "UDP4-RECVFROM:8053,fork", answer];
    rig.apply(json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": "udp", "namespace": "default", "labels": {"app": "udp"}},
        "spec": {"containers": [{"name": "main", "image": "localhost/toolbox:lab", "command": command}]},
    }))
    .await?;
    let ports = json!([{"port": 53, "targetPort": 8053, "protocol": "UDP"}]);
    rig.expose("udp", &[], json!({"selector": {"app": "udp"}, "ports": ports})).await?;
    let to = SocketAddr::new(rig.addresses("udp").await?[0], 53);
    eventually("an answer over UDP", async || {
        let socket =
            rig.lab.within(Internet, || Ok(std::net::UdpSocket::bind("203.0.113.7:0")?))?;
        socket.set_nonblocking(true)?;
        let (socket, mut buffer) = (UdpSocket::from_std(socket)?, [0; 100]);
        socket.connect(to).await?;
        socket.send(b"hello\n").await?;
        let length =
            tokio::time::timeout(Duration::from_secs(5), socket.recv(&mut buffer)).await??;
        ensure!(
            Reply::parse(str::from_utf8(&buffer[..length])?)?.node == "udp",
            "another pod answers"
        );
        Ok(())
    })
    .await
}
