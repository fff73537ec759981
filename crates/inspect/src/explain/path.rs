//! One port of one family, from the address to the Pods.

use k8s_openapi::api::core::v1::ServicePort;

use super::asked::Asked;
use super::{Note, Path};

pub struct Tracer<'a> {
    /// It takes the steps that Azure decides, and keeps all steps.
    pub azure: services_trace::Tracer<'a>,
    pub asked: &'a Asked<'a>,
    pub port: &'a ServicePort,
    pub notes: &'a mut Vec<Note>,
}

impl Tracer<'_> {
    pub fn trace(mut self) -> Path {
        if let Some(forwarding) = self.azure.forward() {
            let in_rotation = self.azure.probe(&forwarding);
            let members = self.hosts_if_probed(&forwarding, &in_rotation);
            let reached = self.azure.security(&forwarding, &members);
            self.node(&forwarding);
            self.endpoints(&forwarding, &in_rotation);
            self.hop(&forwarding, &reached);
            self.look_for_traps(&forwarding);
        }
        self.azure.finish()
    }
}
