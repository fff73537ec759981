//! What a plan remembers of a Service that has nothing left to do, so that the next can reuse its report.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::{Arc, Weak};

use azure::model::{LoadBalancer, PublicIp};
use azure::{Name, ResourceId};
use reconcile::ServiceId;

use crate::parse::Service;
use crate::report::Report;

pub type SettledServices = BTreeMap<ServiceId, Arc<Settled>>;

#[derive(Debug, PartialEq)]
pub struct Settled {
    pub inputs: OwnInputs,
    pub class: Class,
    pub report: Report,
}

/// What a plan reads of this Service alone.
#[derive(Debug, PartialEq)]
pub struct OwnInputs {
    pub service: Version<Service>,
    pub balancer: Version<LoadBalancer>,
    pub ips: Vec<Version<PublicIp>>,
    /// Each of its addresses, with the names of the security rules that list it.
    pub entries: Vec<(IpAddr, Vec<Name>)>,
}

/// All else that a plan reads is the same for the Services of one class.
#[derive(Debug, PartialEq)]
pub struct Class {
    pub pools: Vec<ResourceId>,
    pub has_entries: bool,
}

/// One version of a Service, or one read of a resource. It is compared without looking at the contents.
#[derive(Debug)]
pub struct Version<T>(Weak<T>);

impl<T> Version<T> {
    pub fn of(value: &Arc<T>) -> Self {
        Self(Arc::downgrade(value))
    }
}

impl<T> PartialEq for Version<T> {
    fn eq(&self, other: &Self) -> bool {
        self.0.ptr_eq(&other.0)
    }
}
