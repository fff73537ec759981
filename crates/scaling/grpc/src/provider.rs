//! The node groups of one process, and the tasks that work on them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use anyhow::ensure;
use apply::KeyedLock;
use azure::config::VmType;
use azure::{Config, Name, ResourceId};
use scaling_plan::{Discovery, Group, GroupSpec, Ticket};
use tokio::task::JoinSet;

use crate::drain::{Balancers, Drain};
use crate::error::{Error, Result};
use crate::grow::Deployer;
use crate::lock;
use crate::read::{Reader, Readers};

/// Which groups to serve.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Selection {
    /// Agent pools with `vmType: standard`, and otherwise scale sets.
    pub named: Vec<GroupSpec>,
    pub discovery: Vec<Discovery>,
}

impl Selection {
    pub fn check(&self) -> anyhow::Result<()> {
        ensure!(
            !(self.named.is_empty() && self.discovery.is_empty()),
            "set --nodes or --node-group-auto-discovery"
        );
        let mut names = BTreeSet::new();
        for GroupSpec { name, .. } in &self.named {
            ensure!(names.insert(name), "--nodes names {name} twice");
        }
        Ok(())
    }
}

/// Implements the gRPC service. Dropping it stops all work, which is safe at any point.
pub struct Provider(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub arm: arm::Client,
    pub config: Arc<Config>,
    pub selection: Selection,
    pub drain: Drain,
    pub balancers: Balancers,
    pub groups: Mutex<BTreeMap<Name, Arc<Handle>>>,
    pub readers: Readers,
    pub deployer: Deployer,
    /// One task at a time works on a VM and its record.
    pub teardowns: KeyedLock<ResourceId>,
    tickets: AtomicU64,
    /// `None` once the provider is dropped.
    tasks: Mutex<Option<JoinSet<()>>>,
}

pub(crate) struct Handle {
    pub name: Name,
    pub is_pool: bool,
    pub reader: Reader,
    /// Held from the reading that a write rests on until Azure has accepted the write.
    pub turn: tokio::sync::Mutex<()>,
    /// Held while instances are being deleted, for a limited time. It is taken before `turn`.
    pub deletion: tokio::sync::Mutex<()>,
    /// Held by the one task that deletes the NICs of a pool's failed scale-ups.
    pub cleaning: tokio::sync::Mutex<()>,
    group: Mutex<Group>,
}

impl Provider {
    /// Starts the first reading, and does not wait for it.
    pub fn start(
        arm: arm::Client,
        config: Arc<Config>,
        selection: Selection,
        drain: Drain,
    ) -> anyhow::Result<Self> {
        selection.check()?;
        let are_pools = config.vm_type == VmType::Standard;
        for GroupSpec { name, min, .. } in selection.named.iter().filter(|_| are_pools) {
            // Only its VMs say what a pool's Nodes look like.
            ensure!(*min >= 1, "--nodes: agent pool {name} needs a minimum of at least 1");
            ensure!(
                config.scaling.deployment.is_some(),
                "agent pool {name} needs the key deployment, or ARM_DEPLOYMENT"
            );
        }
        let named = (selection.named.iter())
            .map(|spec| (spec.name.clone(), Handle::new(spec.clone(), are_pools, &config)));
        let shared = Arc::new(Shared {
            groups: Mutex::new(named.collect()),
            arm,
            config,
            selection,
            drain,
            balancers: Balancers::default(),
            readers: Readers::default(),
            deployer: Deployer::default(),
            teardowns: KeyedLock::default(),
            tickets: AtomicU64::new(1),
            tasks: Mutex::new(Some(JoinSet::new())),
        });
        shared.spawn(shared.clone().refresh());
        if shared.has_pools() {
            shared.spawn(shared.clone().fetch_template_early());
        }
        Ok(Self(shared))
    }
}

impl Drop for Provider {
    fn drop(&mut self) {
        let tasks = lock(&self.0.tasks).take();
        drop(tasks);
    }
}

impl Shared {
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        if let Some(tasks) = &mut *lock(&self.tasks) {
            while tasks.try_join_next().is_some() {}
            tasks.spawn(task);
        }
    }

    pub fn ticket(&self) -> Ticket {
        Ticket(self.tickets.fetch_add(1, Ordering::Relaxed))
    }

    pub fn handles(&self) -> Vec<Arc<Handle>> {
        lock(&self.groups).values().cloned().collect()
    }

    pub fn handle(&self, name: &str) -> Result<Arc<Handle>> {
        let name = Name::from(name);
        lock(&self.groups).get(&name).cloned().ok_or(Error::UnknownGroup(name))
    }

    /// The deployment that holds the agent pools' template.
    pub fn source(&self) -> Name {
        self.config.scaling.deployment.clone().unwrap_or_default()
    }

    pub fn has_pools(&self) -> bool {
        self.config.vm_type == VmType::Standard && !self.selection.named.is_empty()
    }
}

impl Handle {
    pub fn new(spec: GroupSpec, is_pool: bool, config: &Config) -> Arc<Self> {
        Arc::new(Self {
            name: spec.name.clone(),
            is_pool,
            reader: Reader::default(),
            turn: tokio::sync::Mutex::default(),
            deletion: tokio::sync::Mutex::default(),
            cleaning: tokio::sync::Mutex::default(),
            group: Mutex::new(Group::new(spec, is_pool, &config.scaling)),
        })
    }

    pub fn group(&self) -> MutexGuard<'_, Group> {
        lock(&self.group)
    }
}
