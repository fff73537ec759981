//! The lab's control groups, under version 1, version 2 or both.
//!
//! Each machine gets a child as the root of its cgroup namespace, so its kubelet sees and changes no other.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::folder::Record;

pub const MOUNT_POINT: &str = "/sys/fs/cgroup";
/// The controllers without which a kubelet cannot run.
const NEEDED: [&str; 3] = ["cpu", "memory", "pids"];
/// How long killed processes may take to leave a cgroup.
const PATIENCE: Duration = Duration::from_secs(120);

/// One group in each of the machine's hierarchies.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Cgroups(pub Vec<Cgroup>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cgroup {
    /// The mount options that select a version 1 hierarchy, such as `cpu,cpuacct`. Version 2 has none.
    pub controllers: String,
    pub mount_point: PathBuf,
    pub path: PathBuf,
}

impl Record for Cgroups {
    const FILE: &str = "cgroups.json";
}

impl Cgroups {
    /// The groups below which this process can make others. The caller's limits hold for those, as far as they can.
    pub fn nearest() -> Result<Self> {
        let read = |file| fs::read_to_string(Path::new("/proc/self").join(file));
        let mut groups = Self::parse(&read("cgroup")?, &read("mountinfo")?);
        // Version 2 gives controllers only to the children of a group that has no processes itself.
        if let [group] = &mut groups.0[..] {
            let delegated = |path: &Path| fs::read_to_string(path.join("cgroup.subtree_control"));
            let ancestor = delegating_ancestor(&group.path, |path| delegated(path).ok());
            group.path = ancestor.with_context(|| {
                format!("no cgroup above {} delegates {NEEDED:?}", group.path.display())
            })?;
        }
        Ok(groups)
    }

    fn parse(memberships: &str, mounts: &str) -> Self {
        let locate = |membership: &str| {
            let (controllers, path) = membership.split_once(':')?.1.split_once(':')?;
            mounts.lines().find_map(|line| {
                let (place, source) = line.split_once(" - ")?;
                let (place, source) = (Vec::from_iter(place.split(' ')), source.split(' '));
                let fits = match Vec::from_iter(source)[..] {
                    ["cgroup2", ..] => controllers.is_empty(),
                    ["cgroup", _, options] => {
                        controllers.split(',').all(|it| options.split(',').any(|has| has == it))
                    }
                    _ => false,
                };
                let mount_point = PathBuf::from(place.get(4)?);
                let path = mount_point.join(Path::new(path).strip_prefix(place.get(3)?).ok()?);
                let group = Cgroup { controllers: controllers.to_owned(), mount_point, path };
                (fits && group.mount_point.starts_with(MOUNT_POINT)).then_some(group)
            })
        };
        Self(memberships.lines().filter_map(locate).collect())
    }

    pub fn child(&self, name: &str) -> Self {
        Self(self.0.iter().map(|it| Cgroup { path: it.path.join(name), ..it.clone() }).collect())
    }

    pub fn is_version_2(&self) -> bool {
        matches!(&self.0[..], [only] if only.controllers.is_empty())
    }

    pub fn create(&self) -> Result<()> {
        for Cgroup { controllers, path, .. } in &self.0 {
            fs::create_dir(path).with_context(|| format!("creating {}", path.display()))?;
            // A version 1 cpuset starts with no processors and no memory.
            if controllers.split(',').any(|it| it == "cpuset") {
                for file in ["cpuset.cpus", "cpuset.mems"] {
                    fs::write(path.join(file), fs::read(path.with_file_name(file))?)?;
                }
            }
        }
        Ok(())
    }

    /// Lets the children use every controller. Under version 2 the groups themselves must be empty.
    pub fn delegate(&self) -> Result<()> {
        for Cgroup { path, .. } in self.0.iter().filter(|_| self.is_version_2()) {
            for controller in
                fs::read_to_string(path.join("cgroup.controllers"))?.split_whitespace()
            {
                fs::write(path.join("cgroup.subtree_control"), format!("+{controller}"))
                    .with_context(|| format!("enabling {controller} in {}", path.display()))?;
            }
        }
        Ok(())
    }

    /// Moves this process in.
    pub fn join(&self) -> Result<()> {
        self.0.iter().try_for_each(|Cgroup { path, .. }| {
            fs::write(path.join("cgroup.procs"), "0")
                .with_context(|| format!("joining {}", path.display()))
        })
    }

    /// Removes the groups and all below them, as soon as their processes have ended.
    pub fn remove(&self) -> Result<()> {
        let deadline = Instant::now() + PATIENCE;
        loop {
            // A process that was killed while frozen ends only once it is thawed, so every hierarchy gets its turn.
            let outcomes: Vec<_> = self.0.iter().map(|it| remove_tree(&it.path)).collect();
            match outcomes.into_iter().collect::<io::Result<()>>() {
                Err(_) if Instant::now() < deadline => std::thread::sleep(PATIENCE / 1000),
                outcome => return outcome.with_context(|| format!("removing {self:?}")),
            }
        }
    }
}

fn delegating_ancestor(own: &Path, delegated: impl Fn(&Path) -> Option<String>) -> Option<PathBuf> {
    let has_all =
        |list: String| NEEDED.iter().all(|it| list.split_whitespace().any(|has| has == *it));
    own.ancestors().find(|path| delegated(path).is_some_and(has_all)).map(Path::to_owned)
}

fn remove_tree(path: &Path) -> io::Result<()> {
    let entries = match fs::read_dir(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        entries => entries?,
    };
    let mut outcome = Ok(());
    for entry in entries {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            outcome = outcome.and(remove_tree(&entry.path()));
        } else if entry.file_name() == "freezer.state" {
            fs::write(entry.path(), "THAWED")?;
        }
    }
    outcome.and_then(|()| fs::remove_dir(path))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_has_a_group_in_each_mounted_hierarchy() {
        let memberships = "3:cpu,cpuacct:/box/job\n2:name=systemd:/\n1:rdma:/\n0::/user\n";
        let mounts = "\
            30 25 0:26 /box /sys/fs/cgroup/cpu,cpuacct rw shared:9 - cgroup cgroup rw,cpuacct,cpu\n\
            31 25 0:27 / /sys/fs/cgroup/systemd rw - cgroup cgroup rw,xattr,name=systemd\n\
            32 25 0:28 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n";
        let groups = Cgroups::parse(memberships, mounts).child("lab");
        let paths = groups.0.iter().map(|it| it.path.strip_prefix(MOUNT_POINT).unwrap());
        assert_eq!(
            Vec::from_iter(paths),
            ["cpu,cpuacct/job/lab", "systemd/lab", "unified/user/lab"]
        );
        assert!(!groups.is_version_2());
    }

    #[test]
    fn version_2_takes_the_nearest_group_that_delegates_what_a_kubelet_needs() {
        let mounts = "30 25 0:26 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw,nsdelegate\n";
        let groups = Cgroups::parse("0::/users/ada/session\n", mounts);
        assert!(groups.is_version_2());
        let delegated = |path: &Path| match path.file_name()?.to_str()? {
            "ada" => Some("cpuset memory pids\n".to_owned()),
            "users" | "cgroup" => Some("cpu memory pids\n".to_owned()),
            _ => None,
        };
        let found = delegating_ancestor(&groups.0[0].path, delegated);
        assert_eq!(found.unwrap(), Path::new("/sys/fs/cgroup/users"));
        assert_eq!(delegating_ancestor(&groups.0[0].path, |_| None), None);
    }
}
