//! Reading the parameters of a class: keys without case, and every refusal naming its key.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::ops::RangeInclusive;

use azure::model::{Tags, tag_value};
use azure::{Config, Name, ResourceGroup};

use super::{Refusal, Result};

pub type Parameters = BTreeMap<String, String>;

const MOST_TAGS: usize = 50;
const LONGEST_TAG_KEY: usize = 512;
const LONGEST_TAG_VALUE: usize = 256;

pub struct Reader<'a> {
    given: &'a Parameters,
    asked: BTreeSet<Name>,
}

impl<'a> Reader<'a> {
    pub fn new(given: &'a Parameters) -> Self {
        Self { given, asked: BTreeSet::new() }
    }

    /// A refusal that spells the key as the user did.
    pub fn refuse(&self, key: &str, cause: impl Display) -> Refusal {
        let spelled = self.given.keys().find(|given| given.eq_ignore_ascii_case(key));
        let key = spelled.map_or(key, String::as_str).to_owned();
        Refusal::Parameter { key, cause: cause.to_string() }
    }

    /// An empty value counts as none.
    pub fn text(&mut self, key: &str) -> Result<Option<&'a str>> {
        self.asked.insert(key.into());
        let given = self
            .given
            .iter()
            .filter(|(it, value)| it.eq_ignore_ascii_case(key) && !value.is_empty());
        let mut values = given.map(|(_, value)| value.as_str());
        let first = values.next();
        if values.any(|other| Some(other) != first) {
            return Err(self.refuse(key, "is given twice, with different values"));
        }
        Ok(first)
    }

    /// The keys that begin with `prefix`, without it.
    pub fn family(&mut self, prefix: &str) -> Vec<&'a str> {
        let keys = self.given.keys().filter(|key| Name::from(key.as_str()).has_prefix(prefix));
        let keys: Vec<_> = keys.collect();
        self.asked.extend(keys.iter().map(|key| Name::from(key.as_str())));
        keys.into_iter().filter_map(|key| key.get(prefix.len()..)).collect()
    }

    pub fn choice(&mut self, key: &str, words: &[&'static str]) -> Result<Option<&'static str>> {
        self.word(key, words, |word, text| word == text)
    }

    pub fn choice_in_any_case(
        &mut self,
        key: &str,
        words: &[&'static str],
    ) -> Result<Option<&'static str>> {
        self.word(key, words, str::eq_ignore_ascii_case)
    }

    fn word(
        &mut self,
        key: &str,
        words: &[&'static str],
        matches: fn(&str, &str) -> bool,
    ) -> Result<Option<&'static str>> {
        let Some(text) = self.text(key)? else { return Ok(None) };
        match words.iter().find(|word| matches(word, text)) {
            Some(word) => Ok(Some(word)),
            None => Err(self.refuse(key, format!("{text:?} is not one of {}", words.join(", ")))),
        }
    }

    pub fn number(&mut self, key: &str, range: RangeInclusive<u32>) -> Result<Option<u32>> {
        let Some(text) = self.text(key)? else { return Ok(None) };
        match text.parse().ok().filter(|number| range.contains(number)) {
            Some(number) => Ok(Some(number)),
            None => {
                let (least, most) = range.into_inner();
                Err(self.refuse(key, format!("{text:?} is not a number from {least} to {most}")))
            }
        }
    }

    /// Any value but `true` is off.
    pub fn is_true(&mut self, key: &str) -> Result<bool> {
        Ok(self.text(key)?.is_some_and(|text| text.eq_ignore_ascii_case("true")))
    }

    /// In lower case and without spaces.
    pub fn location(&mut self) -> Result<Option<Name>> {
        let Some(text) = self.text("location")? else { return Ok(None) };
        let location = text.to_lowercase().replace(' ', "");
        if location.is_empty() || !location.chars().all(|c| c.is_ascii_alphanumeric()) {
            return Err(self.refuse("location", format!("{text:?} is not the name of a region")));
        }
        Ok(Some(location.into()))
    }

    /// `subscriptionID` and `resourceGroup`. Each becomes one segment of a path.
    pub fn group(&mut self, config: &Config, default_name: &Name) -> Result<ResourceGroup> {
        let mut segment = |key, default: &Name| match self.text(key)? {
            None => Ok(default.clone()),
            Some(text) if is_segment(text) => Ok(Name::from(text)),
            Some(text) => Err(self.refuse(key, format!("{text:?} is not a valid name"))),
        };
        Ok(ResourceGroup {
            subscription: segment("subscriptionID", &config.group.subscription)?,
            name: segment("resourceGroup", default_name)?,
        })
    }

    pub fn network_access_policy(&mut self) -> Result<Option<&'static str>> {
        self.choice("networkAccessPolicy", &["AllowAll", "AllowPrivate", "DenyAll"])
    }

    pub fn public_network_access(&mut self) -> Result<Option<&'static str>> {
        self.choice("publicNetworkAccess", &["Enabled", "Disabled"])
    }

    /// Lays `tags` over `own`.
    pub fn tags(&mut self, mut own: Tags, expand: impl Fn(&str) -> String) -> Result<Tags> {
        let delimiter = self.text("tagValueDelimiter")?.unwrap_or(",");
        for pair in self.text("tags")?.into_iter().flat_map(|list| list.split(delimiter)) {
            let refuse = |cause: &str| self.refuse("tags", format!("{pair:?} {cause}"));
            let (key, value) = pair.split_once('=').ok_or_else(|| refuse("is not key=value"))?;
            let (key, value) = (key.trim(), expand(tag_value(value)));
            if key.is_empty() || key.contains(['<', '>', '%', '&', '?', '\\', '/']) {
                return Err(refuse("needs a key without any of <>%&?\\/"));
            }
            if key.chars().count() > LONGEST_TAG_KEY || value.chars().count() > LONGEST_TAG_VALUE {
                return Err(refuse("is too long"));
            }
            own.insert(key.into(), value);
        }
        if own.len() > MOST_TAGS {
            return Err(
                self.refuse("tags", format!("with the driver's own, more than {MOST_TAGS}"))
            );
        }
        Ok(own)
    }

    /// Refuses the first key that nothing has asked for.
    pub fn finish(&self) -> Result<()> {
        match self.given.keys().find(|key| !self.asked.contains(&Name::from(key.as_str()))) {
            Some(key) => Err(self.refuse(key, "is not known")),
            None => Ok(()),
        }
    }
}

fn is_segment(text: &str) -> bool {
    text.chars().count() <= 90
        && !text.ends_with('.')
        && text.chars().all(|c| c.is_alphanumeric() || "_-.()".contains(c))
}
