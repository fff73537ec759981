//! The machine, as the blocking operations see it.

use std::path::Path;
use std::sync::Weak;
use std::time::Duration;

use apply::{KeyGuard, KeyedLock};
use tonic::Status;

use super::devices::{Device, Devices};
use super::tools::Tools;
use super::{Options, Result};

pub struct Host {
    pub devices: Devices,
    pub tools: Tools,
    pub formats_unrecognised: bool,
    /// One operation at a time works on a volume, a device or a path.
    locks: KeyedLock<String>,
}

impl Host {
    pub fn new(options: &Options) -> Self {
        Self {
            devices: Devices::new(options.host_root.clone(), options.device_wait),
            tools: Tools::new(options),
            formats_unrecognised: options.format_unrecognised,
            locks: KeyedLock::default(),
        }
    }

    pub fn lock_volume(&self, id: &str) -> Result<KeyGuard> {
        self.try_lock(format!("volume {}", id.to_ascii_lowercase()))
    }

    pub fn lock_device(&self, device: &Device) -> Result<KeyGuard> {
        self.try_lock(format!("device {}", device.name))
    }

    pub fn lock_path(&self, path: &Path) -> Result<KeyGuard> {
        self.try_lock(format!("path {}", path.display()))
    }

    /// Aborted, which tells the caller to try again, while another operation has the subject.
    fn try_lock(&self, subject: String) -> Result<KeyGuard> {
        let busy = || Status::aborted(format!("another operation on {subject} is under way"));
        self.locks.try_lock(subject.clone()).ok_or_else(busy)
    }
}

/// Whoever asked for an operation. One that has been waiting does not start once they have gone.
pub struct Caller {
    pub waiting: Weak<()>,
    /// How long the caller said that it would wait.
    pub timeout: Option<Duration>,
}

impl Caller {
    pub fn ensure_waiting(&self) -> Result<()> {
        self.waiting.upgrade().map(drop).ok_or_else(|| Status::cancelled("the caller has gone"))
    }
}
