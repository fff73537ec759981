//! Each Service's claim for the ledger.

use azure::Kind;

use crate::advance::{Keeps, Progress};
use crate::assign::{Assignment, Intent, Target, leaves_last_applied};
use crate::diff::Finding;
use crate::input::Input;
use crate::ledger::Claim;
use crate::observe::{ObservedIp, ip_scope};
use crate::pools::Pools;
use crate::render::{Admitted, OnNodes};

/// A claim grows before the writes that need it, and shrinks only once Azure has confirmed them all.
pub fn next_claim<'a>(
    input: Input<'a>,
    service: &Assignment<'a>,
    progress: &Progress<'a>,
    pools: &Pools<'a>,
    finding: &Finding,
    on_nodes: &OnNodes,
    is_finished: bool,
) -> Option<Claim> {
    let observed = service.observed;
    let mut claim = match &service.intent {
        _ if !observed.is_claimed => return None,
        Intent::Remove if is_finished && service.blocked.is_none() => return None,
        Intent::Pause
            if observed.is_absent && is_finished && !has_orphans(input, service, pools) =>
        {
            return None;
        }
        Intent::Serve(target) if is_finished => shrunk(input, service, target, pools),
        _ => service.claim.clone(),
    };
    // An empty pool keeps the claim from shrinking, but the rules that were to deny are gone all the same.
    if let Some(target) = service.target().filter(|_| progress.keeps == Keeps::Nothing) {
        claim.denies &= claim.denies_addresses || target.desired().access.denies_others;
    }
    if finding.is_written && service.target().is_some_and(|it| leaves_last_applied(observed, it)) {
        claim.moved_from = observed.service.recorded_digest().map(String::from);
    }
    let admitted = match &on_nodes.admitted {
        Admitted::AsRecorded => {
            claim.admitted.filter(|_| service.target().is_none()).map(|(_, access)| access)
        }
        Admitted::Forgotten => None,
        Admitted::Sources(access) => Some(access.clone()),
    };
    claim.admitted = admitted.map(|access| (observed.service.present.digest.clone(), access));
    claim.resources.extend(finding.resources.iter().cloned());
    // What we take from a Service ourselves must not pass for drift later.
    let is_narrowed = finding.is_written && matches!(service.intent, Intent::Keep);
    claim.is_changing |= is_narrowed || on_nodes.loses_last_node;
    Some(claim)
}

/// The claim of a Service whose target Azure has confirmed.
fn shrunk<'a>(
    input: Input<'a>,
    service: &Assignment<'a>,
    target: &Target<'a>,
    pools: &Pools<'a>,
) -> Claim {
    let before = &service.claim;
    let mut claim = Claim {
        key: before.key.clone(),
        confirmed: Some(target.revision.digest.clone()),
        moved_from: before
            .moved_from
            .clone()
            .filter(|_| !target.is_last_applied(service.service())),
        ..service.observed.shown_claim(input)
    };
    target.claim(input, &mut claim);
    // A pool that was made for the Service is filled to the end, even if pools are pre-configured.
    let stays = |id| pools.all.get(id).is_some_and(|pool| !pool.joins.is_empty());
    claim.resources.extend(before.resources.iter().filter(|id| stays(id)).cloned());
    claim
}

/// Whether a Service that Kubernetes no longer has may have left something in Azure.
fn has_orphans(input: Input<'_>, service: &Assignment<'_>, pools: &Pools<'_>) -> bool {
    let (observed, network) = (service.observed, input.network);
    // A successor of the same name has the same tag.
    let is_its = |ip: &ObservedIp<'_>| {
        network.frontend_of(ip.resource).is_none_or(|it| it.namesake.as_ref() == Some(service.id()))
    };
    // An IP that names nobody else goes with the frontend that has it, whoever that is named for.
    let may_be_left = |id| match network.ips.get(id) {
        Some(ip) => is_its(ip) || ip.services != [service.claim.key.clone()],
        None => !input.observed.listings.contains_key(&ip_scope(id)),
    };
    observed.parts.iter().any(|it| !it.rules.is_empty() || !it.probes.is_empty())
        || observed.frontends().any(|frontend| frontend.user_besides(service.id()).is_none())
        || network.ips.tagged_with(&service.service().key).any(is_its)
        || service.claim.resources_of(Kind::PUBLIC_IP).any(may_be_left)
        || service.own_pools(input).next().is_some()
        || network.group().is_some_and(|it| it.open_ended_rules_of(service.id()).next().is_some())
        || observed.rules_known.is_err()
        || network.shows_entries().is_err()
        || (!service.claim.node_ports.is_empty() && pools.addresses.is_whole.is_err())
}
