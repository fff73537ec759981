//! `lazuli explain`.

use std::net::IpAddr;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;
use inspect::explain::{Facts, Network, explain};
use inspect::survey::plan_once_taken_up;
use inspect::terminal::{self, Page, progress};
use k8s_openapi::api::core::v1::Event;
use kube::api::ListParams;
use kube::{Api, ResourceExt};
use reconcile::ServiceId;

use crate::reading::{self, Output, ServiceName, Session};

const AFTER_HELP: &str = "\
Example:
  lazuli explain default/web --from 203.0.113.7 --cloud-config azure.json

Exit codes: 0 open, 3 broken, 4 pending, 5 open in part, 6 cannot be told, 7 not Lazuli's Service, 1 an error.";

/// Follow a Service's packets through Azure, and say where they stop
#[derive(Debug, Parser)]
#[command(after_help = AFTER_HELP)]
pub struct Flags {
    /// The Service. Without a namespace it is looked for in the context's, and then in default
    #[arg(value_name = "[NAMESPACE/]NAME")]
    service: ServiceName,
    /// Answer for this one source, instead of for all that the Service is meant for
    #[arg(long, value_name = "IP")]
    from: Option<IpAddr>,
    #[command(flatten)]
    reading: reading::Flags,
}

pub async fn run(Flags { service, from, reading }: Flags) -> Result<ExitCode> {
    let (given, name) = (service.namespace(&reading)?, service.name.clone());
    let Session { kube, mut azure, settings, mut objects } = reading.open().await?;
    let usual = [kube.default_namespace(), "default"];
    let found = usual.into_iter().find(|namespace| objects.service(namespace, &name).is_some());
    let namespace = given.or(found).unwrap_or(usual[0]).to_owned();
    let (config, key) = (&*settings.config, format!("{namespace}/{name}"));
    let service = objects.service(&namespace, &name).cloned();
    let service = &service.with_context(|| format!("there is no Service {key}"))?;
    objects.list_slices(&kube, &namespace, &name).await?;
    let uid = service.uid().unwrap_or_default();
    // Events only add to the answer, and the controller's own account may not list them.
    let about = ListParams::default().fields(&format!("involvedObject.uid={uid},type=Warning"));
    let events = Api::<Event>::namespaced(kube, &namespace).list(&about).await;

    let (cluster, id) = (objects.cluster(config), ServiceId::from_uid(&uid));
    let nodes: Vec<_> = cluster.nodes.values().cloned().collect();
    let read = async {
        if !cluster.services.contains_key(&id) {
            return Ok(Default::default());
        }
        let plan = plan_once_taken_up(&settings, &objects, &mut azure).await;
        anyhow::Ok((plan, Network::read(azure.arm(), config, service, &nodes).await?))
    };
    let (plan, network) = progress("reading Azure", read).await?;
    let explanation = explain(&Facts {
        config,
        service,
        slices: objects.slices.get(&key).map_or(&[], Vec::as_slice),
        events: events.as_ref().map_or(&[], |list| &list.items),
        nodes: &nodes,
        report: plan.services.get(&id),
        network: &network,
        from: from.map(|it| it.to_canonical()),
    });
    let mut page = Page::for_stdout();
    explanation.render(&mut page);
    match reading.output {
        Output::Text => terminal::print(page.as_str())?,
        Output::Json => terminal::print(&terminal::json(&explanation)?)?,
    }
    Ok(explanation.verdict.exit_code().into())
}
