//! A cluster of two Nodes, on an Azure that does at once whatever it is told.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use azure::model::{LoadBalancer, PublicIp, SecurityGroup, Subnet};
use azure::{Resource, ResourceId, Scope};
use reconcile::{Action, Observed, ServiceId, View, Write};
use serde_json::{Value, from_value, json};
use sim::cluster::network_id;

use crate::adopt::{absent_services, adopt};
use crate::advance::{Progress, advance};
use crate::annotation::PREFIX;
use crate::assign::{Assignment, assign};
use crate::input::Input;
use crate::observe::Network;
use crate::pools::{Pools, memberships};
use crate::render::{Rendered, render};
use crate::{Cluster, FINALIZER, Memory, Node, Outcome, Plan, Service, Settings};

pub const INTERNAL: (&str, &str) = ("azure-load-balancer-internal", "true");
pub const RANGES: (&str, &str) = ("azure-allowed-ip-ranges", "192.0.2.0/24");
pub const DENY: (&str, &str) = ("azure-deny-all-except-load-balancer-source-ranges", "true");
pub const NO_FLOAT: (&str, &str) = ("azure-disable-load-balancer-floating-ip", "true");
pub const BAD: (&str, &str) = ("azure-load-balancer-tcp-idle-timeout", "1");
pub const BALANCER: &str = "loadBalancers/kubernetes";
pub const GROUP: &str = "networkSecurityGroups/nsg";

pub struct World {
    pub settings: Settings,
    pub cluster: Cluster,
    pub memory: Memory,
    azure: BTreeMap<ResourceId, Value>,
    objects: BTreeMap<String, Value>,
    addresses: u8,
}

/// What the stages between parse and diff made of a world.
pub struct Stages<'s, 'a> {
    pub services: &'s [Assignment<'a>],
    pub pools: &'s Pools<'a>,
    pub progress: &'s [Progress<'a>],
    pub rendered: &'s Rendered<'a>,
}

fn id_of(resource: &Value) -> ResourceId {
    resource["id"].as_str().unwrap().parse().unwrap()
}

/// A Service's name is one hexadecimal digit, which also makes its UID.
fn uid(name: &str) -> String {
    name.repeat(32)
}

impl World {
    pub fn new() -> Self {
        let config = testkit::config(json!({"loadBalancerBackendPoolConfigurationType": "nodeIP"}));
        let built = sim::cluster::Cluster::new().scale_set("pool", 2);
        let node = |it| Node::parse(&from_value(it).unwrap(), &config);
        let nodes = built.nodes().into_iter().map(node).map(|it| (it.name.clone(), it)).collect();
        let mut world = Self {
            cluster: Cluster { nodes, ..Cluster::default() },
            settings: Settings {
                config,
                cluster_name: "kubernetes".into(),
                migrate_legacy_rules: false,
            },
            memory: Memory::default(),
            azure: BTreeMap::new(),
            objects: BTreeMap::new(),
            addresses: 0,
        };
        world.put(json!({"id": network_id(GROUP), "name": "nsg"}));
        let subnet = network_id("virtualNetworks/vnet/subnets/nodes");
        world.put(json!({"id": subnet, "name": "nodes", "properties": {"addressPrefix": "10.224.0.0/16"}}));
        world
    }

    /// A world in which the Service `1` has been served.
    pub fn serving(ports: &[u16], annotations: &[(&str, &str)]) -> Self {
        let mut world = Self::new();
        world.apply("1", ports, annotations);
        world.settle();
        assert!(matches!(world.outcome("1"), Outcome::Ready(_)));
        world
    }

    pub fn apply(&mut self, name: &str, ports: &[u16], annotations: &[(&str, &str)]) {
        let annotations: BTreeMap<_, _> =
            annotations.iter().map(|(key, value)| (format!("{PREFIX}{key}"), value)).collect();
        let ports: Vec<_> = ports
            .iter()
            .map(|it| json!({"protocol": "TCP", "port": it, "nodePort": 30000 + it}))
            .collect();
        self.edit_service(name, |it| {
            it["metadata"] = json!({
                "name": name, "namespace": "default", "uid": uid(name),
                "finalizers": [FINALIZER], "annotations": annotations,
            });
            it["spec"] = json!({"type": "LoadBalancer", "ports": ports});
        });
    }

    pub fn delete(&mut self, name: &str) {
        self.edit_service(name, |it| {
            it["metadata"]["deletionTimestamp"] = "2030-01-01T00:00:00Z".into()
        });
    }

    pub fn edit_service(&mut self, name: &str, edit: impl FnOnce(&mut Value)) {
        let object = self.objects.entry(name.into()).or_default();
        edit(object);
        let service =
            Service::parse(&from_value(object.clone()).unwrap(), &self.settings.config).unwrap();
        self.cluster.services.insert(service.id.clone(), service.into());
    }

    pub fn service(&self, name: &str) -> &Service {
        &self.cluster.services[&ServiceId::from_uid(&uid(name))]
    }

    pub fn resource(&mut self, path: &str) -> &mut Value {
        self.azure.get_mut(&network_id(path).parse().unwrap()).unwrap()
    }

    pub fn remove(&mut self, path: &str) {
        self.azure.remove(&network_id(path).parse().unwrap()).unwrap();
    }

    /// Stores a resource, and gives addresses to what lacks them.
    pub fn put(&mut self, mut resource: Value) {
        let id = id_of(&resource);
        let mut fill = |field: &mut Value, network| {
            if field.is_null() {
                self.addresses += 1;
                *field = format!("{network}.{}", self.addresses).into();
            }
        };
        let properties = &mut resource["properties"];
        properties["provisioningState"] = "Succeeded".into();
        if id.is(azure::Kind::PUBLIC_IP) {
            fill(&mut properties["ipAddress"], "198.18.0");
        }
        let frontends =
            properties.get_mut("frontendIPConfigurations").and_then(Value::as_array_mut);
        for frontend in
            frontends.into_iter().flatten().filter(|it| it["properties"]["subnet"].is_object())
        {
            fill(&mut frontend["properties"]["privateIPAddress"], "10.224.0");
        }
        resource["etag"] = "1".into();
        self.azure.insert(id, resource);
    }

    /// Azure after every read that a plan asks for.
    pub fn observed(&self) -> Observed {
        let mut observed = Observed { zones: Some(Vec::new()), ..Observed::default() };
        loop {
            let reads = crate::plan(&self.settings, &self.cluster, &observed, &self.memory).reads;
            let unread: Vec<_> =
                reads.scopes.into_iter().filter(|it| !observed.listings.contains_key(it)).collect();
            if unread.is_empty() && reads.fresh.is_subset(&observed.confirmed) {
                return observed;
            }
            observed.confirmed.extend(reads.fresh);
            observed.listings.extend(unread.into_iter().map(|it| (it.clone(), self.list(&it))));
        }
    }

    fn list(&self, scope: &Scope) -> azure::Listing {
        let parse = |it: Value| -> Resource {
            match scope {
                Scope::Balancers(_) => from_value::<LoadBalancer>(it).unwrap().into(),
                Scope::PublicIps(_) => from_value::<PublicIp>(it).unwrap().into(),
                Scope::SecurityGroup(_) => from_value::<SecurityGroup>(it).unwrap().into(),
                _ => from_value::<Subnet>(it).unwrap().into(),
            }
        };
        let inside = self
            .azure
            .iter()
            .filter(|(id, _)| scope.path().is_some_and(|it| id.as_str().starts_with(&it)));
        inside.map(|(id, it)| (id.clone(), parse(it.clone()))).collect()
    }

    pub fn plan(&self) -> Plan {
        crate::plan(&self.settings, &self.cluster, &self.observed(), &self.memory)
    }

    pub fn outcome(&self, name: &str) -> Outcome {
        self.plan().services[&self.service(name).id].outcome.clone()
    }

    pub fn stages<T>(&self, look: impl FnOnce(Stages<'_, '_>) -> T) -> T {
        let (settings, cluster, memory) = (&self.settings, &self.cluster, &self.memory);
        let (observed, config) = (&self.observed(), &*settings.config);
        let view = &mut View::new(observed, config);
        let network = &Network::observe(view, settings, cluster, &self.memory.ledger).unwrap();
        let input = Input { settings, config, cluster, memory, observed, network };
        let parts = network.parts_by_service();
        let absent = absent_services(input, &parts);
        let present = cluster.services.values().map(|it| &**it);
        let adopted = adopt(input, view, parts, present, &absent);
        let services = &assign(input, view, &adopted, &BTreeSet::new()).services;
        let pools = &memberships(input, view, services);
        let progress = &advance(input, view, services, pools);
        look(Stages {
            services,
            pools,
            progress,
            rendered: &render(input, view, services, progress, pools),
        })
    }

    /// Carries out one plan, with one write for each resource. Returns those writes.
    pub fn step(&mut self) -> Vec<Write> {
        let mut plan = self.plan();
        self.memory.learn(&plan, Instant::now());
        let mut written = BTreeSet::new();
        plan.writes.retain(|write| written.insert(write.resource.clone()));
        for write in &plan.writes {
            match &write.action {
                Action::Put(body) if write.target == write.resource => self.put(body.clone()),
                Action::Put(pool) => {
                    let pools = &mut self.azure.get_mut(&write.resource).unwrap()["properties"]["backendAddressPools"];
                    *pools = json!([pool]);
                }
                _ => drop(self.azure.remove(&write.resource)),
            }
        }
        for name in Vec::from_iter(self.objects.keys().cloned()) {
            self.report(&name, &plan);
        }
        plan.writes
    }

    fn report(&mut self, name: &str, plan: &Plan) {
        let service = self.service(name);
        let report = &plan.services[&service.id];
        let conditions = report.conditions(service, false).into_iter().map(|it| {
            json!({
                "type": it.kind, "status": if it.is_true { "True" } else { "False" },
                "reason": it.reason, "message": it.message, "lastTransitionTime": "2030-01-01T00:00:00Z",
            })
        });
        let ingress =
            report.addresses().unwrap_or(&service.reported).iter().map(|it| json!({"ip": it}));
        let status = json!({"conditions": Value::from_iter(conditions), "loadBalancer": {"ingress": Value::from_iter(ingress)}});
        self.edit_service(name, |it| it["status"] = status);
    }

    pub fn settle(&mut self) {
        assert!((0..20).any(|_| self.step().is_empty()), "the plans do not end");
    }
}

impl Stages<'_, '_> {
    /// The rendered security entries, one line for each rule: `Allow Internet > 198.18.0.1:80`.
    pub fn entries(&self) -> Vec<String> {
        let line =
            |(shape, addresses): (&crate::security_rule::Shape, &BTreeSet<std::net::IpAddr>)| {
                let mut rule = azure::model::SecurityRule::default();
                shape.impose(&mut rule);
                let it = &rule.properties;
                let addresses = Vec::from_iter(addresses.iter().map(ToString::to_string)).join(",");
                let (sources, ports) =
                    (Vec::from_iter(it.all_sources()), Vec::from_iter(it.all_ports()));
                format!("{} {} > {addresses}:{}", it.access, sources.join(","), ports.join(","))
            };
        self.rendered.security_group.iter().flat_map(|it| &it.entries).map(line).collect()
    }
}
