use std::sync::{Arc, Mutex};
use std::time::Duration;

use azure::Config;
use http::Method;
use lazuli_scaling_grpc::wire::cloud_provider_server::CloudProvider;
use lazuli_scaling_grpc::wire::{self, InstanceState, Nothing};
use lazuli_scaling_grpc::{Drain, Provider, Selection};
use serde_json::{Value, json};
use sim::cluster::{Cluster, OsDisks, cloud_config, compute_id};
use sim::{Call, CallKind, Effect, Fault, Settings, Sim};
use tokio::time::{sleep, timeout};
use tonic::{Code, Request, Response, Status};

/// Changes the successful replies to the paths that end in this text.
type Rewrite = (String, Box<dyn Fn(&mut Value) + Send>);

pub struct Rig {
    pub sim: Sim,
    pub provider: Provider,
    rewrites: Arc<Mutex<Vec<Rewrite>>>,
    config: Arc<Config>,
    selection: Selection,
}

pub fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// Azure's buckets are on, and each write takes 20 seconds.
pub fn azure(cluster: &Cluster) -> Sim {
    let mut settings = Settings { write_duration: seconds(20), ..Settings::default() };
    settings.durations.insert("deployments".into(), seconds(1));
    let sim = Sim::new(settings);
    sim.seed(cluster.resources()).unwrap();
    sim
}

pub fn set_id(name: &str) -> String {
    compute_id(&format!("virtualMachineScaleSets/{name}"))
}

pub fn instance_id(set: &str, number: usize) -> String {
    format!("{}/virtualMachines/{number}", set_id(set))
}

pub fn vm_id(pool: &str, index: usize) -> String {
    compute_id(&format!("virtualMachines/k8s-{pool}-11290731-{index}"))
}

pub fn deployment_id(name: &str) -> String {
    compute_id(name).replace("Microsoft.Compute", "Microsoft.Resources/deployments")
}

pub fn node(machine: &str) -> wire::Node {
    wire::Node {
        provider_id: format!("azure://{machine}"),
        name: "node".into(),
        ..Default::default()
    }
}

/// What the autoscaler sends for an instance that has no Node.
pub fn stand_in(instance: &str, reason: &str) -> wire::Node {
    let annotations = [("k8s.io/cluster-autoscaler/fake-node-reason".into(), reason.into())].into();
    wire::Node { provider_id: instance.into(), name: instance.into(), annotations }
}

/// The command's defaults.
pub const DRAIN: Drain =
    Drain { timeout: Duration::from_secs(60), period: Duration::from_secs(30) };

pub fn fault(effect: Effect, method: Method, path: &str) -> Fault {
    Fault::new(effect).method(method).path(path)
}

#[track_caller]
pub fn assert_refused<T: std::fmt::Debug>(answer: Result<T, Status>, code: Code, part: &str) {
    let status = answer.unwrap_err();
    assert!(status.code() == code && status.message().contains(part), "{status:?}");
}

/// Every call of every test is held to the caller's deadline.
pub async fn call<T>(rpc: impl Future<Output = Result<Response<T>, Status>>) -> Result<T, Status> {
    timeout(seconds(5), rpc).await.expect("no answer in 5 s").map(Response::into_inner)
}

impl Rig {
    /// `groups` are values of `--nodes` or of `--node-group-auto-discovery`.
    pub async fn start(sim: Sim, keys: Value, groups: &[&str]) -> Self {
        let mut file = cloud_config("https://sim.test");
        file.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
        let config =
            Arc::new(Config::parse(file.to_string().as_bytes(), &|_| None).unwrap().config);
        let selection = Selection {
            named: groups.iter().filter_map(|text| text.parse().ok()).collect(),
            discovery: groups.iter().filter_map(|text| text.parse().ok()).collect(),
        };
        Self::connect(sim, config, selection).await
    }

    /// The scale set `set`, from 1 to 10.
    pub async fn scale_set(size: usize) -> Self {
        Self::start(azure(&Cluster::new().scale_set("set", size)), json!({}), &["1:10:set"]).await
    }

    /// The agent pool `pool`, from 1 to 10.
    pub async fn pool(size: usize, disks: OsDisks) -> Self {
        let cluster = Cluster::new().agent_pool("pool", size, disks);
        Self::start(azure(&cluster), cluster.agent_pool_config(), &["1:10:pool"]).await
    }

    /// Kills the provider, and starts another on the same Azure.
    pub async fn restart(self, meanwhile: impl FnOnce(&Sim)) -> Self {
        let Self { sim, provider, config, selection, .. } = self;
        drop(provider);
        meanwhile(&sim);
        Self::connect(sim, config, selection).await
    }

    async fn connect(sim: Sim, config: Arc<Config>, selection: Selection) -> Self {
        let rewrites = Arc::<Mutex<Vec<Rewrite>>>::default();
        let (azure, edits) = (sim.clone(), rewrites.clone());
        let transport = Arc::new(move |request: http::Request<_>| {
            let (azure, edits, path) =
                (azure.clone(), edits.clone(), request.uri().path().to_owned());
            async move {
                let mut reply = azure.handle(request).await;
                for (_, edit) in edits.lock().unwrap().iter().filter(|it| path.ends_with(&it.0)) {
                    if reply.status() == 200 {
                        let mut body = serde_json::from_slice(reply.body()).unwrap();
                        edit(&mut body);
                        *reply.body_mut() = body.to_string().into();
                    }
                }
                Ok(reply)
            }
        });
        let options = arm::Options { transport: Some(transport), ..Default::default() };
        let arm = arm::Client::connect(&config, options).await.unwrap();
        let provider = Provider::start(arm, config.clone(), selection.clone(), DRAIN).unwrap();
        let rig = Self { sim, provider, rewrites, config, selection };
        rig.refresh().await;
        sleep(Duration::from_millis(1)).await;
        rig.sim.clear_calls();
        rig
    }

    pub fn rewrite(&self, path_end: &str, edit: impl Fn(&mut Value) + Send + 'static) {
        self.rewrites.lock().unwrap().push((path_end.into(), Box::new(edit)));
    }

    pub fn stop_rewriting(&self) {
        self.rewrites.lock().unwrap().clear();
    }

    pub async fn refresh(&self) {
        call(self.provider.refresh(Request::new(Nothing {}))).await.unwrap();
    }

    /// Refreshes every ten seconds, as the autoscaler does.
    pub async fn run_for(&self, time: u64) {
        for _ in 0..time / 10 {
            sleep(seconds(10)).await;
            self.refresh().await;
        }
    }

    pub async fn groups(&self) -> Vec<(String, i32, i32)> {
        let groups =
            call(self.provider.node_groups(Request::new(Nothing {}))).await.unwrap().groups;
        groups.into_iter().map(|group| (group.id, group.min_size, group.max_size)).collect()
    }

    pub async fn group_of(&self, node: wire::Node) -> String {
        let query = Request::new(wire::NodeQuery { node: Some(node) });
        call(self.provider.node_group_for_node(query)).await.unwrap().group.unwrap().id
    }

    pub async fn try_size(&self, id: &str) -> Result<i32, Status> {
        Ok(call(self.provider.node_group_target_size(query(id))).await?.size)
    }

    pub async fn size(&self, id: &str) -> i32 {
        self.try_size(id).await.unwrap()
    }

    pub async fn grow(&self, id: &str, delta: i32) -> Result<Nothing, Status> {
        call(self.provider.node_group_increase_size(resize(id, delta))).await
    }

    pub async fn decrease(&self, id: &str, delta: i32) -> Result<Nothing, Status> {
        call(self.provider.node_group_decrease_target_size(resize(id, delta))).await
    }

    pub async fn delete(
        &self,
        id: &str,
        nodes: impl IntoIterator<Item = wire::Node>,
    ) -> Result<Nothing, Status> {
        let removal = wire::Removal { id: id.into(), nodes: nodes.into_iter().collect() };
        call(self.provider.node_group_delete_nodes(Request::new(removal))).await
    }

    pub async fn instances(&self, id: &str) -> Vec<wire::Instance> {
        call(self.provider.node_group_nodes(query(id))).await.unwrap().instances
    }

    pub async fn count(&self, id: &str, state: InstanceState) -> usize {
        let instances = self.instances(id).await;
        instances.iter().filter(|it| it.status.as_ref().unwrap().state() == state).count()
    }

    /// The failed instances, with their errors.
    pub async fn failed(&self, id: &str) -> Vec<(String, wire::InstanceError)> {
        let failed = self.instances(id).await.into_iter().filter_map(|instance| {
            let status = instance.status.unwrap();
            assert!(status.error.is_none() || status.state() == InstanceState::Creating);
            Some((instance.id, status.error?))
        });
        failed.collect()
    }

    pub async fn template(&self, id: &str) -> Result<wire::Template, Status> {
        call(self.provider.node_group_template_node_info(query(id))).await
    }

    pub fn writes(&self) -> Vec<Call> {
        self.sim.calls().into_iter().filter(|call| call.kind == CallKind::Write).collect()
    }

    pub fn capacity(&self, set: &str) -> i64 {
        self.sim.get(&set_id(set)).unwrap()["sku"]["capacity"].as_i64().unwrap()
    }

    /// The IDs in Azure that contain this text.
    pub fn ids(&self, part: &str) -> Vec<String> {
        let ids = self.sim.dump().into_iter().map(|it| it["id"].as_str().unwrap().to_owned());
        ids.filter(|id| id.contains(part)).collect()
    }

    pub fn indexes(&self, pool: &str) -> Vec<usize> {
        (0..100).filter(|index| self.sim.get(&vm_id(pool, *index)).is_some()).collect()
    }
}

fn query(id: &str) -> Request<wire::GroupQuery> {
    Request::new(wire::GroupQuery { id: id.into() })
}

fn resize(id: &str, delta: i32) -> Request<wire::Resize> {
    Request::new(wire::Resize { id: id.into(), delta })
}

/// Leaves a machine Failed, with these codes in its instance view.
pub fn break_machine(sim: &Sim, id: &str, codes: &[&str]) {
    assert!(sim.edit(id, |vm| {
        vm["properties"]["provisioningState"] = json!("Failed");
        vm["properties"]["instanceView"]["statuses"] =
            codes.iter().map(|code| json!({"code": code})).collect();
    }));
}
