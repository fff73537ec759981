//! Diff: the writes that turn what was observed into what was rendered.
//!
//! Each body is the observed resource with our part replaced, so others' parts go back as they were
//! read. A Service is ready when nothing here has anything to say about it.

mod balancer;
mod drain;
mod failed_nics;
mod findings;
mod guard;
mod machines;
mod pools;
mod private_link;
mod public_ip;
mod security_group;

use reconcile::View;

use self::findings::Differ;
pub use self::findings::{Diff, Finding};
use self::machines::MachineEdits;
use crate::advance::Progress;
use crate::assign::Assignment;
use crate::input::Input;
use crate::pools::Pools;
use crate::render::Rendered;

pub fn diff<'a>(
    input: Input<'a>,
    view: &mut View<'a>,
    services: &'a [Assignment<'a>],
    progress: &'a [Progress<'a>],
    pools: &'a Pools<'a>,
    rendered: &'a Rendered<'a>,
) -> Diff {
    let mut differ = Differ::new(input, view, services, progress);
    if let Some((observed, rendered)) = input.network.group().zip(rendered.security_group.as_ref())
    {
        security_group::diff(&mut differ, observed, rendered);
    }
    let mut machines = MachineEdits::default();
    balancer::diff(&mut differ, &rendered.balancers, &mut machines);
    pools::diff(&mut differ, pools, &mut machines);
    drain::diff(&mut differ, &pools.drains.changes, &machines);
    machines.write(&mut differ);
    // These two wait for Services that nothing else holds up, so they come last.
    public_ip::diff(&mut differ, &rendered.ips);
    private_link::diff(&mut differ, &rendered.private_links);
    differ.diff
}
