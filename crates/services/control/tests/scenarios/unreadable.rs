//! Services, when an item of a list cannot be read.

use reconcile::Action;
use serde_json::{Value, json};
use sim::Sim;
use sim::cluster::{Cluster, network_id};

use crate::rig::*;

/// Gives a field a type that Azure's schema does not allow.
pub fn garble(sim: &Sim, id: &str) {
    assert!(sim.edit(id, |resource| resource["zones"] = json!(7)), "{id}");
}

#[tokio::test(start_paused = true)]
async fn a_strangers_odd_resources_stop_no_service() {
    for (field, value) in [("tags", json!({"owner": null})), ("zones", json!(7))] {
        let mut rig = Rig::new().await;
        let kinds = ["publicIPAddresses", "loadBalancers", "privateLinkServices"];
        let odd = |kind| json!({"id": network_id(&format!("{kind}/odd")), field: value});
        rig.sim.seed(kinds.map(odd)).unwrap();
        rig.apply(service("web", &[80], &[]));
        rig.settle().await;
        assert!(rig.is_ready("web"), "{:#?}", rig.summary());
        rig.delete("web");
        rig.settle().await;
        assert!(!rig.has("web") && !rig.writes().iter().any(|write| write.contains("/odd")));
    }
}

#[tokio::test(start_paused = true)]
async fn a_null_tag_goes_back_as_it_came() {
    let mut rig = Rig::new().await;
    let group = "networkSecurityGroups/nsg";
    rig.sim.edit(&network_id(group), |it| it["tags"] = json!({"owner": null, "team": null}));
    rig.reconfigure(json!({"tags": "Team=a"})).await;
    rig.apply(service("web", &[80], &[]));
    let sent = |rig: &Rig| {
        let write = rig.plan.writes.iter().find(|write| write.resource.name() == "nsg")?;
        let Action::Put(body) = &write.action else { return None };
        Some(body["tags"].clone())
    };
    rig.run_until(60 * SECOND, |rig| sent(rig).is_some()).await;
    assert_eq!(sent(&rig), Some(json!({"owner": null, "Team": "a"})));
}

#[tokio::test(start_paused = true)]
async fn what_is_ours_and_unreadable_is_not_taken_for_absent() {
    for kind in ["publicIPAddresses", "loadBalancers", "privateLinkServices"] {
        let mut rig = Rig::new().await;
        let mut asked = vec![(RANGES, "198.51.100.0/24"), (DENY, "true")];
        if kind == "privateLinkServices" {
            asked.extend([(INTERNAL, "true"), ("azure-pls-create", "true")]);
        }
        rig.apply(service("web", &[80], &asked));
        rig.settle().await;
        let id = network_id(&format!("{kind}/{}", rig.names(kind)[0]));
        garble(&rig.sim, &id);
        rig.sim.clear_calls();
        rig.run_for(200 * SECOND).await;
        rig.restart().await;
        rig.run_for(200 * SECOND).await;
        rig.delete("web");
        rig.run_for(200 * SECOND).await;
        assert_eq!(rig.writes(), [""; 0], "{kind}");
        rig.assert_refused("web", "cannot read");

        rig.sim.edit(&id, |resource| resource["zones"] = Value::Null);
        rig.run_for(200 * SECOND).await;
        rig.assert_leaks_nothing().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_machine_whose_set_is_unknown_keeps_no_other_out_of_its_pool() {
    let basic = json!({"loadBalancerSku": "basic", "primaryAvailabilitySetName": "one"});
    let several = json!({
        "loadBalancerBackendPoolConfigurationType": "nodeIP",
        "multipleStandardLoadBalancerConfigurations": [{"name": "kubernetes", "primaryVMSet": "one"}],
    });
    for mut keys in [basic, several] {
        keys["vmType"] = "standard".into();
        let cluster = Cluster::new().availability_set("one", 2).availability_set("two", 1);
        let mut rig = Rig::of(&cluster, keys).await;
        garble(&rig.sim, &rig.machine("two-0"));
        rig.apply(service("web", &[80], &[]));
        rig.settle().await;
        assert!(rig.is_ready("web"), "{:#?}", rig.summary());
        assert_eq!(rig.members("kubernetes", "kubernetes").len(), 2);
        assert!(rig.plan.node_notices.iter().any(|(node, _)| node == "two-0"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_member_whose_set_is_unknown_is_denied_like_the_others() {
    let keys = json!({"loadBalancerSku": "basic", "primaryAvailabilitySetName": "one", "vmType": "standard"});
    let mut rig = Rig::of(&Cluster::new().availability_set("one", 2), keys).await;
    rig.apply(service("first", &[81], &[]));
    rig.settle().await;
    garble(&rig.sim, &rig.machine("one-1"));
    rig.restart().await;
    rig.apply(service("web", &[80], &[NO_FLOAT, GUARDED[0], GUARDED[1]]));
    rig.settle().await;
    assert!(rig.is_ready("web"), "{:#?}", rig.summary());
    assert_eq!(denied(&rig).len(), 2);
}
