//! One write for each public IP, with what all of its Services ask of it.

use std::borrow::Cow;
use std::collections::BTreeMap;

use azure::config::Sku;
use azure::model::{Link, PublicIp, State, Tags};
use azure::{Name, ResourceId};
use reconcile::{Action, Blocked, Family, Step, Write, new_resource};

use super::findings::{Changed, Differ, Subject};
use crate::assign::{Assignment, Target, TargetIp, set_dns_label, zones};
use crate::names;
use crate::observe::{ObservedIp, ip_scope};
use crate::render::RenderedIp;
use crate::tags::{CLUSTER, DNS_HOLDER, Marker, SERVICES};

pub fn diff<'a>(differ: &mut Differ<'_, 'a>, rendered: &BTreeMap<&'a ResourceId, RenderedIp<'a>>) {
    for (id, ip) in rendered {
        diff_one(differ, id, ip);
    }
    // A Failed IP on a frontend blocks every write to that load balancer, whatever its own Service's state.
    let failed = differ.input.network.ips.all.iter().filter(|ip| ip.state() == State::Failed);
    for ip in failed.filter(|ip| !rendered.contains_key(ip.id())) {
        let frontend = differ.input.network.frontend_of(ip.resource).and_then(|it| it.address);
        if frontend.is_some_and(|address| {
            differ.services.iter().any(|it| it.claim.addresses.contains(&address))
        }) {
            diff_one(differ, ip.id(), &RenderedIp::default());
        }
    }
}

fn diff_one<'a>(differ: &mut Differ<'_, 'a>, id: &'a ResourceId, rendered: &RenderedIp<'a>) {
    let (input, services) = (differ.input, differ.services);
    let observed =
        rendered.users.first().map_or_else(|| input.network.ips.get(id), |(.., ip)| ip.observed);
    let mut body = match (observed, rendered.users.first()) {
        (Some(ip), _) => Cow::Borrowed(&**ip.resource),
        (None, Some(&(service, target, ip))) => {
            let new = new_ip(differ, target, ip);
            let Some(new) = differ.pass(service, new) else { return };
            Cow::Owned(new)
        }
        (None, None) => return,
    };
    let state = State::of(&body.properties.state);
    let mut changed = Changed::new();
    for &(service, _, ip) in &rendered.users {
        // Judged by what Azure has, since a neighbour's change may have put it right already.
        let differs = !ip.is_complete;
        if (differs || state == State::Failed) && differ.admits(service, id) {
            ip.complete(&mut body, &services[service].claim.key, input.config);
            changed.insert(service, differs);
        }
    }
    let mut deletes = false;
    if let Some(ip) = observed {
        deletes = let_go(differ, ip, rendered, &mut body, &mut changed);
        if state == State::Failed {
            take_back_label(differ, ip, &mut body);
        }
    }
    let tags = wanted_tags(differ, observed, rendered, &body);
    let tags = tags
        .and_then(|(wanted, keep)| differ.retag(id, &body.tags, &wanted, keep, observed.is_some()));
    let blocks_others = state == State::Failed
        && observed.is_some_and(|ip| input.network.frontend_of(ip.resource).is_some());
    if changed.is_empty() && (observed.is_none() || (tags.is_none() && !blocks_others)) {
        return;
    }
    let (scope, address) = (ip_scope(id), observed.and_then(|ip| ip.address));
    let is_affected =
        |it: &Assignment<'_>| address.is_some_and(|address| it.claim.addresses.contains(&address));
    differ.write(Subject { scope: scope.clone(), id, state }, &changed, is_affected, |_| {
        if deletes {
            return Ok(Write::new(scope, id, &body.etag, Action::Delete));
        }
        let (tags, digest) = tags.unzip();
        tags.into_iter().for_each(|tags| body.to_mut().tags = Some(tags));
        let mut write = Write::put(scope, &*body, observed.is_some());
        write.effect.tags = digest;
        Ok(write)
    });
}

fn new_ip(
    differ: &mut Differ<'_, '_>,
    target: &Target<'_>,
    wanted: &TargetIp<'_>,
) -> Step<PublicIp> {
    let config = differ.input.config;
    let of_ip = target
        .addresses
        .iter()
        .find(|it| it.frontend.ip.as_ref().is_some_and(|ip| ip.id == wanted.id));
    let family = of_ip.map_or(Family::V4, |it| it.family);
    let is_standard = config.sku == Sku::Standard;
    let mut ip: PublicIp = new_resource(&wanted.id, config);
    ip.zones = zones(differ.view)?;
    ip.properties.version = Some(family.as_str().into());
    ip.properties.allocation =
        Some(if is_standard || family == Family::V4 { "Static" } else { "Dynamic" }.into());
    ip.properties.prefix = wanted.prefix.filter(|_| is_standard).cloned().map(Link::to);
    CLUSTER.set(ip.tags.get_or_insert_default(), &differ.input.settings.cluster_name);
    Ok(ip)
}

/// Takes the leavers off the IP's tag. Returns whether the IP goes with them.
fn let_go<'a>(
    differ: &mut Differ<'_, 'a>,
    ip: &ObservedIp<'a>,
    rendered: &RenderedIp<'a>,
    body: &mut Cow<'_, PublicIp>,
    changed: &mut Changed,
) -> bool {
    let services = differ.services;
    let mut leavers = rendered.leavers.clone();
    leavers.retain(|service| differ.admits(*service, ip.id()));
    if leavers.is_empty() {
        return false;
    }
    let is_leaver = |key: &str| leavers.iter().any(|it| services[*it].service().key == key);
    let listed = SERVICES.on(body).unwrap_or_default().split(',').map(str::trim);
    let staying =
        listed.filter(|key| !key.is_empty() && !is_leaver(key)).collect::<Vec<_>>().join(",");
    let frontend = differ
        .input
        .network
        .frontend_of(ip.resource)
        .map(|it| names::frontend_id(it.balancer, it.name()));
    let goes = staying.is_empty();
    match frontend.as_ref().or(ip.outside_holder) {
        _ if !goes => {
            let gives_up_label = DNS_HOLDER.on(body).is_some_and(is_leaver);
            let tags = body.to_mut().tags.get_or_insert_default();
            SERVICES.set(tags, &staying);
            if gives_up_label {
                DNS_HOLDER.remove(tags);
            }
        }
        Some(holder) => {
            for service in
                leavers.iter().copied().filter(|it| differ.is_clear(*it)).collect::<Vec<_>>()
            {
                let confirmed = differ.view.confirm(&ip_scope(ip.id()), ip.id().as_str());
                if differ.pass(service, confirmed).is_some() {
                    let message = format!(
                        "public IP {} stays, since {} has it",
                        ip.id().name(),
                        holder.short()
                    );
                    differ.warn(service, "DeletePublicIPAddress", message);
                }
            }
            return false;
        }
        None if !rendered.is_closed || !rendered.users.is_empty() => {
            leavers
                .iter()
                .for_each(|it| differ.block(*it, Blocked::Wait("closing its address".into())));
            return false;
        }
        None => {}
    }
    changed.extend(leavers.into_iter().map(|service| (service, false)));
    goes
}

/// A label that Azure refused stays in the Failed IP, and would fail its repair too.
fn take_back_label(differ: &Differ<'_, '_>, ip: &ObservedIp<'_>, body: &mut Cow<'_, PublicIp>) {
    let shown = ip.dns_label().cloned();
    let refused = differ.services.iter().filter(|it| differ.input.admit(it.id(), ip.id()).is_err());
    for service in
        refused.map(|it| it.service()).filter(|it| it.asked().dns_label.as_ref() == Some(&shown))
    {
        let applied = service.applied.as_ref().and_then(|it| it.revision.desired.dns_label.clone());
        set_dns_label(body, &applied.flatten());
    }
}

/// The users' tags of a managed IP, and the prefixes of the other tags that stay. Where the Services on
/// one IP disagree about a tag, the value that it has stays.
fn wanted_tags<'a>(
    differ: &Differ<'_, 'a>,
    observed: Option<&ObservedIp<'_>>,
    rendered: &RenderedIp<'_>,
    ip: &PublicIp,
) -> Option<(Tags, &'a [Name])> {
    let (input, config) = (differ.input, differ.input.config);
    let users = || {
        rendered
            .users
            .iter()
            .map(|(service, target, _)| (&differ.services[*service], target.desired()))
    };
    let is_asked =
        users().any(|(it, _)| !it.was_confirmed() || input.repairs_drift_of(it.service()));
    if !is_asked || !observed.is_none_or(ObservedIp::is_managed) {
        return None;
    }
    let mut wanted = Tags::new();
    for (_, desired) in users() {
        let configured = config.tags.iter().filter(|(key, _)| !desired.tags.contains_key(key));
        for (key, value) in
            configured.chain(&desired.tags).filter(|(key, _)| !Marker::is_reserved(key))
        {
            if !wanted.contains_key(key)
                || ip.tag(key).is_some_and(|it| it.eq_ignore_ascii_case(value))
            {
                // Upstream takes another spelling of a configured key for a stray tag.
                let key = config.tags.get_key_value(key).map_or(key, |(configured, _)| configured);
                wanted.insert(key.clone(), value.clone());
            }
        }
    }
    // What a Service that is not served here wants of the tags is unknown.
    let mut tagged = observed.into_iter().flat_map(|ip| &ip.services);
    if config.system_tags.is_empty()
        || !tagged.all(|key| users().any(|(it, _)| it.claim.key == *key))
    {
        return Some((wanted, &[]));
    }
    let markers = ip.tags.iter().flatten().filter(|(key, _)| Marker::is_reserved(key));
    wanted.extend(markers.map(|(key, value)| (key.clone(), value.clone())));
    Some((wanted, &config.system_tags))
}
