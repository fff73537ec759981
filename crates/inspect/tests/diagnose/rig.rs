use std::sync::Arc;
use std::time::Duration;

use lazuli_inspect::doctor::{self, Diagnosis, Role};
use lazuli_inspect::explain::{Explanation, Facts, Network, explain};
use lazuli_inspect::survey::{Azure, Election, Objects, Vitals, plan_once_taken_up};
use reconcile::ServiceId;
use serde_json::{Value, from_value, json};
use services_control::Reconciler;
use services_plan::annotation::PREFIX;
use services_plan::{FINALIZER, Outcome, Settings};
use sim::Sim;
use sim::cluster::{Cluster, network_id};

pub const NOW: &str = "2030-01-01T00:00:00Z";
pub const INTERNAL: (&str, &str) = ("azure-load-balancer-internal", "true");
pub const NO_FLOAT: (&str, &str) = ("azure-disable-load-balancer-floating-ip", "true");
pub const RANGES: &str = "azure-allowed-ip-ranges";
pub const NSG: &str = "networkSecurityGroups/nsg";
pub const BALANCER: &str = "loadBalancers/kubernetes";
pub const SUBNET: &str = "virtualNetworks/vnet/subnets/nodes";

pub struct Rig {
    pub sim: Sim,
    pub settings: Settings,
    pub objects: Objects,
    pub vitals: Vitals,
    pub namespace: Option<&'static str>,
}

pub fn settings(keys: Value) -> Settings {
    let (config, cluster_name) = (testkit::config(keys), "kubernetes".into());
    Settings { config, cluster_name, migrate_legacy_rules: false }
}

pub fn security_rule(
    name: &str,
    priority: u32,
    access: &str,
    source: &str,
    destination: &str,
    ports: &str,
) -> Value {
    json!({"name": name, "properties": {
        "access": access, "direction": "Inbound", "protocol": "*", "priority": priority, "sourcePortRange": "*",
        "sourceAddressPrefix": source, "destinationAddressPrefix": destination, "destinationPortRange": ports,
    }})
}

impl Rig {
    pub fn new() -> Self {
        Self::of(&Cluster::new().scale_set("pool", 2), json!({}))
    }

    pub fn of(cluster: &Cluster, keys: Value) -> Self {
        let sim = Sim::new(sim::Settings { throttle: false, ..Default::default() });
        sim.seed(cluster.resources()).unwrap();
        let mut objects =
            Objects { nodes: from_value(cluster.nodes().into()).unwrap(), ..Objects::default() };
        objects.nodes.iter_mut().for_each(|node| node.metadata.uid = node.metadata.name.clone());
        let election = Ok(Election::Held { holder: "leader".into() });
        let vitals = Vitals { election, attachments: Ok(Vec::new()), slices: Ok(()) };
        Self { sim, settings: settings(keys), objects, vitals, namespace: None }
    }

    /// A Service on 80/TCP, with a ready endpoint on every Node. `spec` overrides fields.
    pub fn add(&mut self, name: &str, annotations: &[(&str, &str)], spec: Value) {
        let number = self.objects.services.len();
        let annotations: Value =
            annotations.iter().map(|(key, value)| (format!("{PREFIX}{key}"), *value)).collect();
        let mut service = json!({
            "metadata": {
                "name": name, "namespace": "default", "annotations": annotations, "finalizers": [FINALIZER],
                "uid": format!("{number:08x}-aaaa-4bbb-8ccc-dddddddddddd"),
            },
            "spec": {"type": "LoadBalancer", "selector": {"app": name}, "ports": [{"port": 80, "protocol": "TCP"}]},
        });
        service["spec"].as_object_mut().unwrap().extend(spec.as_object().cloned().unwrap());
        for (at, port) in service["spec"]["ports"].as_array_mut().unwrap().iter_mut().enumerate() {
            port["nodePort"] = json!(30000 + 10 * number + at);
        }
        self.objects.services.push(from_value(service).unwrap());
        let nodes: Vec<_> =
            self.objects.nodes.iter().map(|it| it.metadata.name.clone().unwrap()).collect();
        self.set_endpoints(
            name,
            &nodes.iter().map(|node| (node.as_str(), true)).collect::<Vec<_>>(),
        );
    }

    /// Each with its Node, and whether it is ready.
    pub fn set_endpoints(&mut self, name: &str, endpoints: &[(&str, bool)]) {
        let endpoint = |(node, ready): &(_, _)| json!({"addresses": [], "nodeName": node, "conditions": {"ready": ready}});
        let endpoints: Value = endpoints.iter().map(endpoint).collect();
        let slices = ["IPv4", "IPv6"]
            .map(|it| json!({"addressType": it, "endpoints": endpoints, "ports": [{}]}));
        self.objects.slices.insert(format!("default/{name}"), from_value(json!(slices)).unwrap());
    }

    pub fn options(&self) -> arm::Options {
        let sim = self.sim.clone();
        let transport = Arc::new(move |request| {
            let sim = sim.clone();
            async move { Ok(sim.handle(request).await) }
        });
        arm::Options { transport: Some(transport), ..arm::Options::default() }
    }

    /// Runs a controller until it is quiet, and puts the addresses in the Services' status.
    pub async fn serve(&mut self) {
        let arm = arm::Client::connect(&self.settings.config, self.options()).await.unwrap();
        let mut reconciler =
            Reconciler::new(self.settings.clone(), arm, Default::default(), &Default::default());
        let cluster = self.objects.cluster(&self.settings.config);
        cluster.nodes.into_values().for_each(|node| reconciler.set_node(node));
        cluster.services.into_values().for_each(|service| reconciler.set_service(service));
        let plan = loop {
            let round = reconciler.plan();
            reconciler.send(&round.ready);
            if tokio::time::timeout(Duration::from_secs(15), reconciler.changed()).await.is_err() {
                break round.plan;
            }
        };
        for service in &mut self.objects.services {
            let report =
                plan.services.get(&ServiceId::from_uid(service.metadata.uid.as_ref().unwrap()));
            if let Some(Outcome::Ready(addresses)) = report.map(|report| &report.outcome) {
                let ingress: Value =
                    addresses.iter().map(|address| json!({"ip": address})).collect();
                service.status = from_value(json!({"loadBalancer": {"ingress": ingress}})).unwrap();
            }
        }
    }

    /// Someone else's change to one of a Network resource's fields.
    pub fn edit(&self, path: &str, field: &str, edit: impl FnOnce(&mut Value)) {
        assert!(
            self.sim.edit(&network_id(path), |it| edit(&mut it["properties"][field])),
            "no {path}"
        );
    }

    pub fn add_rule(&self, rule: Value) {
        self.edit(NSG, "securityRules", |rules| rules.as_array_mut().unwrap().push(rule));
    }

    pub async fn explain(&self, name: &str, from: Option<&str>) -> Explanation {
        self.explain_each(name, &[from]).await.remove(0)
    }

    pub async fn explain_each(&self, name: &str, sources: &[Option<&str>]) -> Vec<Explanation> {
        let config = &self.settings.config;
        let mut azure = Azure::connect(config.clone(), self.options()).await.unwrap();
        let (cluster, service) =
            (self.objects.cluster(config), self.objects.service("default", name).unwrap());
        let plan = plan_once_taken_up(&self.settings, &self.objects, &mut azure).await;
        let nodes = &cluster.nodes.into_values().collect::<Vec<_>>();
        let network = &Network::read(azure.arm(), config, service, nodes).await.unwrap();
        let report =
            plan.services.get(&ServiceId::from_uid(service.metadata.uid.as_ref().unwrap()));
        let slices = &self.objects.slices[&format!("default/{name}")];
        let ask = |from: &Option<&str>| {
            let from = from.map(|from| from.parse().unwrap());
            explain(&Facts { config, service, slices, events: &[], nodes, report, network, from })
        };
        sources.iter().map(ask).collect()
    }

    pub async fn doctor(&self, role: Role) -> Diagnosis {
        let mut diagnosis = Diagnosis::default();
        let Self { objects, vitals, namespace, .. } = self;
        let (now, grace) = (NOW.parse().unwrap(), Duration::from_secs(300));
        let cluster = doctor::Cluster { objects, vitals, now, grace, namespace: *namespace };
        diagnosis.examine(&self.settings, Some(cluster), self.options(), &[role]).await;
        diagnosis
    }
}
