//! `lazuli doctor`: what is wrong with a cluster, or stands between a configuration and one that works.
//!
//! [`Diagnosis::examine`] does the I/O. Each check is a pure function of what it read.

mod attachments;
mod brake;
mod credential;
mod examination;
mod kubernetes;
mod leader;
mod limits;
mod locks;
mod nodes;
mod outbound;
mod permissions;
mod quotas;
mod references;
mod roles;
mod routes;
mod services;
mod stock;
mod traffic;

use serde::Serialize;

pub use self::kubernetes::{Cluster, examine_objects};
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
    Leader,
    Nodes,
    Attachments,
    Credential,
    Login,
    Permissions,
    Resources,
    Locks,
    Failed,
    Limits,
    Quotas,
    Retired,
    Services,
    Traffic,
    Routes,
    Brake,
    Orphans,
}

/// From best to worst.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    /// The check needs a right that `doctor` can do without, or what nobody can read.
    Skipped,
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
    const ALL: [Self; 19] = {
        use Check::*;
        [
            Configuration,
            Kubernetes,
            Leader,
            Nodes,
            Attachments,
            Credential,
            Login,
            Permissions,
            Resources,
            Locks,
            Failed,
            Limits,
            Quotas,
            Retired,
            Services,
            Traffic,
            Routes,
            Brake,
            Orphans,
        ]
    };

    /// The findings, or else that all is well.
    fn or_ok(
        self,
        findings: impl IntoIterator<Item = Finding>,
        text: impl Into<String>,
    ) -> Vec<Finding> {
        let findings = Vec::from_iter(findings);
        if findings.is_empty() { vec![self.ok(text)] } else { findings }
    }

    pub fn ok(self, text: impl Into<String>) -> Finding {
        Finding {
            check: self,
            level: Level::Ok,
            text: text.into(),
            items: Vec::new(),
            remedy: None,
        }
    }

    /// The check cannot be made until the cause is mended.
    fn blocked(self, why: impl Into<String>) -> Finding {
        self.finds(Level::Unchecked, why, "Mend that first.")
    }

    /// A read that the check needs has failed, and may pass the next time.
    fn interrupted(self, why: impl Into<String>) -> Finding {
        self.finds(Level::Unchecked, why, "Try again.")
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
    /// `None` if there are no items.
    fn listing(self, items: Vec<String>) -> Option<Self> {
        (!items.is_empty()).then_some(Self { items, ..self })
    }

    fn about(self, items: impl IntoIterator<Item = impl ToString>) -> Self {
        Self { items: items.into_iter().map(|item| item.to_string()).collect(), ..self }
    }
}

impl Extend<Finding> for Diagnosis {
    fn extend<I: IntoIterator<Item = Finding>>(&mut self, findings: I) {
        self.findings.extend(findings);
        self.findings.sort_by_key(|finding| finding.check);
        self.level = self.findings.iter().map(|it| it.level).fold(Level::Ok, Level::max);
    }
}

impl Diagnosis {
    pub fn add(&mut self, finding: Finding) {
        self.extend([finding]);
    }

    /// Names the checks from `first` on as not made, so that their silence does not pass for health.
    pub fn skip_from(&mut self, first: Check, why: &str) {
        let is_left =
            |check: &Check| *check >= first && self.findings.iter().all(|it| it.check != *check);
        let left: Vec<_> = Check::ALL.into_iter().filter(is_left).collect();
        self.extend(left.into_iter().map(|check| check.blocked(why)));
    }

    pub fn findings(&self) -> &[Finding] {
        &self.findings
    }

    /// 1 is for an error, and 2 for a wrong command line.
    pub fn exit_code(&self) -> u8 {
        match self.level {
            Level::Ok | Level::Skipped => 0,
            Level::Problem => 3,
            Level::Warning | Level::Unchecked => 4,
        }
    }

    pub fn render(&self, page: &mut Page) {
        let mut findings = self.findings.iter().peekable();
        while let Some(Finding { check, level, text, items, remedy }) = findings.next() {
            let (tone, word) = match level {
                Level::Skipped => (Tone::Faint, "skipped"),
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
        let (unchecked, skipped) = (tally(Level::Unchecked), tally(Level::Skipped));
        let skipped = if skipped == 0 { String::new() } else { format!(", {skipped} skipped") };
        let summary = format!("{problems}, {warnings}, {unchecked} unchecked{skipped}");
        page.end().line(Tone::Strong, summary);
    }
}
