//! What the processes, the users and the checker share.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use azure::Config;
use serde_json::json;
use sim::Sim;
use sim::cluster::{Cluster, OsDisks, cloud_config};
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use crate::actors::Process;
use crate::api::Objects;
use crate::check::Checker;
use crate::history::{History, Setting};
use crate::json::merge;
use crate::ledgers::Leases;
use crate::line::Wires;
use crate::{Counts, meddling};

/// The autoscaler's scale set or agent pool.
pub const SCALE_SET: &str = "pool";
/// Where there are several load balancers: each one's name and primary set of machines.
pub const BALANCERS: [(&str, &str); 2] = [("kubernetes", SCALE_SET), ("second", "plain")];

#[derive(Clone)]
pub struct World {
    pub sim: Sim,
    pub config: Arc<Config>,
    pub setting: Setting,
    /// One for each listener, since a shared channel wakes its listeners in a random order.
    bells: Arc<Mutex<Vec<watch::Sender<()>>>>,
    state: Arc<Mutex<State>>,
}

/// The simulator calls the checker under its own lock, so it must not be used while this is held.
pub struct State {
    pub services: Objects,
    pub nodes: Objects,
    pub leases: Leases,
    /// Whether `azure.json` has come to ask for pools of addresses.
    pub migrates_pools: bool,
    pub kubelets_are_silent_until: Instant,
    pub watch_is_stale_until: Instant,
    /// The Nodes that are marked as leaving, and until when.
    pub leaving: BTreeMap<String, Instant>,
    pub wires: Wires,
    pub checker: Checker,
    pub counts: Counts,
    /// What each loop or sidecar has yet to do, by its name.
    pub unfinished: BTreeMap<String, String>,
    pub volumes: crate::actors::Volumes,
    pub resizes: Vec<crate::actors::Resize>,
}

impl World {
    pub fn new(history: &History, is_traced: bool) -> Self {
        let sim = simulator(history.setting);
        let state = Arc::new(Mutex::new(State {
            services: Objects::default(),
            nodes: Objects::default(),
            leases: Leases::default(),
            migrates_pools: false,
            kubelets_are_silent_until: Instant::now(),
            watch_is_stale_until: Instant::now(),
            leaving: BTreeMap::new(),
            wires: Wires::new(history.sabotage),
            checker: sim.inspect(|azure| Checker::new(azure, history.setting, is_traced)),
            counts: Counts::default(),
            unfinished: BTreeMap::new(),
            volumes: Default::default(),
            resizes: Vec::new(),
        }));
        let shared = state.clone();
        sim.on_write(move |written, azure| {
            let state = &mut *shared.lock().unwrap_or_else(PoisonError::into_inner);
            state.counts.writes += 1;
            state.checker.after_write(written, azure, &state.nodes);
        });
        let setting = history.setting;
        Self { sim, config: config(setting, false), setting, bells: Arc::default(), state }
    }

    /// What a controller that starts now is configured with.
    pub fn controller_config(&self) -> Arc<Config> {
        if self.state().migrates_pools { config(self.setting, true) } else { self.config.clone() }
    }

    /// Tells the checker that someone else has changed Azure.
    pub fn meddled(&self) {
        self.sim.inspect(|azure| {
            self.state.lock().unwrap_or_else(PoisonError::into_inner).checker.after_meddling(azure);
        });
    }

    /// Operations that are due end first, so that the checker sees everything in order.
    pub fn state(&self) -> MutexGuard<'_, State> {
        self.sim.is_idle();
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Hears when Kubernetes or a user's wish has changed.
    pub fn news(&self) -> watch::Receiver<()> {
        let (bell, news) = watch::channel(());
        self.bells.lock().unwrap().push(bell);
        news
    }

    pub fn ring(&self) {
        self.bells.lock().unwrap().retain(|bell| bell.send(()).is_ok());
    }

    /// Returns when the watches may have something to deliver. It is safe to cancel.
    pub async fn watch(&self, news: &mut watch::Receiver<()>) {
        let stale_until = self.state().watch_is_stale_until;
        if stale_until > Instant::now() {
            return sleep_until(stale_until).await;
        }
        news.changed().await.unwrap();
    }
}

impl State {
    pub fn set_unfinished(&mut self, who: &str, what: Option<String>) {
        match what {
            Some(what) => self.unfinished.insert(who.into(), what),
            None => self.unfinished.remove(who),
        };
    }

    /// Once the Service controller has nothing left to do, it can no longer plead that it did not know.
    pub fn take_stock(&mut self) {
        let is_busy = ["Controller", "the Service controller"]
            .iter()
            .any(|it| self.unfinished.contains_key(*it));
        if !is_busy && self.watch_is_stale_until < Instant::now() {
            self.checker.caught_up(&self.nodes);
            if !self.leases.is_troubled()
                && self.nodes.current.keys().eq(self.checker.machines().keys())
            {
                self.checker.check_last_members();
            }
        }
    }

    /// A process's request to Kubernetes. Returns whether it lived to send it.
    pub fn may_send(&mut self, process: Process) -> bool {
        self.wires.pass(process)
    }
}

fn cluster(setting: Setting) -> Cluster {
    let cluster = match setting.has_agent_pool {
        true => Cluster::new().agent_pool(SCALE_SET, 2, OsDisks::Managed),
        false => Cluster::new().scale_set(SCALE_SET, 2),
    };
    let cluster = cluster.availability_set("plain", 1).availability_set(meddling::THEIRS, 1);
    if setting.is_dual_stack { cluster.dual_stack() } else { cluster }
}

fn config(setting: Setting, migrates_pools: bool) -> Arc<Config> {
    let mut keys = cloud_config("https://sim.test");
    if setting.pools_by_address || migrates_pools {
        keys["loadBalancerBackendPoolConfigurationType"] = json!("nodeIP");
        keys["enableMigrateToIPBasedBackendPoolAPI"] = json!(migrates_pools);
    }
    if setting.has_several_balancers {
        let balancers = BALANCERS.map(|(name, set)| json!({"name": name, "primaryVMSet": set}));
        keys["multipleStandardLoadBalancerConfigurations"] = json!(balancers);
    }
    if setting.has_agent_pool {
        merge(&mut keys, &cluster(setting).agent_pool_config());
    }
    if setting.has_tag_policy {
        keys["tags"] = json!("costcenter=k8s");
    }
    Arc::new(Config::parse(keys.to_string().as_bytes(), &|_| None).unwrap().config)
}

fn simulator(setting: Setting) -> Sim {
    let policy_tag = setting.has_tag_policy.then(|| ("costcenter".into(), "1234".into()));
    let sim = Sim::new(sim::Settings {
        write_duration: Duration::from_secs(1),
        retry_after: Some(Duration::from_secs(1)),
        supersede: setting.supersedes,
        members_move_etag: setting.members_move_etag,
        page_size: if setting.pages_lists { 2 } else { 1000 },
        policy_tags: policy_tag.into_iter().collect(),
        migration_duration: Duration::from_secs(10),
        migration_leftovers: sim::Leftovers::Listed,
        ..Default::default()
    });
    sim.seed(cluster(setting).resources()).unwrap();
    meddling::furnish(&sim, setting.has_crowded_group);
    sim
}
