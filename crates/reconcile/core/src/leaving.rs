//! The marks by which a Node shows that its machine is about to stop or go. A cordon is none.

use k8s_openapi::api::core::v1::Node;

pub const SCALE_DOWN_TAINT: &str = "ToBeDeletedByClusterAutoscaler";
/// Anyone may set it. `lazuli node` does before it evicts pods.
pub const DRAINING_TAINT: &str = "cloudprovider.azure.microsoft.com/draining";
const TAINTS: [&str; 6] = [
    SCALE_DOWN_TAINT,
    DRAINING_TAINT,
    "karpenter.sh/disrupted",
    "karpenter.sh/disruption",
    "node.kubernetes.io/out-of-service",
    "node.cloudprovider.kubernetes.io/shutdown",
];
/// Cluster API sets it on all Nodes of a rollout, and then cordons the one whose turn has come.
const OUTDATED_TAINT: &str = "node.cluster.x-k8s.io/outdated-revision";
/// Gardener's machine controller sets it.
const TERMINATING_CONDITION: &str = "Terminating";

pub const EVENT_CONDITION: &str = "VMEventScheduled";
/// The reasons of that condition which call for a drain, the gravest first.
pub const EVENT_REASONS: [&str; 5] = [
    "PreemptScheduled",
    "TerminateScheduled",
    "RedeployScheduled",
    "RebootScheduled",
    "FreezeScheduled",
];

pub fn is_leaving(node: &Node) -> bool {
    let is_cordoned = node.spec.as_ref().is_some_and(|it| it.unschedulable == Some(true));
    let mut taints = node.spec.iter().flat_map(|it| it.taints.iter().flatten());
    let conditions = node.status.iter().flat_map(|it| it.conditions.iter().flatten());
    let mut conditions = conditions.filter(|it| it.status == "True");
    node.metadata.deletion_timestamp.is_some()
        || taints.any(|it| TAINTS.contains(&&*it.key) || (is_cordoned && it.key == OUTDATED_TAINT))
        || conditions.any(|it| match &*it.type_ {
            EVENT_CONDITION => it.reason.as_deref().is_some_and(|it| EVENT_REASONS.contains(&it)),
            kind => kind == TERMINATING_CONDITION,
        })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn leaves(spec: Value, condition: [&str; 3]) -> bool {
        let [kind, status, reason] = condition;
        let conditions = json!([{"type": kind, "status": status, "reason": reason}]);
        let node = json!({"spec": spec, "status": {"conditions": conditions}});
        is_leaving(&serde_json::from_value(node).unwrap())
    }

    #[test]
    fn a_cordon_counts_only_in_a_rollout_of_cluster_api() {
        let spec = |key: &str, is_cordoned: bool| json!({"unschedulable": is_cordoned, "taints": [{"key": key, "effect": "NoSchedule"}]});
        let ready = ["Ready", "True", ""];
        assert!(TAINTS.iter().all(|key| leaves(spec(key, false), ready)));
        for key in ["node.kubernetes.io/unschedulable", "DeletionCandidateOfClusterAutoscaler"] {
            assert!(!leaves(spec(key, true), ready), "{key}");
        }
        assert!(
            leaves(spec(OUTDATED_TAINT, true), ready)
                && !leaves(spec(OUTDATED_TAINT, false), ready)
        );
    }

    #[test]
    fn a_condition_counts_by_its_status_and_reason() {
        assert!(leaves(json!({}), [EVENT_CONDITION, "True", "RebootScheduled"]));
        assert!(leaves(json!({}), ["Terminating", "True", "ScaleDown"]));
        assert!(!leaves(json!({}), [EVENT_CONDITION, "False", "RebootScheduled"]));
        assert!(!leaves(json!({}), [EVENT_CONDITION, "True", "ShortFreezeScheduled"]));
        assert!(!leaves(json!({}), ["Ready", "False", ""]));
    }
}
