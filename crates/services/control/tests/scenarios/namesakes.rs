//! Backend pools, when another cluster's machine has the host name of a Node.

use serde_json::json;
use sim::cluster::Cluster;
use testkit::namesakes::{VM_ID, set_vm_id, share_the_prefix, two_sets, with_uuid};

use crate::rig::*;

#[tokio::test(start_paused = true)]
async fn neither_namesake_joins_or_leaves_until_the_node_shows_which_is_its_own() {
    let cluster = two_sets();
    let new = cluster.joining_nodes().remove(0);
    let nodes = vec![new.clone(), cluster.nodes().remove(1)];
    let mut rig = Rig::from_parts(cluster.resources(), nodes, json!({})).await;
    share_the_prefix(&rig.sim);
    rig.apply(service("web", &[80], &[]));
    rig.settle().await;
    assert!(rig.is_ready("web"));
    assert_eq!(rig.members("kubernetes", "kubernetes"), ["pool/1"]);
    assert!(format!("{:?}", rig.plan).contains("alien/virtualMachines/0"), "nobody is told");

    rig.set_node(with_uuid(new.clone(), VM_ID));
    rig.settle().await;
    assert_eq!(rig.members("kubernetes", "kubernetes"), ["pool/0", "pool/1"]);

    rig.set_node(new);
    rig.run_for(1200 * SECOND).await;
    assert_eq!(rig.members("kubernetes", "kubernetes"), ["pool/0", "pool/1"]);
    assert!(!rig.writes().iter().any(|write| write.contains("alien")));
}

#[tokio::test(start_paused = true)]
async fn a_k3s_node_joins_by_name_unless_its_uuid_is_another_machines() {
    let cluster = Cluster::new().scale_set("pool", 2);
    let nodes = cluster.nodes().into_iter().map(|mut node| {
        node["spec"]["providerID"] =
            json!(format!("k3s://{}", node["metadata"]["name"].as_str().unwrap()));
        with_uuid(node, VM_ID)
    });
    let mut rig = Rig::from_parts(cluster.resources(), nodes.collect(), json!({})).await;
    set_vm_id(&rig.sim, "virtualMachineScaleSets/pool/virtualMachines/0", VM_ID);
    set_vm_id(&rig.sim, "virtualMachineScaleSets/pool/virtualMachines/1", &VM_ID.replace('0', "f"));
    rig.apply(service("web", &[80], &[]));
    rig.settle().await;
    assert_eq!(rig.members("kubernetes", "kubernetes"), ["pool/0"]);
}
