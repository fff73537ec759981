//! The disk driver behind the stock CSI sidecars and a real kubelet.

use anyhow::{Context, Result, ensure};
use serde_json::json;

use crate::rig::{Rig, eventually, program};

const SIDECARS: [&str; 5] = [
    "csi-attacher",
    "csi-node-driver-registrar",
    "csi-provisioner",
    "csi-resizer",
    "livenessprobe",
];
/// Each needs its own tools in the image. Each names a StorageClass, a claim and a folder.
const FILE_SYSTEMS: [&str; 3] = ["btrfs", "ext4", "xfs"];

#[tokio::test]
#[ignore = "it needs the CSI sidecars"]
async fn a_pod_moves_to_another_node_and_reads_what_it_wrote() -> Result<()> {
    let programs = SIDECARS.map(program).into_iter().collect::<Result<Vec<_>>>()?;
    let mut flags = vec!["--nodes=2", "--set=disk.enabled=true"];
    flags.extend(programs.iter().map(String::as_str));
    Rig::run(&flags, async |rig| {
        for name in FILE_SYSTEMS {
            rig.apply(json!({
                "apiVersion": "storage.k8s.io/v1",
                "kind": "StorageClass",
                "metadata": {"name": name},
                "provisioner": "disk.csi.azure.com",
                // The two Nodes are in different zones.
                "parameters": {"skuName": "StandardSSD_ZRS", "fsType": name},
                "volumeBindingMode": "WaitForFirstConsumer",
                "allowVolumeExpansion": true,
            }))
            .await?;
            claim(rig, name, "1Gi").await?;
        }

        start_pod(rig, "pool000000").await?;
        for name in FILE_SYSTEMS {
            let mounts = shell(rig, "cat /proc/mounts").await?;
            ensure!(mounts.contains(&format!(" /data/{name} {name} ")), "{mounts}");
            shell(rig, &format!("head -c 8388608 /dev/urandom > /data/{name}/file")).await?;
        }
        let written = shell(rig, "sha256sum /data/*/file").await?;
        ensure!(written.lines().count() == FILE_SYSTEMS.len(), "{written}");
        rig.kubectl("delete pod user").await?;

        start_pod(rig, "pool000001").await?;
        let read = shell(rig, "sha256sum /data/*/file").await?;
        ensure!(read == written, "the pod wrote\n{written}and read\n{read}");
        let devices = testkit::output(rig.lab.command_on("pool000000", "ls")?.arg("/dev"))?;
        ensure!(!String::from_utf8(devices)?.contains("sd"), "the first Node still has a disk");

        // To grow a mounted ext4 or btrfs takes CAP_SYS_RESOURCE, which root lacks in many containers.
        claim(rig, "xfs", "3Gi").await?;
        eventually("the mounted file system to grow", async || {
            let report = shell(rig, "df -Pm /data/xfs").await?;
            let size = report.lines().last().and_then(|it| it.split_whitespace().nth(1));
            ensure!(size.context("df says nothing")?.parse::<u32>()? > 2500, "{report}");
            Ok(())
        })
        .await?;

        rig.kubectl("delete pod user").await?;
        rig.kubectl("delete persistentvolumeclaims --all").await?;
        eventually("the disks to be deleted", async || {
            let state = rig.azure("GET", "/sim/state", None).await?.to_string();
            ensure!(!state.contains("/disks/pvc-"), "Azure still has one");
            ensure!(rig.dir.join("disks").read_dir()?.count() == 0, "the lab still has one");
            Ok(())
        })
        .await
    })
    .await
}

async fn claim(rig: &Rig, name: &str, size: &str) -> Result<()> {
    rig.apply(json!({
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "metadata": {"name": name, "namespace": "default"},
        "spec": {
            "storageClassName": name,
            "accessModes": ["ReadWriteOnce"],
            "resources": {"requests": {"storage": size}},
        },
    }))
    .await
}

async fn start_pod(rig: &Rig, node: &str) -> Result<()> {
    let mounts = FILE_SYSTEMS.map(|it| json!({"name": it, "mountPath": format!("/data/{it}")}));
    let volumes =
        FILE_SYSTEMS.map(|it| json!({"name": it, "persistentVolumeClaim": {"claimName": it}}));
    rig.apply(json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": "user", "namespace": "default"},
        "spec": {
            "nodeSelector": {"kubernetes.io/hostname": node},
            "terminationGracePeriodSeconds": 1,
            "containers": [{"name": "main", "image": "localhost/toolbox:lab", "volumeMounts": mounts}],
            "volumes": volumes,
        },
    }))
    .await?;
    rig.kubectl("wait pod/user --for=condition=Ready --timeout=7m").await.map(drop)
}

async fn shell(rig: &Rig, script: &str) -> Result<String> {
    rig.command("kubectl", ["exec", "user", "--", "sh", "-c", script]).await
}
