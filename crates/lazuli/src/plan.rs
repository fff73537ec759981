//! `lazuli plan`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use azure::Config;
use clap::{Arg, Args, ValueEnum};
use inspect::manifest::{Manifests, TooLarge};
use inspect::preview::{Preview, Request, Verdict};
use inspect::survey::{self, Objects};
use inspect::terminal::{self, Page, progress};
use runtime::Options;
use runtime::process::{Source, read_file};

use crate::ceiling::Ceiling;
use crate::controller::{Choice, Nodes};
use crate::reading::{self, Output, ServiceName, Session};
use crate::values::pflag_syntax;

/// 1 is an error, and 2 is clap's.
const CHANGES: u8 = 3;
const REFUSED: u8 = 4;
const UNWANTED: u8 = 5;
const TOO_LARGE: u8 = 6;

const SIMULATED_CONFIG: &str = "{subscriptionId: subscription, resourceGroup: cluster, location: region, \
    vmType: vmss, vnetName: vnet, subnetName: nodes, securityGroupName: nsg}";

const EXAMPLES: &str = "Examples:
  lazuli plan --cloud-config azure.json
  lazuli plan --cloud-config azure.json -f service.yaml
  lazuli plan --cloud-config azure.json -f manifests/ --fail-on exposes,lost-addresses
  lazuli plan --cloud-config azure.json --delete web -n shop
  helm template ./chart | lazuli plan --simulate -f -

Exit codes:
  0  nothing would change; with --simulate or --fail-on, nothing else below applies
  1  an error, such as a read that failed or a broken manifest
  2  a wrong command line
  3  something would change; with --fail-on, only that the plan is not known in full
  4  a Service is refused
  5  a list that --fail-on names is not empty
  6  the manifests are too large or too deeply nested";

/// Show what the controller would change in Azure, without changing anything
#[derive(Args, Debug)]
#[command(after_help = EXAMPLES, args_override_self = true, mut_args(node_syntax))]
pub struct Flags {
    /// Plan as if these manifests had been applied: a file, a folder, or - for standard input
    #[arg(long, short, value_name = "PATH")]
    filename: Vec<PathBuf>,
    /// Also read the folders within a folder
    #[arg(long, short = 'R', requires = "filename")]
    recursive: bool,
    /// Plan as if these Services had been deleted
    #[arg(
        long,
        value_name = "[NAMESPACE/]NAME",
        value_delimiter = ',',
        conflicts_with = "simulate"
    )]
    delete: Vec<ServiceName>,
    /// Exit with 5 if one of these lists is not empty, and with 0 for other changes
    #[arg(long, value_name = "LISTS", value_delimiter = ',')]
    fail_on: Vec<List>,
    /// Plan the manifests for an empty, imagined cluster. It needs no cluster, no Azure and no azure.json
    #[arg(long, requires = "filename", conflicts_with_all = ["cloud_config_secret_name", "cluster_cidr"])]
    simulate: bool,
    /// The controllers to plan for, as for `lazuli controller`. Routes need --cluster-cidr
    #[arg(
        long,
        value_name = "LIST",
        default_value = "service,route,node-ipam",
        value_delimiter = ','
    )]
    #[arg(value_parser = crate::controller::parse_choice, allow_hyphen_values = true, conflicts_with = "simulate")]
    controllers: Vec<Choice>,
    /// Plan to replace the in-tree provider's security rules
    #[arg(long)]
    migrate_legacy_rules: bool,
    #[command(flatten)]
    reading: reading::Flags,
    #[command(flatten)]
    nodes: Nodes,
}

/// The lists of a plan that can fail a pipeline.
#[derive(Clone, Copy, Debug, ValueEnum)]
enum List {
    /// What becomes reachable
    Exposes,
    /// What stops being reachable
    Closes,
    /// Addresses that a Service no longer has
    LostAddresses,
    /// Whatever is removed or given up
    Destructive,
    /// Unknown annotations and the like
    Warnings,
}

impl List {
    fn is_empty(self, preview: &Preview) -> bool {
        match self {
            Self::Exposes => preview.exposes.is_empty(),
            Self::Closes => preview.closes.is_empty(),
            Self::LostAddresses => preview.lost_addresses.is_empty(),
            Self::Destructive => preview.destructive.is_empty(),
            Self::Warnings => preview.warnings.is_empty(),
        }
    }
}

/// The Node flags are the controller's, and take values as they do there. Its periods mean nothing here.
fn node_syntax(arg: Arg) -> Arg {
    let is_period =
        ["_period", "_frequency"].iter().any(|end| arg.get_id().as_str().ends_with(end));
    match arg.get_id().as_str() {
        "configure_cloud_routes" | "allocate_node_cidrs" | "migrate_legacy_rules" => {
            pflag_syntax(arg)
        }
        _ => arg.hide(is_period),
    }
}

pub async fn run(flags: Flags) -> Result<ExitCode> {
    let ceiling = flags.simulate.then(|| Ceiling::enforce(TOO_LARGE)).transpose()?;
    let preview = if flags.simulate { flags.simulation().await } else { flags.preview().await };
    let preview = match preview {
        Err(error) if error.is::<TooLarge>() => {
            terminal::note(format_args!("error: {}", terminal::causes(&error)));
            return Ok(TOO_LARGE.into());
        }
        preview => preview?,
    };
    let text = match flags.reading.output {
        Output::Json => terminal::json(&preview)?,
        Output::Text => {
            let mut page = Page::for_stdout();
            preview.write(&mut page);
            page.as_str().to_owned()
        }
    };
    // From here on, ending the process would leave half a plan on standard output.
    drop(ceiling);
    terminal::print(&text)?;
    let unwanted: Vec<_> = flags.fail_on.iter().filter(|it| !it.is_empty(&preview)).collect();
    for list in unwanted.iter().filter_map(|it| it.to_possible_value()) {
        terminal::note(format_args!("--fail-on: the list {} is not empty", list.get_name()));
    }
    Ok(ExitCode::from(match preview.verdict {
        Verdict::Refused => REFUSED,
        _ if !unwanted.is_empty() => UNWANTED,
        // A plan that is cut short has empty lists for no good reason, and must not pass.
        _ if !flags.fail_on.is_empty() && !preview.is_incomplete() => 0,
        // In an empty cluster everything is a change, and a pipeline wants to hear only of faults.
        Verdict::Changes if !flags.simulate => CHANGES,
        Verdict::Changes | Verdict::Unchanged => 0,
    }))
}

/// What a controller with these options would be asked.
pub async fn request(
    kube: &kube::Client,
    settings: services_plan::Settings,
    objects: Objects,
    options: &Options,
) -> Result<Request> {
    let settings =
        services_plan::Settings { migrate_legacy_rules: options.migrate_legacy_rules, ..settings };
    let selected = match &options.node_selector {
        Some(selector) => Some(survey::selected_nodes(kube, selector).await?),
        None => None,
    };
    let nodes = nodes_control::settings(options, settings.config.clone());
    let mut request = Request::new(settings, objects);
    (request.services, request.nodes, request.selected) = (options.services, nodes, selected);
    Ok(request)
}

impl Flags {
    async fn preview(&self) -> Result<Preview> {
        let mut options =
            self.nodes.options(&self.controllers, !self.nodes.cluster_cidr.is_empty())?;
        options.migrate_legacy_rules = self.migrate_legacy_rules;
        let Session { kube, mut azure, settings, objects } = self.reading.open().await?;
        let manifests = self.manifests(kube.default_namespace())?;
        let mut request = request(&kube, settings, objects, &options).await?;
        manifests.apply_services(&mut request)?;
        for service in &self.delete {
            let namespace = service.namespace(&self.reading)?.unwrap_or(kube.default_namespace());
            request.delete_service(namespace, &service.name)?;
        }
        request.objects.read_namespaces(&kube, &request.settings.config).await?;
        manifests.apply_namespaces(&mut request);
        let mut preview = progress("reading Azure", request.preview(&mut azure)).await?;
        preview.warnings.extend(manifests.warnings);
        Ok(preview)
    }

    async fn simulation(&self) -> Result<Preview> {
        let manifests = self.manifests("default")?;
        let mut request =
            Request::new(self.reading.settings(self.simulated_config()?)?, Objects::default());
        request.settings.migrate_legacy_rules = self.migrate_legacy_rules;
        manifests.apply_services(&mut request)?;
        manifests.apply_namespaces(&mut request);
        let mut preview = request.simulate().await?;
        preview.warnings.extend(manifests.warnings);
        Ok(preview)
    }

    fn manifests(&self, default_namespace: &str) -> Result<Manifests> {
        let namespace = self.reading.namespace.as_deref().unwrap_or(default_namespace);
        Manifests::load(&self.filename, self.recursive, namespace)
    }

    /// The environment holds credentials, and is not looked at.
    fn simulated_config(&self) -> Result<Config> {
        let Some(path) = &self.reading.cloud_config else {
            return Ok(Config::parse(SIMULATED_CONFIG.as_bytes(), &|_| None)?.config);
        };
        let without_environment =
            |text: &[u8], _: azure::config::Env<'_>| Config::parse(text, &|_| None);
        let parsed = Source::File(path.clone()).parse_with(read_file(path), without_environment)?;
        parsed
            .warnings
            .iter()
            .for_each(|warning| terminal::note(format_args!("warning: {warning}")));
        Ok(parsed.config)
    }
}
