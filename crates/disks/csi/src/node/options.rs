//! What the node side is told, and whom it may ask.

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use azure::Name;
use futures::future::BoxFuture;

#[derive(Clone, Debug)]
pub struct Options {
    pub driver_name: String,
    pub node_name: String,
    /// Where `sys` and `dev` are: `/` on a real node.
    pub host_root: PathBuf,
    /// Where `mkfs` and the other tools are looked for, in place of `PATH`.
    pub tool_path: Option<OsString>,
    /// Replaces the limit of the machine's size.
    pub volume_attach_limit: Option<u32>,
    pub reserved_data_disk_slots: u32,
    pub support_zone: bool,
    /// Ask the Node's labels before instance metadata.
    pub node_info_from_labels: bool,
    /// Report the machine's own name in place of the Node's.
    pub node_id_from_metadata: bool,
    /// Honour `perfProfile`.
    pub perf_optimization: bool,
    /// Take a device without a signature for blank, whatever it reads as.
    pub format_unrecognised: bool,
    /// How many of `mkfs` and `fsck` may run at once. `None` is any number.
    pub max_concurrent_format: Option<NonZeroUsize>,
    /// How long one of them counts toward that number.
    pub concurrent_format_timeout: Duration,
    /// The operator's own `mke2fs.conf`, which then chooses the features of ext filesystems.
    pub mke2fs_config: Option<OsString>,
    /// How long a device may take to appear, unless the caller's deadline comes sooner.
    pub device_wait: Duration,
}

impl Options {
    /// The flags' defaults.
    pub fn new(driver_name: &str, node_name: &str, host_root: impl Into<PathBuf>) -> Self {
        Self {
            driver_name: driver_name.to_owned(),
            node_name: node_name.to_owned(),
            host_root: host_root.into(),
            tool_path: None,
            volume_attach_limit: None,
            reserved_data_disk_slots: 0,
            support_zone: true,
            node_info_from_labels: false,
            node_id_from_metadata: false,
            perf_optimization: false,
            format_unrecognised: false,
            max_concurrent_format: NonZeroUsize::new(2),
            concurrent_format_timeout: Duration::from_secs(300),
            mke2fs_config: None,
            device_wait: Duration::from_secs(120),
        }
    }
}

/// Asks Azure's SKU API how many data disks a size takes, given the location and the size.
pub type DiskLimit = Arc<dyn Fn(Name, Name) -> BoxFuture<'static, Option<u32>> + Send + Sync>;

/// Where the node learns about itself. A node often has no Azure credentials, so each is optional.
#[derive(Clone, Default)]
pub struct Sources {
    pub metadata: Option<arm::Metadata>,
    pub kubernetes: Option<kube::Client>,
    /// It knows how to find a Node's machine in Azure Resource Manager, once that has been reached.
    pub controller: Arc<std::sync::OnceLock<crate::Controller>>,
    pub disk_limit: Option<DiskLimit>,
}
