//! The release archive.

use std::env::consts::{ARCH, OS};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use flate2::Compression;
use flate2::write::GzEncoder;

/// With the README go the pages and files that it links to.
const FILES: [&str; 3] = ["CHANGELOG.md", "LICENSE", "README.md"];
const FOLDERS: [&str; 4] = ["chart", "docs", "examples", "roles"];
/// Each shell, and the name under which it looks for the script.
const COMPLETIONS: [(&str, &str); 3] =
    [("bash", "lazuli.bash"), ("zsh", "_lazuli"), ("fish", "lazuli.fish")];

/// Writes the archive and its checksum into `out`, and returns the archive's path.
pub fn pack(binary: &Path, out: &Path) -> Result<PathBuf> {
    let binary = &std::path::absolute(binary)?;
    let version = String::from_utf8(output(binary, &["--version"])?)?;
    let version = version.trim().strip_prefix("lazuli ").context("the binary is not Lazuli")?;
    let name = format!("lazuli-{version}-{ARCH}-{OS}");
    let top = Path::new(&name);

    let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::default()));
    archive.mode(tar::HeaderMode::Deterministic);
    archive.append_path_with_name(binary, top.join("lazuli"))?;
    for file in FILES {
        archive.append_path_with_name(crate::root().join(file), top.join(file)).context(file)?;
    }
    for folder in FOLDERS {
        archive.append_dir_all(top.join(folder), crate::root().join(folder)).context(folder)?;
    }
    for (shell, file) in COMPLETIONS {
        let script = output(binary, &["completions", shell])?;
        let mut header = tar::Header::new_gnu();
        header.set_metadata_in_mode(&fs::metadata(binary)?, tar::HeaderMode::Deterministic);
        header.set_mode(0o644);
        header.set_size(script.len() as u64);
        archive.append_data(&mut header, top.join("completions").join(file), &*script)?;
    }
    let bytes = archive.into_inner()?.finish()?;

    let file = format!("{name}.tar.gz");
    let checksum = format!("{}  {file}\n", crate::servers::sha256(&bytes));
    fs::create_dir_all(out)
        .and_then(|()| fs::write(out.join(&file), bytes))
        .and_then(|()| fs::write(out.join(format!("{file}.sha256")), checksum))
        .with_context(|| format!("writing to {}", out.display()))?;
    Ok(out.join(file).canonicalize()?)
}

fn output(binary: &Path, arguments: &[&str]) -> Result<Vec<u8>> {
    testkit::output(Command::new(binary).args(arguments))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn the_archive_matches_its_checksum_and_unpacks_to_one_folder() -> Result<()> {
        let folder = tempfile::tempdir()?;
        let (folder, binary) = (folder.path(), folder.path().join("stand-in"));
        fs::write(&binary, "#!/bin/sh\necho \"lazuli ${2:-1.2.3}\"\n")?;
        fs::set_permissions(&binary, fs::Permissions::from_mode(0o755))?;
        pack(&binary, folder)?;

        let steps = "sha256sum --check *.sha256 && tar xzf *.tar.gz && cd lazuli-1.2.3-*/ \
            && ./lazuli && cat completions/_lazuli && ls LICENSE README.md chart/lazuli/Chart.yaml";
        let run = Command::new("sh").args(["-c", steps]).current_dir(folder).output()?;
        assert!(run.status.success(), "{run:?}");
        assert!(String::from_utf8(run.stdout)?.contains("OK\nlazuli 1.2.3\nlazuli zsh\n"));
        Ok(())
    }
}
