//! The ways in that private link services give to other subscriptions.

use std::collections::BTreeSet;

use azure::ResourceId;
use azure::model::{LoadBalancer, PrivateLink, Subscriptions};

use super::reach::{Moment, Reach};
use super::rehearsal::Rehearsal;
use super::traffic::Flow;

/// Who may use a link at the first moment and not at the second, for each port behind it.
pub fn only_in([one, other]: [&Moment<'_>; 2], reach: &Reach, rehearsal: &Rehearsal) -> Vec<Flow> {
    let mut flows = Vec::new();
    for link in one.all::<PrivateLink>() {
        let known =
            other.all::<PrivateLink>().find(|it| it.id == link.id).map(users).unwrap_or_default();
        let is_new =
            |it: &(&str, String)| !known.contains(it) && !known.contains(&(it.0, "*".into()));
        let sources =
            users(link).into_iter().filter(is_new).map(|(how, who)| format!("{how}{who}"));
        let sources = Vec::from_iter(sources);
        let addresses =
            Vec::from_iter(link.properties.frontends.iter().filter_map(|it| address(one, &it.id)));
        let behind = reach
            .listeners
            .keys()
            .filter(|it| !sources.is_empty() && addresses.contains(&it.address));
        flows.extend(behind.filter_map(|it| {
            Some(Flow {
                service: rehearsal.start.services.get(&it.service)?.key.to_string(),
                address: it.address.to_string(),
                public: it.is_public,
                protocol: it.protocol.clone(),
                port: it.port,
                sources: sources.clone(),
                except: Vec::new(),
            })
        }));
    }
    flows
}

/// Whoever has a role on the link may always use it.
fn users(link: &PrivateLink) -> BTreeSet<(&'static str, String)> {
    let listed = |how, list: &Option<Subscriptions>| {
        Vec::from_iter(
            list.iter()
                .flat_map(|it| it.subscriptions.iter())
                .map(|it| (how, it.to_ascii_lowercase())),
        )
    };
    let visible = listed("PrivateLink.Visible.", &link.properties.visibility);
    let approved = listed("PrivateLink.Approved.", &link.properties.auto_approval);
    [("PrivateLink", String::new())].into_iter().chain(visible).chain(approved).collect()
}

fn address(moment: &Moment<'_>, frontend: &ResourceId) -> Option<std::net::IpAddr> {
    let balancer = moment.all::<LoadBalancer>().find(|it| frontend.is_inside(&it.id))?;
    let it = &balancer.properties.frontend(frontend.name())?.properties;
    let public = |id: &ResourceId| {
        moment.all::<azure::model::PublicIp>().find(|ip| ip.id == *id)?.properties.address()
    };
    it.public_ip.as_ref().map_or(it.private_address(), |link| public(&link.id))
}
