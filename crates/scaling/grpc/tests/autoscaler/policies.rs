//! Scaling where Azure judges a scale set's PUT as if it were the whole scale set.

use lazuli_scaling_grpc::wire::InstanceState::Running;
use serde_json::json;
use sim::cluster::Cluster;

use crate::rig::*;

#[tokio::test(start_paused = true)]
async fn a_set_grows_under_policies_and_in_an_edge_zone_and_keeps_its_tags() {
    for cluster in [Cluster::new().scale_set("set", 1), Cluster::new().flexible_scale_set("set", 1)]
    {
        let sim = azure(&cluster.edge_zone("losangeles"));
        sim.edit(&set_id("set"), |set| set["tags"] = json!({"owner": "someone"}));
        sim.configure(|settings| {
            settings.required_tags = vec!["owner".into()];
            settings.policy_tags = [("unit".into(), "it".into())].into();
        });
        let rig = Rig::start(sim, json!({}), &["1:10:set"]).await;
        rig.grow("set", 2).await.unwrap();
        rig.run_for(40).await;
        assert_eq!((rig.count("set", Running).await, rig.writes().len()), (3, 1));
        let tags = json!({"owner": "someone", "unit": "it"});
        assert_eq!(rig.sim.get(&set_id("set")).unwrap()["tags"], tags);
    }
}
