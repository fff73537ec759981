//! Where the Service stands with the controller: not its business, pending, or served.

use k8s_openapi::api::core::v1::Event;
use kube::ResourceExt;
use services_plan::annotation::PAUSE_DRIFT_REPAIR;
use services_plan::{Condition, FINALIZER, Outcome, Report};

use super::asked::Asked;
use super::{Facts, Note};

/// Why Lazuli leaves the Service alone, if it does.
pub fn why_foreign(asked: &Asked<'_>) -> Option<String> {
    match (asked.spec.type_.as_deref().unwrap_or("ClusterIP"), &asked.spec.load_balancer_class) {
        ("LoadBalancer", None) => None,
        ("LoadBalancer", Some(class)) => Some(format!(
            "spec.loadBalancerClass leaves it to the controller of {class}. The field cannot be edited: create the Service anew without it"
        )),
        (other, _) => Some(format!("its type is {other}, so it has no load balancer")),
    }
}

pub fn why_pending(facts: &Facts<'_>) -> String {
    match facts.report.map(|report| &report.outcome) {
        Some(Outcome::Refused(why)) => format!("it is refused: {why}"),
        _ if !facts.service.finalizers().iter().any(|it| it == FINALIZER) => {
            "no controller has taken it up. Is one running, and does it lead?".into()
        }
        Some(Outcome::Waiting(what)) => format!("a controller's next step is {what}"),
        Some(Outcome::Ready(_)) => {
            "Azure has all of it, and no controller has reported the address".into()
        }
        _ => "it has no address".into(),
    }
}

/// What the planner and the running controller have to say.
pub fn notes(facts: &Facts<'_>, asked: &Asked<'_>) -> Vec<Note> {
    let is_pending = asked.addresses().is_empty();
    let mut notes = Vec::new();
    let outcome = facts.report.map(|report| &report.outcome);
    match outcome {
        _ if asked.service.metadata.deletion_timestamp.is_some() => {
            notes.push(Note::new("deleting", "The Service is being deleted.".into()));
        }
        Some(Outcome::Refused(why)) if !is_pending => {
            notes.push(Note::new(
                "refused",
                format!("The Service goes on as last applied, within its present restrictions, since it is refused: {why}"),
            ));
        }
        Some(Outcome::Waiting(what)) if !is_pending => {
            let text = format!(
                "Azure differs from what the Service asks for. A controller's next step is {what}."
            );
            notes.push(Note::new("differs", text).remedy("Run lazuli plan."));
        }
        Some(Outcome::Ready(_)) => {
            let drift = facts.report.and_then(Report::describe_drift);
            let note =
                |it| Note::new("differs", format!("Repairs are paused, and something was {it}."));
            notes.extend(drift.map(|it| note(it).remedy(format!("Remove {PAUSE_DRIFT_REPAIR}."))));
        }
        _ => {}
    }
    let notices = facts.report.iter().flat_map(|report| &report.notices);
    notes.extend(notices.map(|notice| Note::new("notice", notice.message.clone())));
    // What Azure said to a write shows only in the controller's reports.
    if matches!(outcome, Some(Outcome::Waiting(_))) {
        let said = failing_condition(asked).or_else(|| last_warning(facts.events));
        notes.extend(
            said.map(|it| Note::new("controller", format!("The controller last reported {it}"))),
        );
    }
    notes
}

fn failing_condition(asked: &Asked<'_>) -> Option<String> {
    let mut conditions = asked.service.status.as_ref()?.conditions.iter().flatten();
    conditions
        .find(|it| it.type_ == Condition::READY && it.status == "False")
        .map(|it| format!("{}: {}", it.reason, it.message))
}

fn last_warning(events: &[Event]) -> Option<String> {
    let warnings = events.iter().filter(|event| event.type_.as_deref() == Some("Warning"));
    let time = |it: &&Event| it.last_timestamp.clone().or(it.metadata.creation_timestamp.clone());
    let last = warnings.max_by_key(time)?;
    Some(format!("{}: {}", last.reason.as_deref()?, last.message.as_deref()?))
}
