//! What Azure's documents and reports say beyond the recordings, both ways where they leave it open.

use serde_json::{Value, json};
use sim::cluster::{Cluster, SIZE, compute_id, network_id};
use sim::{Effect, Fault};

use crate::rig::*;
use crate::traffic::{Breaches, reached};

const LINKED: [(&str, &str); 2] = [(INTERNAL, "true"), ("azure-pls-create", "true")];
const MEMBERS: &str = "loadBalancerBackendAddresses";

fn by_address(migrates: bool) -> Value {
    json!({
        "loadBalancerBackendPoolConfigurationType": "nodeIP",
        "enableMigrateToIPBasedBackendPoolAPI": migrates,
    })
}

fn refusals(rig: &Rig, status: u16) -> usize {
    rig.writes().iter().filter(|it| it.contains(&format!(" {status} "))).count()
}

#[tokio::test(start_paused = true)]
async fn machines_join_and_leave_under_policies_and_in_an_edge_zone_and_keep_their_tags() {
    let cluster = Cluster::new().scale_set("pool", 1).flexible_scale_set("flex", 1);
    let cluster = cluster.availability_set("as", 1).edge_zone("losangeles");
    let mut resources = cluster.resources();
    resources.iter_mut().for_each(|it| it["tags"] = json!({"owner": "someone"}));
    let keys = json!({
        "extendedLocationName": "losangeles", "extendedLocationType": "EdgeZone",
        "tags": "owner=someone", "enableVmssFlexNodes": true,
    });
    let mut rig = Rig::from_parts(resources, cluster.nodes(), keys).await;
    rig.sim.configure(|settings| {
        settings.allowed_sizes = Some(vec![SIZE.into()]);
        settings.required_tags = vec!["owner".into()];
        settings.policy_tags = [("unit".into(), "it".into())].into();
    });
    rig.apply(service("web", &[80], &[]));
    rig.apply(service("db", &[80], &LINKED));
    rig.settle().await;
    let sets = ["pool", "flex"].map(|it| compute_id(&format!("virtualMachineScaleSets/{it}")));
    for balancer in ["kubernetes", "kubernetes-internal"] {
        assert_eq!(rig.members(balancer, "kubernetes").len(), 3, "{:#?}", rig.summary());
        let is_in_pool = |set: &String| {
            rig.sim.get(set).unwrap().to_string().contains(&format!("/{balancer}/backend"))
        };
        assert!(sets.iter().all(is_in_pool), "{:#?}", rig.summary());
    }
    rig.assert_leaks_nothing().await;
    assert_eq!(refusals(&rig, 403) + refusals(&rig, 409), 0, "{:#?}", rig.writes());
    for set in sets {
        assert_eq!(rig.sim.get(&set).unwrap()["tags"], json!({"owner": "someone", "unit": "it"}));
    }
}

#[tokio::test(start_paused = true)]
async fn a_service_is_served_once_a_member_nic_has_been_deleted() {
    let mut rig = Rig::of(&Cluster::new().availability_set("as", 2), json!({})).await;
    rig.apply(service("old", &[80], &[]));
    rig.settle().await;
    let nic = network_id("networkInterfaces/as-1-nic");
    rig.sim.remove(&compute_id("virtualMachines/as-1"));
    rig.sim.edit(&nic, |it| it["properties"]["provisioningState"] = "Deleting".into());
    rig.remove_node("as-1");
    rig.apply(service("web", &[80], &[]));
    rig.run_for(60 * SECOND).await;
    rig.assert_refused("web", "RetryableError");
    let early = refusals(&rig, 429);
    rig.sim.clear_calls();
    rig.run_for(60 * SECOND).await;
    assert!(refusals(&rig, 429) <= early / 2 && rig.is_ready("old"), "{:#?}", rig.summary());

    rig.sim.remove(&nic);
    assert!(rig.run_until(120 * SECOND, |rig| rig.is_ready("web")).await, "{:#?}", rig.summary());
}

#[tokio::test(start_paused = true)]
async fn nics_join_although_the_security_group_that_is_being_written_is_on_them() {
    let mut rig = Rig::of(&Cluster::new().availability_set("as", 2), json!({})).await;
    let group = json!({"id": network_id("networkSecurityGroups/nsg")});
    for nic in ["as-0-nic", "as-1-nic"].map(|it| network_id(&format!("networkInterfaces/{it}"))) {
        rig.sim.edit(&nic, |it| it["properties"]["networkSecurityGroup"] = group.clone());
    }
    rig.sim.configure(|it| it.durations = [("networkSecurityGroups".into(), 20 * SECOND)].into());
    rig.apply(service("web", &[80], &[]));
    rig.settle().await;
    assert!(rig.is_ready("web") && refusals(&rig, 429) > 0, "{:#?}", rig.summary());
    assert_eq!(rig.members("kubernetes", "kubernetes"), ["as-0-nic", "as-1-nic"]);
}

#[tokio::test(start_paused = true)]
async fn an_admin_state_outlasts_writes_to_its_load_balancer_and_pool() {
    for (keys, refuses) in [(json!({}), true), (json!({}), false), (by_address(false), true)] {
        let mut rig = Rig::of(&Cluster::new().scale_set("pool", 3), keys).await;
        rig.sim.configure(|settings| settings.refuses_partial_nic_lists = refuses);
        rig.apply(service("web", &[80], &[]));
        rig.settle().await;
        let pool = "loadBalancers/kubernetes/backendAddressPools/kubernetes";
        let mut members = rig.get(pool)["properties"][MEMBERS].clone();
        members[0]["properties"]["adminState"] = "Down".into();
        rig.sim.edit(&network_id(pool), |it| it["properties"][MEMBERS] = members);

        rig.sim.remove(&compute_id("virtualMachineScaleSets/pool/virtualMachines/2"));
        rig.remove_node("pool000002");
        rig.apply(service("web", &[80, 443], &[]));
        rig.settle().await;
        assert!(rig.is_ready("web"), "{:#?}", rig.summary());
        let members = rig.get(pool)["properties"][MEMBERS].clone();
        let states: Value =
            items(&members).map(|it| it["properties"]["adminState"].clone()).collect();
        assert_eq!(states, json!(["Down", null]));
        rig.assert_quiet().await;
    }
}

#[tokio::test(start_paused = true)]
async fn no_private_link_service_keeps_the_addresses_out_of_a_pool() {
    let mut rig = Rig::of(&Cluster::new().scale_set("pool", 2), by_address(false)).await;
    rig.apply(service("db", &[80], &LINKED));
    rig.apply(service("web", &[443], &[(INTERNAL, "true")]));
    rig.settle().await;
    rig.assert_refused("db", "nodeIPConfiguration");
    assert!(rig.is_ready("web") && rig.names("privateLinkServices").is_empty());
    assert_eq!(refusals(&rig, 400), 0, "{:#?}", rig.writes());
    rig.assert_leaks_nothing().await;
}

#[tokio::test(start_paused = true)]
async fn a_pool_beside_a_private_link_service_keeps_its_nics_until_that_is_gone() {
    for migrates in [false, true] {
        let mut rig = Rig::new().await;
        rig.apply(service("db", &[80], &LINKED));
        rig.apply(service("web", &[443], &[(INTERNAL, "true")]));
        rig.settle().await;
        let breaches = Breaches::watch(&rig, |it| reached(it, "kubernetes-internal", 443) == 2);
        rig.sim.clear_calls();
        rig.reconfigure(by_address(migrates)).await;
        rig.run_for(300 * SECOND).await;
        breaches.assert_none(&rig, "traffic reaches both machines");
        rig.assert_warned("web", "privateLinkServices/");
        assert!(rig.is_ready("web") && rig.writes().is_empty(), "{:#?}", rig.summary());

        rig.delete("db");
        rig.settle().await;
        let addresses = ["pool000000", "pool000001"].map(|node| rig.node_address(node));
        assert_eq!(rig.members("kubernetes-internal", "kubernetes"), addresses);
    }
}

/// A write whose reply is lost may be sent again, and then only its condition tells Azure so.
#[tokio::test(start_paused = true)]
async fn writes_that_are_repeated_do_no_harm_whichever_conditions_azure_honours() {
    for (keys, annotations) in [(json!({}), &LINKED[..]), (by_address(false), &LINKED[..1])] {
        for honours in [true, false] {
            let mut rig = Rig::of(&Cluster::new().scale_set("pool", 2), keys.clone()).await;
            rig.sim.configure(|settings| settings.honours_all_conditions = honours);
            let lose_replies = |rig: &Rig, method: http::Method| {
                for path in [
                    "publicIPAddresses",
                    "loadBalancers",
                    "backendAddressPools",
                    "subnets",
                    "privateLinkServices",
                ] {
                    rig.sim.inject(
                        Fault::new(Effect::LoseReply).method(method.clone()).path(path).times(1),
                    );
                }
            };
            lose_replies(&rig, http::Method::PUT);
            rig.apply(service("web", &[80], &[]));
            rig.apply(service("db", &[80], annotations));
            rig.settle().await;
            assert!(rig.is_ready("web") && rig.is_ready("db"), "{:#?}", rig.summary());
            assert_eq!(rig.names("publicIPAddresses").len(), 1);
            rig.assert_quiet().await;
            lose_replies(&rig, http::Method::DELETE);
            rig.assert_leaks_nothing().await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn the_spaces_that_get_the_word_null_into_a_tag_are_kept() {
    let mut rig = Rig::new().await;
    rig.apply(service("web", &[80], &[("azure-pip-tags", " a = b , =c,y= null ,z=Null ")]));
    rig.settle().await;
    assert!(rig.is_ready("web"), "{:#?}", rig.summary());
    let tags = &rig.get(&format!("publicIPAddresses/kubernetes-{}", rig.id("web")))["tags"];
    assert_eq!([&tags["a"], &tags["y"], &tags["z"]], ["b", " null ", "Null "]);
    rig.assert_quiet().await;
}
