//! Leader election.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use http::Method;
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::jiff::Timestamp;
use serde_json::json;
use sim::{Effect, Fault};
use testkit::{ApiServer, Controller, World, eventually, load_balancer};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::LAZULI;

/// Shorter than the defaults, yet long enough that a loaded machine loses no lease.
pub const ELECT: &[&str] = &[
    "--leader-elect",
    "--leader-elect-lease-duration=12s",
    "--leader-elect-renew-deadline=8s",
    "--leader-elect-retry-period=500ms",
];

async fn lease(api: &ApiServer) -> Result<LeaseSpec> {
    let leases = kube::Api::<Lease>::namespaced(api.client(), "kube-system");
    leases.get("cloud-controller-manager").await?.spec.context("the Lease is empty")
}

pub async fn wait_for_renewals(api: &ApiServer, count: usize) -> Result<()> {
    let mut seen = BTreeSet::new();
    eventually("the lease to be renewed", async || {
        seen.extend(lease(api).await?.renew_time);
        ensure!(seen.len() > count, "it has had {} times", seen.len());
        Ok(())
    })
    .await
}

/// Writes the Lease as a client-go process would whose clock is years behind.
async fn hold_as_rival(api: &ApiServer, seconds: i32) -> Result<()> {
    let spec = json!({
        "holderIdentity": "rival_1",
        "leaseDurationSeconds": seconds,
        "renewTime": "2020-01-01T00:00:00.000000Z",
        "leaseTransitions": 7,
    });
    let metadata = json!({ "namespace": "kube-system", "name": "cloud-controller-manager" });
    api.apply(json!({ "apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata, "spec": spec })).await?;
    Ok(())
}

/// Starts a candidate that tags what it writes with its name.
async fn candidate(world: &World, name: &str) -> Result<Controller> {
    world.edit_cloud_config(|config| config["tags"] = json!(format!("writer={name}")))?;
    world.start_controller(LAZULI, ELECT).await
}

#[tokio::test]
async fn only_the_leader_writes_and_the_standby_takes_over_after_a_kill() -> Result<()> {
    let world = World::start().await?;
    let writers = Arc::new(Mutex::new(BTreeSet::new()));
    let seen = writers.clone();
    world.sim.on_write(move |id, azure| {
        seen.lock().unwrap().extend(
            azure.get(id).and_then(|written| written["tags"]["writer"].as_str().map(String::from)),
        );
    });
    let mut first = candidate(&world, "first").await?;
    first.wait_for_log("became the leader").await?;
    let mut second = candidate(&world, "second").await?;
    second.wait_for_log("standing by").await?;

    world.api.apply_service(load_balancer("before", 80)).await?;
    let address = world.api.wait_for_address("before").await?;
    wait_for_renewals(&world.api, 2).await?;
    assert_eq!(Vec::from_iter(writers.lock().unwrap().clone()), ["first"]);
    for (controller, leading) in [(&first, 1), (&second, 0)] {
        let (_, metrics) = controller.get("/metrics", Some(world.api.admin_token())).await?;
        assert!(metrics.contains(&format!(
            "leader_election_master_status{{name=\"cloud-controller-manager\"}} {leading}"
        )));
    }
    assert_eq!(second.get("/readyz", None).await?.0, 200);

    first.kill()?;
    let old = lease(&world.api).await?;
    world.api.apply_service(load_balancer("after", 80)).await?;
    world.api.wait_for_address("after").await?;
    assert_eq!(world.api.wait_for_address("before").await?, address);
    assert!(writers.lock().unwrap().contains("second"));

    let new = lease(&world.api).await?;
    assert_ne!(new.holder_identity, old.holder_identity);
    assert_eq!(new.lease_transitions, Some(1));
    assert!(new.acquire_time.unwrap().0 >= old.renew_time.unwrap().0 + Duration::from_secs(12));
    Ok(())
}

#[tokio::test]
async fn on_sigterm_the_leader_waits_for_its_writes_and_then_hands_over() -> Result<()> {
    let world = World::start().await?;
    // No standby would outwait this lease.
    let launch = world.launch(LAZULI).flags(ELECT).flags(&["--leader-elect-lease-duration=1h"]);
    let mut first = launch.start().await?;
    first.wait_for_log("became the leader").await?;
    let (mut second, mut third) = (launch.start().await?, launch.start().await?);
    third.wait_for_log("standing by").await?;
    let held = lease(&world.api).await?.holder_identity;
    third.terminate()?;
    assert!(third.wait().await?.success());
    assert_eq!(lease(&world.api).await?.holder_identity, held);

    let slowly =
        |seconds| Fault::new(Effect::SlowReply(Duration::from_secs(seconds))).method(Method::PUT);
    world.sim.inject(slowly(3).times(1));
    let started = Timestamp::now();
    world.api.apply_service(load_balancer("web", 80)).await?;
    eventually("a first write", async || world.writes().pop().context("there is none")).await?;
    first.terminate()?;
    assert!(first.wait().await?.success() && first.log().contains("released the lease"));
    second.wait_for_log("became the leader").await?;
    assert!(lease(&world.api).await?.acquire_time.unwrap().0 >= started + Duration::from_secs(3));
    world.api.wait_for_address("web").await?;

    world.sim.clear_calls();
    world.sim.inject(slowly(3600));
    world.api.apply_service(load_balancer("other", 81)).await?;
    eventually("a write that hangs", async || world.writes().pop().context("there is none"))
        .await?;
    second.terminate()?;
    assert!(second.wait().await?.success() && second.log().contains("left to run out"));
    assert_ne!(lease(&world.api).await?.holder_identity.unwrap(), "");
    Ok(())
}

#[tokio::test]
async fn it_shares_the_lease_with_a_rival_under_upstreams_rights() -> Result<()> {
    let world = World::start().await?;
    let rights = json!([{ "apiGroups": ["coordination.k8s.io"], "resources": ["leases"], "verbs": ["get", "create", "update"] }]);
    world.api.grant("kube-system", "candidate", rights).await?;
    let mut launch = world.launch(LAZULI).flags(ELECT).flags(&["--v=4"]);
    launch.kubeconfig = world.api.service_account_kubeconfig("kube-system", "candidate").await?;

    hold_as_rival(&world.api, 3600).await?;
    let mut controller = launch.start().await?;
    eventually("a few more attempts", async || {
        ensure!(controller.log().matches("standing by").count() > 3);
        Ok(())
    })
    .await?;
    assert_eq!(lease(&world.api).await?.holder_identity.unwrap(), "rival_1");

    hold_as_rival(&world.api, 1).await?;
    controller.wait_for_log("became the leader").await?;
    wait_for_renewals(&world.api, 2).await?;
    let held = lease(&world.api).await?;
    assert_eq!((held.lease_transitions, held.lease_duration_seconds), (Some(8), Some(12)));

    hold_as_rival(&world.api, 3600).await?;
    assert_eq!(controller.wait().await?.code(), Some(1));
    assert!(controller.log().contains("lost the lease: rival_1 holds it"));
    assert_eq!(lease(&world.api).await?.holder_identity.unwrap(), "rival_1");
    Ok(())
}

#[tokio::test]
async fn a_leader_cut_off_from_the_api_server_stops_writing_before_its_lease_ends() -> Result<()> {
    let world = World::start().await?;
    // The simulator's clock began before this, so adding a call's time to it errs on the late side.
    let sim_start = Timestamp::now();
    let cable = Cable::to(world.api.address()).await?;
    let mut launch = world.launch(LAZULI).flags(ELECT);
    launch.kubeconfig = world.api.kubeconfig_via(cable.address)?;
    let mut controller = launch.start().await?;

    // A write that is told to come back each second keeps the leader writing with no help from the API server.
    world.sim.inject(Fault::new(Effect::throttle(Duration::from_secs(1))).method(Method::PUT));
    world.api.apply_service(load_balancer("web", 80)).await?;
    eventually("a first write", async || world.writes().pop().context("there is none")).await?;
    cable.cut();
    let writes_before = world.writes().len();

    assert_eq!(controller.wait().await?.code(), Some(1));
    assert!(controller.log().contains("lost the lease: it was not renewed within 8s"));
    let writes = world.writes();
    assert!(writes.len() > writes_before, "it should have gone on while it still led");
    let lease_end = lease(&world.api).await?.renew_time.unwrap().0 + Duration::from_secs(12);
    assert!(writes.iter().all(|write| sim_start + write.time < lease_end));
    Ok(())
}

/// A TCP proxy on loopback. Once cut it passes nothing on and closes nothing, so that requests hang.
struct Cable {
    address: SocketAddr,
    cut: watch::Sender<bool>,
    _task: JoinSet<()>,
}

impl Cable {
    async fn to(server: SocketAddr) -> Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let (address, (cut, is_cut)) = (listener.local_addr()?, watch::channel(false));
        let mut task = JoinSet::new();
        task.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((near, _)) = listener.accept().await {
                connections.spawn(carry(near, server, is_cut.clone()));
            }
        });
        Ok(Self { address, cut, _task: task })
    }

    fn cut(&self) {
        self.cut.send_replace(true);
    }
}

async fn carry(
    mut near: TcpStream,
    server: SocketAddr,
    mut is_cut: watch::Receiver<bool>,
) -> Result<()> {
    let mut far = TcpStream::connect(server).await?;
    tokio::select! {
        biased;
        _ = async { is_cut.wait_for(|cut| *cut).await.is_ok() } => std::future::pending().await,
        _ = tokio::io::copy_bidirectional(&mut near, &mut far) => Ok(()),
    }
}
