//! Resource IDs, which compare without case.

use std::cmp::Ordering;
use std::fmt;
use std::sync::Arc;

/// Any ARM path. It keeps its spelling for display.
#[derive(Clone, Debug)]
pub struct Id {
    text: Arc<str>,
    key: Arc<str>,
}

impl Id {
    pub fn new(text: &str) -> Self {
        Self { text: text.into(), key: text.to_ascii_lowercase().into() }
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }

    /// The lower-case form.
    pub fn key(&self) -> &str {
        &self.key
    }

    pub fn segments(&self) -> impl Iterator<Item = &str> {
        self.text.split('/').skip(1)
    }

    /// The last segment.
    pub fn name(&self) -> &str {
        self.text.rsplit('/').next().unwrap_or_default()
    }

    /// The ID without its last segment.
    pub fn collection(&self) -> Self {
        self.cut(self.text.rfind('/').unwrap_or(0))
    }

    /// The ID without its last two segments.
    pub fn parent(&self) -> Self {
        self.cut(self.text.rmatch_indices('/').nth(1).map_or(0, |(at, _)| at))
    }

    pub fn join(&self, path: &str) -> Self {
        Self::new(&format!("{self}/{path}"))
    }

    pub fn child(&self, collection: &str, name: &str) -> Self {
        Self::new(&format!("{self}/{collection}/{name}"))
    }

    pub fn subscription(&self) -> Self {
        self.first(2)
    }

    pub fn group(&self) -> Self {
        self.first(4)
    }

    /// The resource directly under the group that this ID is, or lies in.
    pub fn top(&self) -> Self {
        self.first(8)
    }

    pub fn is_under(&self, other: &Self) -> bool {
        self.key.strip_prefix(other.key()).is_some_and(|rest| rest.starts_with('/'))
    }

    /// Whether this names one resource in a group, as opposed to a collection or anything else.
    pub fn is_resource(&self) -> bool {
        let segments: Vec<_> = self.key.split('/').collect();
        matches!(&segments[..], ["", "subscriptions", _, "resourcegroups", _, "providers", _, _, _, rest @ ..] if rest.len() % 2 == 0)
            && !self.segments().any(str::is_empty)
    }

    /// The type of a resource or collection, such as `Microsoft.Network/loadBalancers/probes`.
    pub fn type_name(&self) -> String {
        let in_group = self
            .segments()
            .nth(2)
            .is_some_and(|segment| segment.eq_ignore_ascii_case("resourceGroups"));
        let mut rest = self.segments().skip(if in_group { 5 } else { 3 });
        rest.next().into_iter().chain(rest.step_by(2)).collect::<Vec<_>>().join("/")
    }

    fn first(&self, segments: usize) -> Self {
        self.text
            .match_indices('/')
            .nth(segments)
            .map_or_else(|| self.clone(), |(at, _)| self.cut(at))
    }

    fn cut(&self, at: usize) -> Self {
        Self { text: self.text[..at].into(), key: self.key[..at].into() }
    }
}

impl fmt::Display for Id {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.text)
    }
}

impl PartialEq for Id {
    fn eq(&self, other: &Self) -> bool {
        self.key == other.key
    }
}

impl Eq for Id {}

impl PartialOrd for Id {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for Id {
    fn cmp(&self, other: &Self) -> Ordering {
        self.key.cmp(&other.key)
    }
}
