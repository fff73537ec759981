//! Attaching where Azure judges a machine's PUT as if it were the whole machine.

use lazuli_disks_csi::controller::Options;
use serde_json::json;
use sim::cluster::{SIZE, compute_id};

use super::rig::*;

#[tokio::test(start_paused = true)]
async fn disks_come_and_go_under_policies_and_in_an_edge_zone_and_tags_stay() {
    let sim = simulator();
    sim.seed(cluster().edge_zone("losangeles").resources()).unwrap();
    sim.configure(|settings| {
        settings.allowed_sizes = Some(vec![SIZE.into()]);
        settings.required_tags = vec!["owner".into()];
        settings.policy_tags = [("unit".into(), "it".into())].into();
    });
    let rig = Rig::on(sim, Options::default(), None, |_| {}).await;
    let vm = |name| compute_id(&format!("virtualMachines/{name}"));
    let tags = json!({"owner": "someone", "unit": "it"});
    for (node, machine) in
        [(NODE, instance(0)), ("flex-0", vm("flex-0")), ("plain-0", vm("plain-0"))]
    {
        rig.sim.edit(&machine, |it| it["tags"] = tags.clone());
        let (disk, before) = (rig.disk(node), rig.get(&machine));
        assert_eq!(rig.attach(&disk, node).await.unwrap(), 0);
        rig.detach(&disk, node).await.unwrap();
        let after = rig.get(&machine);
        assert!(rig.entries(&machine).is_empty() && rig.writes().len() == 2);
        for field in ["/tags", "/extendedLocation", "/properties/hardwareProfile"] {
            assert_eq!(after.pointer(field), before.pointer(field), "{node}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn the_spaces_that_get_the_word_null_into_a_tag_are_kept() {
    let rig = Rig::new().await;
    let volume = rig.create(creating("data", 1, &[("tags", "a= null ,b= c")])).await.unwrap();
    let tags = &rig.get(&volume.volume_id)["tags"];
    assert_eq!([&tags["a"], &tags["b"]], [" null ", "c"]);
}
