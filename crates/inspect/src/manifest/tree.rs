//! A document that remembers its lines, so that a fault can be pointed at.

use std::fmt;
use std::io::Read;

use serde::de::{DeserializeOwned, Deserializer, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use serde_saphyr::{DuplicateKeyPolicy, Spanned, UserMessageFormatter};

/// Enough for the largest CustomResourceDefinitions, and for a List of a whole cluster.
const MOST_NODES: usize = 5_000_000;
const MOST_DEPTH: usize = 128;

pub struct Tree {
    line: u64,
    node: Node,
}

enum Node {
    Leaf(Value),
    List(Vec<Tree>),
    /// Without nulls, which templates leave behind and Kubernetes takes for unset.
    Map(Vec<(String, Tree)>),
}

pub struct Fault {
    line: Option<u64>,
    pub cause: String,
}

impl Fault {
    pub fn place(&self, file: &str) -> String {
        self.line.map_or_else(|| file.to_owned(), |line| format!("{file}, line {line}"))
    }
}

/// The documents that are not empty. No fault quotes the file, which may hold Secrets.
pub fn documents(text: &mut impl Read) -> impl Iterator<Item = Result<Tree, Fault>> {
    let options = serde_saphyr::options! {
        // As with kubectl: charts repeat labels.
        duplicate_keys: DuplicateKeyPolicy::LastWins,
        with_snippet: false,
        budget: serde_saphyr::budget! { max_nodes: MOST_NODES, max_events: 2 * MOST_NODES, max_depth: MOST_DEPTH },
    };
    serde_saphyr::read_with_options(text, options).map(|document| {
        document.map_err(|error| {
            let message = error.render_with_formatter(&UserMessageFormatter);
            let cause = message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause);
            Fault { line: error.location().map(|it| it.line()), cause: cause.into() }
        })
    })
}

impl Tree {
    pub fn fault(&self, cause: impl Into<String>) -> Fault {
        Fault { line: Some(self.line), cause: cause.into() }
    }

    pub fn get(&self, key: &str) -> Option<&Self> {
        self.children().into_iter().find(|(step, _)| step == key).map(|(_, child)| child)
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
        let parents =
            path.split('.').scan(self, |tree, step| tree.get(step).inspect(|it| *tree = it));
        parents.last().unwrap_or(self).fault(format!("{path}: {cause}"))
    }

    pub fn decode<T: DeserializeOwned>(&self) -> Result<T, Fault> {
        T::deserialize(self.value()).map_err(|error| self.narrow::<T>("", &|value| value, &error))
    }

    /// Serde does not say where it failed. So each child is tried alone, inside its parents.
    fn narrow<T: DeserializeOwned>(
        &self,
        path: &str,
        within: &dyn Fn(Value) -> Value,
        error: &serde_json::Error,
    ) -> Fault {
        let is_list = self.items().is_some();
        let is_of_right_type =
            T::deserialize(within(if is_list { json!([]) } else { json!({}) })).is_ok();
        for (step, child) in self.children().into_iter().filter(|_| is_of_right_type) {
            let within =
                |value| within(if is_list { json!([value]) } else { json!({ &step: value }) });
            if let Err(error) = T::deserialize(within(child.value())) {
                return child.narrow::<T>(&joined(path, &step), &within, &error);
            }
        }
        let cause =
            error.to_string().replace("expected i32", "expected a whole number without quotes");
        let needs_quotes =
            matches!(self.node, Node::Leaf(_)) && cause.ends_with("expected a string");
        self.fault(format!(
            "{path}: {cause}{}",
            if needs_quotes { "; put it in quotes" } else { "" }
        ))
    }

    /// The fields that did not make it into `decoded`.
    pub fn unknown_fields(&self, decoded: &impl Serialize) -> Vec<Fault> {
        let mut faults = Vec::new();
        self.find_unknown("", &json!(decoded), &mut faults);
        faults
    }

    fn find_unknown(&self, path: &str, known: &Value, faults: &mut Vec<Fault>) {
        for (position, (step, child)) in self.children().into_iter().enumerate() {
            let path = joined(path, &step);
            match known.get(&step).or(known.get(position)) {
                Some(known) => child.find_unknown(&path, known, faults),
                None => faults
                    .push(child.fault(format!("{path} is not a known field, and has no effect"))),
            }
        }
    }

    fn children(&self) -> Vec<(String, &Self)> {
        match &self.node {
            Node::Leaf(_) => Vec::new(),
            Node::List(items) => {
                items.iter().enumerate().map(|(at, it)| (at.to_string(), it)).collect()
            }
            Node::Map(entries) => entries.iter().map(|(key, it)| (key.clone(), it)).collect(),
        }
    }

    fn value(&self) -> Value {
        match &self.node {
            Node::Leaf(value) => value.clone(),
            Node::List(items) => items.iter().map(Self::value).collect(),
            Node::Map(entries) => entries.iter().map(|(key, it)| (key, it.value())).collect(),
        }
    }
}

fn joined(path: &str, step: &str) -> String {
    if path.is_empty() { step.into() } else { format!("{path}.{step}") }
}

impl<'de> Deserialize<'de> for Tree {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let node = Spanned::<Node>::deserialize(from)?;
        Ok(Self { line: node.referenced.line(), node: node.value })
    }
}

impl<'de> Deserialize<'de> for Node {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_any(NodeVisitor)
    }
}

struct NodeVisitor;

macro_rules! leaves {
    ($($method:ident: $type:ty),*) => {$(
        fn $method<E>(self, value: $type) -> Result<Node, E> {
            Ok(Node::Leaf(value.into()))
        }
    )*};
}

impl<'de> Visitor<'de> for NodeVisitor {
    type Value = Node;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a value that JSON can hold")
    }

    leaves!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64, visit_str: &str, visit_bytes: &[u8]);

    fn visit_unit<E>(self) -> Result<Node, E> {
        Ok(Node::Leaf(Value::Null))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Node, A::Error> {
        std::iter::from_fn(|| items.next_element().transpose())
            .collect::<Result<_, _>>()
            .map(Node::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Node, A::Error> {
        let mut entries = std::collections::BTreeMap::new();
        while let Some((key, node)) = map.next_entry::<Spanned<String>, Node>()? {
            entries.insert(key.value, Tree { line: key.referenced.line(), node });
        }
        entries.retain(|_, tree| !matches!(tree.node, Node::Leaf(Value::Null)));
        Ok(Node::Map(entries.into_iter().collect()))
    }
}
