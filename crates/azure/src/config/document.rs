//! Bytes to a tree that keeps what serde would lose: repeated keys and the spelling of numbers.
//! JSON is read as the subset of YAML that it is.

use std::collections::{BTreeSet, HashMap};

use granit_parser::{ErrorKind, Event, Marker, Parser, ScalarStyle, StrInput, StructureStyle};

use super::{ConfigError, MAX_BYTES, Result};

const MAX_DEPTH: usize = 32;
/// Bounds what aliases can multiply a small file into.
const MAX_EXPANDED_BYTES: usize = 4 * MAX_BYTES;

#[derive(Clone, PartialEq)]
pub enum Node {
    Null,
    Scalar(Scalar),
    List(Vec<Node>),
    Map(Vec<Entry>),
}

#[derive(Clone, PartialEq)]
pub struct Scalar {
    pub text: String,
    pub quoted: bool,
}

#[derive(Clone, PartialEq)]
pub struct Entry {
    pub key: Scalar,
    pub value: Node,
}

impl Node {
    pub fn to_json(&self) -> serde_json::Value {
        match self {
            Self::Null => serde_json::Value::Null,
            Self::Scalar(Scalar { text, quoted }) => {
                let literal = serde_json::from_str(text).ok().filter(|_| !quoted);
                literal.unwrap_or_else(|| text.as_str().into())
            }
            Self::List(items) => items.iter().map(Self::to_json).collect(),
            Self::Map(entries) => {
                entries.iter().map(|entry| (&entry.key.text, entry.value.to_json())).collect()
            }
        }
    }
}

/// A syntax error names only `known` keys: in a damaged file, any other may be part of a secret.
pub fn parse(bytes: &[u8], known: &BTreeSet<&'static str>) -> Result<Vec<Entry>> {
    let refuse = |cause: &str| ConfigError::File(format!("the file {cause}"));
    if bytes.len() > MAX_BYTES {
        return Err(refuse(&format!("is larger than the limit of {MAX_BYTES} bytes")));
    }
    let text = str::from_utf8(bytes).map_err(|_| refuse("is not UTF-8 text; save it as UTF-8"))?;
    let mut builder = Builder {
        events: Parser::new_from_str(text.trim_start_matches('\u{feff}')),
        anchors: HashMap::new(),
        size: 0,
        position: (1, 1),
        known,
        last_key: None,
    };
    let mut documents = Vec::new();
    while let Some(document) = builder.node(0).map_err(|error| with_hint(error, text))? {
        documents.extend((document != Node::Null).then_some(document));
    }
    match (documents.pop(), documents.is_empty()) {
        (Some(Node::Map(entries)), true) => Ok(entries),
        (Some(_), true) => Err(refuse("must hold a JSON object or a YAML mapping")),
        (Some(_), false) => Err(refuse("holds more than one YAML document")),
        (None, _) => Err(refuse("is empty")),
    }
}

/// The parser trips over these only further on, or with a message about something else.
fn with_hint(mut error: ConfigError, text: &str) -> ConfigError {
    let stranger = |line: &str| match line.trim_start_matches([' ', '\t']) {
        line if line.starts_with("//") => Some("// comment"),
        line if line.starts_with("```") => Some("Markdown fence"),
        line if line.starts_with('\u{a0}') || line.contains(":\u{a0}") => Some("no-break space"),
        _ => None,
    };
    if let ConfigError::Syntax { cause, .. } = &mut error
        && let Some((what, line)) =
            text.lines().zip(1..).find_map(|(it, n)| Some((stranger(it)?, n)))
    {
        *cause += &format!("; the {what} on line {line} is neither JSON nor YAML");
    }
    error
}

struct Builder<'a> {
    events: Parser<'a, StrInput<'a>>,
    /// Each anchored node with its size.
    anchors: HashMap<usize, (Node, usize)>,
    size: usize,
    position: (usize, usize),
    known: &'a BTreeSet<&'static str>,
    last_key: Option<&'static str>,
}

impl Builder<'_> {
    /// The next node, or `None` at the end of the enclosing list, map or file.
    fn node(&mut self, depth: usize) -> Result<Option<Node>> {
        let size_before = self.size;
        self.size += 1;
        if depth > MAX_DEPTH {
            return Err(self.error("nested too deeply"));
        }
        let (node, anchor) = loop {
            let (event, span) = match self.events.next() {
                None => return Ok(None),
                Some(Ok(next)) => next,
                Some(Err(error)) => {
                    self.move_to(error.marker());
                    return Err(match error.kind() {
                        // The parser would quote the character, which may be part of a secret.
                        ErrorKind::UnexpectedCharacter { .. } => self.error("unexpected character"),
                        _ => self.error(&error.info()),
                    });
                }
            };
            self.move_to(&span.start);
            break match event {
                Event::Scalar { value, style, anchor_id, tag, .. } => {
                    let tagged = match tag {
                        Some(tag) if tag.is_yaml_core_schema_tag("str") => true,
                        // An unquoted secret that starts with `!` would lose its first word.
                        Some(_) => return Err(self.error("text that starts with ! needs quotes")),
                        None => false,
                    };
                    self.size += value.len();
                    (
                        scalar(&value, tagged || !matches!(style, ScalarStyle::Plain { .. })),
                        anchor_id,
                    )
                }
                Event::SequenceStart { anchor_id, .. } => (self.list(depth + 1)?, anchor_id),
                Event::MappingStart { style, anchor_id, .. } => {
                    (self.map(depth + 1, matches!(style, StructureStyle::Flow))?, anchor_id)
                }
                Event::Alias { anchor_id, .. } => (self.alias(anchor_id, depth)?, 0),
                Event::SequenceEnd { .. } | Event::MappingEnd { .. } => return Ok(None),
                _ => continue,
            };
        };
        if anchor != 0 {
            self.anchors.insert(anchor, (node.clone(), self.size - size_before));
        }
        Ok(Some(node))
    }

    fn list(&mut self, depth: usize) -> Result<Node> {
        let items = std::iter::from_fn(|| self.node(depth).transpose());
        items.collect::<Result<_>>().map(Node::List)
    }

    fn map(&mut self, depth: usize, in_braces: bool) -> Result<Node> {
        let mut entries = Vec::new();
        while let Some(key) = self.node(depth)? {
            let Node::Scalar(key) = key else { return Err(self.error("expected a key")) };
            // YAML takes a `//` comment, or `key:value`, for a key, and the real key is lost.
            let swallows_more = key.text.contains(['"', ':']) || key.text.starts_with('/');
            if !key.quoted && (swallows_more || key.text == "<<") {
                return Err(self.error(
                    "expected a key (comments start with #, a colon needs a space after it, \
                     and merge keys are not supported)",
                ));
            }
            // In braces YAML takes any stray word, a secret too, for a key without a value.
            if in_braces && self.next_is_empty() {
                return Err(self.error("expected a colon and a value"));
            }
            let known = self.known.iter().find(|known| known.eq_ignore_ascii_case(&key.text));
            self.last_key = known.copied().or(self.last_key);
            entries.push(Entry { key, value: self.node(depth)?.unwrap_or(Node::Null) });
        }
        Ok(Node::Map(entries))
    }

    fn next_is_empty(&mut self) -> bool {
        matches!(
            self.events.peek(),
            Some(Ok((Event::Scalar { style: ScalarStyle::Plain { implicit: true, .. }, .. }, _)))
        )
    }

    fn alias(&mut self, anchor: usize, depth: usize) -> Result<Node> {
        let Some((node, size)) = self.anchors.get(&anchor) else {
            return Err(self.error("an alias refers to itself"));
        };
        self.size += size;
        if self.size > MAX_EXPANDED_BYTES || depth + height(node) > MAX_DEPTH {
            return Err(self.error("aliases expand too far"));
        }
        Ok(node.clone())
    }

    fn move_to(&mut self, marker: &Marker) {
        self.position = (marker.line(), marker.col() + 1);
    }

    fn error(&self, cause: &str) -> ConfigError {
        let (line, column) = self.position;
        ConfigError::Syntax { line, column, last_key: self.last_key, cause: cause.into() }
    }
}

fn scalar(text: &str, quoted: bool) -> Node {
    match text {
        "" | "~" | "null" | "Null" | "NULL" if !quoted => Node::Null,
        _ => Node::Scalar(Scalar { text: text.to_owned(), quoted }),
    }
}

fn height(node: &Node) -> usize {
    match node {
        Node::Null | Node::Scalar(_) => 0,
        Node::List(items) => 1 + items.iter().map(height).max().unwrap_or(0),
        Node::Map(entries) => 1 + entries.iter().map(|e| height(&e.value)).max().unwrap_or(0),
    }
}

/// A key for a message, cut where a misplaced quote or colon could have joined a value to it.
pub fn printable(key: &str) -> String {
    let is_word = |c: &char| c.is_alphanumeric() || "_-.$/".contains(*c);
    let word: String = key.chars().take_while(is_word).take(80).collect();
    if word.len() == key.len() { word } else { format!("{word}…") }
}
