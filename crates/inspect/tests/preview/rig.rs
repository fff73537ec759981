//! A cluster whose previews can be checked against what the controller's own loops then do.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use azure::{Kind, Resource, ResourceId, model};
use k8s_openapi::api::core::v1::Service;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use lazuli_inspect::manifest::Manifests;
use lazuli_inspect::preview::{Action, Change, Preview, Request, State, Verdict};
use lazuli_inspect::survey::{Azure, Objects};
use lazuli_inspect::terminal::Page;
use serde::de::DeserializeOwned;
use serde_json::{Value, from_value, json};
use services_control::Reconciler;
use services_plan::{Condition, FINALIZER, Outcome, Report, Settings};
use sim::cluster::Cluster;
use sim::{CallKind, Sim};
use tokio::time::{Instant, timeout_at};

/// Long enough for a machine without a Node to be taken out of its pools.
const LONG_RUN: Duration = Duration::from_secs(19 * 60);
const RUN: Duration = Duration::from_secs(2 * 60);
/// What Azure fills in on something new, which the controller does not send.
const FILLED_IN: [&str; 6] = [
    "sku.name",
    "sku.tier",
    "numberOfProbes",
    "ddosSettings.protectionMode",
    "alias",
    "networkInterfaces",
];

pub struct Rig {
    pub sim: Sim,
    pub settings: Settings,
    pub nodes: Option<nodes_plan::Settings>,
    pub objects: Objects,
    /// At the last run.
    node_count: usize,
}

pub fn settings(keys: Value) -> Settings {
    let (config, cluster_name) = (testkit::config(keys), "kubernetes".into());
    Settings { config, cluster_name, migrate_legacy_rules: false }
}

pub fn parsed<T: DeserializeOwned>(objects: &[Value]) -> Vec<T> {
    from_value(objects.into()).unwrap()
}

pub fn text(preview: &Preview) -> String {
    let mut page = Page::default();
    preview.write(&mut page);
    page.as_str().to_owned()
}

impl Rig {
    /// Two Nodes in the scale set `pool`.
    pub fn new(keys: Value) -> Self {
        Self::with_nodes(2, keys)
    }

    pub fn with_nodes(count: usize, keys: Value) -> Self {
        Self::with_cluster(&Cluster::new().scale_set("pool", count), keys)
    }

    pub fn with_cluster(cluster: &Cluster, keys: Value) -> Self {
        let mut rig = Self::of(cluster.resources(), keys);
        rig.objects.nodes = parsed(&cluster.nodes());
        rig.objects
            .nodes
            .iter_mut()
            .for_each(|node| node.metadata.uid = node.metadata.name.clone());
        rig
    }

    pub fn of(resources: Vec<Value>, keys: Value) -> Self {
        let sim = Sim::new(sim::Settings::default());
        sim.seed(resources).unwrap();
        Self {
            sim,
            settings: settings(keys),
            nodes: None,
            objects: Objects::default(),
            node_count: 0,
        }
    }

    pub fn route(&mut self, ranges: &str) {
        let routes = Some(ranges.split(',').map(|range| range.parse().unwrap()).collect());
        let config = self.settings.config.clone();
        self.nodes = Some(nodes_plan::Settings {
            config,
            initialise: None,
            lifecycle: false,
            routes,
            ranges: None,
        });
    }

    /// These are now the Services: the others are being deleted. What the controller wrote on them stays.
    pub fn set_services(&mut self, services: &[Value]) {
        let mut known = std::mem::take(&mut self.objects.services);
        for mut service in parsed::<Service>(services) {
            let before =
                known.iter().position(|it| it.uid() == service.uid()).map(|at| known.remove(at));
            let is_balanced =
                service.spec.as_ref().unwrap().type_.as_deref() == Some("LoadBalancer");
            (service.metadata.finalizers, service.status) = before.map_or((None, None), |it| {
                let mut status = it.status.unwrap_or_default();
                status.load_balancer.take_if(|_| !is_balanced);
                (it.metadata.finalizers, Some(status))
            });
            self.objects.services.push(service);
        }
        for mut gone in known.into_iter().filter(|it| !it.finalizers().is_empty()) {
            gone.metadata.deletion_timestamp = from_value("2030-01-01T00:00:00Z".into()).unwrap();
            self.objects.services.push(gone);
        }
    }

    fn options(&self) -> arm::Options {
        let sim = self.sim.clone();
        let transport = Arc::new(move |request| {
            let sim = sim.clone();
            async move { Ok(sim.handle(request).await) }
        });
        arm::Options { transport: Some(transport), ..arm::Options::default() }
    }

    pub async fn try_preview(&self, manifests: &str) -> anyhow::Result<Preview> {
        self.try_preview_with(manifests, &[]).await
    }

    /// With these manifests applied and these Services deleted. The client could write, so that the test shows
    /// that nothing tries to.
    pub async fn try_preview_with(
        &self,
        manifests: &str,
        deleted: &[&str],
    ) -> anyhow::Result<Preview> {
        let mut request = Request::new(self.settings.clone(), self.objects.clone());
        request.nodes.clone_from(&self.nodes);
        let mut read = Manifests::new("default");
        read.read("test.yaml", manifests.as_bytes())?;
        read.apply_services(&mut request)?;
        read.apply_namespaces(&mut request);
        deleted.iter().try_for_each(|name| request.delete_service("default", name))?;
        let arm = arm::Client::connect(&self.settings.config, self.options()).await?;
        self.sim.clear_calls();
        let preview = request.preview(&mut Azure::new(arm, self.settings.config.clone())).await;
        assert_eq!(self.written(), BTreeSet::new());
        preview
    }

    pub async fn preview(&self) -> Preview {
        self.try_preview("").await.unwrap()
    }

    /// Previews, lets the controller run, and fails unless it did just what was shown.
    pub async fn predict(&mut self, at: &str) -> Preview {
        let (preview, before) = (self.preview().await, resources(&self.sim));
        self.run_services().await;
        self.run_routes().await;
        let (after, shown) = (resources(&self.sim), text(&preview));

        let named: BTreeSet<_> = preview.changes.iter().map(|it| it.id.parse().unwrap()).collect();
        assert_eq!(named, self.written(), "{at}: the resources written\n{shown}");
        let mut predicted = json!(preview.changes).to_string();
        for report in preview.services.iter().filter(|it| it.state == State::Ready) {
            let (namespace, name) = report.name.split_once('/').unwrap();
            let real = testkit::addresses(self.objects.service(namespace, name).unwrap());
            assert_eq!(real.len(), report.addresses.len(), "{at}: {report:?}");
            for (shown, real) in report.addresses.iter().zip(real) {
                assert!(*shown == real || shown.starts_with("<new "), "{at}: {shown} is {real}");
                predicted = predicted.replace(shown, &real);
            }
        }
        let predicted = lines(&serde_json::from_str::<Vec<Change>>(&predicted).unwrap());
        let ids: BTreeSet<_> = before.keys().chain(after.keys()).collect();
        let happened: Vec<_> =
            ids.into_iter().map(|id| Change::between(id, before.get(id), after.get(id))).collect();
        let happened = lines(&happened);
        let is_filled_in = |line: &&String| {
            FILLED_IN.iter().any(|field| line.contains(&format!("Create {field} +")))
        };
        let unforeseen: Vec<_> =
            happened.difference(&predicted).filter(|it| !is_filled_in(it)).collect();
        let untrue: Vec<_> = predicted.difference(&happened).collect();
        assert!(
            unforeseen.is_empty() && untrue.is_empty(),
            "{at}: {unforeseen:#?} but not {untrue:#?}\n{shown}"
        );

        let again = self.preview().await;
        assert!(
            again.changes.is_empty() && again.verdict != Verdict::Changes,
            "{at}: {}",
            text(&again)
        );
        preview
    }

    fn written(&self) -> BTreeSet<ResourceId> {
        let writes = self.sim.calls().into_iter().filter(|call| call.kind == CallKind::Write);
        let resource = |path: String| {
            let has_own_place =
                path.contains("/virtualMachineScaleSets/") || path.contains("/subnets/");
            let segments = path.split('/').take(if has_own_place { 11 } else { 9 });
            segments.collect::<Vec<_>>().join("/").parse().unwrap()
        };
        writes.map(|call| resource(call.path)).collect()
    }

    pub async fn run_services(&mut self) {
        let config = self.settings.config.clone();
        let arm = arm::Client::connect(&config, self.options()).await.unwrap();
        let ledger = &self.objects.ledgers.services;
        let mut reconciler =
            Reconciler::new(self.settings.clone(), arm, Default::default(), ledger);
        let cluster = self.objects.cluster(&config);
        cluster.nodes.into_values().for_each(|node| reconciler.set_node(node));
        cluster.services.into_values().for_each(|service| reconciler.set_service(service));
        cluster
            .endpoints
            .into_iter()
            .for_each(|(key, nodes)| reconciler.set_endpoints(key, Some(nodes)));
        let count = self.objects.nodes.len();
        let has_fewer = count < std::mem::replace(&mut self.node_count, count);
        let deadline = Instant::now() + if has_fewer { LONG_RUN } else { RUN };
        loop {
            let round = reconciler.plan();
            for (key, value) in reconciler.ledger_changes() {
                match value {
                    Some(value) => self.objects.ledgers.services.insert(key, value),
                    None => self.objects.ledgers.services.remove(&key),
                };
            }
            reconciler.send(&round.ready);
            let before = self.objects.services.clone();
            self.objects.services.retain_mut(|service| {
                let id = reconcile::ServiceId::from_uid(&service.uid().unwrap());
                let (Some(report), Some(parsed)) =
                    (round.plan.services.get(&id), reconciler.cluster().services.get(&id))
                else {
                    return true;
                };
                match report.outcome {
                    Outcome::NeedsFinalizer => service.finalizers_mut().push(FINALIZER.into()),
                    Outcome::Released => service.finalizers_mut().clear(),
                    _ => {}
                }
                service.status = from_value(status(parsed, report)).unwrap();
                match services_plan::Service::parse(service, &config) {
                    Some(parsed) => reconciler.set_service(parsed),
                    None => reconciler.remove_service(&id),
                }
                service.metadata.deletion_timestamp.is_none() || !service.finalizers().is_empty()
            });
            if before == self.objects.services
                && timeout_at(deadline, reconciler.changed()).await.is_err()
            {
                return;
            }
        }
    }

    async fn run_routes(&self) {
        let Some(settings) = self.nodes.clone() else { return };
        let arm = arm::Client::connect(&settings.config, self.options()).await.unwrap();
        let periods = nodes_control::Periods { routes: RUN, lifecycle: RUN, addresses: RUN };
        let mut reconciler =
            nodes_control::Reconciler::new(settings, periods, arm, Default::default());
        let hosts = self.objects.nodes.iter().map(nodes_plan::Host::parse);
        let cluster = nodes_plan::Cluster {
            hosts: hosts.map(|it| (it.uid.clone(), it)).collect(),
            ..Default::default()
        };
        let deadline = Instant::now() + RUN;
        loop {
            reconciler
                .plan(&cluster, Timestamp::now())
                .write
                .iter()
                .for_each(|it| reconciler.send(it));
            if timeout_at(deadline, reconciler.changed()).await.is_err() {
                return;
            }
        }
    }
}

/// The status that the controller would write.
fn status(service: &services_plan::Service, report: &Report) -> Value {
    let addresses = report.addresses().unwrap_or(&service.reported);
    let ingress: Value = addresses.iter().map(|ip| json!({"ip": ip})).collect();
    let condition = |it: Condition| {
        json!({
            "type": it.kind, "status": if it.is_true { "True" } else { "False" },
            "reason": it.reason, "message": it.message, "lastTransitionTime": "2030-01-01T00:00:00Z",
        })
    };
    let conditions: Value = report.conditions(service, false).into_iter().map(condition).collect();
    json!({"loadBalancer": {"ingress": ingress}, "conditions": conditions})
}

/// Every resource of a kind that the controller can write.
fn resources(sim: &Sim) -> BTreeMap<ResourceId, Resource> {
    fn typed<T: Into<Resource> + DeserializeOwned>(body: &Value) -> Vec<Resource> {
        vec![from_value::<T>(body.clone()).unwrap().into()]
    }
    let of = |body: Value| match body["id"].as_str().unwrap().parse::<ResourceId>().unwrap() {
        id if id.is(Kind::LOAD_BALANCER) => typed::<model::LoadBalancer>(&body),
        id if id.is(Kind::PUBLIC_IP) => typed::<model::PublicIp>(&body),
        id if id.is(Kind::PRIVATE_LINK) => typed::<model::PrivateLink>(&body),
        id if id.is(Kind::SECURITY_GROUP) => typed::<model::SecurityGroup>(&body),
        id if id.is(Kind::ROUTE_TABLE) => typed::<model::RouteTable>(&body),
        id if id.is(Kind::INTERFACE) => typed::<model::Interface>(&body),
        id if id.is(Kind::SCALE_SET) => typed::<model::ScaleSet>(&body),
        id if id.parent().is_some_and(|it| it.is(Kind::SCALE_SET)) => typed::<model::Vm>(&body),
        id if id.is(Kind::VIRTUAL_NETWORK) => {
            let subnets = body["properties"]["subnets"].as_array().unwrap().iter().cloned();
            // The controller's reader drops this list of the subnet's users too.
            let slim = |mut it: Value| {
                it["properties"]["ipConfigurations"] = Value::Null;
                typed::<model::Subnet>(&it)
            };
            subnets.flat_map(slim).collect()
        }
        _ => Vec::new(),
    };
    sim.dump().into_iter().flat_map(of).map(|resource| (resource.id().clone(), resource)).collect()
}

/// One for each value that comes or goes, and for each part.
fn lines(changes: &[Change]) -> BTreeSet<String> {
    let mut lines = BTreeSet::new();
    for change in changes {
        let action = if change.action == Action::Replace { Action::Update } else { change.action };
        let parts = change
            .parts
            .iter()
            .map(|it| (format!("{} {}", it.kind, it.name), it.action, &it.fields));
        for (part, action, fields) in parts.chain([(String::new(), action, &change.fields)]) {
            let head = format!("{} {}: {part} {action:?}", change.kind, change.name);
            lines.extend(matches!(action, Action::Create | Action::Delete).then(|| head.clone()));
            for field in fields {
                lines.extend(
                    field.removed.iter().map(|value| format!("{head} {} -{value}", field.name)),
                );
                lines.extend(
                    field.added.iter().map(|value| format!("{head} {} +{value}", field.name)),
                );
            }
        }
    }
    lines
}
