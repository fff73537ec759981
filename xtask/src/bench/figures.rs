//! What a scenario cost.

use std::time::Duration;

use sim::{Call, CallKind};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Figure {
    Seconds,
    Writes,
    Reads,
    Polls,
    Throttled,
    Megabytes,
    Resident,
}

impl Figure {
    pub const ALL: [Self; 7] = [
        Self::Seconds,
        Self::Writes,
        Self::Reads,
        Self::Polls,
        Self::Throttled,
        Self::Megabytes,
        Self::Resident,
    ];

    pub fn heading(self) -> &'static str {
        match self {
            Self::Seconds => "Seconds",
            Self::Writes => "Writes",
            Self::Reads => "Reads",
            Self::Polls => "Polls",
            Self::Throttled => "429s",
            Self::Megabytes => "MB moved",
            Self::Resident => "MiB resident",
        }
    }

    fn decimals(self) -> usize {
        match self {
            Self::Seconds | Self::Megabytes => 2,
            Self::Resident => 1,
            Self::Writes | Self::Reads | Self::Polls | Self::Throttled => 0,
        }
    }
}

pub struct Measurement {
    pub took: Duration,
    pub calls: Vec<Call>,
    pub resident_bytes: u64,
}

impl Measurement {
    /// The figure, and its target if it has one.
    pub fn cell(&self, figure: Figure, targets: &[(Figure, f64)]) -> String {
        let value = self.value(figure);
        let verdict = match targets.iter().find(|(of, _)| *of == figure) {
            Some((_, most)) if value > *most => format!(" (MISSES {most})"),
            Some((_, most)) => format!(" (within {most})"),
            None => String::new(),
        };
        format!("{value:.*}{verdict}", figure.decimals())
    }

    fn value(&self, figure: Figure) -> f64 {
        let of_kind = |kind| self.calls.iter().filter(|call| call.kind == kind).count() as f64;
        match figure {
            Figure::Seconds => self.took.as_secs_f64(),
            Figure::Writes => of_kind(CallKind::Write),
            Figure::Reads => of_kind(CallKind::Read),
            Figure::Polls => of_kind(CallKind::Poll),
            Figure::Throttled => self.calls.iter().filter(|call| call.status == 429).count() as f64,
            Figure::Megabytes => {
                self.calls
                    .iter()
                    .map(|call| call.request_bytes + call.response_bytes)
                    .sum::<usize>() as f64
                    / 1e6
            }
            Figure::Resident => self.resident_bytes as f64 / f64::from(1 << 20),
        }
    }
}
