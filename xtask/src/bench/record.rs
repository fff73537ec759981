//! The measurements of one run, or of several that share a file.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::figures::Measurement;
use super::schedule::Variant;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Side {
    Own,
    Peer,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Record(BTreeMap<Side, Contender>);

#[derive(Default, Serialize, Deserialize)]
pub struct Contender {
    /// The file name of its binary.
    pub name: String,
    pub megabytes: f64,
    /// By scenario. `None` for one that failed.
    measurements: BTreeMap<String, BTreeMap<Variant, Option<Measurement>>>,
}

impl Record {
    /// A file that does not exist yet holds nothing.
    pub fn open(path: &Path) -> Result<Self> {
        let read = || anyhow::Ok(serde_json::from_slice(&fs::read(path)?)?);
        if path.exists() {
            read().with_context(|| format!("reading {}", path.display()))
        } else {
            Ok(Self::default())
        }
    }

    pub fn save(&self, path: &Path) -> Result<()> {
        fs::write(path, serde_json::to_string_pretty(self)? + "\n")
            .with_context(|| format!("writing {}", path.display()))
    }

    /// Earlier figures stay only if they are of a binary of the same name.
    pub fn enter(&mut self, side: Side, binary: &Path) -> Result<()> {
        let bytes =
            fs::metadata(binary).with_context(|| format!("reading {}", binary.display()))?.len();
        let name = binary.file_name().unwrap_or_default().display().to_string();
        let earlier = self.0.remove(&side).filter(|earlier| earlier.name == name);
        self.0.insert(
            side,
            Contender { name, megabytes: bytes as f64 / 1e6, ..earlier.unwrap_or_default() },
        );
        Ok(())
    }

    pub fn set(
        &mut self,
        side: Side,
        scenario: &str,
        variant: Variant,
        outcome: Option<Measurement>,
    ) {
        let measurements = &mut self.0.entry(side).or_default().measurements;
        measurements.entry(scenario.into()).or_default().insert(variant, outcome);
    }

    pub fn contender(&self, side: Side) -> Option<&Contender> {
        self.0.get(&side)
    }
}

impl Contender {
    /// `None` if it was not run, and `Some(None)` if it failed.
    pub fn outcome(&self, scenario: &str, variant: Variant) -> Option<Option<&Measurement>> {
        Some(self.measurements.get(scenario)?.get(&variant)?.as_ref())
    }

    pub fn get(&self, scenario: &str, variant: Variant) -> Option<&Measurement> {
        self.outcome(scenario, variant).flatten()
    }
}
