//! `lazuli doctor`: what stands between a configuration and a cluster that works.
//!
//! [`Diagnosis::examine`] does the I/O. Each check is a pure function of what it read.

mod examination;
mod kubernetes;
mod limits;
mod outbound;
mod permissions;
mod references;
mod roles;
mod stock;

use serde::Serialize;

pub use self::kubernetes::examine_objects;
pub use self::roles::Role;
use crate::terminal::{Page, Tone};
use crate::words::count;

/// The columns before a finding's text.
const INDENT: usize = 26;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Check {
    Configuration,
    Kubernetes,
    Login,
    Permissions,
    Resources,
    Failed,
    Limits,
    Retired,
    Services,
    Orphans,
}

/// From best to worst.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    #[default]
    Ok,
    /// The check could not be made, or not in full.
    Unchecked,
    Warning,
    Problem,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Finding {
    pub check: Check,
    pub level: Level,
    pub text: String,
    /// The actions or resources that it is about.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub items: Vec<String>,
    /// Only a finding that is ok has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub remedy: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Diagnosis {
    /// The worst of the findings'.
    level: Level,
    findings: Vec<Finding>,
}

impl Check {
    pub fn ok(self, text: impl Into<String>) -> Finding {
        Finding {
            check: self,
            level: Level::Ok,
            text: text.into(),
            items: Vec::new(),
            remedy: None,
        }
    }

    pub fn finds(
        self,
        level: Level,
        text: impl Into<String>,
        remedy: impl Into<String>,
    ) -> Finding {
        Finding { level, remedy: Some(remedy.into()), ..self.ok(text) }
    }
}

impl Finding {
    fn about(self, items: impl IntoIterator<Item = impl ToString>) -> Self {
        Self { items: items.into_iter().map(|item| item.to_string()).collect(), ..self }
    }
}

impl Extend<Finding> for Diagnosis {
    fn extend<I: IntoIterator<Item = Finding>>(&mut self, findings: I) {
        self.findings.extend(findings);
        self.findings.sort_by_key(|finding| finding.check);
        self.level = self.findings.iter().map(|it| it.level).max().unwrap_or_default();
    }
}

impl Diagnosis {
    pub fn add(&mut self, finding: Finding) {
        self.extend([finding]);
    }

    /// Names the checks from `first` on as not made, so that their silence does not pass for health.
    pub fn skip_from(&mut self, first: Check, why: &str) {
        use Check::*;
        let all =
            [Kubernetes, Login, Permissions, Resources, Failed, Limits, Retired, Services, Orphans];
        let is_left =
            |check: &Check| *check >= first && self.findings.iter().all(|it| it.check != *check);
        let left: Vec<_> = all.into_iter().filter(is_left).collect();
        self.extend(
            left.into_iter().map(|check| check.finds(Level::Unchecked, why, "Mend that first.")),
        );
    }

    pub fn findings(&self) -> &[Finding] {
        &self.findings
    }

    /// 1 is for an error, and 2 for a wrong command line.
    pub fn exit_code(&self) -> u8 {
        match self.level {
            Level::Ok => 0,
            Level::Problem => 3,
            Level::Warning | Level::Unchecked => 4,
        }
    }

    pub fn render(&self, page: &mut Page) {
        let mut findings = self.findings.iter().peekable();
        while let Some(Finding { check, level, text, items, remedy }) = findings.next() {
            let (tone, word) = match level {
                Level::Ok => (Tone::Good, "ok"),
                Level::Unchecked => (Tone::Warning, "unchecked"),
                Level::Warning => (Tone::Warning, "warning"),
                Level::Problem => (Tone::Bad, "problem"),
            };
            let check = format!("{check:?}").to_lowercase();
            page.span(tone, format_args!("{word:<11}"))
                .line(Tone::Plain, format_args!("{check:<15}{text}"));
            for item in items {
                page.line(Tone::Plain, format_args!("{:INDENT$}  {item}", ""));
            }
            // Findings in a row that share their remedy have it once.
            let next = findings.peek().and_then(|next| next.remedy.as_ref());
            if let Some(remedy) = remedy.as_ref().filter(|remedy| next != Some(remedy)) {
                page.line(Tone::Strong, format_args!("{:INDENT$}Fix: {remedy}", ""));
            }
        }
        let tally = |level| self.findings.iter().filter(|it| it.level == level).count();
        let (problems, warnings) =
            (count(tally(Level::Problem), "problem"), count(tally(Level::Warning), "warning"));
        page.end().line(
            Tone::Strong,
            format_args!("{problems}, {warnings}, {} unchecked", tally(Level::Unchecked)),
        );
    }
}
