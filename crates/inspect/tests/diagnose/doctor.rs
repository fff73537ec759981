use lazuli_inspect::doctor::Level::*;
use lazuli_inspect::doctor::{Check, Diagnosis, Finding, Level, Role};
use serde_json::{Value, json};
use sim::cluster::{Cluster, OsDisks, SUBSCRIPTION, compute_id, network_id};
use sim::{Effect, Fault};

use crate::rig::*;

pub const CLIENT: &str = "client";

pub fn group(name: &str) -> String {
    format!("/subscriptions/{SUBSCRIPTION}/resourceGroups/{name}")
}

pub fn definition(role: Role) -> Value {
    serde_json::from_str(role.definition()).unwrap()
}

/// Exactly these findings are raised, each with a phrase from its text, items or remedy.
#[track_caller]
pub fn check(diagnosis: Diagnosis, expected: &[(Check, Level, &str)]) -> Vec<Finding> {
    let found: Vec<_> = diagnosis.findings().iter().filter(|it| it.level > Ok).cloned().collect();
    assert_eq!(found.len(), expected.len(), "{found:#?}");
    for (finding, (check, level, phrase)) in found.iter().zip(expected) {
        assert_eq!((finding.check, finding.level), (*check, *level), "{found:#?}");
        assert!(
            finding.remedy.is_some() && format!("{finding:?}").contains(phrase),
            "{phrase}: {finding:#?}"
        );
    }
    found
}

pub async fn serving() -> Rig {
    let mut rig = Rig::new();
    rig.add("web", &[], json!({}));
    rig.serve().await;
    rig
}

#[tokio::test(start_paused = true)]
async fn each_role_on_the_clusters_group_is_enough_for_its_own_check() {
    for role in Role::ALL {
        let rig = serving().await;
        rig.sim.assign_role(CLIENT, &group("rg"), &definition(role));
        let diagnosis = rig.doctor(role).await;
        assert_eq!(diagnosis.exit_code(), 0, "{diagnosis:#?}");
        assert!(role.actions().len() > 5 && rig.sim.role_usage(CLIENT).refused.is_empty());
    }
}

#[tokio::test(start_paused = true)]
async fn each_action_that_is_taken_from_a_role_is_named() {
    let rig = &mut serving().await;
    for (role, action) in
        Role::ALL.into_iter().flat_map(|role| role.actions().into_iter().map(move |it| (role, it)))
    {
        let client = format!("{role}-{}", action.replace('/', "-"));
        rig.settings = settings(json!({"aadClientId": client}));
        rig.sim.assign_role(
            &client,
            &group("rg"),
            &json!({"Actions": ["*"], "NotActions": [action]}),
        );
        let diagnosis = rig.doctor(role).await;
        let mut findings = diagnosis.findings().iter().filter(|it| it.check == Check::Permissions);
        let finding = findings.next().unwrap();
        assert!(
            finding.level >= Warning && format!("{finding:?}").contains(action),
            "{action}: {finding:?}"
        );
        assert!(finding.items.len() <= 1 && findings.next().is_none(), "{diagnosis:#?}");
    }
}

#[tokio::test(start_paused = true)]
async fn roles_add_up_and_not_actions_narrow_only_their_own() {
    let rig = serving().await;
    let most = json!({"Actions": ["*/read", "microsoft.network/*", "Microsoft.Compute/*"], "NotActions": ["*/delete"]});
    rig.sim.assign_role(CLIENT, &format!("/subscriptions/{SUBSCRIPTION}"), &most);
    let expected = [
        (Check::Permissions, Problem, "Lazuli controller"),
        (Check::Permissions, Warning, "(for private link"),
    ];
    let found = check(rig.doctor(Role::Controller).await, &expected);
    assert_eq!(
        found[0].items,
        ["Microsoft.Network/loadBalancers/delete", "Microsoft.Network/publicIPAddresses/delete"]
    );
    rig.sim.assign_role(CLIENT, &group("rg"), &json!({"Actions": ["Microsoft.Network/*/delete"]}));
    check(rig.doctor(Role::Controller).await, &[]);
}

#[tokio::test(start_paused = true)]
async fn other_groups_are_checked_for_what_is_used_there_and_a_role_on_the_resource_counts() {
    let mut rig =
        Rig::of(&Cluster::new().scale_set("pool", 1), json!({"securityGroupResourceGroup": "net"}));
    let moved = network_id(NSG).replace("/rg/", "/net/");
    let ip = network_id("publicIPAddresses/own").replace("/rg/", "/ips/");
    rig.sim.seed([json!({"id": moved}), json!({"id": ip})]).unwrap();
    rig.edit(SUBNET, "networkSecurityGroup", |it| *it = json!({"id": moved}));
    rig.add("web", &[("azure-load-balancer-resource-group", "ips")], json!({}));
    rig.sim.assign_role(CLIENT, &group("rg"), &definition(Role::Controller));
    rig.sim.assign_role(CLIENT, &moved, &definition(Role::Controller));
    rig.sim.assign_role(CLIENT, &group("ips"), &definition(Role::Reader));
    let expected = [
        (Check::Permissions, Problem, "resource group ips"),
        (Check::Permissions, Warning, "publicIPPrefixes"),
    ];
    let found = check(rig.doctor(Role::Controller).await, &expected);
    assert!(
        found[0].items.len() == 3
            && found[0].items.iter().all(|it| it.contains("/publicIPAddresses/"))
    );
}

#[tokio::test(start_paused = true)]
async fn what_the_configuration_names_must_exist_and_be_attached() {
    let mut rig = Rig::new();
    for (key, value, level, phrase) in [
        ("securityGroupName", "typo", Problem, "networkSecurityGroups/typo does not exist"),
        ("subnetName", "typo", Problem, "subnets/typo does not exist"),
        ("subnetName", "ilb", Problem, "its rules do nothing"),
        ("routeTableName", "typo", Warning, "routeTables/typo does not exist"),
        ("primaryScaleSetName", "typo", Warning, "virtualMachineScaleSets/typo does not exist"),
        ("loadBalancerResourceGroup", "typo", Problem, "resource group typo does not exist"),
        ("location", "westeurope", Problem, "is in eastus"),
        ("securityGroupName", "", Warning, "Set securityGroupName"),
    ] {
        rig.settings = settings(json!({key: value}));
        check(rig.doctor(Role::Controller).await, &[(Check::Resources, level, phrase)]);
    }
}

#[tokio::test(start_paused = true)]
async fn many_faults_are_all_reported_while_some_reads_fail() {
    let mut rig = Rig::of(
        &Cluster::new().scale_set("pool", 1).agent_pool("old", 1, OsDisks::Blobs),
        json!({}),
    );
    rig.add("web", &[], json!({}));
    rig.serve().await;
    rig.add("bad", &[("azure-load-balancer-tcp-idle-timeout", "1")], json!({}));
    let failed = |id: String| {
        let mut resource = rig.sim.get(&id).unwrap_or(json!({"id": id}));
        resource["properties"]["provisioningState"] = json!("Failed");
        resource["sku"]["name"] = json!("Basic");
        rig.sim.seed([resource]).unwrap();
    };
    [
        network_id(BALANCER),
        network_id("loadBalancers/of-others"),
        compute_id("virtualMachineScaleSets/pool"),
    ]
    .into_iter()
    .for_each(failed);
    let routes: Value = (0..400).map(|it| json!({"name": format!("r{it}")})).collect();
    rig.edit("routeTables/routes", "routes", |all| *all = routes);
    let rules =
        (0..800).map(|it| security_rule(&format!("r{it}"), 1000 + it, "Allow", "*", "*", "22"));
    rig.edit(NSG, "securityRules", |all| all.as_array_mut().unwrap().extend(rules));
    rig.sim.inject(Fault::new(Effect::reply(500, "InternalServerError")).path("/permissions"));
    rig.sim.inject(Fault::new(Effect::reply(403, "AuthorizationFailed")).path("/subnets/"));
    let found = check(
        rig.doctor(Role::Controller).await,
        &[
            (Check::Permissions, Unchecked, "InternalServerError"),
            (Check::Resources, Problem, "cannot read subnet nodes"),
            (Check::Failed, Problem, BALANCER),
            (Check::Failed, Warning, "virtualMachineScaleSets/pool"),
            (Check::Limits, Warning, "801 of 1000 rules"),
            (Check::Limits, Problem, "400 of 400 routes"),
            (Check::Retired, Warning, BALANCER),
            (Check::Retired, Warning, "unmanaged disks"),
            (Check::Services, Warning, "default/bad: "),
            (Check::Traffic, Unchecked, "default/web"),
            (Check::Routes, Unchecked, "not all could be read"),
            (Check::Brake, Unchecked, "not all could be read"),
            (Check::Orphans, Unchecked, "not all could be read"),
        ],
    );
    assert!(!format!("{found:?}").contains("of-others"));
}

#[tokio::test(start_paused = true)]
async fn the_rules_of_both_load_balancers_count_against_one_nic() {
    let mut rig = Rig::new();
    let ports: Value = (1..=120).map(|port| json!({"port": port})).collect();
    rig.add("web", &[], json!({"ports": ports}));
    rig.add("db", &[INTERNAL], json!({"ports": ports}));
    rig.serve().await;
    check(
        rig.doctor(Role::Controller).await,
        &[(Check::Limits, Warning, "240 of 300 load balancer rules on one NIC")],
    );
}

#[tokio::test(start_paused = true)]
async fn what_a_force_deleted_service_left_is_an_orphan() {
    let mut rig = serving().await;
    rig.objects.services.clear();
    let found =
        check(rig.doctor(Role::Controller).await, &[(Check::Orphans, Warning, "--remove-orphans")]);
    assert!(found[0].items.iter().any(|it| it.contains("default/web")), "{found:#?}");
}
