//! A scale-up that the autoscaler asked for, and how far it has got.

use std::collections::BTreeSet;
use std::ops::Range;

use azure::ResourceId;

use crate::Failure;

/// Rises with time. A reading takes one when it starts, so that a slow one cannot undo a later one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct OrderId(pub u32);

pub struct Order {
    pub delta: u32,
    /// What was asked of Azure; `None` while the order waits for its turn.
    pub goal: Option<Goal>,
    /// How much of the delta comes out of capacity that was written off.
    pub reused: u32,
    /// The members from before it was sent.
    pub elders: BTreeSet<ResourceId>,
    pub end: Option<(Ticket, Option<Failure>)>,
}

impl Order {
    /// The capacity that was written for it, until a reading shows that.
    pub fn unshown_capacity(&self) -> Option<u32> {
        match self.goal {
            Some(Goal::Capacity { wanted, is_shown: false }) => Some(wanted),
            _ => None,
        }
    }
}

pub enum Goal {
    Capacity { wanted: u32, is_shown: bool },
    Indexes(Range<u32>),
}
