//! The keys that shape load balancers.

use std::collections::BTreeSet;

use super::table::Table;
use super::{LabelSelector, Result};
use crate::Name;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sku {
    Basic,
    Standard,
}

/// How machines join a backend pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PoolType {
    /// The machine's NIC names the pool.
    NodeIpConfiguration,
    /// The pool lists the Node's address.
    NodeIp,
}

/// The load balancers whose pools someone else fills.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PreConfigured {
    None,
    Internal,
    External,
    All,
}

/// How Services with `externalTrafficPolicy: Cluster` are probed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ProbeMode {
    ServiceNodePort,
    Shared { port: u16, path: String },
}

/// One of several Standard load balancers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BalancerConfig {
    pub name: Name,
    pub primary_vm_set: Name,
    pub allow_service_placement: bool,
    pub service_selector: Option<LabelSelector>,
    pub namespace_selector: Option<LabelSelector>,
    pub node_selector: Option<LabelSelector>,
}

impl Sku {
    pub(super) fn read(file: &Table<'_>) -> Result<Self> {
        const KEY: &str = "loadBalancerSku";
        file.is_on_given("serviceGatewayEnabled", false, NO_GATEWAY)?;
        refuse_gateway(file, KEY, "service")?;
        let choices = [("standard", Self::Standard), ("basic", Self::Basic)];
        Ok(file.choice(KEY, &choices)?.unwrap_or(Self::Standard))
    }
}

impl PoolType {
    pub(super) fn read(file: &Table<'_>) -> Result<Self> {
        const KEY: &str = "loadBalancerBackendPoolConfigurationType";
        refuse_gateway(file, KEY, "podIP")?;
        let choices =
            [("nodeIPConfiguration", Self::NodeIpConfiguration), ("nodeIP", Self::NodeIp)];
        Ok(file.choice(KEY, &choices)?.unwrap_or(Self::NodeIpConfiguration))
    }
}

const NO_GATEWAY: &str = "Service Gateway is not supported";

fn refuse_gateway(file: &Table<'_>, key: &'static str, value: &str) -> Result<()> {
    if file.text(key)?.is_some_and(|text| text.eq_ignore_ascii_case(value)) {
        return Err(
            file.error(key, format!("{value} selects Service Gateway, which is not supported"))
        );
    }
    Ok(())
}

impl PreConfigured {
    pub fn covers(self, internal: bool) -> bool {
        match self {
            Self::None => false,
            Self::Internal => internal,
            Self::External => !internal,
            Self::All => true,
        }
    }

    pub(super) fn read(file: &Table<'_>) -> Result<Self> {
        let choices =
            [("internal", Self::Internal), ("external", Self::External), ("all", Self::All)];
        Ok(file
            .choice("preConfiguredBackendPoolLoadBalancerTypes", &choices)?
            .unwrap_or(Self::None))
    }
}

pub const KUBE_PROXY_HEALTH_PORT: u16 = 10256;

impl ProbeMode {
    pub(super) fn read(file: &Table<'_>) -> Result<Self> {
        const PORT: &str = "clusterServiceSharedLoadBalancerHealthProbePort";
        let port = u16::try_from(file.count(PORT)?.unwrap_or(KUBE_PROXY_HEALTH_PORT.into()))
            .map_err(|_| file.error(PORT, "must be a port, at most 65535"))?;
        let path = file.text("clusterServiceSharedLoadBalancerHealthProbePath")?;
        let choices = [("servicenodeport", false), ("shared", true)];
        Ok(match file.choice("clusterServiceLoadBalancerHealthProbeMode", &choices)? {
            Some(true) => Self::Shared { port, path: path.unwrap_or("/healthz").to_owned() },
            _ => Self::ServiceNodePort,
        })
    }
}

impl BalancerConfig {
    pub(super) fn read_all(file: &Table<'_>, sku: Sku, pool_type: PoolType) -> Result<Vec<Self>> {
        const KEY: &str = "multipleStandardLoadBalancerConfigurations";
        let tables = file.tables(KEY)?;
        if tables.is_empty() {
            return Ok(Vec::new());
        }
        if sku == Sku::Basic {
            file.warn(KEY, "needs loadBalancerSku standard; ignored");
            return Ok(Vec::new());
        }
        if pool_type != PoolType::NodeIp {
            return Err(file.error(KEY, "needs loadBalancerBackendPoolConfigurationType nodeIP"));
        }
        let (mut names, mut vm_sets) = (BTreeSet::new(), BTreeSet::new());
        let read = |table: &Table<'_>| {
            let balancer = Self {
                name: unique(table, "name", &mut names)?,
                primary_vm_set: unique(table, "primaryVMSet", &mut vm_sets)?,
                allow_service_placement: table.flag("allowServicePlacement")?.unwrap_or(true),
                service_selector: LabelSelector::read(table, "serviceLabelSelector")?,
                namespace_selector: LabelSelector::read(table, "serviceNamespaceSelector")?,
                node_selector: LabelSelector::read(table, "nodeSelector")?,
            };
            // Upstream's run-time state, which programs that marshal its struct write out.
            table.accept("activeServices");
            table.accept("activeNodes");
            table.warn_of_unknown_keys();
            Ok(balancer)
        };
        tables.iter().map(read).collect()
    }
}

fn unique(table: &Table<'_>, key: &'static str, taken: &mut BTreeSet<Name>) -> Result<Name> {
    let name = table.name(key)?.ok_or_else(|| table.missing(key, "is required"))?;
    if !taken.insert(name.clone()) {
        return Err(table.error(key, format!("{name:?} is used by an earlier entry")));
    }
    Ok(name)
}
