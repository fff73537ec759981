//! Reads a Service's annotations, and collects what is wrong with them.

use std::collections::{BTreeMap, BTreeSet};

use reconcile::{Labels, Notice};

use super::annotation::{Annotation, LEGACY_SHARED_RULE, PREFIX};
use super::misspelling::meant_by;
use super::value::Value;

/// The most of a user's value that a message repeats.
const QUOTED_CHARACTERS: usize = 120;
/// Each warning is an Event, and the problems share one message.
pub const MOST_REPORTED: usize = 20;

pub struct Reader<'a> {
    /// It reads last applied settings, and not those that the Service has now.
    pub is_of_record: bool,
    annotations: &'a Labels,
    /// The values under misspelt keys that restrict, by the key that was meant. They only ever narrow.
    misspelt: BTreeMap<String, &'a str>,
    guessed: BTreeSet<String>,
    problems: Vec<String>,
    notices: Vec<Notice>,
}

impl<'a> Reader<'a> {
    pub fn new(annotations: &'a Labels) -> Self {
        let (misspelt, guessed, problems, notices) = Default::default();
        let mut reader =
            Self { is_of_record: false, annotations, misspelt, guessed, problems, notices };
        for (key, value) in annotations {
            let Some(meant) = meant_by(key) else { continue };
            let right = format!("{PREFIX}{}", meant.name);
            let hint = if key.starts_with(PREFIX) { &meant.name } else { &right };
            let key = key.escape_debug();
            if !meant.restricts || says_no(value) || annotations.get(&right) == Some(value) {
                let message = format!("{key} is not known and has no effect; did you mean {hint}?");
                reader.warn("UnknownAnnotation", message);
            } else {
                reader.reject(format!(
                    "{key} is not known, and looks like a restriction; did you mean {right}?"
                ));
                reader.guessed.extend(meant.is_guess.then(|| right.clone()));
                reader.misspelt.insert(right, value);
            }
        }
        reader
    }

    pub fn has_legacy_shared_rule(&self) -> bool {
        self.annotations.contains_key(&format!("{PREFIX}{LEGACY_SHARED_RULE}"))
    }

    /// Notes a reason to refuse the Service.
    pub fn reject(&mut self, problem: String) {
        push_new(&mut self.problems, problem);
    }

    pub fn warn(&mut self, reason: &'static str, message: String) {
        push_new(&mut self.notices, Notice { reason, message });
    }

    /// Why the Service is refused, if it is, and what else its owner should hear.
    pub fn finish(self) -> (Option<String>, Vec<Notice>) {
        ((!self.problems.is_empty()).then(|| self.problems.join("; ")), self.notices)
    }

    pub fn into_problems(self) -> Vec<String> {
        self.problems
    }

    pub fn text<T>(&self, annotation: &Annotation<T>) -> Option<&'a str> {
        let key = annotation.key();
        self.annotations.get(&key).map(String::as_str).or_else(|| self.misspelt.get(&key).copied())
    }

    /// Whether a key that only hints at the annotation stands in for it.
    pub fn is_guessed<T>(&self, annotation: &Annotation<T>) -> bool {
        let key = annotation.key();
        self.guessed.contains(&key) && !self.annotations.contains_key(&key)
    }

    /// The value or the default. An invalid value refuses the Service.
    pub fn get<T: Value>(&mut self, annotation: &Annotation<T>) -> Option<T> {
        self.parsed(annotation).unwrap_or_else(|problem| {
            self.reject(problem);
            default(annotation)
        })
    }

    /// The same for annotations where upstream takes an invalid value for `fallback`.
    pub fn get_or_warn<T: Value>(
        &mut self,
        annotation: &Annotation<T>,
        fallback: &str,
    ) -> Option<T> {
        self.parsed(annotation).unwrap_or_else(|problem| {
            self.warn("InvalidAnnotation", format!("{problem}; taken as {fallback}"));
            T::parse(fallback)
        })
    }

    /// The value, without complaint, of an annotation that may not apply to this kind of Service.
    pub fn peek<T: Value>(&self, annotation: &Annotation<T>) -> Option<T> {
        self.parsed(annotation).ok().flatten()
    }

    /// A switch that restricts and cannot be read refuses the Service, and counts as on unless it reads like a no.
    pub fn is_on(&mut self, switch: &Annotation<bool>) -> bool {
        match self.text(switch).map(str::trim).filter(|_| switch.declared.restricts) {
            Some(text) => bool::parse(text).unwrap_or_else(|| {
                self.reject(invalid::<bool>(&switch.key(), text));
                !says_no(text)
            }),
            None => self.get_or_warn(switch, "false") == Some(true),
        }
    }

    /// Whether a switch is on only because its key or its value looks so.
    pub fn is_presumed_on(&mut self, switch: &Annotation<bool>) -> bool {
        let written = self.annotations.get(&switch.key());
        self.is_on(switch) && written.and_then(|text| bool::parse(text.trim())).is_none()
    }

    fn parsed<T: Value>(&self, annotation: &Annotation<T>) -> Result<Option<T>, String> {
        let text = self.text(annotation);
        if let Some(limit) = text.and_then(T::exceeded_limit) {
            return Err(too_long(&annotation.key(), limit));
        }
        match text.map(T::trimmed).filter(|text| !(T::EMPTY_IS_UNSET && text.is_empty())) {
            None => Ok(default(annotation)),
            Some(text) => {
                T::parse(text).map(Some).ok_or_else(|| invalid::<T>(&annotation.key(), text))
            }
        }
    }
}

fn default<T: Value>(annotation: &Annotation<T>) -> Option<T> {
    annotation.declared.default.and_then(T::parse)
}

fn says_no(text: &str) -> bool {
    ["false", "no", "off", "0"].iter().any(|no| text.trim().eq_ignore_ascii_case(no))
}

pub fn invalid<T: Value>(field: &str, text: &str) -> String {
    format!("{field}: {} is not {}", quoted(text), T::describe())
}

pub fn too_long(field: &str, limit: usize) -> String {
    format!("{field}: the list is longer than the limit of {limit} entries")
}

/// A user's text for a message: escaped, and cut if it is long.
pub fn quoted(text: &str) -> String {
    match text.char_indices().nth(QUOTED_CHARACTERS) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}

fn push_new<T: PartialEq>(items: &mut Vec<T>, item: T) {
    if items.len() < MOST_REPORTED && !items.contains(&item) {
        items.push(item);
    }
}
