//! Where the Kubernetes binaries are. `cargo xtask servers` puts them there.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

/// The variable that names a folder which already has the binaries.
pub const OVERRIDE: &str = "KUBEBUILDER_ASSETS";

/// Changes with the pins in `xtask`, so that an old download is never taken for a new one.
const VERSIONS: &str = "kubernetes-1.34.3-etcd-3.4.16";

/// The folder that the user chose, if any.
pub fn chosen() -> Option<PathBuf> {
    std::env::var_os(OVERRIDE).filter(|folder| !folder.is_empty()).map(PathBuf::from)
}

/// The folder that downloads go to.
pub fn cache() -> Result<PathBuf> {
    let cache = dirs::cache_dir()
        .with_context(|| format!("this user has no cache folder: set {OVERRIDE}"))?;
    Ok(cache.join("lazuli").join(VERSIONS))
}

/// The path of `etcd`, `kube-apiserver`, `kubectl` or `helm`, or of a program that the lab has fetched.
pub fn locate(binary: &str) -> Result<PathBuf> {
    let (folder, advice) = match chosen() {
        Some(folder) => {
            (folder, format!("put it there, or unset {OVERRIDE} and run `cargo xtask servers`"))
        }
        None => (cache()?, "run `cargo xtask servers` to fetch it".to_owned()),
    };
    let path = folder.join(binary);
    ensure!(path.is_file(), "{} is missing: {advice}", path.display());
    Ok(path)
}
