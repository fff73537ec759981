//! A Service as the planner takes it.

use std::collections::BTreeSet;
use std::net::IpAddr;

use azure::{Config, Name, ResourceGroup, ResourceId};
use k8s_openapi::api::core::v1 as core;
use reconcile::{Family, Labels, Notice, ServiceId};

use super::annotation::PAUSE_DRIFT_REPAIR;
use super::applied::{self, Applied, Revision};
use super::condition::Condition;
use super::desired::{AddressSource, DesiredService, Mode};
use super::reader::Reader;

/// Keeps a Service until what it has in Azure is gone.
pub const FINALIZER: &str = "service.kubernetes.io/load-balancer-cleanup";

#[derive(Clone, Debug, PartialEq)]
pub struct Service {
    pub id: ServiceId,
    pub namespace: String,
    /// `namespace/name`, as in Azure's tags.
    pub key: Name,
    pub has_finalizer: bool,
    /// It is being deleted, or is no longer of type LoadBalancer.
    pub is_leaving: bool,
    /// The addresses in its status.
    pub reported: Vec<IpAddr>,
    /// The conditions in its status that are ours.
    pub conditions: Vec<Condition>,
    pub(crate) present: Revision,
    /// Why the present settings are refused.
    pub(crate) problem: Option<String>,
    pub(crate) applied: Option<Applied>,
    pub(crate) notices: Vec<Notice>,
    pub(crate) pauses_drift_repair: bool,
    /// Seconds since the epoch. The older Service wins a conflict.
    pub(crate) created: i64,
    /// Empty unless there are several load balancers to select from.
    pub(crate) labels: Labels,
}

/// A public IP that the Service asks for and that Lazuli does not create.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Pin {
    Named { id: ResourceId, family: Family },
    Address { group: ResourceGroup, address: IpAddr },
}

impl Service {
    /// Whether its traffic goes only to the Nodes that have its Pods.
    pub fn is_local(&self) -> bool {
        self.asked().is_local
    }

    /// Whether it was edited after Azure last confirmed its settings.
    pub fn has_unapplied_edit(&self) -> bool {
        self.recorded_digest().is_some_and(|it| it != self.present.digest)
    }

    /// The valid ranges and service tags that it names now; `None` if it names none.
    pub fn sources(&self) -> Option<Vec<Name>> {
        self.asked().access.all_sources()
    }

    /// `None` for a Service that is none of our business.
    pub fn parse(service: &core::Service, config: &Config) -> Option<Self> {
        let (meta, spec) = (&service.metadata, service.spec.as_ref()?);
        let has_finalizer = meta.finalizers.iter().flatten().any(|it| it == FINALIZER);
        let is_balanced = spec.type_.as_deref() == Some("LoadBalancer");
        let is_leaving = meta.deletion_timestamp.is_some() || !is_balanced;
        let is_ours = is_balanced && spec.load_balancer_class.is_none();
        if !(is_ours || (is_leaving && has_finalizer)) {
            return None;
        }
        let none = Labels::new();
        let annotations = meta.annotations.as_ref().unwrap_or(&none);
        let mut reader = Reader::new(annotations);
        let desired = DesiredService::read(spec, &mut reader, config);
        let present = Revision::new(annotations, spec, desired);
        let (problem, notices) = if is_leaving { Default::default() } else { reader.finish() };
        let conditions = Condition::all(service);
        let record = conditions.iter().find(|it| it.kind == Condition::APPLIED);
        let namespace = meta.namespace.clone().unwrap_or_default();
        let balancer = service.status.as_ref().and_then(|status| status.load_balancer.as_ref());
        let ingress = balancer.iter().flat_map(|balancer| balancer.ingress.iter().flatten());
        let labels = meta.labels.as_ref().filter(|_| !config.balancers.is_empty());
        Some(Self {
            id: ServiceId::from_uid(meta.uid.as_deref()?),
            key: format!("{namespace}/{}", meta.name.as_deref()?).into(),
            namespace,
            has_finalizer,
            is_leaving,
            reported: ingress.filter_map(|ingress| ingress.ip.as_ref()?.parse().ok()).collect(),
            applied: record.and_then(|it| Applied::parse(&it.message, &present, spec, config)),
            conditions,
            present,
            problem,
            notices,
            // Whoever mistypes the value still did not want the repair.
            pauses_drift_repair: (annotations.get(PAUSE_DRIFT_REPAIR))
                .is_some_and(|text| !text.trim().eq_ignore_ascii_case("false")),
            created: meta.creation_timestamp.as_ref().map_or(0, |time| time.0.as_second()),
            labels: labels.cloned().unwrap_or_default(),
        })
    }

    /// Stands in for a Service that Kubernetes no longer has. It asks for nothing.
    pub(crate) fn absent(id: ServiceId, key: Name, is_leaving: bool, config: &Config) -> Self {
        let (none, spec) = (Labels::new(), core::ServiceSpec::default());
        let desired = DesiredService::read(&spec, &mut Reader::new(&none), config);
        Self {
            id,
            namespace: String::new(),
            key,
            has_finalizer: true,
            is_leaving,
            reported: Vec::new(),
            conditions: Vec::new(),
            present: Revision::new(&none, &spec, desired),
            problem: None,
            applied: None,
            notices: Vec::new(),
            pauses_drift_repair: false,
            created: 0,
            labels: Labels::new(),
        }
    }

    /// What it asks for now. If that is refused, only its restrictions count.
    pub(crate) fn asked(&self) -> &DesiredService {
        &self.present.desired
    }

    /// Its present settings, and its last applied ones.
    pub(crate) fn versions(&self) -> impl Iterator<Item = &DesiredService> {
        [self.asked()].into_iter().chain(self.applied.as_ref().map(|it| &*it.revision.desired))
    }

    pub(crate) fn condition(&self, kind: &str) -> Option<&Condition> {
        self.conditions.iter().find(|condition| condition.kind == kind)
    }

    /// Whether it has been served with these settings. One that upstream served has no record, and counts.
    pub(crate) fn was_served_with(&self, revision: &Revision) -> bool {
        !self.reported.is_empty() && self.recorded_digest().is_none_or(|it| it == revision.digest)
    }

    /// Its last applied settings, unless another program has put other addresses in its status since.
    pub(crate) fn reported_record(&self) -> Option<&Applied> {
        self.applied.as_ref().filter(|it| self.reports(&it.addresses))
    }

    /// Whether its status has just these addresses. Their order is never patched.
    pub(crate) fn reports(&self, addresses: &[IpAddr]) -> bool {
        self.reported == addresses
            || BTreeSet::from_iter(&self.reported) == BTreeSet::from_iter(addresses)
    }

    pub(crate) fn recorded_digest(&self) -> Option<&str> {
        Some(applied::split(&self.condition(Condition::APPLIED)?.message)?.0)
    }

    /// Whether it differs from `before` only by the report that it is ready at these addresses.
    pub fn is_echo_of(&self, before: &Self, addresses: &[IpAddr]) -> bool {
        self.reported == addresses
            && self.has_finalizer == before.has_finalizer
            && self.pauses_drift_repair == before.pauses_drift_repair
            && self.asks_the_same(before)
    }

    /// Whether two versions ask the same of Azure, whatever has been reported on them.
    pub fn asks_the_same(&self, other: &Self) -> bool {
        (self.is_leaving, &self.present, &self.problem, &self.labels, &self.notices)
            == (other.is_leaving, &other.present, &other.problem, &other.labels, &other.notices)
    }

    /// The existing public IPs that it names.
    pub fn pins(&self) -> Vec<Pin> {
        let asked = self.asked();
        let pin = |(&family, source): (&Family, &AddressSource)| match source {
            AddressSource::PublicIp { id, .. } => Some(Pin::Named { id: id.clone(), family }),
            AddressSource::Address { address, .. } => {
                Some(Pin::Address { group: asked.ip_group.clone(), address: *address })
            }
            AddressSource::Any | AddressSource::Prefix(_) => None,
        };
        let is_served = !self.is_leaving && self.problem.is_none() && !asked.is_internal;
        asked.addresses.iter().filter(|_| is_served).filter_map(pin).collect()
    }

    /// The sets that it may be served by, on the Basic SKU.
    pub fn machine_sets(&self) -> &[Name] {
        match &self.asked().mode {
            Mode::Among(sets) if !self.is_leaving && self.problem.is_none() => sets,
            _ => &[],
        }
    }
}
