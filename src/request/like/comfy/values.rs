//! Follows links, and works out the numbers, the texts and the files that they lead to.

use super::expression::evaluate;
use super::files::Files;
use super::graph::{Graph, Node};
use crate::media::footage::Picture;
use serde_json::Value;
use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;

/// The most links that are followed, so that a cycle cannot hang. A template takes about fifty.
const LINKS_MAX: u32 = 20_000;
const DEPTH_MAX: u32 = 64;
/// ComfyUI's megapixel.
const MEGAPIXEL: f64 = 1024.0 * 1024.0;

pub struct Values<'a> {
    pub graph: &'a Graph,
    pub files: Files,
    /// The ids of the nodes that have been understood.
    followed: RefCell<BTreeSet<&'a str>>,
    links: Cell<u32>,
    depth: Cell<u32>,
}

impl<'a> Values<'a> {
    pub fn new(graph: &'a Graph, files: Files) -> Self {
        Self { graph, files, followed: RefCell::default(), links: Cell::new(0), depth: Cell::new(0) }
    }

    pub fn follow(&self, node: &'a Node) {
        self.followed.borrow_mut().insert(&node.id);
    }

    pub fn has_followed(&self, node: &Node) -> bool {
        self.followed.borrow().contains(node.id.as_str())
    }

    /// Runs `work` one link further from the sampler, unless that is too far.
    fn deeper<T>(&self, work: impl FnOnce() -> Option<T>) -> Option<T> {
        if self.depth.get() >= DEPTH_MAX || self.links.get() >= LINKS_MAX {
            return None;
        }
        self.links.set(self.links.get() + 1);
        self.depth.set(self.depth.get() + 1);
        let result = work();
        self.depth.set(self.depth.get() - 1);
        result
    }

    /// An input, or what the switches in front of it choose.
    fn chosen(&self, node: &'a Node, name: &str) -> Option<&'a Value> {
        let input = node.inputs.get(name)?;
        let Some((switch, _)) = self.graph.linked(input).filter(|(own, _)| own.class == "ComfySwitchNode") else {
            return Some(input);
        };
        self.deeper(|| {
            let side = if self.value(switch, "switch")?.as_bool()? { "on_true" } else { "on_false" };
            self.follow(switch);
            self.chosen(switch, side)
        })
    }

    /// The node that feeds an input.
    pub fn source(&self, node: &'a Node, name: &str) -> Option<&'a Node> {
        Some(self.graph.linked(self.chosen(node, name)?)?.0)
    }

    /// The node that feeds an input, the one that feeds that, and so on. Each takes the first of `names` that it has.
    pub fn chain(&self, mut node: &'a Node, names: &[&str]) -> Vec<&'a Node> {
        let mut chain = Vec::new();
        while chain.len() < DEPTH_MAX as usize
            && let Some(source) = names.iter().find_map(|name| self.source(node, name))
        {
            chain.push(source);
            node = source;
        }
        chain
    }

    /// The value of an input, or `None` if it has none, or comes from a node that cannot be followed.
    pub fn value(&self, node: &'a Node, name: &str) -> Option<Value> {
        let input = self.chosen(node, name)?;
        let Some((source, output)) = self.graph.linked(input) else {
            return if input.is_array() || input.is_null() { None } else { Some(input.clone()) };
        };
        let value = self.deeper(|| self.output(source, output))?;
        self.follow(source);
        Some(value)
    }

    pub fn number(&self, node: &'a Node, name: &str) -> Option<f64> {
        match self.value(node, name)? {
            Value::String(text) => text.parse().ok(),
            Value::Bool(is_on) => Some(is_on.into()),
            other => other.as_f64(),
        }
    }

    pub fn text(&self, node: &'a Node, name: &str) -> Option<String> {
        self.value(node, name)?.as_str().map(String::from)
    }

    fn output(&self, node: &'a Node, output: u64) -> Option<Value> {
        let side = |size: [f64; 2]| size.get(output as usize).map(|&side| side.into());
        match node.class.as_str() {
            class if class.starts_with("Primitive") => self.value(node, "value"),
            "ResolutionSelector" => {
                let ratio = self.text(node, "aspect_ratio")?;
                let (width, height) = ratio.split(' ').next()?.split_once(':')?;
                side(self.scaled([width.parse().ok()?, height.parse().ok()?], node, "multiple")?)
            }
            "GetImageSize" => side(self.picture_size(self.source(node, "image")?)?),
            "ComfyMathExpression" => {
                let mut variables = Vec::new();
                for name in node.inputs_under("values") {
                    variables.push((name.trim_start_matches("values."), self.number(node, name)?));
                }
                let value = evaluate(&self.text(node, "expression")?, &variables)?;
                [Value::from(value), value.trunc().into(), (value != 0.0).into()].into_iter().nth(output as usize)
            }
            _ => None,
        }
    }

    /// A size of this shape that has the node's `megapixels`, with sides that are multiples of the input `step`.
    fn scaled(&self, shape: [f64; 2], node: &'a Node, step: &str) -> Option<[f64; 2]> {
        let scale = (self.number(node, "megapixels")? * MEGAPIXEL / (shape[0] * shape[1])).sqrt();
        let step = self.number(node, step).unwrap_or(1.0);
        Some(shape.map(|side| (side * scale / step).round_ties_even() * step))
    }

    /// The size of the picture that a node gives.
    pub fn picture_size(&self, node: &'a Node) -> Option<[f64; 2]> {
        let size = self.deeper(|| match node.class.as_str() {
            "LoadImage" => Some(Picture::size_of(&self.files.input(&self.text(node, "image")?)?).ok()?.map(f64::from)),
            "ImageScaleToTotalPixels" => {
                self.scaled(self.picture_size(self.source(node, "image")?)?, node, "resolution_steps")
            }
            _ => None,
        })?;
        self.follow(node);
        Some(size)
    }

    /// The nodes that have a part in what `sampler` makes, or in what becomes of that. A side of a switch that is not
    /// chosen has none.
    pub fn nodes_in_use(&self, sampler: &'a Node) -> Vec<&'a Node> {
        let mut nodes = vec![sampler];
        let has = |nodes: &[&Node], node: &Node| nodes.iter().any(|own| std::ptr::eq(*own, node));
        let links = Vec::from_iter(self.graph.nodes().flat_map(|node| {
            let sources = node
                .inputs
                .iter()
                .filter_map(|(name, input)| self.source(node, name).or(Some(self.graph.linked(input)?.0)));
            sources.map(move |source| [source, node])
        }));
        // First all that follows the sampler, and then all that feeds any of those.
        for (from, to) in [(0, 1), (1, 0)] {
            let mut next = 0;
            while let Some(&node) = nodes.get(next) {
                next += 1;
                for link in links.iter().filter(|link| std::ptr::eq(link[from], node)) {
                    if !has(&nodes, link[to]) {
                        nodes.push(link[to]);
                    }
                }
            }
        }
        nodes
    }
}
