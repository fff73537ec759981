//! Layers, and the archive that holds an image. It is an OCI layout with Docker's `manifest.json` beside it.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::{Value, json};
use tar::{Builder, EntryType, Header};

use super::Architecture;
use crate::servers::sha256;

const PATH: &str = "PATH=/usr/local/bin:/usr/sbin:/usr/bin";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Entry {
    Folder { mode: u32 },
    File { mode: u32, bytes: Vec<u8> },
    Link { target: PathBuf },
}

impl Entry {
    pub fn text(text: impl Into<Vec<u8>>) -> Self {
        Self::File { mode: 0o644, bytes: text.into() }
    }

    pub fn program(path: &Path) -> Result<Self> {
        let bytes = fs::read(path).with_context(|| format!("reading {}", path.display()))?;
        Ok(Self::File { mode: 0o755, bytes })
    }

    pub fn link(target: impl Into<PathBuf>) -> Self {
        Self::Link { target: target.into() }
    }
}

/// Entries by their paths from the root, which have no leading slash.
pub type Files = BTreeMap<PathBuf, Entry>;

/// An uncompressed tarball. Tools that push an image compress its layers themselves.
pub struct Blob {
    bytes: Vec<u8>,
    hash: String,
}

impl Blob {
    /// Owners and times are left out, so the same files always give the same layer.
    pub fn layer(mut files: Files) -> Result<Self> {
        let parents = files.keys().flat_map(|path| path.ancestors().skip(1));
        let parents: Vec<_> = parents.filter(|it| *it != "").map(Path::to_owned).collect();
        for parent in parents {
            files.entry(parent).or_insert(Entry::Folder { mode: 0o755 });
        }
        let mut tarball = Builder::new(Vec::new());
        for (path, entry) in &files {
            match entry {
                Entry::File { mode, bytes } => append(&mut tarball, path, *mode, bytes)?,
                Entry::Folder { mode } => {
                    let mut header = header(EntryType::Directory, *mode, 0);
                    tarball.append_data(&mut header, path, io::empty())?;
                }
                Entry::Link { target } => {
                    tarball.append_link(&mut header(EntryType::Symlink, 0o777, 0), path, target)?;
                }
            }
        }
        Ok(Self::new(tarball.into_inner()?))
    }

    fn new(bytes: Vec<u8>) -> Self {
        Self { hash: sha256(&bytes), bytes }
    }

    fn digest(&self) -> String {
        format!("sha256:{}", self.hash)
    }

    fn path(&self) -> String {
        format!("blobs/sha256/{}", self.hash)
    }

    fn descriptor(&self, kind: &str) -> Value {
        let media_type = format!("application/vnd.oci.image.{kind}");
        json!({"mediaType": media_type, "digest": self.digest(), "size": self.bytes.len()})
    }
}

pub struct Image<'a> {
    pub name: &'a str,
    pub tag: &'a str,
    pub architecture: Architecture,
    pub layers: &'a [&'a Blob],
    pub entrypoint: &'a [&'a str],
    pub command: &'a [&'a str],
}

impl Image<'_> {
    /// Writes the archive into `folder`, whole or not at all, and returns its path.
    pub fn write(&self, folder: &Path) -> Result<PathBuf> {
        let Self { name, tag, architecture, .. } = self;
        let path = folder.join(format!("{name}-{tag}-{architecture}.tar"));
        let partial = path.with_extension("partial");
        fs::create_dir_all(folder)
            .and_then(|()| self.write_to(BufWriter::new(File::create(&partial)?)))
            .and_then(|()| fs::rename(&partial, &path))
            .with_context(|| format!("writing {}", path.display()))?;
        Ok(path)
    }

    fn write_to(&self, out: impl Write) -> io::Result<()> {
        let reference = format!("{}/{}:{}", lab::REGISTRY, self.name, self.tag);
        let platform = json!({"os": "linux", "architecture": self.architecture.to_string()});
        let layers = || self.layers.iter().copied();
        let blob = |json: Value| Blob::new(json.to_string().into());
        let config = blob(json!({
            "os": platform["os"],
            "architecture": platform["architecture"],
            "config": {"Entrypoint": self.entrypoint, "Cmd": self.command, "Env": [PATH]},
            "rootfs": {"type": "layers", "diff_ids": layers().map(Blob::digest).collect::<Value>()},
        }));
        let manifest = blob(json!({
            "schemaVersion": 2,
            "mediaType": "application/vnd.oci.image.manifest.v1+json",
            "config": config.descriptor("config.v1+json"),
            "layers": layers().map(|it| it.descriptor("layer.v1.tar")).collect::<Value>(),
        }));
        let mut listed = manifest.descriptor("manifest.v1+json");
        listed["platform"] = platform;
        listed["annotations"] = json!({
            "io.containerd.image.name": reference,
            "org.opencontainers.image.ref.name": self.tag,
        });
        let for_docker = json!({
            "Config": config.path(),
            "RepoTags": [reference],
            "Layers": layers().map(Blob::path).collect::<Value>(),
        });

        let mut archive = Builder::new(out);
        for (name, json) in [
            ("oci-layout", json!({"imageLayoutVersion": "1.0.0"})),
            ("index.json", json!({"schemaVersion": 2, "manifests": [listed]})),
            ("manifest.json", json!([for_docker])),
        ] {
            append(&mut archive, name, 0o644, json.to_string().as_bytes())?;
        }
        for blob in layers().chain([&config, &manifest]) {
            append(&mut archive, blob.path(), 0o644, &blob.bytes)?;
        }
        archive.into_inner()?.flush()
    }
}

fn append(
    tarball: &mut Builder<impl Write>,
    path: impl AsRef<Path>,
    mode: u32,
    bytes: &[u8],
) -> io::Result<()> {
    tarball.append_data(&mut header(EntryType::Regular, mode, bytes.len()), path, bytes)
}

fn header(kind: EntryType, mode: u32, size: usize) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(size as u64);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(0);
    header
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_manifests_lead_to_the_same_layer_and_every_blob_matches_its_name() -> Result<()> {
        let folder = tempfile::tempdir()?;
        let folder = folder.path();
        let layer = Blob::layer([("usr/bin/tool".into(), Entry::text("content"))].into())?;
        let image = Image {
            name: "tool",
            tag: "1",
            architecture: Architecture::Arm64,
            layers: &[&layer],
            entrypoint: &["/usr/bin/tool"],
            command: &[],
        };
        tar::Archive::new(File::open(image.write(folder)?)?).unpack(folder)?;

        let follow = |descriptor: &Value| {
            let hash = descriptor["digest"].as_str().unwrap().strip_prefix("sha256:").unwrap();
            let bytes = fs::read(folder.join("blobs/sha256").join(hash)).unwrap();
            assert_eq!((&*sha256(&bytes), &json!(bytes.len())), (hash, &descriptor["size"]));
            bytes
        };
        let parse = |bytes: Vec<u8>| serde_json::from_slice::<Value>(&bytes).unwrap();
        let manifest = parse(follow(&parse(fs::read(folder.join("index.json"))?)["manifests"][0]));
        let config = parse(follow(&manifest["config"]));
        assert_eq!(config["architecture"], "arm64");
        assert_eq!(config["rootfs"]["diff_ids"][0], manifest["layers"][0]["digest"]);

        let docker = &parse(fs::read(folder.join("manifest.json"))?)[0];
        assert_eq!(docker["RepoTags"], json!(["localhost/tool:1"]));
        let tarball = fs::read(folder.join(docker["Layers"][0].as_str().unwrap()))?;
        assert_eq!(tarball, follow(&manifest["layers"][0]));
        tar::Archive::new(&*tarball).unpack(folder.join("root"))?;
        assert_eq!(fs::read_to_string(folder.join("root/usr/bin/tool"))?, "content");
        Ok(())
    }
}
