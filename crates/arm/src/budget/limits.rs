//! Azure's published buckets, and which of them a request draws on.

use http::Method;

use crate::target::Target;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Read,
    Write,
    Delete,
}

impl Class {
    pub fn of(method: &Method) -> Self {
        match *method {
            Method::GET => Self::Read,
            Method::DELETE => Self::Delete,
            _ => Self::Write,
        }
    }

    /// As ARM's headers spell it.
    pub fn plural(self) -> &'static str {
        match self {
            Self::Read => "reads",
            Self::Write => "writes",
            Self::Delete => "deletes",
        }
    }
}

/// From the narrowest to the widest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Layer {
    Resource,
    Provider,
    Subscription,
    /// The user's own limit.
    Configured,
}

#[derive(Clone, Copy, Debug)]
pub struct Limit {
    pub layer: Layer,
    pub name: &'static str,
    pub size: f64,
    pub per_second: f64,
    /// Not published, so it binds only once a reply has shown that it exists.
    pub inferred: bool,
}

impl Limit {
    pub fn new(layer: Layer, name: &'static str, size: f64, per_second: f64) -> Self {
        Self { layer, name, size, per_second, inferred: false }
    }
}

/// The limits of a request, the narrowest first. `hourly` is for clouds other than the public one.
pub fn published(class: Class, target: &Target, hourly: bool) -> Vec<Limit> {
    let mut limits = match target.provider.as_str() {
        "compute" if !target.is_scale_set_network() => compute(class, target),
        "compute" | "network" => vec![network(class)],
        _ => Vec::new(),
    };
    let (size, per_second) = match (class, hourly) {
        (Class::Read, false) => (250.0, 25.0),
        (Class::Write | Class::Delete, false) => (200.0, 10.0),
        (Class::Read, true) => (12_000.0, 12_000.0 / 3600.0),
        (Class::Write, true) => (1200.0, 1200.0 / 3600.0),
        (Class::Delete, true) => (15_000.0, 15_000.0 / 3600.0),
    };
    limits.push(Limit::new(Layer::Subscription, class.plural(), size, per_second));
    limits
}

fn network(class: Class) -> Limit {
    let (name, size) = match class {
        Class::Read => ("Network reads", 10_000.0),
        Class::Write | Class::Delete => ("Network writes", 1000.0),
    };
    Limit::new(Layer::Provider, name, size, size / 300.0)
}

fn compute(class: Class, target: &Target) -> Vec<Limit> {
    use Class::{Delete, Read, Write};
    const SET: &str = "virtualmachinescalesets";
    const VM: &str = "virtualmachines";

    // Each of these refills by a third of its size in a minute.
    let machines = |name, per_resource: Option<f64>, per_subscription: f64| -> Vec<Limit> {
        let limit = |layer, size| Limit::new(layer, name, size, size / 180.0);
        let resource = per_resource.map(|size| limit(Layer::Resource, size));
        resource.into_iter().chain([limit(Layer::Provider, per_subscription)]).collect()
    };
    // These allow about eight times their size in half an hour.
    let disks =
        |name, size: f64| vec![Limit::new(Layer::Provider, name, size, size * 8.0 / 1800.0)];
    match (class, target.type_list().as_slice(), target.open_ended) {
        (Read, [VM], true) => machines("VM list", None, 900.0),
        (Read, [VM, ..], _) => machines("VM get", Some(36.0), 24_000.0),
        (Delete, [VM], _) | (Write, [VM, "deallocate"], _) => {
            machines("VM delete", Some(12.0), 1500.0)
        }
        (_, [VM, ..], _) => machines("VM update", Some(12.0), 1500.0),

        // Azure's table omits this list. Recorded replies name a high-cost policy, like the view's.
        (Read, [SET, VM], true) => machines("instance list", Some(30.0), 1080.0)
            .into_iter()
            .map(|limit| Limit { inferred: true, ..limit })
            .collect(),
        (Read, [SET, VM, ..], _) => machines("instance get", Some(36.0), 6000.0),
        (Delete, [SET, VM], _) => machines("instance delete", Some(12.0), 1500.0),
        (_, [SET, VM, ..], _) => machines("instance update", Some(12.0), 1500.0),

        (Read, [SET], true) => machines("scale set view", None, 1080.0),
        (Read, [SET, "instanceview"], _) => machines("scale set view", Some(30.0), 1080.0),
        (Read, [SET, ..], _) => machines("scale set get", Some(36.0), 2400.0),
        (Delete, [SET], _) | (Write, [SET, "delete" | "deallocate"], _) => {
            machines("scale set delete", Some(12.0), 525.0)
        }
        (_, [SET, ..], _) => machines("scale set update", Some(12.0), 1500.0),

        // The polling schedule keeps under the limit for one operation.
        (Read, ["locations", "operations"], _) => machines("Compute polls", None, 15_000.0),

        (Read, ["disks" | "snapshots"], true) => disks("disk list", 240.0),
        (Read, ["disks" | "snapshots"], false) => disks("disk get", 15_000.0),
        (Write, ["snapshots"], _) => disks("snapshot write", 1000.0),
        (Write, ["disks"], _) => disks("disk write", 3000.0),
        (Delete, ["disks" | "snapshots"], _) => disks("disk delete", 3000.0),
        _ => Vec::new(),
    }
}
