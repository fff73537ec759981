//! `--registry-mirror`: the container runtime pulls a source's images from a registry of the operator's.

use std::str::FromStr;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mirror {
    /// A host, perhaps with the start of a path.
    pub(crate) source: String,
    pub(crate) target: String,
}

impl FromStr for Mirror {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        // A colon before a digit starts a port, unless a host follows.
        let is_port =
            |rest: &str| rest.split([':', '/']).next().is_some_and(|it| it.parse::<u16>().is_ok());
        let mut parts = text.match_indices(':').map(|(at, _)| (&text[..at], &text[at + 1..]));
        let (source, target) =
            parts.find(|(_, rest)| !is_port(rest)).ok_or("expected SOURCE:TARGET")?;
        let (source, target) = (source.trim().trim_end_matches('/'), target.trim());
        // The kubelet takes these in a key for a pattern.
        if source.is_empty() || target.is_empty() || source.contains(['*', '?', '[']) {
            return Err("expected SOURCE:TARGET, each one registry");
        }
        Ok(Self { source: source.to_ascii_lowercase(), target: target.into() })
    }
}

impl Mirror {
    /// Whether it serves only some of the host's images.
    pub(crate) fn divides(&self, host: &str) -> bool {
        self.source.split_once('/').is_some_and(|(own, _)| own.eq_ignore_ascii_case(host))
    }

    pub(crate) fn serves(&self, image: &str) -> bool {
        let image = image.to_ascii_lowercase();
        image
            .strip_prefix(&self.source)
            .is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
    }
}

pub fn host_of(image: &str) -> &str {
    image.split('/').next().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_source_serves_itself_and_no_host_that_starts_like_it() {
        let mirror: Mirror = " source.test : shop.azurecr.io".parse().unwrap();
        assert!(mirror.serves("Source.test/app:1") && mirror.target == "shop.azurecr.io");
        for image in ["source.test.example/app", "source.testing/app", "source.test:5000/app"] {
            assert!(!mirror.serves(image), "{image}");
        }
        let mirror: Mirror = "source.test:5000:1shop.registry.test:8443".parse().unwrap();
        assert!(
            mirror.serves("source.test:5000/app") && mirror.target == "1shop.registry.test:8443"
        );
        for text in ["source.test", ":shop.azurecr.io", "source.test:", "*.test:shop.azurecr.io"] {
            assert!(text.parse::<Mirror>().is_err(), "{text}");
        }
    }
}
