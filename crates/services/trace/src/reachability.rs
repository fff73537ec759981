//! Whether anything in Azure keeps a Service's clients from its Nodes.

use azure::Config;
use reconcile::Family;
use services_plan::{Listening, Outcome, Plan, Report};

use crate::network::Network;
use crate::path::Tracer;
use crate::step::{Cause, Path};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unreachable {
    /// One of [`Unreachable::REASONS`].
    pub reason: &'static str,
    pub message: String,
}

impl Unreachable {
    /// Where several hold, the first is told. A rule that denies everything also denies the probes.
    pub const REASONS: [&str; 3] = ["SecurityRuleBlocks", "EmptyPool", "ProbeCannotSucceed"];
}

/// Fails with the cause, if one is certain for some port of the Service.
pub fn reachability(
    config: &Config,
    network: &Network<'_>,
    (plan, report): (&Plan, &Report),
    service: &Listening,
) -> Result<(), Unreachable> {
    let has_family =
        |family: &Family| service.addresses.iter().any(|it| Family::of(*it) == *family);
    // A load balancer lists a machine that has just joined only once it has been read again.
    let is_settled = matches!(report.outcome, Outcome::Ready(_)) && report.drift.is_empty();
    let is_doubtful = |cause: &Cause| match cause {
        Cause::EmptyPool(Some(pool)) => is_settled || plan.knows_members_of(pool),
        // An owner who keeps the rules may keep them in a group that was not read.
        Cause::Denied { rule, .. } => service.has_own_rules && !rule.is_foreign(),
        _ => false,
    };
    let mut found = Vec::new();
    for family in Family::BOTH.into_iter().filter(has_family) {
        for &port in &service.ports {
            let path = Tracer::new(config, network, service, None, family, port).to_the_nodes();
            let causes = path.steps.iter().filter_map(|it| Some((it.cause.as_ref()?, &it.remedy)));
            let causes = causes.filter(|(cause, _)| !is_doubtful(cause));
            found.extend(causes.map(|(cause, remedy)| describe(&path, cause, remedy.as_deref())));
        }
    }
    let rank = |it: &Unreachable| Unreachable::REASONS.iter().position(|known| *known == it.reason);
    found.into_iter().min_by_key(rank).map_or(Ok(()), Err)
}

/// The message names no member and no count, or each change of the Nodes would be a write.
fn describe(path: &Path, cause: &Cause, remedy: Option<&str>) -> Unreachable {
    let [blocks, empty, probe] = Unreachable::REASONS;
    let (reason, what) = match cause {
        Cause::Denied { rule, clients, is_everywhere } => {
            let place = if *is_everywhere { "" } else { " on some of the Nodes" };
            (blocks, format!("{rule} denies {clients}{place}"))
        }
        Cause::NoValidSource => (blocks, crate::admission::NO_SOURCE.into()),
        Cause::EmptyPool(Some(pool)) => (empty, format!("the pool {} is empty", pool.name())),
        Cause::EmptyPool(None) => (empty, "the load balancer's rule has no pool".into()),
        Cause::ProbeDenied { rule, port } => {
            (probe, format!("{rule} denies the health probe on port {port}"))
        }
    };
    let remedy = remedy.map(|it| format!(" {it}")).unwrap_or_default();
    Unreachable { reason, message: format!("{path}: {what}.{remedy}") }
}
