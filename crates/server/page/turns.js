// How the turns of a conversation look.

import { byId, element, following } from "./dom.js";
import { renderMarkdown } from "./markdown.js";

function show(turn) {
  byId("log").append(turn);
  byId("scroller").scrollTop = byId("scroller").scrollHeight;
  return turn;
}

export function showUserTurn(children) {
  return show(element("article", { className: "user", ariaLabel: "You" }, children));
}

/** A reply, which is drawn at most once a frame as it grows. */
export class ReplyView {
  thinking = "";
  text = "";
  #frame = 0;
  #thoughts = element("div");
  #fold = element("details", { hidden: true }, [
    element("summary", {}, ["Thinking"]),
    this.#thoughts,
  ]);
  #answer = element("div", { className: "answer" });
  #footer = element("footer");
  #article = element("article", { className: "assistant", ariaLabel: "Reply", ariaBusy: "true" });

  constructor() {
    this.#article.append(this.#fold, this.#answer, this.#footer);
    show(this.#article);
  }

  grow({ thinking = "", text = "" }) {
    this.thinking += thinking;
    this.text += text;
    this.#frame ||= requestAnimationFrame(() => following(() => this.#draw()));
  }

  finish(note, className = "") {
    following(() => {
      this.#draw();
      Object.assign(this.#footer, { textContent: note, className });
      this.#article.ariaBusy = "false";
    });
  }

  #draw() {
    cancelAnimationFrame(this.#frame);
    this.#frame = 0;
    this.#thoughts.textContent = this.thinking.trim();
    this.#fold.hidden = !this.#thoughts.textContent;
    // Blocks that have not changed stay, and so does a selection in them.
    const [shown, blocks] = [[...this.#answer.children], renderMarkdown(this.text)];
    const changed = blocks.findIndex((block, index) => !block.isEqualNode(shown[index] ?? null));
    const kept = changed < 0 ? blocks.length : changed;
    for (const block of shown.slice(kept)) block.remove();
    this.#answer.append(...blocks.slice(kept));
  }
}
