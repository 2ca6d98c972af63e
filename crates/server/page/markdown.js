// The Markdown that models write, as DOM nodes. HTML stays text, and an image becomes a link, so
// that a reply can neither run nor load anything.

import { element } from "./dom.js";

const FENCE = /^(\s*)(`{3,}(?=[^`]*$)|~{3,})/;
const HEADING = /^ {0,3}(#{1,6})\s+(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)([-*+]|\d{1,9}[.)]) +/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[-:| ]+$/;
// A reply that is one long run of markers must not overflow the stack.
const MAX_DEPTH = 12;

const INLINE = new RegExp(
  [
    /\\(?<escaped>[\\`*_~[\]#|>!-])/,
    /(?<ticks>`{1,3})(?<code>.+?)\k<ticks>/,
    /!?\[(?<label>[^[\]]*)\]\((?<url>https?:\/\/[^\s)]+)\)/,
    /\*\*(?<strong>\S(?:.*?\S)??\*?)\*\*/,
    /~~(?<del>\S(?:.*?\S)??)~~/,
    /(?<![\w*])(?<mark>[*_])(?<em>[^\s*_](?:.*?\S)??)\k<mark>(?![\w*])/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "g",
);

function span({ escaped, code, label, url, strong, del, em }, depth) {
  if (escaped) return escaped;
  if (code) return element("code", {}, [code]);
  if (url) return element("a", { href: url, target: "_blank", rel: "noreferrer" }, [label || url]);
  const [tag, text] = Object.entries({ strong, del, em }).find(([, text]) => text);
  return element(tag, {}, inline(text, depth + 1));
}

function inline(text, depth = 0) {
  if (depth > MAX_DEPTH) return [text];
  const nodes = [];
  let end = 0;
  for (const match of text.matchAll(INLINE)) {
    nodes.push(text.slice(end, match.index), span(match.groups, depth));
    end = match.index + match[0].length;
  }
  return [...nodes, text.slice(end)];
}

/** Removes and returns the leading lines that belong. */
function takeWhile(lines, belongs) {
  const count = lines.findIndex((line) => !belongs(line));
  return lines.splice(0, count < 0 ? lines.length : count);
}

const indentOf = (line) => line.length - line.trimStart().length;
const outdent = (line, width) => line.slice(Math.min(width, indentOf(line)));
const startsBlock = (line) => [FENCE, HEADING, RULE, QUOTE, ITEM].some((start) => start.test(line));
const startsTable = (lines, at) => lines[at].includes("|") && TABLE_RULE.test(lines[at + 1] ?? "");

/** An open fence runs to the end, which is how a block looks while it streams. */
function codeBlock(lines) {
  const [, indent, fence] = lines.shift().match(FENCE);
  const code = takeWhile(lines, (line) => !line.trimStart().startsWith(fence));
  lines.shift();
  const text = code.map((line) => outdent(line, indent.length)).join("\n");
  return element("pre", { tabIndex: 0 }, [element("code", {}, [text])]);
}

function heading(lines) {
  const [, hashes, text] = lines.shift().match(HEADING);
  // The page's own headings take the first two levels.
  return element(`h${Math.min(hashes.length + 2, 6)}`, {}, inline(text));
}

function list(lines, depth) {
  const numberOf = (line) => parseInt(line.match(ITEM)[2], 10);
  const start = numberOf(lines[0]);
  const node = Number.isNaN(start) ? element("ul") : element("ol", { start });
  const isSibling = (line) =>
    ITEM.test(line) && Number.isNaN(numberOf(line)) === Number.isNaN(start);
  while (lines.length && isSibling(lines[0])) {
    const [marker, indent] = lines[0].match(ITEM);
    const first = lines.shift().slice(marker.length);
    const rest = takeWhile(lines, (line) => !line.trim() || indentOf(line) > indent.length + 1);
    const item = [first, ...rest.map((line) => outdent(line, marker.length))];
    node.append(element("li", {}, blocks(item, depth + 1)));
  }
  return node;
}

function table(lines) {
  const row = (line, tag) => {
    const cells = line
      .trim()
      .replace(/^\||\|$/g, "")
      .split(/(?<!\\)\|/);
    return element(
      "tr",
      {},
      cells.map((cell) => element(tag, {}, inline(cell.trim()))),
    );
  };
  const [head, , ...body] = takeWhile(lines, (line) => line.includes("|"));
  return element("table", {}, [row(head, "th"), ...body.map((line) => row(line, "td"))]);
}

function paragraph(lines) {
  const ends = (line, at) =>
    at > 0 && (!line.trim() || startsBlock(line) || startsTable(lines, at));
  const count = lines.findIndex(ends);
  return element("p", {}, inline(lines.splice(0, count < 0 ? lines.length : count).join("\n")));
}

/** Removes one block from the front of `lines`. */
function block(lines, depth) {
  const [line] = lines;
  if (depth > MAX_DEPTH) return paragraph(lines);
  if (FENCE.test(line)) return codeBlock(lines);
  if (HEADING.test(line)) return heading(lines);
  if (RULE.test(line)) {
    lines.shift();
    return element("hr");
  }
  if (QUOTE.test(line)) {
    const quoted = takeWhile(lines, (line) => QUOTE.test(line));
    return element(
      "blockquote",
      {},
      blocks(
        quoted.map((line) => line.replace(QUOTE, "")),
        depth + 1,
      ),
    );
  }
  if (ITEM.test(line)) return list(lines, depth);
  return startsTable(lines, 0) ? table(lines) : paragraph(lines);
}

function blocks(lines, depth) {
  const nodes = [];
  while (lines.length) {
    if (lines[0].trim()) nodes.push(block(lines, depth));
    else lines.shift();
  }
  return nodes;
}

export const renderMarkdown = (text) => blocks(text.split(/\r?\n/), 0);
