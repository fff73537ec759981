//! How long the simulated Azure takes over a write.

use std::time::Duration;

use sim::Settings;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Pace {
    /// Each write takes as long as users report for its type
    Real,
    /// Every write takes 1 s
    #[value(name = "1s")]
    OneSecond,
}

#[derive(Clone, Copy)]
pub enum Resource {
    PublicIp,
    SecurityGroup,
    LoadBalancer,
    RouteTable,
    Interface,
    ScaleSet,
    /// A VM, or an instance of a scale set.
    Machine,
    Disk,
}

impl Resource {
    const ALL: [Self; 8] = [
        Self::PublicIp,
        Self::SecurityGroup,
        Self::LoadBalancer,
        Self::RouteTable,
        Self::Interface,
        Self::ScaleSet,
        Self::Machine,
        Self::Disk,
    ];

    /// Its type as the simulator names it, and its seconds. `docs/benchmark.md` gives their sources.
    fn reported(self) -> (&'static str, f64) {
        match self {
            Self::PublicIp => ("publicIPAddresses", 3.0),
            Self::SecurityGroup => ("networkSecurityGroups", 5.0),
            Self::LoadBalancer => ("loadBalancers", 20.0),
            Self::RouteTable => ("routeTables", 5.0),
            Self::Interface => ("networkInterfaces", 3.0),
            Self::ScaleSet => ("virtualMachineScaleSets", 9.0),
            Self::Machine => ("virtualMachines", 15.0),
            Self::Disk => ("disks", 2.5),
        }
    }
}

impl Pace {
    pub const ALL: [Self; 2] = [Self::Real, Self::OneSecond];

    pub fn name(self) -> &'static str {
        match self {
            Self::Real => "the real pace",
            Self::OneSecond => "1 s a write",
        }
    }

    /// How long one write takes.
    pub fn seconds(self, resource: Resource) -> f64 {
        match self {
            Self::Real => resource.reported().1,
            Self::OneSecond => 1.0,
        }
    }

    /// Longer than the pause between two polls, which grows as an operation goes on.
    pub fn quiet(self) -> Duration {
        Duration::from_secs(if self == Self::Real { 6 } else { 2 })
    }

    pub fn apply(self, settings: &mut Settings) {
        let duration =
            |it: Resource| (it.reported().0.into(), Duration::from_secs_f64(self.seconds(it)));
        settings.durations = Resource::ALL.map(duration).into();
        settings.write_duration = Duration::from_secs(1);
        settings.retry_after = Some(Duration::from_secs(1));
    }
}
