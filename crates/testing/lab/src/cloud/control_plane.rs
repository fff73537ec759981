//! etcd, the API server, the controller manager and the scheduler. As in a managed cluster, they run on no Node.

use std::process::Command;

use anyhow::Result;
use testkit::{ApiServer, Process, Setup, servers};

use crate::Settings;
use crate::addresses::{API_SERVER, KUBERNETES_SERVICE, PLATFORM, SERVICE_RANGES};
use crate::folder::Folder;

pub struct ControlPlane {
    others: [Process; 2],
    pub api: ApiServer,
}

impl ControlPlane {
    pub async fn start(folder: &Folder, settings: &Settings) -> Result<Self> {
        let api = ApiServer::start_with(&Setup {
            address: API_SERVER,
            names: &[&PLATFORM.to_string(), KUBERNETES_SERVICE, "kubernetes.default.svc"],
            flags: &[
                "--authorization-mode=Node,RBAC",
                "--enable-admission-plugins=NodeRestriction",
                &format!("--service-cluster-ip-range={}", settings.ranges(SERVICE_RANGES)),
                "--kubelet-client-certificate=kubelet-client.crt",
                "--kubelet-client-key=kubelet-client.key",
                "--kubelet-preferred-address-types=InternalIP",
            ],
        })
        .await?;
        let spawn = |name: &str, flags: &[&str]| {
            let mut command = Command::new(servers::locate(name)?);
            command.current_dir(api.folder()).arg("--kubeconfig").arg(api.kubeconfig());
            command.args(["--leader-elect=false", "--secure-port=0"]).args(flags);
            Process::spawn(&mut command, &folder.log(name))
        };
        let manager = [
            "--cloud-provider=external",
            "--allocate-node-cidrs=false",
            "--service-account-private-key-file=service-accounts.key",
            "--root-ca-file=ca.crt",
            // The default is a folder of the host, which the manager would create.
            "--flex-volume-plugin-dir=volume-plugins",
        ];
        let others = [spawn("kube-controller-manager", &manager)?, spawn("kube-scheduler", &[])?];
        Ok(Self { others, api })
    }

    pub fn ensure_running(&mut self) -> Result<()> {
        self.others.iter_mut().try_for_each(Process::ensure_running)
    }
}
