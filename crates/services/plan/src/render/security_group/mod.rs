//! Our entries in the security group: a function of the flows that Services ask for, and of those
//! that their old rules may still carry.
//!
//! Each port of an address has one Service that decides its sources: the one that asks for it, or
//! else the one that keeps it. What nobody decides for is closed.

mod deciders;
mod grants;
mod kept;
mod last_node;
mod legacy;
mod old_rules;
mod ownership;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use self::deciders::Deciders;
use self::grants::Grants;
use self::kept::Left;
pub use self::last_node::{Admitted, OnNodes};
use self::legacy::LegacyChanges;
use self::ownership::Ownership;
use crate::advance::Progress;
use crate::assign::Assignment;
use crate::input::Input;
use crate::observe::ObservedGroup;
use crate::pools::Pools;
use crate::security_rule::Shape;

pub struct RenderedGroup<'a> {
    pub entries: BTreeMap<Shape, BTreeSet<IpAddr>>,
    /// The Services that lack an entry, each with whether that can be drift. A new Node is none.
    pub lacking: BTreeMap<usize, bool>,
    pub left: Left<'a>,
    /// One for each Service, in the order of the assignments.
    pub on_nodes: Vec<OnNodes>,
    pub legacy: LegacyChanges<'a>,
    pub ownership: Ownership<'a>,
}

pub fn render<'a>(
    input: Input<'a>,
    group: &'a ObservedGroup<'a>,
    services: &'a [Assignment<'a>],
    progress: &'a [Progress<'a>],
    pools: &'a Pools<'a>,
) -> RenderedGroup<'a> {
    let deciders = Deciders::new(input, group, services, progress, pools);
    let mut grants = Grants::new(&deciders);
    (0..services.len()).for_each(|service| grants.grant_asked(service));
    let left = kept::keep(&deciders, &mut grants);
    let mut on_nodes = Vec::with_capacity(services.len());
    for service in 0..services.len() {
        old_rules::guard(&deciders, &mut grants, service);
        on_nodes.push(last_node::follow(&deciders, &mut grants, service));
    }
    let Grants { entries, lacking, .. } = grants;
    let legacy = legacy::render(input, group, services, progress);
    RenderedGroup { entries, lacking, left, on_nodes, legacy, ownership: deciders.ownership }
}
