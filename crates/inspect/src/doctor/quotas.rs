//! How much is left of the subscription's quotas in the cluster's region.

use serde::Deserialize;

use super::limits::WARN_FROM_PERCENT;
use super::{Check, Finding, Level};

#[derive(Clone, Copy, PartialEq)]
pub enum Provider {
    Network,
    Compute,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Usage {
    name: UsageName,
    current_value: u64,
    /// Negative for none.
    limit: i64,
}

#[derive(Deserialize)]
struct UsageName {
    value: String,
}

impl Provider {
    pub const BOTH: [Self; 2] = [Self::Network, Self::Compute];

    pub fn name(self) -> &'static str {
        match self {
            Self::Network => "Microsoft.Network",
            Self::Compute => "Microsoft.Compute",
        }
    }

    pub fn action(self) -> String {
        format!("{}/locations/usages/read", self.name())
    }

    /// Whether a cluster draws on the quota. Some others, such as a region's one Network Watcher, are always full.
    fn matters(self, usage: &Usage) -> bool {
        let endings: &[_] = match self {
            Self::Network => {
                &["publicipaddresses", "loadbalancers", "privatelinkservices", "networkinterfaces"]
            }
            Self::Compute => {
                &["cores", "family", "virtualmachines", "virtualmachinescalesets", "diskcount"]
            }
        };
        let name = usage.name.value.to_ascii_lowercase();
        usage.limit > 0 && endings.iter().any(|ending| name.ends_with(ending))
    }
}

impl Usage {
    fn percent(&self) -> u64 {
        self.current_value.saturating_mul(100) / self.limit.unsigned_abs().max(1)
    }

    fn describe(&self, provider: Provider) -> String {
        format!(
            "{} of {} {} of {}",
            self.current_value,
            self.limit,
            self.name.value,
            provider.name()
        )
    }
}

/// A provider has no list if the identity may not read it.
pub fn judge(lists: Vec<(Provider, Option<arm::Result<Vec<Usage>>>)>) -> Vec<Finding> {
    let (mut findings, mut usages, mut lacking) = (Vec::new(), Vec::new(), Vec::new());
    for (provider, list) in lists {
        match list {
            None => lacking.push(provider.action()),
            Some(Err(error)) => findings.push(Check::Quotas.interrupted(error.to_string())),
            Some(Ok(list)) => {
                usages.extend(
                    list.into_iter().filter(|it| provider.matters(it)).map(|it| (provider, it)),
                );
            }
        }
    }
    for (provider, usage) in
        usages.iter().filter(|(_, it)| it.percent() >= WARN_FROM_PERCENT as u64)
    {
        // A cluster of a fixed size can live with a full quota of cores, and another team may own that family.
        let is_blocking = usage.percent() >= 100 && *provider == Provider::Network;
        let level = if is_blocking { Level::Problem } else { Level::Warning };
        let remedy =
            "Delete what is no longer used, or ask Azure for more under Quotas in the portal.";
        findings.push(Check::Quotas.finds(level, usage.describe(*provider), remedy));
    }
    if !lacking.is_empty() {
        let remedy =
            format!("Grant {} on the subscription, to have this checked.", lacking.join(" and "));
        findings.push(Check::Quotas.finds(
            Level::Skipped,
            "the identity may not list them",
            remedy,
        ));
    }
    let fullest = usages.iter().rev().max_by_key(|(_, it)| it.percent());
    let nearest =
        fullest.map(|(provider, it)| format!("the nearest is {}", it.describe(*provider)));
    Check::Quotas.or_ok(findings, nearest.unwrap_or("Azure lists none".into()))
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn only_quotas_that_a_cluster_draws_on_count() {
        let usage = |(name, used, limit): (&str, u64, i64)| {
            from_value(json!({"name": {"value": name}, "currentValue": used, "limit": limit}))
                .unwrap()
        };
        let network = [
            ("NetworkWatchers", 1, 1),
            ("LoadBalancers", 5, -1),
            ("IPv4StandardSkuPublicIpAddresses", 10, 10),
        ];
        let compute =
            [("standardNCFamily", 0, 0), ("cores", 79, 100), ("standardDSv3Family", 8, 8)];
        let findings = judge(vec![
            (Provider::Network, Some(Ok(network.map(usage).into()))),
            (Provider::Compute, Some(Ok(compute.map(usage).into()))),
        ]);
        assert_eq!(
            findings.iter().map(|it| (it.level, it.text.as_str())).collect::<Vec<_>>(),
            [
                (Level::Problem, "10 of 10 IPv4StandardSkuPublicIpAddresses of Microsoft.Network"),
                (Level::Warning, "8 of 8 standardDSv3Family of Microsoft.Compute"),
            ]
        );
    }
}
