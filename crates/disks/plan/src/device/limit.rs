//! How many data disks a size takes, for a node that cannot ask Azure.

const LISTED: &str = include_str!("limits.txt");

/// The published figure, or an estimate for a size that is newer than the list.
pub fn disk_limit(size: &str) -> u32 {
    listed(&size.to_ascii_lowercase()).unwrap_or_else(|| estimated(size))
}

fn listed(size: &str) -> Option<u32> {
    let name = size.strip_prefix("standard_")?;
    let (family, rest) = name.split_at(name.find(|c: char| c.is_ascii_digit())?);
    let features = rest.trim_start_matches(|c: char| c.is_ascii_digit() || c == '-');
    let (number, series) = (rest.strip_suffix(features)?, format!("{family}*{features}"));
    let mut lines =
        LISTED.lines().filter(|it| !it.starts_with('#')).filter_map(|it| it.split_once(": "));
    let (_, limits) = lines.find(|(all, _)| all.split(' ').any(|it| it == series))?;
    limits.split(' ').find_map(|it| it.strip_prefix(number)?.strip_prefix('=')?.parse().ok())
}

/// Whether a data disk of the machine takes a slot that Kubernetes does not count. `volumes` has the names
/// of the Node's attached volumes, if they are known.
pub fn is_machines_own(name: &str, create_option: &str, volumes: Option<&[String]>) -> bool {
    let is_volume =
        |volume: &String| volume.rsplit('/').next().is_some_and(|it| it.eq_ignore_ascii_case(name));
    // A volume that is being attached or detached is in no list, and mostly has the provisioner's name.
    !create_option.eq_ignore_ascii_case("Attach")
        || volumes.is_some_and(|all| !name.contains("pvc-") && !all.iter().any(is_volume))
}

/// Judged from the size's name. Too low a figure wastes slots, while too high a one strands pods
/// on a full node, so families that follow no pattern get a low one.
fn estimated(size: &str) -> u32 {
    const UNKNOWN: u32 = 16;
    let size = size.to_ascii_lowercase();
    let mut parts = size.split('_').skip(1);
    let name = parts.next().unwrap_or_default();
    let version = parts.find_map(|part| part.strip_prefix('v')?.parse().ok()).unwrap_or(1u32);
    let (family, rest) = name.split_at(name.find(|c: char| c.is_ascii_digit()).unwrap_or(0));
    let (number, features) =
        rest.split_at(rest.find(|c: char| !c.is_ascii_digit()).unwrap_or(rest.len()));
    let Ok(number) = number.parse::<u32>() else { return UNKNOWN };
    let two_per_core = number.saturating_mul(2).max(1);
    let has_more_slots = !features.contains(if version == 6 { "a" } else { "an" });
    match (family, version, number) {
        // In these old series the number is a step, not a count of cores.
        ("d" | "ds", ..=2, 1..=5) if features.is_empty() => 2 << number,
        ("d" | "ds", ..=2, 11..=15) => (8 << (number - 11)).min(64),
        ("d" | "e" | "f", 6.., 2..) if has_more_slots => match number {
            ..32 => (number * 3).clamp(8, 48),
            32.. => 64,
        },
        ("a", 1, 5..=7) => 4 << (number - 5),
        ("b", 1, 12) => 16,
        ("dc", ..=2, _) => number.clamp(1, 8),
        ("a" | "b" | "d" | "dc" | "e" | "ec" | "f" | "fx" | "l", ..) => two_per_core.min(32),
        ("hb" | "hc", ..) => 4,
        _ if family.starts_with('n') => (number / 2).clamp(1, 8),
        _ => number.clamp(1, UNKNOWN),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn common_sizes_get_their_published_limits() {
        for (size, limit) in [
            ("Standard_D2s_v3", 4),
            ("Standard_D4s_v3", 8),
            ("Standard_DS2_v2", 8),
            ("Standard_DS13-4_v2", 32),
            ("STANDARD_D16S_V3", 32),
            ("Standard_E64ds_v5", 32),
            ("Standard_D4as_v6", 8),
            ("Standard_D4s_v6", 12),
            ("Standard_D32s_v6", 64),
            ("Standard_B2ms", 4),
        ] {
            assert_eq!((disk_limit(size), estimated(size)), (limit, limit), "{size}");
        }
        for (size, limit) in
            [("Standard_NC4as_T4_v3", 8), ("Standard_M64s", 64), ("Standard_E8-4ds_v5", 32)]
        {
            assert_eq!(disk_limit(size), limit, "{size}");
        }
    }

    #[test]
    fn every_listed_size_is_found() {
        let mut count = 0;
        for line in LISTED.lines().filter(|it| !it.starts_with('#')) {
            let (all, limits) = line.split_once(": ").unwrap();
            for (number, limit) in limits.split(' ').map(|it| it.split_once('=').unwrap()) {
                for size in all.split(' ').map(|it| format!("standard_{}", it.replace('*', number)))
                {
                    assert_eq!(listed(&size), limit.parse().ok(), "{size}");
                    count += 1;
                }
            }
        }
        assert_eq!(count, 3128);
    }

    #[test]
    fn a_disk_is_the_machines_own_only_if_it_cannot_be_a_volume() {
        let volumes =
            ["kubernetes.io/csi/disk.csi.azure.com^/subscriptions/s/disks/Static".to_owned()];
        for (name, option, volumes, is_own) in [
            ("etcd", "Empty", None, true),
            ("etcd", "Attach", None, false),
            ("etcd", "Attach", Some(&volumes[..]), true),
            ("static", "Attach", Some(&volumes[..]), false),
            ("pvc-1", "Attach", Some(&volumes[..]), false),
        ] {
            assert_eq!(is_machines_own(name, option, volumes), is_own, "{name} {option}");
        }
    }

    #[test]
    fn a_name_that_says_nothing_gets_the_usual_default() {
        for size in ["", "Standard", "Standard_é", "Standard_D99999999999_v6"] {
            assert_eq!(disk_limit(size), 16, "{size}");
        }
    }
}
