//! What a scenario asks of the process that is measured.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;

use super::stage::Stage;
use super::trial::Trial;
use super::{disks, groups, nodes, services};

/// With this many Nodes upstream's controller keeps a core busy for longer than a run lasts.
const TOO_MANY_FOR_A_PEER: usize = 5000;

pub struct Job {
    pub stage: Stage,
    pub work: Work,
}

#[derive(Clone, Copy)]
pub enum Work {
    /// So many public Services are created together.
    Create(usize),
    /// One Service is created that admits some sources and denies all others.
    CreateRestricted,
    /// So many of those that are served are deleted together.
    Delete(usize),
    /// One Service is created, and every machine joins its pool.
    First,
    /// The controller starts, and one Service is created soon after.
    Restart,
    Stream {
        count: usize,
        spacing: Duration,
    },
    /// Services are created together while another client uses most of Azure's budget.
    Contested(usize),
    /// A served Service with floating IP off and so many source ranges gets an edit that is refused.
    BadEdit(usize),
    /// One Service is created after one with so many ports has been refused.
    BesideRefused(usize),
    /// The Nodes report this many times that nothing has changed.
    Heartbeats(usize),
    /// So many new Nodes register together.
    Join(usize),
    /// `lazuli node` initialises one new Node.
    NodeCommand,
    /// `lazuli disk` attaches this many disks.
    Attach(usize),
    /// `lazuli autoscaler` answers its first loop over so many groups, or the `repeats` that follow it.
    Refresh {
        groups: usize,
        repeats: usize,
    },
}

impl Work {
    pub fn on(self, stage: Stage) -> Job {
        Job { stage, work: self }
    }
}

impl Job {
    /// Another binary is a controller or the disk driver, and nothing else.
    pub fn suits(&self, binary: &Path) -> bool {
        match self.work {
            _ if binary.ends_with("lazuli") => true,
            Work::NodeCommand | Work::Refresh { .. } => false,
            // Upstream sends the refused write again and again, which would slow the trials beside it.
            Work::BesideRefused(_) => false,
            // Upstream's controller routes these Nodes but leaves them tainted, so its clock would never stop.
            Work::Join(_) => false,
            Work::Attach(_) => binary.ends_with("azurediskplugin"),
            _ => !binary.ends_with("azurediskplugin") && self.stage.nodes() < TOO_MANY_FOR_A_PEER,
        }
    }

    pub async fn perform(&self, trial: &mut Trial<'_>) -> Result<()> {
        match self.work {
            Work::Create(count) => services::create_together(trial, count).await,
            Work::CreateRestricted => services::create_restricted(trial).await,
            Work::Delete(count) => services::delete_together(trial, count).await,
            Work::First => services::first(trial, self.stage.nodes()).await,
            Work::Restart => services::after_restart(trial).await,
            Work::Stream { count, spacing } => services::stream(trial, count, spacing).await,
            Work::Contested(count) => services::contested(trial, count).await,
            Work::BadEdit(ranges) => services::bad_edit(trial, ranges).await,
            Work::BesideRefused(ports) => services::beside_refused(trial, ports).await,
            Work::Heartbeats(count) => nodes::beat(trial, count).await,
            Work::Join(count) => nodes::join(trial, self.stage.nodes() + count).await,
            Work::NodeCommand => nodes::initialise_one(trial).await,
            Work::Attach(count) => disks::attach(trial, count).await,
            Work::Refresh { groups, repeats } => groups::refresh(trial, groups, repeats).await,
        }?;
        // Calls that trail the last address are part of the cost.
        trial.settle().await
    }
}
