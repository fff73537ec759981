//! What the names, the tags and the ledger give to Services that Kubernetes does not have.

use std::collections::BTreeSet;

use azure::{Name, ResourceId};
use foldhash::HashSet;
use reconcile::{ServiceId, View};

use crate::adopt::Origin;
use crate::assign::Assignment;
use crate::input::Input;
use crate::names;
use crate::observe::{ObservedBalancer, ObservedIp, ip_scope};
use crate::orphan::{Orphan, OrphanKind};
use crate::tags::CLUSTER;

pub fn find<'a>(
    input: Input<'a>,
    view: &mut View<'a>,
    services: &'a [Assignment<'a>],
) -> BTreeSet<Orphan> {
    let of_origin = |origin| -> HashSet<_> {
        services
            .iter()
            .filter(|it| it.observed.origin == origin)
            .map(|it| it.id().clone())
            .collect()
    };
    let mut search = Search {
        input,
        keys: input.cluster.services.values().map(|service| &service.key).collect(),
        services,
        foreign: of_origin(Origin::OtherCluster),
        abandoned_ips: BTreeSet::new(),
        found: BTreeSet::new(),
    };
    // A Service that left a part on a load balancer is among the assignments as an absent one.
    if services.iter().any(|service| service.observed.is_absent) {
        input
            .network
            .balancers
            .iter()
            .filter(|it| it.is_ours)
            .for_each(|it| search.look_through(it));
    }
    for absent in services.iter().filter(|it| it.observed.is_absent) {
        search.look_at_pools_of(absent);
        search.look_at_legacy_rules_of(absent);
    }
    input.network.ips.all.iter().for_each(|ip| search.look_at(view, ip));
    let doubtful = of_origin(Origin::Unknown);
    let is_doubtful = |it: &Orphan| it.service.as_ref().is_some_and(|it| doubtful.contains(it));
    search
        .found
        .into_iter()
        .map(|it| Orphan { may_be_another_clusters: is_doubtful(&it), ..it })
        .collect()
}

struct Search<'a> {
    input: Input<'a>,
    keys: HashSet<&'a Name>,
    services: &'a [Assignment<'a>],
    /// The Services of another cluster that shares a load balancer.
    foreign: HashSet<ServiceId>,
    /// The public IPs of orphaned frontends.
    abandoned_ips: BTreeSet<&'a ResourceId>,
    found: BTreeSet<Orphan>,
}

impl<'a> Search<'a> {
    fn absent_namesake(&self, name: &str) -> Option<ServiceId> {
        let is_known =
            |id: &_| self.input.cluster.services.contains_key(id) || self.foreign.contains(id);
        ServiceId::in_name(name).filter(|id| !is_known(id))
    }

    fn look_through(&mut self, balancer: &'a ObservedBalancer<'a>) {
        let (input, all) = (self.input, &balancer.resource.properties);
        let ip_of = |ip: Option<&ResourceId>| input.network.ips.get(ip?);
        for frontend in balancer
            .frontends
            .iter()
            .filter(|it| ip_of(it.ip()).is_some_and(|ip| ip.other_cluster.is_some()))
        {
            let names = frontend.rules.iter().map(|rule| &rule.name).chain([frontend.name()]);
            self.foreign.extend(names.filter_map(|name| ServiceId::in_name(name)));
        }

        let rules = all.rules.iter().map(|it| (OrphanKind::Rule, "loadBalancingRules", &it.name));
        let probes = all.probes.iter().map(|it| (OrphanKind::Probe, "probes", &it.name));
        for (kind, collection, name) in rules.chain(probes) {
            if let service @ Some(_) = self.absent_namesake(name) {
                let id = balancer.id().child(collection, name);
                self.found.insert(Orphan::new(kind, id, service));
            }
        }
        for frontend in &balancer.frontends {
            let Some(service) = self.absent_namesake(frontend.name()) else { continue };
            let is_wanted = |it: &Assignment<'_>| {
                let may_use = || frontend.address.is_some_and(|at| it.may_use(input, at));
                it.target().map_or_else(may_use, |it| it.uses(frontend))
            };
            // A shared frontend keeps the name of its first Service.
            let is_used =
                frontend.rules.iter().any(|rule| self.absent_namesake(&rule.name).is_none());
            if is_used || frontend.other_user.is_some() || self.services.iter().any(is_wanted) {
                continue;
            }
            self.abandoned_ips.extend(frontend.ip());
            let id = names::frontend_id(balancer.id(), frontend.name());
            self.found.insert(Orphan {
                address: frontend.address,
                keys: ip_of(frontend.ip()).map(|ip| ip.services.clone()).unwrap_or_default(),
                ..Orphan::new(OrphanKind::Frontend, id, Some(service))
            });
        }
    }

    /// A pool that a rule still uses goes with that rule, and is named only if the rule is to stay.
    fn look_at_pools_of(&mut self, absent: &Assignment<'a>) {
        let staying = absent.observed.rules().filter(|_| absent.observed.origin == Origin::Unknown);
        for (rule, frontend) in staying {
            let id = names::pool_id(frontend.balancer, rule.properties.pool_name());
            let service = self.absent_namesake(&rule.name);
            self.found.extend(service.map(|it| Orphan::new(OrphanKind::Pool, id, Some(it))));
        }
        for (id, balancer) in absent.own_pools(self.input) {
            let (all, name) = (&balancer.resource.properties, Name::from(id.name()));
            let targets = self.services.iter().filter_map(Assignment::target);
            let mut wanted =
                targets.filter(|it| it.balancer == *balancer.id()).flat_map(|it| &it.addresses);
            let is_used = balancer.has_rule_to(&name)
                || all.has_other_use_for(&name)
                || wanted.any(|it| it.pool == name);
            if !is_used {
                let pool = Orphan::new(OrphanKind::Pool, id.clone(), Some(absent.id().clone()));
                self.found.insert(Orphan { keys: vec![absent.claim.key.clone()], ..pool });
            }
        }
    }

    fn look_at_legacy_rules_of(&mut self, absent: &Assignment<'a>) {
        let Some(group) = self.input.network.group() else { return };
        for rule in group.open_ended_rules_of(absent.id()) {
            if let service @ Some(_) = self.absent_namesake(&rule.name) {
                let (kind, id) =
                    (OrphanKind::SecurityRule, group.id().child("securityRules", &rule.name));
                self.found.insert(Orphan::new(kind, id, service));
            }
        }
    }

    fn look_at(&mut self, view: &mut View<'a>, ip: &ObservedIp<'a>) {
        let is_unclaimed = self.abandoned_ips.contains(ip.id())
            || !ip.services.iter().any(|it| self.keys.contains(it));
        // Without the cluster's tag it may be any cluster's.
        if !is_unclaimed
            || !ip.is_managed()
            || CLUSTER.on(ip.resource).is_none()
            || ip.outside_holder.is_some()
            || self.input.is_pinned(ip)
        {
            return;
        }
        view.want(&ip_scope(ip.id()));
        let suffix =
            ip.resource.name.get(self.input.settings.cluster_name.len() + 1..).unwrap_or_default();
        self.found.insert(Orphan {
            address: ip.address,
            keys: ip.services.clone(),
            ..Orphan::new(OrphanKind::PublicIp, ip.id().clone(), self.absent_namesake(suffix))
        });
    }
}
