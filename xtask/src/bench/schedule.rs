//! Which trials a run consists of, and which of them share the machine.

use std::num::NonZeroUsize;
use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::job::Job;
use super::pace::Pace;
use super::record::Side;
use super::scenarios::{Scale, Scenario};

/// The time in which the processes of a wave start and come to rest.
const LEAD_IN: Duration = Duration::from_secs(16);
/// The time between two clocks of a wave, so that each trial has the cores for its first burst.
const STAGGER: Duration = Duration::from_secs(4);

/// One way of running a scenario.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Variant {
    OneSecond,
    /// At its other scale, and at 1 s a write.
    Resized,
    Real,
}

impl Variant {
    pub fn pace(self) -> Pace {
        if self == Self::Real { Pace::Real } else { Pace::OneSecond }
    }
}

impl From<Pace> for Variant {
    fn from(pace: Pace) -> Self {
        if pace == Pace::Real { Self::Real } else { Self::OneSecond }
    }
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Part {
    /// The scenarios at their usual size
    Usual,
    /// The scenarios at ten times that size, or a tenth
    Growth,
    /// The peer's scenarios
    Peer,
}

pub struct Entry<'a> {
    pub side: Side,
    pub binary: &'a Path,
    pub name: &'static str,
    pub variant: Variant,
    pub job: Job,
}

impl<'a> Entry<'a> {
    /// Every trial of these scenarios that is of use for this binary.
    pub fn all(side: Side, binary: &'a Path, scenarios: &[&Scenario]) -> Vec<Self> {
        let entry = |variant, scenario: &Scenario| {
            let scale = match variant {
                Variant::OneSecond => Scale::Usual,
                Variant::Resized => scenario.other_scale.filter(|_| side == Side::Own)?,
                // Without a write, the pace makes no difference.
                Variant::Real => scenario.floor(Pace::Real).map(|_| Scale::Usual)?,
            };
            let job = (scenario.job)(scale);
            job.suits(binary).then_some(Self { side, binary, name: scenario.name, variant, job })
        };
        [Variant::OneSecond, Variant::Resized, Variant::Real]
            .into_iter()
            .flat_map(|variant| scenarios.iter().filter_map(move |it| entry(variant, it)))
            .collect()
    }

    pub fn part(&self) -> Part {
        match (self.side, self.variant) {
            (Side::Peer, _) => Part::Peer,
            (Side::Own, Variant::Resized) => Part::Growth,
            (Side::Own, _) => Part::Usual,
        }
    }

    pub fn label(&self) -> String {
        let resized = if self.variant == Variant::Resized { ", resized," } else { "" };
        let binary = self.binary.file_name().unwrap_or_default().display();
        format!("{binary}: {}{resized} at {}", self.name, self.variant.pace().name())
    }

    fn mostly_waits(&self) -> bool {
        self.side == Side::Peer || self.variant == Variant::Real
    }
}

/// The trials of one wave run side by side. Those that mostly wait share a wave with others of the same binary.
pub fn waves(entries: Vec<Entry<'_>>, side_by_side: NonZeroUsize) -> Vec<Vec<Entry<'_>>> {
    let (mut waiting, busy): (Vec<_>, Vec<_>) = entries.into_iter().partition(Entry::mostly_waits);
    // The large clusters go last, so that their work does not slow the short trials.
    waiting.sort_by_key(|entry| (entry.side, entry.job.stage.nodes()));
    let mut waves: Vec<_> = busy.into_iter().map(|entry| vec![entry]).collect();
    for entry in waiting {
        let has_room = |wave: &&mut Vec<Entry>| {
            wave.len() < side_by_side.get() && wave[0].mostly_waits() && wave[0].side == entry.side
        };
        match waves.last_mut().filter(has_room) {
            Some(wave) => wave.push(entry),
            None => waves.push(vec![entry]),
        }
    }
    waves
}

/// When each trial of a wave of this size may start its clock.
pub fn turns(size: usize) -> impl Iterator<Item = Duration> {
    let lead_in = if size > 1 { LEAD_IN } else { Duration::ZERO };
    (0..).map(move |turn| lead_in + STAGGER * turn)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::scenarios::SCENARIOS;

    #[test]
    fn only_trials_that_mostly_wait_share_the_machine() {
        let named = |name| SCENARIOS.iter().find(|it| it.name.starts_with(name)).unwrap();
        let scenarios = ["One new Service", "100 Services created", "At rest"].map(named);
        let mut entries = Entry::all(Side::Own, Path::new("lazuli"), &scenarios);
        entries.extend(Entry::all(Side::Peer, Path::new("other"), &scenarios));
        let waves = waves(entries, NonZeroUsize::new(4).unwrap());
        // Three at 1 s and two resized, then two at the real pace, then the peer's five.
        assert_eq!(waves.iter().map(Vec::len).collect::<Vec<_>>(), [1, 1, 1, 1, 1, 2, 4, 1]);
    }
}
