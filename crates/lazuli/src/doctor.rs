//! `lazuli doctor`.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use azure::Parsed;
use clap::Parser;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use inspect::doctor::{Check, Cluster, Diagnosis, Level, Role, examine_objects};
use inspect::survey::Vitals;
use inspect::terminal::{self, Page, causes, progress};
use k8s_openapi::jiff::Timestamp;

use crate::reading::{self, Output};
use crate::values;

const AFTER_HELP: &str = "\
Example:
  lazuli doctor --cloud-config azure.json --role controller,disk

Exit codes: 0 all is well, 3 a problem, 4 only warnings or checks that could not be made, 1 an error.";

/// Check the cluster's health, the configuration, the login, the permissions and the resources in Azure
#[derive(Debug, Parser)]
#[command(after_help = AFTER_HELP)]
pub struct Flags {
    /// The commands that this identity is to run; reader stands for plan, explain and doctor
    #[arg(long, value_delimiter = ',', default_value = "controller", value_parser = role())]
    role: Vec<Role>,
    /// How long a Service, Node or disk attachment may wait before it counts as stuck
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = values::duration)]
    grace_period: Duration,
    /// The controller's: the Lease that its leader holds
    #[arg(long, value_name = "NAME", default_value = "cloud-controller-manager")]
    leader_elect_resource_name: String,
    /// Print this role's definition for az role definition create, and do nothing else
    #[arg(long, value_name = "ROLE", value_parser = role(), exclusive = true)]
    print_role: Option<Role>,
    #[command(flatten)]
    reading: reading::Flags,
}

fn role() -> impl TypedValueParser<Value = Role> {
    PossibleValuesParser::new(Role::ALL.map(Role::name)).try_map(|name| name.parse::<Role>())
}

pub async fn run(flags: Flags) -> Result<ExitCode> {
    if let Some(role) = flags.print_role {
        terminal::print(role.definition())?;
        return Ok(ExitCode::SUCCESS);
    }
    let diagnosis = diagnose(&flags).await;
    let mut page = Page::for_stdout();
    diagnosis.render(&mut page);
    match flags.reading.output {
        Output::Text => terminal::print(page.as_str())?,
        Output::Json => terminal::print(&terminal::json(&diagnosis)?)?,
    }
    Ok(diagnosis.exit_code().into())
}

async fn diagnose(flags: &Flags) -> Diagnosis {
    let Flags { role, reading, .. } = flags;
    let mut diagnosis = Diagnosis::default();
    let settings = reading.config().await.and_then(|Parsed { config, warnings }| {
        let warn =
            |it| Check::Configuration.finds(Level::Warning, it, "Correct the key, or remove it.");
        diagnosis.extend(warnings.into_iter().map(warn));
        reading.settings(config)
    });
    let settings = match settings {
        Ok(settings) => settings,
        Err(error) => {
            let remedy = "Correct it: no command starts with it as it is.";
            diagnosis.add(Check::Configuration.finds(Level::Problem, causes(&error), remedy));
            diagnosis.skip_from(Check::Kubernetes, "it needs the configuration");
            return diagnosis;
        }
    };
    let config = &settings.config;
    if diagnosis.findings().is_empty() {
        let text = format!("resource group {} in {}", config.group.name, config.location);
        diagnosis.add(Check::Configuration.ok(text));
    }

    let namespace = reading.namespace.as_deref();
    let list = async {
        let kube = reading.kube().await?;
        let mut objects = reading.objects(&kube, config).await?;
        let (leases, lease) = (reading.leases(&kube), &flags.leader_elect_resource_name);
        let vitals = Vitals::read(&kube, &leases, lease, &mut objects, namespace).await;
        anyhow::Ok((objects, vitals))
    };
    // Taken first, so that slow reads make nothing look older than it was.
    let (now, grace) = (Timestamp::now(), flags.grace_period);
    let read = progress("reading Kubernetes", list).await;
    diagnosis.add(match &read {
        Ok((objects, _)) => examine_objects(objects, config),
        Err(error) => {
            let remedy = "Use a kubeconfig that may list Services and Nodes.";
            Check::Kubernetes.finds(Level::Unchecked, causes(error), remedy)
        }
    });
    let cluster = read.as_ref().ok();
    let cluster =
        cluster.map(|(objects, vitals)| Cluster { objects, vitals, now, grace, namespace });
    let examine = diagnosis.examine(&settings, cluster, arm::Options::default(), role);
    progress("reading Azure", examine).await;
    diagnosis
}
