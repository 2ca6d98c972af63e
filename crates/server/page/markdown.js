// Shows a reply's Markdown, which the server parses and colours. Until it has, text is plain.

import { post } from "./api.js";
import { copy, element, sleep } from "./dom.js";
import { patch } from "./patch.js";

const PATIENCE = 30_000;

/** Returns what runs `work`, or runs it once more. Its rests leave the cores to the model. */
function paced(work, leastRest) {
  let [isWanted, isRunning] = [false, false];
  return async () => {
    isWanted = true;
    if (isRunning) return;
    for (isRunning = true; isWanted;) {
      isWanted = false;
      const began = performance.now();
      await work();
      await sleep(leastRest + Math.min(2 * (performance.now() - began), 10 * leastRest));
    }
    isRunning = false;
  };
}

const ask = (path, body) =>
  post(`page/${path}`, body, { patience: PATIENCE })
    .then((response) => response.json())
    .catch(() => null);

export class MarkdownView {
  node = element("div", { className: "answer" });
  #text = "";
  #parsed = { text: "", trees: [] };
  #hasFailed = false;
  /** The blocks of code as they were last drawn, and the colours for the start of each. */
  #blocks = [];
  #colours = [];

  constructor() {
    this.node.addEventListener("click", ({ target }) => {
      if (target.matches(".copy")) copy(target.closest(".code").textContent, target);
    });
  }

  show(text) {
    if (text === this.#text) return;
    this.#text = text;
    this.#parse();
  }

  /** Asks again for what the server did not give. */
  mend() {
    if (this.#hasFailed) this.#parse();
  }

  #parse = paced(async () => {
    const text = this.#text;
    const trees = await ask("markdown", { text });
    this.#hasFailed = !trees;
    if (trees) this.#parsed = { text, trees };
    this.#draw();
    if (trees) this.#colour();
  }, 30);

  #colour = paced(async () => {
    for (const [at, { language, code }] of this.#blocks.entries()) {
      const known = this.#colours[at];
      if (!language || (known?.code === code && known.language === language)) continue;
      const spans = await ask("highlight", { language, code });
      if (!spans) return;
      this.#colours[at] = { language, code, spans };
      this.#draw();
    }
  }, 300);

  #draw() {
    this.#blocks = [];
    const trees = this.#parsed.trees.map((tree) => this.#withCode(tree));
    const rest = this.#hasFailed && this.#text.slice(this.#parsed.text.length);
    patch(this.node, rest ? [...trees, { tag: "p", children: [rest] }] : trees);
  }

  #withCode(tree) {
    if (typeof tree === "string") return tree;
    if (tree.tag !== "pre")
      return { ...tree, children: tree.children.map((it) => this.#withCode(it)) };
    const [language, [code]] = [tree.attributes["data-language"], tree.children];
    const known = this.#colours[this.#blocks.push({ language, code }) - 1];
    // A closing fence counts as code until it is whole, so the code may also have shrunk.
    let rest = code;
    const spans = [];
    for (const [name, text] of known?.spans ?? []) {
      if (!rest.startsWith(text)) break;
      spans.push({ tag: "span", attributes: { class: name }, children: [text] });
      rest = rest.slice(text.length);
    }
    const copier = { tag: "button", attributes: { class: "copy", "aria-label": "Copy code" } };
    const bar = { tag: "div", attributes: tree.attributes, children: [copier] };
    const lines = { tag: "pre", attributes: { tabindex: "0" }, children: [...spans, rest] };
    return { tag: "div", attributes: { class: "code" }, children: [bar, lines] };
  }
}
