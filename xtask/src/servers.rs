//! Fetches pinned builds of etcd, kube-apiserver, kubectl, Helm and the rest of Kubernetes from conda-forge.

use std::env::consts::{ARCH, OS};
use std::fs::{self, File};
use std::io::{Cursor, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rattler_conda_types::{Channel, ChannelConfig};
use testkit::servers::{self, OVERRIDE};

/// The variable that names another channel with the same packages, such as a mirror's URL.
const MIRROR: &str = "LAZULI_CONDA_CHANNEL";

struct Package {
    binary: &'static str,
    file: &'static str,
    sha256: &'static str,
}

/// For Linux on x86-64. The folder's name in `testkit::servers` changes with these.
const PACKAGES: [Package; 4] = [
    Package {
        binary: "etcd",
        file: "linux-64/etcd-3.4.16-ha8f183a_0.tar.bz2",
        sha256: "0ecaf7feef2caa0eb0d9f7fb5054c40a54d269167020ec870f8697617361e8a4",
    },
    SERVER,
    Package {
        binary: "kubectl",
        file: "linux-64/kubernetes-client-1.34.3-h6950dcc_0.conda",
        sha256: "1d64241b9bc5bd6513094543b98e19ce80918b9df392cee6e001aebaafadcc8e",
    },
    Package {
        binary: "helm",
        file: "linux-64/kubernetes-helm-4.2.0-h519d9b9_0.conda",
        sha256: "3ffe57d53a8e727ac8c896efad0c2cd334bda2aa9d79332a0b63beccbbff693b",
    },
];

const SERVER: Package = Package {
    binary: "kube-apiserver",
    file: "linux-64/kubernetes-server-1.34.3-h6950dcc_0.conda",
    sha256: "631a0431adb3dde7c9599b4dc0f8b8b2c53d2c7bb3b1dc558f66adef0024c907",
};

const NODE: Package = Package {
    binary: "kubelet",
    file: "linux-64/kubernetes-node-1.34.3-h6950dcc_0.conda",
    sha256: "d1f62e267993e810823d9feecd9937b0295115d285a703e345630a9df4131c16",
};

/// What only the lab needs.
const LAB_PACKAGES: [Package; 4] = [
    Package { binary: "kube-controller-manager", ..SERVER },
    Package { binary: "kube-scheduler", ..SERVER },
    NODE,
    Package { binary: "kube-proxy", ..NODE },
];

/// Returns the folder with the binaries, after downloading those that it lacks.
pub async fn fetch() -> Result<PathBuf> {
    if let Some(folder) = servers::chosen() {
        servers::locate("etcd")?;
        servers::locate("kube-apiserver")?;
        return Ok(folder);
    }
    fill_cache(&PACKAGES).await
}

pub async fn fetch_for_lab() -> Result<()> {
    if servers::chosen().is_none() {
        fill_cache(&PACKAGES).await?;
        fill_cache(&LAB_PACKAGES).await?;
    }
    PACKAGES.iter().chain(&LAB_PACKAGES).try_for_each(|it| servers::locate(it.binary).map(drop))
}

async fn fill_cache(packages: &[Package]) -> Result<PathBuf> {
    ensure!(
        (OS, ARCH) == ("linux", "x86_64"),
        "no servers are pinned for {OS} on {ARCH}: set {OVERRIDE} to a folder with etcd, kube-apiserver, kubectl and helm"
    );
    let folder = servers::cache()?;
    fs::create_dir_all(&folder).with_context(|| format!("creating {}", folder.display()))?;
    // A second run waits here, then finds the work done.
    let lock = File::create(folder.join(".lock"))?;
    lock.lock()?;
    let is_missing = |package: &&Package| !folder.join(package.binary).is_file();
    for package in packages.iter().filter(is_missing) {
        eprintln!("Fetching {}", package.file);
        let archive = download(package).await.with_context(|| {
            format!(
                "fetching {} (set {MIRROR} to use a mirror, or {OVERRIDE} to use your own)",
                package.file
            )
        })?;
        for package in packages.iter().filter(|it| it.file == package.file).filter(is_missing) {
            install(package, &archive, &folder)
                .with_context(|| format!("installing {}", package.file))?;
        }
    }
    Ok(folder)
}

async fn download(package: &Package) -> Result<Vec<u8>> {
    let name = std::env::var(MIRROR).unwrap_or_else(|_| "conda-forge".to_owned());
    let channel =
        Channel::from_str(name, &ChannelConfig::default_with_root_dir(std::env::current_dir()?))?;
    let client = reqwest::Client::builder().read_timeout(Duration::from_secs(120)).build()?;
    let reply = client.get(channel.base_url.url().join(package.file)?).send().await?;
    Ok(reply.error_for_status()?.bytes().await?.into())
}

/// Verifies the archive and puts its binary in `folder`, whole or not at all.
fn install(package: &Package, archive: &[u8], folder: &Path) -> Result<()> {
    let found = sha256(archive);
    ensure!(found == package.sha256, "its SHA-256 is {found}, not {}", package.sha256);
    let partial = folder.join(".partial");
    if package.file.ends_with(".tar.bz2") {
        unpack(bzip2::read::BzDecoder::new(archive), package.binary, &partial)?;
    } else {
        // A `.conda` file is a zip that holds the files in `pkg-{its own stem}.tar.zst`.
        let stem = Path::new(package.file).file_stem().unwrap_or_default().display();
        let mut zip = zip::ZipArchive::new(Cursor::new(archive))?;
        unpack(
            zstd::Decoder::new(zip.by_name(&format!("pkg-{stem}.tar.zst"))?)?,
            package.binary,
            &partial,
        )?;
    }
    File::open(&partial)?.sync_all()?;
    Ok(fs::rename(partial, folder.join(package.binary))?)
}

fn unpack(tarball: impl Read, binary: &str, target: &Path) -> Result<()> {
    let wanted = Path::new("bin").join(binary);
    for entry in tar::Archive::new(tarball).entries()? {
        let mut entry = entry?;
        if entry.path()? == wanted {
            entry.unpack(target)?;
            return Ok(());
        }
    }
    bail!("it has no {}", wanted.display())
}

pub fn sha256(bytes: &[u8]) -> String {
    ring::digest::digest(&ring::digest::SHA256, bytes)
        .as_ref()
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_archive_with_another_hash_installs_nothing() {
        let folder = tempfile::tempdir().unwrap();
        let error = install(&PACKAGES[0], b"not etcd", folder.path()).unwrap_err().to_string();
        assert!(error.contains(PACKAGES[0].sha256), "{error}");
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
    }
}
