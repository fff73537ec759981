//! The private link services on the Services' frontends.

use std::collections::BTreeSet;

use azure::config::PoolType;
use azure::model::{
    IpConfiguration, IpConfigurationProperties, Link, List, PrivateLink, Subnet, Subscriptions,
};
use azure::{Kind, Name, ResourceId, Scope};
use reconcile::{Family, Step, View, new_resource, refuse};

use crate::assign::{Assignment, Target, read_private_links, subnet};
use crate::input::Input;
use crate::names;
use crate::observe::ObservedLink;
use crate::parse::DesiredPrivateLink;
use crate::parse::annotation::{LINK, LINK_NAME, LINK_SUBNET};
use crate::tags::{CLUSTER, LINK_OWNER};

pub struct RenderedLink<'a> {
    pub observed: Option<&'a PrivateLink>,
    /// Without the users' tags, which hold no Service back.
    pub wanted: PrivateLink,
    pub subnet: &'a Subnet,
}

/// A Service that merely shares another's private link service has none here.
pub fn render<'a>(
    input: Input<'a>,
    view: &mut View<'a>,
    services: &'a [Assignment<'a>],
) -> Vec<(usize, Step<RenderedLink<'a>>)> {
    let render = |(position, service): (usize, &'a Assignment<'a>)| {
        let target = service.target().filter(|target| target.frontends().all(|it| !it.is_trial))?;
        let desired = target.desired().private_link.as_ref()?;
        Some((position, render_one(input, view, service, target, desired).transpose()?))
    };
    services.iter().enumerate().filter_map(render).collect()
}

fn render_one<'a>(
    input: Input<'a>,
    view: &mut View<'a>,
    service: &Assignment<'a>,
    target: &Target<'a>,
    desired: &DesiredPrivateLink,
) -> Step<Option<RenderedLink<'a>>> {
    let Some(address) = target.addresses.iter().find(|it| it.family == Family::V4) else {
        return Ok(None);
    };
    let (key, frontend, group) =
        (&service.claim.key, &address.frontend.name, &target.desired().private_link_group);
    let subnet = subnet(
        view,
        desired.subnet.as_ref().or(target.desired().subnet.as_ref()),
        &LINK_SUBNET.key(),
    );
    read_private_links(view, service.observed)?;
    let observed = input.network.private_link_on(&target.balancer, frontend);
    let mut wanted = match observed {
        Some(link) if !is_owner(key, desired, link)? => return Ok(None),
        Some(link) => link.resource.clone(),
        // Azure takes one while the pools are empty, and then refuses every address for them.
        None if input.config.pool_type == PoolType::NodeIp => {
            return refuse(format!(
                "{}: Azure has no private link services for pools of addresses; \
                 loadBalancerBackendPoolConfigurationType must be nodeIPConfiguration",
                LINK.key()
            ));
        }
        None => {
            let name = desired.name.clone().unwrap_or_else(|| format!("pls-{frontend}").into());
            let (id, scope) =
                (group.resource(Kind::PRIVATE_LINK, &name), Scope::PrivateLinks(group.clone()));
            if view.get::<PrivateLink>(&scope, &id)?.is_some() {
                let why = format!(
                    "{}: private link service {name} already serves another frontend",
                    LINK_NAME.key()
                );
                return view.refuse_if_confirmed(&scope, id.as_str(), why);
            }
            let mut link: PrivateLink = new_resource(&id, input.config);
            link.properties
                .frontends
                .edit()
                .push(Link::to(names::frontend_id(&target.balancer, frontend)));
            CLUSTER.set(link.tags.get_or_insert_default(), &input.settings.cluster_name);
            LINK_OWNER.set(link.tags.get_or_insert_default(), key);
            link
        }
    };
    let subnet = subnet?;
    shape(desired, subnet, &mut wanted);
    Ok(Some(RenderedLink { observed: observed.map(|link| link.resource), wanted, subnet }))
}

/// `false` for a Service that merely shares it.
fn is_owner(service: &Name, desired: &DesiredPrivateLink, link: &ObservedLink<'_>) -> Step<bool> {
    let (key, name) = (LINK.key(), &link.resource.name);
    let owner = LINK_OWNER.on(link.resource).unwrap_or_default();
    match &desired.name {
        _ if !link.is_ours => refuse(format!(
            "{key}: its frontend has private link service {name}, which is not this cluster's"
        )),
        _ if service != owner && desired.has_options => refuse(format!(
            "{key}: Service {owner} owns private link service {name}; to share it, set no other azure-pls-* option"
        )),
        Some(wanted) if wanted != name => {
            refuse(format!("{}: private link service {name} cannot be renamed", LINK_NAME.key()))
        }
        _ => Ok(service == owner),
    }
}

fn shape(desired: &DesiredPrivateLink, subnet: &Subnet, link: &mut PrivateLink) {
    let wanted = nat_addresses(desired, subnet, &link.name);
    let parts = &mut link.properties;
    if outline(&parts.ip_configurations) != outline(&wanted) {
        parts.ip_configurations = wanted;
    }
    if parts.proxy_protocol.unwrap_or_default() != desired.proxy_protocol {
        parts.proxy_protocol = Some(desired.proxy_protocol);
    }
    let is_same = |present: &[String], wanted: &BTreeSet<String>| {
        present.iter().collect::<BTreeSet<_>>().into_iter().eq(wanted)
    };
    if !is_same(&parts.fqdns, &desired.fqdns) {
        parts.fqdns = desired.fqdns.iter().cloned().collect();
    }
    let mut lists = [
        (&mut parts.visibility, &desired.visibility),
        (&mut parts.auto_approval, &desired.auto_approval),
    ];
    if !lists.iter().all(|(present, wanted)| {
        is_same(present.as_ref().map_or(&[], |it| &it.subscriptions), wanted)
    }) {
        for (present, wanted) in &mut lists {
            **present = Some(Subscriptions {
                subscriptions: wanted.iter().cloned().collect(),
                ..Subscriptions::default()
            });
        }
    }
}

fn nat_addresses(
    desired: &DesiredPrivateLink,
    subnet: &Subnet,
    link: &Name,
) -> List<IpConfiguration> {
    let stem = format!("{}-{link}", subnet.id.name());
    let fixed = desired
        .static_addresses
        .iter()
        .map(|address| (format!("-static-{address}"), Some(address.to_string())));
    let dynamic = (0..desired.dynamic_addresses).map(|number| (format!("-dynamic-{number}"), None));
    let configuration = |(position, (suffix, address)): (usize, (String, Option<String>))| {
        let properties = IpConfigurationProperties {
            primary: Some(position == 0),
            version: Some(Family::V4.as_str().into()),
            allocation: Some(if address.is_some() { "Static" } else { "Dynamic" }.into()),
            address,
            subnet: Some(Link::to(subnet.id.clone())),
            ..Default::default()
        };
        IpConfiguration::new(
            format!("{}{suffix}", names::cut(&stem, names::LONGEST - suffix.len())).into(),
            properties,
        )
    };
    fixed.chain(dynamic).enumerate().map(configuration).collect()
}

/// What matters of NAT addresses: the subnet, the address if it is static, and which is primary.
fn outline(
    configurations: &[IpConfiguration],
) -> Vec<(Option<&ResourceId>, Option<&String>, bool)> {
    let mut outline: Vec<_> = (configurations.iter().map(|it| &it.properties))
        .map(|it| {
            let is_static = it.allocation.as_ref().is_some_and(|method| method == "Static");
            (
                it.subnet.as_ref().map(|subnet| &subnet.id),
                it.address.as_ref().filter(|_| is_static),
                it.primary == Some(true),
            )
        })
        .collect();
    outline.sort();
    outline
}
