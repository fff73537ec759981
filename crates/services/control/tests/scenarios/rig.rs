//! A reconciler on a simulated Azure. The rig holds the Services and does to them what a plan asks.

use std::collections::BTreeMap;
use std::time::Duration;

use lazuli_services_control::Reconciler;
use reconcile::{Policy, ServiceId};
use serde_json::{Value, json};
use services_plan::annotation::PREFIX;
use services_plan::{FINALIZER, Node, Outcome, Plan, Service, Settings};
use sim::cluster::{Cluster, network_id};
use sim::{CallKind, Sim};
pub use testkit::simulated::client;
use tokio::time::{Instant, sleep, timeout_at};

use crate::promises::Promises;

pub const INTERNAL: &str = "azure-load-balancer-internal";
pub const DENY: &str = "azure-deny-all-except-load-balancer-source-ranges";
pub const RANGES: &str = "azure-allowed-ip-ranges";
pub const IPV4: &str = "azure-load-balancer-ipv4";
pub const NO_FLOAT: (&str, &str) = ("azure-disable-load-balancer-floating-ip", "true");
/// An edit that is refused.
pub const BAD: (&str, &str) = ("azure-load-balancer-tcp-idle-timeout", "1");
pub const SECOND: Duration = Duration::from_secs(1);

pub const GUARDED: [(&str, &str); 2] = [(RANGES, "10.1.0.0/16"), (DENY, "true")];

pub const FIXED: [(&str, &str); 2] = [(INTERNAL, "true"), (IPV4, "10.224.0.50")];

pub fn denied(rig: &Rig) -> Vec<String> {
    let openings = rig.openings();
    openings.iter().filter_map(|it| it.strip_prefix("Deny * > ")).map(String::from).collect()
}

pub struct Rig {
    pub sim: Sim,
    pub settings: Settings,
    pub reconciler: Reconciler,
    pub plan: Plan,
    /// The records that a restart finds.
    pub ledger: BTreeMap<String, String>,
    pub promises: Promises,
    /// Kill and restart the controller right after each batch of writes has left.
    pub is_fragile: bool,
    /// No patch to a Service lands.
    pub loses_patches: bool,
    policy: Policy,
    pub services: BTreeMap<String, Value>,
    nodes: BTreeMap<String, Value>,
    created: u32,
}

/// A Service with these TCP ports and annotations.
pub fn service(name: &str, ports: &[u16], annotations: &[(&str, &str)]) -> Value {
    let offset = name.bytes().map(u16::from).sum::<u16>() % 100 * 20;
    let port = |port: &u16| json!({"protocol": "TCP", "port": port, "nodePort": 30000 + offset + port % 19});
    let annotations: BTreeMap<_, _> =
        annotations.iter().map(|(key, value)| (format!("{PREFIX}{key}"), value)).collect();
    json!({
        "metadata": {"name": name, "namespace": "default", "annotations": annotations},
        "spec": {"type": "LoadBalancer", "ports": ports.iter().map(port).collect::<Vec<_>>()},
    })
}

/// A fault in the writes to a path.
pub fn put(effect: sim::Effect, path: &str) -> sim::Fault {
    sim::Fault::new(effect).method(http::Method::PUT).path(path)
}

pub fn with(mut object: Value, part: &str, field: &str, value: Value) -> Value {
    object[part][field] = value;
    object
}

/// Gives the Service's first port this node port, or none.
pub fn with_node_port(mut service: Value, node_port: Option<u16>) -> Value {
    service["spec"]["ports"][0]["nodePort"] = json!(node_port);
    service
}

pub fn items(value: &Value) -> impl Iterator<Item = &Value> + Clone {
    value.as_array().into_iter().flatten()
}

pub fn texts<'a>(values: impl IntoIterator<Item = &'a Value>) -> Vec<String> {
    let mut texts: Vec<_> =
        values.into_iter().filter_map(Value::as_str).map(String::from).collect();
    texts.sort();
    texts
}

/// A security rule's singular and plural fields together.
pub fn both(rule: &Value, one: &str, several: &str) -> Vec<String> {
    texts(items(&rule["properties"][several]).chain([&rule["properties"][one]]))
}

pub fn destinations(rule: &Value) -> Vec<String> {
    both(rule, "destinationAddressPrefix", "destinationAddressPrefixes")
}

/// A public IP of the user's.
pub fn own_ip(name: &str, address: &str) -> Value {
    json!({
        "id": network_id(&format!("publicIPAddresses/{name}")), "name": name, "location": "eastus",
        "sku": {"name": "Standard"},
        "properties": {"ipAddress": address, "publicIPAllocationMethod": "Static", "publicIPAddressVersion": "IPv4"},
    })
}

/// The settings of the cluster `kubernetes`, with these keys added to its `azure.json`.
pub fn settings(keys: Value) -> Settings {
    Settings {
        config: testkit::config(keys),
        cluster_name: "kubernetes".into(),
        migrate_legacy_rules: false,
    }
}

impl Rig {
    /// Two Nodes in the scale set `pool`.
    pub async fn new() -> Self {
        Self::of(&Cluster::new().scale_set("pool", 2), json!({})).await
    }

    /// The same, serving `web` from a public IP in the resource group `ips`.
    pub async fn with_ip_group() -> Self {
        let mut rig = Self::new().await;
        let mut anchor = own_ip("anchor", "198.19.0.9");
        anchor["id"] = anchor["id"].as_str().unwrap().replace("/rg/", "/ips/").into();
        rig.sim.seed([anchor]).unwrap();
        rig.apply(service("web", &[80], &[("azure-load-balancer-resource-group", "ips")]));
        rig.settle().await;
        assert!(rig.is_ready("web"), "{:#?}", rig.summary());
        rig
    }

    pub async fn of(cluster: &Cluster, keys: Value) -> Self {
        Self::from_parts(cluster.resources(), cluster.nodes(), keys).await
    }

    /// Every write takes a second, so that an order of writes is an order of states.
    pub async fn from_parts(resources: Vec<Value>, nodes: Vec<Value>, keys: Value) -> Self {
        // The client's jitter draws on the thread's generator, and a test must run the same each time.
        fastrand::seed(0);
        let sim = Sim::new(sim::Settings {
            write_duration: SECOND,
            retry_after: Some(SECOND),
            ..Default::default()
        });
        sim.seed(resources).unwrap();
        let settings = settings(keys);
        let mut rig = Self {
            reconciler: Reconciler::new(
                settings.clone(),
                client(&sim, &settings.config).await,
                Policy::default(),
                &BTreeMap::new(),
            ),
            ledger: BTreeMap::new(),
            promises: Promises::watch(&sim),
            sim,
            settings,
            plan: Plan::default(),
            is_fragile: false,
            loses_patches: false,
            policy: Policy::default(),
            services: BTreeMap::new(),
            nodes: BTreeMap::new(),
            created: 0,
        };
        nodes.into_iter().for_each(|node| rig.set_node(node));
        rig
    }

    pub async fn restart(&mut self) {
        let arm = client(&self.sim, &self.settings.config).await;
        self.reconciler = Reconciler::new(self.settings.clone(), arm, self.policy, &self.ledger);
        self.nodes.clone().into_values().for_each(|node| self.set_node(node));
        self.services.clone().into_values().for_each(|service| self.store(service));
    }

    pub async fn set_policy(&mut self, policy: Policy) {
        self.policy = policy;
        self.restart().await;
    }

    pub async fn remove_orphans_after(&mut self, grace: Duration) {
        let mut policy = Policy::default();
        policy.orphan_grace = Some(grace);
        self.set_policy(policy).await;
    }

    pub async fn reconfigure(&mut self, keys: Value) {
        self.settings = settings(keys);
        self.restart().await;
    }

    pub fn set_node(&mut self, node: Value) {
        let parsed =
            Node::parse(&serde_json::from_value(node.clone()).unwrap(), &self.settings.config);
        self.nodes.insert(parsed.name.clone(), node);
        self.reconciler.set_node(parsed);
    }

    pub fn node(&self, name: &str) -> Value {
        self.nodes[name].clone()
    }

    /// The ID of a Node's VM or instance.
    pub fn machine(&self, node: &str) -> String {
        self.nodes[node]["spec"]["providerID"].as_str().unwrap().replace("azure://", "")
    }

    pub fn label_node(&mut self, name: &str, labels: Value) {
        self.set_node(with(self.node(name), "metadata", "labels", labels));
    }

    pub fn remove_node(&mut self, name: &str) {
        self.nodes.remove(name);
        self.reconciler.remove_node(name);
    }

    /// From the next restart on, it is as if the machine had never had a Node.
    pub fn unknow_node(&mut self, name: &str) {
        self.ledger.retain(|key, _| !key.starts_with("node:"));
        self.remove_node(name);
    }

    /// Creates a Service, or gives it this spec and these annotations and labels.
    pub fn apply(&mut self, mut service: Value) {
        if let Some(known) = self.services.get(service["metadata"]["name"].as_str().unwrap()) {
            for field in ["uid", "creationTimestamp", "finalizers", "deletionTimestamp"] {
                service["metadata"][field] = known["metadata"][field].clone();
            }
            service["status"] = known["status"].clone();
            if service["spec"]["type"] != "LoadBalancer" {
                service["status"]["loadBalancer"] = json!({});
            }
        } else if service["metadata"]["uid"].is_null() {
            self.created += 1;
            service["metadata"]["uid"] =
                format!("{:08x}-aaaa-4bbb-8ccc-dddddddddddd", self.created).into();
            service["metadata"]["creationTimestamp"] =
                k8s_openapi::jiff::Timestamp::from_second(self.created.into())
                    .unwrap()
                    .to_string()
                    .into();
        }
        self.store(service);
    }

    pub fn delete(&mut self, name: &str) {
        if let Some(service) = self.services.get(name) {
            self.store(with(
                service.clone(),
                "metadata",
                "deletionTimestamp",
                "2030-01-01T00:00:00Z".into(),
            ));
        }
    }

    pub fn conditions(&self, name: &str) -> Value {
        self.services[name]["status"]["conditions"].clone()
    }

    pub fn set_conditions(&mut self, name: &str, conditions: Value) {
        self.store(with(self.services[name].clone(), "status", "conditions", conditions));
    }

    /// As when someone removes the finalizer by hand.
    pub fn force_delete(&mut self, name: &str) {
        self.reconciler.remove_service(&self.id(name));
        self.services.remove(name);
    }

    fn store(&mut self, service: Value) {
        let name = service["metadata"]["name"].as_str().unwrap().to_owned();
        let is_gone = !service["metadata"]["deletionTimestamp"].is_null()
            && items(&service["metadata"]["finalizers"]).count() == 0;
        let parsed = Service::parse(
            &serde_json::from_value(service.clone()).unwrap(),
            &self.settings.config,
        );
        self.services.insert(name.clone(), service);
        match parsed {
            _ if is_gone => self.force_delete(&name),
            Some(parsed) => self.reconciler.set_service(parsed),
            None => self.reconciler.remove_service(&self.id(&name)),
        }
    }

    pub fn has(&self, name: &str) -> bool {
        self.services.contains_key(name)
    }

    pub fn id(&self, name: &str) -> ServiceId {
        ServiceId::from_uid(self.services[name]["metadata"]["uid"].as_str().unwrap())
    }

    /// Plans once. Returns whether a Service was patched or the controller killed.
    async fn step(&mut self) -> bool {
        let round = self.reconciler.plan();
        for (key, value) in self.reconciler.ledger_changes() {
            self.ledger.remove(&key);
            self.ledger.extend(value.map(|value| (key, value)));
        }
        self.reconciler.send(&round.ready);
        self.plan = round.plan;
        let mut is_news = false;
        for (name, before) in self.services.clone() {
            let mut service = before.clone();
            match self.plan.services.get(&self.id(&name)).map(|report| &report.outcome) {
                Some(Outcome::NeedsFinalizer) => {
                    service["metadata"]["finalizers"] = json!([FINALIZER])
                }
                Some(Outcome::Released) => service["metadata"]["finalizers"] = json!([]),
                _ => {}
            }
            let id = self.id(&name);
            let parsed = self.reconciler.cluster().services.get(&id);
            if let Some((parsed, report)) = parsed.zip(self.plan.services.get(&id)) {
                if let Some(addresses) = report.addresses() {
                    let ingress: Vec<_> = addresses.iter().map(|it| json!({"ip": it})).collect();
                    service["status"]["loadBalancer"] = json!({"ingress": ingress});
                }
                let conditions = report.conditions(parsed, false).into_iter().map(|it| {
                    let status = if it.is_true { "True" } else { "False" };
                    json!({
                        "type": it.kind, "status": status, "reason": it.reason, "message": it.message,
                        "lastTransitionTime": "2030-01-01T00:00:00Z",
                    })
                });
                service["status"]["conditions"] = conditions.collect();
            }
            if service != before && !self.loses_patches {
                self.store(service);
                is_news = true;
            }
        }
        if self.is_fragile && !round.ready.is_empty() {
            sleep(Duration::from_millis(10)).await;
            self.restart().await;
            is_news = true;
        }
        is_news
    }

    /// Runs until `is_done`, or for `limit`. Returns whether it was done.
    pub async fn run_until(&mut self, limit: Duration, is_done: impl Fn(&Self) -> bool) -> bool {
        let deadline = Instant::now() + limit;
        for _ in 0..20_000 {
            if self.step().await {
                continue;
            }
            if is_done(self) {
                return true;
            }
            if timeout_at(deadline, self.reconciler.changed()).await.is_err() {
                return false;
            }
        }
        panic!("the controller spins: {:#?}", self.summary());
    }

    pub async fn run_for(&mut self, time: Duration) {
        self.run_until(time, |_| false).await;
    }

    /// Runs until every Service is ready, refused or gone, and nothing is left to read or write.
    pub async fn settle(&mut self) {
        self.settle_within(90 * SECOND).await;
    }

    pub async fn settle_within(&mut self, limit: Duration) {
        let is_settled = self.run_until(limit, Self::is_settled).await;
        assert!(is_settled, "not settled: {:#?}", self.summary());
        assert_eq!(self.promises.broken(), Vec::<String>::new(), "{:#?}", self.writes());
    }

    pub fn is_settled(&self) -> bool {
        let observed = self.reconciler.observed();
        let is_read = |scope| {
            observed.listings.contains_key(scope)
                || observed.failed_reads.contains_key(scope)
                || *scope == azure::Scope::Zones
        };
        self.plan.writes.is_empty()
            && !self.reconciler.is_writing()
            && self.plan.reads.scopes.iter().all(is_read)
            && self.plan.reads.fresh.iter().all(|read| {
                observed.confirmed.contains(read) || observed.failed_reads.contains_key(&read.scope)
            })
            && !self
                .plan
                .services
                .values()
                .any(|report| matches!(report.outcome, Outcome::Waiting(_)))
    }

    /// A new controller must find nothing to do.
    pub async fn assert_quiet(&mut self) {
        self.sim.clear_calls();
        self.restart().await;
        self.settle().await;
        assert_eq!(self.writes(), Vec::<String>::new());
    }

    /// Deletes every Service. No load balancer, managed IP or rule of ours may be left.
    pub async fn assert_leaks_nothing(&mut self) {
        self.services.clone().keys().for_each(|name| self.delete(name));
        self.settle_within(900 * SECOND).await;
        assert_eq!(
            self.services.keys().collect::<Vec<_>>(),
            Vec::<&String>::new(),
            "{:#?}",
            self.summary()
        );
        let state = Value::from(self.sim.dump()).to_string();
        for trace in ["k8s-azure-", "/loadBalancers/"] {
            assert!(!state.contains(trace), "{trace} is left: {:#?}", self.summary());
        }
    }

    pub fn summary(&self) -> impl std::fmt::Debug + use<> {
        let outcomes: Vec<_> =
            self.plan.services.iter().map(|(id, report)| format!("{id}: {report:?}")).collect();
        let mut writes = self.writes();
        (
            outcomes,
            writes.split_off(writes.len().saturating_sub(25)),
            self.openings(),
            self.names("publicIPAddresses"),
            self.names("loadBalancers"),
        )
    }

    /// The address in the Service's status.
    pub fn address(&self, name: &str) -> String {
        let ingress = &self.services[name]["status"]["loadBalancer"]["ingress"];
        items(ingress).filter_map(|it| it["ip"].as_str()).collect::<Vec<_>>().join(" ")
    }

    /// The message of one of the Service's conditions.
    pub fn condition(&self, name: &str, kind: &str) -> Option<String> {
        let mut all = items(&self.services[name]["status"]["conditions"]);
        all.find(|it| it["type"] == kind)?["message"].as_str().map(String::from)
    }

    pub fn is_ready(&self, name: &str) -> bool {
        self.plan
            .services
            .get(&self.id(name))
            .is_some_and(|report| matches!(report.outcome, Outcome::Ready(_)))
    }

    #[track_caller]
    pub fn assert_refused(&self, name: &str, cause: &str) {
        let outcome = &self.plan.services[&self.id(name)].outcome;
        assert!(
            matches!(outcome, Outcome::Refused(why) if why.message.contains(cause)),
            "{name}: {outcome:?} should name {cause}"
        );
    }

    #[track_caller]
    pub fn assert_warned(&self, name: &str, cause: &str) {
        let notices = &self.plan.services[&self.id(name)].notices;
        assert!(
            notices.iter().any(|notice| notice.message.contains(cause)),
            "{name}: {notices:?} should name {cause}"
        );
    }

    pub fn writes(&self) -> Vec<String> {
        let writes = self.sim.calls().into_iter().filter(|call| call.kind == CallKind::Write);
        writes
            .map(|call| {
                format!(
                    "{} {} {}{}",
                    call.method,
                    call.path.splitn(8, '/').last().unwrap(),
                    call.status,
                    call.error_code.map(|code| format!(" {code}")).unwrap_or_default()
                )
            })
            .collect()
    }

    /// A Network resource or child, from a path such as `loadBalancers/kubernetes`.
    pub fn get(&self, path: &str) -> Value {
        self.sim.get(&network_id(path)).unwrap_or_default()
    }

    pub fn names(&self, collection: &str) -> Vec<String> {
        let is_one =
            |it: &&Value| it["id"].as_str().unwrap().rsplit('/').nth(1) == Some(collection);
        texts(self.sim.dump().iter().filter(is_one).map(|it| &it["name"]))
    }

    /// The frontend ports of a Service's rules on a load balancer.
    pub fn ports(&self, name: &str, balancer: &str) -> Vec<u64> {
        let balancer = self.get(&format!("loadBalancers/{balancer}"));
        let id = self.id(name);
        let rules = items(&balancer["properties"]["loadBalancingRules"])
            .filter(|rule| rule["name"].as_str().unwrap().starts_with(id.as_str()));
        rules.filter_map(|rule| rule["properties"]["frontendPort"].as_u64()).collect()
    }

    pub fn probed_ports(&self) -> Vec<Value> {
        let balancer = self.get("loadBalancers/kubernetes");
        items(&balancer["properties"]["probes"])
            .map(|it| it["properties"]["port"].clone())
            .collect()
    }

    /// The security group, one line for each rule and destination: `Allow Internet > 198.18.0.4:80`.
    pub fn openings(&self) -> Vec<String> {
        let group = self.get("networkSecurityGroups/nsg");
        let mut lines = Vec::new();
        for rule in items(&group["properties"]["securityRules"]) {
            let access = rule["properties"]["access"].as_str().unwrap();
            let sources = both(rule, "sourceAddressPrefix", "sourceAddressPrefixes").join(",");
            let ports = both(rule, "destinationPortRange", "destinationPortRanges").join(",");
            lines.extend(
                destinations(rule)
                    .iter()
                    .map(|address| format!("{access} {sources} > {address}:{ports}")),
            );
        }
        lines.sort();
        lines
    }

    /// Whether the Internet may reach any port but 443.
    pub fn is_open_beyond_443(&self) -> bool {
        self.openings().iter().any(|it| it.starts_with("Allow Internet") && !it.ends_with(":443"))
    }

    /// The machines or addresses in a pool, such as `pool/0`, `as-0-nic` or `10.224.0.4`.
    pub fn members(&self, balancer: &str, pool: &str) -> Vec<String> {
        let pool = &self.get(&format!("loadBalancers/{balancer}/backendAddressPools/{pool}"))["properties"];
        let machine = |id: String| match id.split('/').skip(8).collect::<Vec<_>>()[..] {
            [set, "virtualMachines", instance, ..] => format!("{set}/{instance}"),
            ref rest => rest[0].to_owned(),
        };
        let machines = texts(items(&pool["backendIPConfigurations"]).map(|it| &it["id"]))
            .into_iter()
            .map(machine);
        machines
            .chain(texts(
                items(&pool["loadBalancerBackendAddresses"])
                    .map(|it| &it["properties"]["ipAddress"]),
            ))
            .collect()
    }

    pub fn node_address(&self, name: &str) -> String {
        let mut addresses = items(&self.nodes[name]["status"]["addresses"]);
        addresses.find(|it| it["type"] == "InternalIP").unwrap()["address"]
            .as_str()
            .unwrap()
            .to_owned()
    }

    pub fn add_security_rule(
        &self,
        name: &str,
        priority: u32,
        source: &str,
        destinations: &[&str],
        port: &str,
    ) {
        let mut rule = json!({"name": name, "properties": {
            "access": "Allow", "direction": "Inbound", "protocol": "Tcp", "priority": priority,
            "sourceAddressPrefix": source, "sourcePortRange": "*", "destinationPortRanges": [port],
        }});
        match destinations {
            [one] => rule["properties"]["destinationAddressPrefix"] = json!(one),
            several => rule["properties"]["destinationAddressPrefixes"] = json!(several),
        }
        self.edit("networkSecurityGroups/nsg", "securityRules", |rules| rules.push(rule));
    }

    /// Someone else's change to one of a Network resource's arrays.
    pub fn edit(&self, path: &str, array: &str, edit: impl FnOnce(&mut Vec<Value>)) {
        assert!(self.sim.edit(&network_id(path), |resource| {
            let mut list = items(&resource["properties"][array]).cloned().collect();
            edit(&mut list);
            resource["properties"][array] = list.into();
        }));
    }
}
