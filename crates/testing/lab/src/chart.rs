//! The chart's values in the lab. The chart itself is installed as it is.

use serde_json::{Value, json};
use testkit::roles::CLIENT_ID;

use crate::addresses::{POD_RANGES, SERVICE_RANGES, metadata_url};
use crate::cloud::disks::HOST_ROOT;
use crate::guest::AZURE_CA;
use crate::{REGISTRY, Settings, TAG};

pub fn values(settings: &Settings) -> Value {
    // Each component logs in under the name of its published Azure role, and the simulator holds it to that.
    let login = |role: &str| {
        vec![
            json!({"name": "SSL_CERT_FILE", "value": AZURE_CA}),
            json!({"name": CLIENT_ID, "value": role}),
        ]
    };
    let metadata =
        json!({"name": "AZURE_INSTANCE_METADATA_ENDPOINT", "value": metadata_url("$(NODE_NAME)")});
    // The control plane runs on no Node.
    let anywhere = json!({"node-role.kubernetes.io/control-plane": null});
    let sidecar = |program: &str| json!({"image": format!("{program}:{TAG}")});
    json!({
        "cloudConfig": {"extraHostPaths": [AZURE_CA]},
        "controller": {
            "replicas": settings.nodes.min(2),
            "clusterCIDR": settings.ranges(POD_RANGES),
            "serviceCIDR": settings.ranges(SERVICE_RANGES),
            "nodeSelector": anywhere,
            "env": login("controller"),
        },
        "node": {"waitRoutes": true, "env": [metadata]},
        "disk": {
            "controller": {"replicas": 1, "env": login("disk")},
            "node": {"env": login("disk"), "extraArgs": [format!("--host-root={HOST_ROOT}")]},
            "sidecars": {
                "repository": REGISTRY,
                "provisioner": sidecar("csi-provisioner"),
                "attacher": sidecar("csi-attacher"),
                "resizer": sidecar("csi-resizer"),
                "registrar": sidecar("csi-node-driver-registrar"),
                "livenessprobe": sidecar("livenessprobe"),
                "snapshotter": {"image": ""},
            },
        },
        "autoscaler": {"nodeSelector": anywhere, "env": login("autoscaler")},
    })
}
