// Makes a node's children match a tree of texts and { tag, attributes, children }. It changes as
// little as it can, and the reader's selection stays on its words.

import { byId } from "./dom.js";

const MATHML = "http://www.w3.org/1998/Math/MathML";
/** What each element was made from, but for its children. */
const signatures = new WeakMap();

function create({ tag, attributes = {} }, parent) {
  const isMaths = tag === "math" || parent.namespaceURI === MATHML;
  const node = isMaths ? document.createElementNS(MATHML, tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    // The page's policy forbids the attribute, and allows the property.
    if (name === "style") node.style.cssText = value;
    else node.setAttribute(name, value);
  }
  return tag === "a" ? Object.assign(node, { target: "_blank", rel: "noreferrer" }) : node;
}

function patchText(node, text) {
  if (!text.startsWith(node.data)) node.data = text;
  else if (text.length > node.length) node.appendData(text.slice(node.length));
}

function patchChildren(parent, trees) {
  let old = parent.firstChild;
  for (const tree of trees) {
    const isText = typeof tree === "string";
    const signature = isText ? "text" : JSON.stringify([tree.tag, tree.attributes]);
    let node = old;
    old = old?.nextSibling;
    if (signatures.get(node) !== signature) {
      const made = isText ? document.createTextNode("") : create(tree, parent);
      signatures.set(made, signature);
      if (node) node.replaceWith(made);
      else parent.append(made);
      node = made;
    }
    if (isText) patchText(node, tree);
    else patchChildren(node, tree.children ?? []);
  }
  while (parent.childNodes.length > trees.length) parent.lastChild.remove();
}

function offsetOf(root, node, offset) {
  const before = new Range();
  before.setStart(root, 0);
  before.setEnd(node, offset);
  return before.toString().length;
}

function pointAt(root, offset) {
  const texts = document.createTreeWalker(root, NodeFilter.SHOW_TEXT);
  while (texts.nextNode() && offset > texts.currentNode.length) offset -= texts.currentNode.length;
  return [texts.currentNode, offset];
}

/** Returns what selects the same words again. Markers that closed may have moved them up. */
function rememberSelection(changed) {
  const [selection, root] = [getSelection(), byId("log")];
  const range = selection.isCollapsed ? null : selection.getRangeAt(0);
  if (!range?.intersectsNode(changed) || !root.contains(range.commonAncestorContainer)) return null;
  const [words, start] = [
    range.toString(),
    offsetOf(root, range.startContainer, range.startOffset),
  ];
  const isBackward = offsetOf(root, selection.anchorNode, selection.anchorOffset) > start;
  return () => {
    if (selection.rangeCount && selection.getRangeAt(0).toString() === words) return;
    const text = root.textContent;
    const found = text.lastIndexOf(words, start);
    const from = found < 0 ? start : found;
    const ends = [from, from + words.length].map((at) => pointAt(root, Math.min(at, text.length)));
    selection.setBaseAndExtent(...(isBackward ? ends.reverse() : ends).flat());
  };
}

export function patch(parent, trees) {
  const restoreSelection = rememberSelection(parent);
  patchChildren(parent, trees);
  restoreSelection?.();
}
