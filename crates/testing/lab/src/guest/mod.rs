//! One machine. Its first process moves into the machine's own root, and keeps the Node's daemons running.

mod files;
mod mounts;

use std::collections::HashMap;
use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Error, Result};
use rustix::process::{Pid, WaitOptions, wait};
use testkit::output;

pub use self::files::{AZURE_CA, CNI_PLUGINS, install, under};
use self::files::{
    CREDENTIAL_PROVIDERS, IMAGES, KUBE_PROXY_CONFIG, KUBELET_CONFIG, KUBELET_KUBECONFIG,
    KUBERNETES, NODE_IPS, PROGRAMS,
};
use crate::cgroups::Cgroups;
use crate::folder::Folder;

/// In a machine's root, the ID that its first process has in the cloud. A stop empties `dev`, so it is never stale.
pub const PID_FILE: &str = "dev/init.pid";
const RESTART_DELAY: Duration = Duration::from_secs(1);

pub fn cgroups(folder: &Folder, machine: &str) -> Result<Cgroups> {
    Ok(folder.load::<Cgroups>()?.child(&format!("vm-{machine}")))
}

/// Joins the machine's cgroups and becomes [`run`], in a cgroup namespace that has them as its root.
pub fn boot(folder: &Folder, machine: &str) -> Result<()> {
    cgroups(folder, machine)?.join()?;
    let mut command = Command::new("unshare");
    Err(Error::from(command.arg("--cgroup").args(folder.role("guest")).arg(machine).exec()))
}

pub fn run(folder: &Folder, machine: &str) -> Result<()> {
    rustix::system::sethostname(machine.as_bytes())?;
    let own_id = fs::read_link("/proc/self")?.display().to_string();
    fs::write(folder.machines().join(machine).join(PID_FILE), own_id)?;
    mounts::enter(folder, machine)?;

    let mut daemons = Daemons::default();
    daemons.start(vec!["containerd".to_owned()])?;
    while output(Command::new("ctr").arg("version")).is_err() {
        daemons.restart_ended(WaitOptions::NOHANG)?;
        std::thread::sleep(RESTART_DELAY / 10);
    }
    for archive in fs::read_dir(IMAGES)? {
        let import = ["--namespace=k8s.io", "images", "import"];
        output(Command::new("ctr").args(import).arg(archive?.path()))?;
    }
    daemons.start(vec![
        format!("{KUBERNETES}/kubelet"),
        format!("--config={KUBELET_CONFIG}"),
        format!("--kubeconfig={KUBELET_KUBECONFIG}"),
        "--cloud-provider=external".to_owned(),
        format!("--image-credential-provider-bin-dir={PROGRAMS}"),
        format!("--image-credential-provider-config={CREDENTIAL_PROVIDERS}"),
        // kube-proxy waits for the Node's address, and Lazuli's pods need kube-proxy to reach the API server.
        format!("--node-ip={}", fs::read_to_string(NODE_IPS)?),
    ])?;
    daemons
        .start(vec![format!("{KUBERNETES}/kube-proxy"), format!("--config={KUBE_PROXY_CONFIG}")])?;
    loop {
        daemons.restart_ended(WaitOptions::empty())?;
    }
}

/// The command line of each daemon, by its process.
#[derive(Default)]
struct Daemons(HashMap<Pid, Vec<String>>);

impl Daemons {
    fn start(&mut self, line: Vec<String>) -> Result<()> {
        let (program, arguments) = line.split_first().context("a daemon needs a program")?;
        let name = program.rsplit('/').next().unwrap_or(program);
        let log = File::options().append(true).create(true).open(format!("/var/log/{name}.log"))?;
        let mut command = Command::new(program);
        command.args(arguments).env_clear().env("PATH", crate::PATH);
        let child = command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).spawn();
        self.0.insert(Pid::from_child(&child.with_context(|| format!("starting {name}"))?), line);
        Ok(())
    }

    /// The first process of a namespace inherits every orphan, so most of what it reaps is no daemon.
    fn restart_ended(&mut self, options: WaitOptions) -> Result<()> {
        let Some((pid, status)) = wait(options)? else { return Ok(()) };
        let Some(line) = self.0.remove(&pid) else { return Ok(()) };
        println!("{line:?} ended with {status:?}");
        std::thread::sleep(RESTART_DELAY);
        self.start(line)
    }
}
