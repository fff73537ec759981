//! Render: our part of each resource, as the phases say that it should be now.

mod balancer;
mod private_link;
mod public_ip;
mod security_group;

use std::collections::BTreeMap;

use azure::ResourceId;
use reconcile::{Step, View};

pub use self::balancer::BalancerPart;
pub use self::private_link::RenderedLink;
pub use self::public_ip::RenderedIp;
pub use self::security_group::{Admitted, OnNodes, RenderedGroup};
use crate::advance::Progress;
use crate::assign::Assignment;
use crate::input::Input;
use crate::pools::Pools;

/// A Service is known by its position among the assignments.
pub struct Rendered<'a> {
    /// What differs for each Service on each load balancer. A settled Service has no part here.
    pub balancers: BTreeMap<&'a ResourceId, Vec<BalancerPart<'a>>>,
    pub security_group: Option<RenderedGroup<'a>>,
    pub ips: BTreeMap<&'a ResourceId, RenderedIp<'a>>,
    pub private_links: Vec<(usize, Step<RenderedLink<'a>>)>,
}

pub fn render<'a>(
    input: Input<'a>,
    view: &mut View<'a>,
    services: &'a [Assignment<'a>],
    progress: &'a [Progress<'a>],
    pools: &'a Pools<'a>,
) -> Rendered<'a> {
    let group = input.network.group();
    Rendered {
        balancers: balancer::render(input, services, progress),
        security_group: group
            .map(|group| security_group::render(input, group, services, progress, pools)),
        ips: public_ip::render(input, services, progress),
        private_links: private_link::render(input, view, services),
    }
}
