//! The figures as Markdown tables.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

use super::figures::Figure::{self, Cpu, Megabytes, Polls, Reads, Resident, Seconds, Writes};
use super::figures::Measurement;
use super::record::{Contender, Record, Side};
use super::scenarios::{BINARY_MEGABYTES, GROWTH, SCENARIOS, Scenario};

const BEGIN: &str = "<!-- Written by `cargo xtask bench --publish`. -->";
const END: &str = "<!-- End of the figures. -->";

const COMPARED: [Figure; 6] = [Seconds, Writes, Reads, Megabytes, Cpu, Resident];
const GROWING: [Figure; 7] = [Seconds, Writes, Reads, Polls, Megabytes, Cpu, Resident];

type Row = Vec<String>;

pub fn tables(record: &Record) -> String {
    let Some(own) = record.contender(Side::Own) else { return String::new() };
    let mut parts = vec![own_table(own), growth_table(own)];
    parts.extend(record.contender(Side::Peer).map(|peer| peer_table(own, peer)));
    parts.into_iter().flatten().collect::<Vec<_>>().join("\n")
}

/// Replaces the figures on the page in `docs`, and the chart beside it.
pub fn publish(docs: &Path, tables: &str, chart: &str) -> Result<()> {
    let path = docs.join("benchmark.md");
    let page = fs::read_to_string(&path).with_context(|| format!("reading {}", path.display()))?;
    let parts =
        page.split_once(BEGIN).and_then(|(head, rest)| Some((head, rest.split_once(END)?.1)));
    let (head, tail) =
        parts.with_context(|| format!("{} lacks the lines {BEGIN} and {END}", path.display()))?;
    fs::write(&path, format!("{head}{BEGIN}\n\n{tables}\n{END}{tail}"))?;
    Ok(fs::write(docs.join("benchmark.svg"), chart)?)
}

fn own_table(own: &Contender) -> Option<String> {
    let row = |(scenario, measurement): (&Scenario, Option<&Measurement>)| {
        let mut row = row(scenario.name, measurement, &Figure::ALL, Measurement::show);
        let targets = scenario.targets.iter();
        let missed = targets
            .filter(|(figure, most)| !measurement.is_some_and(|it| it.meets(*figure, *most)));
        let missed: Vec<_> =
            missed.map(|(figure, most)| format!("{}: {most}", figure.heading())).collect();
        row.push(missed.join(", "));
        row
    };
    let mut headings = headings("Scenario", &Figure::ALL);
    headings.push("Missed target".into());
    let Contender { name, megabytes, .. } = own;
    let verdict = if *megabytes <= BINARY_MEGABYTES { "within" } else { "which misses" };
    let lead =
        format!("`{name}` is {megabytes:.1} MB, {verdict} the target of {BINARY_MEGABYTES} MB.");
    table(&lead, headings, measured(own).map(row).collect())
}

fn growth_table(own: &Contender) -> Option<String> {
    let row = |(name, before, after): &(&str, &str, &str)| {
        let before = own.get(before).filter(|it| !it.is_cut_short)?;
        Some(row(name, Some(own.get(after)?), &GROWING, |after, figure| {
            ratio(after, before, figure)
        }))
    };
    let lead = "What ten times the work costs, with throttling off:";
    table(lead, headings("Growth", &GROWING), GROWTH.iter().filter_map(row).collect())
}

fn peer_table(own: &Contender, peer: &Contender) -> Option<String> {
    let row = |(scenario, measurement): (&Scenario, Option<&Measurement>)| {
        let own = own.get(scenario.name).filter(|it| !it.is_cut_short);
        row(scenario.name, measurement, &COMPARED, |theirs, figure| {
            let ratio = own.and_then(|own| ratio(theirs, own, figure));
            Some(theirs.show(figure)? + &ratio.map(|it| format!(" ({it})")).unwrap_or_default())
        })
    };
    let lead = format!(
        "The peer, `{}`, is {:.1} MB. In brackets, its figure divided by that of `{}`:",
        peer.name, peer.megabytes, own.name
    );
    table(&lead, headings("Scenario", &COMPARED), measured(peer).map(row).collect())
}

/// The scenarios that it was run through, in their order.
fn measured(contender: &Contender) -> impl Iterator<Item = (&Scenario, Option<&Measurement>)> {
    SCENARIOS.iter().filter_map(|it| Some((it, contender.measurements.get(it.name)?.as_ref())))
}

/// A figure that the time limit cut short is a lower bound, and so is its ratio.
fn ratio(of: &Measurement, to: &Measurement, figure: Figure) -> Option<String> {
    let ratio = of.get(figure)? / to.get(figure).filter(|it| *it > 0.0)?;
    let (bound, decimals) = (if of.is_cut_short { "≥" } else { "" }, usize::from(ratio < 10.0));
    Some(format!("{bound}{ratio:.decimals$}×"))
}

fn headings(first: &str, figures: &[Figure]) -> Row {
    [first].into_iter().chain(figures.iter().map(|it| it.heading())).map(String::from).collect()
}

fn row(
    name: &str,
    measurement: Option<&Measurement>,
    figures: &[Figure],
    cell: impl Fn(&Measurement, Figure) -> Option<String>,
) -> Row {
    let cell = |figure: &Figure| match measurement {
        Some(it) if it.has_started() => cell(it, *figure).unwrap_or_default(),
        _ if *figure != Seconds => String::new(),
        Some(_) => "still starting at the limit".into(),
        None => "failed".into(),
    };
    [name.to_owned()].into_iter().chain(figures.iter().map(cell)).collect()
}

/// Padded, so that it also reads well in a terminal. `None` without rows.
fn table(lead: &str, headings: Row, rows: Vec<Row>) -> Option<String> {
    let width =
        |column: usize| rows.iter().chain([&headings]).map(|row| row[column].chars().count()).max();
    let widths: Vec<_> = (0..headings.len()).filter_map(width).collect();
    let line = |row: &Row| {
        let cells = row.iter().zip(&widths).map(|(cell, width)| format!("| {cell:width$} "));
        cells.collect::<String>() + "|\n"
    };
    let rule: Row = widths.iter().map(|width| "-".repeat(*width)).collect();
    let lines: String = [&headings, &rule].into_iter().chain(&rows).map(line).collect();
    (!rows.is_empty()).then(|| format!("{lead}\n\n{lines}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lasting(seconds: f64, is_cut_short: bool) -> Option<Measurement> {
        let mut measurement = Measurement::of(&[], is_cut_short);
        measurement.set(Seconds, Some(seconds));
        Some(measurement)
    }

    #[test]
    fn misses_limits_and_failures_are_shown_as_such() {
        let mut record = Record::default();
        let [one, created, deleted] = [0, 1, 2].map(|at| SCENARIOS[at].name);
        record.set(Side::Own, one, lasting(2.5, false));
        record.set(Side::Own, created, lasting(4.0, false));
        record.set(Side::Peer, one, None);
        record.set(Side::Peer, created, lasting(600.0, true));
        record.set(Side::Peer, deleted, Some(Measurement::never_started()));
        let tables = tables(&record);
        let rows = |name| tables.lines().filter(|line| line.contains(name)).collect::<Vec<_>>();
        assert!(
            rows(one)[0].contains("Seconds: 2.4") && rows(one)[1].contains("failed"),
            "{tables}"
        );
        assert!(!rows(created)[0].contains(':'), "{tables}");
        assert!(rows(created)[1].contains("over 600.0 (≥150×)"), "{tables}");
        assert!(rows(deleted)[0].contains("still starting"), "{tables}");
    }

    #[test]
    fn publishing_replaces_the_figures_and_keeps_the_rest_of_the_page() {
        let docs = tempfile::tempdir().unwrap();
        let page = include_str!("../../../docs/benchmark.md");
        fs::write(docs.path().join("benchmark.md"), page).unwrap();
        publish(docs.path(), "the first run\n", "").unwrap();
        publish(docs.path(), "the second run\n", "").unwrap();
        let written = fs::read_to_string(docs.path().join("benchmark.md")).unwrap();
        assert!(written.contains("the second run") && !written.contains("the first run"));
        assert!(written.starts_with(page.split_once(BEGIN).unwrap().0));
        assert!(written.ends_with(page.split_once(END).unwrap().1));
    }
}
