//! Managed disks as sparse files, and attached ones as loop devices.
//!
//! The disk driver takes only what sysfs shows on one of Azure's controllers. Each machine therefore has a second,
//! small sysfs under [`HOST_ROOT`], in which its loop devices are SCSI disks.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use rustix::fs::{CWD, FileType, Mode, mknodat};
use testkit::output;

use crate::guest::under;
use crate::plane::Disk;

/// It is in `/dev`, which the driver's pod mounts from its machine.
pub const HOST_ROOT: &str = "/dev/vm";
/// Hyper-V's controller for data disks has this VMBus ID.
const CONTROLLER: &str = "devices/VMBUS:00/f8b3781b-1e82-4818-a1c3-63d806ec15bb/host1/target1:0:0";

/// The disk controller of one machine.
pub struct Controller {
    contents: PathBuf,
    root: PathBuf,
    attached: BTreeMap<Disk, Device>,
}

struct Device {
    path: PathBuf,
    gibibytes: u64,
    /// The kernel frees the device at its last close, so a kill leaks none.
    open: File,
}

impl Controller {
    pub fn new(contents: PathBuf, root: PathBuf) -> Result<Self> {
        let controller = Self { contents, root, attached: BTreeMap::new() };
        for folder in ["class/block", "bus/scsi/devices"] {
            fs::create_dir_all(controller.sysfs().join(folder))?;
        }
        symlink("..", controller.sysfs().with_file_name("dev"))?;
        Ok(controller)
    }

    pub fn sync(&mut self, wanted: &[Disk], sizes: &BTreeMap<String, u64>) -> Result<()> {
        let gone: Vec<_> = self.attached.extract_if(.., |disk, _| !wanted.contains(disk)).collect();
        for (disk, _device) in gone {
            self.hide(disk.lun)?;
        }
        for disk in wanted {
            let Some(&gibibytes) = sizes.get(&disk.id) else { continue };
            let content = self.contents.join(file_name(&disk.id));
            let lun_is_free = self.attached.keys().all(|it| it.lun != disk.lun);
            match self.attached.get_mut(disk) {
                Some(device) if device.gibibytes < gibibytes => {
                    grow(&content, gibibytes)?;
                    output(Command::new("losetup").arg("--set-capacity").arg(&device.path))?;
                    device.gibibytes = gibibytes;
                }
                None if lun_is_free => {
                    let device = Device::new(&content, gibibytes).context(disk.id.clone())?;
                    self.show(disk.lun, &device)?;
                    self.attached.insert(disk.clone(), device);
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn show(&self, lun: u8, device: &Device) -> Result<()> {
        let (name, place, sysfs) = (device_name(lun), format!("1:0:0:{lun}"), self.sysfs());
        let (node, number) = (self.root.join("dev").join(&name), device.open.metadata()?.rdev());
        mknodat(CWD, node, FileType::BlockDevice, Mode::RUSR | Mode::WUSR, number)?;
        let real = Path::new("/sys/class/block").join(device.path.strip_prefix("/dev")?);
        symlink(real, sysfs.join("class/block").join(&name))?;
        let folder = sysfs.join(CONTROLLER).join(&place);
        fs::create_dir_all(folder.join("block").join(&name))?;
        fs::write(folder.join("vendor"), "Msft\n")?;
        fs::write(folder.join("model"), "Virtual Disk\n")?;
        let link = sysfs.join("bus/scsi/devices").join(&place);
        Ok(symlink(format!("../../../{CONTROLLER}/{place}"), link)?)
    }

    fn hide(&self, lun: u8) -> Result<()> {
        let (name, place, sysfs) = (device_name(lun), format!("1:0:0:{lun}"), self.sysfs());
        fs::remove_file(sysfs.join("bus/scsi/devices").join(&place))?;
        fs::remove_dir_all(sysfs.join(CONTROLLER).join(&place))?;
        fs::remove_file(sysfs.join("class/block").join(&name))?;
        Ok(fs::remove_file(self.root.join("dev").join(&name))?)
    }

    fn sysfs(&self) -> PathBuf {
        under(&self.root, HOST_ROOT).join("sys")
    }
}

impl Device {
    fn new(content: &Path, gibibytes: u64) -> Result<Self> {
        grow(content, gibibytes)?;
        let path = output(Command::new("losetup").args(["--find", "--show"]).arg(content))?;
        let path = PathBuf::from(String::from_utf8(path)?.trim());
        let open = File::open(&path)?;
        // Detaching a device that is open only marks it to be freed.
        output(Command::new("losetup").arg("--detach").arg(&path))?;
        Ok(Self { path, gibibytes, open })
    }
}

pub fn remove_deleted(contents: &Path, existing: &BTreeMap<String, u64>) -> Result<()> {
    let kept: BTreeSet<_> = existing.keys().map(|id| contents.join(file_name(id))).collect();
    for entry in fs::read_dir(contents)? {
        let path = entry?.path();
        if !kept.contains(&path) {
            fs::remove_file(path)?;
        }
    }
    Ok(())
}

/// Frees a loop device that a kill has left between its setup and its mark.
pub fn release_all(contents: &Path) -> Result<()> {
    for entry in fs::read_dir(contents).into_iter().flatten() {
        let losetup = || {
            let mut command = Command::new("losetup");
            command.env("PATH", crate::PATH);
            command
        };
        let list = ["--noheadings", "--output=NAME", "--associated"];
        let content = entry?.path();
        let devices =
            || anyhow::Ok(String::from_utf8(output(losetup().args(list).arg(&content))?)?);
        for device in devices()?.lines() {
            // The kernel may free a device meanwhile and give it to someone else, but not while it is open.
            let Ok(_held) = File::open(device) else { continue };
            if devices()?.lines().any(|it| it == device) {
                output(losetup().args(["--detach", device]))?;
            }
        }
    }
    Ok(())
}

fn grow(content: &Path, gibibytes: u64) -> Result<()> {
    let file = File::options().append(true).create(true).open(content)?;
    Ok(file.set_len(gibibytes.saturating_mul(1 << 30).max(file.metadata()?.len()))?)
}

fn file_name(id: &str) -> String {
    let mut hasher = DefaultHasher::new();
    id.hash(&mut hasher);
    format!("{:016x}", hasher.finish())
}

/// `sdc` for LUN 0, as after an OS disk and a temporary one, and on from `sdz` to `sdaa`.
fn device_name(lun: u8) -> String {
    let letter = |number: u8| char::from(b'a' + number % 26);
    match lun + 2 {
        number @ ..26 => format!("sd{}", letter(number)),
        number => format!("sd{}{}", letter(number / 26 - 1), letter(number)),
    }
}
