//! Each distribution's arguments, environment and rights. `docs/distributions.md` names the sources.
//!
//! Rights over kinds that Lazuli never touches are left out.

mod rights;
mod trial;

use anyhow::Result;

use self::trial::{Distribution, Program};

const CONTROLLER_RIGHTS: &str = "events create,patch,update; nodes *; nodes/status patch; \
    services,services/status list,watch,patch,update; serviceaccounts create,read,update; \
    secrets,endpointslices read; leases get,create,update";
const NODE_RIGHTS: &str = "nodes read,update,patch; nodes/status patch";
const DISK_RIGHTS: &str = "persistentvolumes,events,leases read,create,update,patch; secrets get,list; \
    persistentvolumeclaims,nodes,pods,storageclasses,csinodes read; volumeattachments read,update,patch";
const DISK_NODE_RIGHTS: &str = "secrets,csinodes get; nodes get,patch; volumeattachments read";
const OLD_DISK_NODE_RIGHTS: &str = "secrets,nodes get";

const CONTROLLER: &str = "cloud-controller-manager --allocate-node-cidrs=true --cloud-config=$CONFIG \
    --cloud-provider=azure --cluster-cidr=10.244.0.0/16 --cluster-name=kubernetes \
    --configure-cloud-routes=true --controllers=*,-cloud-node --leader-elect=true \
    --route-reconciliation-period=10s --secure-port=10268 --v=2";
const DISK: &str = "AZURE_CREDENTIAL_FILE=$CONFIG AZURE_GO_SDK_LOG_LEVEL= azurediskplugin --v=5 \
    --metrics-address=0.0.0.0:29604 --disable-avset-nodes=false --vm-type= \
    --drivername=disk.csi.azure.com --cloud-config-secret-name=azure-cloud-provider \
    --cloud-config-secret-namespace=kube-system --custom-user-agent= --user-agent-suffix=OSS-helm \
    --allow-empty-cloud-config=false --vmss-cache-ttl-seconds=-1 --kube-api-qps=0 --kube-api-burst=0 \
    --enable-traffic-manager=false --traffic-manager-port=7788 --enable-otel-tracing=false \
    --check-disk-lun-collision=true --vmss-detach-timeout-seconds=200";
const DISK_NODE: &str = "AZURE_CREDENTIAL_FILE=$CONFIG KUBE_NODE_NAME=$NODE azurediskplugin --v=5 \
    --nodeid=$NODE --enable-perf-optimization=true --drivername=disk.csi.azure.com \
    --volume-attach-limit=-1 --reserved-data-disk-slot-num=0 \
    --cloud-config-secret-name=azure-cloud-provider --cloud-config-secret-namespace=kube-system \
    --custom-user-agent= --user-agent-suffix=OSS-helm --allow-empty-cloud-config=true \
    --support-zone=true --get-node-info-from-labels=false --get-nodeid-from-imds=false \
    --enable-otel-tracing=false --metrics-address=0.0.0.0:29605 --remove-not-ready-taint=true";

const UPSTREAM: Distribution = Distribution {
    namespace: "kube-system",
    secret: None,
    accounts: &[],
    controller: Program { line: CONTROLLER, rights: CONTROLLER_RIGHTS },
    node: Some(Program { line: "cloud-node-manager --node-name=$NODE --v=2", rights: NODE_RIGHTS }),
    disks: Some([
        Program { line: DISK, rights: DISK_RIGHTS },
        Program { line: DISK_NODE, rights: DISK_NODE_RIGHTS },
    ]),
};

/// Upstream's controller, without pod ranges and routes.
fn without_routes() -> String {
    CONTROLLER.replace("cidrs=true", "cidrs=false").replace("routes=true", "routes=false")
}

/// Upstream's charts, with other command lines for the controller and the disk driver.
async fn variant(secret: Option<&str>, controller: &str, disks: [&str; 2]) -> Result<()> {
    let controller = Program { line: controller, rights: CONTROLLER_RIGHTS };
    let disks = Some([
        Program { line: disks[0], rights: DISK_RIGHTS },
        Program { line: disks[1], rights: DISK_NODE_RIGHTS },
    ]);
    Distribution { secret, controller, disks, ..UPSTREAM }.try_out().await.map(drop)
}

#[tokio::test(flavor = "multi_thread")]
async fn upstreams_charts_and_capz() -> Result<()> {
    let capz =
        "--cluster-name=capz-1 --v=4 --cloud-config-secret-name= --enable-dynamic-reloading=false";
    variant(None, &format!("{CONTROLLER} {capz}"), [DISK, DISK_NODE]).await
}

#[tokio::test(flavor = "multi_thread")]
async fn kops() -> Result<()> {
    let controller = format!(
        "KUBERNETES_SERVICE_HOST=127.0.0.1 {} --cloud-config= --cluster-name=my.k8s.local \
        --cloud-config-secret-name=azure-cloud-provider --enable-dynamic-reloading=true",
        without_routes()
    );
    let disk = format!("{DISK} --disable-avset-nodes=true --vmss-cache-ttl-seconds=60");
    let disk_node =
        format!("{DISK_NODE} --user-agent-suffix=kops --allow-empty-cloud-config=false");
    variant(Some("azure-cloud-provider"), &controller, [&disk, &disk_node]).await
}

#[tokio::test(flavor = "multi_thread")]
async fn kubeone_names_authorities_that_are_absent() -> Result<()> {
    let controller =
        format!("SSL_CERT_FILE=$CONFIG.absent {} --concurrent-service-syncs=5", without_routes());
    let secret = "--cloud-config-secret-name=cloud-config --allow-empty-cloud-config=false";
    let [disk, disk_node] = [DISK, DISK_NODE].map(|line| format!("{line} {secret}"));
    variant(Some("cloud-config"), &controller, [&disk, &disk_node]).await
}

#[tokio::test(flavor = "multi_thread")]
async fn rancher() -> Result<()> {
    let controller = format!(
        "{} --cloud-config= --cloud-config-secret-name=azure-cloud-config --cluster-cidr= \
        --enable-dynamic-reloading=true",
        without_routes()
    );
    variant(Some("azure-cloud-config"), &controller, [DISK, DISK_NODE]).await
}

#[tokio::test(flavor = "multi_thread")]
async fn openshift_writes_under_each_controllers_account() -> Result<()> {
    let controller = Program {
        line: "azure-cloud-controller-manager --v=3 --cloud-config=$CONFIG --cloud-provider=azure \
            --concurrent-service-syncs=10 --controllers=*,-cloud-node --configure-cloud-routes=false \
            --use-service-account-credentials=true --bind-address=127.0.0.1 --cluster-name=demo-x7k2p \
            --leader-elect=true --leader-elect-lease-duration=137s --leader-elect-renew-deadline=107s \
            --leader-elect-retry-period=26s --leader-elect-resource-namespace=openshift-ccm \
            --tls-cipher-suites=TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256 --tls-min-version=VersionTLS12 \
            --secure-port=0",
        rights: "nodes,services,endpointslices read; events create,patch; \
            tokenreviews,subjectaccessreviews create; leases create in openshift-ccm; \
            leases get,list,update in openshift-ccm named cloud-controller-manager; \
            serviceaccounts create,get in kube-system; serviceaccounts/token create in kube-system",
    };
    let node = Program {
        line: "azure-cloud-node-manager --node-name=$NODE --wait-routes=false \
            --enable-deprecated-beta-topology-labels",
        rights: NODE_RIGHTS,
    };
    let disk = "AZURE_CREDENTIAL_FILE=$CONFIG azurediskplugin --logtostderr --v=2 \
        --metrics-address=localhost:8201 --cloud-config-secret-name= --cloud-config-secret-namespace=";
    let disk_node = format!("{disk} --nodeid=$NODE --remove-not-ready-taint=false");
    let distribution = Distribution {
        namespace: "openshift-ccm",
        secret: None,
        // The controllers' accounts have only what the API server grants them by itself.
        accounts: &[(
            "azure-cloud-provider",
            "leases create in kube-system; \
            leases get,list,update in kube-system named aks-managed-resource-locker",
        )],
        controller,
        node: Some(node),
        disks: Some([
            Program { line: disk, rights: DISK_RIGHTS },
            Program { line: &disk_node, rights: "nodes get" },
        ]),
    };
    distribution.try_out().await.map(drop)
}

#[tokio::test(flavor = "multi_thread")]
async fn gardener_finds_the_metrics_that_it_keeps() -> Result<()> {
    let controller = Program {
        line: "cloud-controller-manager --allocate-node-cidrs=false --cloud-provider=azure \
            --cloud-config=$CONFIG --cluster-cidr=10.244.0.0/16 --cluster-name=shoot--foo--bar \
            --concurrent-service-syncs=1 --configure-cloud-routes=true --controllers=*,-cloud-node \
            --route-reconciliation-period=10s --leader-elect=true --secure-port=10258 \
            --tls-cipher-suites=TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256,TLS_AES_128_GCM_SHA256,TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305 \
            --use-service-account-credentials --v=2",
        rights: "* *",
    };
    let node = Program {
        line: "cloud-node-manager --node-name=$NODE --wait-routes=true",
        rights: NODE_RIGHTS,
    };
    let disks = [
        Program {
            line: "AZURE_CREDENTIAL_FILE=$CONFIG azurediskplugin --disable-avset-nodes=false --v=5 \
                --convert-rw-caching-mode-for-intree-pv=true --kube-api-qps=100 --kube-api-burst=200",
            rights: "persistentvolumes get,list,update; volumeattachments read; \
                persistentvolumeclaims,nodes get; events create,patch,update",
        },
        Program {
            line: "AZURE_CREDENTIAL_FILE=$CONFIG azurediskplugin --nodeid=$NODE --v=5",
            rights: "nodes get,list,update; namespaces,secrets get,list; csinodes get; \
                persistentvolumes,volumeattachments read,update,patch",
        },
    ];
    let accounts = &[("azure-cloud-provider", "leases get,create,update")];
    let gardener =
        Distribution { accounts, controller, node: Some(node), disks: Some(disks), ..UPSTREAM };
    let trial = gardener.try_out().await?;
    let metric = async |name| trial.controller.metric(&trial.world.api, name).await;
    let (open, most) = (metric("process_open_fds").await?, metric("process_max_fds").await?);
    assert!(3.0 < open && open < most, "{open} of {most}");
    let address = trial.world.api.address();
    let deletions =
        format!(r#"rest_client_requests_total{{code="200",host="{address}",method="DELETE"}}"#);
    assert_eq!(trial.controller.metric(&trial.world.api, &deletions).await?, 1.0);
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn constellation() -> Result<()> {
    let controller = Program {
        line: "cloud-controller-manager --cloud-provider=azure --leader-elect=true -v=2 \
            --controllers=*,-cloud-node --cloud-config=$CONFIG --allocate-node-cidrs=false \
            --configure-cloud-routes=false",
        rights: "* *",
    };
    let node = Program {
        line: "cloud-node-manager --node-name=$NODE --wait-routes=true",
        rights: NODE_RIGHTS,
    };
    Distribution { controller, node: Some(node), disks: None, ..UPSTREAM }.try_out().await.map(drop)
}

#[tokio::test(flavor = "multi_thread")]
async fn deckhouse_has_no_node_manager() -> Result<()> {
    let controller = Program {
        line: "azure-cloud-controller-manager --v=2 --cloud-provider=azure --allocate-node-cidrs=true \
            --cloud-config=$CONFIG --cluster-cidr=10.244.0.0/16 --leader-elect=true \
            --configure-cloud-routes=true --route-reconciliation-period=10s --secure-port=10471",
        rights: "events create,patch,update; nodes *; nodes/status patch; secrets read; \
            services,services/status read,patch,update; serviceaccounts create,get; \
            leases read,create,update,patch",
    };
    let disk = "AZURE_CREDENTIAL_FILE=$CONFIG azurediskplugin";
    let disk_node = format!("{disk} --nodeid=$NODE");
    let disks = Some([disk, &disk_node].map(|line| Program { line, rights: DISK_RIGHTS }));
    let namespace = "d8-cloud-provider-azure";
    Distribution { namespace, controller, node: None, disks, ..UPSTREAM }.try_out().await.map(drop)
}

#[tokio::test(flavor = "multi_thread")]
async fn aks_engine_asks_arm_on_the_nodes() -> Result<()> {
    let line =
        format!("AZURE_GO_SDK_LOG_LEVEL=INFO {}", CONTROLLER.replace("--secure-port=10268", ""));
    let node = Program {
        line: "cloud-node-manager --node-name=$NODE --use-instance-metadata=false --cloud-config=$CONFIG",
        rights: NODE_RIGHTS,
    };
    let disks = [
        Program {
            line: "AZURE_CREDENTIAL_FILE=$CONFIG azurediskplugin --v=5 --user-agent-suffix=aks-engine \
                --vmss-cache-ttl-seconds=-1 --enable-traffic-manager=false --traffic-manager-port=7788",
            rights: DISK_RIGHTS,
        },
        Program {
            line: "AZURE_CREDENTIAL_FILE=$CONFIG azurediskplugin --v=5 --nodeid=$NODE \
                --enable-perf-optimization=true --user-agent-suffix=aks-engine --support-zone=false \
                --get-node-info-from-labels=true --get-nodeid-from-imds=false",
            rights: "secrets get,list",
        },
    ];
    let controller = Program { line: &line, rights: "* *" };
    Distribution { controller, node: Some(node), disks: Some(disks), ..UPSTREAM }
        .try_out()
        .await
        .map(drop)
}

#[tokio::test(flavor = "multi_thread")]
async fn talos_runs_the_lifecycle_alone() -> Result<()> {
    let line = without_routes().replace("*,-cloud-node", "cloud-node-lifecycle")
        + " --leader-elect-resource-name=cloud-controller-manager-azure";
    let disk = format!("{DISK} --vm-type=vmss --allow-empty-cloud-config=true");
    let disks = Some([
        Program { line: &disk, rights: DISK_RIGHTS },
        Program { line: DISK_NODE, rights: OLD_DISK_NODE_RIGHTS },
    ]);
    let controller = Program { line: &line, rights: CONTROLLER_RIGHTS };
    Distribution { controller, node: None, disks, ..UPSTREAM }.try_out().await.map(drop)
}
