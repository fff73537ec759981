//! Public IPs: choosing one, shaping it, and letting go of it.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;

use azure::config::Sku;
use azure::model::{self, IpTag, Link, PublicIp, State, Tags};
use azure::{Kind, Name, ResourceId, Scope};

use super::built::Seat;
use super::case::{Case, Stance};
use super::frontend::Anchor;
use super::{Round, names};
use crate::observed::{Setback, Step, refuse};
use crate::service::annotation::{DNS_LABEL, IP_TAGS};
use crate::service::{Source, Spec};
use crate::tags::{self, CLUSTER, DNS_HOLDER, SERVICES};
use crate::write::new_resource;
use crate::{Action, Family, Write};

pub struct IpChoice<'a> {
    pub id: ResourceId,
    pub existing: Option<&'a PublicIp>,
    family: Family,
    source: &'a Source,
}

fn scope_of(ip: &ResourceId) -> Scope {
    Scope::PublicIps(ip.group())
}

/// The Services that a managed IP is tagged with. An IP of the user's or of another cluster has none.
pub(super) fn bound_services(round: &Round<'_>, ip: &PublicIp) -> Vec<Name> {
    if CLUSTER
        .on(ip)
        .is_some_and(|cluster| !cluster.eq_ignore_ascii_case(&round.settings.cluster_name))
    {
        return Vec::new();
    }
    let listed = SERVICES.on(ip).unwrap_or_default().split(',').map(str::trim);
    listed.filter(|key| !key.is_empty()).map(Name::from).collect()
}

/// Every public IP read so far. A group that no annotation names any more may still hold one of ours.
pub(super) fn all_known<'a>(round: &Round<'a>) -> impl Iterator<Item = &'a PublicIp> + use<'a> {
    let lists = round
        .view
        .observed
        .listings
        .iter()
        .filter(|(scope, _)| matches!(scope, Scope::PublicIps(_)));
    lists.flat_map(|(_, listing)| listing.values().filter_map(azure::Model::within))
}

pub(super) fn find<'a>(round: &Round<'a>, id: &ResourceId) -> Option<&'a PublicIp> {
    round.view.get(&scope_of(id), id).ok().flatten()
}

pub(super) fn behind<'a>(round: &Round<'a>, seat: &Seat<'_>) -> Option<&'a PublicIp> {
    find(round, &seat.frontend.properties.public_ip.as_ref()?.id)
}

pub(super) fn address_of(round: &Round<'_>, seat: &Seat<'_>) -> Option<IpAddr> {
    seat.frontend.properties.private_address().or_else(|| behind(round, seat)?.properties.address())
}

/// A NIC, gateway or load balancer outside our listing that has the IP. For those inside it, the
/// listing is newer than the IP's back-reference.
pub(super) fn outside_holder<'a>(round: &Round<'_>, ip: &'a PublicIp) -> Option<&'a ResourceId> {
    let holder = &ip.properties.holder.as_ref().or(ip.properties.nat_gateway.as_ref())?.id;
    let is_listed =
        holder.is_under(Kind::LOAD_BALANCER) && holder.group() == round.config.load_balancer_group;
    (!is_listed).then_some(holder)
}

pub(super) fn choose<'a>(
    round: &Round<'a>,
    case: &Case<'a>,
    spec: &Spec,
    family: Family,
    source: &'a Source,
) -> Step<IpChoice<'a>> {
    let (view, group) = (round.view, &case.service.footprint.ip_group);
    let scope = Scope::PublicIps(group.clone());
    let id = match source {
        Source::Named { name, .. } => group.resource(Kind::PUBLIC_IP, name),
        Source::Address { address, field } => {
            let found =
                view.list::<PublicIp>(&scope)?.find(|ip| ip.properties.address() == Some(*address));
            found.map(|ip| ip.id.clone()).ok_or_else(|| {
                let why = format!(
                    "{field}: no public IP in resource group {} has the address {address}",
                    group.name
                );
                view.refuse_if_confirmed(&scope, &address.to_string(), why)
            })?
        }
        Source::Prefix(prefix) => group.resource(
            Kind::PUBLIC_IP,
            &names::public_ip(round.settings, case.id(), spec, Some(prefix), family),
        ),
        Source::Any => group.resource(
            Kind::PUBLIC_IP,
            &names::public_ip(round.settings, case.id(), spec, None, family),
        ),
    };
    let existing = view.get::<PublicIp>(&scope, &id)?;
    let problem = match existing {
        None if source.field().is_some() => {
            Some(format!("does not exist in resource group {}", group.name))
        }
        None => None,
        Some(ip) if Family::of_version(&ip.properties.version) != family => {
            Some(format!("is not an {family} address"))
        }
        Some(ip) => outside_holder(round, ip).map(|holder| format!("is in use by {holder}")),
    };
    match problem {
        None => Ok(IpChoice { id, existing, family, source }),
        Some(problem) => {
            let why = format!(
                "{}: public IP {} {problem}",
                source.field().unwrap_or("spec.ipFamilies"),
                id.name()
            );
            Err(view.refuse_if_confirmed(&scope, id.as_str(), why))
        }
    }
}

/// Azure does not change IP tags in place unless the subscription allows it.
pub(super) fn must_be_replaced(
    round: &Round<'_>,
    case: &Case<'_>,
    spec: &Spec,
    choice: &IpChoice<'_>,
) -> Step<bool> {
    let (Some(ip), Some(wanted)) = (choice.existing, &spec.ip_tags) else { return Ok(false) };
    if round.config.mutate_ip_tags || has_ip_tags(ip, &wanted.tags) || !wanted.complete {
        return Ok(false);
    }
    let bound = bound_services(round, ip);
    if !bound.contains(&case.service.key) {
        return Ok(false);
    }
    let holder = Anchor::Ip(ip.id.clone()).holder(round);
    if bound.len() > 1 || holder.is_some_and(|(_, seat)| !seat.is_only_for(case.id())) {
        case.warn(
            "InvalidAnnotation",
            format!("{}: not applied, since others use public IP {}", IP_TAGS.key(), ip.name),
        );
        return Ok(false);
    }
    if let Some(pin) = choice.source.field() {
        return refuse(format!(
            "{}: other IP tags need a new public IP, but {pin} asks for this one",
            IP_TAGS.key()
        ));
    }
    Ok(true)
}

fn has_ip_tags(ip: &PublicIp, wanted: &BTreeMap<String, String>) -> bool {
    let present = &ip.properties.ip_tags;
    present.len() == wanted.len()
        && present.iter().all(|tag| wanted.get(&tag.kind) == Some(&tag.tag))
}

/// Creates and updates the IPs of the served Services. One whose IP is not ready keeps what it has.
pub(super) fn ensure<'a>(round: &Round<'a>, cases: &mut [Case<'a>]) {
    let mut users: BTreeMap<&ResourceId, Vec<User<'_, 'a>>> = BTreeMap::new();
    for (case, target) in cases.iter().filter_map(|case| Some((case, case.target()?))) {
        for half in &target.halves {
            if let Some(choice) = &half.ip {
                let user = User {
                    case,
                    spec: target.spec,
                    choice,
                    is_attached: half.frontend.create.is_none(),
                };
                users.entry(&choice.id).or_default().push(user);
            }
        }
    }
    users.values().for_each(|users| ensure_one(round, users));
    for case in cases.iter_mut() {
        if let Stance::Serve(target) = &case.stance
            && case.is_set_back()
        {
            let bound_for = (!case.is_refused()).then(|| target.balancer.clone());
            case.stance = Stance::Keep { bound_for };
        }
    }
}

struct User<'c, 'a> {
    case: &'c Case<'a>,
    spec: &'a Spec,
    choice: &'c IpChoice<'a>,
    is_attached: bool,
}

fn ensure_one<'a>(round: &Round<'a>, users: &[User<'_, 'a>]) {
    let Some(first) = users.first() else { return };
    let (id, existing) = (&first.choice.id, first.choice.existing);
    let Some(mut draft) =
        first.case.pass(existing.cloned().map_or_else(|| new_ip(round, first), Ok))
    else {
        return users.iter().for_each(|user| user.case.wait("creating its public IP"));
    };
    let bound = existing.map(|ip| bound_services(round, ip)).unwrap_or_default();
    let is_managed = existing.is_none() || !bound.is_empty();
    let state = State::of(&draft.properties.state);
    let tags = wanted_tags(round, &draft, users);

    let mut changing = Vec::new();
    for user in users {
        let mut changed = draft.clone();
        let Some(()) =
            user.case.pass(shape(round, &mut changed, user, is_managed.then_some(&tags)))
        else {
            continue;
        };
        if (changed != draft || state == State::Failed)
            && user.case.pass(user.case.may_change(round, id)).is_some()
        {
            draft = changed;
            changing.push(user.case);
        }
    }
    // What a Service that is not served here wants of the tags is unknown.
    if is_managed && bound.iter().all(|key| users.iter().any(|user| user.case.service.key == *key))
    {
        let mut keep = tags;
        keep.extend(
            draft
                .tags
                .iter()
                .flatten()
                .filter(|(key, _)| tags::Marker::is_reserved(key))
                .map(|(k, v)| (k.clone(), v.clone())),
        );
        let is_allowed = users.iter().all(|user| user.case.may_change(round, id).is_ok());
        if let Some(pruned) =
            tags::merged(&draft.tags, &keep, &round.config.system_tags).filter(|_| is_allowed)
        {
            draft.tags = Some(pruned);
            changing = users.iter().map(|user| user.case).collect();
        }
    }
    match round.view.at_rest(&scope_of(id), id, state) {
        Ok(()) if changing.is_empty() => {}
        Ok(()) => {
            let write = Write::put(scope_of(id), &draft, existing.is_some());
            round.write(write, changing);
        }
        Err(setback) => {
            let unattached = users.iter().filter(|user| !user.is_attached).map(|user| user.case);
            changing.into_iter().chain(unattached).for_each(|case| case.set_back(setback.clone()));
        }
    }
}

fn new_ip(round: &Round<'_>, user: &User<'_, '_>) -> Step<PublicIp> {
    let mut ip: PublicIp = new_resource(&user.choice.id, round.config);
    let is_standard = round.config.sku == Sku::Standard;
    let is_static = is_standard || user.choice.family == Family::V4;
    ip.zones = round.zones()?;
    ip.properties.version = Some(user.choice.family.as_str().into());
    ip.properties.allocation = Some(if is_static { "Static" } else { "Dynamic" }.into());
    if let (Source::Prefix(prefix), true) = (user.choice.source, is_standard) {
        ip.properties.prefix = Some(Link::to(prefix.clone()));
    }
    CLUSTER.set(ip.tags.get_or_insert_default(), &round.settings.cluster_name);
    Ok(ip)
}

/// Where the Services on one IP disagree about a tag, the value that it has stays.
fn wanted_tags(round: &Round<'_>, ip: &PublicIp, users: &[User<'_, '_>]) -> Tags {
    let mut wanted = Tags::new();
    for user in users {
        let configured =
            round.config.tags.iter().filter(|(key, _)| !user.spec.tags.contains_key(key));
        for (key, value) in
            configured.chain(&user.spec.tags).filter(|(key, _)| !tags::Marker::is_reserved(key))
        {
            if !wanted.contains_key(key)
                || ip.tag(key).is_some_and(|present| present.eq_ignore_ascii_case(value))
            {
                wanted.insert(key.clone(), value.clone());
            }
        }
    }
    wanted
}

/// Makes one Service's changes. `tags` is `None` for the user's own IP, which is never tagged.
fn shape(
    round: &Round<'_>,
    ip: &mut PublicIp,
    user: &User<'_, '_>,
    tags: Option<&Tags>,
) -> Step<()> {
    let key = &user.case.service.key;
    if round.config.sku == Sku::Standard && (ip.sku.is_none() || ip.is_basic()) {
        ip.sku = Some(model::Sku::named("Standard"));
    }
    let mut dns_holder = DNS_HOLDER.on(ip).map(Name::from);
    if let Some(label) = &user.spec.dns_label {
        if let Some(other) = dns_holder.as_ref().filter(|holder| *holder != key) {
            return refuse(format!(
                "{}: Service {other} holds the DNS label of public IP {}",
                DNS_LABEL.key(),
                ip.name
            ));
        }
        if ip.properties.dns.as_ref().and_then(|dns| dns.label.as_ref()) != label.as_ref() {
            let settings = ip.properties.dns.take().unwrap_or_default();
            ip.properties.dns = label.clone().map(|label| model::DnsSettings {
                label: Some(label),
                fqdn: None,
                ..settings
            });
        }
        dns_holder = dns_holder.or(label.as_ref().map(|_| key.clone()));
    }
    let Some(tags) = tags else { return Ok(()) };

    let is_complete = user.spec.ip_tags.as_ref().is_some_and(|wanted| wanted.complete);
    let may_set_ip_tags =
        user.choice.existing.is_none() || (round.config.mutate_ip_tags && is_complete);
    if let Some(wanted) = user
        .spec
        .ip_tags
        .as_ref()
        .filter(|wanted| may_set_ip_tags && !has_ip_tags(ip, &wanted.tags))
    {
        let ip_tag = |(kind, tag): (&String, &String)| IpTag {
            kind: kind.clone(),
            tag: tag.clone(),
            ..IpTag::default()
        };
        ip.properties.ip_tags = wanted.tags.iter().map(ip_tag).collect();
    }
    let mut wanted: Tags = tags.clone();
    wanted.retain(|tag, _| round.config.tags.contains_key(tag) || user.spec.tags.contains_key(tag));
    let listed = SERVICES.on(ip).unwrap_or_default();
    match bound_services(round, ip) {
        bound if bound.contains(key) => SERVICES.set(&mut wanted, listed),
        bound if bound.is_empty() => SERVICES.set(&mut wanted, key),
        _ => SERVICES.set(&mut wanted, &format!("{listed},{key}")),
    }
    CLUSTER.on(ip).into_iter().for_each(|cluster| CLUSTER.set(&mut wanted, cluster));
    dns_holder.into_iter().for_each(|holder| DNS_HOLDER.set(&mut wanted, &holder));
    if let Some(tags) = tags::merged(&ip.tags, &wanted, &[]) {
        ip.tags = Some(tags);
    }
    Ok(())
}

/// Takes Services off the managed IPs that they no longer use, and deletes an IP with its last one.
/// It runs after the load balancers and the security group, so an address is closed before it goes.
pub(super) fn release<'a>(round: &Round<'a>, cases: &[Case<'a>]) {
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
    if round.plan.borrow().writes.iter().any(|write| write.resource == ip.id) {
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
