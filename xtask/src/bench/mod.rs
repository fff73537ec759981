//! `cargo xtask bench`. `docs/benchmark.md` describes the method.

mod chart;
mod disks;
mod figures;
mod floor;
mod groups;
mod growth;
mod job;
mod markdown;
mod nodes;
mod pace;
mod record;
mod report;
mod scenarios;
mod schedule;
mod services;
mod stage;
mod timeline;
mod trial;
mod watch;

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::stream::FuturesUnordered;
use futures::{StreamExt, stream};
use testkit::World;
use tokio::time::{Instant, timeout_at};

use self::figures::{Figure, Measurement};
use self::pace::Pace;
use self::record::{Record, Side};
use self::scenarios::{SCENARIOS, Scenario};
use self::schedule::{Entry, Part};
use self::trial::Trial;

/// Building a cluster partly waits, so this many keep two cores busy.
const BUILT_AT_ONCE: usize = 3;

#[derive(clap::Args)]
pub struct Options {
    /// Measure this controller instead of a release build of Lazuli
    #[arg(long, value_name = "PATH")]
    pub binary: Option<PathBuf>,
    /// Then run this controller through the same scenarios, and compare
    #[arg(long, value_name = "PATH", required_if_eq("only", "peer"))]
    peer: Option<PathBuf>,
    /// Run at this pace alone
    #[arg(long)]
    pace: Option<Pace>,
    /// Run this part alone
    #[arg(long, value_name = "PART")]
    only: Option<Part>,
    /// Run this many scenarios at once at the real pace, and of the peer's at either
    #[arg(long, value_name = "COUNT", default_value = "24")]
    side_by_side: NonZeroUsize,
    /// Stop a scenario after this long, and report how far it got
    #[arg(long, value_name = "SECONDS", default_value_t = 400)]
    limit: u64,
    /// Print the order and times of each scenario's writes
    #[arg(long)]
    writes: bool,
    /// Keep the figures in this JSON file. What it holds fills in what this run does not measure
    #[arg(long, value_name = "FILE")]
    record: Option<PathBuf>,
    /// Write the tables into docs/benchmark.md, and the chart beside it
    #[arg(long)]
    publish: bool,
    /// Run only the scenarios whose name contains one of these
    filter: Vec<String>,
}

impl Options {
    fn names(&self, scenario: &Scenario) -> bool {
        let name = scenario.name.to_lowercase();
        self.filter.is_empty() || self.filter.iter().any(|it| name.contains(&it.to_lowercase()))
    }

    fn selects(&self, entry: &Entry) -> bool {
        self.pace.is_none_or(|pace| pace == entry.variant.pace())
            && self.only.is_none_or(|part| part == entry.part())
    }
}

pub async fn run(binary: &Path, options: &Options) -> Result<()> {
    let named: Vec<_> = SCENARIOS.iter().filter(|it| options.names(it)).collect();
    ensure!(!named.is_empty(), "no scenario's name contains any of {:?}", options.filter);
    let mut record =
        options.record.as_deref().map_or_else(|| Ok(Record::default()), Record::open)?;
    let mut entries = Vec::new();
    let peer = options.peer.as_deref().map(|peer| (Side::Peer, peer));
    for (side, contender) in [(Side::Own, binary)].into_iter().chain(peer) {
        record.enter(side, contender)?;
        uncache(contender).with_context(|| format!("reading {}", contender.display()))?;
        entries.extend(Entry::all(side, contender, &named));
    }
    entries.retain(|entry| options.selects(entry));
    ensure!(!entries.is_empty(), "none of these scenarios is run in that way");

    let mut failed = Vec::new();
    for wave in schedule::waves(entries, options.side_by_side) {
        // Every cluster is built before any clock starts, since building takes all the cores.
        let worlds = stream::iter(&wave).map(|entry| async move {
            eprintln!("Preparing {}", entry.label());
            (entry, stage::set(&entry.job.stage, binary).await)
        });
        let worlds: Vec<_> = worlds.buffer_unordered(BUILT_AT_ONCE).collect().await;
        let turns = schedule::turns(wave.len()).map(|delay| Instant::now() + delay);
        let trials = worlds.into_iter().zip(turns).map(|((entry, world), turn)| async move {
            (entry, async { measure(entry, &world?, turn, options).await }.await)
        });
        let mut trials: FuturesUnordered<_> = trials.collect();
        while let Some((entry, outcome)) = trials.next().await {
            record.set(entry.side, entry.name, entry.variant, outcome.as_ref().ok().cloned());
            options.record.iter().try_for_each(|path| record.save(path))?;
            if let Err(error) = outcome {
                eprintln!("Failed {}: {error:#}", entry.label());
                failed.push(entry.label());
            }
        }
    }
    let tables = report::tables(&record);
    println!("\n{tables}");
    if options.publish {
        report::publish(&crate::root().join("docs"), &tables, &chart::draw(&record))?;
    }
    ensure!(failed.is_empty(), "these scenarios failed: {}", failed.join("; "));
    Ok(())
}

/// Linux maps a file that was just written in larger pieces than one read from disk, which adds up to 2 MiB.
fn uncache(binary: &Path) -> Result<()> {
    let file = std::fs::File::open(binary)?;
    file.sync_all()?;
    #[cfg(target_os = "linux")]
    rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed)?;
    Ok(())
}

async fn measure(
    entry: &Entry<'_>,
    world: &World,
    turn: Instant,
    options: &Options,
) -> Result<Measurement> {
    let pace = entry.variant.pace();
    stage::open(world, &entry.job.stage, pace);
    let mut trial = Trial::new(world, entry.binary, pace).not_before(turn);
    let deadline = turn + Duration::from_secs(options.limit);
    let outcome = timeout_at(deadline, entry.job.perform(&mut trial)).await;
    let measurement = trial.finish(outcome.ok().transpose()?.is_none()).await?;
    let took = measurement.show(Figure::Seconds).map(|it| format!(", {it} s")).unwrap_or_default();
    eprintln!("Measured {}{took}", entry.label());
    if options.writes {
        eprint!("{}", timeline::describe(&world.sim.calls()));
    }
    Ok(measurement)
}
