use lazuli_sim::cluster::network_id;
use serde_json::{Value, json};

use crate::support::*;

#[tokio::test]
async fn fills_in_defaults_and_back_references() {
    let arm = Arm::new();
    arm.create_balancer("web").await;
    let (rule, front) =
        (lb("web/loadBalancingRules/rule-80"), lb("web/frontendIPConfigurations/front"));
    assert_eq!(arm.prop(&rule, "backendAddressPools"), json!([{"id": pool("web")}]));
    assert_eq!(arm.prop(&rule, "idleTimeoutInMinutes"), 4);
    assert_eq!(arm.prop(&lb("web/probes/probe"), "numberOfProbes"), 2);
    assert_eq!(arm.prop(&ip("web"), "ipConfiguration"), json!({"id": front}));
    for child in [front, pool("web"), lb("web/probes/probe")] {
        assert_eq!(arm.prop(&child, "loadBalancingRules"), json!([{"id": rule}]));
        assert_eq!(arm.sim.get(&child).unwrap()["etag"], arm.sim.get(&lb("web")).unwrap()["etag"]);
    }

    arm.change(&lb("web"), |body| body["properties"]["loadBalancingRules"] = Value::Null)
        .await
        .accepted();
    assert_eq!(arm.prop(&pool("web"), "loadBalancingRules"), Value::Null);
}

#[tokio::test]
async fn refuses_a_bad_rule_by_name_and_changes_nothing() {
    let arm = Arm::new();
    arm.create_balancer("web").await;
    let before = arm.sim.dump();
    let cases = [
        (json!({"frontendPort": 80}), "RulesUseSameFrontendPortAndProtocol"),
        (json!({"backendPort": 80}), "RulesUseSameBackendPortProtocolAndPool"),
        (json!({"frontendPort": 65535}), "PortValueIsOutOfRange"),
        (json!({"idleTimeoutInMinutes": 3}), "LoadBalancerRuleIdleTimeoutIsOutOfRange"),
        (json!({"protocol": "Sctp"}), "InvalidRequestFormat"),
        (json!({"protocol": "All", "frontendPort": 0, "backendPort": 0}), "HaPortsRuleNotAllowed"),
        (json!({"probe": {"id": lb("web/probes/gone")}}), "InvalidResourceReference"),
        (json!({"probe": {"id": pool("web")}}), "InvalidResourceReference"),
        (
            json!({"backendAddressPools": [{"id": lb("web/backendAddressPools/other")}]}),
            "LoadBalancingRuleBackendAdressPoolAndBackendAddressPoolsCannotBeSetAtTheSameTimeWithDifferentValue",
        ),
    ];
    for (change, code) in cases {
        let body = with(
            balancer("web"),
            json!({"loadBalancingRules": [rule("web", 80), with(rule("web", 81), change)]}),
        );
        assert!(
            arm.put(&lb("web"), &body)
                .await
                .refused(400, code)
                .contains(&lb("web/loadBalancingRules/rule-81"))
        );
    }
    assert_eq!(arm.sim.dump(), before);

    let floating = with(rule("web", 81), json!({"backendPort": 80, "enableFloatingIP": true}));
    arm.put(
        &lb("web"),
        &with(balancer("web"), json!({"loadBalancingRules": [rule("web", 80), floating]})),
    )
    .await
    .accepted();
}

#[tokio::test]
async fn refuses_bad_probes_and_frontends() {
    let arm = Arm::new();
    arm.create_balancer("taken").await;
    arm.create_ip("web").await;
    arm.put(&ip("basic"), &json!({"location": "eastus"})).await.accepted();
    let probe = |properties| json!({"probes": [with(balancer("web")["properties"]["probes"][0].clone(), properties)]});
    let front = |name, address| json!({"name": name, "properties": {"publicIPAddress": {"id": ip(address)}}});
    let fronts = |list: &[Value]| json!({"frontendIPConfigurations": list});
    let cases = [
        (probe(json!({"intervalInSeconds": 4})), "ProbeIntervalIsOutOfRange"),
        (probe(json!({"requestPath": "/"})), "ProbeRequestPathIsNotNull"),
        (probe(json!({"protocol": "Http"})), "ProbeRequestPathIsRequired"),
        (fronts(&[]), "LoadBalancerWithoutFrontendIPCantHaveChildResources"),
        (fronts(&[front("front", "missing")]), "InvalidResourceReference"),
        (fronts(&[front("front", "taken")]), "PublicIPAddressInUse"),
        (
            fronts(&[front("front", "basic")]),
            "DifferentSkuLoadBalancersAndPublicIPAddressNotAllowed",
        ),
        (
            fronts(&[front("front", "web"), front("second", "web")]),
            "PublicIPReferencedByMultipleIPConfigs",
        ),
        (fronts(&[front("front", "web"), front("FRONT", "web")]), "DuplicateResourceName"),
        (fronts(&[front("front-", "web")]), "InvalidResourceName"),
        (
            fronts(&[front("front", "web"), private_frontend("inner", None)]),
            "LoadBalancerCannotMixPublicAndPrivateFrontends",
        ),
    ];
    for (change, code) in cases {
        arm.put(&lb("web"), &with(balancer("web"), change)).await.refused(400, code);
    }
    arm.sim.configure(|settings| settings.limits.frontends = 0);
    arm.put(&lb("web"), &balancer("web"))
        .await
        .refused(400, "LoadBalancerFrontendIPConfigurationCountLimitReached");
}

#[tokio::test]
async fn hands_out_the_lowest_free_private_address_and_keeps_it() {
    let arm = Arm::new();
    let address =
        |name| arm.prop(&lb(&format!("inner/frontendIPConfigurations/{name}")), "privateIPAddress");
    let body =
        |fronts: &[Value]| with(balancer("inner"), json!({"frontendIPConfigurations": fronts}));
    let fronts = [private_frontend("front", None), private_frontend("pinned", Some("10.225.0.4"))];
    arm.put(&lb("inner"), &body(&fronts)).await.accepted();
    assert_eq!(address("front"), "10.225.0.5");

    arm.put(&lb("inner"), &body(&fronts[..1])).await.accepted();
    arm.put(&lb("inner"), &body(&[private_frontend("new", None), fronts[0].clone()]))
        .await
        .accepted();
    assert_eq!([address("new"), address("front")], ["10.225.0.4", "10.225.0.5"]);

    let cases = [
        ("10.225.0.5", "PrivateIPAddressIsAllocated"),
        ("10.225.0.3", "PrivateIPAddressInReservedRange"),
        ("10.225.0.255", "PrivateIPAddressInReservedRange"),
        ("10.226.0.9", "PrivateIPAddressNotInSubnet"),
    ];
    for (address, code) in cases {
        let error = arm
            .put(&lb("other"), &internal_balancer("other", Some(address)))
            .await
            .refused(400, code);
        assert!(error.contains(&lb("other/frontendIPConfigurations/front")));
    }
    arm.put(&lb("other"), &with(internal_balancer("other", None), json!({
        "frontendIPConfigurations": (0..250).map(|n| private_frontend(&format!("f{n}"), None)).collect::<Value>(),
        "loadBalancingRules": [],
    })))
    .await
    .refused(400, "SubnetIsFull");
    arm.delete(&subnet("ilb")).await.refused(400, "InUseSubnetCannotBeDeleted");
}

#[tokio::test]
async fn a_frontend_holds_its_public_ip_and_moves_its_etag() {
    let arm = Arm::new();
    let etag = || arm.sim.get(&ip("web")).unwrap()["etag"].clone();
    arm.create_ip("web").await;
    let unused = etag();
    arm.put(&lb("web"), &balancer("web")).await.accepted();
    let used = etag();
    arm.delete(&ip("web")).await.refused(400, "PublicIPAddressCannotBeDeleted");
    arm.delete(&lb("web")).await.accepted();
    assert!(unused != used && used != etag());
    arm.delete(&ip("web")).await.accepted();
    assert_eq!(arm.delete(&ip("web")).await.status, 204);
}

#[tokio::test]
async fn a_private_link_service_pins_its_frontend_and_its_connections_pin_it() {
    let arm = Arm::new();
    arm.put(&lb("inner"), &internal_balancer("inner", None)).await.accepted();
    let id = network_id("privateLinkServices/link");
    let service = |name| {
        json!({"location": "eastus", "properties": {
            "loadBalancerFrontendIpConfigurations": [{"id": lb("inner/frontendIPConfigurations/front")}],
            "ipConfigurations": [{"name": "nat", "properties": {"subnet": {"id": subnet(name)}}}],
        }})
    };
    arm.put(&id, &service("nodes"))
        .await
        .refused(400, "PrivateLinkServiceCannotBeCreatedInSubnetThatHasNetworkPoliciesEnabled");
    arm.put(&id, &service("ilb")).await.accepted();
    arm.delete(&lb("inner")).await.refused(400, "LoadBalancerFrontendInUseByPrivateLinkService");

    arm.sim.edit(&id, |body| {
        body["properties"]["privateEndpointConnections"] = json!([{"name": "consumer"}])
    });
    arm.put(&id, &service("ilb")).await.accepted();
    arm.delete(&id)
        .await
        .refused(400, "PrivateLinkServiceWithPrivateEndpointConnectionsCannotBeDeleted");
    arm.delete(&format!("{id}/privateEndpointConnections/consumer")).await.accepted();
    arm.delete(&id).await.accepted();
    arm.delete(&lb("inner")).await.accepted();
}
