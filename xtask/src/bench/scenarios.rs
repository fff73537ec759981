//! What is measured, and what each measurement should reach.

use std::time::Duration;

use super::figures::Figure::{
    self, Cpu, Megabytes, PlanMillis, Plans, Polls, Reads, Resident, Seconds, ThrottledShare,
    Writes,
};
use super::floor;
use super::job::{Job, Work};
use super::pace::Pace;
use super::stage::{Pools, Stage};

pub struct Scenario {
    pub name: &'static str,
    pub job: fn(Scale) -> Job,
    /// The scale that the usual one is compared with. `None` for a job that has no size.
    pub other_scale: Option<Scale>,
    /// The most that each of these figures may be at 1 s a write.
    targets: &'static [(Figure, f64)],
    /// The same at the real pace. The seconds have a target from the floor unless one is given here.
    real_targets: &'static [(Figure, f64)],
}

#[derive(Clone, Copy, PartialEq)]
pub enum Scale {
    Tenth,
    Usual,
    Tenfold,
}

impl Scale {
    fn of(self, usual: usize) -> usize {
        match self {
            Self::Tenth => usual / 10,
            Self::Usual => usual,
            Self::Tenfold => usual * 10,
        }
    }
}

impl Scenario {
    pub fn floor(&self, pace: Pace) -> Option<f64> {
        floor::of(&(self.job)(Scale::Usual), pace)
    }

    pub fn targets(&self, pace: Pace) -> Vec<(Figure, f64)> {
        let given = if pace == Pace::Real { self.real_targets } else { self.targets };
        let needs_one = pace == Pace::Real && given.iter().all(|(figure, _)| *figure != Seconds);
        let derived = self.floor(pace).filter(|_| needs_one).map(|it| (Seconds, it * OVER_FLOOR));
        given.iter().copied().chain(derived).collect()
    }
}

pub const BINARY_MEGABYTES: f64 = 25.0;
const OVER_FLOOR: f64 = 1.25;

const EMPTY: Stage = Stage::EMPTY;
const SMALL: Stage = Stage { services: 1, ..EMPTY };
const NO_NODES: Stage = Stage { sets: 0, ..EMPTY };
const FIVE_SETS: Stage =
    Stage { sets: 5, set_size: 100, pools: Pools::OneForEachSet, services: 5, ..EMPTY };
const UNTHROTTLED: Stage = Stage { is_throttled: false, ..FIVE_SETS };

pub const SCENARIOS: &[Scenario] = &[
    Scenario {
        name: "One new Service",
        job: |_| Work::Create(1).on(SMALL),
        other_scale: None,
        targets: &[(Seconds, 2.4), (Reads, 5.0)],
        real_targets: &[(Polls, 15.0)],
    },
    Scenario {
        name: "One new Service with source ranges and deny-all",
        job: |_| Work::CreateRestricted.on(SMALL),
        other_scale: None,
        targets: &[],
        real_targets: &[(Seconds, 29.5)],
    },
    Scenario {
        name: "100 Services created",
        job: |scale| Work::Create(scale.of(100)).on(SMALL),
        other_scale: Some(Scale::Tenth),
        targets: &[(Seconds, 5.0), (Writes, 106.0), (Reads, 20.0), (Megabytes, 5.0)],
        real_targets: &[(Seconds, 28.0)],
    },
    Scenario {
        name: "100 Services deleted",
        job: |scale| Work::Delete(scale.of(100)).on(Stage { services: scale.of(100) + 1, ..EMPTY }),
        other_scale: Some(Scale::Tenth),
        targets: &[(Seconds, 5.0), (Writes, 106.0)],
        real_targets: &[],
    },
    Scenario {
        name: "First Service, 100 Nodes join by NIC",
        job: |scale| Work::First.on(Stage { set_size: scale.of(100), ..EMPTY }),
        other_scale: Some(Scale::Tenfold),
        targets: &[(Seconds, 4.5), (Reads, 15.0)],
        real_targets: &[],
    },
    Scenario {
        name: "Restart at 1,000 Nodes, 250 Services",
        job: |scale| {
            let (set_size, services) = (scale.of(1000), scale.of(250));
            Work::Restart.on(Stage { set_size, pools: Pools::ByAddress, services, ..EMPTY })
        },
        other_scale: Some(Scale::Tenth),
        targets: &[(Seconds, 3.0), (Reads, 25.0), (Cpu, 2.0), (Resident, 40.0)],
        real_targets: &[],
    },
    Scenario {
        name: "At rest, 100 heartbeats",
        job: |scale| Work::Heartbeats(scale.of(100)).on(SMALL),
        other_scale: Some(Scale::Tenfold),
        targets: &[(Resident, 15.0), (Plans, 0.0)],
        real_targets: &[],
    },
    Scenario {
        name: "One more at 5,000 Nodes, 1,000 Services",
        job: |scale| {
            let (set_size, services) = (scale.of(1000), scale.of(1000));
            Work::Create(1).on(Stage { set_size, services, ..FIVE_SETS })
        },
        other_scale: Some(Scale::Tenth),
        targets: &[(Seconds, 3.0), (Resident, 150.0), (PlanMillis, 25.0)],
        real_targets: &[],
    },
    Scenario {
        name: "Stream of 250 Services, 5 a second",
        job: |scale| {
            Work::Stream { count: scale.of(250), spacing: Duration::from_millis(200) }.on(SMALL)
        },
        other_scale: Some(Scale::Tenth),
        targets: &[(Seconds, 6.0)],
        real_targets: &[],
    },
    Scenario {
        name: "100 Services beside a rival",
        job: |scale| Work::Contested(scale.of(100)).on(SMALL),
        other_scale: Some(Scale::Tenth),
        targets: &[(ThrottledShare, 1.0)],
        real_targets: &[(ThrottledShare, 1.0)],
    },
    Scenario {
        name: "Bad edit, 2,000 ranges on 250 Nodes",
        job: |scale| {
            let stage = Stage { set_size: scale.of(250), pools: Pools::ByAddress, ..SMALL };
            Work::BadEdit(scale.of(2000)).on(stage)
        },
        other_scale: Some(Scale::Tenth),
        targets: &[(Cpu, 3.0), (Writes, 0.0)],
        real_targets: &[],
    },
    Scenario {
        name: "One Service beside one of 8,000 ports",
        job: |scale| Work::BesideRefused(scale.of(8000)).on(SMALL),
        other_scale: Some(Scale::Tenth),
        targets: &[(Cpu, 1.0)],
        real_targets: &[],
    },
    Scenario {
        name: "Unthrottled: 100 Services on 500 Nodes",
        job: |scale| Work::Create(scale.of(100)).on(UNTHROTTLED),
        other_scale: Some(Scale::Tenfold),
        targets: &[],
        real_targets: &[],
    },
    Scenario {
        name: "Unthrottled: 100 Services on 5,000 Nodes",
        job: |scale| Work::Create(100).on(Stage { set_size: scale.of(1000), ..UNTHROTTLED }),
        other_scale: Some(Scale::Tenth),
        targets: &[],
        real_targets: &[],
    },
    Scenario {
        name: "300 Nodes join",
        job: |scale| Work::Join(scale.of(300)).on(EMPTY),
        other_scale: Some(Scale::Tenth),
        targets: &[(Writes, 5.0), (Reads, 40.0)],
        real_targets: &[],
    },
    Scenario {
        name: "lazuli node",
        job: |_| Work::NodeCommand.on(NO_NODES),
        other_scale: None,
        targets: &[(Resident, 12.0)],
        real_targets: &[],
    },
    Scenario {
        name: "One disk attached",
        job: |_| Work::Attach(1).on(EMPTY),
        other_scale: None,
        targets: &[(Seconds, 1.5), (Resident, 20.0)],
        real_targets: &[],
    },
    Scenario {
        name: "80 disks attached to 10 Nodes",
        job: |scale| Work::Attach(scale.of(80)).on(Stage { set_size: scale.of(10), ..EMPTY }),
        other_scale: Some(Scale::Tenfold),
        targets: &[(Seconds, 3.5), (Writes, 20.0), (Resident, 20.0)],
        real_targets: &[],
    },
    Scenario {
        name: "50 node groups read",
        job: |scale| Work::Refresh { groups: scale.of(50), repeats: 0 }.on(NO_NODES),
        other_scale: Some(Scale::Tenth),
        targets: &[(Reads, 51.0), (Resident, 60.0)],
        real_targets: &[],
    },
    Scenario {
        name: "50 node groups, 2 more loops",
        job: |scale| Work::Refresh { groups: scale.of(50), repeats: 2 }.on(NO_NODES),
        other_scale: Some(Scale::Tenth),
        targets: &[(Reads, 0.0), (Resident, 60.0)],
        real_targets: &[],
    },
];
