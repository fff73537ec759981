//! What every stage of one plan reads.

use std::net::IpAddr;

use azure::config::Sku;
use azure::model::State;
use azure::{Config, Kind, ResourceId, Scope};
use reconcile::{Drift, Observed, ServiceId, Step};

use crate::cluster::Cluster;
use crate::memory::Memory;
use crate::observe::{Network, ObservedIp};
use crate::parse::{AddressSource, Service};
use crate::settings::Settings;

#[derive(Clone, Copy)]
pub struct Input<'a> {
    pub settings: &'a Settings,
    pub config: &'a Config,
    pub cluster: &'a Cluster,
    pub memory: &'a Memory,
    pub observed: &'a Observed,
    pub network: &'a Network<'a>,
}

impl Input<'_> {
    pub fn balancer_scope(&self) -> Scope {
        Scope::Balancers(self.config.load_balancer_group.clone())
    }

    pub fn is_of_retired_sku(&self, balancer: &ResourceId) -> bool {
        self.config.sku == Sku::Standard
            && self.network.balancer(balancer).is_some_and(|it| it.resource.is_basic())
    }

    /// Whether this process has yet to see the load balancer or the security group at rest and not Failed.
    pub fn was_never_confirmed(&self, id: &ResourceId) -> bool {
        let is_confirmed = match self.network.balancer(id) {
            Some(balancer) => balancer.state() == State::Succeeded,
            None => self.network.shows_entries().is_ok(),
        };
        !is_confirmed && (self.memory.is_restored || self.memory.never_confirmed.contains(id))
    }

    /// Whether a Failed resource may show a change of the Service's that Azure has never taken.
    pub fn may_show_failed_change(&self, id: &ResourceId, service: &ServiceId) -> bool {
        let is_followed =
            id.is(Kind::LOAD_BALANCER) || self.config.security_group.as_ref() == Some(id);
        !is_followed
            || self.was_never_confirmed(id)
            || self.memory.failed_changes.get(id).is_some_and(|it| it.contains(service))
    }

    /// Whether a public IP is in the cluster's own group for them, which every plan lists.
    pub fn is_at_home(&self, ip: &ResourceId) -> bool {
        ip.is_in(&self.config.public_ip_group)
    }

    /// Passes unless the Service's changes to the resource are in quarantine.
    pub fn admit(&self, service: &ServiceId, resource: &ResourceId) -> Step<()> {
        self.memory.quarantine.admit(service, resource)
    }

    pub fn admit_to_security_group(&self, service: &ServiceId) -> Step<()> {
        self.config.security_group.iter().try_for_each(|id| self.admit(service, id))
    }

    /// Whether the security group is being written or is yet to be read, as opposed to failed or forbidden.
    pub fn hides_entries_for_now(&self) -> bool {
        let scope = self.config.security_group.clone().map(Scope::SecurityGroup);
        let failure = scope.and_then(|scope| self.observed.failed_reads.get(&scope));
        match &self.network.security_group {
            Ok(group) => group.as_ref().is_some_and(|it| it.state().is_busy()),
            Err(_) => !failure.is_some_and(|it| it.denied),
        }
    }

    /// Whether a write under way takes the address off the load balancer.
    pub fn is_being_dropped(&self, balancer: &ResourceId, address: IpAddr) -> bool {
        self.observed
            .pending
            .get(balancer)
            .is_some_and(|effect| effect.addresses.contains(&address))
    }

    pub fn is_being_deleted(&self, resource: &ResourceId) -> bool {
        self.observed.pending.get(resource).is_some_and(|effect| effect.deletes)
    }

    /// Whether a Service that is to stay names the public IP or its address.
    pub fn is_pinned(&self, ip: &ObservedIp<'_>) -> bool {
        let staying = self.cluster.services.values().filter(|it| !it.is_leaving);
        let mut sources = staying.flat_map(|it| it.asked().addresses.values());
        sources.any(|source| source.pins(Some(ip.id()), ip.address))
    }

    /// The address that a source names, or that the public IP which it names has.
    pub fn pinned_address(&self, source: &AddressSource) -> Option<IpAddr> {
        match source {
            AddressSource::Address { address, .. } => Some(*address),
            AddressSource::PublicIp { id, .. } => self.network.ips.get(id)?.address,
            AddressSource::Any | AddressSource::Prefix(_) => None,
        }
    }

    /// The addresses in its status, or those of a later report that the watch has yet to show.
    pub fn last_reported<'s>(&'s self, service: &'s Service) -> &'s [IpAddr] {
        self.memory.unechoed.get(&service.id).unwrap_or(&service.reported)
    }

    /// The addresses in its status, and those that any version of its settings names.
    pub fn addresses_named_by(self, service: &Service) -> impl Iterator<Item = IpAddr> {
        let asked = service.versions().flat_map(move |desired| {
            let pinned = desired.addresses.values().filter_map(move |it| self.pinned_address(it));
            pinned.chain(desired.additional_addresses.iter().copied())
        });
        asked.chain(service.reported.iter().copied())
    }

    /// Whether a Node has or had the address. Until this process has recorded some Node, any may.
    pub fn may_be_a_nodes(&self, address: IpAddr) -> bool {
        let recorded = &self.memory.ledger.nodes;
        self.memory.is_restored || recorded.is_empty() || recorded.contains_key(&address)
    }

    /// Whether what someone changes in Azure by hand is put back.
    pub fn repairs_drift_of(&self, service: &Service) -> bool {
        self.memory.policy.drift == Drift::Repair && !service.pauses_drift_repair
    }
}
