//! JSON access that cannot panic, whatever shape a client sent.

use serde_json::{Map, Value, json};

use crate::id::Id;

pub trait Json {
    /// The string, or an empty one.
    fn text(&self) -> &str;
    /// Whether this is the given word, in any case.
    fn is(&self, word: &str) -> bool;
    /// The array's items, or none.
    fn items(&self) -> &[Value];
    /// A field of `properties`.
    fn prop(&self, key: &str) -> &Value;
    /// The `id` of a resource or a reference.
    fn id(&self) -> Option<Id>;
    /// The IDs of one reference, or of a list of them.
    fn ids(&self) -> Vec<Id>;
    /// The array's item with this `name`.
    fn named(&self, name: &str) -> Option<&Value>;
    /// The items of the array at a path, or none.
    fn items_at(&mut self, path: &[&str]) -> &mut [Value];
    /// A field to write to. It is created if missing, and `self` becomes an object if it is not one.
    fn slot(&mut self, key: &str) -> &mut Value;
    fn props(&mut self) -> &mut Value;
    fn set(&mut self, key: &str, value: impl Into<Value>);
    fn unset(&mut self, key: &str) -> Option<Value>;
    /// Adds the fields of `defaults` that are missing, at any depth.
    fn fill(&mut self, defaults: &Value);
    /// Overlays `changes`: objects merge, and anything else replaces.
    fn merge(&mut self, changes: Value);
    fn drop_nulls(&mut self);
    /// Makes these fields what they are in `source`, absent ones included.
    fn copy_from(&mut self, source: &Value, keys: &[&str]);
    /// Cuts the objects embedded in these fields down to `{id}`.
    fn shrink(&mut self, keys: &[&str]);
}

impl Json for Value {
    fn text(&self) -> &str {
        self.as_str().unwrap_or_default()
    }

    fn is(&self, word: &str) -> bool {
        self.text().eq_ignore_ascii_case(word)
    }

    fn items(&self) -> &[Value] {
        self.as_array().map_or(&[], Vec::as_slice)
    }

    fn prop(&self, key: &str) -> &Value {
        &self["properties"][key]
    }

    fn id(&self) -> Option<Id> {
        self["id"].as_str().map(Id::new)
    }

    fn ids(&self) -> Vec<Id> {
        match self {
            Value::Array(items) => items.iter().filter_map(Json::id).collect(),
            one => one.id().into_iter().collect(),
        }
    }

    fn named(&self, name: &str) -> Option<&Value> {
        self.items().iter().find(|item| item["name"].is(name))
    }

    fn items_at(&mut self, path: &[&str]) -> &mut [Value] {
        let found = path.iter().try_fold(self, |value, key| value.get_mut(key));
        found.and_then(Value::as_array_mut).map_or(&mut [], Vec::as_mut_slice)
    }

    fn slot(&mut self, key: &str) -> &mut Value {
        if !self.is_object() {
            *self = Value::Object(Map::new());
        }
        &mut self[key]
    }

    fn props(&mut self) -> &mut Value {
        let properties = self.slot("properties");
        if !properties.is_object() {
            *properties = Value::Object(Map::new());
        }
        properties
    }

    fn set(&mut self, key: &str, value: impl Into<Value>) {
        *self.slot(key) = value.into();
    }

    fn unset(&mut self, key: &str) -> Option<Value> {
        self.as_object_mut()?.remove(key)
    }

    fn fill(&mut self, defaults: &Value) {
        if self.is_null() {
            *self = defaults.clone();
        } else if let (true, Value::Object(defaults)) = (self.is_object(), defaults) {
            defaults.iter().for_each(|(key, default)| self.slot(key).fill(default));
        }
    }

    fn merge(&mut self, changes: Value) {
        match changes {
            Value::Object(changes) if self.is_object() => {
                changes.into_iter().for_each(|(key, change)| self.slot(&key).merge(change));
            }
            changes => *self = changes,
        }
    }

    fn drop_nulls(&mut self) {
        match self {
            Value::Object(fields) => fields.retain(|_, value| {
                value.drop_nulls();
                !value.is_null()
            }),
            Value::Array(items) => items.iter_mut().for_each(Json::drop_nulls),
            _ => {}
        }
    }

    fn copy_from(&mut self, source: &Value, keys: &[&str]) {
        for key in keys {
            match source.get(key) {
                Some(value) => self.set(key, value.clone()),
                None => drop(self.unset(key)),
            }
        }
    }

    fn shrink(&mut self, keys: &[&str]) {
        let shrink = |embedded: &mut Value| *embedded = json!({"id": embedded["id"].text()});
        for key in keys {
            match self.get_mut(key) {
                Some(Value::Array(items)) => items.iter_mut().for_each(shrink),
                Some(one) => shrink(one),
                None => {}
            }
        }
    }
}

pub fn reference(id: &Id) -> Value {
    json!({"id": id.as_str()})
}
