//! What the page draws for a reply. It is sent as JSON, so that no text is ever parsed as HTML.

use std::collections::BTreeMap;

use serde::Serialize;

/// Deeper nesting is shown as text, since building and drawing a tree both recurse.
pub const MAX_DEPTH: usize = 48;

#[derive(Debug, Serialize)]
#[serde(untagged)]
pub enum Node {
    Text(String),
    Element(Element),
}

#[derive(Debug, Serialize)]
pub struct Element {
    pub tag: String,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub attributes: BTreeMap<String, String>,
    pub children: Vec<Node>,
}

impl Element {
    pub fn new(tag: impl Into<String>, children: Vec<Node>) -> Self {
        Self { tag: tag.into(), attributes: BTreeMap::new(), children }
    }

    pub fn with_text(tag: &str, text: &str) -> Self {
        Self::new(tag, vec![Node::Text(text.into())])
    }

    pub fn with(mut self, name: &str, value: impl Into<String>) -> Self {
        self.attributes.insert(name.into(), value.into());
        self
    }
}

/// Joins neighbouring texts, so that a growing reply keeps its nodes.
pub fn push_text(nodes: &mut Vec<Node>, text: &str) {
    match nodes.last_mut() {
        Some(Node::Text(last)) => *last += text,
        _ => nodes.push(Node::Text(text.into())),
    }
}
