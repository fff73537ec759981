//! Clusters that the in-tree provider once ran.

use serde_json::json;
use services_plan::OrphanKind;
use sim::cluster::network_id;

use crate::rig::*;

/// `a` has a rule of its own to every destination; `b` and `c` share one.
async fn old_cluster() -> Rig {
    let mut rig = Rig::new().await;
    rig.apply(service("a", &[80], &[]));
    for name in ["b", "c"] {
        rig.apply(service(name, &[443], &[("azure-shared-securityrule", "true")]));
    }
    rig.settle().await;
    rig.add_security_rule(
        &format!("{}-TCP-80-Internet", rig.id("a")),
        600,
        "Internet",
        &["*"],
        "80",
    );
    rig.add_security_rule(
        "shared-TCP-443-Internet",
        601,
        "Internet",
        &[&rig.address("b"), &rig.address("c"), "198.51.100.9"],
        "443",
    );
    rig.add_security_rule("shared-office", 602, "Internet", &["198.51.100.8"], "22");
    rig
}

fn old_rules(rig: &Rig) -> Vec<Vec<String>> {
    let group = rig.get("networkSecurityGroups/nsg");
    items(&group["properties"]["securityRules"])
        .filter(|rule| matches!(rule["properties"]["priority"].as_u64(), Some(600 | 601)))
        .map(destinations)
        .collect()
}

#[tokio::test(start_paused = true)]
async fn an_old_rule_is_reported_and_goes_with_its_service() {
    let mut rig = old_cluster().await;
    rig.assert_quiet().await;
    rig.assert_warned("a", "-TCP-80-Internet");
    rig.assert_warned("b", "--migrate-legacy-rules");
    assert_eq!(rig.plan.services[&rig.id("b")].notices.len(), 1);

    rig.delete("a");
    rig.delete("b");
    rig.settle().await;
    assert_eq!(old_rules(&rig), [[rig.address("c"), "198.51.100.9".into()]]);
    rig.apply(service("c", &[443], &[(INTERNAL, "true")]));
    rig.settle().await;
    assert_eq!(
        rig.openings(),
        ["Allow Internet > 198.51.100.8:22", "Allow Internet > 198.51.100.9:443"]
    );
}

#[tokio::test(start_paused = true)]
async fn an_old_rule_to_any_address_is_an_orphan_until_it_is_removed() {
    let mut rig = old_cluster().await;
    let name = rig.id("a").to_string();
    rig.force_delete("a");
    for collection in ["loadBalancingRules", "probes", "frontendIPConfigurations"] {
        rig.edit("loadBalancers/kubernetes", collection, |all| {
            all.retain(|it| !it["name"].as_str().unwrap().starts_with(&name))
        });
    }
    // A namesake deletes the old public IP, and then nothing else is left of the old Service.
    rig.apply(service("a", &[81], &[]));
    rig.restart().await;
    rig.settle().await;
    let kinds: Vec<_> = rig.plan.orphans.iter().map(|it| it.kind).collect();
    assert_eq!((kinds, old_rules(&rig).len()), (vec![OrphanKind::SecurityRule], 2));

    rig.remove_orphans_after(60 * SECOND).await;
    rig.run_for(300 * SECOND).await;
    assert_eq!((rig.plan.orphans.len(), old_rules(&rig).len()), (0, 1));
}

#[tokio::test(start_paused = true)]
async fn old_rules_are_replaced_in_one_write_on_request() {
    let mut rig = old_cluster().await;
    rig.edit("networkSecurityGroups/nsg", "securityRules", |rules| {
        rules.retain(|rule| rule["properties"]["priority"].as_u64() >= Some(600))
    });
    rig.settings.migrate_legacy_rules = true;
    rig.sim.clear_calls();
    rig.restart().await;
    rig.settle().await;
    assert_eq!(rig.writes(), ["PUT networkSecurityGroups/nsg 200"]);
    assert_eq!((old_rules(&rig), rig.openings().len()), (vec![vec!["198.51.100.9".to_owned()]], 5));
}

#[tokio::test(start_paused = true)]
async fn an_old_rule_that_admits_too_much_goes() {
    let mut rig = old_cluster().await;
    rig.apply(service("a", &[80], &[(RANGES, "203.0.113.0/24")]));
    rig.settle().await;
    assert!(!crate::traffic::admits_anyone(&rig, &rig.address("a"), 80), "{:#?}", rig.summary());
}

#[tokio::test(start_paused = true)]
async fn the_old_service_tag_marks_an_ip_as_ours() {
    let mut rig = Rig::new().await;
    rig.apply(service("web", &[80], &[]));
    rig.settle().await;
    let path = format!("publicIPAddresses/kubernetes-{}", rig.id("web"));
    rig.sim.edit(&network_id(&path), |ip| ip["tags"] = json!({"service": "default/web"}));
    rig.restart().await;
    rig.settle().await;
    assert_eq!(
        rig.get(&path)["tags"],
        json!({"service": "default/web", "k8s-azure-service": "default/web"})
    );
    rig.assert_leaks_nothing().await;
    assert_eq!(rig.names("publicIPAddresses"), Vec::<String>::new());
}
