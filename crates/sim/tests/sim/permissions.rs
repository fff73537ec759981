use lazuli_sim::cluster::SUBSCRIPTION;
use serde_json::json;

use crate::support::*;

const PRINCIPAL: &str = "local";

fn group() -> String {
    format!("/subscriptions/{SUBSCRIPTION}/resourceGroups/rg")
}

#[tokio::test]
async fn a_role_limits_its_principal_and_a_link_needs_an_action_of_its_own() {
    let arm = Arm::new();
    arm.create_ip("front").await.accepted();
    let role = json!({"Actions": ["*/read", "microsoft.network/loadBalancers/*"], "NotActions": ["*/delete"]});
    arm.sim.assign_role(PRINCIPAL, &group(), &role);

    arm.get(&ip("front")).await.accepted();
    arm.get(&ip("front").replace("/rg/", "/other/")).await.refused(403, "AuthorizationFailed");
    let error = arm.delete(&lb("one")).await.refused(403, "AuthorizationFailed");
    assert!(error.contains("'Microsoft.Network/loadBalancers/delete'"), "{error}");
    let error =
        arm.put(&lb("front"), &balancer("front")).await.refused(403, "LinkedAuthorizationFailed");
    assert!(error.contains("'Microsoft.Network/publicIPAddresses/join/action'"), "{error}");
    assert!(arm.sim.get(&lb("front")).is_none());

    arm.sim.assign_role(PRINCIPAL, &ip("front"), &json!({"Actions": ["*/join/action"]}));
    arm.put(&lb("front"), &balancer("front")).await.accepted();
}

#[tokio::test]
async fn the_list_holds_the_roles_at_or_above_a_scope() {
    let arm = Arm::new();
    let list = async |scope: &str| {
        let url =
            format!("{scope}/providers/Microsoft.Authorization/permissions?api-version=2022-04-01");
        arm.get(&url).await.accepted().body["value"].take()
    };
    assert_eq!(list(&group()).await[0]["actions"], json!(["*"]));
    arm.sim.assign_role(
        PRINCIPAL,
        &group(),
        &json!({"Actions": ["*/read"], "NotActions": ["a/b/read"]}),
    );
    arm.sim.assign_role(PRINCIPAL, &subnet("nodes"), &json!({"Actions": ["*"]}));
    let reader = json!({"actions": ["*/read"], "notActions": ["a/b/read"], "dataActions": [], "notDataActions": []});
    assert_eq!(list(&group()).await, json!([reader]));
    assert_eq!(list(&subnet("nodes")).await[1]["actions"], json!(["*"]));
}
