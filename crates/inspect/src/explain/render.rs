//! An explanation for people, and its exit code for scripts.

use std::fmt;

use super::{Considered, Explanation, Match, Path, Stage, Verdict};
use crate::terminal::{Page, Tone};

/// The columns before a step's text.
const INDENT: usize = 22;

impl Verdict {
    /// 1 is for an error, and 2 for a wrong command line.
    pub fn exit_code(self) -> u8 {
        match self {
            Self::Open => 0,
            Self::Broken | Self::Off => 3,
            Self::Pending => 4,
            Self::Partial => 5,
            Self::Unknown => 6,
            Self::Foreign => 7,
        }
    }

    fn word(self) -> (Tone, &'static str) {
        match self {
            Self::Off => (Tone::Faint, "off"),
            Self::Open => (Tone::Good, "open"),
            Self::Unknown => (Tone::Warning, "unknown"),
            Self::Partial => (Tone::Warning, "partial"),
            Self::Broken => (Tone::Bad, "broken"),
            Self::Pending => (Tone::Warning, "pending"),
            Self::Foreign => (Tone::Warning, "foreign"),
        }
    }
}

impl Stage {
    fn word(self) -> &'static str {
        match self {
            Self::Address => "address",
            Self::Frontend => "frontend",
            Self::Rule => "rule",
            Self::Pool => "pool",
            Self::Probe => "probe",
            Self::Security => "security",
            Self::Node => "node",
            Self::Endpoints => "endpoints",
            Self::Hop => "hop",
        }
    }

    pub(crate) fn place(self) -> String {
        match self {
            Self::Security => "the security group".into(),
            Self::Hop => "the hop between Nodes".into(),
            _ => format!("the {}", self.word()),
        }
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{} over {}", self.port, self.protocol, self.family)
    }
}

impl Explanation {
    pub fn render(&self, page: &mut Page) {
        for path in &self.paths {
            page.line(Tone::Strong, path);
            for step in &path.steps {
                let (tone, word) = step.verdict.word();
                page.span(tone, format_args!("  {word:<9}"));
                page.line(Tone::Plain, format_args!("{:<11}{}", step.stage.word(), step.text));
                render_rules(&step.rules, page);
                if let Some(remedy) = &step.remedy {
                    page.line(Tone::Strong, format_args!("{:INDENT$}Fix: {remedy}", ""));
                }
            }
            page.end();
        }
        for note in &self.notes {
            page.span(Tone::Warning, "Note: ").line(Tone::Plain, &note.text);
            if let Some(remedy) = &note.remedy {
                page.line(Tone::Strong, format_args!(" Fix: {remedy}"));
            }
            page.end();
        }
        let (tone, word) = self.verdict.word();
        let from = self.from.map(|from| format!(" from {from}")).unwrap_or_default();
        page.span(Tone::Strong, format_args!("{}{from} is ", self.service)).span(tone, word);
        page.line(Tone::Plain, format_args!(": {}", self.summary));
    }
}

fn render_rules(rules: &[Considered], page: &mut Page) {
    let has_several_groups =
        rules.iter().any(|rule| Some(&rule.group) != rules.first().map(|it| &it.group));
    for Considered { group, priority, name, allows, sources, matches, doubt } in rules {
        let (tone, outcome) = match matches {
            Match::None => (Tone::Faint, "no match"),
            Match::Unknown => (Tone::Warning, doubt.as_deref().unwrap_or("unknown")),
            Match::Some => (Tone::Plain, "matches some"),
            Match::All => (Tone::Plain, "matches"),
        };
        let group = if has_several_groups { format!("{group}/") } else { String::new() };
        let access = if *allows { "allow" } else { "deny " };
        page.line(
            tone,
            format_args!(
                "{:INDENT$}{priority:>5} {access} {sources} ({group}{name}): {outcome}",
                ""
            ),
        );
    }
}
