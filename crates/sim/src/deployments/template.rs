//! A template's parameters, and the resources that its loops come to.

use std::collections::BTreeSet;

use serde_json::{Map, Value, json};

use super::expression::{Context, Evaluated, field};
use crate::id::Id;
use crate::json::Json;
use crate::types;

const MOST_RESOURCES: i64 = 800;

pub struct Step {
    pub id: Id,
    /// It is evaluated when its turn comes, since it may refer to what earlier steps make.
    pub resource: Value,
    pub index: Option<i64>,
    pub after: BTreeSet<Id>,
}

/// The value of each declared parameter.
pub fn bind(template: &Value, given: &Value) -> Evaluated<Map<String, Value>> {
    let none = Map::new();
    let declared = template["parameters"].as_object().unwrap_or(&none);
    let given = given.as_object().unwrap_or(&none);
    if let Some(name) = given.keys().find(|name| field(declared, name).is_none()) {
        return Err(format!("the template has no parameter {name}"));
    }
    let bind = |(name, declaration): (&String, &Value)| {
        let value = field(given, name).map_or(&declaration["defaultValue"], |it| &it["value"]);
        let is_allowed =
            declaration.get("allowedValues").is_none_or(|all| all.items().contains(value));
        let is_in_range =
            value.as_i64().is_some() && value.as_i64() >= declaration["minValue"].as_i64();
        if value.is_null() || !is_allowed || (declaration["type"].is("int") && !is_in_range) {
            return Err(format!("parameter {name} has no valid value"));
        }
        Ok((name.clone(), value.clone()))
    };
    declared.iter().map(bind).collect()
}

/// A parameter or an output as a deployment shows it.
pub fn shown(declaration: &Value, value: &Value) -> Value {
    let kind = declaration["type"].text().to_ascii_lowercase();
    let capitalised = |word: &str| {
        let mut letters = word.chars();
        letters
            .next()
            .map(|first| first.to_ascii_uppercase())
            .into_iter()
            .chain(letters)
            .collect::<String>()
    };
    match kind.strip_prefix("secure") {
        Some(inner) => json!({"type": format!("Secure{}", capitalised(inner))}),
        None => json!({"type": capitalised(&kind), "value": value}),
    }
}

/// The resources, each after those that it depends on.
pub fn steps(context: Context, template: &Value) -> Evaluated<Vec<Step>> {
    let mut steps = Vec::new();
    for resource in template["resources"].as_array().ok_or("it has no resources")? {
        let indexes = match resource.get("copy") {
            None => vec![None],
            Some(copy) => {
                let count = context.evaluate(&copy["count"])?.as_i64();
                let count = count.filter(|count| (0..=MOST_RESOURCES).contains(count));
                (0..count.ok_or("a copy count must be from 0 to 800")?).map(Some).collect()
            }
        };
        for index in indexes {
            let name = Context { index, ..context }.text(&resource["name"])?;
            let id = context.id(resource["type"].text(), &name);
            if !id.is_resource() || !types::of(&id).is_writable() {
                return Err(format!("the type of {id} is not simulated"));
            }
            steps.push(Step { id, resource: resource.clone(), index, after: BTreeSet::new() });
        }
        if steps.len() > MOST_RESOURCES as usize {
            return Err("it has more than 800 resources".into());
        }
    }
    let ids: Vec<Id> = steps.iter().map(|step| step.id.clone()).collect();
    for step in &mut steps {
        for dependency in step.resource["dependsOn"].items() {
            let name = Context { index: step.index, ..context }.text(dependency)?;
            let ending = format!("/{}", name.trim_start_matches('/').to_ascii_lowercase());
            let found = ids.iter().find(|id| id.key().ends_with(&ending));
            step.after
                .insert(found.ok_or(format!("{name} is not defined in the template"))?.clone());
        }
    }
    in_order(steps)
}

fn in_order(mut waiting: Vec<Step>) -> Evaluated<Vec<Step>> {
    let (mut ordered, mut placed) = (Vec::new(), BTreeSet::new());
    while !waiting.is_empty() {
        let ready: Vec<_> = waiting.extract_if(.., |step| step.after.is_subset(&placed)).collect();
        if ready.is_empty() {
            return Err("its dependencies form a circle".into());
        }
        placed.extend(ready.iter().map(|step| step.id.clone()));
        ordered.extend(ready);
    }
    Ok(ordered)
}
