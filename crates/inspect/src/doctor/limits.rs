//! How much is left of Azure's published limits.

use std::collections::BTreeMap;
use std::fmt;

use azure::model::{LoadBalancer, Pool, RouteTable, ScaleSet, SecurityGroup, Subnet};
use ipnet::Ipv4Net;

use super::stock::Stock;
use super::{Check, Finding, Level};

pub const WARN_FROM_PERCENT: usize = 80;
/// Azure keeps the first four addresses of a subnet and its last.
const RESERVED_ADDRESSES: usize = 5;

const SPREAD: &str = "Put Services behind an ingress controller, or spread them with multipleStandardLoadBalancerConfigurations.";
const MERGE: &str =
    "Have Services share their source ranges, or remove rules that are no longer needed.";

struct Gauge {
    what: String,
    used: usize,
    limit: usize,
    remedy: &'static str,
}

impl Gauge {
    fn percent(&self) -> usize {
        self.used * 100 / self.limit.max(1)
    }
}

impl fmt::Display for Gauge {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of {} {}", self.used, self.limit, self.what)
    }
}

#[derive(Default)]
struct Gauges(Vec<Gauge>);

impl Stock<'_> {
    /// `subnet` is the Nodes', with its list of users.
    pub fn headroom(&self, subnet: Option<&Subnet>) -> Vec<Finding> {
        let mut gauges = Gauges::default();
        let balancers = self.balancers();
        balancers.iter().for_each(|it| gauges.add_balancer(it));
        gauges.add_rules_per_nic(&balancers);
        self.all().for_each(|it| gauges.add_security_group(it));
        for table in self.all::<RouteTable>() {
            let remedy = "Use a network plugin that needs no route for each Node.";
            gauges.add(
                format!("routes in {}", table.id.short()),
                table.properties.routes.len(),
                400,
                remedy,
            );
        }
        for set in self.all::<ScaleSet>() {
            let size =
                set.sku.as_ref().and_then(|sku| sku.capacity?.try_into().ok()).unwrap_or_default();
            gauges.add(
                format!("instances in {}", set.id.short()),
                size,
                1000,
                "Add another scale set.",
            );
        }
        subnet.into_iter().for_each(|it| gauges.add_subnet(it));

        let tight = gauges.0.iter().filter(|it| it.percent() >= WARN_FROM_PERCENT);
        let mut findings: Vec<_> = tight
            .map(|it| {
                let level = if it.used >= it.limit { Level::Problem } else { Level::Warning };
                Check::Limits.finds(level, it.to_string(), it.remedy)
            })
            .collect();
        if findings.is_empty() && self.observed.failed_reads.is_empty() {
            let fullest = gauges.0.iter().max_by_key(|it| it.used * 10_000 / it.limit.max(1));
            findings.extend(fullest.map(|it| Check::Limits.ok(format!("the nearest is {it}"))));
        }
        findings
    }
}

impl Gauges {
    fn add(&mut self, what: String, used: usize, limit: usize, remedy: &'static str) {
        self.0.push(Gauge { what, used, limit, remedy });
    }

    fn add_balancer(&mut self, balancer: &LoadBalancer) {
        let (name, parts) = (balancer.id.short(), &balancer.properties);
        let (frontends, rules, pool_size) =
            if balancer.is_basic() { (200, 250, 300) } else { (600, 1500, 5000) };
        self.add(format!("frontends on {name}"), parts.frontends.len(), frontends, SPREAD);
        self.add(format!("rules on {name}"), parts.rules.len(), rules, SPREAD);
        let sizes: BTreeMap<_, _> =
            parts.pools.iter().map(|it| (it.name.clone(), members(it).count())).collect();
        let largest = sizes.values().copied().max().unwrap_or_default();
        self.add(format!("members in one pool of {name}"), largest, pool_size, SPREAD);
        let mut by_frontend = BTreeMap::<_, usize>::new();
        for rule in parts.rules.iter().map(|rule| &rule.properties) {
            let size = sizes.get(&rule.pool_name().into()).unwrap_or(&0);
            *by_frontend.entry(rule.frontend_name()).or_default() += size;
        }
        let (most, total) =
            (by_frontend.values().copied().max().unwrap_or_default(), by_frontend.values().sum());
        self.add(
            format!("members times rules on one frontend of {name}"),
            most,
            10_000,
            "Split the Service's ports over several addresses.",
        );
        self.add(format!("members times rules on {name}"), total, 500_000, SPREAD);
    }

    /// The public and the internal load balancer count together.
    fn add_rules_per_nic(&mut self, balancers: &[&LoadBalancer]) {
        let mut by_member = BTreeMap::<_, usize>::new();
        for parts in balancers.iter().map(|it| &it.properties) {
            for pool in parts.pools.iter() {
                let rules =
                    parts.rules.iter().filter(|it| pool.name == it.properties.pool_name()).count();
                members(pool).for_each(|member| *by_member.entry(member).or_default() += rules);
            }
        }
        if let Some(most) = by_member.into_values().max() {
            self.add("load balancer rules on one NIC".into(), most, 300, SPREAD);
        }
    }

    fn add_security_group(&mut self, group: &SecurityGroup) {
        let (name, rules) =
            (group.id.short(), || group.properties.rules.iter().map(|it| &it.properties));
        self.add(format!("rules in {name}"), rules().count(), 1000, MERGE);
        self.add(
            format!("sources in {name}"),
            rules().flat_map(|it| it.all_sources()).count(),
            4000,
            MERGE,
        );
        let destinations = rules().flat_map(|it| it.all_destinations()).count();
        self.add(
            format!("destinations in {name}"),
            destinations,
            4000,
            "Leave floating IP on: without it a rule names every Node.",
        );
    }

    fn add_subnet(&mut self, subnet: &Subnet) {
        let ranges = subnet.properties.all_prefixes().filter_map(|it| it.parse::<Ipv4Net>().ok());
        let size = ranges
            .map(|it| (it.hostmask().to_bits() as usize + 1).saturating_sub(RESERVED_ADDRESSES))
            .sum();
        let users = subnet.properties.rest.get("ipConfigurations").and_then(|it| it.as_array());
        // The list does not say which users have an IPv6 address.
        let is_dual_stack = subnet.properties.all_prefixes().any(|it| it.contains(':'));
        let (used, what) = (users.map_or(0, Vec::len), subnet.id.short());
        let remedy =
            "Give the subnet another range, or put internal Services in a subnet of their own.";
        match is_dual_stack {
            _ if size == 0 => {}
            true => {
                self.add(format!("addresses of both families in {what}"), used, size * 2, remedy)
            }
            false => self.add(format!("addresses in {what}"), used, size, remedy),
        }
    }
}

/// A NIC, whichever of its addresses is in the pool, or else an address.
fn members(pool: &Pool) -> impl Iterator<Item = azure::Name> {
    let nics =
        pool.properties.interfaces.iter().filter_map(|it| Some(it.id.parent()?.as_str().into()));
    nics.chain(
        pool.properties
            .members
            .iter()
            .filter_map(|it| Some(it.properties.address.as_deref()?.into())),
    )
}
