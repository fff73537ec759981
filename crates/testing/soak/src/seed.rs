//! The name of a history: all that it takes to play it again.

use std::fmt::{self, Display};
use std::num::ParseIntError;
use std::str::FromStr;

use crate::History;

/// It is written `[d][n]NUMBER[.VARIATION]…`, as in `1456` or `d1456.7`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Seed {
    /// `d`: the history has no volumes, and far more bad edits and lost ledgers than any cluster sees.
    pub is_dense: bool,
    /// `n`: its leaving Nodes are taken out.
    pub nobody_leaves: bool,
    pub number: u64,
    /// Each changes a few steps of the history that the ones before it give.
    pub variations: Vec<u64>,
}

impl Seed {
    /// The histories that once broke a promise.
    pub fn found() -> Vec<Self> {
        let lines = include_str!("../found.txt").lines().filter(|it| !it.starts_with('#'));
        lines.flat_map(str::split_whitespace).map(|it| it.parse().unwrap()).collect()
    }

    pub fn history(&self) -> History {
        let drawn = History::draw(self.number, self.is_dense);
        let first = if self.nobody_leaves { drawn.without_leaving_nodes() } else { drawn };
        self.variations.iter().fold(first, |history, variation| history.varied(*variation))
    }
}

impl FromStr for Seed {
    type Err = ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (is_dense, text) = text.strip_prefix('d').map_or((false, text), |it| (true, it));
        let (nobody_leaves, text) = text.strip_prefix('n').map_or((false, text), |it| (true, it));
        let mut variations: Vec<u64> = text.split('.').map(str::parse).collect::<Result<_, _>>()?;
        Ok(Self { is_dense, nobody_leaves, number: variations.remove(0), variations })
    }
}

impl Display for Seed {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let letter = |is_set, letter| if is_set { letter } else { "" };
        let (dense, staying) = (letter(self.is_dense, "d"), letter(self.nobody_leaves, "n"));
        write!(out, "{dense}{staying}{}", self.number)?;
        self.variations.iter().try_for_each(|it| write!(out, ".{it}"))
    }
}
