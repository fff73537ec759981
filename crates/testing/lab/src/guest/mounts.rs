//! The mounts that make a folder the root of a machine. They exist only in the machine's mount namespace.

use std::ffi::CString;
use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{CWD, FileType, Mode, mknodat};
use rustix::mount::{
    MountFlags, MountPropagationFlags, UnmountFlags, mount, mount_bind, mount_bind_recursive,
    mount_change, mount_remount, unmount,
};

use super::files::{IMAGES, KUBERNETES, PROGRAMS, under};
use crate::cgroups::{Cgroup, Cgroups, MOUNT_POINT};
use crate::folder::Folder;
use crate::launch::Stored;

/// The kubelet insists on these values, and they are the whole host's. It is shown files that have them.
const KERNEL_SETTINGS: [(&str, u32); 6] = [
    ("kernel/keys/root_maxbytes", 25_000_000),
    ("kernel/keys/root_maxkeys", 1_000_000),
    ("kernel/panic", 10),
    ("kernel/panic_on_oops", 1),
    ("vm/overcommit_memory", 1),
    ("vm/panic_on_oom", 0),
];

struct Root(PathBuf);

/// Makes the machine's folder the root of this process.
pub fn enter(folder: &Folder, machine: &str) -> Result<()> {
    let root = Root(folder.machines().join(machine));
    mount_bind_recursive(&root.0, &root.0)?;
    root.bind_read_only("/usr", "/usr")?;
    // Debian chooses its `iptables` through a link in this folder.
    root.bind_read_only("/etc/alternatives", "/etc/alternatives")?;
    root.bind_read_only(folder.load::<Stored>()?.kubernetes, KUBERNETES)?;
    root.bind_read_only(folder.images(), IMAGES)?;
    root.bind_read_only(folder.programs(), PROGRAMS)?;
    root.mount("tmpfs", "/run", "mode=755")?;
    root.mount("proc", "/proc", "")?;
    mount("sysfs", root.0.join("sys"), "sysfs", MountFlags::RDONLY, None)?;
    root.add_devices()?;
    root.guard_kernel_settings()?;
    root.mount_cgroups(&super::cgroups(folder, machine)?)?;

    std::env::set_current_dir(&root.0)?;
    rustix::process::pivot_root(".", ".").context("changing the root")?;
    unmount(".", UnmountFlags::DETACH)?;
    std::env::set_current_dir("/")?;
    // Volumes need shared mounts. Sharing them only now lets none reach the host.
    Ok(mount_change("/", MountPropagationFlags::SHARED | MountPropagationFlags::REC)?)
}

impl Root {
    fn add_devices(&self) -> Result<()> {
        for device in ["full", "null", "random", "tty", "urandom", "zero"] {
            let (number, node) = (Path::new("/dev").join(device), self.0.join("dev").join(device));
            mknodat(
                CWD,
                &node,
                FileType::CharacterDevice,
                Mode::empty(),
                number.metadata()?.rdev(),
            )?;
            fs::set_permissions(node, fs::Permissions::from_mode(0o666))?;
        }
        self.mount("devpts", "/dev/pts", "newinstance,ptmxmode=666")?;
        self.mount("tmpfs", "/dev/shm", "")?;
        self.mount("mqueue", "/dev/mqueue", "")?;
        // The kubelet opens the kernel's log, which is the host's.
        for (link, target) in [("ptmx", "pts/ptmx"), ("fd", "/proc/self/fd"), ("kmsg", "null")] {
            symlink(target, self.0.join("dev").join(link))?;
        }
        Ok(())
    }

    fn guard_kernel_settings(&self) -> Result<()> {
        for area in ["/proc/sys/fs", "/proc/sys/kernel", "/proc/sys/vm"] {
            self.bind_read_only(under(&self.0, area), area)?;
        }
        for (setting, value) in KERNEL_SETTINGS {
            let stand_in = self.0.join("run").join(setting.replace('/', "."));
            fs::write(&stand_in, format!("{value}\n"))?;
            self.bind_read_only(stand_in, &format!("/proc/sys/{setting}"))?;
        }
        Ok(())
    }

    fn mount_cgroups(&self, cgroups: &Cgroups) -> Result<()> {
        if !cgroups.is_version_2() {
            self.mount("tmpfs", MOUNT_POINT, "mode=755")?;
        }
        for Cgroup { controllers, mount_point, .. } in &cgroups.0 {
            match controllers.as_str() {
                "" => self.mount("cgroup2", mount_point, "")?,
                name if name.starts_with("name=") => {
                    self.mount("cgroup", mount_point, &format!("none,{name}"))?;
                }
                _ => self.mount("cgroup", mount_point, controllers)?,
            }
            // Controllers that share a hierarchy are also looked for under their own names.
            for controller in controllers.split(',').filter(|it| it != controllers) {
                symlink(mount_point, under(&self.0, MOUNT_POINT).join(controller))?;
            }
        }
        // Under version 2, the pods get controllers only if the root of the namespace has no processes.
        let inside = |it: &Cgroup| Cgroup { path: under(&self.0, &it.mount_point), ..it.clone() };
        let roots = Cgroups(cgroups.0.iter().map(inside).collect());
        let daemons = roots.child("daemons");
        daemons.create()?;
        daemons.join()?;
        roots.delegate()
    }

    fn mount(&self, kind: &str, path: impl AsRef<Path>, options: &str) -> Result<()> {
        let target = under(&self.0, path);
        fs::create_dir_all(&target)?;
        mount(kind, &target, kind, MountFlags::empty(), &*CString::new(options)?)
            .with_context(|| format!("mounting {}", target.display()))
    }

    fn bind_read_only(&self, source: impl AsRef<Path>, path: &str) -> Result<()> {
        let target = under(&self.0, path);
        mount_bind(source.as_ref(), &target)
            .and_then(|()| mount_remount(&target, MountFlags::BIND | MountFlags::RDONLY, ""))
            .with_context(|| format!("mounting {path}"))
    }
}
