use lazuli_sim::cluster::network_id;
use serde_json::{Value, json};

use crate::support::*;

#[tokio::test]
async fn public_addresses_go_lowest_free_first() {
    let arm = Arm::new();
    for name in ["a", "b"] {
        arm.create_ip(name).await;
    }
    arm.delete(&ip("a")).await.accepted();
    for name in ["c", "d", "b"] {
        arm.create_ip(name).await;
    }
    arm.put(&ip("six"), &with(standard_ip(), json!({"publicIPAddressVersion": "IPv6"})))
        .await
        .accepted();
    let addresses = ["c", "b", "d", "six"].map(|name| arm.prop(&ip(name), "ipAddress"));
    assert_eq!(addresses, ["198.18.0.4", "198.18.0.5", "198.18.0.6", "2001:db8::4"]);

    arm.sim.configure(|settings| settings.limits.public_ips = 4);
    arm.put(&ip("e"), &standard_ip()).await.refused(400, "PublicIPCountLimitReached");
}

#[tokio::test]
async fn a_dynamic_address_exists_only_while_in_use() {
    let arm = Arm::new();
    arm.put(&ip("old"), &json!({"location": "East US"})).await.accepted();
    assert_eq!(arm.prop(&ip("old"), "ipAddress"), Value::Null);
    let mut basic = balancer("old");
    basic["sku"]["name"] = json!("Basic");
    arm.put(&lb("old"), &basic).await.accepted();
    assert_eq!(arm.prop(&ip("old"), "ipAddress"), "198.18.0.4");
    arm.put(&ip("old"), &standard_ip()).await.refused(400, "SkuCannotBeChangedOnUpdate");
    arm.delete(&lb("old")).await.accepted();
    assert_eq!(arm.prop(&ip("old"), "ipAddress"), Value::Null);
}

#[tokio::test]
async fn a_prefix_gives_its_own_addresses_until_it_runs_out() {
    let arm = Arm::new();
    let prefix = network_id("publicIPPrefixes/block");
    arm.put(&prefix, &json!({"location": "eastus", "properties": {"prefixLength": 31}}))
        .await
        .accepted();
    let from_prefix = with(standard_ip(), json!({"publicIPPrefix": {"id": prefix}}));
    for name in ["a", "b"] {
        arm.put(&ip(name), &from_prefix).await.accepted();
    }
    assert_eq!(arm.prop(&prefix, "ipPrefix"), "198.19.128.0/31");
    assert_eq!(arm.prop(&ip("b"), "ipAddress"), "198.19.128.1");
    arm.put(&ip("c"), &from_prefix).await.refused(400, "PublicIpPrefixOutOfIpAddressesForPublicIP");
    arm.delete(&prefix).await.refused(400, "InUsePublicIpPrefixCannotBeDeleted");
}

#[tokio::test]
async fn a_dns_label_has_one_holder() {
    let arm = Arm::new();
    let labelled = |label| with(standard_ip(), json!({"dnsSettings": {"domainNameLabel": label}}));
    arm.put(&ip("a"), &labelled("shop")).await.accepted();
    assert_eq!(arm.prop(&ip("a"), "dnsSettings")["fqdn"], "shop.eastus.cloudapp.azure.com");
    arm.put(&ip("b"), &labelled("shop")).await.refused(400, "DnsRecordInUse");
    arm.put(&ip("b"), &labelled("Shop_1")).await.refused(400, "InvalidDomainNameLabel");
    arm.create_ip("a").await;
    arm.put(&ip("b"), &labelled("shop")).await.accepted();
}

#[tokio::test]
async fn refuses_a_bad_security_rule_by_name() {
    let arm = Arm::new();
    let id = network_id("networkSecurityGroups/nsg");
    let rule = |name, priority| {
        json!({"name": name, "properties": {
            "priority": priority, "protocol": "Tcp", "access": "Allow", "direction": "Inbound",
            "sourceAddressPrefix": "Internet", "sourcePortRange": "*",
            "destinationAddressPrefixes": ["198.18.0.4"], "destinationPortRanges": ["80", "90-99"],
        }})
    };
    let group = |change| json!({"location": "eastus", "properties": {"securityRules": [rule("good", 500), with(rule("bad", 501), change)]}});
    let to = |prefixes: &[&str]| json!({"destinationAddressPrefixes": prefixes});
    let cases = [
        (json!({"priority": 500}), "SecurityRuleConflict"),
        (json!({"priority": 4097}), "SecurityRuleInvalidPriority"),
        (json!({"description": "x".repeat(141)}), "SecurityRuleDescriptionTooLong"),
        (json!({"destinationPortRanges": ["65536"]}), "SecurityRuleInvalidPortRange"),
        (json!({"destinationAddressPrefix": "*"}), "SecurityRuleParameterSpecifiedTwice"),
        (to(&[]), "SecurityRuleParametersMissing"),
        (
            to(&["10.1.2.3", "10.0.0.0/8", "9.0.0.1"]),
            "OverlappingSubnetsNotPermittedInSecurityRule",
        ),
        (to(&["10.0.0.1/8"]), "SecurityRuleInvalidAddressPrefix"),
        (to(&["Internet"]), "SecurityRuleParameterContainsUnsupportedValue"),
        (to(&["10.0.0.1", "fd00::1"]), "SecurityRuleMixesIpVersions"),
    ];
    for (change, code) in cases {
        assert!(
            arm.put(&id, &group(change))
                .await
                .refused(400, code)
                .contains(&format!("{id}/securityRules/bad"))
        );
    }
    arm.put(&id, &group(json!({"priority": 500, "direction": "Outbound"}))).await.accepted();

    arm.sim.configure(|settings| settings.limits.security_prefixes = 1);
    arm.put(&id, &group(json!({})))
        .await
        .refused(400, "SecurityRuleAddressPrefixCountLimitReached");
    arm.sim.configure(|settings| settings.limits.security_rules = 1);
    arm.put(&id, &group(json!({}))).await.refused(400, "SecurityRuleCountLimitReached");
}

#[tokio::test]
async fn routes_are_checked_and_limited() {
    let arm = Arm::new();
    arm.sim.configure(|settings| settings.limits.routes = 2);
    let id = |name| network_id(&format!("routeTables/routes/routes/{name}"));
    let route = |prefix, hop| json!({"properties": {"addressPrefix": prefix, "nextHopType": "VirtualAppliance", "nextHopIpAddress": hop}});
    arm.put(&id("a"), &route("10.244.0.0/24", "10.224.10.4")).await.accepted();
    arm.put(&id("b"), &route("10.244.0.0/24", "10.224.10.5")).await.refused(400, "RouteConflict");
    arm.put(&id("b"), &route("fd00:244::/64", "10.224.10.5"))
        .await
        .refused(400, "InvalidNextHopIpAddress");
    arm.put(&id("b"), &route("10.244.1.0/24", "10.224.10.5")).await.accepted();
    arm.put(&id("c"), &route("10.244.2.0/24", "10.224.10.6"))
        .await
        .refused(400, "RouteCountLimitReached");
}

#[tokio::test]
async fn a_subnet_put_erases_the_route_table_that_it_omits() {
    let arm = Arm::new();
    let table = network_id("routeTables/spare");
    arm.put(&table, &json!({"location": "eastus"})).await.accepted();
    arm.change(&subnet("ilb"), |body| body["properties"]["routeTable"] = json!({"id": table}))
        .await
        .accepted();
    assert_eq!(arm.prop(&table, "subnets"), json!([{"id": subnet("ilb")}]));
    arm.delete(&table).await.refused(400, "InUseRouteTableCannotBeDeleted");

    let prefix = |prefix| json!({"properties": {"addressPrefix": prefix}});
    arm.put(&subnet("ilb"), &prefix("10.225.0.0/24")).await.accepted();
    arm.delete(&table).await.accepted();
    arm.put(&subnet("new"), &prefix("10.225.0.0/25"))
        .await
        .refused(400, "NetcfgSubnetRangesOverlap");
    arm.put(&subnet("new"), &prefix("192.168.0.0/24"))
        .await
        .refused(400, "NetcfgSubnetRangeOutsideVnet");
}

#[tokio::test]
async fn a_modify_policy_rewrites_and_adds_tags_on_every_put() {
    let arm = Arm::new();
    arm.create_balancer("web").await;
    let policy = [("costcenter".into(), "1234".into()), ("owner".into(), "it".into())];
    arm.sim.configure(|settings| settings.policy_tags = policy.into());
    for _ in 0..2 {
        let sent = json!({"CostCenter": "k8s", "app": "web"});
        arm.change(&lb("web"), |body| body["tags"] = sent).await.accepted();
        let stored = json!({"CostCenter": "1234", "app": "web", "owner": "it"});
        assert_eq!(arm.get(&lb("web")).await.body["tags"], stored);
    }
}

#[tokio::test]
async fn a_virtual_network_tells_whether_an_address_is_free() {
    let arm = Arm::new();
    let check = async |address: &str| {
        let path = format!("virtualNetworks/vnet/CheckIPAddressAvailability?ipAddress={address}");
        arm.get(&network_id(&path)).await
    };
    let free = json!({"available": true, "isPlatformReserved": false});
    assert_eq!(check("10.225.0.4").await.body, free);
    arm.put(&lb("inner"), &internal_balancer("inner", Some("10.225.0.4"))).await.accepted();
    for (address, is_reserved) in [("10.225.0.4", false), ("10.225.0.3", true)] {
        let answer = check(address).await.body;
        assert!(answer["available"] == false && answer["isPlatformReserved"] == is_reserved);
        assert_eq!(answer["availableIPAddresses"][0], "10.225.0.5");
    }
    assert_eq!([check("10.226.0.4").await.status, check("x").await.status], [400; 2]);
}

#[tokio::test]
async fn only_if_match_on_a_whole_resource_is_sure_to_be_honoured() {
    for honours in [true, false] {
        let arm = Arm::new();
        arm.sim.configure(|settings| settings.honours_all_conditions = honours);
        arm.create_balancer("web").await;
        let (stale, new) = ([("if-match", "W/\"stale\"")], [("if-none-match", "*")]);
        let web = balancer("web");
        arm.send("PUT", &lb("web"), &stale, &web).await.refused(412, "PreconditionFailed");
        let answers = [
            arm.send("PUT", &lb("web"), &new, &web).await,
            arm.send("PUT", &pool("web"), &stale, &json!({})).await,
            arm.send("DELETE", &lb("web"), &stale, &Value::Null).await,
        ];
        assert_eq!(answers.map(|it| it.status), if honours { [412; 3] } else { [200, 200, 202] });
    }
}
