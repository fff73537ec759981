//! Where the text of `azure.json` comes from.

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use futures::stream::{self, BoxStream, StreamExt};
use k8s_openapi::api::core::v1::Secret;
use kube::runtime::{WatchStreamExt, watcher};
use tracing::warn;

const FILE_POLL: Duration = Duration::from_millis(500);

#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    File(PathBuf),
    Secret { namespace: String, name: String, key: String },
}

/// The text at one moment, or why there is none.
pub type Version = Result<Vec<u8>, String>;

impl Source {
    /// The current version.
    pub async fn read(&self, client: Option<kube::Client>) -> Version {
        match self {
            Self::File(path) => read_file(path),
            Self::Secret { namespace, name, key } => {
                let secrets =
                    kube::Api::namespaced(client.ok_or("there is no cluster")?, namespace);
                value_of(secrets.get_opt(name).await.map_err(|error| error.to_string())?, key)
            }
        }
    }

    /// The current version, then each one that differs from the one before. It never ends.
    pub fn versions(&self, client: kube::Client) -> BoxStream<'static, Version> {
        let readings = match self.clone() {
            Self::File(path) => file_readings(path),
            Self::Secret { namespace, name, key } => {
                secret_readings(kube::Api::namespaced(client, &namespace), &name, key)
            }
        };
        let mut last = None;
        readings
            .filter(move |version| {
                std::future::ready(last.replace(version.clone()).as_ref() != Some(version))
            })
            .boxed()
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(path) => path.display().fmt(f),
            Self::Secret { namespace, name, key } => {
                write!(f, "the key {key} of the Secret {namespace}/{name}")
            }
        }
    }
}

/// Reads one byte past the limit, so that the parser can refuse an endless file.
pub fn read_file(path: &Path) -> Version {
    let mut text = Vec::new();
    let limit = azure::config::MAX_BYTES as u64 + 1;
    File::open(path)
        .and_then(|file| file.take(limit).read_to_end(&mut text))
        .map_err(|error| error.to_string())?;
    Ok(text)
}

/// Polls by path, which sees edits, renames and the kubelet's symlink swaps alike.
///
/// After the first, a reading counts only when the one before agrees: half a YAML file can be a valid one.
fn file_readings(path: PathBuf) -> BoxStream<'static, Version> {
    let readings =
        stream::unfold((path, None), async |(path, mut previous): (PathBuf, Option<Version>)| {
            loop {
                if previous.is_some() {
                    tokio::time::sleep(FILE_POLL).await;
                }
                let reading = read_file(&path);
                if previous.replace(reading.clone()).is_none_or(|previous| previous == reading) {
                    return Some((reading, (path, previous)));
                }
            }
        });
    readings.boxed()
}

fn secret_readings(
    secrets: kube::Api<Secret>,
    name: &str,
    key: String,
) -> BoxStream<'static, Version> {
    let readings =
        watcher::watch_object(secrets, name).default_backoff().filter_map(move |secret| {
            let secret = secret
                .inspect_err(|error| warn!(%error, "cannot watch the configuration's Secret"));
            std::future::ready(secret.ok().map(|secret| value_of(secret, &key)))
        });
    readings.boxed()
}

pub fn value_of(secret: Option<Secret>, key: &str) -> Version {
    let mut data = secret.ok_or("the Secret does not exist")?.data.unwrap_or_default();
    Ok(data.remove(key).ok_or("the Secret has no such key")?.0)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use tokio::time::timeout;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_file_caught_half_written_is_passed_over() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("azure.yaml");
        fs::write(&path, "old").unwrap();
        let mut readings = file_readings(path.clone());
        assert_eq!(readings.next().await.unwrap().unwrap(), b"old");

        fs::write(&path, "half").unwrap();
        assert!(timeout(FILE_POLL * 3 / 2, readings.next()).await.is_err());
        fs::write(&path, "half and the rest").unwrap();
        assert_eq!(readings.next().await.unwrap().unwrap(), b"half and the rest");
    }
}
