//! `cargo xtask image`: container images as archives, made with no daemon and from no other image.

mod archive;
mod packages;

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, ValueEnum};

use self::archive::{Blob, Entry, Files, Image};
pub use self::packages::Freshness;
use self::packages::{MERGED, Packages};
use crate::cargo::{self, Profile};

const RUNTIME: [&str; 2] = ["libc6", "libgcc-s1"];
const CERTIFICATES: &str = "ca-certificates";
/// This package names the distribution to image scanners, and has the licences that copyright files refer to.
const DISTRIBUTION: &str = "base-files";
const DISK_TOOLS: [&str; 5] = ["btrfs-progs", "e2fsprogs", "mount", "util-linux", "xfsprogs"];
/// OpenShift starts the controller and the node agent through a script.
const SHELL: [&str; 1] = ["bash"];
const TOOLBOX: [&str; 2] = ["busybox", "socat"];
const BUSYBOX_COMMANDS: &str = "cat chmod cp date dd df echo env grep head hostname httpd ip ls mkdir \
    mount nc ping ps rm sh sha256sum sleep sync tail timeout touch true vi wget";

/// Each image, and the path at which upstream's image of that kind has its program.
const CONTROLLER: (&str, &str) = ("lazuli-controller", "/usr/local/bin/cloud-controller-manager");
const NODE: (&str, &str) = ("lazuli-node", "/usr/local/bin/cloud-node-manager");
const DISK: (&str, &str) = ("lazuli-disk", "/azurediskplugin");
/// The paths of upstream's other programs, and those at which OpenShift and Deckhouse have theirs.
const OTHER_PATHS: [&str; 6] = [
    "/usr/bin/azure-cloud-controller-manager",
    "/usr/bin/azure-cloud-node-manager",
    "/usr/bin/azurediskplugin",
    "/usr/local/bin/acr-credential-provider",
    "/usr/local/bin/azure-cloud-controller-manager",
    "/usr/local/bin/health-probe-proxy",
];

#[derive(Args)]
pub struct Options {
    /// The architectures to build for, instead of this machine's
    #[arg(long = "arch", value_name = "ARCH", value_delimiter = ',')]
    architectures: Vec<Architecture>,
    /// Pack this binary instead of a release build. Its architecture is the images'
    #[arg(long, value_name = "PATH", conflicts_with = "architectures")]
    binary: Option<PathBuf>,
    /// Where to write the archives, instead of target/images
    #[arg(long, value_name = "FOLDER")]
    out: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Architecture {
    Amd64,
    Arm64,
}

impl Architecture {
    /// Reads the `e_machine` field of a 64-bit, little-endian ELF header.
    fn of(program: &Entry) -> Result<Self> {
        let Entry::File { bytes, .. } = program else { bail!("it is no file") };
        ensure!(bytes.starts_with(b"\x7fELF\x02\x01"), "it is no 64-bit Linux program");
        match bytes.get(18..20) {
            Some([62, 0]) => Ok(Self::Amd64),
            Some([183, 0]) => Ok(Self::Arm64),
            _ => bail!("it is for neither amd64 nor arm64"),
        }
    }

    fn build(self) -> Result<PathBuf> {
        let processor = match self {
            Self::Amd64 => "x86_64",
            Self::Arm64 => "aarch64",
        };
        match processor == std::env::consts::ARCH {
            true => cargo::build(Profile::Release),
            false => cargo::cross_build(processor),
        }
    }
}

impl fmt::Display for Architecture {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::Amd64 => "amd64",
            Self::Arm64 => "arm64",
        })
    }
}

pub fn run(Options { architectures, binary, out }: Options) -> Result<()> {
    let binaries = match binary {
        Some(binary) => vec![binary],
        None if architectures.is_empty() => vec![cargo::build(Profile::Release)?],
        None => architectures.into_iter().map(Architecture::build).collect::<Result<_>>()?,
    };
    let out = out.unwrap_or_else(|| crate::root().join("target/images"));
    for binary in binaries {
        for archive in Builder::new(&binary, Freshness::Newest)?.lazuli(&out)? {
            println!("{}", archive.canonicalize()?.display());
        }
    }
    Ok(())
}

/// Makes images for the architecture of one `lazuli` binary.
pub struct Builder {
    architecture: Architecture,
    packages: Packages,
    base: Blob,
    binary: Blob,
}

impl Builder {
    pub fn new(binary: &Path, freshness: Freshness) -> Result<Self> {
        let program = Entry::program(binary)?;
        let architecture =
            Architecture::of(&program).with_context(|| binary.display().to_string())?;
        let names =
            [&RUNTIME[..], &[CERTIFICATES, DISTRIBUTION], &DISK_TOOLS, &SHELL, &TOOLBOX].concat();
        let packages = Packages::fetch(&names, architecture, freshness)?;

        let mut files = Files::from([("usr/local/bin/lazuli".into(), program)]);
        for path in [CONTROLLER.1, NODE.1, DISK.1].into_iter().chain(OTHER_PATHS) {
            files.insert(path.trim_start_matches('/').into(), Entry::link("/usr/local/bin/lazuli"));
        }
        let licence = std::fs::read(crate::root().join("LICENSE"))?;
        files.insert("usr/share/doc/lazuli/copyright".into(), Entry::text(licence));
        let (base, binary) = (Blob::layer(base(&packages)?)?, Blob::layer(files)?);
        Ok(Self { architecture, packages, base, binary })
    }

    /// Writes the three images that the chart names. They share their first two layers.
    pub fn lazuli(&self, out: &Path) -> Result<Vec<PathBuf>> {
        let tools = Blob::layer(self.beyond_base(&DISK_TOOLS)?)?;
        let shell = Blob::layer(self.beyond_base(&SHELL)?)?;
        let write = |((name, entrypoint), last)| {
            let layers = [&self.base, &self.binary, last];
            self.write(name, env!("CARGO_PKG_VERSION"), &layers, &[entrypoint], &[], out)
        };
        let images = [(CONTROLLER, &shell), (NODE, &shell), (DISK, &tools)];
        images.into_iter().map(write).collect()
    }

    /// Writes the lab's image for workloads. It sleeps unless told otherwise, so it is each pod's sandbox too.
    pub fn toolbox(&self, out: &Path) -> Result<PathBuf> {
        let mut files = self.beyond_base(&TOOLBOX)?;
        for command in BUSYBOX_COMMANDS.split_whitespace() {
            files.insert(Path::new("usr/bin").join(command), Entry::link("busybox"));
        }
        let layers = [&self.base, &Blob::layer(files)?];
        self.write(lab::TOOLBOX, lab::TAG, &layers, &[], &["sleep", "2147483647"], out)
    }

    /// Writes an image for the lab that is named after this program, and starts it.
    pub fn program(&self, program: &Path, out: &Path) -> Result<PathBuf> {
        let name = program.file_name().and_then(|name| name.to_str()).unwrap_or_default();
        let is_word = |it: &str| {
            !it.is_empty() && it.bytes().all(|it| it.is_ascii_lowercase() || it.is_ascii_digit())
        };
        ensure!(name.split(['-', '_', '.']).all(is_word), "{name:?} cannot name an image");
        let path = format!("usr/local/bin/{name}");
        let layer = Blob::layer([(PathBuf::from(&path), Entry::program(program)?)].into())?;
        self.write(name, lab::TAG, &[&self.base, &layer], &[&format!("/{path}")], &[], out)
    }

    fn beyond_base(&self, names: &[&str]) -> Result<Files> {
        let (wanted, present) =
            (self.packages.with_libraries(names), self.packages.with_libraries(&RUNTIME));
        self.packages.files(wanted.difference(&present).copied())
    }

    fn write(
        &self,
        name: &str,
        tag: &str,
        layers: &[&Blob],
        entrypoint: &[&str],
        command: &[&str],
        out: &Path,
    ) -> Result<PathBuf> {
        Image { name, tag, architecture: self.architecture, layers, entrypoint, command }.write(out)
    }
}

/// glibc, the public certificate authorities, and what the packages' scripts would have made.
fn base(packages: &Packages) -> Result<Files> {
    let mut files = packages.files(packages.with_libraries(&RUNTIME))?;
    // Lazuli converts no character sets, and these modules are over half of glibc's size.
    files.retain(|path, _| !path.iter().any(|part| part == "gconv"));

    let mut bundle = Vec::new();
    for (path, entry) in packages.files([CERTIFICATES, DISTRIBUTION])? {
        let is_record =
            ["copyright", "os-release", "debian_version", "common-licenses", "status.d"];
        match entry {
            Entry::File { bytes, .. } if path.extension().is_some_and(|it| it == "crt") => {
                bundle.extend([bytes.trim_ascii_end(), b"\n"].concat());
            }
            _ if path.iter().any(|part| is_record.iter().any(|it| part == *it)) => {
                files.insert(path, entry);
            }
            _ => {}
        }
    }
    ensure!(!bundle.is_empty(), "{CERTIFICATES} has no certificates");

    let users = "root:x:0:0::/root:/sbin/nologin\nnonroot:x:65532:65532::/:/sbin/nologin\n";
    let made = [
        ("etc/ssl/certs/ca-certificates.crt", Entry::text(bundle)),
        ("etc/passwd", Entry::text(users)),
        ("etc/group", Entry::text("root:x:0:\nnonroot:x:65532:\n")),
        ("etc/nsswitch.conf", Entry::text("hosts: files dns\n")),
        ("etc/mtab", Entry::link("/proc/self/mounts")),
        ("root", Entry::Folder { mode: 0o700 }),
        ("run", Entry::Folder { mode: 0o755 }),
        ("tmp", Entry::Folder { mode: 0o1777 }),
        ("usr/bin", Entry::Folder { mode: 0o755 }),
        ("usr/sbin", Entry::Folder { mode: 0o755 }),
        ("var/run", Entry::link("/run")),
    ];
    files.extend(made.map(|(path, entry)| (path.into(), entry)));
    files.extend(MERGED.map(|folder| (folder.into(), Entry::link(format!("usr/{folder}")))));
    Ok(files)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_chart_names_these_images_by_default() -> Result<()> {
        let settings = [
            "disk.enabled=true",
            "autoscaler.enabled=true",
            "autoscaler.nodes={1:2:pool}",
            "autoscaler.tlsSecretName=tls",
        ];
        let mut found = Vec::new();
        for object in testkit::chart::render(&settings)? {
            if let Some(image) =
                object["spec"]["template"]["spec"]["containers"][0]["image"].as_str()
            {
                found.push((object["metadata"]["name"].to_string(), image.to_owned()));
            }
        }
        found.sort();
        let expected = [
            ("autoscaler", CONTROLLER),
            ("controller", CONTROLLER),
            ("disk-controller", DISK),
            ("disk-node", DISK),
            ("node", NODE),
        ];
        let expected = expected.map(|(component, (image, _))| {
            let image = format!("{}/{image}:{}", lab::REGISTRY, env!("CARGO_PKG_VERSION"));
            (format!("\"lazuli-{component}\""), image)
        });
        assert_eq!(found, expected);
        Ok(())
    }

    #[test]
    fn a_binary_tells_its_architecture_and_a_script_is_refused() {
        let elf =
            |machine| Entry::text([&b"\x7fELF\x02\x01"[..], &[0; 12], &[machine, 0]].concat());
        assert_eq!(Architecture::of(&elf(62)).unwrap(), Architecture::Amd64);
        assert_eq!(Architecture::of(&elf(183)).unwrap(), Architecture::Arm64);
        assert!(Architecture::of(&elf(243)).is_err());
        assert!(Architecture::of(&Entry::text("#!/bin/sh\n")).is_err());
    }
}
