//! Which public IP a Service gets.

use std::collections::BTreeMap;

use azure::model::PublicIp;
use azure::{Kind, Name, ResourceId, Scope};
use reconcile::{Family, Step, View, refuse};

use super::target::{TargetIp, has_ip_tags};
use crate::adopt::ObservedService;
use crate::input::Input;
use crate::names;
use crate::observe::ObservedIp;
use crate::parse::annotation::IP_TAGS;
use crate::parse::{AddressSource, DesiredService, Service};

pub fn choose<'a>(
    input: Input<'a>,
    view: &mut View<'a>,
    service: &ObservedService<'a>,
    desired: &'a DesiredService,
    family: Family,
    source: &'a AddressSource,
) -> Step<TargetIp<'a>> {
    let (ips, group) = (&input.network.ips, &desired.ip_group);
    let scope = || Scope::PublicIps(group.clone());
    let prefix = if let AddressSource::Prefix(prefix) = source { Some(prefix) } else { None };
    let id = match source {
        AddressSource::PublicIp { id, .. } => id.clone(),
        AddressSource::Address { address, field } => {
            match ips.at(*address).find(|it| it.id().is_in(group)) {
                Some(ip) => ip.id().clone(),
                None => {
                    let why = format!(
                        "{field}: no public IP in resource group {} has the address {address}",
                        group.name
                    );
                    return view.refuse_if_confirmed(&scope(), &address.to_string(), why);
                }
            }
        }
        AddressSource::Any | AddressSource::Prefix(_) => managed_id(
            input,
            desired,
            family,
            &names::public_ip(input.settings, service.id(), desired, prefix, family),
        ),
    };
    let observed = ips.get(&id);
    let problem = match observed {
        None => {
            view.get::<PublicIp>(&scope(), &id)?;
            source.field().map(|_| format!("does not exist in resource group {}", group.name))
        }
        Some(ip) if ip.family() != family => Some(format!("is not an {family} address")),
        Some(ip) => ip.outside_holder.map(|holder| format!("is in use by {holder}")),
    };
    if let Some(problem) = problem {
        let field = source.field().unwrap_or("spec.ipFamilies");
        let why = format!("{field}: public IP {} {problem}", id.name());
        return view.refuse_if_confirmed(&scope(), id.as_str(), why);
    }
    let ip_tags = match observed {
        None => Some(&desired.new_ip_tags),
        Some(_) => desired.ip_tags.as_ref().filter(|_| input.config.mutate_ip_tags),
    };
    if let Some((ip, wanted)) =
        observed.zip(ip_tags).filter(|(ip, it)| !has_ip_tags(ip.resource, it))
    {
        check_ip_tags(input, service.service, ip, wanted)?;
    }
    let dns_label = desired.dns_label.as_ref();
    let awaits_label = dns_label.and_then(Option::as_ref).is_some_and(|label| {
        let mut formers = ips.tagged_with(&service.service.key).filter(|it| *it.id() != id);
        formers.any(|it| it.family() == family && will_free(input, service, it, label))
    });
    let ip =
        TargetIp { id, observed, prefix, dns_label, awaits_label, ip_tags, is_complete: false };
    Ok(ip.judged(&service.claim.key, input.config))
}

/// The ID of the Service's managed IP: one of its family under any name that it may have, or else a free name.
fn managed_id(
    input: Input<'_>,
    desired: &DesiredService,
    family: Family,
    name: &Name,
) -> ResourceId {
    let (ips, named) =
        (&input.network.ips, |name: &str| desired.ip_group.resource(Kind::PUBLIC_IP, name));
    let is_in_family = |id: &ResourceId| ips.get(id).is_some_and(|it| it.family() == family);
    let usual = named(name);
    if is_in_family(&usual) {
        return usual;
    }
    let [plain, suffixed] = names::other_public_ips(name, family).map(|it| named(&it));
    match () {
        () if is_in_family(&plain) => plain,
        () if is_in_family(&suffixed) || ips.get(&usual).is_some() => suffixed,
        () => usual,
    }
}

/// Whether a former IP of the Service has the DNS label, and will go once the Service has left it.
fn will_free(
    input: Input<'_>,
    service: &ObservedService<'_>,
    ip: &ObservedIp<'_>,
    label: &Name,
) -> bool {
    let frontend = || input.network.frontend_of(ip.resource);
    ip.dns_label() == Some(label)
        && ip.services.len() == 1
        && ip.outside_holder.is_none()
        && frontend().is_none_or(|it| it.user_besides(service.id()).is_none())
}

/// Services that disagree about the IP tags of the IP that they share would overwrite each other without end.
fn check_ip_tags(
    input: Input<'_>,
    service: &Service,
    ip: &ObservedIp<'_>,
    wanted: &BTreeMap<String, String>,
) -> Step<()> {
    let mut users = input.cluster.services.values().filter(|it| ip.services.contains(&it.key));
    let other = users.find(|it| {
        it.id != service.id
            && !it.is_leaving
            && it.asked().ip_tags.as_ref().is_some_and(|it| it != wanted)
    });
    other.map_or(Ok(()), |other| {
        let (key, name) = (IP_TAGS.key(), ip.id().name());
        refuse(format!("{key}: Service {} asks for other IP tags on public IP {name}", other.key))
    })
}

/// The IP that stands in for the Service's own. It has no DNS label, since only one IP can have that.
pub fn trial<'a>(
    input: Input<'a>,
    service: &ObservedService<'a>,
    desired: &'a DesiredService,
    family: Family,
    balancer: &ResourceId,
) -> TargetIp<'a> {
    let (network, usual) =
        (input.network, names::public_ip(input.settings, service.id(), desired, None, family));
    // An earlier trial may have left one on another load balancer, or with other IP tags.
    let suits = |ip: &ObservedIp<'_>| {
        names::is_trial_ip(ip.id().name())
            && ip.family() == family
            && has_ip_tags(ip.resource, &desired.new_ip_tags)
            && network.frontend_of(ip.resource).is_none_or(|frontend| frontend.balancer == balancer)
    };
    let observed = network.ips.tagged_with(&service.service.key).find(|ip| suits(ip));
    let mut ids = names::trial_ips(&usual, family)
        .map(|name| desired.ip_group.resource(Kind::PUBLIC_IP, &name));
    let id =
        observed.map(|ip| ip.id().clone()).or_else(|| ids.find(|id| network.ips.get(id).is_none()));
    let ip_tags = Some(&desired.new_ip_tags);
    TargetIp {
        id: id.unwrap_or_default(),
        observed,
        prefix: None,
        dns_label: None,
        awaits_label: false,
        ip_tags,
        is_complete: false,
    }
    .judged(&service.claim.key, input.config)
}
