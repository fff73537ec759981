//! The folder that holds all of a lab's files, and through which its processes talk.

use std::ffi::OsString;
use std::fs::{self, DirBuilder, File, TryLockError};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// The lock also marks a folder as a lab's, and so as one that may be deleted.
const LOCK: &str = "lazuli-lab.lock";

#[derive(Clone)]
pub struct Folder(PathBuf);

/// A value that one of the lab's processes leaves for the others.
pub trait Record: Serialize + DeserializeOwned {
    const FILE: &str;
}

impl Folder {
    pub fn at(path: PathBuf) -> Self {
        Self(path)
    }

    /// Makes the folder, first clearing what a lab has left there. It is taken while the returned file is open.
    pub fn claim(path: &Path) -> Result<(Self, File)> {
        let left = Self(std::path::absolute(path)?);
        if left.0.join(LOCK).exists() {
            ensure!(
                !left.is_taken()?,
                "a lab is running in {}, or is being removed; --dir gives another folder",
                path.display()
            );
            crate::janitor::clear(&left)?;
        }
        left.0.parent().map_or(Ok(()), fs::create_dir_all)?;
        // The folder holds the keys of a cluster whose pods are root on this machine.
        let made = DirBuilder::new().mode(0o700).create(path);
        made.with_context(|| format!("creating {}, which must be new", path.display()))?;
        let folder = Self(path.canonicalize()?);
        let lock = File::create_new(folder.0.join(LOCK))?;
        lock.lock()?;
        for part in [folder.programs(), folder.images(), folder.disks(), folder.machines()] {
            fs::create_dir(part)?;
        }
        Ok((folder, lock))
    }

    /// The lock goes last, so that a removal which is cut short leaves a folder that the next start clears.
    pub fn remove(&self) -> std::io::Result<()> {
        for entry in fs::read_dir(&self.0)? {
            match entry? {
                entry if entry.file_name() == LOCK => {}
                entry if entry.file_type()?.is_dir() => fs::remove_dir_all(entry.path())?,
                entry => fs::remove_file(entry.path())?,
            }
        }
        fs::remove_dir_all(&self.0)
    }

    pub fn is_taken(&self) -> Result<bool> {
        let path = self.0.join(LOCK);
        match File::open(&path).with_context(|| path.display().to_string())?.try_lock_shared() {
            Ok(()) => Ok(false),
            Err(TryLockError::WouldBlock) => Ok(true),
            Err(TryLockError::Error(error)) => bail!(error),
        }
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// The command line that starts this program in a [`crate::Role`].
    pub fn role(&self, role: &str) -> [OsString; 4] {
        [self.own_program().into(), crate::ROLE_COMMAND.into(), role.into(), self.0.clone().into()]
    }

    /// A copy, since a build may replace the original while the lab runs.
    pub fn own_program(&self) -> PathBuf {
        self.0.join("lab")
    }

    /// What commands in the lab find on their path, besides Kubernetes' programs.
    pub fn programs(&self) -> PathBuf {
        self.0.join("bin")
    }

    /// The archives that each machine loads as it starts.
    pub fn images(&self) -> PathBuf {
        self.0.join("images")
    }

    /// The content of the managed disks.
    pub fn disks(&self) -> PathBuf {
        self.0.join("disks")
    }

    /// The root of each machine, by its name.
    pub fn machines(&self) -> PathBuf {
        self.0.join("machines")
    }

    /// The kubeconfig for the host, which goes through the relay.
    pub fn kubeconfig(&self) -> PathBuf {
        self.0.join("kubeconfig")
    }

    /// The kubeconfig for the lab's networks. The cloud writes it once the control plane is up.
    pub fn inner_kubeconfig(&self) -> PathBuf {
        self.0.join("inner-kubeconfig")
    }

    pub fn cloud_config(&self) -> PathBuf {
        self.0.join("azure.json")
    }

    /// The simulator's certificate authority.
    pub fn azure_ca(&self) -> PathBuf {
        self.0.join("azure-ca.pem")
    }

    pub fn log(&self, name: &str) -> PathBuf {
        self.0.join(format!("{name}.log"))
    }

    pub fn store<T: Record>(&self, record: &T) -> Result<()> {
        write_whole(&self.0.join(T::FILE), &serde_json::to_vec(record)?)
    }

    pub fn load<T: Record>(&self) -> Result<T> {
        let path = self.0.join(T::FILE);
        let bytes = fs::read(&path).with_context(|| format!("reading {}", path.display()))?;
        Ok(serde_json::from_slice(&bytes)?)
    }
}

/// A reader sees all of the new content or none of it.
pub fn write_whole(path: &Path, bytes: &[u8]) -> Result<()> {
    let partial = path.with_extension("partial");
    let written = fs::write(&partial, bytes).and_then(|()| fs::rename(&partial, path));
    written.with_context(|| format!("writing {}", path.display()))
}

pub fn link_or_copy(from: &Path, to: &Path) -> Result<()> {
    let source = from.canonicalize().with_context(|| from.display().to_string())?;
    let placed = fs::hard_link(&source, to).or_else(|error| match error.kind() {
        // A copy onto an existing link would empty the file that it links to.
        std::io::ErrorKind::AlreadyExists => Err(error),
        _ => fs::copy(&source, to).map(drop),
    });
    placed.with_context(|| format!("copying {}", from.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_folder_of_a_lab_that_has_ended_is_cleared() -> Result<()> {
        let parent = tempfile::tempdir()?;
        let users_file = parent.path().join("notes");
        fs::write(&users_file, "")?;
        assert!(Folder::claim(parent.path()).is_err() && users_file.exists());

        let path = parent.path().join("lab");
        let (folder, lock) = Folder::claim(&path)?;
        fs::write(folder.kubeconfig(), "")?;
        assert!(Folder::claim(&path).is_err() && folder.kubeconfig().exists());
        lock.unlock()?;
        Folder::claim(&path)?;
        assert!(!folder.kubeconfig().exists());
        Ok(())
    }
}
