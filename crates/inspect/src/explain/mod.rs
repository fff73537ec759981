//! `lazuli explain`: the path of a Service's packets as Azure has it now.
//!
//! [`Network::read`] does the I/O and [`explain`] decides. As far as the Nodes the trace is that
//! of `services_trace`, which the controller runs too. The steps from there to the Pods are here.

mod asked;
mod delivery;
mod hop;
mod network;
mod path;
mod reading;
mod render;
mod standing;
mod traps;

use std::collections::BTreeSet;
use std::net::IpAddr;

use azure::Config;
use k8s_openapi::api::core::v1::{Event, Service};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::ResourceExt;
use reconcile::Family;
use serde::Serialize;
use services_plan::{Node, Report};
pub(crate) use services_trace::linked;
pub use services_trace::{Considered, Match, Path, Stage, Step, Verdict};

use self::asked::Asked;
pub use self::network::Network;
use self::path::Tracer;

pub struct Facts<'a> {
    pub config: &'a Config,
    pub service: &'a Service,
    pub slices: &'a [EndpointSlice],
    pub events: &'a [Event],
    pub nodes: &'a [Node],
    /// What the planner makes of the Service.
    pub report: Option<&'a Report>,
    pub network: &'a Network,
    pub from: Option<IpAddr>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Explanation {
    pub service: String,
    pub from: Option<IpAddr>,
    pub verdict: Verdict,
    pub summary: String,
    pub paths: Vec<Path>,
    pub notes: Vec<Note>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Note {
    pub code: &'static str,
    pub text: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub remedy: Option<String>,
}

impl Note {
    fn new(code: &'static str, text: String) -> Self {
        Self { code, text, remedy: None }
    }

    fn remedy(self, remedy: impl Into<String>) -> Self {
        Self { remedy: Some(remedy.into()), ..self }
    }
}

pub fn explain(facts: &Facts<'_>) -> Explanation {
    let (service, from) = (facts.service, facts.from);
    let name = format!("{}/{}", service.namespace().unwrap_or_default(), service.name_any());
    let conclude = |(verdict, summary), paths, notes| Explanation {
        service: name,
        from,
        verdict,
        summary,
        paths,
        notes,
    };
    let Some(asked) = &Asked::new(service, facts.slices) else {
        return conclude((Verdict::Foreign, "it has no spec".into()), Vec::new(), Vec::new());
    };
    if let Some(why) = standing::why_foreign(asked) {
        return conclude((Verdict::Foreign, why), Vec::new(), Vec::new());
    }

    let is_pending = asked.addresses().is_empty();
    let (mut paths, mut notes) = (Vec::new(), standing::notes(facts, asked));
    let (listening, network) =
        (&asked.listening(facts.config), &facts.network.indexed(facts.nodes));
    let mut families = asked.families();
    families.retain(|family| from.is_none_or(|from| Family::of(from) == *family));
    families.retain(|family| !is_pending || network.front_of(listening, *family).is_some());
    for port in asked.ports() {
        for &family in &families {
            let number = (asked::protocol(port), port.port.try_into().unwrap_or_default());
            let azure =
                services_trace::Tracer::new(facts.config, network, listening, from, family, number);
            paths.push(Tracer { azure, asked, port, notes: &mut notes }.trace());
        }
    }
    if paths.iter().flat_map(|path| &path.steps).any(|step| step.verdict == Verdict::Unknown) {
        notes.extend(facts.network.failures.iter().map(|it| Note::new("unread", it.clone())));
    }
    let mut seen = BTreeSet::new();
    notes.retain(|note| seen.insert(note.text.clone()));
    let conclusion = match from {
        _ if is_pending => (Verdict::Pending, standing::why_pending(facts)),
        Some(from) if families.is_empty() => {
            (Verdict::Broken, format!("it has no {} address", Family::of(from)))
        }
        _ => worst_of(&paths, &notes),
    };
    conclude(conclusion, paths, notes)
}

fn worst_of(paths: &[Path], notes: &[Note]) -> (Verdict, String) {
    let worst = paths.iter().rev().max_by_key(|path| path.verdict);
    let Some(path) = worst.filter(|path| path.verdict != Verdict::Off) else {
        return (Verdict::Broken, "it asks for no port to be open".into());
    };
    let summary = match path.steps.iter().find(|step| step.verdict == path.verdict) {
        Some(step) if path.verdict != Verdict::Open => format!("{path}, at {}", step.stage.place()),
        _ if notes.is_empty() => "nothing in the configuration stands in the way".into(),
        _ => "no step is closed, but see the notes".into(),
    };
    (path.verdict, summary)
}
