// How the turns of a conversation look. Each message keeps its view, which is updated in place.

import { attachmentView } from "./attachments.js";
import {
  TOO_LONG,
  askAgain,
  askInNewChat,
  hasHistory,
  includeOldest,
  leaveOutOldest,
} from "./chat.js";
import { changes, current, running } from "./conversation.js";
import { button, byId, copy, element, onEnter, setChildren, setText } from "./dom.js";
import { MarkdownView } from "./markdown.js";
import { patch } from "./patch.js";
import { wasNotSent } from "./reply.js";
import { scrollToEnd } from "./scrolling.js";
import { server } from "./server.js";

/** The audio of a transcription's question, which is not stored. */
export const sounds = new WeakMap();
const views = new WeakMap();

const placeOf = (message) => current.messages.indexOf(message);
const copyButton = (message) => button("Copy", ({ target }) => copy(message.text, target));

class QuestionView {
  #bubble = element("div", { className: "bubble" });
  #note = element("span");
  #edit = button("Edit", () => this.#openEditor());
  #footer;

  constructor(message) {
    this.message = message;
    const sound = sounds.has(message)
      ? [element("audio", { controls: true, src: sounds.get(message) })]
      : [];
    this.#bubble.append(...message.attachments.map(attachmentView), message.text, ...sound);
    this.#footer = element("footer", {}, [this.#note, copyButton(message), this.#edit]);
    this.node = element("article", { className: "user", ariaLabel: "You" }, [
      this.#bubble,
      this.#footer,
    ]);
  }

  update(at) {
    const isLeftOut = wasNotSent(current.messages, at) && at + 2 < current.messages.length;
    setText(this.#note, isLeftOut ? "Not sent" : "");
    this.node.classList.toggle("unseen", isLeftOut || at < current.firstSent);
    this.#edit.hidden = Boolean(this.message.isAudio);
    this.#edit.disabled = running.has(current);
  }

  #openEditor() {
    const { message } = this;
    let { attachments } = message;
    const field = element("textarea", { value: message.text, rows: 4, ariaLabel: "Edited text" });
    const close = () => {
      this.node.replaceChildren(this.#bubble, this.#footer);
      byId("prompt").focus();
    };
    const send = () => {
      const edited = { ...message, text: field.value.trimEnd(), attachments };
      if ((edited.text || attachments.length) && askAgain(placeOf(message), edited)) close();
    };
    const remover = (attachment) =>
      button(`Remove ${attachment.name}`, ({ target }) => {
        attachments = attachments.filter((other) => other !== attachment);
        target.remove();
      });
    onEnter(field, send);
    field.addEventListener("keydown", ({ key }) => key === "Escape" && close());
    const actions = [
      ...attachments.map(remover),
      button("Cancel", close),
      button("Save and send", send, "primary"),
    ];
    this.node.replaceChildren(element("div", { className: "editor" }, [field, ...actions]));
    field.focus();
  }
}

function tooLong({ note }, isConversation) {
  const [, tokens, context] = note.match(/(\d+) tokens > (\d+)/) ?? [];
  const sizes = tokens ? `: it has ${tokens} tokens, and the model takes ${context}` : "";
  return isConversation
    ? `This conversation is too long for the model${sizes}.`
    : `This message is too long for the model${sizes}. Edit it, or choose another model.`;
}

class ReplyView {
  answer = new MarkdownView();
  #thoughts = element("div");
  #fold = element("details", {}, [element("summary", {}, ["Thinking"]), this.#thoughts]);
  #problem = element("p", { className: "failure", role: "alert" });
  #note = element("span");
  #footer = element("footer");
  #buttons;

  constructor(message) {
    this.message = message;
    this.#buttons = {
      copy: copyButton(message),
      retry: button("Retry", () => askAgain(placeOf(message) - 1) && byId("prompt").focus()),
      shorten: button("Leave out the oldest messages", leaveOutOldest),
      move: button("Ask in a new chat", askInNewChat),
    };
    const parts = [this.#fold, this.answer.node, this.#problem, this.#footer];
    this.node = element("article", { className: "assistant", ariaLabel: "Reply" }, parts);
  }

  update(at) {
    const { text, thinking, status, note, code, model, isAudio } = this.message;
    const isLast = at === current.messages.length - 1;
    const isBusy = status === "running" && isLast && running.has(current);
    const isFull = code === TOO_LONG && hasHistory(current, at - 1);
    this.node.ariaBusy = String(isBusy);
    this.node.classList.toggle("unseen", at < current.firstSent);
    this.node.classList.toggle("failed", status === "failed" && isLast);
    this.#fold.hidden = !thinking.trim();
    patch(this.#thoughts, [thinking.trim()]);
    if (isAudio) patch(this.answer.node, [{ tag: "p", children: [text] }]);
    else this.answer.show(text);

    const problem = code === TOO_LONG ? tooLong(this.message, isFull) : note;
    setText(this.#problem, status === "failed" ? problem : "");
    setText(this.#note, { running: "Unfinished", failed: "" }[status] ?? note);
    this.#note.title = model ?? "";
    const { copy, retry, shorten, move } = this.#buttons;
    retry.disabled = running.has(current);
    const waysOn = isFull && isLast ? [shorten, move] : [];
    const shown = [...waysOn, text && copy, !isAudio && retry, this.#note].filter(Boolean);
    setChildren(this.#footer, isBusy ? [] : shown);
  }
}

const divider = element("p", { className: "divider" }, [
  "The model no longer sees the messages above.",
  button("Include them", includeOldest),
]);

function draw() {
  const nodes = current.messages.map((message, at) => {
    if (!views.has(message))
      views.set(message, new (message.role === "user" ? QuestionView : ReplyView)(message));
    views.get(message).update(at);
    return views.get(message).node;
  });
  if (current.firstSent) nodes.splice(current.firstSent, 0, divider);
  setChildren(byId("log"), nodes);
}

export function setUpTurns() {
  let [frame, shown] = [0, null];
  changes.addEventListener("turns", () => {
    frame ||= requestAnimationFrame(() => {
      frame = 0;
      draw();
    });
  });
  // At once, so that no button of the last conversation is left to act on this one.
  changes.addEventListener("opened", () => {
    draw();
    if (shown !== current) scrollToEnd();
    shown = current;
  });
  server.addEventListener("back", () =>
    current.messages.forEach((it) => views.get(it)?.answer?.mend()),
  );
}
