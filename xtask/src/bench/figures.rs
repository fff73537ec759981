//! What a scenario cost.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use sim::{Call, CallKind};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Figure {
    Seconds,
    Writes,
    Reads,
    Polls,
    ThrottledShare,
    Megabytes,
    Cpu,
    Resident,
    Anonymous,
    Plans,
    PlanMillis,
}

impl Figure {
    pub const ALL: [Self; 11] = [
        Self::Seconds,
        Self::Writes,
        Self::Reads,
        Self::Polls,
        Self::ThrottledShare,
        Self::Megabytes,
        Self::Cpu,
        Self::Resident,
        Self::Anonymous,
        Self::Plans,
        Self::PlanMillis,
    ];

    pub fn heading(self) -> &'static str {
        match self {
            Self::Seconds => "Seconds",
            Self::Writes => "Writes",
            Self::Reads => "Reads",
            Self::Polls => "Polls",
            Self::ThrottledShare => "% 429",
            Self::Megabytes => "MB",
            Self::Cpu => "CPU-s",
            Self::Resident => "MiB",
            Self::Anonymous => "MiB data",
            Self::Plans => "Plans",
            Self::PlanMillis => "ms a plan",
        }
    }

    /// The least amount that is measured. The kernel counts CPU time in hundredths of a second.
    pub fn resolution(self) -> f64 {
        match self {
            Self::Writes | Self::Reads | Self::Polls | Self::Plans => 1.0,
            _ => 0.01,
        }
    }

    pub fn show(self, value: f64) -> String {
        let decimals = match self {
            Self::Seconds | Self::Megabytes | Self::Cpu if value < 10.0 => 2,
            Self::Writes | Self::Reads | Self::Polls | Self::Plans => 0,
            _ => 1,
        };
        format!("{value:.decimals$}")
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Measurement {
    figures: BTreeMap<Figure, f64>,
    /// The time limit ended it, so each figure is only a lower bound.
    pub is_cut_short: bool,
}

impl Measurement {
    pub fn of(calls: &[Call], is_cut_short: bool) -> Self {
        let count =
            |test: &dyn Fn(&Call) -> bool| calls.iter().filter(|it| test(it)).count() as f64;
        let of_kind = |kind| count(&|call| call.kind == kind);
        let bytes: usize = calls.iter().map(|call| call.request_bytes + call.response_bytes).sum();
        let throttled = count(&|call| call.status == 429) / calls.len().max(1) as f64;
        let figures = [
            (Figure::Writes, of_kind(CallKind::Write)),
            (Figure::Reads, of_kind(CallKind::Read)),
            (Figure::Polls, of_kind(CallKind::Poll)),
            (Figure::ThrottledShare, throttled * 100.0),
            (Figure::Megabytes, bytes as f64 / 1e6),
        ];
        Self { figures: figures.into(), is_cut_short }
    }

    /// The time limit came while the process was still busy with its start.
    pub fn never_started() -> Self {
        Self { figures: BTreeMap::new(), is_cut_short: true }
    }

    pub fn get(&self, figure: Figure) -> Option<f64> {
        self.figures.get(&figure).copied()
    }

    pub fn set(&mut self, figure: Figure, value: Option<f64>) {
        self.figures.extend(value.map(|value| (figure, value)));
    }

    /// Whether the figure is known to be at most `most`.
    pub fn meets(&self, figure: Figure, most: f64) -> bool {
        !self.is_cut_short && self.get(figure).is_some_and(|value| value <= most)
    }

    pub fn show(&self, figure: Figure) -> Option<String> {
        let bound = if self.is_cut_short && figure == Figure::Seconds { "over " } else { "" };
        Some(format!("{bound}{}", figure.show(self.get(figure)?)))
    }

    /// A figure for a table, where the seconds also tell of a trial that failed (`None`) or never started.
    pub fn cell(outcome: Option<&Self>, figure: Figure) -> Option<String> {
        match outcome {
            Some(measurement) if !measurement.figures.is_empty() => measurement.show(figure),
            _ if figure != Figure::Seconds => None,
            Some(_) => Some("still starting".into()),
            None => Some("failed".into()),
        }
    }
}
