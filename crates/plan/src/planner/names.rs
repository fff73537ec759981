//! Upstream's names. Users have them stored in Azure, so they never change.

use azure::{Kind, Name, ResourceId};

use super::Settings;
use crate::service::{Protocol, Spec};
use crate::{Family, Service, ServiceId};

pub const SHARED_PROBE: &str = "cluster-service-shared-health-probe";
const INTERNAL_SUFFIX: &str = "-internal";
pub const V6_SUFFIX: &str = "-IPv6";
/// Azure's limit on a name.
pub const LONGEST: usize = 80;
const LONGEST_STEM: usize = LONGEST - V6_SUFFIX.len();

pub fn cut(text: &str, bytes: usize) -> &str {
    &text[..text.floor_char_boundary(bytes)]
}

fn in_family(stem: &str, spec: &Spec, family: Family) -> Name {
    let suffix = if spec.is_dual_stack() && family == Family::V6 { V6_SUFFIX } else { "" };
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

pub fn local_pool(service: &Service, family: Family) -> Name {
    let suffix = if family == Family::V6 { V6_SUFFIX } else { "" };
    format!("{}{suffix}", service.key.replace('/', "-")).to_ascii_lowercase().into()
}

pub fn pool_id(balancer: &ResourceId, pool: &str) -> ResourceId {
    balancer.child("backendAddressPools", pool)
}

pub fn frontend_id(balancer: &ResourceId, frontend: &str) -> ResourceId {
    balancer.child("frontendIPConfigurations", frontend)
}

pub fn frontend(service: &ServiceId, spec: &Spec, family: Family) -> Name {
    let mut stem = spec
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
    in_family(&stem, spec, family)
}

pub fn rule(
    service: &ServiceId,
    spec: &Spec,
    protocol: Protocol,
    port: u16,
    family: Family,
) -> Name {
    let tail = format!("{}-{port}", protocol.in_names());
    let stem = match &spec.subnet {
        None => format!("{service}-{tail}"),
        Some(subnet) => {
            let room =
                LONGEST_STEM.saturating_sub(service.as_str().len() + tail.len() + "--".len());
            format!("{service}-{}-{tail}", cut(subnet, room))
        }
    };
    in_family(&stem, spec, family)
}

pub fn public_ip(
    settings: &Settings,
    service: &ServiceId,
    spec: &Spec,
    prefix: Option<&ResourceId>,
    family: Family,
) -> Name {
    let prefix = prefix.map(|prefix| format!("-{}", prefix.name())).unwrap_or_default();
    in_family(
        cut(&format!("{}-{service}{prefix}", settings.cluster_name), LONGEST_STEM),
        spec,
        family,
    )
}
