//! A real cluster on one machine, with a data plane that obeys the simulated Azure. `docs/lab.md` is its manual.
//!
//! ```text
//! cargo xtask lab          `Launch`: starts the cloud, installs the chart, relays the API server to loopback
//! ├─ janitor               removes the lab's cgroups and folder once its parent has gone, however that ended
//! └─ cloud                 the simulator, the control plane and the data plane, in namespaces with no route out
//!    └─ guest, per VM      containerd, the kubelet and kube-proxy, in namespaces and a root of its own
//! ```
//!
//! Each of these is the same program in another [`Role`]. Processes, mounts, links and packet rules all end with the
//! cloud's namespaces. [`Lab`] is the way in for other processes.
//!
//! The data plane reads the simulator's JSON itself. It shares no code with the planner or with `explain`.

mod access;
pub mod addresses;
mod cgroups;
mod chart;
mod cloud;
mod folder;
mod guest;
mod janitor;
mod launch;
mod needs;
mod plane;

use std::path::PathBuf;

use anyhow::Result;

pub use self::access::{Lab, Network};
use self::folder::Folder;
pub use self::launch::{Launch, Running, Settings};
pub use self::needs::check_needs;

/// The registry in the names of all images that are made here. Nothing is ever pulled from it.
pub const REGISTRY: &str = "localhost";
/// The tag of the images that only the lab uses.
pub const TAG: &str = "lab";
/// The image with a shell and network tools.
pub const TOOLBOX: &str = "toolbox";
/// The scale set that the Nodes are in.
pub const SCALE_SET: &str = "pool";

/// The subcommand under which a program that starts a lab must offer [`Role`].
pub const ROLE_COMMAND: &str = "lab-role";

/// The name under which the kubelets start `lazuli`.
const CREDENTIAL_PROVIDER: &str = "acr-credential-provider";

/// The search path of everything in the lab. Machines see only the host's `/usr`.
const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// The processes that the lab starts itself.
#[derive(clap::Subcommand)]
pub enum Role {
    Janitor { folder: PathBuf },
    Cloud { folder: PathBuf },
    Boot { folder: PathBuf, machine: String },
    Guest { folder: PathBuf, machine: String },
}

impl Role {
    pub async fn play(self) -> Result<()> {
        match self {
            Self::Janitor { folder } => janitor::run(&Folder::at(folder)),
            Self::Cloud { folder } => cloud::run(&Folder::at(folder)).await,
            Self::Boot { folder, machine } => guest::boot(&Folder::at(folder), &machine),
            Self::Guest { folder, machine } => guest::run(&Folder::at(folder), &machine),
        }
    }
}
