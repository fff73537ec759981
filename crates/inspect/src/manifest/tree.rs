//! A document that remembers its lines, so that a fault can be pointed at.

use std::collections::BTreeMap;
use std::fmt;

use serde::Deserialize;
use serde::de::{DeserializeOwned, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::Value;
use serde_path_to_error::Segment;
use serde_saphyr::Spanned;

use super::is_passed_over;
use super::limits::TooLarge;

/// The bytes that a long message keeps at each end.
const KEPT_OF_CAUSE: usize = 500;

pub struct Tree {
    line: u64,
    node: Node,
}

enum Node {
    Leaf(Value),
    List(Box<[Tree]>),
    /// Without nulls, which templates leave behind and Kubernetes takes for unset.
    /// It is sorted by key, since a small `BTreeMap` takes many times the memory.
    Map(Box<[(String, Tree)]>),
}

pub struct Fault {
    line: Option<u64>,
    pub cause: anyhow::Error,
}

impl From<TooLarge> for Fault {
    fn from(cause: TooLarge) -> Self {
        Self { line: None, cause: cause.into() }
    }
}

impl Fault {
    pub fn new(line: Option<u64>, cause: impl Into<String>) -> Self {
        let mut cause = cause.into();
        // The parser quotes the offending value, which may be megabytes, and then says what it expected.
        if cause.len() > 2 * KEPT_OF_CAUSE {
            let end = cause.ceil_char_boundary(cause.len() - KEPT_OF_CAUSE);
            cause.replace_range(cause.floor_char_boundary(KEPT_OF_CAUSE)..end, "...");
        }
        Self { line, cause: anyhow::Error::msg(cause) }
    }

    pub fn at(self, line: Option<u64>) -> Self {
        Self { line, ..self }
    }

    /// The cause stays within the error, so that a caller can tell [`TooLarge`].
    pub fn into_error(self, file: &str) -> anyhow::Error {
        let message = format!("{}: {}", self.place(file), self.cause);
        self.cause.context(message)
    }

    pub fn place(&self, file: &str) -> String {
        self.line.map_or_else(|| file.to_owned(), |line| format!("{file}, line {line}"))
    }
}

impl Tree {
    pub fn fault(&self, cause: impl Into<String>) -> Fault {
        Fault::new(Some(self.line), cause)
    }

    pub fn too_large(&self, cause: TooLarge) -> Fault {
        Fault::from(cause).at(Some(self.line))
    }

    /// How many keys and values it has, and how many bytes of text.
    pub fn size(&self) -> (usize, usize) {
        let sum =
            |(values, bytes), (more_values, more_bytes)| (values + more_values, bytes + more_bytes);
        match &self.node {
            Node::Leaf(value) => (1, value.as_str().map_or(0, str::len)),
            Node::List(items) => items.iter().map(Self::size).fold((1, 0), sum),
            Node::Map(entries) => {
                entries.iter().flat_map(|(key, it)| [(1, key.len()), it.size()]).fold((1, 0), sum)
            }
        }
    }

    /// The value of a key, or the item at a position.
    pub fn get(&self, step: &str) -> Option<&Self> {
        match &self.node {
            Node::Leaf(_) => None,
            Node::List(items) => items.get(step.parse::<usize>().ok()?),
            Node::Map(entries) => {
                let at = entries.binary_search_by_key(&step, |(key, _)| key).ok()?;
                entries.get(at).map(|(_, tree)| tree)
            }
        }
    }

    pub fn text(&self, key: &str) -> Option<&str> {
        let Node::Leaf(value) = &self.get(key)?.node else { return None };
        value.as_str()
    }

    pub fn items(&self) -> Option<&[Self]> {
        let Node::List(items) = &self.node else { return None };
        Some(items)
    }

    /// A fault in a field such as `spec.ports.0.port`, at its line or that of the nearest parent that is there.
    pub fn fault_at(&self, path: &str, cause: &str) -> Fault {
        self.nearest(path.split('.')).fault(format!("{path}: {cause}"))
    }

    /// The object, and a fault for each field that its type does not have.
    pub fn decode<T: DeserializeOwned>(&self) -> Result<(T, Vec<Fault>), Fault> {
        let mut unknown = Vec::new();
        let mut note = |path: serde_ignored::Path<'_>| {
            let steps = steps_to(&path);
            let cause = format!("{} is not a known field, and has no effect", steps.join("."));
            unknown.push(self.nearest(&steps).fault(cause));
        };
        let fields = serde_ignored::Deserializer::new(self.value(), &mut note);
        let object = serde_path_to_error::deserialize(fields).map_err(|it| self.wrong_type(&it))?;
        Ok((object, unknown))
    }

    fn wrong_type(&self, error: &serde_path_to_error::Error<serde_json::Error>) -> Fault {
        let step = |segment: &Segment| match segment {
            Segment::Seq { index } => index.to_string(),
            other => other.to_string(),
        };
        let steps: Vec<_> = error.path().iter().map(step).collect();
        let field = self.nearest(&steps);
        let cause = error
            .inner()
            .to_string()
            .replace("expected i32", "expected a whole number without quotes");
        let needs_quotes =
            matches!(field.node, Node::Leaf(_)) && cause.ends_with("expected a string");
        let hint = if needs_quotes { "; put it in quotes" } else { "" };
        field.fault(format!("{}: {cause}{hint}", steps.join(".")))
    }

    /// The field at the end of the steps, or the last of its parents that is there.
    fn nearest(&self, steps: impl IntoIterator<Item: AsRef<str>>) -> &Self {
        let down = steps
            .into_iter()
            .scan(self, |tree, step| tree.get(step.as_ref()).inspect(|it| *tree = it));
        down.last().unwrap_or(self)
    }

    fn value(&self) -> Value {
        match &self.node {
            Node::Leaf(value) => value.clone(),
            Node::List(items) => items.iter().map(Self::value).collect(),
            Node::Map(entries) => entries.iter().map(|(key, it)| (key, it.value())).collect(),
        }
    }
}

/// The path's own text marks each `Option`, and a key may hold a dot.
fn steps_to(path: &serde_ignored::Path<'_>) -> Vec<String> {
    use serde_ignored::Path::{Map, NewtypeStruct, NewtypeVariant, Root, Seq, Some};
    match path {
        Root => Vec::new(),
        Seq { parent, index } => [steps_to(parent), vec![index.to_string()]].concat(),
        Map { parent, key } => [steps_to(parent), vec![key.clone()]].concat(),
        Some { parent } | NewtypeStruct { parent } | NewtypeVariant { parent } => steps_to(parent),
    }
}

/// A document, or an item of a List. Once its kind shows that it is passed over, the rest of it is not kept.
pub type Object = Spanned<Parsed<true>>;

/// `HOLDS_OBJECTS` tells whether a mapping here is a Kubernetes object, and a list is one of objects.
pub struct Parsed<const HOLDS_OBJECTS: bool>(Node);

impl<const HOLDS_OBJECTS: bool> From<Spanned<Parsed<HOLDS_OBJECTS>>> for Tree {
    fn from(parsed: Spanned<Parsed<HOLDS_OBJECTS>>) -> Self {
        Self { line: parsed.referenced.line(), node: parsed.value.0 }
    }
}

impl<'de, const HOLDS_OBJECTS: bool> Deserialize<'de> for Parsed<HOLDS_OBJECTS> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_any(NodeVisitor::<HOLDS_OBJECTS>).map(Self)
    }
}

struct NodeVisitor<const HOLDS_OBJECTS: bool>;

macro_rules! leaves {
    ($($method:ident: $type:ty),*) => {$(
        fn $method<E>(self, value: $type) -> Result<Node, E> {
            Ok(Node::Leaf(value.into()))
        }
    )*};
}

impl<'de, const HOLDS_OBJECTS: bool> Visitor<'de> for NodeVisitor<HOLDS_OBJECTS> {
    type Value = Node;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a value that JSON can hold")
    }

    leaves!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64, visit_str: &str, visit_bytes: &[u8]);

    fn visit_unit<E>(self) -> Result<Node, E> {
        Ok(Node::Leaf(Value::Null))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Node, A::Error> {
        std::iter::from_fn(|| items.next_element::<Spanned<Parsed<HOLDS_OBJECTS>>>().transpose())
            .map(|item| item.map(Tree::from))
            .collect::<Result<_, _>>()
            .map(Node::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Node, A::Error> {
        let (mut entries, mut is_skipping) = (BTreeMap::new(), false);
        while let Some(key) = map.next_key::<Spanned<String>>()? {
            let node = match key.value.as_str() {
                "items" if HOLDS_OBJECTS => map.next_value::<Parsed<true>>()?.0,
                name if is_skipping && !["apiVersion", "kind"].contains(&name) => {
                    map.next_value::<IgnoredAny>()?;
                    continue;
                }
                _ => map.next_value::<Parsed<false>>()?.0,
            };
            if HOLDS_OBJECTS && key.value == "kind" {
                let skipped_already = is_skipping;
                is_skipping =
                    matches!(&node, Node::Leaf(Value::String(kind)) if is_passed_over(kind));
                // Two objects without a `---` between them do this, and a Service would be lost unseen.
                let is_harmless = skipped_already && is_skipping && !entries.contains_key("items");
                if entries.contains_key("kind") && !is_harmless {
                    let line = key.referenced.line();
                    return Err(serde::de::Error::custom(format!(
                        "kind is given twice, again on line {line}; is a --- or a dash missing?"
                    )));
                }
            }
            entries.insert(key.value, Tree { line: key.referenced.line(), node });
        }
        entries.retain(|_, tree| !matches!(tree.node, Node::Leaf(Value::Null)));
        Ok(Node::Map(entries.into_iter().collect()))
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Service;

    use crate::manifest::parse::documents;

    fn faults(text: &str) -> Vec<String> {
        let tree = documents(text.into(), &mut Default::default()).ok().unwrap().remove(0);
        let faults = tree.decode::<Service>().map_or_else(|fault| vec![fault], |(_, all)| all);
        faults.iter().map(|it| format!("{}: {}", it.place("f"), it.cause)).collect()
    }

    #[test]
    fn a_wrong_or_unknown_field_is_named_with_its_line() {
        for (text, expected) in [
            (
                "metadata:\n annotations:\n  a.b/c: true",
                "3: metadata.annotations.a.b/c: invalid type: boolean `true`, expected a string; put it in quotes",
            ),
            (
                "spec:\n ports:\n - port: 1\n - port: '2'",
                "4: spec.ports.1.port: invalid type: string \"2\", expected a whole number without quotes",
            ),
            ("spec:\n ports:\n  port: 1", "2: spec.ports: invalid type: map, expected a sequence"),
            (
                "spec:\n ports:\n - port: 1\n   a.b: 2",
                "4: spec.ports.0.a.b is not a known field, and has no effect",
            ),
        ] {
            assert_eq!(faults(text), [format!("f, line {expected}")]);
        }
    }
}
