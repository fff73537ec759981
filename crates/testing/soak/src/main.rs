//! `cargo xtask soak`.

use std::collections::BTreeMap;
use std::process::ExitCode;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use clap::Parser;
use lazuli_soak::{Counts, History, Sabotage, Seed};

/// The work is mostly small allocations, which this does much faster than the system's allocator.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Play random histories against the simulator, and check the promises after every write
#[derive(Parser)]
#[command(bin_name = "cargo xtask soak")]
struct Flags {
    /// How many histories
    #[arg(default_value_t = 20_000)]
    count: u64,
    /// The first seed
    #[arg(long, default_value_t = 0)]
    from: u64,
    /// Threads; one for each core if not set
    #[arg(long)]
    jobs: Option<usize>,
    /// Cut this seed's history down to the steps that break a promise, and print all that happens
    #[arg(long, value_name = "SEED", conflicts_with_all = ["count", "from"])]
    replay: Option<Seed>,
    /// Leave out the volumes, and have far more bad edits and lost ledgers
    #[arg(long)]
    dense: bool,
    /// Leave out the leaving Nodes
    #[arg(long)]
    nobody_leaves: bool,
    /// Play variations of the histories that once broke a promise, or of these
    #[arg(long, value_name = "SEED", num_args = 0.., conflicts_with_all = ["replay", "dense", "nobody_leaves"])]
    vary: Option<Vec<Seed>>,
    /// Make Lazuli break a promise, to see the checker notice
    #[arg(long, value_name = "HOW")]
    sabotage: Option<Sabotage>,
}

impl Flags {
    fn history(&self, seed: &Seed) -> History {
        let mut history = seed.history();
        history.sabotage = self.sabotage;
        history
    }

    fn with_modes(&self, mut seed: Seed) -> Seed {
        seed.is_dense |= self.dense;
        seed.nobody_leaves |= self.nobody_leaves;
        seed
    }

    fn seed(&self, number: u64) -> Seed {
        let Some(origins) = &self.vary else {
            return self.with_modes(Seed { number, ..Seed::default() });
        };
        let mut seed = origins[(number % origins.len() as u64) as usize].clone();
        seed.variations.push(number);
        seed
    }
}

fn main() -> ExitCode {
    let mut flags = Flags::parse();
    if let Some(origins) = flags.vary.as_mut().filter(|it| it.is_empty()) {
        *origins = Seed::found();
    }
    let is_sound = match flags.replay.clone() {
        Some(seed) => {
            let outcome = flags.history(&flags.with_modes(seed)).shortened().trace();
            outcome.trace.iter().for_each(|line| println!("{line}"));
            outcome.violations.is_empty()
        }
        None => soak(&flags),
    };
    if is_sound { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn soak(flags @ &Flags { count, from, jobs, .. }: &Flags) -> bool {
    let (next, started) = (AtomicU64::new(0), Instant::now());
    let totals = Mutex::new((Counts::default(), BTreeMap::<String, Vec<String>>::new()));
    let work = || {
        let claim = || Some(next.fetch_add(1, Ordering::Relaxed)).filter(|it| *it < count);
        for number in std::iter::from_fn(claim) {
            let seed = flags.seed(from.wrapping_add(number));
            let outcome = flags.history(&seed).run();
            let (counts, broken) = &mut *totals.lock().unwrap_or_else(PoisonError::into_inner);
            *counts += outcome.counts;
            if let Some(violation) = outcome.violations.first() {
                println!("seed {seed}: {violation}");
                broken.entry(violation.kind()).or_default().push(seed.to_string());
            }
            if number % 1000 == 999 {
                eprintln!("{} of {count}", number + 1);
            }
        }
    };
    let jobs = jobs.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from));
    std::thread::scope(|scope| (0..jobs.max(1)).for_each(|_| drop(scope.spawn(work))));

    let (counts, broken) = totals.into_inner().unwrap_or_else(PoisonError::into_inner);
    let Counts { simulated, requests, writes, faults, stale_reads, meddlings, kills, drains } =
        counts;
    let (hours, seconds) = (simulated.as_secs() / 3600, started.elapsed().as_secs());
    println!("{count} histories, {hours} simulated hours, {seconds} s");
    println!("{requests} requests, {writes} writes checked, {drains} of them drains");
    println!(
        "{faults} faults, {stale_reads} stale reads, {meddlings} edits by others, {kills} kills"
    );
    println!("{} with a violation", broken.values().map(Vec::len).sum::<usize>());
    for (kind, seeds) in &broken {
        println!("{:7} {kind}, as in {}", seeds.len(), seeds[..seeds.len().min(5)].join(" "));
    }
    broken.is_empty()
}
