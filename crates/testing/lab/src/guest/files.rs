//! The files of a machine's root: what an image and cloud-init would have put there.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::{Value, json};
use testkit::ApiServer;

use crate::addresses::{CONTAINER_REGISTRY, PLATFORM, POD_RANGES, RESOURCE_MANAGER, metadata_url};
use crate::folder::Folder;
use crate::launch::Stored;
use crate::plane::Machine;
use crate::{REGISTRY, Settings, TAG, TOOLBOX};

/// Where Debian and Ubuntu have them.
pub const CNI_PLUGINS: &str = "/usr/lib/cni";
pub const AZURE_CA: &str = "/etc/kubernetes/azure-ca.pem";
pub const IMAGES: &str = "/opt/images";
pub const KUBERNETES: &str = "/opt/kubernetes";
pub const PROGRAMS: &str = "/opt/programs";
pub const CREDENTIAL_PROVIDERS: &str = "/etc/kubernetes/credential-providers.json";
pub const KUBELET_CONFIG: &str = "/etc/kubernetes/kubelet.json";
pub const KUBELET_KUBECONFIG: &str = "/etc/kubernetes/kubelet.conf";
pub const KUBE_PROXY_CONFIG: &str = "/etc/kubernetes/kube-proxy.json";
pub const NODE_IPS: &str = "/etc/kubernetes/node-ips";
const KUBE_PROXY_KUBECONFIG: &str = "/etc/kubernetes/kube-proxy.conf";
const CLUSTER_CA: &str = "/etc/kubernetes/ca.crt";
const REGISTRY_LOGIN: &str = "/etc/kubernetes/registry.json";
const CNI_TEMPLATE: &str = "/etc/cni/template";

const FOLDERS: &str = "dev etc/alternatives etc/cni/net.d etc/containerd etc/kubernetes etc/ssl/certs \
    opt/images opt/kubernetes opt/programs proc run sys tmp usr var/lib/kubelet var/log";

/// Writes the machine's files, keeping those of an earlier run, and returns its root.
pub fn install(folder: &Folder, machine: &Machine, api: &ApiServer) -> Result<PathBuf> {
    let (name, Stored { settings, .. }) = (&machine.name, folder.load()?);
    let root = folder.machines().join(name);
    if !root.exists() {
        FOLDERS.split_whitespace().try_for_each(|it| fs::create_dir_all(root.join(it)))?;
        for link in ["bin", "lib", "lib64", "sbin"] {
            symlink(format!("usr/{link}"), root.join(link))?;
        }
        symlink("/run", root.join("var/run"))?;
        symlink("/usr/lib/os-release", root.join("etc/os-release"))?;
    }

    let mut azure: Value = serde_json::from_slice(&fs::read(folder.cloud_config())?)?;
    azure["instanceMetadataEndpoint"] = metadata_url(name).into();
    let mut registry_login = azure.clone();
    registry_login["useManagedIdentityExtension"] = true.into();
    let first = |ipv6| machine.addresses.iter().find(|it| it.is_ipv6() == ipv6);
    let node_ips = first(false).into_iter().chain(first(true).filter(|_| settings.dual_stack));
    let kubelet = api.member_kubeconfig(&format!("system:node:{name}"), Some("system:nodes"))?;
    let read = |path: PathBuf| fs::read_to_string(path);
    let files = [
        ("/etc/kubernetes/azure.json", format!("{azure:#}\n")),
        (AZURE_CA, read(folder.azure_ca())?),
        ("/etc/ssl/certs/ca-certificates.crt", read(folder.azure_ca())?),
        (REGISTRY_LOGIN, registry_login.to_string()),
        (CREDENTIAL_PROVIDERS, credential_providers().to_string()),
        (CLUSTER_CA, read(api.folder().join("ca.crt"))?),
        (KUBELET_KUBECONFIG, read(kubelet)?),
        (KUBELET_CONFIG, kubelet_config().to_string()),
        (KUBE_PROXY_KUBECONFIG, read(api.user_kubeconfig("system:kube-proxy")?)?),
        (KUBE_PROXY_CONFIG, kube_proxy_config(&settings).to_string()),
        (NODE_IPS, node_ips.map(ToString::to_string).collect::<Vec<_>>().join(",")),
        ("/etc/containerd/config.toml", containerd_config()),
        (CNI_TEMPLATE, CNI.to_owned()),
        ("/etc/hosts", format!("127.0.0.1 localhost {name}\n{PLATFORM} {CONTAINER_REGISTRY}\n")),
        // No name resolves, so no default of any program can lead anywhere.
        ("/etc/resolv.conf", "nameserver 127.0.0.1\n".to_owned()),
        ("/etc/passwd", "root:x:0:0::/root:/bin/sh\n".to_owned()),
        ("/etc/group", "root:x:0:\n".to_owned()),
        ("/etc/machine-id", read("/proc/sys/kernel/random/uuid".into())?.replace('-', "")),
    ];
    files.iter().try_for_each(|(path, text)| fs::write(under(&root, path), text))?;
    Ok(root)
}

/// Where a path of the machine is, seen from outside.
pub fn under(root: &Path, path: impl AsRef<Path>) -> PathBuf {
    root.join(path.as_ref().strip_prefix("/").unwrap_or(path.as_ref()))
}

fn kubelet_config() -> Value {
    json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "authentication": {"x509": {"clientCAFile": CLUSTER_CA}},
        "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
        "cgroupDriver": "cgroupfs",
        "failCgroupV1": false,
        "failSwapOn": false,
        // The kubelet then only checks the host's kernel settings, and never writes them.
        "protectKernelDefaults": true,
        "oomScoreAdj": 0,
        // The memory and the disk are the host's, and how full they are is not the lab's concern.
        "enforceNodeAllocatable": [],
        "evictionHard": {"memory.available": "0%", "nodefs.available": "0%", "imagefs.available": "0%"},
        "imageGCHighThresholdPercent": 100,
        "volumePluginDir": "/var/lib/kubelet/volume-plugins",
    })
}

fn credential_providers() -> Value {
    json!({
        "apiVersion": "kubelet.config.k8s.io/v1",
        "kind": "CredentialProviderConfig",
        "providers": [{
            "name": crate::CREDENTIAL_PROVIDER,
            "apiVersion": "credentialprovider.kubelet.k8s.io/v1",
            "matchImages": [format!("*.{}:{}", sim::REGISTRY_DOMAIN, RESOURCE_MANAGER.port())],
            "defaultCacheDuration": "10m",
            "args": [REGISTRY_LOGIN],
        }],
    })
}

fn kube_proxy_config(settings: &Settings) -> Value {
    json!({
        "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
        "kind": "KubeProxyConfiguration",
        "clientConnection": {"kubeconfig": KUBE_PROXY_KUBECONFIG},
        "clusterCIDR": settings.ranges(POD_RANGES),
        // The size of the table is a setting of the whole host.
        "conntrack": {"maxPerCore": 0},
        "oomScoreAdj": 0,
    })
}

fn containerd_config() -> String {
    format!(
        r#"version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{REGISTRY}/{TOOLBOX}:{TAG}"
# Lowering a score takes CAP_SYS_RESOURCE, which root lacks in many containers.
restrict_oom_score_adj = true
# A profile would be loaded into the host's kernel.
disable_apparmor = true
disable_hugetlb_controller = true
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "{CNI_PLUGINS}"
conf_template = "{CNI_TEMPLATE}"
"#
    )
}

/// containerd fills this in with the ranges that Lazuli gives the Node. Unlike a bridge, `ptp` needs no `br_netfilter`.
const CNI: &str = r#"{"cniVersion": "0.4.0", "name": "pods", "plugins": [{"type": "ptp", "ipam": {
  "type": "host-local",
  "dataDir": "/run/cni",
  "ranges": [{{range $i, $it := .PodCIDRRanges}}{{if $i}}, {{end}}[{"subnet": "{{$it}}"}]{{end}}],
  "routes": [{{range $i, $it := .Routes}}{{if $i}}, {{end}}{"dst": "{{$it}}"}{{end}}]
}}]}
"#;
