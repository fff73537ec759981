use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use azure::Config;
use bytes::Bytes;
use futures::future::join_all;
use http::Method;
use lazuli_disks_csi::Controller;
use lazuli_disks_csi::controller::Options;
use lazuli_disks_csi::csi::controller_server::Controller as _;
use lazuli_disks_csi::csi::volume_capability::access_mode::Mode;
use lazuli_disks_csi::csi::volume_capability::{AccessMode, AccessType};
use lazuli_disks_csi::csi::*;
use serde_json::{Value, json};
use sim::cluster::{Cluster, cloud_config, compute_id};
use sim::{Effect, Fault, Settings, Sim};
use tonic::{Code, Request, Status};

pub const GIB: i64 = 1 << 30;
pub const SECOND: Duration = Duration::from_secs(1);
/// In zones 1 and 2, each with room for eight disks.
pub const NODE: &str = "pool000000";
pub const OTHER_NODE: &str = "pool000001";
pub const ZONE_KEY: &str = "topology.disk.csi.azure.com/zone";

type Meddler = Box<dyn FnOnce(&Sim) + Send>;

pub struct Rig {
    pub sim: Sim,
    pub driver: Controller,
    /// The bodies of the PUTs and PATCHes, in order.
    sent: Arc<Mutex<Vec<Value>>>,
    meddler: Arc<Mutex<Option<Meddler>>>,
}

pub fn cluster() -> Cluster {
    Cluster::new().scale_set("pool", 10).flexible_scale_set("flex", 1).availability_set("plain", 1)
}

pub fn simulator() -> Sim {
    let sim = Sim::new(Settings {
        write_duration: SECOND,
        retry_after: Some(SECOND),
        ..Settings::default()
    });
    sim.seed(cluster().resources()).unwrap();
    sim
}

impl Rig {
    pub async fn new() -> Self {
        Self::with(Options::default()).await
    }

    pub async fn with(options: Options) -> Self {
        Self::on(simulator(), options, None, |_| {}).await
    }

    pub async fn on_azure_stack() -> Self {
        Self::on(simulator(), Options::default(), None, |config| config.azure_stack = true).await
    }

    pub async fn on(
        sim: Sim,
        options: Options,
        kube: Option<kube::Client>,
        edit: fn(&mut Config),
    ) -> Self {
        let text = cloud_config("https://sim.test").to_string();
        let mut config = Config::parse(text.as_bytes(), &|_| None).unwrap().config;
        edit(&mut config);
        let (sent, meddler) =
            (Arc::<Mutex<Vec<Value>>>::default(), Arc::<Mutex<Option<Meddler>>>::default());
        let shared = (sim.clone(), sent.clone(), meddler.clone());
        let transport = move |request: http::Request<Bytes>| {
            let (sim, sent, meddler) = shared.clone();
            if [Method::PUT, Method::PATCH].contains(request.method()) {
                sent.lock().unwrap().push(serde_json::from_slice(request.body()).unwrap());
                meddler.lock().unwrap().take().into_iter().for_each(|meddle| meddle(&sim));
            }
            async move { Ok(sim.handle(request).await) }
        };
        let arm = arm::Options { transport: Some(Arc::new(transport)), ..Default::default() };
        let arm = arm::Client::connect(&config, arm).await.unwrap();
        Self { driver: Controller::new(arm, Arc::new(config), kube, options), sim, sent, meddler }
    }

    /// Someone else acts between the driver's read and its next write.
    pub fn before_next_write(&self, meddle: impl FnOnce(&Sim) + Send + 'static) {
        *self.meddler.lock().unwrap() = Some(Box::new(meddle));
    }

    /// Takes the bodies sent since the last call.
    pub fn writes(&self) -> Vec<Value> {
        std::mem::take(&mut self.sent.lock().unwrap())
    }

    /// Takes the writes, and tells for each whether it used force.
    pub fn forced(&self) -> Vec<bool> {
        self.writes().iter().map(|body| body.to_string().contains("ForceDetach")).collect()
    }

    pub fn disk(&self, name: &str) -> String {
        self.disk_with(&disk_id(name), |_| {})
    }

    pub fn disks(&self, count: usize) -> Vec<String> {
        (0..count).map(|number| self.disk(&format!("disk-{number}"))).collect()
    }

    pub fn disk_with(&self, id: &str, edit: impl FnOnce(&mut Value)) -> String {
        let mut disk = json!({"id": id, "location": "eastus", "sku": {"name": "Premium_LRS"}, "properties": {
            "creationData": {"createOption": "Empty"}, "diskSizeGB": 10,
        }});
        edit(&mut disk);
        self.sim.seed([disk]).unwrap();
        id.to_owned()
    }

    pub fn get(&self, id: &str) -> Value {
        self.sim.get(id).unwrap_or_else(|| panic!("{id} is missing"))
    }

    pub fn count(&self, collection: &str) -> usize {
        self.sim
            .dump()
            .iter()
            .filter(|it| it["type"] == format!("Microsoft.Compute/{collection}"))
            .count()
    }

    pub fn entries(&self, machine: &str) -> Vec<Value> {
        self.get(machine)["properties"]["storageProfile"]["dataDisks"]
            .as_array()
            .cloned()
            .unwrap_or_default()
    }

    /// The LUN of each disk or blob of a machine.
    pub fn luns(&self, machine: &str) -> BTreeMap<String, u64> {
        let of = |entry: Value| {
            let backing = entry["managedDisk"]["id"].as_str().or(entry["vhd"]["uri"].as_str())?;
            Some((backing.to_owned(), entry["lun"].as_u64()?))
        };
        self.entries(machine).into_iter().filter_map(of).collect()
    }

    pub fn fail_writes(&self, code: &str, message: &str, body: &str, times: usize) {
        let effect = Effect::FailOperation { code: code.into(), message: message.into() };
        self.sim.inject(Fault::new(effect).body(body).times(times));
    }

    pub async fn publish(&self, request: ControllerPublishVolumeRequest) -> Result<Pairs, Status> {
        Ok(self
            .driver
            .controller_publish_volume(Request::new(request))
            .await?
            .into_inner()
            .publish_context)
    }

    pub async fn attach(&self, volume: &str, node: &str) -> Result<u64, Status> {
        Ok(self.publish(publishing(volume, node, &[])).await?["LUN"].parse().unwrap())
    }

    pub async fn attach_all(&self, volumes: &[String]) -> Vec<Result<u64, Status>> {
        join_all(volumes.iter().map(|volume| self.attach(volume, NODE))).await
    }

    pub async fn detach(&self, volume: &str, node: &str) -> Result<(), Status> {
        let request =
            ControllerUnpublishVolumeRequest { volume_id: volume.into(), node_id: node.into() };
        self.driver.controller_unpublish_volume(Request::new(request)).await.map(drop)
    }

    pub async fn create(&self, request: CreateVolumeRequest) -> Result<Volume, Status> {
        Ok(self.driver.create_volume(Request::new(request)).await?.into_inner().volume.unwrap())
    }

    pub async fn delete(&self, volume: &str) -> Result<(), Status> {
        let request = DeleteVolumeRequest { volume_id: volume.into() };
        self.driver.delete_volume(Request::new(request)).await.map(drop)
    }

    pub async fn snapshot(
        &self,
        name: &str,
        source: &str,
        parameters: &[(&str, &str)],
    ) -> Result<Snapshot, Status> {
        let request = CreateSnapshotRequest {
            name: name.into(),
            source_volume_id: source.into(),
            parameters: pairs(parameters),
        };
        Ok(self.driver.create_snapshot(Request::new(request)).await?.into_inner().snapshot.unwrap())
    }
}

pub type Pairs = BTreeMap<String, String>;

pub fn pairs(pairs: &[(&str, &str)]) -> Pairs {
    pairs.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect()
}

pub fn disk_id(name: &str) -> String {
    compute_id(&format!("disks/{name}"))
}

pub fn instance(number: usize) -> String {
    compute_id(&format!("virtualMachineScaleSets/pool/virtualMachines/{number}"))
}

pub fn entry(disk: &str, lun: u64) -> Value {
    json!({"lun": lun, "createOption": "Attach", "managedDisk": {"id": disk}})
}

/// The whole body of the PUT that gives a machine this one data disk.
pub fn put_of(entry: Value) -> Value {
    json!({"location": "eastus", "properties": {
        "hardwareProfile": {"vmSize": sim::cluster::SIZE}, "storageProfile": {"dataDisks": [entry]},
    }})
}

pub fn set_entries(sim: &Sim, machine: &str, entries: Value) {
    assert!(sim.edit(machine, |vm| vm["properties"]["storageProfile"]["dataDisks"] = entries));
}

pub fn set_state(sim: &Sim, id: &str, state: &str) {
    assert!(sim.edit(id, |it| it["properties"]["provisioningState"] = state.into()));
}

pub fn block(mode: Mode) -> VolumeCapability {
    VolumeCapability {
        access_type: Some(AccessType::Block(Default::default())),
        access_mode: Some(AccessMode { mode: mode.into() }),
    }
}

pub fn publishing(
    volume: &str,
    node: &str,
    context: &[(&str, &str)],
) -> ControllerPublishVolumeRequest {
    ControllerPublishVolumeRequest {
        volume_id: volume.into(),
        node_id: node.into(),
        volume_capability: Some(block(Mode::SingleNodeWriter)),
        volume_context: pairs(context),
        readonly: false,
    }
}

pub fn creating(name: &str, gib: i64, parameters: &[(&str, &str)]) -> CreateVolumeRequest {
    CreateVolumeRequest {
        name: name.into(),
        capacity_range: Some(CapacityRange { required_bytes: gib * GIB, limit_bytes: 0 }),
        volume_capabilities: vec![block(Mode::SingleNodeWriter)],
        parameters: pairs(parameters),
        ..Default::default()
    }
}

/// Asserts the code, and returns the message.
#[track_caller]
pub fn refused<T: std::fmt::Debug>(result: Result<T, Status>, code: Code) -> String {
    let status = result.unwrap_err();
    assert_eq!(status.code(), code, "{}", status.message());
    status.message().to_owned()
}

pub fn set_statuses(sim: &Sim, machine: &str, codes: &[&str]) {
    let statuses = codes.iter().map(|code| json!({"code": code})).collect();
    assert!(sim.edit(machine, |vm| vm["properties"]["instanceView"]["statuses"] = statuses));
}

/// An entry whose disk Azure deletes with the machine.
pub fn doomed_entry(disk: &str, lun: u64) -> Value {
    let mut entry = entry(disk, lun);
    entry["deleteOption"] = "Delete".into();
    entry
}
