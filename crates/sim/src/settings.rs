//! What a user of the simulator can set.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::Size;

/// How the simulated Azure behaves. The defaults are instant operations with Azure's own throttling and limits.
#[derive(Clone, Debug)]
pub struct Settings {
    /// How long each long-running operation takes.
    pub write_duration: Duration,
    /// Exceptions to `write_duration`, by the last part of the resource type, such as `loadBalancers`.
    pub durations: BTreeMap<String, Duration>,
    /// The `Retry-After` sent with a running operation, rounded up to whole seconds.
    pub retry_after: Option<Duration>,
    /// Whether Azure's request buckets apply.
    pub throttle: bool,
    /// Without `throttle`, the calls that ARM's headers say are left, as in a subscription with larger buckets.
    pub reported_room: Option<u32>,
    /// Whether a write cancels the operation that is running on its resource, instead of being refused.
    pub supersede: bool,
    /// Whether a machine that joins or leaves a backend pool moves the load balancer's ETag.
    pub members_move_etag: bool,
    /// The tags that a modify policy adds or rewrites on every PUT and PATCH of a top-level resource.
    pub policy_tags: BTreeMap<String, String>,
    /// The tags without which a policy denies the write of a top-level resource.
    pub required_tags: Vec<String>,
    /// The only sizes with which a policy admits the write of a VM. With `None` there is no such policy.
    pub allowed_sizes: Option<Vec<String>>,
    /// Whether Network also honours the conditions that it is not known to.
    pub honours_all_conditions: bool,
    /// Whether a data disk on a VM of a flexible scale set defaults to `deleteOption: Delete`.
    pub flexible_sets_delete_disks: bool,
    /// Whether a PUT that lists some of a pool's NIC members must list all.
    pub refuses_partial_nic_lists: bool,
    /// Whether a machine keeps default outbound access in a public Standard pool that no rule translates for.
    pub public_pools_keep_default_outbound: bool,
    /// Whether a pool lists its NIC members in `loadBalancerBackendAddresses` too.
    pub lists_nics_twice: bool,
    /// How long `migrateToIpBased` keeps the load balancer busy and the caller waiting.
    pub migration_duration: Duration,
    pub migration_leftovers: Leftovers,
    /// The most items on one page of a list.
    pub page_size: usize,
    pub token_lifetime: Duration,
    /// The only client secret accepted. With `None`, any is.
    pub client_secret: Option<String>,
    /// The availability zones of every region.
    pub zones: Vec<String>,
    /// The machine sizes that the SKU API lists. A machine of another size has no limit on its disks.
    pub sizes: Vec<Size>,
    /// Sizes whose new machines are accepted and then fail with `AllocationFailed`.
    pub sold_out_sizes: Vec<String>,
    /// Sizes whose new machines are refused with `SkuNotAvailable`.
    pub restricted_sizes: Vec<String>,
    pub limits: Limits,
}

impl Settings {
    pub(crate) fn accepts_secret(&self, secret: &str) -> bool {
        self.client_secret.as_ref().is_none_or(|right| right == secret)
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            write_duration: Duration::ZERO,
            durations: BTreeMap::new(),
            retry_after: None,
            throttle: true,
            reported_room: None,
            supersede: false,
            members_move_etag: false,
            policy_tags: BTreeMap::new(),
            required_tags: Vec::new(),
            allowed_sizes: None,
            honours_all_conditions: true,
            flexible_sets_delete_disks: true,
            refuses_partial_nic_lists: true,
            public_pools_keep_default_outbound: false,
            lists_nics_twice: true,
            migration_duration: Duration::ZERO,
            migration_leftovers: Leftovers::None,
            page_size: 1000,
            token_lifetime: Duration::from_secs(3600),
            client_secret: None,
            zones: ["1", "2", "3"].map(String::from).into(),
            sizes: Size::usual(),
            sold_out_sizes: Vec::new(),
            restricted_sizes: Vec::new(),
            limits: Limits::default(),
        }
    }
}

impl Settings {
    /// How long an operation on a resource of this type takes.
    pub fn duration_of(&self, type_name: &str) -> Duration {
        let exception =
            self.durations.iter().find(|(name, _)| name.eq_ignore_ascii_case(type_name));
        exception.map_or(self.write_duration, |(_, duration)| *duration)
    }
}

/// What `migrateToIpBased` leaves of the scale sets in a pool. Only the address members take traffic afterwards.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Leftovers {
    None,
    /// Models and instances still name the pool, which lists the instances in `backendIPConfigurations`.
    Listed,
    /// Models and instances still name the pool, which does not show it.
    Unlisted,
}

/// Azure's limits and quotas. Each is the largest count that is still accepted.
#[derive(Clone, Debug)]
pub struct Limits {
    pub frontends: usize,
    pub rules: usize,
    pub basic_frontends: usize,
    pub basic_rules: usize,
    pub outbound_rules: usize,
    /// Load-balancing rules that reach one NIC, over all its pools.
    pub rules_per_nic: usize,
    pub rule_idle_minutes: i64,
    pub pool_members: usize,
    pub basic_pool_members: usize,
    /// Pool members times rules, for one frontend.
    pub backends_per_frontend: usize,
    /// Pool members times rules, for one load balancer.
    pub backends_per_load_balancer: usize,
    pub security_rules: usize,
    /// Source prefixes in one security group, and likewise destination prefixes.
    pub security_prefixes: usize,
    pub routes: usize,
    /// Public IPs in one subscription.
    pub public_ips: usize,
    pub scale_set_instances: usize,
    /// Machines in one subscription, standing in for the core quota.
    pub machines: usize,
    /// Deployments in one group's history.
    pub deployments: usize,
    pub tags: usize,
    pub request_bytes: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            frontends: 600,
            rules: 1500,
            basic_frontends: 200,
            basic_rules: 250,
            outbound_rules: 600,
            rules_per_nic: 300,
            rule_idle_minutes: 100,
            pool_members: 5000,
            basic_pool_members: 300,
            backends_per_frontend: 10_000,
            backends_per_load_balancer: 500_000,
            security_rules: 1000,
            security_prefixes: 4000,
            routes: 400,
            public_ips: 1000,
            scale_set_instances: 1000,
            machines: 25_000,
            deployments: 800,
            tags: 50,
            request_bytes: 4_194_304,
        }
    }
}
