//! What the names and tags give to Services that Kubernetes does not have.

use std::collections::BTreeSet;

use azure::model::PublicIp;
use azure::{Name, ResourceId};
use foldhash::HashSet;

use super::built::Balancer;
use super::case::Case;
use super::{Round, names, public_ip};
use crate::tags::CLUSTER;
use crate::{Family, Orphan, OrphanKind, ServiceId};

pub(super) fn find<'a>(round: &Round<'a>, cases: &[Case<'a>]) -> BTreeSet<Orphan> {
    let live: Vec<_> =
        cases.iter().filter(|it| round.cluster.services.contains_key(it.id())).collect();
    let keys: HashSet<&Name> = live.iter().map(|case| &case.service.key).collect();
    let halves = live.iter().filter_map(|case| case.target()).flat_map(|target| &target.halves);
    let mut search = Search {
        round,
        keys,
        wanted_frontends: halves.map(|half| &half.frontend.name).collect(),
        foreign: HashSet::default(),
        abandoned_ips: BTreeSet::new(),
        found: BTreeSet::new(),
    };
    for balancer in round.balancers.iter().filter(|it| round.is_named_as_ours(it.id())) {
        search.look_through(balancer);
    }
    public_ip::all_known(round).for_each(|ip| search.look_at(ip));
    search.found
}

struct Search<'r, 'a> {
    round: &'r Round<'a>,
    keys: HashSet<&'r Name>,
    wanted_frontends: HashSet<&'r Name>,
    /// The Services of another cluster that shares a load balancer.
    foreign: HashSet<ServiceId>,
    /// The public IPs of orphaned frontends.
    abandoned_ips: BTreeSet<&'a ResourceId>,
    found: BTreeSet<Orphan>,
}

impl<'a> Search<'_, 'a> {
    fn absent_namesake(&self, name: &str) -> Option<ServiceId> {
        let is_known =
            |id: &_| self.round.cluster.services.contains_key(id) || self.foreign.contains(id);
        ServiceId::in_name(name).filter(|id| !is_known(id))
    }

    fn look_through(&mut self, balancer: &'a Balancer<'a>) {
        let parts = &balancer.resource.properties;
        for seat in parts.frontends.iter().filter_map(|frontend| balancer.seat(&frontend.name)) {
            let cluster = public_ip::behind(self.round, seat).and_then(|ip| CLUSTER.on(ip));
            if cluster.is_some_and(|it| !it.eq_ignore_ascii_case(&self.round.settings.cluster_name))
            {
                let names = seat.rules.iter().map(|rule| &rule.name).chain([&seat.frontend.name]);
                self.foreign.extend(names.filter_map(|name| ServiceId::in_name(name)));
            }
        }
        // A rule that sends traffic to another pool than ours is another cluster's too.
        let pools = Family::BOTH.map(|family| names::cluster_pool(self.round.settings, family));
        for rule in parts.rules.iter().filter(|_| self.round.config.balancers.is_empty()) {
            if pools.iter().all(|pool| pool != rule.properties.pool_name()) {
                self.foreign.extend(ServiceId::in_name(&rule.name));
            }
        }
        let rules = parts.rules.iter().map(|it| (OrphanKind::Rule, "loadBalancingRules", &it.name));
        let probes = parts.probes.iter().map(|it| (OrphanKind::Probe, "probes", &it.name));
        for (kind, collection, name) in rules.chain(probes) {
            if let service @ Some(_) = self.absent_namesake(name) {
                let id = balancer.id().child(collection, name);
                self.found.insert(Orphan { kind, id, address: None, service, keys: Vec::new() });
            }
        }
        for seat in parts.frontends.iter().filter_map(|frontend| balancer.seat(&frontend.name)) {
            let name = &seat.frontend.name;
            let Some(service) = self.absent_namesake(name) else { continue };
            // A shared frontend keeps the name of its first Service.
            if seat.other_user.is_some()
                || self.wanted_frontends.contains(name)
                || seat.rules.iter().any(|rule| self.absent_namesake(&rule.name).is_none())
            {
                continue;
            }
            let ip = public_ip::behind(self.round, seat);
            self.abandoned_ips.extend(ip.map(|ip| &ip.id));
            self.found.insert(Orphan {
                kind: OrphanKind::Frontend,
                id: names::frontend_id(balancer.id(), name),
                address: public_ip::address_of(self.round, seat),
                service: Some(service),
                keys: ip.map(|ip| public_ip::bound_services(self.round, ip)).unwrap_or_default(),
            });
        }
    }

    fn look_at(&mut self, ip: &'a PublicIp) {
        let keys = public_ip::bound_services(self.round, ip);
        let is_unclaimed =
            self.abandoned_ips.contains(&ip.id) || !keys.iter().any(|key| self.keys.contains(key));
        // Without the cluster's tag it may be any cluster's.
        if keys.is_empty() || !is_unclaimed || CLUSTER.on(ip).is_none() {
            return;
        }
        if public_ip::outside_holder(self.round, ip).is_some()
            || public_ip::is_pinned(self.round, ip)
        {
            return;
        }
        self.round.view.want(&azure::Scope::PublicIps(ip.id.group()));
        let suffix = ip.name.get(self.round.settings.cluster_name.len() + 1..).unwrap_or_default();
        self.found.insert(Orphan {
            kind: OrphanKind::PublicIp,
            id: ip.id.clone(),
            address: ip.properties.address(),
            service: self.absent_namesake(suffix),
            keys,
        });
    }
}
