//! A resource's tags.

use std::collections::{BTreeMap, btree_map};
use std::ops::{Deref, DerefMut};

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;

use crate::Name;

/// The tags that have text. One with another value, such as null, reads as absent and goes back as
/// it came, unless text is set for its key.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tags {
    texts: BTreeMap<Name, String>,
    others: BTreeMap<Name, Value>,
}

impl Tags {
    pub fn new() -> Self {
        Self::default()
    }

    /// The tags that a resource should have, or `None` if it has them. Values match without case.
    ///
    /// Other tags stay unless `keep` lists prefixes, in which case only those with one do.
    pub fn merged(
        current: &Option<Self>,
        wanted: &BTreeMap<Name, String>,
        keep: &[Name],
    ) -> Option<Self> {
        let stays = |key: &Name| {
            keep.is_empty() || wanted.contains_key(key) || keep.iter().any(|it| key.has_prefix(it))
        };
        let is_missing = |(key, value): &(&Name, &String)| {
            let present = current.as_ref().and_then(|tags| tags.get(*key));
            !present.is_some_and(|present| present.eq_ignore_ascii_case(value))
        };
        let missing: Vec<_> = wanted.iter().filter(is_missing).collect();
        if missing.is_empty() && current.iter().flatten().all(|(key, _)| stays(key)) {
            return None;
        }
        let mut tags = current.clone().unwrap_or_default();
        tags.retain(|key, _| stays(key));
        tags.extend(missing.into_iter().map(|(key, value)| (key.clone(), value.clone())));
        Some(tags)
    }
}

/// A tag's value as a user wrote it, without the spaces around it.
///
/// Azure refuses the value `null`, and spaces are how people get that word through, so those stay.
pub fn tag_value(written: &str) -> &str {
    if written.trim().eq_ignore_ascii_case("null") { written } else { written.trim() }
}

impl Deref for Tags {
    type Target = BTreeMap<Name, String>;

    fn deref(&self) -> &Self::Target {
        &self.texts
    }
}

impl DerefMut for Tags {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.texts
    }
}

impl<T: Into<BTreeMap<Name, String>>> From<T> for Tags {
    fn from(texts: T) -> Self {
        Self { texts: texts.into(), others: BTreeMap::new() }
    }
}

impl FromIterator<(Name, String)> for Tags {
    fn from_iter<I: IntoIterator<Item = (Name, String)>>(texts: I) -> Self {
        BTreeMap::from_iter(texts).into()
    }
}

impl<'a> IntoIterator for &'a Tags {
    type Item = (&'a Name, &'a String);
    type IntoIter = btree_map::Iter<'a, Name, String>;

    fn into_iter(self) -> Self::IntoIter {
        self.texts.iter()
    }
}

impl Serialize for Tags {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let texts = self.texts.iter().map(|(key, text)| (key, Value::from(text.as_str())));
        let others = self.others.iter().filter(|(key, _)| !self.texts.contains_key(*key));
        serializer.collect_map(texts.chain(others.map(|(key, value)| (key, value.clone()))))
    }
}

impl<'de> Deserialize<'de> for Tags {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut tags = Self::new();
        for (key, value) in BTreeMap::<Name, Value>::deserialize(deserializer)? {
            match value {
                Value::String(text) => drop(tags.texts.insert(key, text)),
                other => drop(tags.others.insert(key, other)),
            }
        }
        Ok(tags)
    }
}
