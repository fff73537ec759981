//! Lint: a last look at each write, by code that uses no stage but the parsed Services.
//!
//! It compares the JSON that would be sent with what was read. A fault in a stage then costs a
//! withheld write and a Warning, and not an open port or someone else's rule.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use azure::model::{LoadBalancer, PublicIp, Rule, RuleProperties, SecurityGroup, SecurityRule};
use azure::{Model, Resource};
use ipnet::IpNet;
use reconcile::{Action, Family, Observed, ServiceId, Write};
use serde::Deserialize;
use serde_json::Value;

use crate::cluster::Cluster;

const OUR_RULES: &str = "k8s-azure-lb";
/// The health probes may reach any denied port, also that of a Service which is gone.
const PROBES: &str = "AzureLoadBalancer";
const OUR_PROBE: &str = "cluster-service-shared-health-probe";

type Verdict = Result<(), String>;

/// Why the write must not be sent, if it must not.
pub fn lint(write: &Write, cluster: &Cluster, observed: &Observed) -> Verdict {
    let before = observed.listings.get(&write.effect.scope).and_then(|it| it.get(&write.resource));
    let body = match &write.action {
        _ if write.target != write.resource => return Ok(()),
        Action::Put(body) => body,
        Action::Delete => &Value::Null,
        Action::Post(..) => return Ok(()),
    };
    let linter = Linter { write, cluster, observed };
    match before {
        Some(Resource::LoadBalancer(before)) => linter.balancer(before, body),
        Some(Resource::SecurityGroup(before)) => linter.security_group(before, body),
        Some(Resource::PublicIp(before)) if body.is_null() => linter.deleted_ip(before),
        _ => Ok(()),
    }
}

struct Linter<'a> {
    write: &'a Write,
    cluster: &'a Cluster,
    observed: &'a Observed,
}

/// The children in one array of a body, by name.
fn children<'v>(body: &'v Value, array: &str) -> Result<BTreeMap<String, &'v Value>, String> {
    let mut all = BTreeMap::new();
    for child in body["properties"][array].as_array().into_iter().flatten() {
        let name = child["name"].as_str().unwrap_or_default().to_ascii_lowercase();
        if all.insert(name, child).is_some() {
            return Err(format!("it has {} twice", child["name"]));
        }
    }
    Ok(all)
}

impl Linter<'_> {
    fn involves(&self, service: &ServiceId) -> bool {
        self.write.effect.services.contains(service)
            || self.write.effect.awaited_by.contains(service)
    }

    fn balancer(&self, before: &LoadBalancer, body: &Value) -> Verdict {
        let all = &before.properties;
        let arrays: [(_, Vec<_>); 3] = [
            ("loadBalancingRules", all.rules.iter().map(|it| &it.name).collect()),
            ("probes", all.probes.iter().map(|it| &it.name).collect()),
            ("frontendIPConfigurations", all.frontends.iter().map(|it| &it.name).collect()),
        ];
        for (array, names) in arrays {
            let after = children(body, array)?;
            for name in names.into_iter().filter(|it| !after.contains_key(&it.to_ascii_lowercase()))
            {
                // A shared frontend keeps the name of its first Service, and a probe may outlast the rule that used it.
                let may_go = match ServiceId::in_name(name) {
                    Some(owner) => array != "loadBalancingRules" || self.involves(&owner),
                    None => name == OUR_PROBE,
                };
                if !may_go {
                    return Err(format!("it would remove {name}, which no Service in it owns"));
                }
            }
        }
        let after: Vec<_> = children(body, "frontendIPConfigurations")?
            .into_values()
            .map(|it| &it["properties"])
            .collect();
        let kept = |pointer| -> BTreeSet<_> {
            after
                .iter()
                .filter_map(|it| Some(it.pointer(pointer)?.as_str()?.to_ascii_lowercase()))
                .collect()
        };
        let (private, ips) = (kept("/privateIPAddress"), kept("/publicIPAddress/id"));
        for frontend in all.frontends.iter().map(|it| &it.properties) {
            let address = match &frontend.public_ip {
                Some(link) if ips.contains(&link.id.as_str().to_ascii_lowercase()) => None,
                Some(link) => self
                    .all::<PublicIp>()
                    .find(|ip| ip.id == link.id && (!is_tagged(ip) || is_dynamic(ip)))
                    .and_then(|it| it.properties.address()),
                None => frontend.private_address().filter(|it| !private.contains(&it.to_string())),
            };
            address.map_or(Ok(()), |address| self.is_closed(address))?;
        }
        Ok(())
    }

    fn deleted_ip(&self, ip: &PublicIp) -> Verdict {
        if !is_tagged(ip) {
            return Err("it has no tag that makes it the cluster's".into());
        }
        ip.properties.address().map_or(Ok(()), |address| self.is_closed(address))
    }

    fn is_closed(&self, address: IpAddr) -> Verdict {
        let mut rules = self.all::<SecurityGroup>().flat_map(|group| group.properties.rules.iter());
        match rules.find(|it| is_ours(it) && !it.properties.denies() && lists(it, address)) {
            Some(rule) => Err(format!("it would release {address} while {} opens it", rule.name)),
            None => Ok(()),
        }
    }

    fn security_group(&self, before: &SecurityGroup, body: &Value) -> Verdict {
        children(body, "securityRules")?;
        let after = SecurityGroup::deserialize(body).map_err(|error| error.to_string())?;
        let (before, after) = (&before.properties.rules, &after.properties.rules);
        let is_in_tree = |it: &SecurityRule| {
            it.name.starts_with("shared-") || ServiceId::in_name(&it.name).is_some()
        };
        if let Some(lost) =
            before.iter().find(|it| !is_ours(it) && !is_in_tree(it) && !after.contains(it))
        {
            return Err(format!("it would change {}, which is not the cluster's", lost.name));
        }
        let mut places = BTreeSet::new();
        let is_repeat = |it: &&SecurityRule| {
            it.properties.priority.is_some()
                && !places.insert((it.properties.direction.clone(), it.properties.priority))
        };
        if let Some(second) = after.iter().find(is_repeat) {
            return Err(format!("{} would repeat a priority", second.name));
        }
        self.keeps_denials(before, after)?;
        after
            .iter()
            .filter(|it| !it.properties.denies() && !before.contains(it))
            .try_for_each(|it| self.is_asked_for(it, before))
    }

    /// A private frontend stays denied at each port where a Service that denies other sources has a rule.
    /// Without the denial, Azure's default rules admit the whole virtual network.
    fn keeps_denials(&self, before: &[SecurityRule], after: &[SecurityRule]) -> Verdict {
        let is_denial = |it: &&SecurityRule| is_ours(it) && it.properties.denies();
        let changed: Vec<_> =
            before.iter().filter(is_denial).filter(|it| !after.contains(it)).collect();
        for all in self.all::<LoadBalancer>().filter(|_| !changed.is_empty()) {
            for Rule { name, properties: rule, .. } in all.properties.rules.iter() {
                let owner = ServiceId::in_name(name).and_then(|id| self.cluster.services.get(&id));
                let must_deny = rule.floating_ip == Some(true)
                    && owner.is_some_and(|it| it.asked().access.denies_others);
                let frontend = all.properties.frontend(rule.frontend_name()).filter(|_| must_deny);
                let Some(address) = frontend.and_then(|it| it.properties.private_address()) else {
                    continue;
                };
                let denies = |it: &SecurityRule| is_for_port_of(it, rule) && lists(it, address);
                if changed.iter().any(|it| denies(it))
                    && !after.iter().filter(is_denial).any(denies)
                {
                    return Err(format!(
                        "{address} would no longer be denied while {name} takes traffic there"
                    ));
                }
            }
        }
        Ok(())
    }

    /// Each address of an allow rule was open to those sources before, or a Service in the write admits them.
    fn is_asked_for(&self, rule: &SecurityRule, before: &[SecurityRule]) -> Verdict {
        let sources = || rule.properties.all_sources();
        let admits = |family| {
            let mut services = self.cluster.services.values().filter(|it| self.involves(&it.id));
            sources().all(|source| source == PROBES)
                || services
                    .any(|it| sources().all(|source| it.asked().access.admits(source, family)))
        };
        let is_admitted = Family::BOTH.map(admits);
        let alike = before.iter().filter(|it| {
            it.name == rule.name
                || (!it.properties.denies() && it.properties.all_sources().eq(sources()))
        });
        let alike: Vec<_> = alike.collect();
        let addresses =
            rule.properties.all_destinations().filter_map(|it| it.parse::<IpAddr>().ok());
        let mut unasked = addresses.filter(|it| !is_admitted[usize::from(it.is_ipv6())]);
        match unasked.find(|address| !alike.iter().any(|it| lists(it, *address))) {
            Some(address) => Err(format!(
                "{} would open {address} to sources that no Service in it admits",
                rule.name
            )),
            None => Ok(()),
        }
    }

    fn all<T: Model + 'static>(&self) -> impl Iterator<Item = &T> {
        let lists = self.observed.listings.iter().filter(|(scope, _)| !scope.holds_machines());
        lists.flat_map(|(_, listing)| listing.values().filter_map(T::within))
    }
}

fn is_tagged(ip: &PublicIp) -> bool {
    ip.tag("k8s-azure-service").or(ip.tag("service")).is_some_and(|services| services.contains('/'))
}

fn is_dynamic(ip: &PublicIp) -> bool {
    ip.properties.allocation.as_ref().is_some_and(|it| it == "Dynamic")
}

fn is_ours(rule: &SecurityRule) -> bool {
    rule.name.starts_with(OUR_RULES)
        && rule.properties.priority.is_some_and(|it| (500..=4096).contains(&it))
}

fn is_for_port_of(entry: &SecurityRule, rule: &RuleProperties) -> bool {
    let (it, port) = (&entry.properties, rule.backend_port.unwrap_or_default().to_string());
    (it.protocol == "*" || it.protocol == rule.protocol)
        && it.all_ports().any(|it| it == "*" || it == port)
}

fn lists(rule: &SecurityRule, address: IpAddr) -> bool {
    let is_compact = rule.name.contains("_compact_");
    let has = |it: &str| {
        it.parse() == Ok(address)
            || (is_compact && it.parse::<IpNet>().is_ok_and(|it| it.contains(&address)))
    };
    rule.properties.all_destinations().any(has)
}
