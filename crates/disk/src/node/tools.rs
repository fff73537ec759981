//! The programs that probe, make, check, mount and grow filesystems. No shell is involved, and
//! every path given to one is absolute, so none can be taken for an option.

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::path::Path;
use std::process::{Command, Stdio};

use plan::device::{Contents, Filesystem, MountFlags};
use tokio::runtime::Handle;
use tokio::sync::{Semaphore, SemaphorePermit};
use tonic::Status;

use super::Result;
use super::devices::Device;

/// How much of the end of a tool's output goes into an error.
const QUOTED_BYTES: usize = 600;

pub struct Tools {
    path: Option<OsString>,
    turns: Semaphore,
}

/// Leave to run a tool whose memory grows with the disk.
pub struct Turn<'a> {
    tools: &'a Tools,
    _permit: SemaphorePermit<'a>,
}

impl Tools {
    pub fn new(path: Option<OsString>, at_once: Option<NonZeroUsize>) -> Self {
        let turns = at_once.map_or(usize::MAX, usize::from).min(Semaphore::MAX_PERMITS);
        Self { path, turns: Semaphore::new(turns) }
    }

    /// Blocks until a turn is free, first come first served.
    pub fn turn(&self) -> Result<Turn<'_>> {
        let permit = Handle::current().block_on(self.turns.acquire());
        Ok(Turn { tools: self, _permit: permit.map_err(|e| Status::internal(e.to_string()))? })
    }

    /// The filesystem or partition table that the device has a signature of.
    pub fn probe(&self, device: &Device) -> Result<Option<Contents>> {
        // 2 is "nothing found". Signatures that contradict each other are 8.
        let report = run(self.command("blkid", &["-p", "-o", "export"]).arg(&device.node), &[0, 2]);
        Ok(Contents::named(&report?))
    }

    pub fn mount(
        &self,
        device: &Device,
        point: &Path,
        filesystem: Filesystem,
        flags: &MountFlags,
    ) -> Result<()> {
        let options = flags.render(filesystem);
        let mut command = self.command("mount", &["-t", filesystem.name(), "-o", &options]);
        // Unless told `-w`, `mount` settles for read-only.
        command.args((!flags.read_only).then_some("-w"));
        run(command.arg(&device.node).arg(point), &[0]).map(drop)
    }

    pub fn grow_mounted(
        &self,
        device: &Device,
        point: &Path,
        filesystem: Filesystem,
    ) -> Result<()> {
        let (program, arguments, subject): (_, &[&str], _) = match filesystem {
            Filesystem::Xfs => ("xfs_growfs", &["-d"], point),
            Filesystem::Btrfs => ("btrfs", &["filesystem", "resize", "max"], point),
            Filesystem::Ext2 | Filesystem::Ext3 | Filesystem::Ext4 => {
                ("resize2fs", &[], device.node.as_path())
            }
        };
        run(self.command(program, arguments).arg(subject), &[0]).map(drop)
    }

    fn command(&self, program: &str, arguments: &[&str]) -> Command {
        let mut command = Command::new(program);
        command.args(arguments).stdin(Stdio::null());
        command.envs(self.path.iter().map(|path| ("PATH", path)));
        command
    }
}

impl Turn<'_> {
    /// Without `overwrite`, the makers of xfs and btrfs look for signatures once more themselves.
    pub fn format(&self, device: &Device, filesystem: Filesystem, overwrite: bool) -> Result<()> {
        let arguments: &[&str] = match (filesystem.is_ext(), overwrite) {
            // A volume has no use for blocks that only root may fill.
            (true, _) => &["-q", "-m0"],
            (false, false) => &["-q"],
            (false, true) => &["-q", "-f"],
        };
        self.run(&format!("mkfs.{filesystem}"), arguments, device, &[0])
    }

    /// Makes only the repairs that are safe without a person. Statuses 1 to 3 say that it did.
    pub fn check_ext(&self, device: &Device) -> Result<()> {
        self.run("e2fsck", &["-p"], device, &[0, 1, 2, 3])
    }

    pub fn grow_unmounted_ext(&self, device: &Device) -> Result<()> {
        self.run("e2fsck", &["-p", "-f"], device, &[0, 1, 2, 3])?;
        self.run("resize2fs", &[], device, &[0])
    }

    fn run(&self, program: &str, arguments: &[&str], device: &Device, fine: &[i32]) -> Result<()> {
        run(self.tools.command(program, arguments).arg(&device.node), fine).map(drop)
    }
}

/// Returns the standard output if the exit status is one of `fine`.
fn run(command: &mut Command, fine: &[i32]) -> Result<String> {
    let program = command.get_program().display().to_string();
    let output = command.output();
    let output = output.map_err(|e| Status::internal(format!("cannot run {program}: {e}")))?;
    if output.status.code().is_some_and(|code| fine.contains(&code)) {
        return Ok(String::from_utf8_lossy(&output.stdout).into_owned());
    }
    let said = [output.stdout, output.stderr].concat();
    let end = String::from_utf8_lossy(&said[said.len().saturating_sub(QUOTED_BYTES)..]);
    Err(Status::internal(format!("{program} failed ({}): {}", output.status, end.trim())))
}
