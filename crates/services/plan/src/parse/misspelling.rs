//! Finds the annotation that the writer of an unknown key probably meant.

use super::annotation::{self as a, Declared, LEGACY_SHARED_RULE, PORT, PREFIX};

/// The most letters that a key may have wrong. Other clouds' keys, such as
/// `aws-load-balancer-internal`, differ by more.
const MOST_EDITS: usize = 2;

/// Words that give away an attempt to restrict, in a key that is addressed to us. The first match counts.
const CUES: [(&str, &Declared); 12] = [
    ("nolb", &a::PORT_NO_RULE.declared),
    ("deny", &a::DENY_OTHERS.declared),
    ("nsg", &a::NO_SECURITY_RULES.declared),
    ("servicetag", &a::ALLOWED_TAGS.declared),
    ("allow", &a::ALLOWED_RANGES.declared),
    ("whitelist", &a::ALLOWED_RANGES.declared),
    ("range", &a::ALLOWED_RANGES.declared),
    ("cidr", &a::ALLOWED_RANGES.declared),
    ("balancersubnet", &a::SUBNET.declared),
    ("internalsubnet", &a::SUBNET.declared),
    ("internal", &a::INTERNAL.declared),
    ("balancerprivate", &a::INTERNAL.declared),
];

pub struct Meant {
    /// The name after the prefix, with the port's number in it.
    pub name: String,
    /// The key looks like an attempt to keep traffic away.
    pub restricts: bool,
    /// Only a word in the key suggests it, so its value may mean something else: a list to block, say.
    pub is_guess: bool,
}

/// `None` for a key that is known, or that is addressed to someone else.
pub fn meant_by(key: &str) -> Option<Meant> {
    let (prefix, name) = key.split_at(key.rfind('/').map_or(0, |slash| slash + 1));
    let port = name.strip_prefix("port").and_then(|rest| rest.split(['_', '-']).nth(1));
    let number = port.filter(|it| it.parse::<u16>().is_ok_and(|n| n.to_string() == *it));
    let spelled = |declared: &Declared| declared.name.replace(PORT, number.unwrap_or(PORT));
    let is_known = name == LEGACY_SHARED_RULE || a::all().any(|it| spelled(it) == name);
    if prefix == PREFIX && is_known {
        return None;
    }
    let typed = letters(&port.map_or(name.into(), |port| name.replacen(port, "", 1)));
    let is_ours = is_addressed_to_us(prefix, name, &typed);
    let near = nearly_spelled(prefix, &typed);
    if let Some(declared) = near.or_else(|| cued_by(&typed).filter(|_| is_ours)) {
        let (name, restricts) = (spelled(declared), declared.restricts);
        return Some(Meant { name, restricts, is_guess: near.is_none() });
    }
    let nearest = || a::all().map(spelled).min_by_key(|known| strsim::levenshtein(name, known));
    let name = (prefix == PREFIX && is_ours).then(nearest)??;
    Some(Meant { name, restricts: false, is_guess: true })
}

/// Other clouds' keys have our prefix too, and start with the cloud's name.
fn is_addressed_to_us(prefix: &str, name: &str, typed: &str) -> bool {
    let mut our_words = a::all().filter(|it| it.restricts).flat_map(|it| it.name.split(['-', '_']));
    let first = name.split(['-', '_']).next().unwrap_or_default();
    typed.contains("azure")
        || (prefix == PREFIX && our_words.any(|it| it.eq_ignore_ascii_case(first)))
}

/// The annotation whose letters are nearly the `typed` ones, or the same but for a leading `azure`.
fn nearly_spelled(prefix: &str, typed: &str) -> Option<&'static Declared> {
    let edits = |known: &str| match known.strip_prefix("azure") {
        Some(rest) if rest == typed && (prefix == PREFIX || rest.starts_with("loadbalancer")) => {
            Some(0)
        }
        _ if known.len().abs_diff(typed.len()) > MOST_EDITS => None,
        _ => Some(strsim::osa_distance(known, typed)).filter(|edits| *edits <= MOST_EDITS),
    };
    let near = a::all().filter_map(|it| Some((edits(&letters(&it.name.replace(PORT, "")))?, it)));
    near.min_by_key(|(edits, _)| *edits).map(|it| it.1)
}

fn cued_by(typed: &str) -> Option<&'static Declared> {
    CUES.iter().find(|(cue, _)| typed.contains(cue)).map(|it| it.1)
}

fn letters(name: &str) -> String {
    name.chars().filter(char::is_ascii_alphanumeric).map(|it| it.to_ascii_lowercase()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn restriction(key: &str) -> Option<String> {
        meant_by(&key.replace('~', PREFIX)).filter(|it| it.restricts).map(|it| it.name)
    }

    #[test]
    fn an_attempt_to_restrict_is_recognised() {
        let internal = "azure-load-balancer-internal";
        for (key, meant) in [
            ("~azure-loadbalancer-internal", internal),
            ("~Azure-Load-Balancer-Internal", internal),
            ("~azure-load-balancer-intenral", internal),
            ("~azrue-load-balancer-internal", internal),
            ("~azure-internal-load-balancer", internal),
            ("~load-balancer-internal", internal),
            ("service.kubernetes.io/azure-load-balancer-internal", internal),
            ("service.beta.kubernetes.io.azure-load-balancer-internal", internal),
            ("azure_load_balancer_internal", internal),
            ("~azure-load-balancer-subnet", "azure-load-balancer-internal-subnet"),
            ("~allowed-ip-ranges", "azure-allowed-ip-ranges"),
            ("~allowed-service-tags", "azure-allowed-service-tags"),
            ("~internal-load-balancer", internal),
            ("~load-balancer-source-range-list", "azure-allowed-ip-ranges"),
            ("~azure-allowed-ips", "azure-allowed-ip-ranges"),
            ("~azure-load-balancer-source-ranges", "azure-allowed-ip-ranges"),
            ("~loadBalancerSourceRanges", "load-balancer-source-ranges"),
            ("~azure-service-tags", "azure-allowed-service-tags"),
            ("~azure-deny-all", "azure-deny-all-except-load-balancer-source-ranges"),
            ("~azure-disable-nsg-rule", "azure-disable-load-balancer-nsg-rule"),
            ("~port-80-no-lb-rule", "port_80_no_lb_rule"),
            ("~port_080_no_lb_rule", "port_{N}_no_lb_rule"),
            ("~port_http_no_lb_rule", "port_{N}_no_lb_rule"),
        ] {
            assert_eq!(restriction(key).as_deref(), Some(meant), "{key}");
        }
    }

    #[test]
    fn every_restriction_has_a_cue_that_leads_back_to_it() {
        for declared in a::all().filter(|it| it.restricts) {
            // The two lists of ranges are united, so one stands for both.
            let is_twin = declared.name == a::SOURCE_RANGES.declared.name;
            let meant = if is_twin { a::ALLOWED_RANGES.declared.name } else { declared.name };
            let cued = cued_by(&letters(declared.name)).map(|it| it.name);
            assert_eq!(
                cued,
                Some(meant),
                "give it a word in CUES, ahead of those that it contains"
            );
        }
    }

    #[test]
    fn other_tools_keys_and_harmless_slips_restrict_nothing() {
        for key in [
            "~azure-load-balancer-internal",
            "~aws-load-balancer-internal",
            "~oci-load-balancer-internal",
            "~openstack-internal-load-balancer",
            "networking.gke.io/internal-load-balancer-subnet",
            "external-dns.alpha.kubernetes.io/internal-hostname",
            "nginx.ingress.kubernetes.io/whitelist-source-range",
            "~azure-load-balancer-resource-groups",
            "~azure-load-balancer-health-probe-intervall",
            "~azure-load-balancer-health-probe-internal",
            "~port_80_health_probe_protocol",
        ] {
            assert_eq!(restriction(key), None, "{key}");
        }
    }
}
