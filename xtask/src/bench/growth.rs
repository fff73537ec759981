//! The table of what ten times the job costs.

use super::figures::Figure::{self, Cpu, Megabytes, Polls, Reads, Resident, Seconds, Writes};
use super::figures::Measurement;
use super::floor;
use super::markdown::{Row, table, times};
use super::pace::Pace;
use super::record::Contender;
use super::scenarios::{SCENARIOS, Scale, Scenario};
use super::schedule::Variant;

const FIGURES: [Figure; 7] = [Seconds, Writes, Reads, Polls, Megabytes, Cpu, Resident];
/// Ten, and the tenth by which two runs differ.
const FASTER_THAN_THE_JOB: f64 = 11.0;

pub fn growth_table(own: &Contender) -> Option<String> {
    let lead = "Growth, at 1 s a write. Each figure is that of the other size, and in brackets is \
                the larger job's divided by the smaller's:";
    let headings = ["Scenario", "Other size", "Floor"]
        .into_iter()
        .chain(FIGURES.map(Figure::heading))
        .chain(["Grows faster than the job"]);
    let rows = SCENARIOS.iter().filter_map(|scenario| row(own, scenario));
    table(lead, headings.map(String::from).collect(), rows.collect())
}

fn row(own: &Contender, scenario: &Scenario) -> Option<Row> {
    let (scale, resized) = (scenario.other_scale?, own.outcome(scenario.name, Variant::Resized)?);
    let usual = own.get(scenario.name, Variant::OneSecond);
    let growth = |figure| {
        let (smaller, larger) =
            if scale == Scale::Tenth { (resized?, usual?) } else { (usual?, resized?) };
        ratio(larger, smaller, figure)
    };
    let cell = |figure| {
        let growth = growth(figure).map(|it| format!(" ({})", times(it))).unwrap_or_default();
        Measurement::cell(resized, figure).map(|it| it + &growth).unwrap_or_default()
    };
    let floor = floor::of(&(scenario.job)(scale), Pace::OneSecond);
    let faster =
        FIGURES.into_iter().filter(|it| growth(*it).is_some_and(|it| it > FASTER_THAN_THE_JOB));
    let mut row = vec![
        scenario.name.into(),
        if scale == Scale::Tenth { "a tenth" } else { "ten times" }.into(),
        floor.map(|it| format!("{it:.1}")).unwrap_or_default(),
    ];
    row.extend(FIGURES.map(cell));
    row.push(faster.map(Figure::heading).collect::<Vec<_>>().join(", "));
    Some(row)
}

/// A smaller figure that is too small to measure counts as the least that is not.
fn ratio(larger: &Measurement, smaller: &Measurement, figure: Figure) -> Option<f64> {
    let larger = larger.get(figure).filter(|it| *it > 0.0 && !smaller.is_cut_short)?;
    Some(larger / smaller.get(figure)?.max(figure.resolution()))
}
