//! Counts and lists in sentences.

use std::fmt::Display;

const MOST_NAMED: usize = 4;

pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// The first few, and how many more there are.
pub fn some_of(items: impl IntoIterator<Item = impl Display>) -> String {
    first_of(MOST_NAMED, items)
}

pub fn first_of(most: usize, items: impl IntoIterator<Item = impl Display>) -> String {
    let mut items = items.into_iter();
    let named: Vec<_> = items.by_ref().take(most).map(|item| item.to_string()).collect();
    match items.count() {
        0 => named.join(", "),
        more => format!("{} and {more} more", named.join(", ")),
    }
}
