//! `tags`, `tagsMap` and `systemTags`, read as upstream reads them so that a takeover changes no tag.

use std::collections::BTreeMap;

use super::Result;
use super::table::Table;
use crate::Name;
use crate::model::tag_value;

pub(super) fn merged(file: &Table<'_>) -> Result<BTreeMap<Name, String>> {
    let mut tags = BTreeMap::new();
    let list = file.verbatim("tags")?.unwrap_or_default();
    for pair in list.split(',').filter(|pair| !pair.trim().is_empty()) {
        match pair.split_once('=') {
            Some((key, value)) if !key.trim().is_empty() && !value.contains('=') => {
                if set(&mut tags, key.trim().into(), value) {
                    file.warn(
                        "tags",
                        format!("{:?} is given twice; the last one wins", key.trim()),
                    );
                }
            }
            _ => file.warn("tags", format!("{pair:?} is not of the form key=value; skipped")),
        }
    }
    for (key, value) in file.pairs("tagsMap", |key| Name::from(key.trim()))? {
        if key.is_empty() {
            file.warn("tagsMap", "a tag without a key is skipped");
        } else {
            set(&mut tags, key, value);
        }
    }
    Ok(tags)
}

/// Whether it replaced a tag. The new key's spelling wins too.
fn set(tags: &mut BTreeMap<Name, String>, key: Name, value: &str) -> bool {
    let replaced = tags.remove(&key).is_some();
    tags.insert(key, tag_value(value).to_owned());
    replaced
}

pub(super) fn system(file: &Table<'_>) -> Result<Vec<Name>> {
    let Some(list) = file.text("systemTags")? else { return Ok(Vec::new()) };
    let prefixes: Vec<Name> = list.split(',').map(|prefix| prefix.trim().into()).collect();
    // Dropping the empty prefix would start to remove tags that upstream kept.
    if prefixes.iter().any(|prefix| prefix.is_empty()) {
        file.warn("systemTags", "an empty entry matches every tag, so none is ever removed");
    }
    Ok(prefixes)
}
