//! Writes to private link services and their subnets.

use std::collections::BTreeSet;

use azure::model::{State, Subnet};
use azure::{Kind, Name, ResourceId, Scope};
use reconcile::{Action, Precondition, Step, Write, wait};

use super::findings::{Changed, Differ, Subject};
use crate::assign::read_private_links;
use crate::observe::ObservedFrontend;
use crate::render::RenderedLink;
use crate::tags::Marker;

const POLICIES_OFF: &str = "Disabled";

fn scope_of(link: &ResourceId) -> Scope {
    Scope::PrivateLinks(link.group())
}

fn takes_links(subnet: &Subnet) -> bool {
    subnet.properties.private_link_policies.as_ref().is_some_and(|it| it == POLICIES_OFF)
}

pub fn diff<'a>(differ: &mut Differ<'_, 'a>, rendered: &[(usize, Step<RenderedLink<'a>>)]) {
    repair_subnets(differ);
    let mut taken = BTreeSet::new();
    for (service, link) in rendered {
        // It is attached to a frontend that Azure has confirmed.
        if differ.is_clear(*service) {
            let step = link
                .as_ref()
                .map_err(Clone::clone)
                .and_then(|link| diff_one(differ, *service, link, &mut taken));
            differ.pass(*service, step);
        }
    }
}

/// `taken` has the frontends that this plan makes a private link service for.
fn diff_one<'a>(
    differ: &mut Differ<'_, 'a>,
    service: usize,
    link: &RenderedLink<'a>,
    taken: &mut BTreeSet<ResourceId>,
) -> Step<()> {
    let (id, subnet, config) = (&link.wanted.id, link.subnet, differ.input.config);
    let state = State::of(&link.wanted.properties.state);
    let mut wanted_tags = config.tags.clone();
    let markers = link.wanted.tags.iter().flatten().filter(|(key, _)| Marker::is_reserved(key));
    wanted_tags.extend(markers.map(|(key, value)| (key.clone(), value.clone())));
    let tags = differ.retag(
        id,
        &link.wanted.tags,
        &wanted_tags,
        &config.system_tags,
        link.observed.is_some(),
    );
    let differs = link.observed != Some(&link.wanted) || state != State::Succeeded;
    if !differs && tags.is_none() {
        return Ok(());
    }
    let changed: Changed = differs.then_some((service, true)).into_iter().collect();
    let subnet_state = State::of(&subnet.properties.state);
    let written = if takes_links(subnet) { id } else { &subnet.id };
    let is_first = link.wanted.properties.frontends.iter().all(|it| taken.insert(it.id.clone()));
    if differ.is_written(written) || !is_first {
        return wait(format!("another Service is changing {}", written.short()));
    }
    differ.input.admit(differ.services[service].id(), written)?;
    differ.diff.findings[service].resources.push(written.clone());
    let subnet_scope = Scope::Subnet(subnet.id.clone());
    if !takes_links(subnet) {
        let subject = Subject { scope: subnet_scope.clone(), id: &subnet.id, state: subnet_state };
        differ.write(
            subject,
            &changed,
            |_| false,
            |_| {
                let mut body = subnet.clone();
                body.properties.private_link_policies = Some(POLICIES_OFF.into());
                Ok(Write::put(subnet_scope, &body, true))
            },
        );
        return Ok(());
    }
    differ.write(
        Subject { scope: scope_of(id), id, state },
        &changed,
        |_| false,
        |differ| {
            differ.view.in_effect(&subnet_scope, &subnet.id, subnet_state)?;
            let (mut body, (tags, digest)) = (link.wanted.clone(), tags.unzip());
            body.tags = tags.or(body.tags);
            let mut write = Write::put(scope_of(id), &body, link.observed.is_some());
            write.effect.tags = digest;
            Ok(write.disturbing([differ.input.balancer_scope()]))
        },
    );
    Ok(())
}

/// A subnet that our write left Failed blocks whatever is in its network, whatever the Service asks for by now.
fn repair_subnets(differ: &mut Differ<'_, '_>) {
    for (position, service) in differ.services.iter().enumerate() {
        let is_subnet =
            |id: &&ResourceId| differ.input.config.vnet.as_ref().is_some_and(|it| id.is_inside(it));
        for id in service.claim.resources.iter().filter(is_subnet).collect::<Vec<_>>() {
            let scope = Scope::Subnet(id.clone());
            let subnet = differ.view.get::<Subnet>(&scope, id);
            let subnet = if differ.view.is_denied(&scope) { Ok(None) } else { subnet };
            let subnet = differ.pass(position, subnet).flatten();
            let Some(subnet) = subnet.filter(|it| takes_links(it)) else { continue };
            let state = State::of(&subnet.properties.state);
            let in_effect = differ.view.in_effect(&scope, id, state);
            if differ.pass(position, in_effect).is_none() && !differ.is_written(id) {
                let subject = Subject { scope: scope.clone(), id, state };
                differ.write(
                    subject,
                    &Changed::new(),
                    |it| it.claim.resources.contains(id),
                    |_| Ok(Write::put(scope, subnet, true)),
                );
            }
        }
    }
}

/// Passes once the frontend has no private link service of ours, and takes the next step toward that.
/// Returns the name of someone else's, which stays.
pub fn detach<'a>(
    differ: &mut Differ<'_, 'a>,
    service: usize,
    frontend: &ObservedFrontend<'a>,
) -> Step<Option<&'a Name>> {
    let (input, observed) = (differ.input, differ.services[service].observed);
    if let Some(pending) = observed.pending.iter().find(|id| id.is(Kind::PRIVATE_LINK)) {
        return Err(differ.view.awaiting(&scope_of(pending), pending));
    }
    read_private_links(differ.view, observed)?;
    let Some(link) = input.network.private_link_on(frontend.balancer, frontend.name()) else {
        return Ok(None);
    };
    let (is_ours, link, scope) = (link.is_ours, link.resource, scope_of(&link.resource.id));
    if !is_ours {
        return differ.view.confirm(&scope, link.id.as_str()).map(|()| Some(&link.name));
    }
    input.admit(observed.id(), &link.id)?;
    if !differ.is_written(&link.id) {
        let subject = Subject {
            scope: scope.clone(),
            id: &link.id,
            state: State::of(&link.properties.state),
        };
        differ.write(
            subject,
            &[(service, false)].into(),
            |_| false,
            |_| {
                let delete = Write::new(scope.clone(), &link.id, &link.etag, Action::Delete);
                Ok(match link.properties.connections.first() {
                    Some(connection) => Write {
                        precondition: Precondition::None,
                        ..delete.at(connection.id.clone())
                    },
                    None => delete.disturbing([input.balancer_scope()]),
                })
            },
        );
    }
    Err(differ.view.awaiting(&scope, &link.id))
}
