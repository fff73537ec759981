//! Kubernetes label selectors, as plain data.

use std::collections::{BTreeMap, BTreeSet};

use super::Result;
use super::table::Table;

/// All requirements must hold, so an empty selector matches everything.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LabelSelector {
    pub requirements: Vec<Requirement>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Requirement {
    pub key: String,
    pub operator: Operator,
    pub values: BTreeSet<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
}

impl LabelSelector {
    pub fn is_empty(&self) -> bool {
        self.requirements.is_empty()
    }

    pub fn matches(&self, labels: &BTreeMap<String, String>) -> bool {
        self.requirements.iter().all(|Requirement { key, operator, values }| {
            let value = labels.get(key);
            let listed = value.is_some_and(|value| values.contains(value));
            match operator {
                Operator::In => listed,
                Operator::NotIn => !listed,
                Operator::Exists => value.is_some(),
                Operator::DoesNotExist => value.is_none(),
            }
        })
    }

    pub(super) fn read(parent: &Table<'_>, key: &'static str) -> Result<Option<Self>> {
        let Some(table) = parent.table(key)? else { return Ok(None) };
        let mut requirements = Vec::new();
        for (key, value) in table.pairs("matchLabels", str::to_owned)? {
            let label = Requirement::new(&key, Operator::In, &[value]);
            requirements.push(label.map_err(|cause| table.error("matchLabels", cause))?);
        }
        for expression in table.tables("matchExpressions")? {
            requirements.push(Requirement::read(&expression)?);
        }
        table.warn_of_unknown_keys();
        Ok(Some(Self { requirements }))
    }
}

impl Requirement {
    fn new(key: &str, operator: Operator, values: &[&str]) -> std::result::Result<Self, String> {
        if !is_label_key(key) {
            return Err(format!("{key:?} is not a valid label key"));
        }
        if let Some(value) = values.iter().find(|value| !value.is_empty() && !is_label(value)) {
            return Err(format!("{value:?} is not a valid label value"));
        }
        let values = values.iter().map(|value| (*value).to_owned()).collect();
        Ok(Self { key: key.to_owned(), operator, values })
    }

    fn read(table: &Table<'_>) -> Result<Self> {
        use Operator::*;
        let operators =
            [("In", In), ("NotIn", NotIn), ("Exists", Exists), ("DoesNotExist", DoesNotExist)];
        let required = |key| table.missing(key, "is required");
        let key = table.text("key")?.ok_or_else(|| required("key"))?;
        let operator = table.choice("operator", &operators)?.ok_or_else(|| required("operator"))?;
        let values = table.texts("values")?;
        table.warn_of_unknown_keys();
        match (operator, values.is_empty()) {
            (In | NotIn, true) => Err(table.missing("values", "is required for In and NotIn")),
            (Exists | DoesNotExist, false) => {
                Err(table.error("values", "must be empty for Exists and DoesNotExist"))
            }
            _ => Self::new(key, operator, &values).map_err(|cause| {
                table.error(if is_label_key(key) { "values" } else { "key" }, cause)
            }),
        }
    }
}

fn is_label_key(key: &str) -> bool {
    let Some((domain, name)) = key.split_once('/') else { return is_label(key) };
    let is_dns = |part| is_word(part, "-") && part == part.to_ascii_lowercase();
    domain.len() <= 253 && domain.split('.').all(is_dns) && is_label(name)
}

fn is_label(text: &str) -> bool {
    text.len() <= 63 && is_word(text, "-_.")
}

/// Letters and digits, with `inner` characters allowed between them.
fn is_word(text: &str, inner: &str) -> bool {
    let alphanumeric = |c: char| c.is_ascii_alphanumeric();
    text.starts_with(alphanumeric)
        && text.ends_with(alphanumeric)
        && text.chars().all(|c| alphanumeric(c) || inner.contains(c))
}
