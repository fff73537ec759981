//! The seconds of each scenario at the real pace as an SVG bar chart, on a logarithmic axis.

use super::figures::Figure::Seconds;
use super::pace::Pace;
use super::record::{Record, Side};
use super::scenarios::SCENARIOS;
use super::schedule::Variant;

const WIDTH: f64 = 900.0;
/// Where the bars begin, to the right of the scenarios' names.
const LEFT: f64 = 340.0;
const TOP: f64 = 64.0;
const DECADE: f64 = 160.0;
const DECADES: i32 = 3;
const BAR: f64 = 15.0;
const GAP: f64 = 11.0;
const FLOOR_COLOUR: &str = "#aaa";

/// Each scenario has a bar for its floor, and one for each contender that was timed in it.
pub fn draw(record: &Record) -> String {
    let sides = [(Side::Own, "#1f5fbf"), (Side::Peer, "#d98a1f")];
    let sides: Vec<_> = sides
        .into_iter()
        .filter_map(|(side, colour)| Some((record.contender(side)?, colour)))
        .collect();
    let (mut bars, mut y) = (String::new(), TOP + GAP);
    for scenario in SCENARIOS {
        let timed = sides.iter().filter_map(|(contender, colour)| {
            let measurement = contender.get(scenario.name, Variant::Real)?;
            Some((measurement.get(Seconds)?, measurement.show(Seconds)?, *colour))
        });
        let mut timed: Vec<_> = timed.collect();
        let Some(floor) = scenario.floor(Pace::Real).filter(|_| !timed.is_empty()) else {
            continue;
        };
        timed.insert(0, (floor, format!("{floor:.1}"), FLOOR_COLOUR));
        bars += &text(LEFT - 10.0, y + BAR * timed.len() as f64 / 2.0, "end", scenario.name);
        for (seconds, label, colour) in timed {
            let length = (seconds.log10() * DECADE).clamp(1.0, DECADE * f64::from(DECADES));
            bars += &rectangle(LEFT, y, length, BAR - 2.0, colour);
            bars += &text(LEFT + length + 5.0, y + BAR / 2.0 - 1.0, "start", &label);
            y += BAR;
        }
        y += GAP;
    }
    let mut frame = text(
        16.0,
        20.0,
        "start",
        "Seconds against a simulated Azure at the real pace, on a logarithmic scale. Shorter is better.",
    );
    let legend = sides.iter().map(|(contender, colour)| (contender.name.as_str(), *colour));
    for ((name, colour), place) in [("floor", FLOOR_COLOUR)].into_iter().chain(legend).zip(0..) {
        let x = LEFT + DECADE * f64::from(place);
        frame += &rectangle(x, 39.0, 12.0, 12.0, colour);
        frame += &text(x + 18.0, 45.0, "start", name);
    }
    for power in 0..=DECADES {
        let x = LEFT + DECADE * f64::from(power);
        frame += &rectangle(x, TOP, 1.0, y - TOP, "#ddd");
        frame += &text(x, y + 12.0, "middle", &format!("{} s", 10f64.powi(power)));
    }
    let height = y + 30.0;
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{WIDTH}\" height=\"{height}\" \
         viewBox=\"0 0 {WIDTH} {height}\" font-family=\"sans-serif\" font-size=\"12\" fill=\"#222\">\n{}{frame}{bars}</svg>\n",
        rectangle(0.0, 0.0, WIDTH, height, "#fff")
    )
}

fn rectangle(x: f64, y: f64, width: f64, height: f64, colour: &str) -> String {
    format!(
        "<rect x=\"{x:.0}\" y=\"{y:.0}\" width=\"{width:.0}\" height=\"{height:.0}\" fill=\"{colour}\"/>\n"
    )
}

/// `y` is the middle of the line.
fn text(x: f64, y: f64, anchor: &str, words: &str) -> String {
    let (words, baseline) = (words.replace('&', "&amp;").replace('<', "&lt;"), y + 4.0);
    format!("<text x=\"{x:.0}\" y=\"{baseline:.0}\" text-anchor=\"{anchor}\">{words}</text>\n")
}
