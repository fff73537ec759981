//! A preview as text: a page for the terminal, or single lines for a log.

use std::collections::{BTreeSet, HashMap};

use super::{Action, Change, Field, Preview, Remark, ServiceReport, State, Verdict};
use crate::terminal::{Page, Tone};
use crate::words;

const WIDTH: usize = 110;
/// Of more names than this, the rest are only counted. JSON has them all.
const MOST_NAMES: usize = 3;
/// A plan of more lines than this does not fit on a screen, and opens with a summary.
const LARGE: usize = 40;
/// Of each list, the summary shows this many lines.
const MOST_SUMMARISED: usize = 5;

type Section = (&'static str, Tone, Vec<String>);

impl Preview {
    pub fn write(&self, page: &mut Page) {
        let mut draft = Page::default();
        self.write_details(&mut draft);
        if draft.as_str().lines().count() > LARGE {
            self.write_summary(page);
            page.end();
            let sections = self.traffic_sections().into_iter().chain([self.refusals()]);
            write_sections(page, sections, MOST_SUMMARISED);
            page.line(Tone::Strong, "In full:").end();
        }
        self.write_details(page);
        self.write_summary(page);
    }

    fn write_summary(&self, page: &mut Page) {
        if self.changes_traffic() {
            let to_all = match self.exposes.iter().filter(|it| it.is_of_internet()).count() {
                0 => String::new(),
                count => format!(" ({count} to the Internet)"),
            };
            let (exposed, closed) = (words::count(self.exposes.len(), "port"), self.closes.len());
            let lost = match self.lost_addresses.len() {
                1 => "1 address".to_owned(),
                count => format!("{count} addresses"),
            };
            let line = format!("Traffic: {exposed} opened{to_all}, {closed} closed, {lost} lost.");
            page.line(Tone::Strong, line);
        }
        page.line(Tone::Strong, self.summary());
    }

    fn traffic_sections(&self) -> [Section; 3] {
        fn lines(items: &[impl ToString]) -> Vec<String> {
            items.iter().map(ToString::to_string).collect()
        }
        [
            ("Becomes reachable", Tone::Warning, lines(&self.exposes)),
            ("Stops being reachable", Tone::Bad, lines(&self.closes)),
            ("Addresses lost", Tone::Bad, lines(&self.lost_addresses)),
        ]
    }

    fn refusals(&self) -> Section {
        let refused = self.services.iter().filter(|it| it.state == State::Refused);
        ("Refused, and left as they are", Tone::Bad, refused.map(service_line).collect())
    }

    fn write_details(&self, page: &mut Page) {
        let groups: BTreeSet<_> =
            self.changes.iter().map(|it| it.resource_group.to_lowercase()).collect();
        let are_alike =
            |a: &Change, b: &Change| a.is_machine() && (&a.kind, &a.fields) == (&b.kind, &b.fields);
        for alike in self.changes.chunk_by(are_alike) {
            write_change(page, alike, groups.len() > 1);
        }
        let services =
            |state| self.services.iter().filter(move |it| it.state == state && !it.is_unchanged());
        let with_colon = |it: &Remark| format!("{}: {}", it.subject, it.message);
        let unsure =
            services(State::Waiting).map(service_line).chain(self.busy.iter().map(with_colon));
        let edits = services(State::Ready).chain(services(State::Released)).map(service_line);
        let sections: [Section; 7] = [
            ("In Kubernetes", Tone::Strong, edits.chain(self.nodes.iter().map(sentence)).collect()),
            ("Destructive", Tone::Bad, self.destructive_lines()),
            self.refusals(),
            ("Not known yet; try again later", Tone::Warning, unsure.collect()),
            ("Warnings", Tone::Warning, self.warnings.iter().map(with_colon).collect()),
            (
                "Orphans, which stay",
                Tone::Warning,
                self.orphans.iter().map(|it| it.message.clone()).collect(),
            ),
            ("Assumed to exist", Tone::Strong, self.assumed.clone()),
        ];
        write_sections(page, self.traffic_sections().into_iter().chain(sections), usize::MAX);
    }

    pub fn summary(&self) -> String {
        let services = words::count(self.services.len(), "Service");
        if self.verdict == Verdict::Unchanged {
            return format!("No changes for {services}.");
        }
        let actions = Action::ALL.into_iter().filter_map(|action| {
            let count = self.changes.iter().filter(|change| change.action == action).count();
            let to = if action == Action::Temporary { "" } else { "to " };
            (count > 0).then(|| format!("{count} {to}{}", action.as_str()))
        });
        let mut summary = match actions.collect::<Vec<_>>().join(", ") {
            none if none.is_empty() => "No changes in Azure".to_owned(),
            some => format!("In Azure: {some}"),
        };
        if !self.destructive.is_empty() {
            summary += &format!("; {}", words::count(self.destructive.len(), "destructive effect"));
        }
        match self.count(State::Refused) {
            0 => format!("{summary}."),
            refused => format!("{summary}. Refused: {refused} of {services}."),
        }
    }

    /// Everything as sentences that stand alone, each with whether it calls for attention.
    pub fn findings(&self) -> Vec<(bool, String)> {
        let mut lines = Vec::new();
        for change in &self.changes {
            let subject = format!("{} {}", change.kind, change.name);
            let mut add = |action: Action, subject: &str, fields: &[Field], causes| {
                let fields: Vec<_> = fields.iter().map(|it| field_text(action, it)).collect();
                let verb =
                    if action == Action::Temporary { "create and delete" } else { action.as_str() };
                let line =
                    format!("would {verb} {subject}{}: {}", behind(causes), fields.join(", "));
                lines.push((false, line.trim_end_matches(": ").to_owned()));
            };
            if change.parts.is_empty() || !change.fields.is_empty() {
                add(change.action, &subject, &change.fields, &change.causes);
            }
            for part in &change.parts {
                add(
                    part.action,
                    &format!("{} {} of {subject}", part.kind, part.name),
                    &part.fields,
                    &part.causes,
                );
            }
        }
        for service in self.services.iter().filter(|it| !it.is_unchanged()) {
            let lead = match service.state {
                State::Refused => "would refuse",
                State::Waiting => "would wait for",
                State::Ready | State::Released => "in Kubernetes:",
            };
            lines.push((
                service.state == State::Refused,
                format!("{lead} {}", service_line(service)),
            ));
        }
        lines.extend(self.exposes.iter().map(|it| (false, format!("would open {it}"))));
        lines.extend(self.closes.iter().map(|it| (true, format!("would close {it}"))));
        lines.extend(
            self.nodes.iter().map(|it| (false, format!("in Kubernetes: {}", sentence(it)))),
        );
        lines.extend(
            self.destructive.iter().map(|it| (true, format!("destructive: {}", sentence(it)))),
        );
        lines.extend(
            self.warnings.iter().map(|it| (true, format!("{}: {}", it.subject, it.message))),
        );
        lines.extend(self.orphans.iter().map(|it| (true, format!("orphan: {}", it.message))));
        lines
    }

    /// A thousand machines that leave one pool are one line.
    fn destructive_lines(&self) -> Vec<String> {
        let mut first = HashMap::new();
        let numbered = self.destructive.iter().enumerate();
        let mut losses: Vec<_> =
            numbered.map(|(at, it)| (*first.entry(&it.message).or_insert(at), it)).collect();
        losses.sort_by_key(|(at, _)| *at);
        let losses: Vec<_> = losses.into_iter().map(|(_, loss)| loss).collect();
        let lines = losses.chunk_by(|a, b| a.message == b.message).map(|alike| {
            let causes = alike.iter().flat_map(|it| it.causes.iter().cloned()).collect();
            let subjects = names(alike.iter().map(|it| it.subject.as_str()));
            let each = if alike.len() > 1 { "each of " } else { "" };
            format!("{each}{subjects} {}{}", alike[0].message, behind(&causes))
        });
        lines.collect()
    }
}

fn write_sections(page: &mut Page, sections: impl Iterator<Item = Section>, most_lines: usize) {
    for (title, tone, lines) in sections.filter(|(.., lines)| !lines.is_empty()) {
        page.line(tone, format_args!("{title}:"));
        for line in lines.iter().take(most_lines) {
            page.line(Tone::Plain, format_args!("  {line}"));
        }
        if lines.len() > most_lines {
            page.line(Tone::Faint, format_args!("  and {} more", lines.len() - most_lines));
        }
        page.end();
    }
}

/// `alike` differ only in their names and causes.
fn write_change(page: &mut Page, alike: &[Change], shows_group: bool) {
    let Some(change) = alike.first() else { return };
    let causes = alike.iter().flat_map(|it| it.causes.iter().cloned()).collect();
    let plural = if alike.len() > 1 { "s" } else { "" };
    let mut title =
        format!("{}{plural} {}", change.kind, names(alike.iter().map(|it| it.name.as_str())));
    if shows_group {
        title += &format!(" in {}", change.resource_group);
    }
    write_head(page, "", change.action, &title, &causes);
    match change.action {
        Action::Temporary => drop(page.line(Tone::Plain, "    made as a trial, and deleted again")),
        // The rest is what Azure filled in.
        Action::Delete => {
            write_fields(
                page,
                "    ",
                change.action,
                change.fields.iter().filter(|it| it.name == "ipAddress"),
            );
        }
        _ if change.fields.is_empty() && change.parts.is_empty() => {
            page.line(Tone::Plain, "    written, and ends as it is now");
        }
        _ => write_fields(page, "    ", change.action, change.fields.iter()),
    }
    let none = BTreeSet::new();
    for part in &change.parts {
        let own = if part.causes == causes { &none } else { &part.causes };
        write_head(page, "    ", part.action, &format!("{} {}", part.kind, part.name), own);
        write_fields(page, "        ", part.action, part.fields.iter());
    }
    page.end();
}

fn write_head(
    page: &mut Page,
    indent: &str,
    action: Action,
    title: &str,
    causes: &BTreeSet<String>,
) {
    let (sign, tone) = match action {
        Action::Create => ("+", Tone::Good),
        Action::Update => ("~", Tone::Warning),
        Action::Replace => ("-/+", Tone::Bad),
        Action::Delete => ("-", Tone::Bad),
        Action::Temporary => ("+/-", Tone::Warning),
    };
    page.span(tone, format_args!("{indent}{sign} {title}")).line(Tone::Faint, behind(causes));
}

/// An edit gets a line to itself. The fields of what comes or goes whole share lines.
fn write_fields<'f>(
    page: &mut Page,
    indent: &str,
    action: Action,
    fields: impl Iterator<Item = &'f Field>,
) {
    let mut lines: Vec<String> = Vec::new();
    for text in fields.map(|field| field_text(action, field)) {
        let shares = |line: &&mut String| {
            matches!(action, Action::Create | Action::Delete)
                && indent.len() + line.len() + text.len() < WIDTH
        };
        match lines.last_mut().filter(shares) {
            Some(line) => *line += &format!("  {text}"),
            None => lines.push(text),
        }
    }
    for line in lines {
        page.line(Tone::Plain, format_args!("{indent}{line}"));
    }
}

fn field_text(action: Action, Field { name, is_list, removed, added }: &Field) -> String {
    let or_none = |values: &[String]| values.first().map_or("(none)", String::as_str).to_owned();
    match action {
        Action::Create => format!("{name}={}", added.join(",")),
        Action::Delete => format!("{name}={}", removed.join(",")),
        _ if *is_list => {
            let signed = removed
                .iter()
                .map(|it| format!("-{it}"))
                .chain(added.iter().map(|it| format!("+{it}")));
            format!("{name}: {}", signed.collect::<Vec<_>>().join(" "))
        }
        _ => format!("{name}: {} -> {}", or_none(removed), or_none(added)),
    }
}

fn service_line(service: &ServiceReport) -> String {
    let (name, [before, after]) =
        (&service.name, [&service.addresses_before, &service.addresses].map(|it| it.join(", ")));
    match (service.state, &service.reason) {
        (State::Ready, _) if before.is_empty() => format!("Service {name} gets {after}"),
        (State::Ready, _) => format!("Service {name} gets {after} instead of {before}"),
        (State::Released, _) => format!("Service {name} is released"),
        (_, reason) => format!("Service {name}: {}", reason.as_deref().unwrap_or("waiting")),
    }
}

fn sentence(remark: &Remark) -> String {
    format!("{} {}{}", remark.subject, remark.message, behind(&remark.causes))
}

/// Services come first: a Node is often only following one.
fn behind(causes: &BTreeSet<String>) -> String {
    let (nodes, others): (Vec<_>, Vec<_>) =
        causes.iter().map(String::as_str).partition(|it| it.starts_with("Node "));
    if causes.is_empty() {
        String::new()
    } else {
        format!(" (for {})", names(others.into_iter().chain(nodes)))
    }
}

fn names<'n>(names: impl Iterator<Item = &'n str>) -> String {
    let names: Vec<_> = names.collect();
    match names.split_at_checked(MOST_NAMES).filter(|(_, rest)| rest.len() > 1) {
        Some((first, rest)) => format!("{} and {} more", first.join(", "), rest.len()),
        None => names.join(", "),
    }
}
