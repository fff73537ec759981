//! What is measured, and what each measurement should reach.

use std::ops::Range;

use sim::cluster::Cluster;

use super::figures::Figure::{self, Reads, Resident, Seconds, Writes};

pub struct Scenario {
    pub name: &'static str,
    pub cluster: fn() -> Cluster,
    pub work: Work,
    /// The most that each of these figures may be.
    pub targets: &'static [(Figure, f64)],
}

pub enum Work {
    /// `prepare` is done, and left to settle, before the clock starts.
    Services { prepare: &'static [Step], measure: Step },
    /// The cluster grows into this one, and the new Nodes register together.
    Join(fn() -> Cluster),
    /// `lazuli node` initialises one new Node.
    NodeCommand,
    /// `lazuli disk` attaches this many disks.
    Attach(usize),
    /// `lazuli autoscaler` answers its first loop, or so many that follow it.
    Refresh { repeats: usize },
}

/// A change to the public Services with these numbers, made to all at once.
pub enum Step {
    Create(Range<usize>),
    Delete(Range<usize>),
}

pub const SCENARIOS: &[Scenario] = &[
    Scenario {
        name: "one new Service",
        cluster: three_nodes,
        work: Work::Services { prepare: &[Step::Create(0..1)], measure: Step::Create(1..2) },
        targets: &[(Seconds, 2.4), (Reads, 5.0)],
    },
    Scenario {
        name: "100 Services created",
        cluster: three_nodes,
        work: Work::Services { prepare: &[], measure: Step::Create(0..100) },
        targets: &[(Seconds, 8.0), (Writes, 110.0)],
    },
    Scenario {
        name: "100 Services deleted",
        cluster: three_nodes,
        work: Work::Services { prepare: &[Step::Create(0..100)], measure: Step::Delete(0..100) },
        targets: &[(Seconds, 5.0), (Writes, 106.0)],
    },
    Scenario {
        name: "300 Nodes join",
        cluster: three_nodes,
        work: Work::Join(|| Cluster::new().scale_set("pool", 303)),
        targets: &[(Writes, 5.0), (Reads, 40.0)],
    },
    Scenario {
        name: "lazuli node",
        cluster: Cluster::new,
        work: Work::NodeCommand,
        targets: &[(Resident, 12.0)],
    },
    Scenario {
        name: "one disk attached",
        cluster: three_nodes,
        work: Work::Attach(1),
        targets: &[(Seconds, 1.5), (Resident, 20.0)],
    },
    Scenario {
        name: "80 disks attached to 10 Nodes",
        cluster: || Cluster::new().scale_set("pool", 10),
        work: Work::Attach(80),
        targets: &[(Seconds, 3.5), (Writes, 20.0), (Resident, 20.0)],
    },
    Scenario {
        name: "50 node groups read",
        cluster: Cluster::new,
        work: Work::Refresh { repeats: 0 },
        targets: &[(Reads, 51.0), (Resident, 60.0)],
    },
    Scenario {
        name: "50 node groups, 2 more loops",
        cluster: Cluster::new,
        work: Work::Refresh { repeats: 2 },
        targets: &[(Reads, 0.0), (Resident, 60.0)],
    },
];

fn three_nodes() -> Cluster {
    Cluster::new().scale_set("pool", 3)
}
