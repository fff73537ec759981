//! The process around the controllers: configuration, leader election and the HTTPS endpoints.

mod accounts;
mod cloud;
mod connection;
mod election;
mod gate;
mod https;
mod kubernetes;
pub mod listener;
mod load;
mod pace;
mod pinned;
mod readiness;
mod source;
mod unelected;
pub mod vitals;
pub mod watchdog;

use std::convert::Infallible;
use std::future::pending;
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::Result;
use prometheus_client::registry::Registry;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tracing::{info, warn};

pub use self::accounts::Accounts;
pub use self::cloud::{Cloud, check_cluster_name, from_file};
pub use self::election::ElectionSettings;
pub use self::https::{Certificate, HttpsSettings, serve_plain_metrics, serve_posts};
pub use self::kubernetes::{KubeSettings, kube_client, read_only_client, without_quotation};
pub use self::load::{environment, log_warnings};
pub use self::pace::Rate;
pub use self::pinned::until_replaced;
pub use self::readiness::Readiness;
pub use self::source::{Source, read_file, value_of};
pub use self::unelected::run_unelected;

use self::cloud::Loader;
use self::election::{Elector, Resignation};
use self::gate::Gate;
use crate::{Context, Metrics, Options};

/// Two of these fit well within a pod's usual 30 s of grace.
const LONGEST_HANDOVER_STEP: Duration = Duration::from_secs(5);
/// Where Leases are kept when there is no election.
const LEASE_NAMESPACE: &str = "kube-system";

/// Everything that the command line decides.
#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    pub options: Options,
    pub source: Source,
    /// Whether a changed configuration restarts the controllers.
    pub reload: bool,
    pub kube: KubeSettings,
    /// Whether each controller writes under a ServiceAccount of its own.
    pub has_controller_accounts: bool,
    pub election: Option<ElectionSettings>,
    pub https: Option<HttpsSettings>,
}

/// Runs until the start fails, the lease is lost or `stop` ends. Dropping the future stops everything.
///
/// `controllers` runs while this process leads, and starts again when the configuration changes.
pub async fn run(
    settings: Settings,
    registry: Registry,
    stop: impl Future<Output = ()>,
    controllers: impl AsyncFn(Context) -> Result<Infallible>,
) -> Result<()> {
    let gate = if settings.election.is_some() { Gate::closed() } else { Gate::always_open() };
    let resignation = OnceLock::new();
    let mut hosting = Box::pin(host(settings, gate.clone(), &resignation, registry, controllers));
    tokio::select! {
        ended = &mut hosting => return ended.map(drop),
        () = stop => {}
    }
    let Some(resignation) = resignation.get() else { return Ok(()) };
    // A write that is dropped may still arrive, so the Lease is held until each has its reply.
    let shut = tokio::select! {
        biased;
        shut = timeout(LONGEST_HANDOVER_STEP, gate.shut()) => shut.ok(),
        _ = &mut hosting => None,
    };
    drop(hosting);
    let Some(_shut) = shut else {
        warn!("a write has no reply yet, so the lease is left to run out");
        return Ok(());
    };
    match timeout(LONGEST_HANDOVER_STEP, resignation.release()).await {
        Ok(Ok(false)) => {}
        Ok(Ok(true)) => info!("released the lease"),
        Ok(Err(error)) => warn!(%error, "cannot release the lease"),
        Err(_) => warn!("cannot release the lease: the API server did not answer"),
    }
    Ok(())
}

/// Runs `work` in place of the controllers. It takes no Lease, and its clients refuse every write.
pub async fn run_dry(
    settings: Settings,
    registry: Registry,
    work: impl AsyncFn(Context) -> Result<Infallible>,
) -> Result<Infallible> {
    info!("this is a dry run: no Lease is taken and nothing is written");
    host(Settings { election: None, ..settings }, Gate::closed(), &OnceLock::new(), registry, work)
        .await
}

async fn host(
    settings: Settings,
    gate: Gate,
    resignation: &OnceLock<Resignation>,
    mut registry: Registry,
    work: impl AsyncFn(Context) -> Result<Infallible>,
) -> Result<Infallible> {
    cloud::check_file(&settings.source)?;
    let readiness = Readiness::default();
    let connection = kubernetes::connect(&settings.kube).await?;
    // The leader's Lease, reviews and the Secret use this client.
    let direct = kubernetes::direct_client(connection.clone());
    if let Some(selector) = &settings.options.node_selector {
        kubernetes::check_node_selector(&direct, selector).await?;
    }

    let metrics = Metrics::default();
    metrics.register(&mut registry);
    vitals::register(&mut registry);
    let arm_metrics = arm::Metrics::default();
    arm_metrics.register(&mut registry);
    let lease_namespace =
        settings.election.as_ref().map_or(LEASE_NAMESPACE, |it| &it.namespace).to_owned();
    let elector = settings
        .election
        .map(|election| Elector::new(direct.clone(), election, gate.clone(), &mut registry));

    // These are tasks of their own, so that a busy controller delays neither a probe nor a renewal.
    let mut tasks = JoinSet::new();
    if let Some(https) = settings.https {
        tasks.spawn(
            https::Server::bind(https, direct.clone(), registry, readiness.clone())?.serve(),
        );
    }

    if let (Source::File(path), true) = (&settings.source, settings.reload) {
        tasks.spawn(pinned::until_replaced(path.clone()));
    }

    // A standby loads the configuration too: it fails as early as a leader would, and takes over sooner.
    let cluster_name = settings.options.cluster_name.clone();
    let mut loader =
        Loader::new(settings.source, cluster_name, direct.clone(), arm_metrics, gate.clone());
    let (publish, clouds) = watch::channel(loader.first().await?);
    if settings.reload {
        tasks.spawn(loader.follow(publish));
    } else {
        drop(loader);
    }

    if let Some(mut elector) = elector {
        resignation.get_or_init(|| elector.resignation());
        readiness.reset(true);
        tokio::select! {
            Some(ended) = tasks.join_next() => return ended?,
            () = elector.acquire() => {}
        }
        tasks.spawn(elector.hold());
    }

    let unpaced = kubernetes::client(connection.clone(), None, gate.clone());
    let kube = kubernetes::client(connection, settings.kube.rate, gate.clone());
    let accounts = if settings.has_controller_accounts {
        let anonymous = kubernetes::connect_anonymously(&settings.kube).await?;
        Accounts::of_their_own(&unpaced, &kubernetes::client(anonymous, settings.kube.rate, gate))
    } else {
        Accounts::all_as(&kube)
    };
    let context = |cloud: Cloud| Context {
        kube: kube.clone(),
        accounts: accounts.clone(),
        leases: kube::Api::namespaced(unpaced.clone(), &lease_namespace),
        arm: cloud.arm,
        config: cloud.config,
        options: settings.options.clone(),
        metrics: metrics.clone(),
        ready: readiness.reset(false),
    };
    tokio::select! {
        biased;
        Some(ended) = tasks.join_next() => ended?,
        ended = supervise(clouds, context, work, &readiness) => ended,
    }
}

/// Runs `work` with the newest configuration.
async fn supervise(
    mut clouds: watch::Receiver<Option<Cloud>>,
    context: impl Fn(Cloud) -> Context,
    work: impl AsyncFn(Context) -> Result<Infallible>,
    readiness: &Readiness,
) -> Result<Infallible> {
    loop {
        let cloud = clouds.borrow_and_update().clone();
        let controllers = async {
            let Some(cloud) = cloud else {
                warn!("disableCloudProvider is set: no controller runs");
                readiness.reset(true);
                return pending().await;
            };
            work(context(cloud)).await
        };
        tokio::select! {
            Ok(()) = clouds.changed() => info!("the configuration changed: stopping the controllers"),
            ended = controllers => return ended,
        }
    }
}
