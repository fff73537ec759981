//! Volume handles, and the parameters of classes.

use azure::{Kind, ResourceId};
use lazuli_fuzz::{Case, Tally, cases};
use plan::disk::{
    Caching, Capacity, Class, Handle, NewSnapshot, NewVolume, Origin, Parameters, Refusal,
};

use crate::fuzz_config::config;

const DISK: &str = "/subscriptions/sub/resourceGroups/rg/providers/Microsoft.Compute/disks/data-1";
const CLASS: &[(&str, &[&str])] = &[
    ("skuName", &["Premium_LRS", "PremiumV2_LRS", "UltraSSD_LRS", "StandardSSD_ZRS"]),
    ("storageAccountType", &["Premium_LRS"]),
    ("cachingMode", &["None", "ReadOnly"]),
    ("DiskIOPSReadWrite", &["4000"]),
    ("DiskMBpsReadWrite", &["200"]),
    ("LogicalSectorSize", &["512"]),
    ("maxShares", &["2"]),
    ("attachDiskInitialDelay", &["1000"]),
    ("diskName", &["${pvc.metadata.name}-disk"]),
    ("csi.storage.k8s.io/pvc/name", &["claim"]),
    ("diskEncryptionSetID", &[DISK]),
    ("enablePerformancePlus", &["true"]),
    ("perfProfile", &["basic", "advanced"]),
    ("device-setting/queue/scheduler", &["none"]),
    ("fsType", &["ext4"]),
    ("kind", &["managed"]),
];
const SNAPSHOT_CLASS: &[(&str, &[&str])] =
    &[("incremental", &["false"]), ("instantAccessDurationMinutes", &["60"])];
const EITHER: &[(&str, &[&str])] = &[
    ("resourceGroup", &["disks"]),
    ("subscriptionID", &["sub"]),
    ("location", &["West US"]),
    ("tags", &["a=b,c=${pvc.metadata.name}"]),
    ("tagValueDelimiter", &[";"]),
    ("networkAccessPolicy", &["AllowAll"]),
];

fn parameters(case: &mut Case, own: &[(&str, &[&str])], most: usize) -> Parameters {
    let (known, count) = ([own, EITHER].concat(), case.rng.usize(..=most));
    let pair = |_| {
        let (key, values) = case.pick(&known);
        let key = if case.rng.u8(..10) == 0 { case.damaged(&[key]) } else { case.recased(key) };
        (case.note(key), case.damaged(values))
    };
    (0..count).map(pair).collect()
}

#[track_caller]
fn assert_is_one(id: &ResourceId, kind: Kind) {
    assert!(id.is(kind) && id.as_str().parse::<ResourceId>().is_ok(), "{id}");
    assert!((1..=80).contains(&id.name().len()), "{id}");
}

#[test]
fn a_handle_prints_as_it_came_and_its_key_tells_disks_apart() {
    let mut tally = Tally::default();
    for mut case in cases(10_000) {
        let samples = [DISK, "https://account.blob.test/vhds/data-1.vhd"];
        let (text, other) = (case.damaged(&samples), case.damaged(&samples));
        let Some(handle) = tally.count(Handle::parse(&text)) else { continue };
        assert_eq!(handle.to_string(), text);
        assert!(!handle.name().is_empty() && text.ends_with(handle.name()));
        for other in [other, case.recased(&text)].iter().filter_map(|it| Handle::parse(it)) {
            assert_eq!(handle == other, handle.key() == other.key(), "{other}");
        }
    }
}

#[test]
fn a_class_gives_a_sound_disk_or_names_a_parameter() {
    let (config, mut tally) = (config(), Tally::default());
    for mut case in cases(10_000) {
        let (given, mutable) = (parameters(&mut case, CLASS, 3), parameters(&mut case, CLASS, 1));
        let class = Class::parse(&given, &mutable, &config);
        assert!(matches!(class, Ok(_) | Err(Refusal::Parameter { .. })), "{class:?}");
        let Some(class) = tally.count(class.ok()) else { continue };
        let required = case.pick(&[0, 1, 1 << 30, 1 << 45, i64::MAX, i64::MIN]);
        let Ok(capacity) = Capacity::new(required, 0) else { continue };
        let origin = Origin { source: None, zone_key: "", preferred: vec![], requisite: vec![] };
        let name = case.damaged(&["pvc-0a1b"]);
        let Ok(volume) = NewVolume::new(&name, class, capacity, origin, &config) else { continue };
        assert_is_one(&volume.id, Kind::DISK);
        assert_eq!(Handle::parse(volume.id.as_str()), Some(Handle::Managed(volume.id.clone())));
        if let Ok(body) = volume.body(None, None, &config) {
            assert!(body["properties"]["diskSizeGB"].as_u64() >= Some(capacity.gib));
        }
        assert!(Caching::of(&volume.context(None)).is_ok(), "it could never be attached");
    }
}

#[test]
fn a_snapshot_class_gives_a_sound_snapshot() {
    let (config, mut tally) = (config(), Tally::default());
    for mut case in cases(5000) {
        let given = parameters(&mut case, SNAPSHOT_CLASS, 3);
        let name = case.damaged(&["snapshot-0a1b"]);
        let parsed = NewSnapshot::parse(&name, DISK.parse().unwrap(), &given, &config);
        if let Some(snapshot) = tally.count(parsed.ok()) {
            assert_is_one(&snapshot.id, Kind::SNAPSHOT);
        }
    }
}
