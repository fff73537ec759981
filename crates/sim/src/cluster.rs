//! A ready-made cluster to seed the simulator with.

use std::net::{Ipv4Addr, Ipv6Addr};

use serde_json::{Value, json};

use crate::agent_pools::{self, Pool};
use crate::json::Json;

pub const SUBSCRIPTION: &str = "00000000-0000-0000-0000-000000000001";
pub const GROUP: &str = "rg";
pub const LOCATION: &str = "eastus";

pub const SIZE: &str = "Standard_D4s_v5";
/// Machines start at 10.224.10.4, which leaves the subnet's first addresses to internal frontends.
const FIRST_ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 224, 10, 4);
const FIRST_IPV6_ADDRESS: Ipv6Addr = Ipv6Addr::new(0xfd00, 0x224, 0, 0, 0, 0, 0x10, 4);

/// The ID of a Network resource in the cluster's group, from a path such as `loadBalancers/kubernetes`.
pub fn network_id(path: &str) -> String {
    format!(
        "/subscriptions/{SUBSCRIPTION}/resourceGroups/{GROUP}/providers/Microsoft.Network/{path}"
    )
}

/// The ID of a Compute resource in the cluster's group, from a path such as `virtualMachineScaleSets/pool1`.
pub fn compute_id(path: &str) -> String {
    format!(
        "/subscriptions/{SUBSCRIPTION}/resourceGroups/{GROUP}/providers/Microsoft.Compute/{path}"
    )
}

/// The `azure.json` of such a cluster, for a simulator at `endpoint`.
pub fn cloud_config(endpoint: &str) -> Value {
    json!({
        "cloud": "AzurePublicCloud",
        "resourceManagerEndpoint": endpoint,
        "tenantId": "adfs",
        "subscriptionId": SUBSCRIPTION,
        "aadClientId": "client",
        "aadClientSecret": "secret",
        "resourceGroup": GROUP,
        "location": LOCATION,
        "vmType": "vmss",
        "vnetName": "vnet",
        "subnetName": "nodes",
        "securityGroupName": "nsg",
        "routeTableName": "routes",
        "loadBalancerSku": "standard",
        "useInstanceMetadata": false,
    })
}

/// Builds the Azure resources and Kubernetes Nodes of a cluster: the virtual network `vnet` with subnets `nodes` and
/// `ilb`, the security group `nsg`, the route table `routes`, and the machines asked for.
#[derive(Clone, Debug, Default)]
pub struct Cluster {
    sets: Vec<Set>,
    dual_stack: bool,
    edge_zone: Option<String>,
}

#[derive(Clone, Debug)]
struct Set {
    kind: SetKind,
    name: String,
    size: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum SetKind {
    Uniform,
    Flexible,
    Availability,
    AgentPool(OsDisks),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OsDisks {
    Managed,
    Blobs,
}

struct Machine<'a> {
    set: &'a Set,
    index: usize,
    addresses: Vec<String>,
}

impl Cluster {
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a uniform scale set, whose Nodes are `NAME000000` and so on.
    #[must_use]
    pub fn scale_set(self, name: &str, size: usize) -> Self {
        self.with(SetKind::Uniform, name, size)
    }

    /// Adds a flexible scale set, whose Nodes are `NAME-0` and so on.
    #[must_use]
    pub fn flexible_scale_set(self, name: &str, size: usize) -> Self {
        self.with(SetKind::Flexible, name, size)
    }

    /// Adds an availability set, whose Nodes are `NAME-0` and so on.
    #[must_use]
    pub fn availability_set(self, name: &str, size: usize) -> Self {
        self.with(SetKind::Availability, name, size)
    }

    /// Adds an agent pool: tagged VMs `k8s-NAME-11290731-0` and so on, and a deployment that can make more.
    #[must_use]
    pub fn agent_pool(self, name: &str, size: usize, disks: OsDisks) -> Self {
        self.with(SetKind::AgentPool(disks), name, size)
    }

    /// The keys that `azure.json` needs for the agent pools to be scaled.
    pub fn agent_pool_config(&self) -> Value {
        json!({
            "vmType": "standard",
            "deployment": agent_pools::DEPLOYMENT,
            "deploymentParameters": agent_pools::parameters(&self.pools()),
        })
    }

    /// Gives every machine an IPv6 address too.
    #[must_use]
    pub fn dual_stack(self) -> Self {
        Self { dual_stack: true, ..self }
    }

    /// Puts the machines into an edge zone, which has no availability zones.
    #[must_use]
    pub fn edge_zone(self, name: &str) -> Self {
        Self { edge_zone: Some(name.into()), ..self }
    }

    pub fn resources(&self) -> Vec<Value> {
        let mut resources = network();
        resources.extend(self.sets.iter().map(|set| self.set_resource(set)));
        for machine in self.machines() {
            let mut vm = self.vm(&machine);
            if let SetKind::AgentPool(disks) = machine.set.kind {
                resources.push(agent_pools::enrol(&mut vm, &machine.set.name, disks));
            }
            resources.extend([vm, self.nic(&machine)]);
        }
        if let pools @ [_, ..] = &self.pools()[..] {
            resources.extend(agent_pools::resources(pools));
        }
        if let Some(zone) = &self.edge_zone {
            resources.iter_mut().for_each(|resource| move_to_edge_zone(resource, zone));
        }
        resources
    }

    /// One initialised, Ready Node for each machine.
    pub fn nodes(&self) -> Vec<Value> {
        self.machines().map(|machine| machine.node()).collect()
    }

    /// The same Nodes as a kubelet registers them: tainted, not ready, and with no provider ID or IP.
    pub fn joining_nodes(&self) -> Vec<Value> {
        let taint = json!({"key": "node.cloudprovider.kubernetes.io/uninitialized", "value": "true", "effect": "NoSchedule"});
        let join = |mut node: Value| {
            node["spec"] = json!({"taints": [taint]});
            node["status"] = json!({
                "conditions": [{"type": "Ready", "status": "False", "reason": "KubeletNotReady"}],
                "addresses": [{"type": "Hostname", "address": node["metadata"]["name"]}],
            });
            node
        };
        self.nodes().into_iter().map(join).collect()
    }

    fn with(mut self, kind: SetKind, name: &str, size: usize) -> Self {
        self.sets.push(Set { kind, name: name.into(), size });
        self
    }

    fn pools(&self) -> Vec<Pool<'_>> {
        let pools = self.sets.iter().filter_map(|Set { kind, name, size }| match *kind {
            SetKind::AgentPool(disks) => {
                Some(Pool { name, size: *size, disks, is_dual_stack: self.dual_stack })
            }
            _ => None,
        });
        pools.collect()
    }

    fn machines(&self) -> impl Iterator<Item = Machine<'_>> {
        let members = self.sets.iter().flat_map(|set| (0..set.size).map(move |index| (set, index)));
        members.zip(0u32..).map(|((set, index), offset)| {
            let mut addresses =
                vec![Ipv4Addr::from_bits(FIRST_ADDRESS.to_bits() + offset).to_string()];
            if self.dual_stack {
                addresses.push(
                    Ipv6Addr::from_bits(FIRST_IPV6_ADDRESS.to_bits() + u128::from(offset))
                        .to_string(),
                );
            }
            Machine { set, index, addresses }
        })
    }

    fn ip_configurations(&self) -> Vec<Value> {
        let versions = if self.dual_stack { &["IPv4", "IPv6"][..] } else { &["IPv4"] };
        let configuration = |(version, number): (&&str, u8)| {
            json!({"name": format!("ipconfig{number}"), "properties": {
                "primary": number == 1,
                "subnet": {"id": network_id("virtualNetworks/vnet/subnets/nodes")},
                "privateIPAddressVersion": version,
            }})
        };
        versions.iter().zip(1..).map(configuration).collect()
    }

    fn network_profile(&self) -> Value {
        json!({"networkInterfaceConfigurations": [
            {"name": "nic", "properties": {"primary": true, "ipConfigurations": self.ip_configurations()}},
        ]})
    }

    fn set_resource(&self, set: &Set) -> Value {
        let mode = match set.kind {
            SetKind::Availability | SetKind::AgentPool(_) => {
                return resource(set.id(), json!({"platformFaultDomainCount": 3}));
            }
            SetKind::Uniform => "Uniform",
            SetKind::Flexible => "Flexible",
        };
        let profile = json!({"osProfile": {"computerNamePrefix": set.name}, "networkProfile": self.network_profile()});
        let mut scale_set = resource(
            set.id(),
            json!({"orchestrationMode": mode, "upgradePolicy": {"mode": "Manual"}, "virtualMachineProfile": profile}),
        );
        scale_set["sku"] = json!({"name": SIZE, "tier": "Standard", "capacity": set.size});
        scale_set["zones"] = json!(["1", "2", "3"]);
        scale_set
    }

    fn vm(&self, machine: &Machine) -> Value {
        let Machine { set, index, .. } = machine;
        let os_disk = json!({"osType": "Linux", "name": format!("{}-os", machine.host()), "createOption": "FromImage"});
        let mut vm = resource(
            machine.id(),
            json!({
                "hardwareProfile": {"vmSize": SIZE},
                "osProfile": {"computerName": machine.host()},
                "storageProfile": {"osDisk": os_disk, "dataDisks": []},
                "networkProfile": {"networkInterfaces": [{"id": machine.nic_id(), "properties": {"primary": true}}]},
                "instanceView": {
                    "platformFaultDomain": index % 3,
                    "statuses": [{"code": "ProvisioningState/succeeded"}, {"code": "PowerState/running"}],
                },
            }),
        );
        match set.kind {
            SetKind::Uniform => {
                vm["name"] = json!(format!("{}_{index}", set.name));
                vm["instanceId"] = json!(index.to_string());
                vm["sku"] = json!({"name": SIZE});
                vm["properties"]["latestModelApplied"] = json!(true);
                vm["properties"]["networkProfileConfiguration"] = self.network_profile();
            }
            SetKind::Flexible => {
                vm["properties"]["virtualMachineScaleSet"] = json!({"id": set.id()})
            }
            SetKind::Availability | SetKind::AgentPool(_) => {
                vm["properties"]["availabilitySet"] = json!({"id": set.id()})
            }
        }
        if set.is_scale_set() {
            vm["zones"] = json!([(index % 3 + 1).to_string()]);
        }
        vm
    }

    fn nic(&self, machine: &Machine) -> Value {
        let mut configurations = self.ip_configurations();
        for (configuration, address) in configurations.iter_mut().zip(&machine.addresses) {
            configuration["properties"]["privateIPAddress"] = json!(address);
            configuration["properties"]["privateIPAllocationMethod"] = json!("Dynamic");
        }
        resource(machine.nic_id(), json!({"primary": true, "ipConfigurations": configurations}))
    }
}

impl Set {
    fn is_scale_set(&self) -> bool {
        matches!(self.kind, SetKind::Uniform | SetKind::Flexible)
    }

    fn id(&self) -> String {
        let collection =
            if self.is_scale_set() { "virtualMachineScaleSets" } else { "availabilitySets" };
        compute_id(&format!("{collection}/{}", self.name))
    }
}

impl Machine<'_> {
    fn host(&self) -> String {
        match self.set.kind {
            SetKind::Uniform => computer_name(&self.set.name, self.index as u64),
            SetKind::AgentPool(_) => {
                format!("{}{}", agent_pools::name_prefix(&self.set.name), self.index)
            }
            _ => format!("{}-{}", self.set.name, self.index),
        }
    }

    fn id(&self) -> String {
        match self.set.kind {
            SetKind::Uniform => format!("{}/virtualMachines/{}", self.set.id(), self.index),
            _ => compute_id(&format!("virtualMachines/{}", self.host())),
        }
    }

    fn nic_id(&self) -> String {
        match self.set.kind {
            SetKind::Uniform => format!("{}/networkInterfaces/nic", self.id()),
            _ => network_id(&format!("networkInterfaces/{}-nic", self.host())),
        }
    }

    fn node(&self) -> Value {
        let addresses: Vec<_> =
            self.addresses.iter().map(|ip| json!({"type": "InternalIP", "address": ip})).collect();
        json!({
            "apiVersion": "v1",
            "kind": "Node",
            "metadata": {"name": self.host().to_lowercase()},
            "spec": {"providerID": format!("azure://{}", self.id())},
            "status": {"conditions": [{"type": "Ready", "status": "True"}], "addresses": addresses},
        })
    }
}

/// A scale set instance's host name: the prefix, then its number as six base-36 digits.
pub(crate) fn computer_name(prefix: &str, instance: u64) -> String {
    let digits = (0..6)
        .rev()
        .filter_map(|place| char::from_digit((instance / 36u64.pow(place) % 36) as u32, 36));
    prefix.chars().chain(digits.map(|digit| digit.to_ascii_uppercase())).collect()
}

fn resource(id: String, properties: Value) -> Value {
    json!({"name": id.rsplit('/').next(), "id": id, "location": LOCATION, "properties": properties})
}

fn move_to_edge_zone(resource: &mut Value, zone: &str) {
    const TYPES: [&str; 4] =
        ["virtualMachines", "virtualMachineScaleSets", "networkInterfaces", "virtualNetworks"];
    resource.unset("zones");
    if resource.id().is_some_and(|id| id == id.top() && TYPES.contains(&id.collection().name())) {
        resource.set("extendedLocation", json!({"name": zone, "type": "EdgeZone"}));
    }
}

fn network() -> Vec<Value> {
    let subnets = json!([
        {"name": "nodes", "properties": {
            "addressPrefixes": ["10.224.0.0/16", "fd00:224::/64"],
            "networkSecurityGroup": {"id": network_id("networkSecurityGroups/nsg")},
            "routeTable": {"id": network_id("routeTables/routes")},
        }},
        {"name": "ilb", "properties": {"addressPrefix": "10.225.0.0/24", "privateLinkServiceNetworkPolicies": "Disabled"}},
    ]);
    let space = json!({"addressPrefixes": ["10.224.0.0/12", "fd00:224::/48"]});
    vec![
        resource(
            network_id("virtualNetworks/vnet"),
            json!({"addressSpace": space, "subnets": subnets}),
        ),
        resource(network_id("networkSecurityGroups/nsg"), json!({"securityRules": []})),
        resource(network_id("routeTables/routes"), json!({"routes": []})),
    ]
}
