//! What the controller would change, from now until it has nothing left to do.
//!
//! A plan holds only the writes that are safe now. So the rounds are played forward on a private copy of what was
//! read, and the result is the difference between the copy's start and its end.

mod blame;
mod change;
mod facts;
mod guard;
mod hosts;
mod imagined;
mod links;
mod loss;
mod reach;
mod rehearsal;
mod replica;
mod report;
mod sources;
mod status;
mod text;
mod traffic;
mod unassigned;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use reconcile::{Policy, ServiceId};
use services_plan::Settings;

pub use self::change::{Action, Change, Field, Part};
use self::imagined::Imagined;
use self::reach::Proxy;
use self::rehearsal::Rehearsal;
pub use self::report::{Preview, Remark, ServiceReport, State, Verdict};
pub use self::traffic::{Flow, LostAddress};
pub use self::unassigned::Unassigned;
use crate::survey::{Azure, Objects, is_named};

/// A cluster, and how the controller would be run in it.
pub struct Request {
    pub settings: Settings,
    pub policy: Policy,
    /// Whether the Service controller is on.
    pub services: bool,
    /// `None` if no Node controller is.
    pub nodes: Option<nodes_plan::Settings>,
    /// The UIDs of the Nodes to manage, if not all.
    pub selected: Option<BTreeSet<String>>,
    pub objects: Objects,
    /// The stand-ins within `objects`.
    pub unassigned: Unassigned,
    /// What kube-proxy does before any manifest is applied to `objects`.
    proxies: BTreeMap<ServiceId, Proxy>,
}

impl Request {
    /// The Service controller alone, with the default policy.
    pub fn new(settings: Settings, objects: Objects) -> Self {
        let (policy, unassigned) = Default::default();
        let (nodes, selected, proxies) = (None, None, Proxy::of_each(&objects.services));
        Self { settings, policy, services: true, nodes, selected, objects, unassigned, proxies }
    }

    /// Changes the Service as `kubectl delete` would.
    pub fn delete_service(&mut self, namespace: &str, name: &str) -> Result<()> {
        let service = self.objects.services.iter_mut().find(|it| is_named(it, namespace, name));
        let service = service.with_context(|| format!("there is no Service {namespace}/{name}"))?;
        service.metadata.deletion_timestamp.get_or_insert(Time(Timestamp::now()));
        Ok(())
    }

    /// Fails if Azure cannot be read: a part of the picture would pass for all of it.
    pub async fn preview(self, azure: &mut Azure) -> Result<Preview> {
        Preview::of(Rehearsal::play(self, azure).await?)
    }

    /// The same in an imagined Azure that has what the configuration and the Services name, and nothing else.
    pub async fn simulate(mut self) -> Result<Preview> {
        let mut azure = Imagined::around(&mut self)?;
        let mut preview = Preview::of(Rehearsal::play(self, &mut azure).await?)?;
        azure.step_back(&mut preview);
        Ok(preview)
    }
}
