//! Services that have an address and cannot be reached there, by the traces of `explain`.

use std::collections::BTreeMap;

use k8s_openapi::api::discovery::v1::EndpointSlice;

use super::{Check, Cluster, Finding, Level};
use crate::explain::{Explanation, Match, Stage, Step, Verdict};
use crate::words::{count, some_of};

pub struct Traces<'a> {
    cluster: &'a Cluster<'a>,
    /// The Services that are closed in some way, by their level, verdict and remedy.
    closed: BTreeMap<(Level, Verdict, String), Vec<String>>,
    undecided: Vec<String>,
    /// Whether no failed read is among the reasons for those.
    is_all_read: bool,
    open: usize,
}

impl<'a> Traces<'a> {
    pub fn new(cluster: &'a Cluster<'a>) -> Self {
        Self { cluster, closed: BTreeMap::new(), undecided: Vec::new(), is_all_read: true, open: 0 }
    }

    pub fn add(
        &mut self,
        Explanation { service, paths, notes, .. }: &Explanation,
        slices: &[EndpointSlice],
    ) {
        let paths = paths.iter().filter(|path| path.verdict != Verdict::Off);
        let steps = paths.flat_map(|path| path.steps.iter().map(move |step| (path, step)));
        let is_known =
            |step: &Step| step.stage != Stage::Endpoints || self.cluster.vitals.slices.is_ok();
        let has_pods = slices.iter().any(|slice| !slice.endpoints.is_empty());
        let level = |step: &Step| match step.verdict {
            // It may have been scaled to zero on purpose.
            Verdict::Broken if step.stage == Stage::Endpoints && !has_pods => Level::Warning,
            Verdict::Broken => Level::Problem,
            Verdict::Partial => Level::Warning,
            Verdict::Unknown => Level::Unchecked,
            _ => Level::Ok,
        };
        // Of equally bad steps, the first on the packets' way is the cause.
        let steps = steps.filter(|(_, step)| is_known(step));
        match steps
            .rev()
            .max_by_key(|(_, step)| level(step))
            .map(|(path, it)| (level(it), path, it))
        {
            Some((Level::Unchecked, ..)) => {
                self.is_all_read &= notes.iter().all(|note| note.code != "unread");
                self.undecided.push(service.clone());
            }
            Some((level @ (Level::Problem | Level::Warning), path, step)) => {
                let remedy = step.remedy.clone().unwrap_or("Run lazuli explain on it.".into());
                let item = format!("{service}: {path}, at {}: {}", step.stage.place(), cause(step));
                self.closed.entry((level, step.verdict, remedy)).or_default().push(item);
            }
            _ => self.open += 1,
        }
    }

    pub fn findings(self) -> Vec<Finding> {
        let mut findings = Vec::new();
        for ((level, verdict, remedy), items) in self.closed.into_iter().rev() {
            let how = if verdict == Verdict::Partial {
                "reachable only in part"
            } else {
                "not reachable"
            };
            let text = format!("{} {how}", count(items.len(), "Service"));
            findings.push(Check::Traffic.finds(level, text, remedy).about(items));
        }
        if findings.is_empty() && self.open > 0 {
            let text = format!("nothing stands in the way of {}", count(self.open, "Service"));
            findings.push(Check::Traffic.ok(text));
        }
        // A service tag or a default route is no fault, although it leaves the answer open.
        let level = if self.is_all_read { Level::Skipped } else { Level::Unchecked };
        let text = format!("there is no telling for {}", count(self.undecided.len(), "Service"));
        let undecided = Check::Traffic.finds(level, text, "lazuli explain says why.");
        findings.extend(undecided.listing(self.undecided));
        if let Err(unread) = &self.cluster.vitals.slices {
            findings.push(Check::Traffic.unread(unread, "list EndpointSlices"));
        }
        findings
    }
}

fn cause(step: &Step) -> String {
    let denials =
        step.rules.iter().filter(|it| !it.allows && matches!(it.matches, Match::Some | Match::All));
    match some_of(denials.map(|it| format!("{} at priority {}", it.name, it.priority))) {
        none if none.is_empty() => step.text.clone(),
        rules => format!("{} (rule {rules})", step.text),
    }
}
