//! What a Node is told about its machine, whether that came from instance metadata or from ARM.

use std::net::IpAddr;

use azure::ResourceId;
use k8s_openapi::api::core::v1::NodeAddress;

use reconcile::{Family, Provider};

use crate::edit::{Edit, Network};
use crate::host::{
    BETA_LABELS, Host, INTERNAL, PROVIDED_ADDRESSES, REGION, SIZE, UNINITIALISED, ZONE,
};

pub(crate) const FAILED: &str = "NodeInitializationFailed";

const SUB_FAULT_DOMAIN: &str = "topology.kubernetes.azure.com/sub-fault-domain";
const INTERCONNECT_GROUP: &str = "topology.kubernetes.azure.com/interconnect-group";
const EXTERNAL: &str = "ExternalIP";
const LONGEST_LABEL_VALUE: usize = 63;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Style {
    /// A new Node's network is unavailable until its routes exist.
    pub wait_routes: bool,
    pub beta_labels: bool,
    /// The other Nodes are left to the agents on them.
    pub windows_only: bool,
}

/// What is set once, when a Node is initialised. What is not known is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Profile {
    pub id: ResourceId,
    pub size: String,
    pub location: String,
    pub zone: String,
    pub fault_domain: String,
    pub sub_fault_domain: String,
    pub interconnect_group: String,
}

/// One IP configuration of a machine. A NIC's primary one is listed before its others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    pub private: IpAddr,
    pub public: Option<IpAddr>,
    pub is_on_primary_nic: bool,
}

pub(crate) fn initialise(edit: &mut Edit, host: &Host, profile: &Profile, style: Style) {
    let region = profile.location.to_lowercase().replace(' ', "");
    let zone = match profile.zone.as_str() {
        "" => profile.fault_domain.clone(),
        zone => format!("{region}-{zone}"),
    };
    let labels = [
        (SIZE, &profile.size),
        (REGION, &region),
        (ZONE, &zone),
        (SUB_FAULT_DOMAIN, &profile.sub_fault_domain),
        (INTERCONNECT_GROUP, &profile.interconnect_group),
    ];
    // One value that the API server refuses would keep the taint on for ever.
    for (key, value) in labels.into_iter().filter(|(_, value)| is_label_value(value)) {
        let beta = BETA_LABELS.iter().find(|(stable, _)| style.beta_labels && *stable == key);
        for key in beta.map(|(_, beta)| *beta).into_iter().chain([key]) {
            edit.labels.insert(key.to_owned(), value.clone());
        }
    }
    if host.provider == Provider::Unset {
        edit.provider_id = Some(profile.id.provider_id());
    }
    // An unmanaged Node gets no route, so its wait would never end.
    if style.wait_routes && host.is_managed && host.is_network_unavailable.is_none() {
        edit.network = Some(Network::AwaitingRoutes);
    }
    lift_taint(edit, host);
}

pub(crate) fn lift_taint(edit: &mut Edit, host: &Host) {
    edit.initialises = true;
    edit.change_taints(host, |taints| taints.retain(|taint| taint.key != UNINITIALISED));
}

fn is_label_value(text: &str) -> bool {
    let is_edge = |it: char| it.is_ascii_alphanumeric();
    text.len() <= LONGEST_LABEL_VALUE
        && text.starts_with(is_edge)
        && text.ends_with(is_edge)
        && text.chars().all(|it| is_edge(it) || "-_.".contains(it))
}

/// The addresses that a Node should have, or `None` if it has them in any order.
///
/// Unless `machine` `is_certain`, a kind of address that it lacks stays as the Node has it.
pub(crate) fn addresses(
    host: &Host,
    machine: &[Address],
    is_certain: bool,
) -> Result<Option<Vec<NodeAddress>>, String> {
    let mut candidates = provided(host, machine)?;
    for family in Family::BOTH {
        let mut of_family = machine.iter().filter(|it| Family::of(it.private) == family);
        candidates.extend(of_family.find(|it| it.is_on_primary_nic));
    }
    if candidates.is_empty() {
        return Err("the machine has no private address".into());
    }
    let entry = |kind: &str, address: String| NodeAddress { type_: kind.into(), address };
    let found = candidates.iter().flat_map(|it| {
        let external = it.public.map(|public| entry(EXTERNAL, public.to_string()));
        [entry(INTERNAL, it.private.to_string())].into_iter().chain(external)
    });
    let kept = host.addresses.iter().filter(|_| !is_certain).cloned();

    let slot = |it: &NodeAddress| (it.type_.clone(), it.address.contains(':'));
    let mut wanted = vec![entry("Hostname", host.name.clone())];
    for address in found.chain(kept) {
        if !wanted.iter().any(|taken| slot(taken) == slot(&address)) {
            wanted.push(address);
        }
    }
    let is_same =
        wanted.len() == host.addresses.len() && wanted.iter().all(|it| host.addresses.contains(it));
    Ok((!is_same).then_some(wanted))
}

/// Whether the Node has the `wanted` addresses, and beside them only external ones.
pub(crate) fn has_only_more_public(host: &Host, wanted: &[NodeAddress]) -> bool {
    wanted.iter().all(|it| host.addresses.contains(it))
        && host.addresses.iter().all(|it| it.type_ == EXTERNAL || wanted.contains(it))
}

/// The configurations that the kubelet asks for, on any NIC.
fn provided<'a>(host: &Host, machine: &'a [Address]) -> Result<Vec<&'a Address>, String> {
    let entries = host.provided_addresses.split(',').map(str::trim).filter(|it| !it.is_empty());
    let find = |entry: &str| {
        let asked = entry.parse::<IpAddr>().ok()?;
        machine.iter().find(|it| it.private == asked || it.public == Some(asked))
    };
    let unknown = |entry| format!("{PROVIDED_ADDRESSES}: {entry:?} is no address of the machine");
    entries.map(|entry| find(entry).ok_or_else(|| unknown(entry))).collect()
}
