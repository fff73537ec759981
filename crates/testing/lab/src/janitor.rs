//! Removes what outlives the lab's namespaces: its cgroups, its loop devices and its folder.

use std::fs::File;
use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result};

use crate::cgroups::Cgroups;
use crate::cloud::disks;
use crate::folder::{Folder, Record};

/// A process that waits for its input to close. Only this process holds the other end, so a SIGKILL closes it too.
pub struct Janitor(Child);

impl Janitor {
    pub fn spawn(folder: &Folder, lock: File) -> Result<Self> {
        let [program, arguments @ ..] = folder.role("janitor");
        let mut command = Command::new(program);
        // In a group of its own, the janitor gets no Ctrl-C. Its output keeps the folder locked until it is done.
        command.args(arguments).process_group(0).stdin(Stdio::piped()).stdout(lock);
        Ok(Self(command.spawn().context("starting the janitor")?))
    }
}

impl Drop for Janitor {
    fn drop(&mut self) {
        // Waiting closes the input first.
        let _ = self.0.wait();
    }
}

pub fn run(folder: &Folder) -> Result<()> {
    io::copy(&mut io::stdin(), &mut io::sink())?;
    clear(folder)
}

pub fn clear(folder: &Folder) -> Result<()> {
    // Every process of the lab is in these cgroups, so their removal also waits for the last one to end.
    if folder.path().join(Cgroups::FILE).exists() {
        folder.load::<Cgroups>()?.remove()?;
    }
    disks::release_all(&folder.disks())?;
    folder.remove().with_context(|| format!("removing {}", folder.path().display()))
}
