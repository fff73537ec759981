//! Azure's policies and locks, which change or refuse writes that are otherwise right.

use serde_json::json;
use sim::Effect;
use sim::cluster::Cluster;

use crate::rig::*;

#[tokio::test(start_paused = true)]
async fn a_tag_that_a_policy_rewrites_holds_nothing_back() {
    let keys = json!({"tags": "costcenter=k8s"});
    let mut rig = Rig::of(&Cluster::new().scale_set("pool", 2), keys).await;
    rig.apply(service("old", &[80], &[(INTERNAL, "true")]));
    rig.apply(service("older", &[80], &[]));
    rig.settle().await;
    rig.sim.clear_calls();

    // The machines are in the pool already, so every write that is counted is this Service's or a tag's.
    rig.sim.configure(|it| it.policy_tags = [("costcenter".into(), "1234".into())].into());
    rig.apply(service("web", &[80], &[]));
    rig.run_for(40 * SECOND).await;
    assert!(rig.is_ready("web"), "not served after {} writes", rig.writes().len());
    assert_eq!(rig.ports("web", "kubernetes"), [80]);
    assert_eq!(rig.get("loadBalancers/kubernetes")["tags"]["costcenter"], "1234");
    assert!(rig.writes().len() <= 6, "{:#?}", rig.writes());

    rig.apply(service("web", &[443], &[]));
    rig.run_for(10 * SECOND).await;
    assert!(rig.is_ready("web"), "{:#?}", rig.summary());
    assert_eq!(rig.ports("web", "kubernetes"), [443]);
    assert!(rig.openings().contains(&format!("Allow Internet > {}:443", rig.address("web"))));
}

fn hundred() -> impl Iterator<Item = String> {
    (0..100).map(|number| format!("web-{number}"))
}

/// Creates a hundred Services while a lock refuses every PUT to `path`.
async fn waiting_on_a_lock(path: &str, is_internal: &str) -> Rig {
    let mut rig = Rig::new().await;
    rig.apply(service("old", &[80], &[(INTERNAL, is_internal)]));
    rig.settle().await;
    rig.sim.clear_calls();
    rig.sim.inject(put(Effect::reply(409, "ScopeLocked"), path));
    hundred().for_each(|name| rig.apply(service(&name, &[80], &[(INTERNAL, is_internal)])));
    rig
}

async fn assert_told_cheaply_and_served_later(mut rig: Rig) {
    rig.run_for(30 * SECOND).await;
    let is_told = |name: &String| {
        rig.condition(name, "LoadBalancerReady").is_some_and(|it| it.contains("ScopeLocked"))
    };
    let (told, writes) = (hundred().filter(is_told).count(), rig.writes().len());
    assert!(told == 100 && writes <= 10, "{told} are told why, after {writes} writes");
    assert!(rig.is_ready("old"));

    rig.sim.clear_faults();
    let are_served = |rig: &Rig| hundred().all(|name| rig.is_ready(&name));
    assert!(rig.run_until(900 * SECOND, are_served).await, "{:#?}", rig.writes());
}

#[tokio::test(start_paused = true)]
async fn a_hundred_services_are_told_of_a_lock_on_their_load_balancer() {
    assert_told_cheaply_and_served_later(waiting_on_a_lock("/loadBalancers/", "true").await).await;
}

#[tokio::test(start_paused = true)]
async fn a_hundred_services_are_told_of_a_lock_on_the_resource_group() {
    let rig = waiting_on_a_lock("/resourceGroups/rg/", "false").await;
    assert_told_cheaply_and_served_later(rig).await;
}

#[tokio::test(start_paused = true)]
async fn a_deletion_that_cannot_close_its_entries_waits_and_quotes_azure() {
    for (status, code) in [(403, "RequestDisallowedByPolicy"), (409, "ScopeLocked")] {
        for annotations in [&[][..], &[NO_FLOAT]] {
            let mut rig = Rig::new().await;
            rig.apply(service("web", &[80], annotations));
            rig.settle().await;
            rig.sim.inject(put(Effect::reply(status, code), "/networkSecurityGroups/"));
            rig.delete("web");
            rig.run_for(42 * SECOND).await;
            assert!(rig.has("web"), "{code} {annotations:?}: {:#?}", rig.summary());
            rig.assert_refused("web", code);
            rig.sim.clear_faults();
            rig.run_for(300 * SECOND).await;
            assert_eq!((rig.has("web"), rig.openings()), (false, vec![]));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn the_status_follows_a_move_whose_old_address_cannot_be_cleared_away() {
    let undeletable =
        sim::Fault::new(Effect::reply(409, "ScopeLocked")).method(http::Method::DELETE);
    for fault in [undeletable, put(Effect::reply(409, "ScopeLocked"), "/networkSecurityGroups/")] {
        let mut rig = Rig::new().await;
        rig.apply(service("web", &[80], &[]));
        rig.apply(service("other", &[80], &[]));
        rig.settle().await;
        rig.sim.inject(fault);
        rig.apply(service("web", &[80], &FIXED));
        rig.run_for(60 * SECOND).await;
        assert_eq!(rig.address("web"), FIXED[1].1, "{:#?}", rig.summary());
        assert!(rig.condition("web", "LoadBalancerReady").unwrap().contains("ScopeLocked"));

        rig.apply(service("web", &[80], &[FIXED[0], FIXED[1], BAD]));
        rig.run_for(60 * SECOND).await;
        assert_eq!(rig.address("web"), FIXED[1].1);
        assert_eq!(rig.ports("web", "kubernetes-internal"), [80]);
        assert!(rig.ports("web", "kubernetes").is_empty());

        rig.sim.clear_faults();
        rig.apply(service("web", &[80], &FIXED));
        rig.settle().await;
        assert!(rig.is_ready("web"));
        rig.assert_leaks_nothing().await;
    }
}
