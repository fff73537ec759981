//! Noticing that `--cluster-name` is not the name under which a Service was built.
//!
//! Rebuilt under the new one, it would get another address and a pool that no machine can join.

use azure::model::PublicIp;
use azure::{Name, ResourceId};

use super::built::Holding;
use super::case::Case;
use super::{Round, names, public_ip};
use crate::Family;
use crate::observed::{Step, refuse};
use crate::tags::CLUSTER;

pub(super) struct NameCheck<'r, 'a> {
    round: &'r Round<'a>,
    pools: [Name; 2],
    /// The load balancers that have such Services and no pool of ours, with the name that they show.
    misnamed: Vec<(&'a ResourceId, &'a str)>,
}

impl<'r, 'a> NameCheck<'r, 'a> {
    pub(super) fn new(round: &'r Round<'a>, cases: &[Case<'a>]) -> Self {
        let pools = Family::BOTH.map(|family| names::cluster_pool(round.settings, family));
        let mut check = Self { round, pools, misnamed: Vec::new() };
        let strange = cases.iter().filter(|it| it.holdings.iter().any(|it| !check.has_pool(it)));
        let misnamed = (strange.filter_map(|case| check.other_name(case)))
            .filter(|(holding, _)| !check.has_pool(holding))
            .map(|(holding, name)| (holding.balancer.id(), name));
        check.misnamed = misnamed.collect();
        check
    }

    pub(super) fn of_service(&self, case: &Case<'a>) -> Step<()> {
        self.other_name(case).map_or(Ok(()), |(it, name)| self.refuse(it.balancer.id(), name))
    }

    /// A newcomer would add a pool of the wrong name, which is all that shows the mistake for an internal Service.
    pub(super) fn of_balancer(&self, case: &Case<'a>, balancer: &ResourceId) -> Step<()> {
        let found = self.misnamed.iter().find(|(id, _)| *id == balancer);
        let found = found.filter(|_| case.holding_on(balancer).is_none());
        found.map_or(Ok(()), |(id, name)| self.refuse(id, name))
    }

    /// A public IP with another cluster's tag is never deleted.
    pub(super) fn warn_of_leak(&self, case: &Case<'a>) {
        for (ip, name) in case.holdings.iter().filter_map(|it| self.misnamed_ip(case, it)) {
            let message =
                format!("public IP {} stays, since its tag gives it to cluster {name}", ip.name);
            case.warn("DeletePublicIPAddress", message);
        }
    }

    fn refuse(&self, balancer: &ResourceId, theirs: &str) -> Step<()> {
        refuse(format!(
            "--cluster-name is {}, but load balancer {} was built under the name {theirs}: set the flag back",
            self.round.settings.cluster_name,
            balancer.name()
        ))
    }

    fn other_name<'c>(&self, case: &'c Case<'a>) -> Option<(&'c Holding<'a>, &'a str)> {
        let ours = &self.round.settings.cluster_name;
        let mut rules = case.holdings.iter().flat_map(|holding| &holding.rules);
        let mut tags = (case.holdings.iter().flat_map(|holding| self.ips(holding)))
            .filter_map(|ip| CLUSTER.on(ip));
        if rules.any(|rule| self.pools.iter().any(|pool| pool == rule.properties.pool_name()))
            || tags.any(|tag| tag.eq_ignore_ascii_case(ours))
        {
            return None;
        }
        case.holdings.iter().find_map(|holding| {
            let tagged = self.misnamed_ip(case, holding).map(|(_, name)| name);
            Some((holding, tagged.or_else(|| self.other_pool(case, holding))?))
        })
    }

    fn ips(&self, holding: &Holding<'a>) -> impl Iterator<Item = &'a PublicIp> {
        holding.seats.iter().filter_map(|seat| public_ip::behind(self.round, seat))
    }

    /// The IP that was made for the Service under another name. One that it is pinned to is as good as the user's.
    fn misnamed_ip(
        &self,
        case: &Case<'a>,
        holding: &Holding<'a>,
    ) -> Option<(&'a PublicIp, &'a str)> {
        self.ips(holding).find_map(|ip| {
            let ours = &self.round.settings.cluster_name;
            let name = CLUSTER.on(ip).filter(|it| !it.eq_ignore_ascii_case(ours))?;
            let is_its = ip.name.has_prefix(&format!("{name}-{}", case.id()));
            (is_its && !public_ip::pins(case.service, ip)).then_some((ip, name))
        })
    }

    /// Where the load balancer shows our name in any way, a rule on another pool is an edit to repair.
    fn other_pool(&self, case: &Case<'a>, holding: &Holding<'a>) -> Option<&'a str> {
        let pool = holding.rules.first()?.properties.pool_name();
        let is_named_after_us = self.round.config.load_balancer_name.is_none()
            && self.round.config.balancers.is_empty()
            && names::stem(holding.balancer.id()) == *self.round.settings.cluster_name;
        let is_own = Family::BOTH.iter().any(|it| names::local_pool(case.service, *it) == pool);
        let is_ours = pool.is_empty() || is_own || is_named_after_us || self.has_pool(holding);
        (!is_ours).then(|| pool.strip_suffix(names::V6_SUFFIX).unwrap_or(pool))
    }

    fn has_pool(&self, holding: &Holding<'a>) -> bool {
        self.pools.iter().any(|pool| holding.balancer.resource.properties.pool(pool).is_some())
    }
}
