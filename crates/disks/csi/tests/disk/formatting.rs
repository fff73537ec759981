use std::fs::{self, File};
use std::num::NonZeroUsize;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::ensure;
use futures::future::join_all;
use testkit::eventually;
use tonic::Code;

use crate::machine::{Machine, SIZE, checksum, run};
use crate::volume::{Volume, assert_refused};

fn write_at(disk: &Path, offset: u64, bytes: &[u8]) {
    File::options().write(true).open(disk).unwrap().write_all_at(bytes, offset).unwrap();
}

fn shell(script: &str, disk: &Path) {
    run("sh", &["-ec", script, "sh", disk.to_str().unwrap()]);
}

#[tokio::test]
async fn a_device_that_holds_anything_is_left_exactly_as_it_was() {
    let erase_start = r#"dd if=/dev/zero of="$1" bs=1M count=6 conv=notrunc"#;
    let cases = [
        (r#"mkfs.xfs -q "$1""#.to_owned(), "ext4", "holds xfs"),
        (r#"mkfs.ext4 -q "$1""#.to_owned(), "xfs", "holds ext4"),
        (r#"mkswap "$1""#.to_owned(), "ext4", "holds swap"),
        (r#"printf 'label: gpt\n,' | sfdisk "$1""#.to_owned(), "ext4", "gpt partition table"),
        (r#"printf 'label: dos\n,' | sfdisk "$1""#.to_owned(), "xfs", "dos partition table"),
        (format!(r#"printf 'label: gpt\n,' | sfdisk "$1"; {erase_start}"#), "ext4", "cannot use"),
        (r#"mkfs.ext4 -q "$1"; wipefs -a "$1""#.to_owned(), "ext4", "not blank"),
        (format!(r#"mkfs.ext4 -q -b 4096 "$1"; {erase_start}"#), "ext4", "not blank"),
        (format!(r#"mkfs.xfs -q "$1"; {erase_start}"#), "xfs", "not blank"),
        (r#"echo raw data | dd of="$1" bs=1k seek=3000 conv=notrunc"#.into(), "xfs", "not blank"),
    ];
    for (script, wanted, words) in cases {
        let Some(machine) = Machine::start().await else { return };
        let disk = machine.blank_disk("a");
        shell(&script, &disk);
        let attached = machine.attach(&disk, 0);
        let before = checksum(&attached);
        let outcome = Volume::new(&machine, 0, wanted).stage(&machine.driver()).await;
        assert_refused(outcome, Code::FailedPrecondition, words);
        assert_eq!(checksum(&attached), before, "{script}");
    }
}

#[tokio::test]
async fn a_blank_device_is_not_formatted_when_read_only_or_direct_or_in_doubt() {
    let Some(machine) = Machine::start().await else { return };
    let attached = machine.attach(&machine.blank_disk("a"), 0);
    let (driver, before) = (machine.driver(), checksum(&attached));
    let volume = || Volume::new(&machine, 0, "ext4");
    assert_refused(volume().flag("ro").stage(&driver).await, Code::FailedPrecondition, "read-only");
    let direct = volume().flag("directmount").stage(&driver).await;
    assert_refused(direct, Code::Internal, "mount failed");
    for failure in ["exit 4", "exit 8", "kill -9 $$"] {
        machine.replace_tool("blkid", failure);
        assert_refused(volume().stage(&driver).await, Code::Internal, "blkid failed");
    }
    assert_eq!(checksum(&attached), before);
}

#[tokio::test]
async fn zeros_in_the_cache_do_not_hide_what_another_machine_wrote() {
    let Some(machine) = Machine::start().await else { return };
    let disk = machine.blank_disk("a");
    let attached = machine.attach(&disk, 0);
    // The kernel keeps a device's cache while anyone has it open.
    let holder = File::open(&attached.node).unwrap();
    holder.read_exact_at(&mut [0; 4096], 1 << 20).unwrap();
    write_at(&disk, 1 << 20, b"someone's data");
    let outcome = Volume::new(&machine, 0, "ext4").stage(&machine.driver()).await;
    assert_refused(outcome, Code::FailedPrecondition, "not blank");
}

#[tokio::test]
async fn a_partition_is_used_when_the_volume_names_it() {
    let Some(machine) = Machine::start().await else { return };
    let disk = machine.blank_disk("a");
    machine.write("files/data", "kept");
    shell(r#"printf 'label: dos\n2048,' | sfdisk "$1""#, &disk);
    shell(r#"mkfs.ext4 -qF -E offset=1048576 -d "${1%/*}/files" "$1" 319M"#, &disk);
    machine.add_partition(&machine.attach(&disk, 0), &disk, 1 << 20);

    let volume = |partition| Volume::new(&machine, 0, "ext4").attribute("partition", partition);
    let driver = machine.impatient_driver();
    assert_refused(volume("2").stage(&driver).await, Code::NotFound, "no block device");
    volume("1").stage(&driver).await.unwrap();
    assert_eq!(fs::read_to_string(volume("1").staging.join("data")).unwrap(), "kept");
}

#[tokio::test]
async fn damage_that_needs_a_person_stops_the_mount() {
    let Some(machine) = Machine::start().await else { return };
    let disk = machine.blank_disk("a");
    shell(r#"mkfs.ext4 -q "$1"; printf 'clri <2>\nssv state 2\n' | debugfs -w -f - "$1""#, &disk);
    machine.attach(&disk, 0);
    let outcome = Volume::new(&machine, 0, "ext4").stage(&machine.driver()).await;
    assert_refused(outcome, Code::Internal, "e2fsck failed");
    assert!(machine.mounts().is_empty());
}

#[tokio::test]
async fn a_format_that_was_killed_is_done_again_only_soon_and_for_that_volume() {
    // What each tool has written just before its last step: no magic number, or a flag still set.
    for (filesystem, bytes, offset) in [("ext4", r"\0\0", 1080), ("xfs", r"\1", 126)] {
        let Some(machine) = Machine::start().await else { return };
        let attached = machine.attach(&machine.blank_disk("a"), 0);
        let tool = format!("mkfs.{filesystem}");
        let undo = format!("printf '{bytes}' | dd of={} bs=1 seek={offset}", attached.node);
        machine.replace_tool(&tool, &format!("real \"$@\" || exit; {undo}; kill -9 $$"));
        let volume = Volume::new(&machine, 0, filesystem);
        assert_refused(volume.stage(&machine.driver()).await, Code::Internal, "SIGKILL");
        machine.restore_tool(&tool);

        let (mut stranger, before) = (Volume::new(&machine, 7, filesystem), checksum(&attached));
        stranger.lun = 0;
        assert_refused(
            stranger.stage(&machine.driver()).await,
            Code::FailedPrecondition,
            "erase it",
        );
        let note = File::open(volume.staging.join(".formatting")).unwrap();
        note.set_modified(SystemTime::now() - Duration::from_secs(3600)).unwrap();
        assert_refused(volume.stage(&machine.driver()).await, Code::FailedPrecondition, "erase it");
        assert_eq!(checksum(&attached), before);

        note.set_modified(SystemTime::now()).unwrap();
        volume.stage(&machine.driver()).await.unwrap();
        fs::write(volume.staging.join("data"), "written").unwrap();
    }
}

#[tokio::test]
async fn leave_to_format_again_ends_with_the_first_mount() {
    let Some(machine) = Machine::start().await else { return };
    let (driver, disk) = (machine.driver(), machine.blank_disk("a"));
    let attached = machine.attach(&disk, 0);
    let volume = Volume::new(&machine, 0, "ext4");
    volume.stage(&driver).await.unwrap();
    // The node crashes, so nothing is unstaged, and the superblock is lost.
    run("umount", &[volume.staging.to_str().unwrap()]);
    machine.detach(attached);
    write_at(&disk, 1024, &[0; 1024]);
    machine.attach(&disk, 0);
    assert_refused(volume.stage(&driver).await, Code::FailedPrecondition, "not blank");
}

/// Notes each start in `started`, and holds the tool back until `go` exists.
const GATE: &str = r#"
    echo "$0" >> started
    while [ -d bin ] && [ ! -e go ]; do sleep 0.05; done
    real "$@"
"#;

async fn wait_for_lines(machine: &Machine, file: &str, count: usize) {
    let enough = async || {
        ensure!(fs::read_to_string(machine.path(file))?.lines().count() >= count, "too few");
        Ok(())
    };
    eventually(file, enough).await.unwrap();
}

#[tokio::test]
async fn no_more_formats_and_checks_run_at_once_than_allowed() {
    let Some(machine) = Machine::start().await else { return };
    let volumes = [0, 1, 2, 3, 4].map(|lun| {
        let disk = machine.blank_disk(&lun.to_string());
        if lun % 2 == 1 {
            shell(r#"mkfs.ext4 -q "$1""#, &disk);
        }
        machine.attach(&disk, lun);
        Volume::new(&machine, lun, "ext4")
    });
    let counted = format!("echo 1 >> running\n{GATE}\nstatus=$?; echo -1 >> running; exit $status");
    machine.replace_tool("mkfs.ext4", &counted);
    machine.replace_tool("e2fsck", &counted);
    machine.replace_tool("blkid", r#"real "$@"; status=$?; echo >> probed; exit $status"#);

    let driver = machine.driver();
    let open_the_gate = async {
        // All five have been probed, and the two with turns once more.
        wait_for_lines(&machine, "probed", 7).await;
        wait_for_lines(&machine, "started", 2).await;
        machine.write("go", "");
    };
    let stages = join_all(volumes.iter().map(|volume| volume.stage(&driver)));
    let (outcomes, ()) = tokio::join!(stages, open_the_gate);
    assert!(outcomes.iter().all(Result::is_ok), "{outcomes:?}");

    let steps = fs::read_to_string(machine.path("running")).unwrap();
    let running = steps.lines().scan(0, |count, step| {
        *count += step.parse::<i32>().unwrap();
        Some(*count)
    });
    assert_eq!((steps.lines().count(), running.max()), (10, Some(2)));
}

#[tokio::test]
async fn a_format_outlives_its_caller_and_is_not_started_twice() {
    let Some(machine) = Machine::start().await else { return };
    machine.attach(&machine.blank_disk("a"), 0);
    machine.replace_tool("mkfs.ext4", GATE);
    let (driver, volume) = (machine.driver(), Volume::new(&machine, 0, "ext4"));
    tokio::select! {
        outcome = volume.stage(&driver) => panic!("{outcome:?}"),
        () = wait_for_lines(&machine, "started", 1) => {}
    }
    assert_refused(volume.stage(&driver).await, Code::Aborted, "under way");
    assert_refused(volume.unstage(&driver).await, Code::Aborted, "under way");
    let mut same_disk = Volume::new(&machine, 7, "ext4");
    same_disk.lun = 0;
    assert_refused(same_disk.stage(&driver).await, Code::Aborted, "under way");

    machine.write("go", "");
    eventually("the retry", async || Ok(volume.stage(&driver).await?)).await.unwrap();
    assert_eq!(fs::read_to_string(machine.path("started")).unwrap().lines().count(), 1);
}

#[tokio::test]
async fn a_device_is_judged_again_after_waiting_for_its_turn() {
    let Some(machine) = Machine::start().await else { return };
    machine.attach(&machine.blank_disk("a"), 0);
    let late = machine.attach(&machine.blank_disk("b"), 1);
    machine.replace_tool("mkfs.ext4", GATE);
    machine.replace_tool("blkid", r#"real "$@"; status=$?; echo >> probed; exit $status"#);
    let driver = machine.driver_with(|o| o.max_concurrent_format = NonZeroUsize::new(1));
    let [first, second] = [0, 1].map(|lun| Volume::new(&machine, lun, "ext4"));

    let queue = async {
        wait_for_lines(&machine, "started", 1).await;
        second.stage(&driver).await
    };
    let meanwhile = async {
        wait_for_lines(&machine, "probed", 3).await;
        // The start is sampled first, so the look before the turn has most likely missed this.
        tokio::time::sleep(Duration::from_millis(300)).await;
        write_at(Path::new(&late.node), SIZE / 1024, b"someone's data");
        machine.write("go", "");
    };
    let (first, second, ()) = tokio::join!(first.stage(&driver), queue, meanwhile);
    first.unwrap();
    assert_refused(second, Code::FailedPrecondition, "not blank");
}

#[tokio::test]
async fn a_new_filesystem_has_no_feature_that_linux_5_4_lacks() {
    // Each word of feature flags in the superblock: its offset, and the bits that it may have.
    let ext = &[(1024 + 0x5c, 0x3c_u32), (1024 + 0x60, 0x2c6), (1024 + 0x64, 0x46b)][..];
    let xfs = &[(208, 0), (212, 0x5), (216, 0x3)][..];
    let btrfs = &[(0x1_00ac, 0), (0x1_00b4, 0x3), (0x1_00bc, 0x3ff)][..];
    let cases = [("xfs", xfs), ("btrfs", btrfs), ("ext4", ext), ("ext3", ext), ("ext2", ext)];
    let mut too_new = Vec::new();
    for (filesystem, words) in cases {
        let Some(machine) = Machine::start().await else { return };
        let attached = machine.attach(&machine.blank_disk("a"), 0);
        // These are the defaults of e2fsprogs 1.47 where no distribution has changed them.
        machine.write(
            "newer.conf",
            "[fs_types]\next4 = {\nfeatures = has_journal,extent,orphan_file\n}",
        );
        machine.replace_tool("mkfs.ext4", r#"export MKE2FS_CONFIG=newer.conf; real "$@""#);
        let (driver, volume) = (machine.driver(), Volume::new(&machine, 0, filesystem));
        volume.stage(&driver).await.unwrap();
        volume.unstage(&driver).await.unwrap();
        let read = if filesystem == "xfs" { u32::from_be_bytes } else { u32::from_le_bytes };
        for (offset, known) in words {
            let mut word = [0; 4];
            File::open(&attached.node).unwrap().read_exact_at(&mut word, *offset).unwrap();
            let unknown = read(word) & !known;
            too_new
                .extend((unknown != 0).then(|| format!("{filesystem} at {offset}: {unknown:#x}")));
        }
    }
    assert_eq!(too_new, [""; 0]);
}

#[tokio::test]
async fn the_operators_own_mke2fs_conf_chooses_the_features() {
    let Some(machine) = Machine::start().await else { return };
    let attached = machine.attach(&machine.blank_disk("a"), 0);
    let own = machine
        .write("own.conf", "[fs_types]\next4 = {\nfeatures = has_journal,extent,inline_data\n}");
    let driver = machine.driver_with(|options| options.mke2fs_config = Some(own.into()));
    Volume::new(&machine, 0, "ext4").stage(&driver).await.unwrap();
    assert!(run("dumpe2fs", &["-h", &attached.node]).contains("inline_data"));
}

#[tokio::test]
async fn a_format_that_hangs_does_not_hold_up_other_volumes_for_good() {
    let Some(machine) = Machine::start().await else { return };
    machine.attach(&machine.blank_disk("a"), 0);
    machine.attach(&machine.blank_disk("b"), 1);
    machine.replace_tool("mkfs.ext4", GATE);
    let driver = machine.driver_with(|options| {
        options.max_concurrent_format = NonZeroUsize::new(1);
        options.concurrent_format_timeout = Duration::from_millis(200);
    });
    let (stuck, other) = (Volume::new(&machine, 0, "ext4"), Volume::new(&machine, 1, "ext2"));
    let meanwhile = async {
        wait_for_lines(&machine, "started", 1).await;
        let staged = tokio::time::timeout(Duration::from_secs(30), other.stage(&driver)).await;
        machine.write("go", "");
        staged
    };
    let (stuck, other) = tokio::join!(stuck.stage(&driver), meanwhile);
    other.expect("the turn never lapsed").and(stuck).unwrap();
}

#[tokio::test]
async fn a_new_disk_that_reads_as_noise_is_formatted_only_on_the_operators_word() {
    let Some(machine) = Machine::start().await else { return };
    let (noisy, used) = (machine.blank_disk("a"), machine.blank_disk("b"));
    write_at(&noisy, 0, &[0xa7; 1 << 16]);
    shell(r#"mkswap "$1""#, &used);
    machine.attach(&noisy, 0);
    machine.attach(&used, 1);
    let volume = Volume::new(&machine, 0, "ext4");
    assert_refused(volume.stage(&machine.driver()).await, Code::FailedPrecondition, "not blank");

    let driver = machine.driver_with(|options| options.format_unrecognised = true);
    volume.stage(&driver).await.unwrap();
    let outcome = Volume::new(&machine, 1, "ext4").stage(&driver).await;
    assert_refused(outcome, Code::FailedPrecondition, "holds swap");
}
