//! A graph's nodes, and the links between them.

use crate::error::{Error, Result};
use serde_json::{Map, Value};
use std::collections::BTreeMap;

const NODES_MAX: usize = 2000;

pub struct Graph(BTreeMap<String, Node>);

pub struct Node {
    pub id: String,
    pub class: String,
    pub inputs: Map<String, Value>,
}

impl Graph {
    /// Parses a graph, or an object that holds one as its `prompt`.
    pub fn parse(json: &str) -> Result<Self> {
        const EXPORT: &str = "in ComfyUI, choose File, Export (API), or give a video that the workflow made";
        let parse = |json: &str| {
            let parsed = serde_json::from_str::<Map<String, Value>>(&without_nan(json));
            parsed.map_err(|cause| Error::bad_input("its graph is no JSON object").caused_by(cause).remedy(EXPORT))
        };
        let mut all = parse(json)?;
        if all.get("nodes").is_some_and(Value::is_array) {
            return Err(Error::bad_input("it is a workflow as the editor saves it, and not in API form").remedy(EXPORT));
        }
        match all.remove("prompt") {
            Some(Value::String(inner)) => all = parse(&inner)?,
            Some(Value::Object(inner)) => all = inner,
            _ => {}
        }
        if all.len() > NODES_MAX {
            return Err(Error::bad_input(format!("it has more than {NODES_MAX} nodes")).remedy("export a smaller part"));
        }
        let nodes = all.into_iter().filter_map(|(id, node)| {
            let (class, inputs) = (node["class_type"].as_str()?.into(), node["inputs"].as_object()?.clone());
            Some((id.clone(), Node { id, class, inputs }))
        });
        Ok(Self(nodes.collect()))
    }

    pub fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.0.values()
    }

    /// The node and the output that an input is linked to, if it is a link.
    pub fn linked(&self, input: &Value) -> Option<(&Node, u64)> {
        let [id, output] = input.as_array()?.as_slice() else { return None };
        Some((self.0.get(&id.as_str().map_or_else(|| id.to_string(), String::from))?, output.as_u64()?))
    }
}

impl Node {
    /// The numbered inputs of a group, such as `ref_images.ref_image_0`, in the order of their numbers.
    pub fn inputs_under(&self, group: &str) -> Vec<&str> {
        let names = self.inputs.keys().filter(|name| name.split_once('.').is_some_and(|(own, _)| own == group));
        let mut names = Vec::from_iter(names.map(String::as_str));
        names.sort_by_key(|name| (name.len(), *name));
        names
    }
}

/// Replaces each `NaN` outside a string with `null`. Python writes one for a node that always counts as changed.
fn without_nan(json: &str) -> String {
    let (mut clean, mut is_in_string, mut is_escaped) = (String::with_capacity(json.len()), false, false);
    for character in json.chars() {
        clean.push(character);
        if character == '"' && !is_escaped {
            is_in_string = !is_in_string;
        }
        is_escaped = character == '\\' && !is_escaped;
        if !is_in_string && clean.ends_with("NaN") {
            clean.replace_range(clean.len() - "NaN".len().., "null");
        }
    }
    clean
}
