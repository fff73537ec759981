//! From the state after every step of every record, there is nothing to write.

use testkit::parity::Record;

use crate::rig::{GUARDED, Rig, denied, items, service};

#[tokio::test(start_paused = true)]
async fn a_cluster_that_upstream_has_settled_needs_no_write() {
    let mut steps = 0;
    for record in Record::of_services().unwrap() {
        for (number, step) in record.steps.iter().enumerate() {
            let mut rig = Rig::from_parts(
                step.azure.clone(),
                step.nodes.clone(),
                record.config.clone().into(),
            )
            .await;
            step.services.iter().for_each(|service| rig.apply(service.clone()));
            for slice in &step.endpoint_slices {
                let owner =
                    slice["metadata"]["labels"]["kubernetes.io/service-name"].as_str().unwrap();
                let nodes = items(&slice["endpoints"])
                    .map(|it| it["nodeName"].as_str().unwrap().to_owned());
                rig.reconciler.set_endpoints(format!("default/{owner}"), Some(nodes.collect()));
            }
            rig.settle().await;

            let at = format!("{}, step {number}", record.name);
            assert_eq!(rig.writes(), Vec::<String>::new(), "{at}");
            for service in &step.services {
                let name = service["metadata"]["name"].as_str().unwrap();
                let recorded: Vec<_> = items(&service["status"]["loadBalancer"]["ingress"])
                    .filter_map(|it| it["ip"].as_str())
                    .collect();
                assert_eq!(rig.address(name), recorded.join(" "), "{at}");
                assert_eq!(rig.is_ready(name), !recorded.is_empty(), "{at}: {:?}", rig.summary());
            }
            steps += 1;
        }
    }
    assert!(steps > 80, "only {steps} steps were read");
}

#[tokio::test(start_paused = true)]
async fn a_bad_edit_keeps_what_upstream_applied_after_our_record() {
    let ranges = |range| ("azure-allowed-ip-ranges", range);
    for (ports, range) in [([80], "198.51.100.0/24"), ([81], "192.0.2.0/24")] {
        let mut rig = Rig::new().await;
        rig.apply(service("web", &[80], &[ranges("192.0.2.0/24")]));
        rig.settle().await;
        let (ledger, conditions) = (rig.ledger.clone(), rig.conditions("web"));
        rig.apply(service("web", &ports, &[ranges(range)]));
        rig.settle().await;
        let openings = rig.openings();

        // Upstream would have left our records as they were.
        rig.ledger = ledger;
        rig.set_conditions("web", conditions);
        rig.apply(service(
            "web",
            &ports,
            &[ranges(range), ("azure-load-balancer-tcp-idle-timeout", "1")],
        ));
        rig.restart().await;
        rig.settle().await;
        rig.assert_refused("web", "idle-timeout");
        assert_eq!(rig.openings(), openings);
        assert_eq!(rig.ports("web", "kubernetes"), ports.map(u64::from));
    }
}

#[tokio::test(start_paused = true)]
async fn a_refused_denial_covers_all_ports_of_a_rule_that_takes_them_all() {
    let mut annotations = vec![
        ("azure-load-balancer-internal", "true"),
        ("azure-load-balancer-enable-high-availability-ports", "true"),
        GUARDED[0],
    ];
    let mut rig = Rig::new().await;
    rig.apply(service("web", &[80], &annotations));
    rig.settle().await;
    annotations.extend([GUARDED[1], ("azure-load-balancer-tcp-idle-timeout", "1")]);
    rig.apply(service("web", &[80], &annotations));
    rig.set_conditions("web", serde_json::json!([]));
    rig.settle().await;
    assert_eq!(denied(&rig), [format!("{}:*", rig.address("web"))]);
}
