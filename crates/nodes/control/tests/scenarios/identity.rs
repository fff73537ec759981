use nodes_plan::{Address, Host, Network, Profile, Style, plan_from_metadata};
use serde_json::{Value, json};
use sim::cluster::{Cluster, compute_id, network_id};
use sim::{Effect, Fault};
use testkit::nodes::{addresses, is_routed, taints};

use super::Rig;

const ZONE: &str = "topology.kubernetes.io/zone";

fn named(mut node: Value, name: &str) -> Value {
    node["metadata"]["name"] = json!(name);
    node
}

#[tokio::test(start_paused = true)]
async fn every_kind_of_machine_gives_its_id_and_its_zone_or_fault_domain() {
    let cluster = Cluster::new()
        .scale_set("pool", 3)
        .flexible_scale_set("flex", 3)
        .availability_set("set", 3);
    let mut rig = Rig::new(&cluster).await;
    for machine in ["virtualMachineScaleSets/pool/virtualMachines/2", "virtualMachines/flex-2"] {
        rig.sim.edit(&compute_id(machine), |vm| vm["zones"] = json!([]));
    }
    rig.sim.edit(&compute_id("virtualMachines/set-0"), |vm| {
        vm["properties"]["availabilitySet"] = Value::Null;
        vm["properties"]["instanceView"]["platformFaultDomain"] = Value::Null;
    });
    rig.add(cluster.joining_nodes());
    rig.run(5).await;

    let zones = ["eastus-1", "eastus-2", "2", "eastus-1", "eastus-2", "2", "0", "1", "2"];
    for (expected, zone) in cluster.nodes().iter().zip(zones) {
        let node = rig.node(expected["metadata"]["name"].as_str().unwrap());
        assert_eq!(node["spec"]["providerID"], expected["spec"]["providerID"]);
        let labels = json!({"node.kubernetes.io/instance-type": "Standard_D4s_v5", "topology.kubernetes.io/region": "eastus", ZONE: zone});
        assert_eq!(node["metadata"]["labels"], labels);
        assert_eq!(addresses(node)[1..], addresses(expected));
        assert!(taints(node).is_empty());
    }
}

#[tokio::test(start_paused = true)]
async fn machines_are_found_in_other_groups_and_under_other_host_names() {
    let (here, there) = (
        Cluster::new().scale_set("pool", 1).availability_set("set", 1),
        Cluster::new().scale_set("far", 1),
    );
    let mut rig = Rig::new(&here).await;
    let moved = json!(there.resources())
        .to_string()
        .replace("/rg/providers/Microsoft.Compute", "/Other-RG/providers/Microsoft.Compute");
    rig.sim.seed(serde_json::from_str::<Vec<Value>>(&moved).unwrap()).unwrap();
    // It also reads as an instance of `pool`.
    rig.sim.edit(&compute_id("virtualMachines/set-0"), |vm| {
        vm["properties"]["osProfile"]["computerName"] = json!("PoolMaster")
    });
    let mut far = there.joining_nodes().remove(0);
    far["metadata"]["labels"] = json!({"kubernetes.azure.com/resource-group": "other-rg"});
    let mut unmanaged = named(far.clone(), "office");
    unmanaged["metadata"]["labels"] = json!({"kubernetes.azure.com/managed": "false"});
    let new = here.joining_nodes().remove(1);
    rig.add([far, unmanaged, named(new.clone(), "poolmaster"), named(new, "nobody")]);
    rig.run(10).await;

    let id = |node: &Value| node["spec"]["providerID"].as_str().unwrap_or_default().to_owned();
    assert!(
        id(rig.node("far000000")).contains("/resourceGroups/other-rg/")
            && is_routed(rig.node("far000000"))
    );
    assert!(id(rig.node("poolmaster")).ends_with("/virtualMachines/set-0"));
    assert!(id(rig.node("office")).is_empty() && taints(rig.node("office")).is_empty());
    assert_eq!(taints(rig.node("nobody")), ["uninitialized:NoSchedule"]);
    assert_eq!(
        Vec::from_iter(&rig.warnings),
        ["nobody: no machine in resource group rg is named nobody"]
    );
}

#[tokio::test(start_paused = true)]
async fn of_several_nics_the_primary_counts_unless_the_kubelet_names_another() {
    let cluster = Cluster::new().availability_set("set", 3);
    let mut rig = Rig::new(&cluster).await;
    for number in 0..3 {
        let id = network_id(&format!("networkInterfaces/extra-{number}"));
        let configuration =
            json!({"name": "c", "properties": {"privateIPAddress": format!("10.225.0.1{number}")}});
        rig.sim
            .seed([json!({"id": id, "properties": {"ipConfigurations": [configuration]}})])
            .unwrap();
        rig.sim.edit(&compute_id(&format!("virtualMachines/set-{number}")), |vm| {
            let nics =
                vm["properties"]["networkProfile"]["networkInterfaces"].as_array_mut().unwrap();
            nics.insert(0, json!({"id": id, "properties": {"primary": false}}));
        });
    }
    rig.add(cluster.joining_nodes());
    for (node, address) in [("set-1", "10.225.0.11"), ("set-2", "10.9.9.9")] {
        rig.node(node)["metadata"]["annotations"] =
            json!({"alpha.kubernetes.io/provided-node-ip": address});
    }
    rig.run(10).await;

    assert_eq!(addresses(rig.node("set-0")), ["Hostname set-0", "InternalIP 10.224.10.4"]);
    assert_eq!(addresses(rig.node("set-1")), ["Hostname set-1", "InternalIP 10.225.0.11"]);
    assert!(rig.routes()[1].ends_with(" 10.224.10.5"));
    assert_eq!(taints(rig.node("set-2")), ["uninitialized:NoSchedule"]);
    assert!(rig.warning("set-2").unwrap().contains("10.9.9.9"));
}

#[tokio::test(start_paused = true)]
async fn public_addresses_come_and_go_but_not_with_a_failed_read() {
    let mut rig =
        Rig::settled(&Cluster::new().scale_set("pool", 1).availability_set("set", 1)).await;
    let instance_nic =
        compute_id("virtualMachineScaleSets/pool/virtualMachines/0/networkInterfaces/nic");
    let links = [
        (
            format!("{instance_nic}/ipConfigurations/ipconfig1/publicIPAddresses/own"),
            instance_nic,
            "198.18.9.1",
        ),
        (
            network_id("publicIPAddresses/own"),
            network_id("networkInterfaces/set-0-nic"),
            "198.18.9.2",
        ),
    ];
    let link = |rig: &Rig, nic: &str, link: Value| {
        rig.sim.edit(nic, |nic| {
            nic["properties"]["ipConfigurations"][0]["properties"]["publicIPAddress"] = link
        })
    };
    for (ip, nic, address) in &links {
        rig.sim.seed([json!({"id": ip, "properties": {"ipAddress": address}})]).unwrap();
        link(&rig, nic, json!({"id": ip}));
    }
    let external = |rig: &Rig| {
        Vec::from_iter(
            rig.nodes.values().flat_map(addresses).filter(|it| it.starts_with("External")),
        )
    };
    rig.run(310).await;
    assert_eq!(external(&rig), ["ExternalIP 198.18.9.1", "ExternalIP 198.18.9.2"]);

    rig.sim
        .inject(Fault::new(Effect::reply(500, "InternalServerError")).path("/publicIPAddresses"));
    rig.restart().await;
    rig.run(600).await;
    assert_eq!(external(&rig).len(), 2);

    rig.sim.clear_faults();
    links.iter().for_each(|(_, nic, _)| assert!(link(&rig, nic, Value::Null)));
    rig.run(310).await;
    assert!(external(&rig).is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_vm_made_again_under_its_old_name_is_read_again() {
    let cluster = Cluster::new().flexible_scale_set("flex", 2);
    let mut rig = Rig::settled(&cluster).await;
    rig.sim.edit(&compute_id("virtualMachines/flex-0"), |vm| vm["zones"] = json!(["3"]));
    rig.add(cluster.joining_nodes().into_iter().take(1));
    rig.run(2).await;
    assert_eq!(rig.node("flex-0")["metadata"]["labels"][ZONE], "eastus-3");
}

#[test]
fn only_a_node_that_will_get_a_route_waits_for_one() {
    for (managed, expected) in [("true", Some(Network::AwaitingRoutes)), ("false", None)] {
        let mut node = Cluster::new().availability_set("set", 1).joining_nodes().remove(0);
        node["metadata"]["labels"] = json!({"kubernetes.azure.com/managed": managed});
        let host = Host::parse(&serde_json::from_value(node).unwrap());
        let uid = host.uid.clone();
        let cluster =
            nodes_plan::Cluster { hosts: [(uid.clone(), host)].into(), ..Default::default() };
        let address =
            Address { private: [10, 224, 10, 4].into(), public: None, is_on_primary_nic: true };
        let style = Style { wait_routes: true, ..Style::default() };
        let plan = plan_from_metadata(&cluster, &Profile::default(), &[address], true, style);
        assert_eq!((plan.edits[&uid].initialises, plan.edits[&uid].network), (true, expected));
    }
}
