//! `lazuli explain` against real packets, under generated security rules.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result, bail, ensure};
use fastrand::Rng;
use futures::future::try_join_all;
use ipnet::IpNet;
use lab::Network::{self, Internet, Vnet};
use serde_json::{Value, json};
use sim::cluster::network_id;

use crate::client::Client;
use crate::rig::{Rig, eventually};

/// Names the seeds to run, as `FIRST..END`.
const SEEDS: &str = "LAZULI_LAB_SEEDS";
const PORTS: [u16; 2] = [80, 443];
/// With two Nodes and two pods, so many connections miss a given one of the four ways once in ten thousand runs.
const TRIES: usize = 32;
const PREFIX: &str = "generated-";

struct Exposed {
    name: &'static str,
    network: Network,
    addresses: Vec<IpAddr>,
}

#[tokio::test]
#[ignore = "it takes minutes"]
async fn explain_agrees_with_packets_on_generated_security_rules() -> Result<()> {
    let seeds = std::env::var(SEEDS).unwrap_or_else(|_| "0..20".to_owned());
    let (first, end) = seeds.split_once("..").context(SEEDS)?;
    let seeds = first.parse::<u64>()?..end.parse()?;
    Rig::run(&["--nodes=2"], async |rig| {
        let services = expose(rig).await?;
        let (mut verdicts, mut disagreements) = (BTreeMap::<String, usize>::new(), Vec::new());
        for seed in seeds {
            let rules = generate(&mut Rng::with_seed(seed), &services);
            rig.edit(&network_id("networkSecurityGroups/nsg"), |group| {
                if let Some(all) = group["properties"]["securityRules"].as_array_mut() {
                    all.retain(|it| !it["name"].as_str().is_some_and(|it| it.starts_with(PREFIX)));
                    all.extend(rules.iter().cloned());
                }
            })
            .await?;
            let cases = services
                .iter()
                .flat_map(|it| Client::all_in(it.network).into_iter().map(move |from| (it, from)));
            for (service, client) in cases {
                let paths = explain(rig, service, client).await?;
                let checks = paths.iter().map(|path| disagreement(rig, service, client, path));
                for (path, found) in paths.iter().zip(try_join_all(checks).await?) {
                    *verdicts.entry(outcome(path)).or_default() += 1;
                    disagreements.extend(
                        found.map(|it| format!("seed {seed}: {it}\n{path}\n{}", json!(rules))),
                    );
                }
            }
        }
        println!("explain said {verdicts:?}, and packets disagreed {} times", disagreements.len());
        ensure!(disagreements.is_empty(), "{}", disagreements.join("\n\n"));
        ensure!(verdicts.len() > 1, "the rules changed nothing");
        Ok(())
    })
    .await
}

async fn expose(rig: &Rig) -> Result<Vec<Exposed>> {
    let ranges = ("allowed-ip-ranges", "203.0.113.0/24,2001:db8:1::/64");
    let kinds: [(_, _, &[_], _); 4] = [
        ("hello", Internet, &[], "Cluster"),
        ("restricted", Internet, &[ranges], "Local"),
        ("translated", Internet, &[("disable-load-balancer-floating-ip", "true")], "Local"),
        ("internal", Vnet, &[("load-balancer-internal", "true")], "Local"),
    ];
    let ports =
        PORTS.map(|port| json!({"name": format!("port-{port}"), "port": port, "targetPort": 8080}));
    rig.kubectl("delete service hello").await?;
    for (name, _, annotations, policy) in kinds {
        rig.expose(name, annotations, json!({"externalTrafficPolicy": policy, "ports": ports}))
            .await?;
    }
    let mut services = Vec::new();
    for (name, network, ..) in kinds {
        services.push(Exposed { name, network, addresses: rig.reach(name, network).await? });
    }
    Ok(services)
}

/// Rules on either side of Lazuli's, about the addresses and ports that the packets and the probes have.
fn generate(random: &mut Rng, services: &[Exposed]) -> Vec<Value> {
    let clients = [Internet, Vnet].into_iter().flat_map(Client::all_in).map(|it| it.address);
    let machines = ["10.224.10.4", "10.224.10.5", "fd00:224::10:4", "10.244.0.2", "fd00:244::2"];
    let machines = machines.iter().filter_map(|it| it.parse().ok());
    let sources: Vec<_> = clients.chain(machines.clone()).collect();
    let destinations: Vec<_> =
        services.iter().flat_map(|it| it.addresses.clone()).chain(machines).collect();

    let rule = |number: u32| {
        let ipv6 = random.u8(..3) == 0;
        let mut side = |tags: &[&str], addresses: &[IpAddr]| {
            if random.bool() {
                return tags[random.usize(..tags.len())].to_owned();
            }
            let addresses: Vec<_> = addresses.iter().filter(|it| it.is_ipv6() == ipv6).collect();
            let address = *addresses[random.usize(..addresses.len())];
            // Even the widest of these leaves out the probes' source, which is not Azure's in the lab.
            let length =
                if ipv6 { [48, 64, 127, 128] } else { [16, 24, 31, 32] }[random.usize(..4)];
            IpNet::new_assert(address, length).trunc().to_string()
        };
        let source = side(&["*", "*", "Internet", "VirtualNetwork", "AzureLoadBalancer"], &sources);
        let destination = side(&["*", "*", "VirtualNetwork"], &destinations);
        let ports = ["*", "80", "443", "1-100", "80-8080", "8080", "30000-32767"];
        let priority =
            if random.u8(..4) == 0 { 2000 } else { 100 } + random.u32(..30) * 10 + number;
        json!({"name": format!("{PREFIX}{number}"), "properties": {
            "priority": priority,
            "direction": "Inbound",
            "access": (["Deny", "Deny", "Allow"][random.usize(..3)]),
            "protocol": (["Tcp", "Tcp", "*", "Udp"][random.usize(..4)]),
            "sourceAddressPrefix": source,
            "sourcePortRange": "*",
            "destinationAddressPrefix": destination,
            "destinationPortRange": ports[random.usize(..ports.len())],
        }})
    };
    (0..6).map(rule).collect()
}

async fn explain(rig: &Rig, service: &Exposed, client: Client) -> Result<Vec<Value>> {
    let mut command = rig.lab.command(Internet, "lazuli");
    command.env(testkit::roles::CLIENT_ID, "reader");
    command.args(["explain", service.name, "--output=json", &format!("--from={}", client.address)]);
    command.arg("--cloud-config").arg(rig.lab.cloud_config());
    // The exit code is the verdict, so it says nothing about whether the command worked.
    let output = tokio::process::Command::from(command).output().await?;
    let mut explanation: Value = serde_json::from_slice(&output.stdout)
        .with_context(|| String::from_utf8_lossy(&output.stderr).into_owned())?;
    let paths: Vec<Value> = serde_json::from_value(explanation["paths"].take())?;
    ensure!(paths.len() == PORTS.len(), "{explanation} has {paths:?}");
    Ok(paths)
}

/// The verdict, and unless that is `open` the first step that has it.
fn outcome(path: &Value) -> String {
    let verdict = path["verdict"].as_str().unwrap_or_default();
    let mut steps = path["steps"].as_array().into_iter().flatten();
    match steps.find(|it| it["verdict"] == verdict).and_then(|it| it["stage"].as_str()) {
        Some(stage) if verdict != "open" => format!("{verdict} at {stage}"),
        _ => verdict.to_owned(),
    }
}

async fn disagreement(
    rig: &Rig,
    service: &Exposed,
    client: Client,
    path: &Value,
) -> Result<Option<String>> {
    let address = service.addresses.iter().find(|it| it.is_ipv6() == client.address.is_ipv6());
    let to = SocketAddr::new(
        *address.context("no address")?,
        serde_json::from_value(path["port"].clone())?,
    );
    let answered = async || {
        // A few at a time, or the pods' short queues of connections would drop some.
        let mut count = 0;
        for _ in 0..TRIES / 4 {
            let open = try_join_all((0..4).map(|_| client.connect(&rig.lab, to))).await?;
            count += try_join_all(open.into_iter().flatten().map(crate::client::ask)).await?.len();
        }
        anyhow::Ok(count)
    };
    let outcome = match path["verdict"].as_str() {
        Some("broken") => {
            let tries = try_join_all((0..TRIES).map(|_| client.connect(&rig.lab, to))).await?;
            let count = tries.iter().flatten().count();
            (count > 0).then_some(count)
        }
        Some("open") => Some(answered().await?).filter(|count| *count < TRIES),
        // A probe that takes a closed way fails now and then, so at times no member is in rotation.
        Some("partial") => {
            let (mut passed, mut tried) = (0, 0);
            let is_mixed = async || {
                (passed, tried) = (passed + answered().await?, tried + TRIES);
                ensure!(0 < passed && passed < tried, "{passed} of {tried} pass");
                Ok(())
            };
            let outcome = eventually("some connections to pass and some not", is_mixed).await;
            outcome.err().map(|_| passed.min(TRIES))
        }
        other => bail!("every rule can be resolved, yet explain says {other:?}: {path}"),
    };
    Ok(outcome.map(|count| {
        format!(
            "{count} of {TRIES} connections from {} reach {} at {to}",
            client.address, service.name
        )
    }))
}
