use std::net::IpAddr;

use serde_json::{Value, json};
use sim::cluster::{Cluster, network_id};

use super::*;

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

fn reference(path: &str) -> Value {
    json!({"id": network_id(path)})
}

/// Three machines, and a load balancer with one rule whose pool has these members by address.
fn resources(members: Value, floating: bool) -> Vec<Value> {
    let child = |path: &str, properties: Value| json!([{"id": network_id(&format!("loadBalancers/lb/{path}")), "properties": properties}]);
    let mut resources = Cluster::new().scale_set("pool", 3).dual_stack().resources();
    resources.push(json!({"id": network_id("loadBalancers/lb"), "properties": {
        "frontendIPConfigurations": child("frontendIPConfigurations/f", json!({"privateIPAddress": "10.224.0.9"})),
        "backendAddressPools": child("backendAddressPools/p", json!({"loadBalancerBackendAddresses": members})),
        "probes": child("probes/p", json!({"protocol": "Tcp", "port": 30080})),
        "loadBalancingRules": child("loadBalancingRules/r", json!({
            "frontendIPConfiguration": reference("LOADBALANCERS/lb/frontendIPConfigurations/f"),
            "backendAddressPool": reference("loadBalancers/lb/backendAddressPools/p"),
            "probe": reference("loadBalancers/lb/probes/p"),
            "protocol": "Tcp", "frontendPort": 80, "backendPort": 8080, "enableFloatingIP": floating,
        })),
    }}));
    resources
}

fn find<'a>(resources: &'a mut [Value], suffix: &str) -> &'a mut Value {
    let has_suffix = |it: &&mut Value| it["id"].as_str().unwrap().ends_with(suffix);
    &mut resources.iter_mut().find(has_suffix).unwrap()["properties"]
}

fn linked(model: &Model) -> Vec<(Link, &Machine)> {
    (1..).map(Link).zip(&model.machines).collect()
}

#[test]
fn the_admin_state_overrides_the_probe() {
    let member =
        |address, state| json!({"properties": {"ipAddress": address, "adminState": state}});
    let members = json!([
        member("10.224.10.4", "Down"),
        member("10.224.10.5", "Up"),
        member("10.224.10.6", "None"),
        member("fd00:224::10:6", "Up"),
    ]);
    let rule = &Model::parse(&resources(members, true)).rules[0];
    assert_eq!(Vec::from_iter(rule.serving(|_| true)), [ip("10.224.10.5"), ip("10.224.10.6")]);
    assert_eq!(Vec::from_iter(rule.serving(|_| false)), [ip("10.224.10.5")]);
}

#[test]
fn an_instance_is_a_member_by_its_profile_and_floating_ip_keeps_the_destination() {
    for (floating, destination) in [(true, "10.224.0.9:8080"), (false, "10.224.10.5:8080")] {
        let mut resources = resources(json!([]), floating);
        let nic = &mut find(&mut resources, "virtualMachines/1")["networkProfileConfiguration"]["networkInterfaceConfigurations"]
            [0]["properties"];
        nic["ipConfigurations"][0]["properties"]["loadBalancerBackendAddressPools"] =
            json!([reference("loadBalancers/lb/backendAddressPools/p")]);
        let model = Model::parse(&resources);

        let healthy = balancing(&model, &linked(&model), |_| true);
        assert!(healthy.contains("mod 1 seed 1 map { 0 : 2 }"), "{healthy}");
        assert!(healthy.contains(&format!("ct mark 2 dnat ip to {destination}")), "{healthy}");
        let off = balancing(&model, &[], |_| true);
        assert!(off.contains("map { 0 : 255 }") && off.contains("ct mark 255 drop"), "{off}");
        let unhealthy = balancing(&model, &linked(&model), |_| false);
        assert!(!unhealthy.contains("jhash") && unhealthy.contains("ip daddr 10.224.0.9 drop"));

        let nic = json!("the configuration");
        find(&mut resources, "virtualMachines/1/networkInterfaces/nic")["ipConfigurations"][0]["id"] =
            nic.clone();
        let down = json!({"networkInterfaceIPConfiguration": {"id": nic}, "adminState": "Down"});
        find(&mut resources, "loadBalancers/lb")["backendAddressPools"][0]["properties"]["loadBalancerBackendAddresses"] =
            json!([{"properties": down}]);
        assert_eq!(Model::parse(&resources).rules[0].serving(|_| true).count(), 0);
    }
}

#[test]
fn security_rules_go_by_priority_and_what_matches_nothing_is_left_out() {
    let rule = |priority: u32, access: &str, sources: &[&str], ports: &[&str]| {
        json!({"properties": {
            "priority": priority, "access": access, "direction": "Inbound", "protocol": "Tcp",
            "sourceAddressPrefixes": sources, "sourcePortRange": "*",
            "destinationAddressPrefix": "*", "destinationPortRanges": ports,
        }})
    };
    let mut resources = resources(json!([]), true);
    find(&mut resources, "networkSecurityGroups/nsg")["securityRules"] = json!([
        rule(300, "Allow", &["203.0.113.9/24", "203.0.113.7"], &["443", "80-90", "85-95"]),
        rule(200, "Deny", &["2001:db8:1::/48"], &["80"]),
        rule(100, "Allow", &["Storage", "} flush ruleset"], &["80"]),
    ]);
    let model = Model::parse(&resources);
    let table = security(&model, &linked(&model));
    let lines = table.lines().map(str::trim).skip_while(|it| *it != "chain inbound_0 {");
    assert_eq!(
        Vec::from_iter(lines.skip(1).take(3)),
        [
            "meta l4proto tcp ip6 saddr { 2001:db8:1::/48 } ip6 daddr { ::/0 } th dport { 80 } drop",
            "meta l4proto tcp ip saddr { 203.0.113.0/24 } ip daddr { 0.0.0.0/0 } th dport { 80-95, 443 } return",
            "ip saddr { 10.99.0.2/32, 10.224.0.0/12 } ip daddr { 10.99.0.2/32, 10.224.0.0/12 } return",
        ]
    );
}

#[test]
fn a_machine_whose_name_is_a_path_or_taken_is_left_out() {
    let mut resources = resources(json!([]), true);
    find(&mut resources, "virtualMachines/1")["osProfile"]["computerName"] = json!("../etc");
    find(&mut resources, "virtualMachines/2")["osProfile"]["computerName"] = json!("POOL000000");
    let machines = Model::parse(&resources).machines;
    assert_eq!(Vec::from_iter(machines.iter().map(|it| &it.name)), ["pool000000"]);
}

#[test]
fn silence_counts_up_to_the_threshold_and_a_bad_reply_at_once() {
    use Reply::{Bad, Good, Silence};
    let is_up = |replies: &[Reply]| {
        replies.iter().fold(Health::default(), |health, reply| health.after(*reply, 2)).is_up
    };
    assert!(!is_up(&[]) && !is_up(&[Silence]) && !is_up(&[Good, Bad]));
    assert!(is_up(&[Good, Silence, Good, Silence]) && !is_up(&[Good, Silence, Silence]));
}
