//! What an ARM path refers to. Its API version, its buckets and its metric labels follow from that.

use azure::Config;
use azure::config::Cloud;

/// All in lower case.
#[derive(Clone, Debug, Default)]
pub struct Target {
    pub subscription: String,
    pub group: String,
    /// Without `microsoft.`; empty for a subscription or a resource group.
    pub provider: String,
    /// The collections below the provider: `virtualmachinescalesets/virtualmachines`.
    pub types: String,
    /// The path down to its last name: the resource itself, or the one that is listed or acted on.
    pub resource: String,
    /// Whether a collection or an action follows the last name.
    pub open_ended: bool,
}

impl Target {
    pub fn of(path: &str) -> Self {
        let path = path.to_ascii_lowercase();
        // An endpoint may have a path of its own in front.
        let path = &path[path.find("/subscriptions/").unwrap_or(0)..];
        let segments: Vec<&str> = path.trim_matches('/').split('/').collect();
        let mut target = Self::default();
        let mut types = Vec::new();
        for pair in segments.chunks(2) {
            match (pair, target.provider.is_empty()) {
                (["subscriptions", name], true) => target.subscription = (*name).to_owned(),
                (["resourcegroups", name], true) => target.group = (*name).to_owned(),
                (["providers", name], true) => {
                    target.provider = name.trim_start_matches("microsoft.").to_owned();
                }
                _ => types.extend(pair.first().copied()),
            }
        }
        target.types = types.join("/");
        target.open_ended = segments.len() % 2 == 1;
        target.resource = segments[..segments.len() / 2 * 2].join("/");
        target
    }

    pub fn type_list(&self) -> Vec<&str> {
        self.types.split('/').filter(|name| !name.is_empty()).collect()
    }

    /// `None` for a type that Lazuli has no use for.
    pub fn api_version(&self, cloud: Dialect) -> Option<&'static str> {
        let (azure, stack) = match (self.provider.as_str(), self.type_list().as_slice()) {
            ("" | "resources", _) | (_, []) => ("2021-04-01", None),
            ("network", ["loadbalancers", "backendaddresspools"])
            | ("network", ["routetables", "routes"] | ["publicipprefixes"]) => ("2025-05-01", None),
            ("network", ["privatelinkservices", ..]) => ("2025-05-01", Some("2019-03-01")),
            ("network", _) => ("2025-05-01", Some("2018-11-01")),
            _ if self.is_scale_set_network() => ("2018-10-01", None),
            ("compute", ["virtualmachines", ..]) => ("2025-04-01", Some("2017-12-01")),
            ("compute", ["disks" | "snapshots", ..]) => ("2025-01-02", Some("2019-03-01")),
            ("compute", ["skus"]) => ("2021-07-01", None),
            ("compute", _) => ("2025-04-01", Some("2019-07-01")),
            ("storage", _) if cloud == Dialect::China => ("2023-05-01", None),
            ("storage", _) => ("2025-01-01", Some("2018-02-01")),
            ("containerservice", _) => ("2025-02-01", None),
            _ => return None,
        };
        Some(stack.filter(|_| cloud == Dialect::Stack).unwrap_or(azure))
    }

    /// NICs and public IPs under a uniform scale set, which have a Compute path and Network's API.
    pub fn is_scale_set_network(&self) -> bool {
        self.provider == "compute"
            && self.types.split('/').any(|t| matches!(t, "networkinterfaces" | "publicipaddresses"))
    }
}

/// Which table of API versions applies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    Azure,
    China,
    Stack,
}

impl Dialect {
    pub fn of(config: &Config) -> Self {
        match config.cloud {
            _ if config.azure_stack => Self::Stack,
            Cloud::China => Self::China,
            _ => Self::Azure,
        }
    }
}
