//! `doctor` on a cluster that once worked.

use std::path::Path;

use lazuli_inspect::doctor::Level::{Problem, Skipped, Unchecked, Warning};
use lazuli_inspect::doctor::{Check, Level, Role};
use lazuli_inspect::survey::{Election, Unread};
use serde_json::{Value, from_value, json};
use sim::cluster::{Cluster, compute_id};

use crate::doctor::{CLIENT, check, definition, group, serving};
use crate::rig::*;

/// Before [`NOW`]: within the grace period, and beyond it.
const LATELY: &str = "2029-12-31T23:58:00Z";
const LONG_AGO: &str = "2029-12-31T23:00:00Z";

impl Rig {
    async fn finds(&self, expected: &[(Check, Level, &str)]) {
        check(self.doctor(Role::Controller).await, expected);
    }

    fn set_unready(&mut self, reason: &str, since: &str) {
        let condition = json!({
            "type": "LoadBalancerReady", "status": "False", "reason": reason, "message": "as Azure said",
            "lastTransitionTime": since,
        });
        let service = self.objects.services.last_mut().unwrap();
        service.status.get_or_insert_default().conditions = from_value(json!([condition])).unwrap();
    }
}

fn time<T: serde::de::DeserializeOwned>(text: &str) -> T {
    from_value(text.into()).unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_healthy_cluster_raises_nothing_and_its_reads_do_not_grow_with_its_services() {
    let mut rig =
        Rig::of(&Cluster::new().scale_set("pool", 2).availability_set("set", 1), json!({}));
    let mut reads = Vec::new();
    for round in 0..2 {
        rig.add(&format!("web{round}"), &[], json!({}));
        rig.add(&format!("db{round}"), &[INTERNAL], json!({}));
        rig.add(&format!("admin{round}"), &[NO_FLOAT, (RANGES, "203.0.113.0/24")], json!({}));
        rig.add(
            &format!("api{round}"),
            &[("azure-allowed-service-tags", "ApiManagement")],
            json!({}),
        );
        rig.serve().await;
        rig.sim.clear_calls();
        let diagnosis = rig.doctor(Role::Controller).await;
        reads.push(rig.sim.call_count());
        let traffic = diagnosis.findings().iter().find(|it| it.check == Check::Traffic).unwrap();
        assert_eq!(
            traffic.text,
            format!("nothing stands in the way of {} Services", 4 + 4 * round)
        );
        assert_eq!(diagnosis.exit_code(), 0, "{diagnosis:#?}");
    }
    assert_eq!(reads[0], reads[1]);
}

#[tokio::test(start_paused = true)]
async fn an_unreachable_service_is_named_with_its_cause() {
    for (source, ports, level, phrase) in [
        ("Internet", "80", Problem, "default/web: 80/TCP over IPv4, at the security group"),
        ("Internet", "80", Problem, "(rule audit at priority 100)"),
        ("AzureLoadBalancer", "*", Problem, "at the probe"),
        ("203.0.113.0/24", "*", Warning, "only in part"),
    ] {
        let mut rig = serving().await;
        rig.add_rule(security_rule("audit", 100, "Deny", source, "*", ports));
        rig.finds(&[(Check::Traffic, level, phrase)]).await;
        rig.namespace = Some("other");
        rig.finds(&[]).await;
    }

    let mut rig = serving().await;
    rig.set_endpoints("web", &[("pool000000", false)]);
    rig.finds(&[(Check::Traffic, Problem, "0 of 1 endpoint ready")]).await;
    rig.set_endpoints("web", &[]);
    rig.finds(&[(Check::Traffic, Warning, "app=web")]).await;
    rig.vitals.slices = Err(Unread::Forbidden);
    rig.finds(&[]).await;
    rig.edit(BALANCER, "loadBalancingRules", |rules| *rules = json!([]));
    let outbound = (Check::Resources, Warning, "outbound access");
    rig.finds(&[outbound, (Check::Traffic, Problem, "no rule for 80/TCP")]).await;
}

#[tokio::test(start_paused = true)]
async fn a_service_that_is_not_ready_counts_at_once_if_azure_refused_and_else_after_the_grace() {
    let mut rig = serving().await;
    rig.add("new", &[], json!({}));
    rig.set_unready("Pending", LATELY);
    rig.finds(&[]).await;
    rig.set_unready("Pending", LONG_AGO);
    rig.finds(&[(Check::Services, Problem, "default/new: the next step is")]).await;
    rig.set_unready("ScopeLocked", LATELY);
    rig.finds(&[(Check::Services, Problem, "default/new: ScopeLocked: as Azure said")]).await;
    rig.set_unready("Drifted", LATELY);
    rig.finds(&[(Check::Services, Warning, "pause-drift-repair")]).await;

    rig.objects.services.pop();
    rig.objects.services[0].metadata.deletion_timestamp = time(LATELY);
    rig.finds(&[]).await;
    rig.objects.services[0].metadata.deletion_timestamp = time(LONG_AGO);
    rig.finds(&[(Check::Services, Problem, "default/web: the next step is")]).await;
}

#[tokio::test(start_paused = true)]
async fn a_leader_must_hold_the_lease_and_take_up_services() {
    let mut rig = serving().await;
    let held = rig.vitals.election.clone();
    rig.vitals.election = Ok(Election::Free);
    rig.finds(&[(Check::Leader, Problem, "nobody holds the Lease")]).await;
    rig.vitals.election =
        Ok(Election::Expired { holder: "old".into(), renewed: LONG_AGO.parse().ok() });
    rig.finds(&[(
        Check::Leader,
        Problem,
        "old has not renewed the Lease since 2029-12-31T23:00:00Z",
    )])
    .await;
    rig.vitals.election = Ok(Election::NeverHeld);
    rig.finds(&[]).await;

    rig.add("new", &[], json!({}));
    let metadata = &mut rig.objects.services[1].metadata;
    (metadata.finalizers, metadata.creation_timestamp) = (None, time(LONG_AGO));
    let untaken = (Check::Services, Problem, "no controller has taken it up");
    rig.finds(&[(Check::Leader, Problem, "there is no leader"), untaken]).await;
    rig.vitals.election = held;
    rig.finds(&[(Check::Leader, Problem, "leads, but is stuck"), untaken]).await;
    rig.objects.services[1].metadata.creation_timestamp = time(LATELY);
    rig.finds(&[]).await;
}

#[tokio::test(start_paused = true)]
async fn a_node_is_given_time_to_be_initialised() {
    let mut rig = Rig::new();
    rig.objects.nodes[1] =
        from_value(Cluster::new().scale_set("pool", 2).joining_nodes().remove(1)).unwrap();
    rig.objects.nodes[1].metadata.creation_timestamp = time(LATELY);
    rig.finds(&[]).await;
    rig.objects.nodes[1].metadata.creation_timestamp = time(LONG_AGO);
    rig.finds(&[(Check::Nodes, Problem, "pool000001")]).await;
}

#[tokio::test(start_paused = true)]
async fn routes_are_missed_only_in_a_cluster_that_uses_them() {
    let mut rig = Rig::new();
    for (number, node) in rig.objects.nodes.iter_mut().enumerate() {
        node.spec.as_mut().unwrap().pod_cidrs = Some(vec![format!("10.244.{number}.0/24")]);
        node.metadata.creation_timestamp = time(LONG_AGO);
    }
    rig.finds(&[]).await;
    let route = |number: u8, hop: u8| {
        json!({"name": format!("pool00000{number}____10244{number}024"), "properties": {
            "addressPrefix": format!("10.244.{number}.0/24"), "nextHopType": "VirtualAppliance",
            "nextHopIpAddress": format!("10.224.10.{hop}"),
        }})
    };
    let set =
        |rig: &Rig, routes: Value| rig.edit("routeTables/routes", "routes", |all| *all = routes);
    set(&rig, json!([route(0, 4), route(1, 5)]));
    rig.finds(&[]).await;
    for routes in [json!([route(0, 4), route(1, 99)]), json!([route(0, 4)])] {
        set(&rig, routes);
        rig.finds(&[(Check::Routes, Problem, "[\"pool000001 (10.244.1.0/24): ")]).await;
    }
    rig.objects.nodes[1].metadata.creation_timestamp = time(LATELY);
    rig.finds(&[]).await;

    set(&rig, json!([]));
    let routed = json!({"type": "NetworkUnavailable", "status": "False", "reason": "RouteCreated"});
    let conditions = rig.objects.nodes[1].status.as_mut().unwrap().conditions.as_mut().unwrap();
    conditions.push(from_value(routed).unwrap());
    rig.finds(&[(Check::Routes, Problem, "the pods of 2 Nodes")]).await;
}

#[tokio::test(start_paused = true)]
async fn nodes_that_the_brake_keeps_are_named() {
    let mut rig = Rig::of(&Cluster::new().scale_set("pool", 7), json!({"primaryScaleSetName": ""}));
    assert!(rig.sim.remove(&compute_id("virtualMachineScaleSets/pool")));
    rig.objects.nodes.iter_mut().for_each(|node| node.status.as_mut().unwrap().conditions = None);
    rig.finds(&[(Check::Brake, Problem, "it keeps 7 Nodes")]).await;
}

#[tokio::test(start_paused = true)]
async fn only_our_attachments_that_are_overdue_are_stuck() {
    let attachment = |volume: &str, attacher: &str, metadata: Value, status: Value| {
        let spec = json!({"attacher": attacher, "nodeName": "n", "source": {"persistentVolumeName": volume}});
        from_value(json!({"metadata": metadata, "spec": spec, "status": status})).unwrap()
    };
    let (ours, old) = ("disk.csi.azure.com", json!({"creationTimestamp": LONG_AGO}));
    let failed = json!({"attached": false, "attachError": {"message": "no free LUN"}});
    let mut rig = Rig::new();
    rig.vitals.attachments = Ok(vec![
        attachment("fine", ours, old.clone(), json!({"attached": true})),
        attachment("young", ours, json!({"creationTimestamp": LATELY}), failed.clone()),
        attachment("foreign", "other.example", old.clone(), failed.clone()),
        attachment("coming", ours, old, failed),
        attachment(
            "going",
            ours,
            json!({"deletionTimestamp": LONG_AGO}),
            json!({"attached": true}),
        ),
    ]);
    let found = check(
        rig.doctor(Role::Disk).await,
        &[(Check::Attachments, Problem, "2 VolumeAttachments")],
    );
    assert_eq!(
        found[0].items,
        [
            "coming does not attach to Node n: no free LUN",
            "going does not detach from Node n: no error is reported"
        ]
    );
    rig.vitals.attachments = Err(Unread::Failed("timed out".into()));
    rig.finds(&[(Check::Attachments, Unchecked, "timed out")]).await;
}

#[tokio::test(start_paused = true)]
async fn a_certificates_end_is_read_from_its_file() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../arm/tests/test-only-keys/pkcs1.pem");
    let rig = Rig::of(&Cluster::new(), json!({"aadClientSecret": "", "aadClientCertPath": path}));
    let diagnosis = rig.doctor(Role::Node).await;
    let finding = diagnosis.findings().iter().find(|it| it.check == Check::Credential).unwrap();
    assert!(finding.text.ends_with("at 2126-12-01T13:24:11Z"), "{finding:?}");
}

#[tokio::test(start_paused = true)]
async fn locks_and_quotas_are_checked_by_an_identity_that_may_list_them() {
    let rig = serving().await;
    let lock = |level: &str| {
        let id = format!("{}/providers/Microsoft.Authorization/locks/audit", group("rg"));
        rig.sim.seed([json!({"id": id, "properties": {"level": level}})]).unwrap();
    };
    lock("CanNotDelete");
    rig.finds(&[(Check::Locks, Warning, "locks/audit")]).await;
    lock("ReadOnly");
    rig.sim.configure(|it| (it.limits.public_ips, it.limits.machines) = (1, 2));
    rig.finds(&[
        (Check::Locks, Problem, "locks/audit"),
        (Check::Quotas, Problem, "1 of 1 PublicIPAddresses"),
        (Check::Quotas, Warning, "2 of 2 virtualMachines"),
    ])
    .await;

    rig.sim.assign_role(CLIENT, &group("rg"), &definition(Role::Controller));
    let diagnosis = rig.doctor(Role::Controller).await;
    let skipped = diagnosis.findings().iter().filter(|it| it.level == Skipped).map(|it| it.check);
    assert_eq!(Vec::from_iter(skipped), [Check::Credential, Check::Locks, Check::Quotas]);
    assert_eq!(json!(diagnosis)["level"], "ok");
}

#[tokio::test(start_paused = true)]
async fn a_service_that_a_slip_has_closed_is_a_problem() {
    for ranges in ["203.0.113.0/24;198.51.100.0/24", "203.0.113.7/24"] {
        let mut rig = Rig::new();
        rig.add("web", &[(RANGES, ranges)], json!({}));
        rig.serve().await;
        rig.finds(&[(Check::Traffic, Problem, "the settings in effect admit no source")]).await;
    }
}

#[tokio::test(start_paused = true)]
async fn so_are_an_edit_that_nobody_applies_and_a_refusal_that_leaves_no_address() {
    let mut rig = serving().await;
    let web = &mut rig.objects.services[0];
    web.spec.as_mut().unwrap().session_affinity = Some("ClientIP".into());
    let applied = json!([{
        "type": "LoadBalancerSettingsApplied", "status": "True", "reason": "Applied", "message": "Azure confirmed the settings with the digest 0123456789abcdef",
        "lastTransitionTime": LONG_AGO,
    }]);
    web.status.get_or_insert_default().conditions = from_value(applied).unwrap();
    for (at, expected) in [(LATELY, &[][..]), (LONG_AGO, &[(Check::Services, Problem, "overdue")])]
    {
        rig.objects.services[0].metadata.managed_fields =
            from_value(json!([{"time": at}])).unwrap();
        rig.finds(expected).await;
    }

    let mut rig = serving().await;
    rig.add("pinned", &[("azure-pip-name", "absent")], json!({}));
    rig.serve().await;
    for (at, level) in [(LATELY, Warning), (LONG_AGO, Problem)] {
        rig.objects.services.last_mut().unwrap().metadata.creation_timestamp = Some(time(at));
        rig.finds(&[(Check::Services, level, "refuses 1 Service")]).await;
    }
}
