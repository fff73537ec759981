//! What a machine's scheduled events mean for its Node and its pods.

use azure::Name;
use azure::model::ScheduledEvent;
use k8s_openapi::api::core::v1::{Node, Pod, Taint};
use k8s_openapi::jiff::fmt::rfc2822::DateTimeParser;
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use reconcile::leaving::{DRAINING_TAINT, EVENT_CONDITION, EVENT_REASONS};
use serde_json::{Value, json};

/// Azure's usual notice of 15 minutes, and one for the clocks. A failing host can be known days ahead.
const DUE_WITHIN: SignedDuration = SignedDuration::from_mins(16);
/// TCP rides out such a pause.
const SHORT_FREEZE_SECONDS: i64 = 10;
const SHORT_FREEZE: &str = "ShortFreezeScheduled";
const NOT_YET_DUE: &str = "ScheduledForLater";
const UNKNOWN_KIND: &str = "OtherEventScheduled";
/// The reasons that drain nothing.
const MILD_REASONS: [&str; 3] = [NOT_YET_DUE, UNKNOWN_KIND, SHORT_FREEZE];
/// It tells our taint from an operator's of the same key.
const TAINT_VALUE: &str = "scheduled-event";

/// What the Node's condition says of the gravest event.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Announcement {
    pub reason: &'static str,
    pub message: String,
}

impl Announcement {
    /// Instance metadata also shows a machine its neighbours' events.
    pub fn of(events: &[ScheduledEvent], machine: &Name, now: Timestamp) -> Option<Self> {
        let own = events.iter().filter(|it| it.resources.contains(machine));
        let gravity = |it| EVENT_REASONS.iter().chain(&MILD_REASONS).position(|known| *known == it);
        let (event, reason) =
            own.map(|it| (it, reason(it, now))).min_by_key(|(_, it)| gravity(*it))?;
        let ScheduledEvent { kind, id, not_before, description, .. } = event;
        let when = if not_before.is_empty() {
            "has started".into()
        } else {
            format!("is due at {not_before}")
        };
        let message =
            format!("{kind} {when} (event {id}). {description}").replace(char::is_control, " ");
        Some(Self {
            reason,
            message: message[..message.floor_char_boundary(512)].trim_end().into(),
        })
    }

    pub fn drains(&self) -> bool {
        EVENT_REASONS.contains(&self.reason)
    }
}

fn reason(event: &ScheduledEvent, now: Timestamp) -> &'static str {
    let known = EVENT_REASONS
        .into_iter()
        .find(|it| it.strip_suffix("Scheduled").is_some_and(|it| event.kind == *it));
    let is_short = event.seconds.is_some_and(|it| (0..=SHORT_FREEZE_SECONDS).contains(&it));
    let due = DateTimeParser::new().parse_timestamp(&event.not_before);
    match known {
        None => UNKNOWN_KIND,
        Some(_) if due.is_ok_and(|due| due.duration_since(now) > DUE_WITHIN) => NOT_YET_DUE,
        Some(_) if event.kind == *"Freeze" && is_short => SHORT_FREEZE,
        Some(reason) => reason,
    }
}

/// The events that may be started early. An approval counts for every machine that the event names.
pub fn approvable<'e>(
    events: &'e [ScheduledEvent],
    machine: &Name,
    now: Timestamp,
) -> Vec<&'e str> {
    let alone =
        events.iter().filter(|it| it.status == *"Scheduled" && it.resources == [machine.clone()]);
    alone
        .filter(|it| ![NOT_YET_DUE, UNKNOWN_KIND].contains(&reason(it, now)))
        .map(|it| &*it.id)
        .collect()
}

/// A strategic patch of the status, unless the Node says as much already.
pub fn condition_patch(
    node: &Node,
    wanted: Option<&Announcement>,
    now: Timestamp,
) -> Option<Value> {
    let mut conditions = node.status.iter().flat_map(|it| it.conditions.iter().flatten());
    let shown = conditions.find(|it| it.type_ == EVENT_CONDITION && it.status == "True");
    let said =
        shown.map(|it| [&it.reason, &it.message].map(|it| it.as_deref().unwrap_or_default()));
    // The node problem detector has the same condition, with reasons of its own.
    let is_ours = |it| EVENT_REASONS.contains(&it) || MILD_REASONS.contains(&it);
    let (status, reason, message) = match wanted {
        Some(it) if said != Some([it.reason, &it.message]) => ("True", it.reason, &*it.message),
        None if said.is_some_and(|[reason, _]| is_ours(reason)) => {
            ("False", "NoVMEventScheduled", "The machine has no scheduled event")
        }
        _ => return None,
    };
    let mut condition = json!({
        "type": EVENT_CONDITION, "status": status, "reason": reason, "message": message, "lastHeartbeatTime": now,
    });
    if shown.is_some() != wanted.is_some() {
        condition["lastTransitionTime"] = json!(now);
    }
    Some(json!({"status": {"conditions": [condition]}}))
}

/// A merge patch that sets or lifts the taint which keeps evicted pods from coming back.
pub fn taint_patch(node: &Node, is_wanted: bool) -> Option<Value> {
    let mut taints = node.spec.as_ref().and_then(|it| it.taints.clone()).unwrap_or_default();
    let found = taints.iter().position(|it| it.key == DRAINING_TAINT && it.effect == "NoSchedule");
    match found {
        None if is_wanted => taints.push(Taint {
            key: DRAINING_TAINT.into(),
            value: Some(TAINT_VALUE.into()),
            effect: "NoSchedule".into(),
            time_added: None,
        }),
        Some(at) if !is_wanted && taints[at].value.as_deref() == Some(TAINT_VALUE) => {
            drop(taints.remove(at))
        }
        _ => return None,
    }
    Some(
        json!({"metadata": {"resourceVersion": node.metadata.resource_version}, "spec": {"taints": taints}}),
    )
}

/// The pods of DaemonSets and of the kubelet's files would only come back, and nothing would replace a pod without an owner.
pub fn is_to_evict(pod: &Pod) -> bool {
    let mut owners = pod.metadata.owner_references.iter().flatten();
    let phase = pod.status.as_ref().and_then(|it| it.phase.as_deref());
    owners.any(|it| it.controller == Some(true) && !matches!(&*it.kind, "DaemonSet" | "Node"))
        && !matches!(phase, Some("Succeeded" | "Failed"))
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: &str = "2026-04-11T22:00:00Z";

    fn event(kind: &str, minute: u8, seconds: i64, resources: &[&str]) -> ScheduledEvent {
        let event = json!({
            "EventId": kind, "EventType": kind, "EventStatus": "Scheduled", "Resources": resources,
            "NotBefore": format!("Sat, 11 Apr 2026 22:{minute:02}:00 GMT"), "DurationInSeconds": seconds,
        });
        serde_json::from_value(event).unwrap()
    }

    fn announced(events: &[ScheduledEvent]) -> Option<Announcement> {
        Announcement::of(events, &"pool_0".into(), NOW.parse().unwrap())
    }

    #[test]
    fn only_a_near_and_grave_event_of_the_machines_own_drains() {
        for (event, reason, drains) in [
            (event("Preempt", 0, -1, &["POOL_0"]), "PreemptScheduled", true),
            (event("Reboot", 15, -1, &["pool_1", "pool_0"]), "RebootScheduled", true),
            (event("Redeploy", 17, -1, &["pool_0"]), NOT_YET_DUE, false),
            (event("Freeze", 15, 10, &["pool_0"]), SHORT_FREEZE, false),
            (event("Freeze", 15, 11, &["pool_0"]), "FreezeScheduled", true),
            (event("Freeze", 15, -1, &["pool_0"]), "FreezeScheduled", true),
            (event("Novel", 1, 0, &["pool_0"]), UNKNOWN_KIND, false),
        ] {
            let said = announced(&[event]).unwrap();
            assert_eq!((said.reason, said.drains()), (reason, drains));
        }
        assert_eq!(announced(&[event("Reboot", 1, -1, &["pool_01"])]), None);
        let both = [event("Freeze", 1, 5, &["pool_0"]), event("Terminate", 5, -1, &["pool_0"])];
        assert_eq!(announced(&both).unwrap().reason, "TerminateScheduled");
    }

    #[test]
    fn an_event_that_names_another_machine_is_never_approved() {
        let events = [
            event("Reboot", 5, -1, &["pool_0"]),
            event("Freeze", 5, 5, &["pool_0", "pool_1"]),
            event("Terminate", 5, -1, &["pool_1"]),
            event("Redeploy", 30, -1, &["pool_0"]),
            event("Preempt", 0, -1, &[]),
        ];
        assert_eq!(approvable(&events, &"pool_0".into(), NOW.parse().unwrap()), ["Reboot"]);
    }

    #[test]
    fn what_others_have_put_on_the_node_stays() {
        let node = json!({
            "spec": {"taints": [{"key": DRAINING_TAINT, "value": "by-hand", "effect": "NoSchedule"}]},
            "status": {"conditions": [{"type": EVENT_CONDITION, "status": "True", "reason": "VMEventScheduled"}]},
        });
        let node = serde_json::from_value(node).unwrap();
        assert_eq!(condition_patch(&node, None, NOW.parse().unwrap()), None);
        assert_eq!([true, false].map(|it| taint_patch(&node, it)), [None, None]);
    }
}
