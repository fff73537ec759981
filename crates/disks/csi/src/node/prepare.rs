//! Formatting and checking a device before it is mounted.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use disks_plan::device::{Contents, Evidence, Preparation};
use rustix::thread::{CapabilitySet, capabilities};
use tonic::Status;

use super::devices::Device;
use super::host::{Caller, Host};
use super::request::{Mounting, Stage};
use super::{Result, cannot};

/// Leaves the wanted filesystem on `device`, or refuses without having written to it.
pub fn prepare(
    host: &Host,
    stage: &Stage,
    Mounting { filesystem, flags }: &Mounting,
    device: &Device,
    caller: &Caller,
) -> Result<()> {
    let note = FormatNote::at(&stage.path);
    let decide = || {
        let contents = match host.tools.probe(device)? {
            Some(named) => named,
            None if host.formats_unrecognised => Contents::Blank,
            None => device.sign_of_use()?.map_or(Contents::Blank, Contents::Unrecognised),
        };
        let evidence = Evidence {
            contents,
            format_begun: note.is_about(&stage.volume),
            marked_unfinished: filesystem.is_marked_unfinished(&device.head()?),
        };
        evidence.preparation(*filesystem, flags.read_only).map_err(|why| {
            let lun = stage.address.lun;
            Status::failed_precondition(format!("cannot use {} at LUN {lun}: {why}", device.name))
        })
    };
    if decide()? == Preparation::Nothing {
        return Ok(());
    }

    // A turn can be long in coming, so what was seen before it no longer counts.
    let turn = host.tools.turn()?;
    caller.ensure_waiting()?;
    if host.devices.find(stage.address)? != *device {
        return Err(Status::aborted(format!("LUN {} has another device now", stage.address.lun)));
    }
    match decide()? {
        Preparation::Nothing => Ok(()),
        Preparation::Check => {
            turn.check_ext(device)?;
            if !may_grow_mounted_ext()
                && filesystem.has_room_to_grow(&device.head()?, device.size()?)
            {
                turn.grow_unmounted_ext(device)?;
            }
            Ok(())
        }
        how @ (Preparation::Format | Preparation::FormatAgain) => {
            tracing::info!(volume = stage.volume, device = device.name, %filesystem, "formatting");
            note.write(&stage.volume)?;
            turn.format(device, *filesystem, how == Preparation::FormatAgain)
        }
    }
}

/// Growing while mounted is journalled, and so preferred, but the kernel asks for this capability.
fn may_grow_mounted_ext() -> bool {
    capabilities(None).map_or(true, |own| own.effective.contains(CapabilitySet::SYS_RESOURCE))
}

/// Says that a volume was found blank here and has not been mounted since.
///
/// What a killed `mkfs` leaves looks like damaged data, and without the note it would be refused
/// for good. The note lies in the staging folder, and must be gone before anything is mounted there.
pub struct FormatNote {
    folder: PathBuf,
    file: PathBuf,
}

impl FormatNote {
    /// The kubelet retries within minutes. By the time a note is older than this, the volume may
    /// have been to another node and gained data.
    const LIFETIME: Duration = Duration::from_secs(30 * 60);

    pub fn at(staging: &Path) -> Self {
        Self { folder: staging.to_owned(), file: staging.join(".formatting") }
    }

    pub fn remove(&self) -> Result<()> {
        match fs::remove_file(&self.file) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            removed => removed.and_then(|()| self.sync()).map_err(cannot("remove", &self.file)),
        }
    }

    fn is_about(&self, volume: &str) -> bool {
        let written = fs::metadata(&self.file).and_then(|metadata| metadata.modified());
        written.is_ok_and(|time| time.elapsed().is_ok_and(|age| age < Self::LIFETIME))
            && fs::read(&self.file).is_ok_and(|text| text == volume.as_bytes())
    }

    fn write(&self, volume: &str) -> Result<()> {
        let write = || {
            // Not truncated first: a kill at that moment would lose an earlier note.
            let mut file =
                File::options().write(true).create(true).truncate(false).open(&self.file)?;
            file.write_all(volume.as_bytes())?;
            file.set_len(volume.len() as u64)?;
            file.sync_all()?;
            self.sync()
        };
        write().map_err(cannot("write", &self.file))
    }

    fn sync(&self) -> io::Result<()> {
        File::open(&self.folder)?.sync_all()
    }
}
