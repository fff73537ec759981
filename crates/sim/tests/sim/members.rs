//! What a pool's members mean for other writes, and their admin states.

use std::time::Duration;

use lazuli_sim::cluster::{compute_id, network_id};
use serde_json::{Value, json};

use crate::support::*;

const MEMBERS: &str = "loadBalancerBackendAddresses";
const SECOND: Duration = Duration::from_secs(1);

#[tokio::test(start_paused = true)]
async fn a_load_balancer_waits_for_a_member_nic_that_is_being_deleted() {
    let arm = Arm::new();
    arm.create_balancer("web").await;
    arm.set_pools(&nic("as1-0"), &[pool("web")]).await.accepted();
    arm.delete(&compute_id("virtualMachines/as1-0")).await.accepted();
    arm.sim.configure(|settings| settings.write_duration = SECOND);
    arm.delete(&nic("as1-0")).await.accepted();
    arm.put(&lb("web"), &balancer("web")).await.refused(429, "RetryableError");
    tokio::time::advance(SECOND).await;
    arm.put(&lb("web"), &balancer("web")).await.accepted();
}

#[tokio::test(start_paused = true)]
async fn a_nic_waits_for_its_security_group() {
    let (arm, group) = (Arm::new(), network_id("networkSecurityGroups/nsg"));
    arm.sim
        .edit(&nic("as1-0"), |it| it["properties"]["networkSecurityGroup"] = json!({"id": group}));
    arm.sim.configure(|settings| settings.write_duration = SECOND);
    arm.change(&group, |it| it["tags"] = json!({"a": "b"})).await.accepted();
    arm.change(&nic("as1-0"), |_| {}).await.refused(429, "RetryableError");
    tokio::time::advance(SECOND).await;
    arm.change(&nic("as1-0"), |_| {}).await.accepted();
}

#[tokio::test]
async fn a_private_link_service_and_members_by_address_exclude_each_other() {
    const CODE: &str = "PrivateLinkServiceIsNotSupportedForIPBasedLoadBalancer";
    let (arm, link) = (Arm::new(), network_id("privateLinkServices/link"));
    arm.put(&lb("inner"), &internal_balancer("inner", None)).await.accepted();
    let service = json!({"location": "eastus", "properties": {
        "loadBalancerFrontendIpConfigurations": [{"id": lb("inner/frontendIPConfigurations/front")}],
        "ipConfigurations": [{"name": "nat", "properties": {"subnet": {"id": subnet("ilb")}}}],
    }});
    let by_address = json!({"properties": {
        "virtualNetwork": {"id": network_id("virtualNetworks/vnet")},
        MEMBERS: [{"name": "a", "properties": {"ipAddress": "10.224.10.4"}}],
    }});
    arm.put(&link, &service).await.accepted();
    arm.put(&pool("inner"), &by_address).await.refused(400, CODE);
    arm.send("POST", &lb("inner/migrateToIpBased"), &[], &json!({})).await.refused(400, CODE);

    arm.delete(&link).await.accepted();
    arm.put(&pool("inner"), &by_address).await.accepted();
    arm.put(&link, &service).await.refused(400, CODE);
}

#[tokio::test]
async fn a_nics_admin_state_lasts_until_it_is_left_out_or_the_nic_leaves() {
    let arm = Arm::new();
    arm.create_balancer("web").await;
    for number in 0..2 {
        arm.set_pools(&instance(number), &[pool("web")]).await.accepted();
    }
    let states = || -> Value {
        let members = arm.prop(&pool("web"), MEMBERS);
        list(&members).iter().map(|it| it["properties"]["adminState"].clone()).collect()
    };
    let set = async |state: &str, listed: usize| {
        let change = |pool: &mut Value| {
            pool["properties"][MEMBERS][0]["properties"]["adminState"] = state.into();
            pool["properties"][MEMBERS].as_array_mut().unwrap().truncate(listed);
        };
        arm.change(&pool("web"), change).await
    };
    set("Sideways", 2).await.refused(400, "InvalidRequestFormat");
    set("Down", 1).await.refused(400, "ModificationOfNICIpConfigBackendPoolNotSupported");
    set("down", 2).await.accepted();
    arm.change(&lb("web"), |_| {}).await.accepted();
    arm.put(&lb("web/backendAddressPools/other"), &json!({})).await.accepted();
    assert_eq!(states(), json!(["Down", null]));
    arm.put(&lb("web"), &balancer("web")).await.accepted();
    assert_eq!(states(), json!([null, null]));

    arm.sim.configure(|settings| settings.refuses_partial_nic_lists = false);
    set("Up", 1).await.accepted();
    assert_eq!(states(), json!(["Up", null]));
    arm.set_pools(&instance(0), &[]).await.accepted();
    arm.set_pools(&instance(0), &[pool("web")]).await.accepted();
    assert_eq!(states(), json!([null, null]));
}
