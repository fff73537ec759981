//! A Service together with what it has in Azure.

use azure::model::Rule;
use azure::{ResourceId, Scope};
use foldhash::HashMap;
use reconcile::{Family, ServiceId, Step};

use crate::input::Input;
use crate::ledger::Claim;
use crate::names;
use crate::observe::{
    ObservedFrontend, Parts, backend_port, floats, ip_scope, node_port, single_frontend_port,
};
use crate::parse::{Ports, Service};

pub type PartsByService<'a> = HashMap<ServiceId, Vec<Parts<'a>>>;

pub struct ObservedService<'a> {
    pub service: &'a Service,
    /// Kubernetes no longer has it.
    pub is_absent: bool,
    pub origin: Origin,
    pub parts: Vec<Parts<'a>>,
    pub claim: Claim,
    /// The claim is complete, and belongs in the ledger. If not, it only tells what to leave alone.
    pub is_claimed: bool,
    /// The resources with an unconfirmed write on its behalf.
    pub pending: Vec<&'a ResourceId>,
    /// It is absent, and other Services now have these node ports of its.
    pub passed_on_ports: Ports,
    /// Passes if its rules and their addresses are just those that `parts` shows.
    pub rules_known: Step<()>,
}

/// The cluster that made a Service. Only an absent one can be another's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Origin {
    OurCluster,
    Unknown,
    OtherCluster,
}

impl<'a> ObservedService<'a> {
    pub fn id(&self) -> &'a ServiceId {
        &self.service.id
    }

    pub fn parts_on(&self, balancer: &ResourceId) -> Option<&Parts<'a>> {
        self.parts.iter().find(|parts| parts.balancer.id() == balancer)
    }

    pub fn frontends(&self) -> impl Iterator<Item = &'a ObservedFrontend<'a>> {
        self.parts.iter().flat_map(|parts| parts.frontends.iter().copied())
    }

    pub fn rules(&self) -> impl Iterator<Item = (&'a Rule, &'a ObservedFrontend<'a>)> {
        self.parts.iter().flat_map(|parts| parts.rules.iter().copied())
    }

    pub fn is_known_to_have_no_rule(&self) -> bool {
        self.rules_known.is_ok() && self.rules().next().is_none()
    }

    /// Its rules that send packets to the Nodes' own addresses.
    pub fn rules_to_nodes(&self) -> impl Iterator<Item = (&'a Rule, &'a ObservedFrontend<'a>)> {
        self.rules().filter(|(rule, _)| !floats(rule))
    }

    /// The ports at which one of its rules' packets arrive.
    pub fn backend_ports(&self, rule: &Rule) -> Ports {
        backend_port(rule).map_or_else(|| self.claim.ports.clone(), |port| [port].into())
    }

    /// Whether the present settings, even if they are refused, rule out one of its rules. The rule of a Service
    /// that is gone stays, unless it would lead to another's Pods.
    pub fn forbids(&self, rule: &Rule) -> bool {
        if self.is_absent {
            return node_port(rule).is_some_and(|port| self.passed_on_ports.contains(&port));
        }
        let (asked, it) = (self.service.asked(), &rule.properties);
        node_port(rule).is_some_and(|port| !asked.has_node_port(port))
            || it.frontend_port.is_some_and(|port| asked.ports_without_rule.contains(&port))
    }

    /// Whether we have written other settings than those that its status, as last seen, records.
    pub fn is_status_behind(&self) -> bool {
        self.claim.has_moved_from_record_of(self.service)
    }

    /// Whether Azure has confirmed its present settings, though the watch has yet to show that report.
    pub fn is_ahead_of_status(&self) -> bool {
        self.is_status_behind()
            && !self.claim.is_changing
            && self.claim.confirmed.as_ref() == Some(&self.service.present.digest)
    }

    /// The claim that covers just what it has now.
    pub fn shown_claim(&self, input: Input<'a>) -> Claim {
        let mut claim = Claim { key: self.claim.key.clone(), ..Claim::default() };
        claim_shown(input, self.service, &self.parts, &mut claim);
        claim
    }

    /// The lists of public IPs outside the cluster's group that its frontends draw on.
    pub fn ip_scopes_in_use(&self, input: Input<'a>) -> impl Iterator<Item = Scope> {
        let ips = self.frontends().filter_map(ObservedFrontend::ip);
        ips.filter(move |ip| !input.is_at_home(ip)).map(ip_scope)
    }
}

/// Adds what the names and tags in Azure give to the Service.
pub(super) fn claim_shown(
    input: Input<'_>,
    service: &Service,
    parts: &[Parts<'_>],
    claim: &mut Claim,
) {
    for parts in parts {
        let balancer = parts.balancer.id();
        claim.resources.insert(balancer.clone());
        for frontend in &parts.frontends {
            claim.addresses.extend(frontend.address);
            let link = input.network.private_link_on(balancer, frontend.name());
            claim.resources.extend(link.filter(|it| it.is_ours).map(|it| it.resource.id.clone()));
        }
        for (rule, _) in &parts.rules {
            claim.ports.extend(single_frontend_port(rule));
            claim.node_ports.extend(node_port(rule));
            // The name alone proves nothing: `egress/pool` does not own a pool `egress-pool`.
            let pool = rule.properties.pool_name();
            let is_named = |family: &Family| names::local_pool(&claim.key, *family) == pool;
            if !names::is_cluster_pool(input.settings, pool) && Family::BOTH.iter().any(is_named) {
                claim.resources.insert(names::pool_id(balancer, pool));
            }
        }
    }
    for ip in input.network.ips.tagged_with(&service.key) {
        claim.addresses.extend(ip.address);
        claim.resources.extend(Some(ip.id()).filter(|id| !input.is_at_home(id)).cloned());
    }
}
