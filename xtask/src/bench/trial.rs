//! One binary's run through one scenario: its process, and the meters on it.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use sim::CallKind;
use testkit::{Controller, Launch, Process, World};
use tokio::time::{self, sleep, sleep_until};

use super::figures::{Figure, Measurement};
use super::pace::Pace;

/// The share of a core that a process with nothing to do may use.
const IDLING: f64 = 0.02;
/// ARM's bucket of reads refills by one in this time, and is full after 250.
const REFILL: Duration = Duration::from_millis(40);

pub struct Trial<'a> {
    pub world: &'a World,
    pub binary: &'a Path,
    quiet: Duration,
    turn: time::Instant,
    subject: Option<Subject>,
    start: Option<Meters>,
    took: Option<Duration>,
}

enum Subject {
    Controller(Controller),
    Other(Process),
}

struct Meters {
    at: Instant,
    cpu: Duration,
    /// The count and the seconds of a controller's plans, if it tells them.
    plans: Option<(f64, f64)>,
}

impl<'a> Trial<'a> {
    pub fn new(world: &'a World, binary: &'a Path, pace: Pace) -> Self {
        let (quiet, turn) = (pace.quiet(), time::Instant::now());
        Self { world, binary, quiet, turn, subject: None, start: None, took: None }
    }

    /// Makes the clock wait for its turn among trials that run side by side.
    pub fn not_before(self, turn: time::Instant) -> Self {
        Self { turn, ..self }
    }

    /// With every right, since another controller may need more than the chart and the role grant.
    fn launch(&self, flags: &[&str]) -> Launch {
        let launch = self.world.launch(self.binary).flags(flags);
        let subcommand =
            launch.subcommand.filter(|_| !self.binary.ends_with("cloud-controller-manager"));
        Launch {
            kubeconfig: self.world.api.kubeconfig().to_owned(),
            subcommand,
            has_role: false,
            ..launch
        }
    }

    pub fn spawn_controller(&mut self) -> Result<()> {
        self.subject = Some(Subject::Controller(self.launch(&[]).spawn()?));
        Ok(())
    }

    /// Returns once it has finished whatever it does at a start, and Azure has made up for its reads.
    pub async fn start_controller(&mut self, flags: &[&str]) -> Result<()> {
        self.subject = Some(Subject::Controller(self.launch(flags).start().await?));
        self.settle().await?;
        self.let_reads_refill().await;
        Ok(())
    }

    pub async fn let_reads_refill(&self) {
        let calls = self.world.sim.call_count().min(250) as u32;
        sleep((REFILL * calls).saturating_sub(self.quiet)).await;
    }

    /// Makes this the process that is measured.
    pub fn adopt(&mut self, process: Process) {
        self.subject = Some(Subject::Other(process));
    }

    pub fn process(&mut self) -> Result<&mut Process> {
        Ok(match self.subject.as_mut().context("the process has not started")? {
            Subject::Controller(controller) => controller,
            Subject::Other(process) => process,
        })
    }

    /// Everything is counted from here on. Before the process exists, its whole life counts.
    pub async fn start_clock(&mut self) -> Result<()> {
        sleep_until(self.turn).await;
        self.start = Some(self.meters().await?);
        self.world.sim.clear_calls();
        Ok(())
    }

    /// The work is done, and took the time since [`Trial::start_clock`].
    pub fn stop_clock(&mut self) {
        self.took = self.start.as_ref().map(|start| start.at.elapsed());
    }

    /// The work is done, and this is the time that counts.
    pub fn took(&mut self, time: Duration) {
        self.took = Some(time);
    }

    /// Waits until no operation runs, and the process has neither called Azure nor worked for a while.
    pub async fn settle(&mut self) -> Result<()> {
        let (sim, idling) = (&self.world.sim, self.quiet.mul_f64(IDLING));
        // A node never stops asking instance metadata for scheduled events.
        let count = || sim.calls().iter().filter(|it| it.kind != CallKind::Metadata).count();
        loop {
            let (calls, cpu, was_idle) = (count(), self.process()?.cpu_time()?, sim.is_idle());
            sleep(self.quiet).await;
            self.process()?.ensure_running()?;
            if was_idle && count() == calls && self.process()?.cpu_time()? <= cpu + idling {
                return Ok(());
            }
        }
    }

    /// Its log is shown when it is dropped, unless all went well.
    pub fn hide_log(&mut self) -> Result<()> {
        self.process().map(|process| process.show_log_on_drop(false))
    }

    pub async fn finish(mut self, is_cut_short: bool) -> Result<Measurement> {
        self.hide_log()?;
        let Some(start) = self.start.take() else { return Ok(Measurement::never_started()) };
        let mebibytes = |bytes| Some(bytes as f64 / f64::from(1 << 20));
        let (peak, anonymous) =
            (self.process()?.peak_resident_bytes()?, self.process()?.anonymous_bytes()?);
        let mut measurement = Measurement::of(&self.world.sim.calls(), is_cut_short);
        let end = self.meters().await?;
        let took = self.took.or(is_cut_short.then(|| end.at - start.at));
        measurement.set(Figure::Seconds, took.map(|took| took.as_secs_f64()));
        measurement.set(Figure::Cpu, Some((end.cpu - start.cpu).as_secs_f64()));
        measurement.set(Figure::Resident, mebibytes(peak));
        measurement.set(Figure::Anonymous, mebibytes(anonymous));
        if let Some((count, seconds)) = end.plans {
            let (count_before, seconds_before) = start.plans.unwrap_or_default();
            let (count, seconds) = (count - count_before, seconds - seconds_before);
            measurement.set(Figure::Plans, Some(count));
            measurement.set(Figure::PlanMillis, (count > 0.0).then(|| seconds / count * 1000.0));
        }
        Ok(measurement)
    }

    async fn meters(&mut self) -> Result<Meters> {
        let plans = self.plans().await;
        let cpu = self.process().map_or(Ok(Duration::ZERO), |process| process.cpu_time())?;
        Ok(Meters { at: Instant::now(), cpu, plans })
    }

    async fn plans(&self) -> Option<(f64, f64)> {
        let Some(Subject::Controller(controller)) = &self.subject else { return None };
        let read = async |part| {
            controller
                .metric(&self.world.api, &format!("lazuli_plan_duration_seconds_{part}"))
                .await
                .ok()
        };
        Some((read("count").await?, read("sum").await?))
    }
}
