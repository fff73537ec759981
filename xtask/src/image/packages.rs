//! The files of Debian packages, for any architecture.
//!
//! They come from this machine's own apt sources, so their glibc is the one that its compilers link against. apt
//! checks the signatures. It works in a folder of ours, needs no root and installs nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::Read;
use std::path::{Component, Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use tar::EntryType;
use testkit::output;

use super::Architecture;
use super::archive::{Entry, Files};

/// The folders at the root that are links into `/usr`.
pub const MERGED: [&str; 4] = ["bin", "lib", "lib64", "sbin"];

/// A downloaded package.
struct Package {
    file: PathBuf,
    control: String,
}

pub struct Packages {
    by_name: BTreeMap<String, Package>,
    /// Another run would replace the files.
    _lock: File,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Freshness {
    Newest,
    /// An earlier download of the same packages will do.
    Cached,
}

impl Packages {
    pub fn fetch(names: &[&str], architecture: Architecture, freshness: Freshness) -> Result<Self> {
        let folder = testkit::servers::cache()?.with_file_name(format!("apt-{architecture}"));
        let (archives, fetched) = (folder.join("archives"), folder.join("fetched"));
        fs::create_dir_all(folder.join("lists/partial"))?;
        let lock = File::create(folder.join(".lock"))?;
        lock.lock()?;

        let wanted = names.join(" ");
        if freshness == Freshness::Newest
            || !fs::read_to_string(&fetched).is_ok_and(|it| it == wanted)
        {
            eprintln!("Fetching the {architecture} packages of the images with apt");
            fs::write(&fetched, "")?;
            // Older versions would lie beside the new ones.
            if archives.exists() {
                fs::remove_dir_all(&archives)?;
            }
            fs::create_dir_all(archives.join("partial"))?;
            download(&folder, names, architecture)
                .context("images are made of Debian's or Ubuntu's packages, which apt fetches")?;
            fs::write(&fetched, wanted)?;
        }

        let mut by_name = BTreeMap::new();
        for entry in fs::read_dir(archives)? {
            let file = entry?.path();
            if file.extension().is_some_and(|it| it == "deb") {
                let control = output(Command::new("dpkg-deb").arg("--field").arg(&file))?;
                let control = String::from_utf8(control)?;
                by_name.insert(field(&control, "Package").to_owned(), Package { file, control });
            }
        }
        Ok(Self { by_name, _lock: lock })
    }

    /// These packages and the libraries that they need. Their other dependencies serve only their scripts.
    pub fn with_libraries<'a>(&'a self, names: &[&'a str]) -> BTreeSet<&'a str> {
        let (mut found, mut queue) = (BTreeSet::new(), names.to_vec());
        while let Some(name) = queue.pop() {
            if let (true, Some(package)) = (found.insert(name), self.by_name.get(name)) {
                let libraries = libraries(&package.control);
                queue.extend(libraries.filter(|it| self.by_name.contains_key(*it)));
            }
        }
        found
    }

    /// The packages' files, and for each the record by which image scanners know its version.
    pub fn files<'a>(&self, names: impl IntoIterator<Item = &'a str>) -> Result<Files> {
        let mut files = Files::new();
        for name in names {
            let package = self.by_name.get(name).with_context(|| format!("apt gave no {name}"))?;
            let tarball =
                output(Command::new("dpkg-deb").arg("--fsys-tarfile").arg(&package.file))?;
            unpack(&tarball, &mut files).with_context(|| format!("unpacking {name}"))?;
            let record = Path::new("var/lib/dpkg/status.d").join(name);
            files.insert(record, Entry::text(&*package.control));
        }
        Ok(files)
    }
}

fn download(folder: &Path, names: &[&str], architecture: Architecture) -> Result<()> {
    // With nothing recorded as installed, apt fetches every dependency.
    fs::write(folder.join("status"), "")?;
    let folder = folder.display();
    let settings = [
        format!("APT::Architecture={architecture}"),
        format!("APT::Architectures={architecture}"),
        format!("Dir::Cache={folder}"),
        format!("Dir::Cache::archives={folder}/archives"),
        format!("Dir::State={folder}"),
        format!("Dir::State::lists={folder}/lists"),
        format!("Dir::State::status={folder}/status"),
        "Debug::NoLocking=true".to_owned(),
    ];
    // The machine's hooks are meant for its own packages, and clean or index the machine's own cache.
    let hooks = format!("{folder}/no-hooks.conf");
    fs::write(&hooks, "#clear APT::Update;\n")?;
    let apt = || {
        let mut command = Command::new("apt-get");
        command.args(["--config-file", &hooks]);
        command.args(settings.iter().flat_map(|setting| ["--option", setting]));
        command
    };
    output(apt().arg("update"))?;
    let install = ["install", "--yes", "--download-only", "--no-install-recommends"];
    output(apt().args(install).args(names)).map(drop)
}

fn field<'a>(control: &'a str, name: &str) -> &'a str {
    let value = control.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
    value.unwrap_or_default().trim()
}

fn libraries(control: &str) -> impl Iterator<Item = &str> {
    let relations = ["Pre-Depends", "Depends"].map(|name| field(control, name));
    let alternatives = relations.into_iter().flat_map(|list| list.split([',', '|']));
    let names = alternatives.filter_map(|it| it.trim().split([' ', ':']).next());
    names.filter(|name| name.starts_with("lib") || name.starts_with("zlib"))
}

fn unpack(tarball: &[u8], files: &mut Files) -> Result<()> {
    for entry in tar::Archive::new(tarball).entries()? {
        let mut entry = entry?;
        let path = in_image(&entry.path()?);
        if is_documentation(&path) {
            continue;
        }
        let target = entry.link_name()?.unwrap_or_default().into_owned();
        match entry.header().entry_type() {
            EntryType::Regular => {
                // No program in these images needs to be setuid.
                let (mode, mut bytes) = (entry.header().mode()? & 0o777, Vec::new());
                entry.read_to_end(&mut bytes)?;
                files.insert(path, Entry::File { mode, bytes });
            }
            // A link from `/bin` to `/usr/bin` must not replace the file, now that both are one folder.
            EntryType::Symlink => drop(files.entry(path).or_insert(Entry::link(target))),
            EntryType::Link => {
                files.insert(path, Entry::link(Path::new("/").join(in_image(&target))));
            }
            _ => {}
        }
    }
    Ok(())
}

fn in_image(path: &Path) -> PathBuf {
    let path: PathBuf = path.components().filter(|it| matches!(it, Component::Normal(_))).collect();
    match MERGED.iter().any(|folder| path.starts_with(folder)) {
        true => Path::new("usr").join(path),
        false => path,
    }
}

/// Copyright files stay, since the licences ask for that.
fn is_documentation(path: &Path) -> bool {
    let folders = ["doc", "info", "locale", "man"].map(|it| Path::new("usr/share").join(it));
    folders.iter().any(|folder| path.starts_with(folder)) && !path.ends_with("copyright")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_package_brings_its_libraries_and_no_interpreter() {
        let control = "Package: tools\nPre-Depends: libc6 (>= 2.34)\n\
            Depends: libnew1 | libold1, python3:any, zlib1g (>= 1:1.2)\nRecommends: libextra1\n";
        assert_eq!(Vec::from_iter(libraries(control)), ["libc6", "libnew1", "libold1", "zlib1g"]);
    }

    #[test]
    fn old_locations_move_into_usr() {
        assert_eq!(in_image(Path::new("./sbin/mke2fs")), Path::new("usr/sbin/mke2fs"));
        assert_eq!(in_image(Path::new("./etc/mke2fs.conf")), Path::new("etc/mke2fs.conf"));
    }
}
