//! The Services on each public IP, and those that let go of it.

use std::collections::BTreeMap;

use azure::ResourceId;

use crate::advance::{Progress, is_unlisted};
use crate::assign::{Assignment, Target, TargetIp};
use crate::input::Input;
use crate::observe::ObservedIp;

#[derive(Default)]
pub struct RenderedIp<'a> {
    pub users: Vec<(usize, &'a Target<'a>, &'a TargetIp<'a>)>,
    /// The Services that it is tagged with and that are done with it.
    pub leavers: Vec<usize>,
    /// No security rule names its address.
    pub is_closed: bool,
}

pub fn render<'a>(
    input: Input<'a>,
    services: &'a [Assignment<'a>],
    progress: &'a [Progress<'a>],
) -> BTreeMap<&'a ResourceId, RenderedIp<'a>> {
    let mut all: BTreeMap<_, RenderedIp<'_>> = BTreeMap::new();
    for (position, (service, progress)) in services.iter().zip(progress).enumerate() {
        let target = service.target();
        for (target, ip) in target
            .iter()
            .flat_map(|it| it.frontends().filter_map(move |of| Some((*it, of.ip.as_ref()?))))
        {
            all.entry(&ip.id).or_default().users.push((position, target, ip));
        }
        let is_done = |ip: &&ObservedIp<'_>| {
            let frontend = || input.network.frontend_of(ip.resource);
            target.is_none_or(|target| !target.uses_ip(ip.id()))
                && frontend().is_none_or(|frontend| !frontend.has_rule_of(service.id()))
                // Removing an orphan must not cost a living Service the address that it asks for.
                && !(service.observed.is_absent && input.is_pinned(ip))
        };
        let may_let_go = |ip: &&ObservedIp<'_>| match progress.is_retiring {
            true => service.observed.rules_known.is_ok(),
            false => {
                ip.address.is_some_and(|it| service.gives_up(input, it)) && !input.is_pinned(ip)
            }
        };
        for ip in
            input.network.ips.tagged_with(&service.service().key).filter(may_let_go).filter(is_done)
        {
            let rendered = all.entry(ip.id()).or_default();
            let is_closed =
                ip.address.is_none_or(|address| is_unlisted(input, &service.claim, address));
            rendered.is_closed = is_closed && (rendered.is_closed || rendered.leavers.is_empty());
            rendered.leavers.push(position);
        }
    }
    all
}
