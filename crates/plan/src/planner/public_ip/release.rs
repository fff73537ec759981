//! Letting go of managed public IPs.

use azure::Name;
use azure::model::{PublicIp, State};
use foldhash::HashMap;

use super::{all_known, bound_services, is_pinned, outside_holder, scope_of};
use crate::observed::{Setback, Step};
use crate::planner::case::Case;
use crate::planner::frontend::Anchor;
use crate::planner::{Round, names};
use crate::tags::{DNS_HOLDER, SERVICES};
use crate::{Action, Write};

/// Takes Services off the managed IPs that they no longer use, and deletes an IP with its last one.
/// It runs after the load balancers and the security group, so an address is closed before it goes.
pub(in crate::planner) fn release<'a>(round: &Round<'a>, cases: &[Case<'a>]) {
    let finished: HashMap<&Name, &Case<'a>> = cases
        .iter()
        .filter(|case| case.is_clear() && !case.is_kept())
        .map(|case| (&case.service.key, case))
        .collect();
    for ip in all_known(round) {
        let mut leaving = Vec::new();
        let mut staying = bound_services(round, ip);
        staying.retain(|key| {
            let is_done =
                |case: &&&Case<'a>| !case.target().is_some_and(|target| target.uses_ip(&ip.id));
            let case = finished
                .get(key)
                .filter(is_done)
                // Removing an orphan must not cost a living Service the address that it asks for.
                .filter(|case| {
                    round.cluster.services.contains_key(case.id()) || !is_pinned(round, ip)
                })
                .filter(|case| case.pass(case.may_change(round, &ip.id)).is_some());
            leaving.extend(case.copied());
            case.is_none()
        });
        if leaving.is_empty() {
            continue;
        }
        match let_go(round, ip, &leaving, &staying) {
            Ok(Some(write)) => round.write(write, leaving),
            Ok(None) => {}
            Err(setback) => leaving.iter().for_each(|case| case.set_back(setback.clone())),
        }
    }
}

fn let_go(
    round: &Round<'_>,
    ip: &PublicIp,
    leaving: &[&Case<'_>],
    staying: &[Name],
) -> Step<Option<Write>> {
    let scope = scope_of(&ip.id);
    round.view.at_rest(&scope, &ip.id, State::of(&ip.properties.state))?;
    if round.is_written(&ip.id) {
        return Err(Setback::Wait(format!("another Service is changing public IP {}", ip.name)));
    }
    if !staying.is_empty() {
        let mut draft = ip.clone();
        let tags = draft.tags.get_or_insert_default();
        SERVICES.set(tags, &staying.iter().map(Name::as_str).collect::<Vec<_>>().join(","));
        if DNS_HOLDER
            .on(ip)
            .is_some_and(|holder| leaving.iter().any(|case| case.service.key == holder))
        {
            DNS_HOLDER.remove(tags);
        }
        return Ok(Some(Write::put(scope, &draft, true)));
    }
    let frontend = Anchor::Ip(ip.id.clone())
        .holder(round)
        .map(|(host, seat)| names::frontend_id(host.id(), &seat.frontend.name));
    let Some(holder) = frontend.as_ref().or_else(|| outside_holder(round, ip)) else {
        return Ok(Some(Write::new(scope, &ip.id, &ip.etag, Action::Delete)));
    };
    round.view.confirm(&scope, ip.id.as_str())?;
    for case in leaving {
        case.warn(
            "DeletePublicIPAddress",
            format!("public IP {} stays, since {} has it", ip.name, holder.short()),
        );
    }
    Ok(None)
}
