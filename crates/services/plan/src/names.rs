//! Upstream's names. Users have them stored in Azure, so they never change.

use azure::{Kind, Name, ResourceId};
use reconcile::{Family, ServiceId};

use crate::parse::{DesiredService, Protocol, Service};
use crate::settings::Settings;

pub const SHARED_PROBE: &str = "cluster-service-shared-health-probe";
const INTERNAL_SUFFIX: &str = "-internal";
const TRIAL_SUFFIX: &str = "-trial";
pub const V6_SUFFIX: &str = "-IPv6";
/// Azure's limit on a name.
pub const LONGEST: usize = 80;
const LONGEST_STEM: usize = LONGEST - V6_SUFFIX.len();

pub fn cut(text: &str, bytes: usize) -> &str {
    &text[..text.floor_char_boundary(bytes)]
}

fn in_family(stem: &str, desired: &DesiredService, family: Family) -> Name {
    let suffix = if desired.is_dual_stack() && family == Family::V6 { V6_SUFFIX } else { "" };
    format!("{stem}{suffix}").into()
}

pub fn default_balancer(settings: &Settings) -> Name {
    settings
        .config
        .load_balancer_name
        .clone()
        .unwrap_or_else(|| settings.cluster_name.as_str().into())
}

pub fn balancer(settings: &Settings, stem: &str, internal: bool) -> ResourceId {
    let suffix = if internal { INTERNAL_SUFFIX } else { "" };
    settings.config.load_balancer_group.resource(Kind::LOAD_BALANCER, &format!("{stem}{suffix}"))
}

/// The name that a load balancer shares with its public or internal twin.
pub fn stem(balancer: &ResourceId) -> Name {
    let name = Name::from(balancer.name());
    name.without_suffix(INTERNAL_SUFFIX).map_or_else(|| name.clone(), Name::from)
}

pub fn is_internal(balancer: &ResourceId) -> bool {
    stem(balancer).len() != balancer.name().len()
}

pub fn cluster_pool(settings: &Settings, family: Family) -> Name {
    let suffix = if family == Family::V6 { V6_SUFFIX } else { "" };
    format!("{}{suffix}", settings.cluster_name).into()
}

pub fn is_cluster_pool(settings: &Settings, pool: &str) -> bool {
    let is_named = |name: &str| name.eq_ignore_ascii_case(&settings.cluster_name);
    let split = pool.split_at_checked(pool.len().saturating_sub(V6_SUFFIX.len()));
    is_named(pool)
        || split.is_some_and(|(name, end)| is_named(name) && end.eq_ignore_ascii_case(V6_SUFFIX))
}

pub fn local_pool(key: &Name, family: Family) -> Name {
    let suffix = if family == Family::V6 { V6_SUFFIX } else { "" };
    format!("{}{suffix}", key.replace('/', "-")).to_ascii_lowercase().into()
}

/// With several load balancers a Local Service has a pool of its own.
pub fn pool(
    settings: &Settings,
    service: &Service,
    desired: &DesiredService,
    family: Family,
) -> Name {
    if desired.is_local && !settings.config.balancers.is_empty() {
        local_pool(&service.key, family)
    } else {
        cluster_pool(settings, family)
    }
}

pub fn pool_id(balancer: &ResourceId, pool: &str) -> ResourceId {
    balancer.child("backendAddressPools", pool)
}

pub fn frontend_id(balancer: &ResourceId, frontend: &str) -> ResourceId {
    balancer.child("frontendIPConfigurations", frontend)
}

pub fn frontend(service: &ServiceId, desired: &DesiredService, family: Family) -> Name {
    let mut stem = desired
        .subnet
        .as_ref()
        .map_or_else(|| service.to_string(), |subnet| format!("{service}-{subnet}"));
    if stem.len() > LONGEST_STEM {
        stem = cut(&stem, LONGEST_STEM).to_owned();
        if !stem.ends_with(char::is_alphabetic) {
            stem.pop();
            stem.push('_');
        }
    }
    in_family(&stem, desired, family)
}

/// The names for a frontend whose usual one is taken. Each family has its own.
pub fn spare_frontends(service: &ServiceId, family: Family) -> impl Iterator<Item = Name> {
    let numbers = (2 + family as usize..).step_by(Family::BOTH.len());
    numbers.map(move |number| format!("{service}-{number}").into())
}

pub fn is_spare_frontend(service: &ServiceId, name: &Name) -> bool {
    let number = name.get(service.as_str().len()..).and_then(|rest| rest.strip_prefix('-'));
    name.has_prefix(service.as_str()) && number.is_some_and(|number| number.parse::<u32>().is_ok())
}

/// The names for a public IP that stands in while the one called `name` moves or is replaced.
pub fn trial_ips(name: &str, family: Family) -> impl Iterator<Item = String> {
    let stem = cut(name, LONGEST - TRIAL_SUFFIX.len() - 2);
    (1 + family as usize..)
        .step_by(Family::BOTH.len())
        .map(move |n| format!("{stem}{TRIAL_SUFFIX}{n}"))
}

pub fn is_trial_ip(name: &str) -> bool {
    name.trim_end_matches(|it: char| it.is_ascii_digit()).ends_with(TRIAL_SUFFIX)
}

pub fn rule(
    service: &ServiceId,
    desired: &DesiredService,
    protocol: Protocol,
    port: u16,
    family: Family,
) -> Name {
    let tail = format!("{}-{port}", protocol.in_names());
    let stem = match &desired.subnet {
        None => format!("{service}-{tail}"),
        Some(subnet) => {
            let room =
                LONGEST_STEM.saturating_sub(service.as_str().len() + tail.len() + "--".len());
            format!("{service}-{}-{tail}", cut(subnet, room))
        }
    };
    in_family(&stem, desired, family)
}

pub fn public_ip(
    settings: &Settings,
    service: &ServiceId,
    desired: &DesiredService,
    prefix: Option<&ResourceId>,
    family: Family,
) -> Name {
    let prefix = prefix.map(|prefix| format!("-{}", prefix.name())).unwrap_or_default();
    in_family(
        cut(&format!("{}-{service}{prefix}", settings.cluster_name), LONGEST_STEM),
        desired,
        family,
    )
}

/// The names that the public IP called `usual` may have instead. A Service that began with IPv6 has
/// used the plain name for that family, and one that began with both has a suffix on it.
pub fn other_public_ips(usual: &Name, family: Family) -> [String; 2] {
    let stem = usual.without_suffix(V6_SUFFIX).unwrap_or(usual);
    [stem.to_owned(), format!("{stem}-{family}")]
}
