//! What a Service adds to the size of a plan.

use k8s_openapi::api::core::v1::Service;
use kube::ResourceExt;
use services_plan::annotation::{LISTS_OF_FLOWS, LISTS_OF_RANGES, PREFIX};

use super::limits::Limit;

/// Annotations are counted as text, since parsing them is a part of the work that is to be limited.
pub fn of(service: &Service) -> Vec<(Limit, usize)> {
    let spec = service.spec.as_ref().filter(|it| it.type_.as_deref() == Some("LoadBalancer"));
    let Some(spec) = spec.filter(|it| it.load_balancer_class.is_none()) else { return Vec::new() };
    let is_dual_stack = spec.ip_families.as_ref().is_some_and(|it| it.len() > 1)
        || spec.ip_family_policy.as_ref().is_some_and(|it| it.ends_with("DualStack"));
    let families = if is_dual_stack { 2 } else { 1 };
    let ports = families * spec.ports.as_ref().map_or(0, Vec::len);
    let mut ranges = spec.load_balancer_source_ranges.as_ref().map_or(0, Vec::len);
    let (mut tags, mut others) = (0, 0);
    for (key, text) in service.annotations() {
        let Some(name) = key.strip_prefix(PREFIX) else { continue };
        let entries = text.split([',', ' ', '\n']).filter(|it| !it.is_empty()).count();
        match name {
            _ if LISTS_OF_FLOWS.contains(&name) => tags += entries,
            _ if LISTS_OF_RANGES.contains(&name) => ranges += entries,
            _ => others += entries,
        }
    }
    vec![
        (Limit::LoadBalancers, families),
        (Limit::Ports, ports),
        (Limit::Annotations, service.annotations().len()),
        (Limit::ListEntries, ranges + tags + others),
        (Limit::PortsTimesTags, ports.saturating_mul(tags)),
        (Limit::PortsTimesRanges, ports.saturating_mul(ranges)),
    ]
}
