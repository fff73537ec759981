//! Reads a Service's annotations, and collects what is wrong with them.

use std::cell::RefCell;

use super::Notice;
use super::annotation::{self, Annotation, LEGACY_SHARED_RULE, PORT, PREFIX};
use super::value::Value;
use crate::Labels;

/// The most of a user's value that a message repeats.
const QUOTED_CHARACTERS: usize = 120;
/// Each warning is an Event, and finding its suggestion takes time.
const MOST_UNKNOWN_REPORTED: usize = 20;

pub(super) struct Reader<'a> {
    annotations: &'a Labels,
    problems: RefCell<Vec<String>>,
    notices: RefCell<Vec<Notice>>,
}

/// One annotation of one Service.
pub(super) struct Entry<'a, T> {
    reader: &'a Reader<'a>,
    annotation: &'a Annotation<T>,
    pub key: String,
}

impl<'a> Reader<'a> {
    pub fn new(annotations: &'a Labels) -> Self {
        let reader =
            Self { annotations, problems: RefCell::default(), notices: RefCell::default() };
        let names = annotations.keys().filter_map(|key| key.strip_prefix(PREFIX));
        let unknown = names.filter_map(|name| Some((name, nearest_if_unknown(name)?)));
        for (name, nearest) in unknown.take(MOST_UNKNOWN_REPORTED) {
            let message =
                format!("{PREFIX}{name} is not known and has no effect; did you mean {nearest}?");
            reader.warn("UnknownAnnotation", message);
        }
        reader
    }

    pub fn at<T>(&'a self, annotation: &'a Annotation<T>) -> Entry<'a, T> {
        Entry { reader: self, annotation, key: annotation.key() }
    }

    pub fn at_port<T>(&'a self, annotation: &'a Annotation<T>, port: u16) -> Entry<'a, T> {
        Entry { reader: self, annotation, key: annotation.key().replace(PORT, &port.to_string()) }
    }

    pub fn has_legacy_shared_rule(&self) -> bool {
        self.annotations.contains_key(&format!("{PREFIX}{LEGACY_SHARED_RULE}"))
    }

    /// Notes a reason to refuse the Service.
    pub fn reject(&self, problem: String) {
        push_new(&mut self.problems.borrow_mut(), problem);
    }

    pub fn warn(&self, reason: &'static str, message: String) {
        push_new(&mut self.notices.borrow_mut(), Notice { reason, message });
    }

    pub fn finish(self) -> (Vec<String>, Vec<Notice>) {
        (self.problems.into_inner(), self.notices.into_inner())
    }
}

impl<T: Value> Entry<'_, T> {
    pub fn text(&self) -> Option<&str> {
        self.reader.annotations.get(&self.key).map(String::as_str)
    }

    /// The value or the default. An invalid value refuses the Service.
    pub fn get(&self) -> Option<T> {
        self.parsed().unwrap_or_else(|problem| {
            self.reader.reject(problem);
            self.default()
        })
    }

    /// The same for annotations where upstream takes an invalid value for `fallback`.
    pub fn get_or_warn(&self, fallback: T, taken_as: &str) -> Option<T> {
        self.parsed().unwrap_or_else(|problem| {
            self.reader.warn("InvalidAnnotation", format!("{problem}; taken as {taken_as}"));
            Some(fallback)
        })
    }

    /// The value, without complaint: for traces that an annotation may have left while it applied.
    pub fn peek(&self) -> Option<T> {
        self.parsed().ok().flatten()
    }

    pub fn exceeded_limit(&self) -> Option<usize> {
        self.text().and_then(T::exceeded_limit)
    }

    fn parsed(&self) -> Result<Option<T>, String> {
        if let Some(limit) = self.exceeded_limit() {
            return Err(too_long(&self.key, limit));
        }
        match self.text().map(str::trim).filter(|text| !(T::EMPTY_IS_UNSET && text.is_empty())) {
            None => Ok(self.default()),
            Some(text) => match T::parse(text) {
                Some(value) => Ok(Some(value)),
                None => Err(format!("{}: {} is not {}", self.key, quoted(text), T::describe())),
            },
        }
    }

    fn default(&self) -> Option<T> {
        self.annotation.declared.default.and_then(T::parse)
    }
}

impl Entry<'_, bool> {
    pub fn is_on(&self) -> bool {
        self.get_or_warn(false, "false") == Some(true)
    }
}

pub(super) fn too_long(field: &str, limit: usize) -> String {
    format!("{field}: the list is longer than the limit of {limit} entries")
}

/// A user's text for a message: escaped, and cut if it is long.
pub(super) fn quoted(text: &str) -> String {
    match text.char_indices().nth(QUOTED_CHARACTERS) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}

fn push_new<T: PartialEq>(items: &mut Vec<T>, item: T) {
    if !items.contains(&item) {
        items.push(item);
    }
}

/// The known name most like `name`, if that looks like one of ours and is not.
fn nearest_if_unknown(name: &str) -> Option<String> {
    let port = name.strip_prefix("port_").map(|rest| rest.split('_').next().unwrap_or_default());
    if (port.is_none() && !name.starts_with("azure-")) || name == LEGACY_SHARED_RULE {
        return None;
    }
    let port = port.filter(|port| port.parse::<u16>().is_ok()).unwrap_or(PORT);
    let known = || annotation::all().map(|declared| declared.name.replace(PORT, port));
    if known().any(|known| known == name) {
        return None;
    }
    known().min_by_key(|known| strsim::levenshtein(name, known))
}
