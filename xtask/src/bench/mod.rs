//! `cargo xtask bench`. `docs/benchmark.md` describes the method.

mod disks;
mod figures;
mod groups;
mod nodes;
mod scenarios;

use std::collections::BTreeSet;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::Service;
use kube::ResourceExt;
use kube::api::{Api, PostParams};
use kube::runtime::watcher::{self, Event, watcher};
use sim::{Settings, Sim};
use testkit::{ApiServer, Controller, Launch, World, addresses, eventually_within, load_balancer};
use tokio::time::{sleep, timeout};

use self::figures::{Figure, Measurement};
use self::scenarios::{SCENARIOS, Scenario, Step, Work};
use crate::table;

/// Enough for a controller that serves one Service at a time.
const PATIENCE: Duration = Duration::from_secs(20 * 60);

/// Longer than the pause between two polls.
const QUIET: Duration = Duration::from_secs(2);

const REQUESTS_AT_ONCE: usize = 20;

pub async fn run(binary: &Path, filter: &str) -> Result<()> {
    // Another binary is a controller or the disk driver, and nothing else.
    let applies = |it: &&Scenario| match it.work {
        _ if binary.ends_with("lazuli") => true,
        Work::NodeCommand | Work::Refresh { .. } => false,
        Work::Attach(_) => binary.ends_with("azurediskplugin"),
        _ => !binary.ends_with("azurediskplugin"),
    };
    let scenarios: Vec<_> = SCENARIOS
        .iter()
        .filter(applies)
        .filter(|scenario| scenario.name.contains(filter))
        .collect();
    ensure!(!scenarios.is_empty(), "no scenario's name contains {filter:?}");
    let mut rows = vec![row("Scenario", |figure| figure.heading().into())];
    for scenario in scenarios {
        eprintln!("Measuring: {}", scenario.name);
        let measurement = measure(binary, scenario).await.context(scenario.name)?;
        rows.push(row(scenario.name, |figure| measurement.cell(figure, scenario.targets)));
    }
    println!("\n{} on a simulated Azure: throttling on, each write 1 s\n", binary.display());
    table::print(&rows);
    Ok(())
}

fn row(name: &str, cell: impl Fn(Figure) -> String) -> [String; Figure::ALL.len() + 1] {
    std::array::from_fn(|column| {
        column.checked_sub(1).map_or_else(|| name.into(), |index| cell(Figure::ALL[index]))
    })
}

async fn measure(binary: &Path, scenario: &Scenario) -> Result<Measurement> {
    let second = Duration::from_secs(1);
    let settings = Settings {
        write_duration: second,
        retry_after: Some(second),
        throttle: true,
        ..Settings::default()
    };
    let world = World::start_with(settings, &(scenario.cluster)()).await?;
    let (took, mut process) = match &scenario.work {
        Work::Services { prepare, measure } => {
            let mut controller = start(&world, binary, &[]).await?;
            for step in *prepare {
                perform(step, &world.api, &mut controller).await?;
            }
            settle(&world.sim).await?;
            world.sim.clear_calls();
            (perform(measure, &world.api, &mut controller).await?, controller.into())
        }
        Work::Join(grown) => nodes::join(&world, binary, &grown()).await?,
        Work::Refresh { repeats } => groups::refresh(&world, binary, *repeats).await?,
        Work::NodeCommand => nodes::initialise_one(&world, binary).await?,
        Work::Attach(count) => disks::attach(&world, binary, *count).await?,
    };
    // Calls that trail the last address are part of the cost.
    settle(&world.sim).await?;
    let measurement =
        Measurement { took, calls: world.sim.calls(), resident_bytes: process.resident_bytes()? };
    process.show_log_on_drop(false);
    Ok(measurement)
}

/// With every right, since another controller may need more than the chart grants.
async fn start(world: &World, binary: &Path, flags: &[&str]) -> Result<Controller> {
    let kubeconfig = world.api.kubeconfig().to_owned();
    Launch { kubeconfig, ..world.launch(binary) }.flags(flags).start().await
}

/// The time from the first request until a watch has seen the last Service get its address, or go.
async fn perform(step: &Step, api: &ApiServer, controller: &mut Controller) -> Result<Duration> {
    let (Step::Create(numbers) | Step::Delete(numbers)) = step;
    let names: BTreeSet<_> = numbers.clone().map(|number| format!("service-{number}")).collect();
    let mut events =
        watcher(Api::<Service>::namespaced(api.client(), "default"), watcher::Config::default())
            .boxed();
    while !matches!(events.try_next().await?, Some(Event::InitDone)) {}

    let start = Instant::now();
    let send =
        stream::iter(&names).map(Ok).try_for_each_concurrent(REQUESTS_AT_ONCE, async |name| {
            match step {
                Step::Create(_) => create(api, name).await,
                Step::Delete(_) => api.delete_service(name).await,
            }
        });
    let observe = async {
        let mut waiting = names.clone();
        while !waiting.is_empty() {
            if let Ok(event) = timeout(Duration::from_secs(1), events.try_next()).await
                && let Some(name) = finished(step, event?.context("the watch ended")?)
            {
                waiting.remove(&name);
            }
            controller.ensure_running()?;
            ensure!(start.elapsed() < PATIENCE, "{} Services are still waiting", waiting.len());
        }
        Ok(start.elapsed())
    };
    Ok(tokio::try_join!(send, observe)?.1)
}

/// A plain create: server-side apply would spend the shared cores on the API server.
async fn create(api: &ApiServer, name: &str) -> Result<()> {
    let service: Service = serde_json::from_value(load_balancer(name, 80))?;
    Api::namespaced(api.client(), "default").create(&PostParams::default(), &service).await?;
    Ok(())
}

/// The Service for which this event ends the step.
fn finished(step: &Step, event: Event<Service>) -> Option<String> {
    match (step, event) {
        (Step::Create(_), Event::Apply(service)) if !addresses(&service).is_empty() => {
            Some(service.name_any())
        }
        (Step::Delete(_), Event::Delete(service)) => Some(service.name_any()),
        _ => None,
    }
}

/// Waits until no operation runs and Azure has had no call for a while.
async fn settle(sim: &Sim) -> Result<()> {
    eventually_within(PATIENCE, "the controller to go quiet", async || {
        let before = sim.calls().len();
        sleep(QUIET).await;
        ensure!(sim.is_idle() && sim.calls().len() == before, "it is still calling Azure");
        Ok(())
    })
    .await
}
