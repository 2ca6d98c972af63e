//! LaTeX as MathML, which browsers lay out themselves.

use math_core::{LatexToMathML, MathCoreConfig, MathDisplay};

use super::tree::{Element, MAX_DEPTH, Node};

/// The parser recurses, and a formula's length bounds its depth.
const MAX_BYTES: usize = 4096;

/// Stand-ins for commands that models use and the converter lacks.
const MACROS: [(&str, &str); 2] = [("boxed", r"\underline{\underline{#1}}"), ("textcolor", "{#2}")];

/// A formula that cannot be read is shown as it was written.
pub fn render(latex: &str, is_block: bool) -> Element {
    convert(latex, is_block).unwrap_or_else(|| {
        Element::with_text("code", latex.trim()).with("title", "This formula cannot be drawn")
    })
}

fn convert(latex: &str, is_block: bool) -> Option<Element> {
    let mut depths = latex.bytes().scan(0_usize, |depth, byte| {
        *depth = (*depth + usize::from(byte == b'{')).saturating_sub(usize::from(byte == b'}'));
        Some(*depth)
    });
    if latex.len() > MAX_BYTES || depths.any(|depth| depth > MAX_DEPTH) {
        return None;
    }
    let display = if is_block { MathDisplay::Block } else { MathDisplay::Inline };
    let macros = MACROS.map(|(name, meaning)| (name.into(), meaning.into())).into();
    let converter = LatexToMathML::new(MathCoreConfig { macros, ..Default::default() }).ok()?;
    let converted = converter.convert_with_local_state(latex, display).ok()?;
    copy(roxmltree::Document::parse(&converted.mathml).ok()?.root_element(), 0)
}

fn copy(node: roxmltree::Node, depth: usize) -> Option<Element> {
    if depth > MAX_DEPTH {
        return None;
    }
    let children = node.children().map(|child| match child.is_element() {
        true => copy(child, depth + 1).map(Node::Element),
        false => Some(Node::Text(child.text()?.into())),
    });
    let element = Element::new(node.tag_name().name(), children.collect::<Option<_>>()?);
    // Labels and references would name, and link to, parts of the page.
    let attributes = node.attributes().filter(|it| !["id", "href"].contains(&it.name()));
    Some(attributes.fold(element, |element, it| element.with(it.name(), it.value())))
}
