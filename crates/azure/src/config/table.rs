//! Typed access to one mapping of the file. A key is known by being asked for, so every reader
//! asks for all of its keys, whether or not it will use them.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::time::Duration;

use super::document::{Entry, Node, Scalar, printable};
use super::{ConfigError, Result};
use crate::Name;

/// Of one table. Finding a suggestion for each of a file full of them would take minutes.
const MOST_UNKNOWN_REPORTED: usize = 50;

#[derive(Default)]
pub struct Notes {
    pub warnings: RefCell<Vec<String>>,
    /// The keys asked for, by the path of their table.
    pub known: RefCell<BTreeMap<String, BTreeSet<&'static str>>>,
}

pub struct Table<'a> {
    /// Empty at the top level; otherwise it ends in a dot.
    path: String,
    entries: &'a [Entry],
    notes: &'a Notes,
}

impl<'a> Table<'a> {
    pub fn root(entries: &'a [Entry], notes: &'a Notes) -> Self {
        Self { path: String::new(), entries, notes }
    }

    pub fn error(&self, key: &str, cause: impl Display) -> ConfigError {
        ConfigError::Key { key: format!("{}{key}", self.path), cause: cause.to_string() }
    }

    /// An error for an absent key, which points at a likely misspelling of it.
    pub fn missing(&self, key: &str, cause: &str) -> ConfigError {
        let present = self.entries.iter().map(|entry| entry.key.text.as_str());
        let known = self.known();
        let strangers = present.filter(|found| !contains(&known, found));
        match nearest(key, strangers, 2) {
            Some(typo) => self.error(key, format!("{cause}; is {} a typo?", printable(typo))),
            None => self.error(key, cause),
        }
    }

    pub fn warn(&self, key: &str, message: impl Display) {
        self.notes.warnings.borrow_mut().push(format!("{}{key}: {message}", self.path));
    }

    /// Call it once every known key has been asked for.
    pub fn warn_of_unknown_keys(&self) {
        let known = self.known();
        let present = self.entries.iter().map(|entry| Name::from(entry.key.text.as_str()));
        let unknown: BTreeSet<_> = present.filter(|key| !contains(&known, key)).collect();
        for (position, key) in unknown.iter().enumerate().take(MOST_UNKNOWN_REPORTED + 1) {
            let hint = match position {
                MOST_UNKNOWN_REPORTED => Some(format!("; {} in all", unknown.len())),
                _ => nearest(key, known.iter().copied(), key.len() / 3)
                    .map(|known| format!("; did you mean {known}?")),
            };
            self.warn(&printable(key), format!("unknown key, ignored{}", hint.unwrap_or_default()));
        }
    }

    /// Makes a key known without looking at its value.
    pub fn accept(&self, key: &'static str) {
        self.notes.known.borrow_mut().entry(self.path.clone()).or_default().insert(key);
    }

    /// Text exactly as written. Empty text counts as absent.
    pub fn verbatim(&self, key: &'static str) -> Result<Option<&'a str>> {
        let Some(entry) = self.entry(key)? else { return Ok(None) };
        match &entry.value {
            // YAML leaves text bare, so there `007` is text. Beside a quoted key it is JSON's number.
            Node::Scalar(value) if value.quoted || !entry.key.quoted => {
                Ok(Some(value.text.as_str()).filter(|text| !text.is_empty()))
            }
            other => Err(self.wrong_type(key, "text in quotes", other)),
        }
    }

    pub fn text(&self, key: &'static str) -> Result<Option<&'a str>> {
        Ok(self.verbatim(key)?.map(str::trim).filter(|text| !text.is_empty()))
    }

    /// Text that becomes one segment of a resource ID.
    pub fn name(&self, key: &'static str) -> Result<Option<Name>> {
        self.text(key)?.map(|text| segment(text).map_err(|e| self.error(key, e))).transpose()
    }

    pub fn choice<T: Copy>(&self, key: &'static str, choices: &[(&str, T)]) -> Result<Option<T>> {
        let Some(text) = self.text(key)? else { return Ok(None) };
        match choices.iter().find(|(word, _)| word.eq_ignore_ascii_case(text)) {
            Some((_, value)) => Ok(Some(*value)),
            None => {
                let words = choices.iter().map(|(word, _)| *word).collect::<Vec<_>>().join(", ");
                Err(self.error(key, format!("\"{}\" is not one of {words}", printable(text))))
            }
        }
    }

    pub fn flag(&self, key: &'static str) -> Result<Option<bool>> {
        // Upstream reads YAML 1.1, which has all of these.
        self.bare(key, "true or false", |text| match text.to_ascii_lowercase().as_str() {
            "true" | "yes" | "on" | "y" => Some(true),
            "false" | "no" | "off" | "n" => Some(false),
            _ => None,
        })
    }

    pub fn is_on(&self, key: &'static str) -> Result<bool> {
        Ok(self.flag(key)?.unwrap_or(false))
    }

    /// A flag that may be on only if `allowed`.
    pub fn is_on_given(&self, key: &'static str, allowed: bool, cause: &str) -> Result<bool> {
        match self.is_on(key)? {
            true if !allowed => Err(self.error(key, cause)),
            on => Ok(on),
        }
    }

    /// A positive number. Zero counts as absent.
    pub fn number(&self, key: &'static str) -> Result<Option<f64>> {
        let parse = |text: &str| {
            let octal = matches!(text.as_bytes(), [b'0', b'0'..=b'9', ..]);
            text.parse::<f64>().ok().filter(|number| number.is_finite()).map(|n| (n, octal))
        };
        match self.bare(key, "a number", parse)? {
            None | Some((0.0, _)) => Ok(None),
            Some((_, true)) => Err(self.error(key, "a leading zero could mean octal; remove it")),
            Some((number, _)) if number < 0.0 => Err(self.error(key, "must not be negative")),
            Some((number, _)) => Ok(Some(number)),
        }
    }

    /// A positive whole number. Zero counts as absent.
    pub fn count(&self, key: &'static str) -> Result<Option<u32>> {
        match self.number(key)? {
            Some(number) if number.fract() != 0.0 => Err(self.error(key, "must be a whole number")),
            Some(number) if number > f64::from(u32::MAX) => Err(self.error(key, "is too large")),
            number => Ok(number.map(|number| number as u32)),
        }
    }

    pub fn seconds(&self, key: &'static str) -> Result<Option<Duration>> {
        Ok(self.count(key)?.map(|seconds| Duration::from_secs(seconds.into())))
    }

    pub fn table(&self, key: &'static str) -> Result<Option<Self>> {
        self.entry(key)?.map(|entry| self.nested(key, &entry.value)).transpose()
    }

    /// A mapping that is passed on as it is.
    pub fn object(&self, key: &'static str) -> Result<Option<serde_json::Value>> {
        match self.entry(key)?.map(|entry| &entry.value) {
            None => Ok(None),
            Some(map @ Node::Map(_)) => Ok(Some(map.to_json())),
            Some(other) => Err(self.wrong_type(key, "an object", other)),
        }
    }

    pub fn tables(&self, key: &'static str) -> Result<Vec<Self>> {
        let items = self.list(key)?.iter().enumerate();
        items.map(|(at, item)| self.nested(&format!("{key}[{at}]"), item)).collect()
    }

    pub fn texts(&self, key: &'static str) -> Result<Vec<&'a str>> {
        let items = self.list(key)?.iter().enumerate();
        items.map(|(at, item)| self.spelling(&format!("{key}[{at}]"), item)).collect()
    }

    /// A mapping whose keys are the user's own, such as tags. `identify` says which are the same.
    pub fn pairs<K: Ord>(
        &self,
        key: &'static str,
        identify: impl Fn(&str) -> K,
    ) -> Result<BTreeMap<K, &'a str>> {
        let mut pairs = BTreeMap::new();
        let Some(table) = self.table(key)? else { return Ok(pairs) };
        for entry in table.entries {
            let key = printable(&entry.key.text);
            let value = table.spelling(&key, &entry.value)?;
            if pairs.insert(identify(&entry.key.text), value).is_some_and(|old| old != value) {
                return Err(table.error(&key, REPEATED));
            }
        }
        Ok(pairs)
    }

    fn entry(&self, key: &'static str) -> Result<Option<&'a Entry>> {
        self.accept(key);
        let mut found = (self.entries.iter())
            .filter(|entry| entry.key.text.eq_ignore_ascii_case(key) && entry.value != Node::Null);
        let Some(first) = found.next() else { return Ok(None) };
        match found.find(|other| other.value != first.value) {
            Some(other) => {
                let (first, other) = (&first.key.text, &other.key.text);
                Err(self.error(key, format!("{REPEATED} (as {first} and {other})")))
            }
            None => Ok(Some(first)),
        }
    }

    fn bare<T>(
        &self,
        key: &'static str,
        wanted: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<T>> {
        let Some(Entry { value, .. }) = self.entry(key)? else { return Ok(None) };
        let parsed = match value {
            Node::Scalar(Scalar { text, quoted: false }) => parse(text),
            _ => None,
        };
        parsed.map(Some).ok_or_else(|| self.wrong_type(key, wanted, value))
    }

    fn list(&self, key: &'static str) -> Result<&'a [Node]> {
        match self.entry(key)?.map(|entry| &entry.value) {
            None => Ok(&[]),
            Some(Node::List(items)) => Ok(items),
            Some(other) => Err(self.wrong_type(key, "a list", other)),
        }
    }

    fn nested(&self, key: &str, node: &'a Node) -> Result<Self> {
        let Node::Map(entries) = node else { return Err(self.wrong_type(key, "an object", node)) };
        Ok(Self { path: format!("{}{key}.", self.path), entries, notes: self.notes })
    }

    fn spelling(&self, key: &str, node: &'a Node) -> Result<&'a str> {
        match node {
            Node::Null => Ok(""),
            Node::Scalar(scalar) => Ok(&scalar.text),
            other => Err(self.wrong_type(key, "text", other)),
        }
    }

    fn wrong_type(&self, key: &str, wanted: &str, found: &Node) -> ConfigError {
        let found = match found {
            Node::Null => "null",
            Node::Scalar(Scalar { quoted: true, .. }) => "text in quotes",
            Node::Scalar(Scalar { text, .. }) if text.parse().is_ok_and(f64::is_finite) => {
                "a number"
            }
            Node::Scalar(Scalar { text, .. }) if text.parse::<bool>().is_ok() => "true or false",
            Node::Scalar(_) => "bare text",
            Node::List(_) => "a list",
            Node::Map(_) => "an object",
        };
        self.error(key, format!("expected {wanted}, found {found}"))
    }

    fn known(&self) -> BTreeSet<&'static str> {
        self.notes.known.borrow().get(&self.path).cloned().unwrap_or_default()
    }
}

const REPEATED: &str = "given twice with different values";

pub fn segment(text: &str) -> std::result::Result<Name, &'static str> {
    if text.contains('/') {
        Err("must be a name, not a resource ID or a path")
    } else if text.contains(char::is_control) {
        Err("must not hold a tab, a line break or another control character")
    } else if matches!(text, "." | "..") {
        Err("is not a valid name")
    } else {
        Ok(text.into())
    }
}

fn contains(keys: &BTreeSet<&str>, key: &str) -> bool {
    keys.iter().any(|known| known.eq_ignore_ascii_case(key))
}

fn nearest<'k>(key: &str, others: impl Iterator<Item = &'k str>, edits: usize) -> Option<&'k str> {
    let key = key.to_ascii_lowercase();
    others
        .filter(|other| other.len().abs_diff(key.len()) <= edits)
        .map(|other| (strsim::osa_distance(&key, &other.to_ascii_lowercase()), other))
        .filter(|(distance, _)| *distance <= edits)
        .min()
        .map(|(_, other)| other)
}
