use std::cmp::Ordering;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::Deref;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// The bytes that are compared in one step. Most of an ID is the same in all, and needs no folding.
const STRIDE: usize = 16;

/// Text that Azure matches without case: a name or an enum value. It keeps its spelling.
#[derive(Clone, Default)]
pub struct Name(Arc<str>);

impl Name {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn has_prefix(&self, prefix: &str) -> bool {
        self.0.get(..prefix.len()).is_some_and(|start| is_same(start, prefix))
    }

    pub fn without_suffix(&self, suffix: &str) -> Option<&str> {
        let (start, end) = self.0.split_at_checked(self.0.len().checked_sub(suffix.len())?)?;
        end.eq_ignore_ascii_case(suffix).then_some(start)
    }
}

#[inline]
fn is_same(ours: &str, theirs: &str) -> bool {
    ours.len() == theirs.len() && (ours == theirs || is_same_folded(ours, theirs))
}

/// From the end, where IDs differ.
fn is_same_folded(ours: &str, theirs: &str) -> bool {
    let ((our_start, ours), (their_start, theirs)) =
        (ours.as_bytes().as_rchunks::<STRIDE>(), theirs.as_bytes().as_rchunks::<STRIDE>());
    ours.iter().zip(theirs).rev().all(|(a, b)| a == b || folded(a) == folded(b))
        && our_start.eq_ignore_ascii_case(their_start)
}

fn folded(bytes: &[u8; STRIDE]) -> [u8; STRIDE] {
    let mut folded = *bytes;
    folded.make_ascii_lowercase();
    folded
}

impl From<&str> for Name {
    fn from(text: &str) -> Self {
        Self(text.into())
    }
}

impl From<String> for Name {
    fn from(text: String) -> Self {
        Self(text.into())
    }
}

impl Deref for Name {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl PartialEq for Name {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || is_same(self, other)
    }
}

impl Eq for Name {}

impl PartialEq<str> for Name {
    fn eq(&self, other: &str) -> bool {
        is_same(self, other)
    }
}

impl PartialEq<&str> for Name {
    fn eq(&self, other: &&str) -> bool {
        is_same(self, other)
    }
}

impl Ord for Name {
    fn cmp(&self, other: &Self) -> Ordering {
        let (ours, theirs) = (self.0.as_bytes(), other.0.as_bytes());
        let strides = ours.as_chunks::<STRIDE>().0.iter().zip(theirs.as_chunks::<STRIDE>().0);
        let same = strides.take_while(|(a, b)| a == b).count() * STRIDE;
        let ours = ours[same..].iter().map(u8::to_ascii_lowercase);
        ours.cmp(theirs[same..].iter().map(u8::to_ascii_lowercase))
    }
}

impl PartialOrd for Name {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Hash for Name {
    fn hash<H: Hasher>(&self, state: &mut H) {
        let (strides, end) = self.0.as_bytes().as_chunks::<STRIDE>();
        strides.iter().for_each(|stride| state.write(&folded(stride)));
        // No text has this byte, so it also marks the end.
        let mut last = [0xff; STRIDE];
        last[..end.len()].copy_from_slice(end);
        state.write(&folded(&last));
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Debug for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl Serialize for Name {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.0)
    }
}

impl<'de> Deserialize<'de> for Name {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer).map(Self::from)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeSet, HashSet};

    use super::*;

    #[test]
    fn case_is_ignored_and_spelling_kept() {
        let names =
            ["a-long-shared-prefix-Web", "a-long-shared-prefix-WEB", "A-long-shared-prefix-db"];
        let names = names.map(Name::from);
        assert_eq!(names.iter().collect::<HashSet<_>>().len(), 2);
        assert_eq!(names.iter().collect::<BTreeSet<_>>().len(), 2);
        assert!(names[2] < names[0]);
        assert_eq!(names[1].as_str(), "a-long-shared-prefix-WEB");
    }

    #[test]
    fn a_difference_counts_at_every_place_and_length_and_case_at_none() {
        for length in 1..3 * STRIDE {
            let plain = Name::from("a".repeat(length));
            assert_ne!(plain, Name::from("a".repeat(length + STRIDE)));
            for at in 0..length {
                let with =
                    |letter| Name::from(format!("{}{letter}{}", &plain[..at], &plain[at + 1..]));
                assert!(plain == with('A') && plain.cmp(&with('A')).is_eq());
                assert!(plain != with('B') && plain < with('B'));
                assert_eq!(HashSet::from([plain.clone(), with('A'), with('b')]).len(), 2);
            }
        }
    }

    #[test]
    fn affixes_never_split_a_character() {
        assert!(!Name::from("é").has_prefix("a"));
        assert_eq!(Name::from("é").without_suffix("a"), None);
        assert_eq!(Name::from("lb-Internal").without_suffix("-internal"), Some("lb"));
    }
}
