//! Azure says no, fails, or is slow; the controller is killed.

use http::Method;
use serde_json::json;
use sim::cluster::{Cluster, network_id};
use sim::{CallKind, Effect, Fault};

use crate::rig::*;

#[tokio::test(start_paused = true)]
async fn a_culprit_that_azure_does_not_name_is_found_by_halving() {
    for effect in [Effect::reply(400, "Nope"), Effect::fail_operation("Nope")] {
        let mut rig = Rig::new().await;
        rig.apply(service("old", &[80], &[]));
        rig.settle().await;
        rig.sim.inject(put(effect, "/loadBalancers/").body("6666"));
        let names: Vec<_> = (0..16).map(|number| format!("web{number}")).collect();
        names.iter().for_each(|name| {
            rig.apply(service(name, &[if name == "web11" { 6666 } else { 80 }], &[]))
        });
        rig.settle().await;
        rig.assert_refused("web11", "Nope");
        assert_eq!(names.iter().filter(|name| rig.is_ready(name)).count(), 15);
        assert_eq!(
            (rig.address("web11"), rig.ports("web11", "kubernetes")),
            (String::new(), vec![])
        );
        assert_eq!(
            rig.get("loadBalancers/kubernetes")["properties"]["provisioningState"],
            "Succeeded"
        );

        rig.sim.clear_calls();
        rig.run_for(600 * SECOND).await;
        assert!(rig.writes().len() < 20, "it is retried with backoff: {:#?}", rig.writes());
        rig.sim.clear_faults();
        assert!(rig.run_until(310 * SECOND, |rig| rig.is_ready("web11")).await);
        rig.assert_leaks_nothing().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_culprit_that_azure_names_costs_one_refusal() {
    let mut rig = Rig::new().await;
    (0..8).for_each(|number| {
        rig.apply(service(&format!("web{number}"), &[if number == 5 { 65535 } else { 80 }], &[]))
    });
    rig.settle().await;
    rig.assert_refused("web5", "Azure refused");
    assert_eq!(
        rig.writes().iter().filter(|write| write.contains(" 400")).count(),
        1,
        "{:#?}",
        rig.writes()
    );
}

#[tokio::test(start_paused = true)]
async fn a_refused_port_change_keeps_the_old_port_open() {
    let mut rig = Rig::new().await;
    rig.apply(service("web", &[80], &[]));
    rig.settle().await;
    rig.sim.inject(put(Effect::reply(400, "Nope"), "/loadBalancers/"));
    rig.apply(service("web", &[443], &[]));
    rig.run_for(60 * SECOND).await;
    assert_eq!(rig.ports("web", "kubernetes"), [80]);
    assert!(rig.openings().contains(&"Allow Internet > 198.18.0.4:80".to_owned()));

    rig.sim.clear_faults();
    assert!(rig.run_until(300 * SECOND, |rig| rig.is_ready("web")).await);
    assert_eq!(rig.openings(), ["Allow Internet > 198.18.0.4:443"]);
}

#[tokio::test(start_paused = true)]
async fn a_full_load_balancer_serves_what_fits_and_the_rest_when_there_is_room() {
    let mut rig = Rig::new().await;
    rig.sim.configure(|it| it.limits.frontends = 10);
    let names: Vec<_> = (0..30).map(|number| format!("db{number}")).collect();
    names.iter().for_each(|name| rig.apply(service(name, &[80], &[(INTERNAL, "true")])));
    rig.settle().await;
    let ready = |rig: &Rig| names.iter().filter(|name| rig.has(name) && rig.is_ready(name)).count();
    assert_eq!(ready(&rig), 10);
    assert!(rig.writes().len() < 30, "{:#?}", rig.writes());
    rig.delete("db0");
    rig.run_for(60 * SECOND).await;
    assert_eq!((rig.has("db0"), ready(&rig)), (false, 10));
}

#[tokio::test(start_paused = true)]
async fn a_stuck_scale_set_or_ip_delays_no_other_address() {
    let mut rig =
        Rig::of(&Cluster::new().scale_set("pool", 2).scale_set("stuck", 2), json!({})).await;
    rig.sim.inject(
        Fault::new(Effect::SlowOperation(600 * SECOND)).path("/virtualMachineScaleSets/stuck"),
    );
    rig.apply(service("slow", &[80], &[]));
    rig.sim
        .inject(Fault::new(Effect::SlowOperation(600 * SECOND)).path(rig.id("slow").to_string()));
    for name in ["a", "b"] {
        rig.apply(service(name, &[80], &[]));
        assert!(rig.run_until(6 * SECOND, |rig| rig.is_ready(name)).await, "{:#?}", rig.summary());
    }
    assert_eq!(rig.address("slow"), "");
}

#[tokio::test(start_paused = true)]
async fn nothing_is_released_while_azure_cannot_be_read() {
    for (status, code) in [
        (403, "AuthorizationFailed"),
        (429, "SubscriptionRequestsThrottled"),
        (500, "InternalServerError"),
    ] {
        for path in ["/loadBalancers", "/publicIPAddresses", "/networkSecurityGroups"] {
            let mut rig = Rig::new().await;
            rig.apply(service("web", &[80], &[]));
            rig.settle().await;
            rig.sim.inject(Fault::new(Effect::reply(status, code)).method(Method::GET).path(path));
            rig.restart().await;
            rig.delete("web");
            rig.run_for(300 * SECOND).await;
            rig.assert_refused("web", code);
            assert_eq!(rig.names("publicIPAddresses").len(), 1, "{code} {path}");
            rig.sim.clear_faults();
            rig.run_for(120 * SECOND).await;
            rig.assert_leaks_nothing().await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_service_stays_at_its_address_while_the_security_group_is_forbidden() {
    let mut rig = Rig::new().await;
    rig.apply(service("web", &[80], &[]));
    rig.settle().await;
    let public = rig.address("web");
    let forbidden = Fault::new(Effect::reply(403, "AuthorizationFailed"));
    rig.sim.inject(forbidden.method(Method::GET).path("/networkSecurityGroups"));
    rig.restart().await;
    rig.apply(service("web", &[80], &[(INTERNAL, "true")]));
    rig.apply(service("new", &[81], &[(INTERNAL, "true")]));
    rig.run_for(120 * SECOND).await;
    rig.assert_refused("web", "AuthorizationFailed");
    assert_eq!((rig.address("web"), rig.ports("web", "kubernetes")), (public.clone(), vec![80]));
    assert!(rig.is_ready("new"), "{:#?}", rig.summary());

    rig.sim.clear_faults();
    rig.run_for(120 * SECOND).await;
    assert!(rig.is_ready("web") && rig.address("web") != public, "{:#?}", rig.summary());
    assert_eq!(rig.names("publicIPAddresses"), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_forbidden_write_is_reported_and_tried_again_slowly() {
    let mut rig = Rig::new().await;
    rig.sim.inject(put(Effect::reply(403, "AuthorizationFailed"), "/loadBalancers/"));
    rig.apply(service("web", &[80], &[]));
    rig.run_for(200 * SECOND).await;
    rig.assert_refused("web", "AuthorizationFailed");
    assert!(rig.writes().len() < 12, "{:#?}", rig.writes());
    assert_eq!(rig.address("web"), "");
}

#[tokio::test(start_paused = true)]
async fn a_policy_that_forbids_one_service_spares_the_rest() {
    let mut rig = Rig::new().await;
    rig.sim.inject(
        Fault::new(Effect::reply(403, "RequestDisallowedByPolicy"))
            .path("/networkSecurityGroups/")
            .body("\"22\""),
    );
    rig.apply(service("ssh", &[22], &[]));
    rig.apply(service("web", &[80], &[]));
    rig.settle().await;
    rig.assert_refused("ssh", "RequestDisallowedByPolicy");
    assert!(rig.is_ready("web"));
}

#[tokio::test(start_paused = true)]
async fn a_service_deleted_while_its_writes_are_under_way_leaks_nothing() {
    for tenths in (1..40).step_by(3) {
        let mut rig = Rig::new().await;
        rig.apply(service("web", &[80], &[]));
        rig.run_for(SECOND * tenths / 10).await;
        if tenths % 2 == 0 {
            rig.restart().await;
        }
        rig.assert_leaks_nothing().await;
        rig.run_for(10 * SECOND).await;
        rig.assert_leaks_nothing().await;
    }
}

#[tokio::test(start_paused = true)]
async fn killed_after_every_write_it_still_finishes() {
    let mut rig =
        Rig::of(&Cluster::new().scale_set("pool", 1).availability_set("as", 1), json!({})).await;
    rig.is_fragile = true;
    let guarded = [(DENY, "true"), (RANGES, "10.1.0.0/16")];
    rig.apply(service("a", &[80], &guarded));
    rig.promises.guard(&rig.id("a"));
    rig.apply(service("b", &[80], &[(INTERNAL, "true"), ("azure-pls-create", "true")]));
    rig.settle().await;
    rig.apply(service("a", &[443], &[guarded[0], guarded[1], (INTERNAL, "true")]));
    rig.apply(service("b", &[80], &[]));
    rig.settle().await;
    assert!(rig.is_ready("a") && rig.is_ready("b"));
    assert_eq!(
        (rig.names("publicIPAddresses").len(), rig.names("privateLinkServices").len()),
        (1, 0)
    );
    rig.assert_leaks_nothing().await;
}

#[tokio::test(start_paused = true)]
async fn what_someone_deleted_is_back_within_a_period_at_a_few_reads() {
    let mut rig = Rig::new().await;
    (0..20).for_each(|number| rig.apply(service(&format!("web{number}"), &[80], &[])));
    rig.settle().await;
    let before = rig.openings();
    rig.sim.clear_calls();
    rig.run_for(61 * SECOND).await;
    assert_eq!(rig.sim.calls().iter().filter(|call| call.kind == CallKind::Read).count(), 3);
    rig.edit("networkSecurityGroups/nsg", "securityRules", Vec::clear);
    rig.edit("loadBalancers/kubernetes", "loadBalancingRules", Vec::clear);
    rig.run_for(65 * SECOND).await;
    assert_eq!((rig.openings(), rig.ports("web7", "kubernetes")), (before, vec![80]));
}

#[tokio::test(start_paused = true)]
async fn a_failed_ip_is_written_again_so_that_others_can_be_served() {
    let mut rig = Rig::new().await;
    rig.apply(service("a", &[80], &[]));
    rig.settle().await;
    let ip = network_id(&format!("publicIPAddresses/kubernetes-{}", rig.id("a")));
    rig.sim.edit(&ip, |ip| ip["properties"]["provisioningState"] = "Failed".into());
    rig.apply(service("b", &[80], &[]));
    assert!(
        rig.run_until(30 * SECOND, |rig| rig.is_ready("a") && rig.is_ready("b")).await,
        "{:#?}",
        rig.summary()
    );
}

#[tokio::test(start_paused = true)]
async fn a_forbidden_balancer_write_keeps_the_old_port_open() {
    let mut rig = Rig::new().await;
    rig.apply(service("web", &[80], &[]));
    rig.settle().await;
    rig.sim.inject(put(Effect::reply(403, "AuthorizationFailed"), "/loadBalancers/"));
    rig.apply(service("web", &[443], &[]));
    rig.run_for(120 * SECOND).await;
    assert!(rig.is_open_beyond_443(), "{:?} {:?}", rig.ports("web", "kubernetes"), rig.summary());
}

#[tokio::test(start_paused = true)]
async fn a_restart_on_a_failed_balancer_spares_the_rest() {
    let mut rig = Rig::new().await;
    rig.apply(service("old", &[80], &[]));
    rig.settle().await;
    rig.sim.inject(put(Effect::fail_operation("Nope"), "/loadBalancers/").body("6666"));
    rig.apply(service("bad", &[6666], &[]));
    let is_sent = |rig: &Rig| !rig.ports("bad", "kubernetes").is_empty();
    assert!(rig.run_until(30 * SECOND, is_sent).await, "the case is not set up");
    rig.restart().await;
    rig.apply(service("new", &[443], &[]));
    rig.delete("old");
    rig.run_for(1800 * SECOND).await;
    assert!(
        rig.is_ready("new"),
        "old left: {}, {} writes {:?}",
        rig.has("old"),
        rig.writes().len(),
        rig.summary()
    );
}

#[tokio::test(start_paused = true)]
async fn an_ip_left_failed_by_a_bad_edit_spares_the_rest() {
    let mut rig = Rig::new().await;
    rig.apply(service("a", &[80], &[]));
    rig.settle().await;
    rig.sim
        .inject(put(Effect::fail_operation("DnsRecordInUse"), "/publicIPAddresses/").body("taken"));
    rig.apply(service("a", &[80], &[("azure-dns-label-name", "taken")]));
    rig.run_for(20 * SECOND).await;
    rig.apply(service("b", &[443], &[]));
    rig.run_for(900 * SECOND).await;
    assert!(rig.is_ready("b"), "{:?}", rig.summary());
}

#[tokio::test(start_paused = true)]
async fn the_failed_ip_of_a_refused_service_spares_the_rest() {
    let mut rig = Rig::new().await;
    rig.apply(service("a", &[80], &[]));
    rig.settle().await;
    rig.apply(service("a", &[80], &[BAD]));
    let ip = network_id(&format!("publicIPAddresses/kubernetes-{}", rig.id("a")));
    rig.sim.edit(&ip, |ip| ip["properties"]["provisioningState"] = "Failed".into());
    rig.apply(service("b", &[443], &[]));
    rig.run_for(900 * SECOND).await;
    assert!(rig.is_ready("b"), "{:?}", rig.summary());
}

#[tokio::test(start_paused = true)]
async fn a_403_on_a_group_in_use_keeps_the_finalizer() {
    let mut rig = Rig::with_ip_group().await;
    rig.sim.inject(
        Fault::new(Effect::reply(403, "AuthorizationFailed"))
            .method(Method::GET)
            .path("/resourceGroups/ips/"),
    );
    rig.restart().await;
    rig.delete("web");
    rig.run_for(120 * SECOND).await;
    assert!(rig.has("web"), "{:?}", rig.summary());
}

#[tokio::test(start_paused = true)]
async fn a_newcomer_without_an_ip_does_not_block_a_deletion() {
    let mut rig = Rig::new().await;
    rig.apply(service("a", &[80], &[]));
    rig.settle().await;
    rig.sim.inject(put(Effect::reply(403, "AuthorizationFailed"), "/publicIPAddresses/"));
    rig.apply(service("b", &[443], &[]));
    rig.run_for(10 * SECOND).await;
    rig.delete("a");
    rig.run_for(900 * SECOND).await;
    assert!(!rig.has("a"), "{:?}", rig.summary());
}

#[tokio::test(start_paused = true)]
async fn a_machine_that_blocks_a_deletion_is_named() {
    let mut rig = Rig::new().await;
    rig.apply(service("web", &[80], &[]));
    rig.settle().await;
    rig.sim.inject(put(Effect::reply(400, "Nope"), "/pool/virtualMachines/1"));
    rig.delete("web");
    rig.run_for(900 * SECOND).await;
    let report = &rig.plan.services[&rig.id("web")];
    let is_told = matches!(report.outcome, services_plan::Outcome::Refused(_))
        || !report.notices.is_empty()
        || !rig.plan.node_notices.is_empty();
    assert!(is_told, "{report:?}");
}
