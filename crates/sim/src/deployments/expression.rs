//! Template expressions: `[concat(variables('prefix'), copyIndex())]`.

use serde_json::{Map, Value, json};

use crate::id::Id;
use crate::json::Json;
use crate::render;
use crate::store::Store;

pub type Evaluated<T = Value> = Result<T, String>;

/// Stops variables that refer to themselves.
const MAX_DEPTH: usize = 64;

#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub store: &'a Store,
    pub group: &'a Id,
    pub parameters: &'a Map<String, Value>,
    pub variables: &'a Value,
    /// The position in a resource's `copy` loop.
    pub index: Option<i64>,
}

pub fn field<'v>(object: &'v Map<String, Value>, name: &str) -> Option<&'v Value> {
    object.iter().find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value)
}

impl Context<'_> {
    /// Replaces each expression in a value with its result.
    pub fn evaluate(&self, value: &Value) -> Evaluated {
        self.fill(value, 0)
    }

    pub fn text(&self, value: &Value) -> Evaluated<String> {
        self.evaluate(value).map(|value| as_text(&value))
    }

    /// The ID of a resource in this group, from its type and its names.
    pub fn id(&self, type_name: &str, names: &str) -> Id {
        let (provider, types) = type_name.split_once('/').unwrap_or((type_name, ""));
        let parts = types.split('/').zip(names.split('/'));
        parts.fold(self.group.child("providers", provider), |id, (kind, name)| id.child(kind, name))
    }

    fn fill(&self, value: &Value, depth: usize) -> Evaluated {
        match value {
            Value::Array(items) => items.iter().map(|item| self.fill(item, depth)).collect(),
            Value::Object(fields) => {
                fields.iter().map(|(key, field)| Ok((key, self.fill(field, depth)?))).collect()
            }
            Value::String(text) if text.starts_with("[[") => Ok(text[1..].into()),
            Value::String(text) if text.starts_with('[') && text.ends_with(']') => {
                let mut rest = &text[1..text.len() - 1];
                let result = self.term(&mut rest, depth)?;
                if rest.is_empty() { Ok(result) } else { Err(format!("cannot parse {text}")) }
            }
            other => Ok(other.clone()),
        }
    }

    /// Reads one literal or call, with the accesses that follow it, off the front of `rest`.
    fn term(&self, rest: &mut &str, depth: usize) -> Evaluated {
        if depth > MAX_DEPTH {
            return Err("an expression is nested too deeply".into());
        }
        let mut value = if eat(rest, '\'') {
            let text: &str = rest;
            let (literal, after) = text.split_once('\'').ok_or("a string has no end")?;
            *rest = after;
            literal.into()
        } else {
            let name = word(rest);
            match name.parse::<i64>() {
                Ok(number) => number.into(),
                Err(_) => self.call(name, &self.arguments(rest, depth)?, depth)?,
            }
        };
        loop {
            let found = if eat(rest, '.') {
                let name = word(rest);
                value.as_object().and_then(|fields| field(fields, name))
            } else if eat(rest, '[') {
                let key = self.term(rest, depth + 1)?;
                let found = key.as_u64().map_or(value.get(key.text()), |at| value.get(at as usize));
                found.filter(|_| eat(rest, ']'))
            } else {
                return Ok(value);
            };
            value = found.ok_or("an expression names a field or an item that is missing")?.clone();
        }
    }

    fn arguments(&self, rest: &mut &str, depth: usize) -> Evaluated<Vec<Value>> {
        if !eat(rest, '(') {
            return Err(format!("expected a call before {rest:?}"));
        }
        let mut arguments = Vec::new();
        while !eat(rest, ')') {
            if !arguments.is_empty() && !eat(rest, ',') {
                return Err(format!("expected a comma before {rest:?}"));
            }
            arguments.push(self.term(rest, depth + 1)?);
        }
        Ok(arguments)
    }

    fn call(&self, name: &str, arguments: &[Value], depth: usize) -> Evaluated {
        let sum = |a: &Value, b: &Value, operation: fn(i64, i64) -> Option<i64>| {
            operation(a.as_i64()?, b.as_i64()?).map(Value::from)
        };
        let result = match (name.to_ascii_lowercase().as_str(), arguments) {
            ("parameters", [name]) => field(self.parameters, name.text()).cloned(),
            ("variables", [name]) => (self.variables.as_object())
                .and_then(|variables| field(variables, name.text()))
                .map(|variable| self.fill(variable, depth + 1))
                .transpose()?,
            ("copyindex", []) => self.index.map(Value::from),
            ("copyindex", [offset]) => sum(&self.index.into(), offset, i64::checked_add),
            ("add", [a, b]) => sum(a, b, i64::checked_add),
            ("sub", [a, b]) => sum(a, b, i64::checked_sub),
            ("mul", [a, b]) => sum(a, b, i64::checked_mul),
            ("div", [a, b]) => sum(a, b, i64::checked_div),
            ("mod", [a, b]) => sum(a, b, i64::checked_rem),
            ("concat" | "string", parts) => {
                Some(parts.iter().map(as_text).collect::<String>().into())
            }
            ("resourcegroup", []) => self.store.groups.get(self.group).cloned(),
            ("subscription", []) => {
                Some(json!({"subscriptionId": self.group.subscription().name()}))
            }
            ("resourceid", [kind, names @ ..]) => {
                let names: Vec<_> = names.iter().map(as_text).collect();
                Some(self.id(kind.text(), &names.join("/")).as_str().into())
            }
            ("reference", [target, ..]) => {
                let id = match target.text() {
                    full if full.starts_with('/') => Id::new(full),
                    short => self.group.child("providers", short),
                };
                render::get(self.store, &id).map(|resource| resource["properties"].clone())
            }
            _ => return Err(format!("the function {name} is not simulated with these arguments")),
        };
        result.ok_or_else(|| format!("{name} has no value for {}", json!(arguments)))
    }
}

fn as_text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), String::from)
}

fn eat(rest: &mut &str, symbol: char) -> bool {
    *rest = rest.trim_start();
    rest.strip_prefix(symbol).map(|after| *rest = after).is_some()
}

fn word<'t>(rest: &mut &'t str) -> &'t str {
    let is_other = |character: char| !character.is_ascii_alphanumeric() && character != '-';
    let (word, after) = rest.split_at(rest.find(is_other).unwrap_or(rest.len()));
    *rest = after;
    word
}
