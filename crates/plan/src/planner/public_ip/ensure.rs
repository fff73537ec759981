//! One write for each public IP, with what all of its Services ask of it.

use std::borrow::Cow;
use std::collections::BTreeMap;

use azure::config::Sku;
use azure::model::{self, IpTag, Link, PublicIp, State, Tags};
use azure::{Kind, Name, ResourceId};

use super::{IpChoice, behind, bound_keys, find, has_ip_tags, is_bound_to, is_managed, scope_of};
use crate::observed::{Setback, Step, refuse};
use crate::planner::case::{Case, Stance};
use crate::planner::{Round, names};
use crate::service::annotation::{DNS_LABEL, IP_TAGS};
use crate::service::{Source, Spec};
use crate::tags::{self, CLUSTER, DNS_HOLDER, Marker, SERVICES};
use crate::write::new_resource;
use crate::{Action, Family, Write};

const TRIAL: &str = "-trial";

/// Creates and updates the IPs of the served Services. One whose IP is not ready keeps what it has.
pub(in crate::planner) fn ensure<'a>(round: &Round<'a>, cases: &mut [Case<'a>]) {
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
    repair(round, cases);
    for case in cases.iter_mut().filter(|case| case.target().is_some() && case.is_set_back()) {
        case.stance = Stance::Keep;
    }
}

/// A Failed IP on a frontend blocks every write to that load balancer, whatever its own Service's state.
fn repair<'a>(round: &Round<'a>, cases: &[Case<'a>]) {
    let seats = cases.iter().flat_map(|case| &case.holdings).flat_map(|holding| &holding.seats);
    for ip in seats.filter_map(|seat| behind(round, seat)) {
        let is_due =
            State::of(&ip.properties.state) == State::Failed && !round.view.is_pending(&ip.id);
        if is_due && !round.is_written(&ip.id) {
            let sound = round.view.before_failure::<PublicIp>(&ip.id).unwrap_or(ip);
            let body = PublicIp { etag: ip.etag.clone(), ..sound.clone() };
            round.write(Write::put(scope_of(&ip.id), &body, true), []);
        }
    }
}

/// Passes once Azure has made a spare IP with the Service's IP tags. Only then is its address given up for them.
pub(in crate::planner) fn try_ip_tags<'a>(
    round: &Round<'a>,
    case: &Case<'a>,
    spec: &'a Spec,
    old: &IpChoice<'a>,
) -> Step<()> {
    let name = format!("{}{TRIAL}", names::cut(old.id.name(), names::LONGEST - TRIAL.len()));
    let id = old.id.group().resource(Kind::PUBLIC_IP, &name);
    let choice =
        IpChoice { existing: find(round, &id), id, family: old.family, source: &Source::Any };
    let is_proof = |ip: &PublicIp| {
        State::of(&ip.properties.state) == State::Succeeded
            && spec.ip_tags.as_ref().is_some_and(|it| has_ip_tags(ip, &it.tags))
    };
    let scope = scope_of(&choice.id);
    let write = match choice.existing {
        Some(ip) if is_proof(ip) => return Ok(()),
        Some(ip) if !is_bound_to(round, ip, &case.service.key) => {
            return refuse(format!("{}: public IP {name} is in the way", IP_TAGS.key()));
        }
        Some(ip) => Write::new(scope.clone(), &ip.id, &ip.etag, Action::Delete),
        None => {
            let user = User { case, spec, choice: &choice, is_attached: false };
            let mut ip: Cow<PublicIp> = Cow::Owned(new_ip(round, &user)?);
            let tags = wanted_tags(round, &ip, std::slice::from_ref(&user));
            mark(round, &mut ip, &user, &tags, None);
            Write::put(scope.clone(), &*ip, false)
        }
    };
    case.may_change(round, &choice.id)?;
    round.view.at_rest(
        &scope,
        &choice.id,
        choice.existing.map_or(State::Succeeded, |ip| State::of(&ip.properties.state)),
    )?;
    round.write(write, [case]);
    Err(round.view.awaiting(&scope, &choice.id))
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
    let start =
        existing.map_or_else(|| new_ip(round, first).map(Cow::Owned), |ip| Ok(Cow::Borrowed(ip)));
    let Some(mut draft) = first.case.pass(start) else {
        return users.iter().for_each(|user| user.case.wait("creating its public IP"));
    };
    let is_managed = existing.is_none_or(|ip| is_managed(round, ip));
    let state = State::of(&draft.properties.state);
    let tags = wanted_tags(round, &draft, users);

    // The user's own IP has no tag to say who holds its label, so the oldest Service does.
    let labeller = users.iter().find(|user| user.spec.dns_label.is_some()).filter(|_| !is_managed);
    let mut changing = Vec::new();
    for user in users {
        if let Some(other) = labeller
            .filter(|it| user.spec.dns_label.is_some() && it.spec.dns_label != user.spec.dns_label)
        {
            user.case.set_back(label_taken(&other.case.service.key, &draft));
            continue;
        }
        let mut changed = Cow::Borrowed(&*draft);
        let Some(()) =
            user.case.pass(shape(round, &mut changed, user, is_managed.then_some(&tags)))
        else {
            continue;
        };
        let is_changed = matches!(changed, Cow::Owned(_)) && changed != draft;
        if (is_changed || state == State::Failed)
            && user.case.pass(user.case.may_change(round, id)).is_some()
        {
            draft = Cow::Owned(changed.into_owned());
            changing.push(user.case);
        }
        // Judged by what Azure has, since a neighbour's change may have put it right already.
        if let Some(stored) = existing.filter(|_| !changing.is_empty()) {
            let mut alone = Cow::Borrowed(stored);
            if shape(round, &mut alone, user, is_managed.then_some(&tags)).is_ok()
                && *alone != *stored
            {
                user.case.differs_in(id);
            }
        } else if existing.is_none() {
            user.case.differs_in(id);
        }
    }
    // What a Service that is not served here wants of the tags is unknown.
    let mut bound = existing.into_iter().flat_map(|ip| bound_keys(round, ip));
    if is_managed && bound.all(|key| users.iter().any(|user| user.case.service.key == key)) {
        let mut keep = tags;
        if !round.config.system_tags.is_empty() {
            let markers = draft.tags.iter().flatten().filter(|(key, _)| Marker::is_reserved(key));
            keep.extend(markers.map(|(key, value)| (key.clone(), value.clone())));
        }
        let is_allowed = users.iter().all(|user| user.case.may_change(round, id).is_ok());
        if let Some(pruned) =
            tags::merged(&draft.tags, &keep, &round.config.system_tags).filter(|_| is_allowed)
        {
            draft.to_mut().tags = Some(pruned);
            changing = users.iter().map(|user| user.case).collect();
        }
    }
    match round.view.at_rest(&scope_of(id), id, state) {
        Ok(()) if changing.is_empty() => {}
        Ok(()) => {
            let write = Write::put(scope_of(id), &*draft, existing.is_some());
            round.write_upkeep(write, changing);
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
            configured.chain(&user.spec.tags).filter(|(key, _)| !Marker::is_reserved(key))
        {
            if !wanted.contains_key(key)
                || ip.tag(key).is_some_and(|present| present.eq_ignore_ascii_case(value))
            {
                // Upstream takes another spelling of a configured key for a stray tag.
                let key =
                    round.config.tags.get_key_value(key).map_or(key, |(configured, _)| configured);
                wanted.insert(key.clone(), value.clone());
            }
        }
    }
    wanted
}

/// Makes one Service's changes. `tags` is `None` for the user's own IP, which is never tagged.
fn shape(
    round: &Round<'_>,
    ip: &mut Cow<'_, PublicIp>,
    user: &User<'_, '_>,
    tags: Option<&Tags>,
) -> Step<()> {
    let key = &user.case.service.key;
    if round.config.sku == Sku::Standard && (ip.sku.is_none() || ip.is_basic()) {
        ip.to_mut().sku = Some(model::Sku::named("Standard"));
    }
    let mut dns_holder = DNS_HOLDER.on(ip).map(Name::from);
    if let Some(label) = &user.spec.dns_label {
        if let Some(other) = dns_holder.as_ref().filter(|holder| *holder != key) {
            return Err(label_taken(other, ip));
        }
        if ip.properties.dns.as_ref().and_then(|dns| dns.label.as_ref()) != label.as_ref() {
            let settings = ip.properties.dns.clone().unwrap_or_default();
            ip.to_mut().properties.dns = label.clone().map(|label| model::DnsSettings {
                label: Some(label),
                fqdn: None,
                ..settings
            });
        }
        dns_holder = dns_holder.or(label.as_ref().map(|_| key.clone()));
    }
    if let Some(tags) = tags {
        mark(round, ip, user, tags, dns_holder);
    }
    Ok(())
}

/// Gives a managed IP its tags and IP tags.
fn mark(
    round: &Round<'_>,
    ip: &mut Cow<'_, PublicIp>,
    user: &User<'_, '_>,
    tags: &Tags,
    dns_holder: Option<Name>,
) {
    let key = &user.case.service.key;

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
        ip.to_mut().properties.ip_tags = wanted.tags.iter().map(ip_tag).collect();
    }
    let mut wanted: Tags = tags.clone();
    wanted.retain(|tag, _| round.config.tags.contains_key(tag) || user.spec.tags.contains_key(tag));
    let mut want = |marker: Marker, value: &str| {
        if ip.tag(marker.key) != Some(value) {
            marker.set(&mut wanted, value);
        }
    };
    match SERVICES.on(ip).filter(|_| is_managed(round, ip)) {
        Some(listed) if is_bound_to(round, ip, key) => want(SERVICES, listed),
        Some(listed) => want(SERVICES, &format!("{listed},{key}")),
        None => want(SERVICES, key),
    }
    CLUSTER.on(ip).into_iter().for_each(|cluster| want(CLUSTER, cluster));
    dns_holder.into_iter().for_each(|holder| want(DNS_HOLDER, &holder));
    if let Some(tags) = tags::merged(&ip.tags, &wanted, &[]) {
        ip.to_mut().tags = Some(tags);
    }
}

fn label_taken(holder: &Name, ip: &PublicIp) -> Setback {
    Setback::Refuse(format!(
        "{}: Service {holder} holds the DNS label of public IP {}",
        DNS_LABEL.key(),
        ip.name
    ))
}
