//! Ten ways in which users' clusters break. `doctor` names each cause, and a condition or an alert's metric shows it.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::{Node, Service};
use kube::Api;
use lab::Network::{Internet, Vnet};
use serde_json::{Value, json};
use sim::cluster::{SUBSCRIPTION, network_id};
use testkit::chart::NAMESPACE;

use crate::client::Client;
use crate::rig::{Rig, eventually};

const READY: &str = "LoadBalancerReady";
const REACHABLE: &str = "LoadBalancerReachable";
/// What each alert about a fault is made from. In a healthy cluster all are zero.
const ALARMS: [&str; 6] = [
    "lazuli_brake_held{",
    "lazuli_drifted_services ",
    "lazuli_orphans{",
    "lazuli_services{outcome=\"refused\"",
    "lazuli_services{outcome=\"waiting\"",
    "lazuli_unreachable_services{",
];
const LEADING: &str = "leader_election_master_status{";

#[tokio::test]
#[ignore = "it takes minutes"]
async fn doctor_and_a_signal_name_each_of_ten_breakages() -> Result<()> {
    let flags = ["--nodes=2", "--ipv4-only", "--set=controller.extraArgs={--drift-period=3s}"];
    Rig::run(&flags, async |rig| {
        rig.add_administrator("scraper").await?;
        let token = rig.kubectl(&format!("create token scraper --namespace={NAMESPACE}")).await?;
        let it = Cluster { rig, token: token.trim().to_owned() };
        it.is_healthy().await?;
        macro_rules! one_after_another {
            ($($breakage:ident),*) => {$(
                let start = Instant::now();
                it.$breakage().await.context(stringify!($breakage))?;
                it.is_healthy().await.context(concat!("after ", stringify!($breakage)))?;
                println!("{}: broken, named and mended in {:.0?}", stringify!($breakage), start.elapsed());
            )*};
        }
        one_after_another!(
            foreign_deny_rule,
            denied_probes,
            revoked_role,
            lock,
            full_quota,
            deleted_route,
            deleted_rule,
            bad_annotation,
            empty_pool,
            no_leader
        );
        Ok(())
    })
    .await
}

struct Cluster<'a> {
    rig: &'a Rig,
    token: String,
}

/// Each breaks the cluster, waits for a signal, asks `doctor`, and mends what it broke.
impl Cluster<'_> {
    async fn foreign_deny_rule(&self) -> Result<()> {
        self.deny("Internet", "80").await?;
        for address in self.rig.addresses("hello").await? {
            Client::toward(address, Internet)?.ensure_dropped(&self.rig.lab, (address, 80)).await?;
        }
        self.doctor_says("problem", "traffic", "rule audit at priority 100").await?;
        self.service_says("hello", REACHABLE, "SecurityRuleBlocks", "audit").await?;
        self.metric_shows("lazuli_unreachable_services{", "SecurityRuleBlocks").await?;
        self.stop_denying().await
    }

    async fn denied_probes(&self) -> Result<()> {
        self.deny("AzureLoadBalancer", "*").await?;
        self.doctor_says("problem", "traffic", "at the probe").await?;
        self.service_says("hello", REACHABLE, "ProbeCannotSucceed", "audit").await?;
        self.stop_denying().await
    }

    /// The simulator cannot take a role back while it serves, so it gives the answer that Azure would.
    async fn revoked_role(&self) -> Result<()> {
        self.refuse(json!({"path": "/loadBalancers"}), "AuthorizationFailed").await?;
        self.doctor_says("problem", "resources", "AuthorizationFailed").await?;
        self.metric_shows("arm_request_errors_counter_total{", "status_code=\"403\"").await?;
        self.remove("/sim/faults").await
    }

    async fn lock(&self) -> Result<()> {
        let id = format!("{}/providers/Microsoft.Authorization/locks/freeze", group("rg"));
        self.seed(json!([{"id": id, "properties": {"level": "ReadOnly"}}])).await?;
        self.doctor_says("problem", "locks", "locks/freeze").await?;
        self.new_service_fails_with("ScopeLocked").await?;
        self.remove(&format!("/sim/state{id}")).await?;
        self.delete_new_service().await
    }

    async fn full_quota(&self) -> Result<()> {
        let others = format!("{}/providers/Microsoft.Network/publicIPAddresses", group("others"));
        let numbers = Vec::from_iter(1..sim::Settings::default().limits.public_ips);
        // One argument of a command holds no more.
        for some in numbers.chunks(500) {
            self.seed(some.iter().map(|it| json!({"id": format!("{others}/ip{it}")})).collect())
                .await?;
        }
        self.doctor_says("problem", "quotas", "1000 of 1000 PublicIPAddresses").await?;
        self.new_service_fails_with("PublicIPCountLimitReached").await?;
        self.remove(&format!("/sim/state{}", group("others"))).await?;
        self.delete_new_service().await
    }

    /// The controller would put the route back within seconds, if a policy let it.
    async fn deleted_route(&self) -> Result<()> {
        let writes = json!({"method": "PUT", "path": "/routeTables/"});
        self.refuse(writes, "RequestDisallowedByPolicy").await?;
        let table = self.rig.azure("GET", &network_id("routeTables/routes"), None).await?;
        let routes = table["properties"]["routes"].as_array().into_iter().flatten();
        let route = routes.filter_map(|it| it["id"].as_str()).find(|it| it.contains("/pool000001"));
        self.remove(&format!("/sim/state{}", route.context("no route")?)).await?;
        self.doctor_says("problem", "routes", "pool000001").await?;
        eventually("the Node's condition", async || {
            let node = json!(Api::<Node>::all(self.rig.kube.clone()).get("pool000001").await?);
            let condition = condition(&node, "NetworkUnavailable")?;
            ensure!(condition["reason"] == "NoRouteCreated", "{condition}");
            Ok(())
        })
        .await?;
        self.remove("/sim/faults").await
    }

    async fn deleted_rule(&self) -> Result<()> {
        self.rig.kubectl("annotate service hello lazuli/pause-drift-repair=true").await?;
        let balancer = network_id("loadBalancers/kubernetes");
        self.rig.edit(&balancer, |it| it["properties"]["loadBalancingRules"] = json!([])).await?;
        self.doctor_says("problem", "traffic", "no rule for 80/TCP").await?;
        self.service_says("hello", READY, "Drifted", "kubernetes").await?;
        self.rig.kubectl("annotate service hello lazuli/pause-drift-repair-").await.map(drop)
    }

    async fn bad_annotation(&self) -> Result<()> {
        let key = "service.beta.kubernetes.io/azure-load-balancer-tcp-idle-timeout";
        self.rig.kubectl(&format!("annotate service hello {key}=1")).await?;
        self.doctor_says("warning", "services", key).await?;
        self.service_says("hello", READY, "Refused", key).await?;
        self.rig.kubectl(&format!("annotate service hello {key}-")).await.map(drop)
    }

    async fn empty_pool(&self) -> Result<()> {
        let label = "label nodes --all node.kubernetes.io/exclude-from-external-load-balancers";
        self.rig.kubectl(&format!("{label}=true")).await?;
        self.service_says("hello", REACHABLE, "EmptyPool", "kubernetes").await?;
        self.doctor_says("problem", "traffic", "has no IPv4 member").await?;
        self.rig.kubectl(&format!("{label}-")).await.map(drop)
    }

    async fn no_leader(&self) -> Result<()> {
        let selector = "--selector=app.kubernetes.io/component=controller";
        let scale = format!("scale deployment {selector} --namespace={NAMESPACE} --replicas");
        self.rig.kubectl(&format!("{scale}=0")).await?;
        eventually("the controllers to end", async || {
            let pods = self
                .rig
                .kubectl(&format!("get pods {selector} --namespace={NAMESPACE} --output=name"))
                .await?;
            ensure!(pods.trim().is_empty(), "{pods}");
            ensure!(raised(&self.scrape().await?, LEADING).next().is_none(), "one still leads");
            Ok(())
        })
        .await?;
        self.doctor_says("problem", "leader", "there is no leader").await?;
        self.rig.kubectl(&format!("{scale}=2")).await.map(drop)
    }
}

impl Cluster<'_> {
    async fn is_healthy(&self) -> Result<()> {
        self.rig.reach("hello", Internet).await?;
        eventually("nothing to be raised", async || {
            let service = self.service("hello").await?;
            let is_ready = condition(&service, READY)?["status"] == "True";
            let is_blocked = condition(&service, REACHABLE).is_ok_and(|it| it["status"] == "False");
            ensure!(is_ready && !is_blocked, "{service}");
            let metrics = self.scrape().await?;
            let alarms: Vec<_> = ALARMS.iter().flat_map(|name| raised(&metrics, name)).collect();
            ensure!(alarms.is_empty() && raised(&metrics, LEADING).count() == 1, "{alarms:?}");
            let (code, diagnosis) = self.doctor().await?;
            ensure!(code == Some(0) && diagnosis["level"] == "ok", "{diagnosis:#}");
            Ok(())
        })
        .await
    }

    async fn doctor(&self) -> Result<(Option<i32>, Value)> {
        let mut command = self.rig.lab.command(Internet, "lazuli");
        command.env(testkit::roles::CLIENT_ID, "reader");
        command.args(["doctor", "--role=reader", "--output=json", "--cloud-config"]);
        command.arg(self.rig.lab.cloud_config());
        let output = tokio::process::Command::from(command).output().await?;
        let diagnosis = serde_json::from_slice(&output.stdout)
            .with_context(|| String::from_utf8_lossy(&output.stderr).into_owned())?;
        Ok((output.status.code(), diagnosis))
    }

    /// It is asked once: what it has to read is there already.
    async fn doctor_says(&self, level: &str, check: &str, cause: &str) -> Result<()> {
        let (code, diagnosis) = self.doctor().await?;
        let names_it = |it: &Value| {
            (&it["level"], &it["check"]) == (&json!(level), &json!(check))
                && it["remedy"].is_string()
                && format!("{} {}", it["text"], it["items"]).contains(cause)
        };
        let is_named = diagnosis["findings"].as_array().into_iter().flatten().any(names_it);
        let expected = if level == "problem" { 3 } else { 4 };
        ensure!(is_named && code == Some(expected), "exit code {code:?}: {diagnosis:#}");
        Ok(())
    }

    async fn service(&self, name: &str) -> Result<Value> {
        Ok(json!(Api::<Service>::namespaced(self.rig.kube.clone(), "default").get(name).await?))
    }

    async fn service_says(&self, name: &str, kind: &str, reason: &str, phrase: &str) -> Result<()> {
        eventually(&format!("{kind} to say {reason}"), async || {
            let service = self.service(name).await?;
            let it = condition(&service, kind)?;
            let has_phrase = it["message"].as_str().is_some_and(|it| it.contains(phrase));
            ensure!(it["status"] == "False" && it["reason"] == reason && has_phrase, "{it}");
            Ok(())
        })
        .await
    }

    async fn new_service_fails_with(&self, code: &str) -> Result<()> {
        self.rig.expose("new", &[], json!({})).await?;
        self.service_says("new", READY, code, "").await?;
        self.doctor_says("problem", "services", &format!("default/new: {code}")).await
    }

    async fn delete_new_service(&self) -> Result<()> {
        self.rig.kubectl("delete service new --timeout=7m").await.map(drop)
    }

    /// The metrics of every controller that answers.
    async fn scrape(&self) -> Result<String> {
        let mut metrics = String::new();
        for node in Api::<Node>::all(self.rig.kube.clone()).list(&Default::default()).await? {
            let mut addresses = node.status.iter().flat_map(|it| it.addresses.iter().flatten());
            let address =
                &addresses.find(|it| it.type_ == "InternalIP").context("no address")?.address;
            let mut command = self.rig.lab.command(Vnet, "curl");
            command.args([
                "--silent",
                "--insecure",
                "--max-time",
                "30",
                "--oauth2-bearer",
                &self.token,
            ]);
            command.arg(format!("https://{address}:10268/metrics"));
            metrics +=
                str::from_utf8(&tokio::process::Command::from(command).output().await?.stdout)?;
        }
        Ok(metrics)
    }

    async fn metric_shows(&self, name: &str, label: &str) -> Result<()> {
        eventually(name, async || {
            ensure!(raised(&self.scrape().await?, name).any(|it| it.contains(label)), "it is zero");
            Ok(())
        })
        .await
    }

    async fn deny(&self, source: &str, ports: &str) -> Result<()> {
        let rule = json!({"name": "audit", "properties": {
            "priority": 100, "direction": "Inbound", "access": "Deny", "protocol": "*", "sourcePortRange": "*",
            "sourceAddressPrefix": source, "destinationAddressPrefix": "*", "destinationPortRange": ports,
        }});
        self.edit_rules(|rules| rules.push(rule.clone())).await
    }

    async fn stop_denying(&self) -> Result<()> {
        self.edit_rules(|rules| rules.retain(|it| it["name"] != "audit")).await
    }

    async fn edit_rules(&self, edit: impl Fn(&mut Vec<Value>)) -> Result<()> {
        let edit = |group: &mut Value| {
            group["properties"]["securityRules"].as_array_mut().into_iter().for_each(&edit)
        };
        self.rig.edit(&network_id("networkSecurityGroups/nsg"), edit).await
    }

    async fn refuse(&self, mut requests: Value, code: &str) -> Result<()> {
        requests["effect"] = json!({"reply": {"status": 403, "code": code}});
        self.rig.azure("POST", "/sim/faults", Some(&requests)).await.map(drop)
    }

    async fn seed(&self, resources: Value) -> Result<()> {
        self.rig.azure("POST", "/sim/seed", Some(&resources)).await.map(drop)
    }

    async fn remove(&self, path: &str) -> Result<()> {
        self.rig.azure("DELETE", path, None).await.map(drop)
    }
}

fn group(name: &str) -> String {
    format!("/subscriptions/{SUBSCRIPTION}/resourceGroups/{name}")
}

fn condition<'a>(object: &'a Value, kind: &str) -> Result<&'a Value> {
    let mut conditions = object["status"]["conditions"].as_array().into_iter().flatten();
    conditions
        .find(|it| it["type"] == kind)
        .with_context(|| format!("there is no condition {kind}"))
}

/// The series that start with `name` and are not zero.
fn raised<'a>(metrics: &'a str, name: &'a str) -> impl Iterator<Item = &'a str> {
    metrics.lines().filter(move |line| line.starts_with(name) && !line.ends_with(" 0"))
}
