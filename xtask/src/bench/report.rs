//! The figures as Markdown tables.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

use super::figures::Figure::{self, Cpu, Megabytes, Polls, Reads, Resident, Seconds, Writes};
use super::figures::Measurement;
use super::growth::growth_table;
use super::markdown::{Row, table, times};
use super::pace::Pace;
use super::record::{Contender, Record, Side};
use super::scenarios::{BINARY_MEGABYTES, SCENARIOS, Scenario};

const BEGIN: &str = "<!-- Written by `cargo xtask bench --publish`. -->";
const END: &str = "<!-- End of the figures. -->";

/// The costs that are shown beside the peer's.
const COMPARED: [Figure; 6] = [Writes, Reads, Polls, Megabytes, Cpu, Resident];

pub fn tables(record: &Record) -> String {
    let Some(own) = record.contender(Side::Own) else { return String::new() };
    let report = Report { own, peer: record.contender(Side::Peer) };
    let mut parts = vec![Some(report.sizes()), report.seconds()];
    parts.extend(Pace::ALL.map(|pace| report.costs(pace)));
    parts.push(growth_table(own));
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

struct Report<'a> {
    own: &'a Contender,
    peer: Option<&'a Contender>,
}

impl Report<'_> {
    fn sizes(&self) -> String {
        let Contender { name, megabytes, .. } = self.own;
        let verdict = if *megabytes <= BINARY_MEGABYTES { "within" } else { "which misses" };
        let peer =
            self.peer.map(|it| format!(" The peer, `{}`, is {:.1} MB.", it.name, it.megabytes));
        format!(
            "`{name}` is {megabytes:.1} MB, {verdict} the target of {BINARY_MEGABYTES} MB.{}\n",
            peer.unwrap_or_default()
        )
    }

    fn seconds(&self) -> Option<String> {
        let mut headings = vec!["Scenario".to_owned()];
        for pace in ["Real pace", "1 s a write"] {
            let columns = ["floor", &self.own.name, "peer", "missed"];
            headings.extend(columns.map(|column| format!("{pace}: {column}")));
        }
        let row = |scenario: &Scenario| {
            let cells = Pace::ALL.map(|pace| self.seconds_at(scenario, pace)).concat();
            let has_any = cells.iter().any(|it| !it.is_empty());
            has_any.then(|| [vec![scenario.name.to_owned()], cells].concat())
        };
        let lead = "Seconds. In brackets, the figure divided by its floor:";
        table(lead, headings, SCENARIOS.iter().filter_map(row).collect())
    }

    /// The floor, each contender's seconds, and the targets that were missed.
    fn seconds_at(&self, scenario: &Scenario, pace: Pace) -> [String; 4] {
        let [own, peer] = self.outcomes(scenario, pace);
        let floor = scenario.floor(pace).filter(|_| own.or(peer).is_some());
        let cell = |outcome: Option<Option<&Measurement>>| {
            let ratio = outcome?.and_then(|it| Some(it.get(Seconds)? / floor?));
            // Near the floor, the second decimal decides whether the target is met.
            let ratio = ratio.map(|it| if it < 2.0 { format!("{it:.2}×") } else { times(it) });
            let ratio = ratio.map(|it| format!(" ({it})")).unwrap_or_default();
            Some(Measurement::cell(outcome?, Seconds)? + &ratio)
        };
        let missed = own.map(|own| {
            let targets = missed(scenario, pace, own).filter(|(figure, _)| *figure == Seconds);
            let mut missed: Vec<_> = targets.map(|(_, most)| format!("{most:.1} s")).collect();
            let theirs = peer.flatten().filter(|it| pace == Pace::Real && !it.is_cut_short);
            let theirs = theirs.and_then(|it| it.get(Seconds));
            if theirs.is_some_and(|most| !own.is_some_and(|it| it.meets(Seconds, most))) {
                missed.push("the peer".into());
            }
            missed.join(", ")
        });
        [floor.map(|it| format!("{it:.1}")), cell(own), cell(peer), missed]
            .map(Option::unwrap_or_default)
    }

    fn costs(&self, pace: Pace) -> Option<String> {
        let figures = Figure::ALL.into_iter().filter(|figure| *figure != Seconds);
        let row = |scenario: &Scenario| {
            let [own, peer] = self.outcomes(scenario, pace);
            let (own, peer) = (own?, peer.flatten());
            let cell = |figure| {
                let theirs = peer.filter(|_| COMPARED.contains(&figure)).and_then(|peer| {
                    let bound = if peer.is_cut_short { "≥" } else { "" };
                    Some(format!(" ({bound}{})", peer.show(figure)?))
                });
                Some(Measurement::cell(own, figure)? + &theirs.unwrap_or_default())
            };
            let missed = missed(scenario, pace, own).filter(|(figure, _)| *figure != Seconds);
            let missed: Vec<_> =
                missed.map(|(figure, most)| format!("{}: {most}", figure.heading())).collect();
            let mut row: Row = vec![scenario.name.into()];
            row.extend(figures.clone().map(|figure| cell(figure).unwrap_or_default()));
            row.push(missed.join(", "));
            Some(row)
        };
        let headings = figures.clone().map(Figure::heading);
        let headings = ["Scenario"].into_iter().chain(headings).chain(["Missed"]);
        let brackets = if self.peer.is_some() { ". In brackets, the peer's" } else { "" };
        let lead = format!("Costs at {}{brackets}:", pace.name());
        let rows = SCENARIOS.iter().filter_map(row).collect();
        table(&lead, headings.map(String::from).collect(), rows)
    }

    /// Our own and the peer's, as [`Contender::outcome`] gives them.
    fn outcomes(&self, scenario: &Scenario, pace: Pace) -> [Option<Option<&Measurement>>; 2] {
        [Some(self.own), self.peer].map(|it| it?.outcome(scenario.name, pace.into()))
    }
}

fn missed(
    scenario: &Scenario,
    pace: Pace,
    outcome: Option<&Measurement>,
) -> impl Iterator<Item = (Figure, f64)> {
    let targets = scenario.targets(pace).into_iter();
    targets.filter(move |(figure, most)| !outcome.is_some_and(|it| it.meets(*figure, *most)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::schedule::Variant;

    const ONE: &str = "One new Service";
    const CREATED: &str = "100 Services created";
    const DELETED: &str = "100 Services deleted";
    const FIRST: &str = "First Service, 100 Nodes join by NIC";

    fn lasting(seconds: f64, is_cut_short: bool) -> Option<Measurement> {
        let mut measurement = Measurement::of(&[], is_cut_short);
        measurement.set(Seconds, Some(seconds));
        Some(measurement)
    }

    /// The cells after the scenario's name, in the table whose paragraph starts with `lead`.
    fn cells(record: &Record, lead: &str, name: &str) -> Vec<String> {
        let tables = tables(record);
        let mut lines = tables.lines().skip_while(|line| !line.starts_with(lead));
        let row = lines.find_map(|line| line.strip_prefix(&format!("| {name} "))).unwrap();
        row.split_terminator('|').skip(1).map(|cell| cell.trim().to_owned()).collect()
    }

    #[test]
    fn misses_limits_and_failures_are_shown_as_such() {
        let mut record = Record::default();
        for (name, own, peer) in [
            (ONE, lasting(28.0, false), lasting(23.0, false)),
            (CREATED, lasting(28.5, false), lasting(460.0, true)),
            (DELETED, lasting(46.0, false), Some(Measurement::never_started())),
            (FIRST, lasting(38.0, false), None),
        ] {
            record.set(Side::Own, name, Variant::Real, own);
            record.set(Side::Peer, name, Variant::Real, peer);
        }
        let row = |name| cells(&record, "Seconds", name);
        assert_eq!(row(ONE), ["23.0", "28.0 (1.22×)", "23.0 (1.00×)", "the peer"]);
        assert_eq!(row(CREATED), ["23.0", "28.5 (1.24×)", "over 460.0 (20×)", "28.0 s"]);
        assert_eq!(row(DELETED), ["23.0", "46.0 (2.0×)", "still starting", "28.8 s"]);
        assert_eq!(row(FIRST), ["38.0", "38.0 (1.00×)", "failed", ""]);
    }

    #[test]
    fn growth_divides_the_larger_job_by_the_smaller_whichever_is_the_usual_one() {
        let mut record = Record::default();
        for (name, usual, resized) in [(CREATED, 4.0, 2.0), (FIRST, 4.0, 84.0)] {
            record.set(Side::Own, name, Variant::OneSecond, lasting(usual, false));
            record.set(Side::Own, name, Variant::Resized, lasting(resized, false));
        }
        let row = |name| {
            let cells = cells(&record, "Growth", name);
            [&cells[..3], &cells[cells.len() - 1..]].concat()
        };
        assert_eq!(row(CREATED), ["a tenth", "2.0", "2.00 (2.0×)", ""]);
        assert_eq!(row(FIRST), ["ten times", "83.0", "84.0 (21×)", "Seconds"]);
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
