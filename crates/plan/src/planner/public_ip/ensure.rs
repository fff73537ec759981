//! One write for each public IP, with what all of its Services ask of it.

use std::collections::BTreeMap;

use azure::config::Sku;
use azure::model::{self, IpTag, Link, PublicIp, State, Tags};
use azure::{Name, ResourceId};

use super::{IpChoice, bound_services, has_ip_tags, scope_of};
use crate::observed::{Step, refuse};
use crate::planner::Round;
use crate::planner::case::{Case, Stance};
use crate::service::annotation::DNS_LABEL;
use crate::service::{Source, Spec};
use crate::tags::{self, CLUSTER, DNS_HOLDER, SERVICES};
use crate::write::new_resource;
use crate::{Family, Write};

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
