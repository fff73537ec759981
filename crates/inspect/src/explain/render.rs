//! An explanation for people.

use super::{Considered, Explanation, Match, Verdict};
use crate::terminal::{Page, Tone};

/// The columns before a step's text.
const INDENT: usize = 22;

fn word(verdict: Verdict) -> (Tone, &'static str) {
    match verdict {
        Verdict::Off => (Tone::Faint, "off"),
        Verdict::Open => (Tone::Good, "open"),
        Verdict::Unknown => (Tone::Warning, "unknown"),
        Verdict::Partial => (Tone::Warning, "partial"),
        Verdict::Broken => (Tone::Bad, "broken"),
        Verdict::Pending => (Tone::Warning, "pending"),
        Verdict::Foreign => (Tone::Warning, "foreign"),
    }
}

impl Explanation {
    pub fn render(&self, page: &mut Page) {
        for path in &self.paths {
            page.line(Tone::Strong, path);
            for step in &path.steps {
                let (tone, word) = word(step.verdict);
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
        let (tone, word) = word(self.verdict);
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
