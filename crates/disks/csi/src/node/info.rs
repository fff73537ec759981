//! What the node tells Kubernetes about itself: its ID, its zone and how many disks it takes.

use std::time::Duration;

use arm::metadata::Compute;
use azure::Name;
use azure::model::DiskHost;
use disks_plan::device::{disk_limit, is_machines_own};
use k8s_openapi::api::core::v1::Node;
use kube::Api;
use reconcile::Labels;
use tokio::time::timeout;
use tonic::Status;

use super::{Options, Result, Sources};
use crate::csi::{NodeGetInfoResponse, Topology};

/// For a source that only adds to an answer.
const PATIENCE: Duration = Duration::from_secs(5);
const ZONE: &str = "topology.kubernetes.io/zone";
const REGION: &str = "topology.kubernetes.io/region";
const SIZE: &str = "node.kubernetes.io/instance-type";

#[derive(Default)]
struct Facts {
    location: Name,
    /// `<region>-<number>`.
    zone: Option<String>,
    size: Name,
    /// The name and the `createOption` of each data disk.
    disks: Vec<(Name, Name)>,
}

#[derive(Clone, Copy, PartialEq)]
enum Source {
    Metadata,
    Arm,
    Labels,
}

pub async fn describe(options: &Options, sources: &Sources) -> Result<NodeGetInfoResponse> {
    let facts = if options.support_zone || options.volume_attach_limit.is_none() {
        facts(options, sources).await?
    } else {
        Facts::default()
    };
    let node_id = match &sources.metadata {
        Some(_) if options.node_id_from_metadata => host_name(&machine(sources).await?),
        _ => None,
    };
    let zone = facts.zone.clone().filter(|_| options.support_zone);
    let own_key = format!("topology.{}/zone", options.driver_name);
    let mut segments = Labels::from([(own_key, zone.clone().unwrap_or_default())]);
    segments.extend(zone.map(|zone| (ZONE.to_owned(), zone)));
    Ok(NodeGetInfoResponse {
        node_id: node_id.unwrap_or_else(|| options.node_name.clone()),
        max_volumes_per_node: limit(options, sources, facts).await.into(),
        accessible_topology: Some(Topology { segments }),
    })
}

/// The kubelet asks once and keeps the answer, so an error is better than a guess.
async fn facts(options: &Options, sources: &Sources) -> Result<Facts> {
    let mut failures = Vec::new();
    let order = match options.node_info_from_labels {
        true => [Source::Labels, Source::Metadata, Source::Arm],
        false => [Source::Metadata, Source::Arm, Source::Labels],
    };
    let ask = async |source| match (source, sources.controller.get()) {
        (Source::Metadata, _) => machine(sources).await.map(from_metadata),
        (Source::Arm, Some(it)) => it.machine_of(&options.node_name).await.map(from_arm),
        (Source::Arm, None) => Err(Status::unavailable("there is no connection to ARM")),
        (Source::Labels, _) => from_labels(options, sources).await,
    };
    for source in order {
        match ask(source).await {
            // Labels do not show the machine's own disks.
            Ok(facts)
                if matches!(source, Source::Labels) && options.volume_attach_limit.is_none() =>
            {
                for other in order.into_iter().skip_while(|it| *it != source).skip(1) {
                    if let Ok(Ok(Facts { disks, .. })) = timeout(PATIENCE, ask(other)).await {
                        return Ok(Facts { disks, ..facts });
                    }
                }
                return Ok(facts);
            }
            Ok(facts) => return Ok(facts),
            Err(failure) => failures.push(failure.message().to_owned()),
        }
    }
    let failures = failures.join("; ");
    Err(Status::unavailable(format!("the node's zone and size are unknown: {failures}")))
}

async fn machine(sources: &Sources) -> Result<Compute> {
    let metadata = sources.metadata.as_ref();
    let metadata =
        metadata.ok_or_else(|| Status::unavailable("instance metadata is not in use"))?;
    let instance = metadata.instance().await;
    Ok(instance.map_err(|error| Status::unavailable(error.to_string()))?.compute)
}

fn zone(location: &str, number: &str) -> Option<String> {
    (!number.is_empty()).then(|| format!("{}-{number}", location.to_ascii_lowercase()))
}

fn from_metadata(machine: Compute) -> Facts {
    let disks = machine.storage_profile.data_disks.into_iter();
    Facts {
        zone: zone(&machine.location, &machine.zone),
        location: machine.location,
        size: machine.vm_size,
        disks: disks.map(|it| (it.name, it.create_option)).collect(),
    }
}

fn from_arm(machine: DiskHost) -> Facts {
    let disks = machine.data_disks().iter();
    Facts {
        zone: machine.zones.first().and_then(|number| zone(&machine.location, number)),
        location: machine.location.as_str().into(),
        size: machine.size().unwrap_or_default(),
        disks: disks.filter_map(|it| it.name.clone().zip(it.create_option.clone())).collect(),
    }
}

async fn from_labels(options: &Options, sources: &Sources) -> Result<Facts> {
    let client = sources.kubernetes.clone();
    let client = client.ok_or_else(|| Status::unavailable("there is no Kubernetes client"))?;
    let node = Api::<Node>::all(client).get_metadata(&options.node_name).await;
    let node = node.map_err(|error| Status::unavailable(format!("reading the Node: {error}")))?;
    let labels = node.metadata.labels.unwrap_or_default();
    // The cloud provider sets these together. Until it has, no zone label does not mean no zone.
    let size = labels.get(SIZE);
    let size = size.ok_or_else(|| Status::unavailable(format!("the Node has no {SIZE} yet")))?;
    // Outside zones the label holds a fault domain, which is a bare number.
    let zone = labels.get(ZONE).filter(|zone| zone.contains('-')).cloned();
    let location = labels.get(REGION).map_or("", String::as_str);
    Ok(Facts { location: location.into(), zone, size: size.as_str().into(), disks: Vec::new() })
}

async fn limit(options: &Options, sources: &Sources, facts: Facts) -> u32 {
    if let Some(limit) = options.volume_attach_limit {
        return limit;
    }
    let published = match &sources.disk_limit {
        Some(ask) => ask(facts.location, facts.size.clone()).await,
        None => None,
    };
    let slots = published.unwrap_or_else(|| disk_limit(&facts.size));
    let volumes = if facts.disks.is_empty() { None } else { volumes(options, sources).await };
    let own =
        facts.disks.iter().filter(|(name, how)| is_machines_own(name, how, volumes.as_deref()));
    // The reserved slots are meant for those very disks.
    let taken = options.reserved_data_disk_slots.max(own.count() as u32);
    // Zero would mean that there is no limit.
    slots.saturating_sub(taken).max(1)
}

/// The volumes that Kubernetes knows to be on the Node.
async fn volumes(options: &Options, sources: &Sources) -> Option<Vec<String>> {
    let node = Api::<Node>::all(sources.kubernetes.clone()?).get(&options.node_name).await.ok()?;
    let status = node.status.unwrap_or_default();
    let attached = status.volumes_attached.into_iter().flatten().map(|it| it.name);
    Some(attached.chain(status.volumes_in_use.into_iter().flatten()).collect())
}

/// `None` in a flexible scale set, where a VM's name does not give its host name.
fn host_name(machine: &Compute) -> Option<String> {
    if machine.vm_scale_set_name.is_empty() {
        return Some(machine.name.to_string()).filter(|name| !name.is_empty());
    }
    // Only a uniform set's instance has a bare number as the last part of its ID.
    let instance: u64 = machine.resource_id.name().parse().ok()?;
    let digit = |place| char::from_digit((instance / 36u64.pow(place) % 36) as u32, 36);
    let suffix: String = (0..6).rev().filter_map(digit).collect();
    Some(format!("{}{suffix}", machine.vm_scale_set_name))
}
