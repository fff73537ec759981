//! The commands of docs/disks.md for moving from upstream's driver and back, on a real API server.

use std::path::{Path, PathBuf};
use std::process::Command;

use testkit::{ApiServer, servers};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../..");

/// Names a copy of upstream's real chart, to use in place of the stand-in.
const REAL_CHART: &str = "LAZULI_TESTS_UPSTREAM_DISK_CHART";

const INSTALL_UPSTREAM: &str = r#"
helm install azuredisk-csi-driver "$UPSTREAM_CHART" --namespace kube-system --set snapshot.enabled=true
kubectl wait --for=condition=Established crd --all
kubectl create --filename=- <<END
apiVersion: snapshot.storage.k8s.io/v1
kind: VolumeSnapshot
metadata: {name: nightly}
spec: {source: {volumeSnapshotContentName: nightly}}
---
apiVersion: snapshot.storage.k8s.io/v1
kind: VolumeSnapshotContent
metadata: {name: nightly}
spec:
  driver: disk.csi.azure.com
  deletionPolicy: Delete
  source: {snapshotHandle: nightly}
  volumeSnapshotRef: {name: nightly, namespace: default}
END
"#;

/// Lists what must stay. An object that is being deleted, or was made again, gives another line.
const LIST_KEPT: &str = r#"
columns=custom-columns=NAME:.metadata.name,UID:.metadata.uid,DELETED:.metadata.deletionTimestamp
kubectl get --output=$columns crd,volumesnapshots,volumesnapshotcontents
kubectl get --output=$columns --namespace=kube-system deployment/csi-snapshot-controller \
  serviceaccount/csi-snapshot-controller-sa daemonset/csi-azuredisk-node-win
"#;

const LIST_DRIVERS: &str = "kubectl get --namespace=kube-system --output=name deploy,ds,csidrivers";

/// The first shell block under a heading.
fn documented(heading: &str) -> String {
    let page = std::fs::read_to_string(format!("{ROOT}/docs/disks.md")).unwrap();
    let (_, section) = page.split_once(&format!("# {heading}\n")).expect(heading);
    section.split_once("```sh\n").unwrap().1.split_once("```").unwrap().0.to_owned()
}

fn shell(api: &ApiServer, script: &str) -> String {
    let stand_in = || Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/upstream-chart");
    let helm = std::path::absolute(servers::locate("helm").unwrap()).unwrap();
    let output = Command::new("/bin/sh")
        .args(["-euc", script])
        .current_dir(api.folder())
        .env_clear()
        .env("PATH", helm.parent().unwrap())
        .env("HOME", api.folder())
        .env("KUBECONFIG", api.kubeconfig())
        .env("REGISTRY", "localhost")
        .env("UPSTREAM_CHART", std::env::var_os(REAL_CHART).map_or_else(stand_in, PathBuf::from))
        .output()
        .unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[tokio::test]
async fn moving_from_upstream_and_back_keeps_the_snapshots() {
    let api = ApiServer::start().await.unwrap();
    std::os::unix::fs::symlink(format!("{ROOT}/chart"), api.folder().join("chart")).unwrap();
    shell(&api, INSTALL_UPSTREAM);
    let kept = shell(&api, LIST_KEPT);
    assert_eq!(kept.matches("nightly").count(), 2, "{kept}");
    let assert_runs = |present: &str, absent: &str| {
        let drivers = shell(&api, LIST_DRIVERS);
        for role in ["controller", "node"] {
            assert!(drivers.contains(&format!("/{present}-{role}\n")), "{drivers}");
            assert!(!drivers.contains(&format!("/{absent}-{role}\n")), "{drivers}");
        }
        assert!(drivers.contains("/disk.csi.azure.com\n"), "{drivers}");
    };

    shell(&api, &documented("Moving from upstream's driver"));
    assert_eq!(shell(&api, LIST_KEPT), kept);
    assert_runs("lazuli-disk", "csi-azuredisk");
    // Someone who tidies up later can do no harm either.
    shell(&api, "helm uninstall azuredisk-csi-driver --namespace kube-system --ignore-not-found");
    assert_eq!(shell(&api, LIST_KEPT), kept);

    shell(&api, &documented("Moving back"));
    assert_eq!(shell(&api, LIST_KEPT), kept);
    assert_runs("csi-azuredisk", "lazuli-disk");
}
