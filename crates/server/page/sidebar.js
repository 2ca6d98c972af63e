// The list of conversations.

import {
  changes,
  current,
  newestFirst,
  remove,
  running,
  saveSummary,
  startNew,
  titleOf,
} from "./conversation.js";
import { button, byId, element, offerUndo, onEnter, setChildren, setText } from "./dom.js";
import { download } from "./export.js";

const menu = byId("menu");
const items = new WeakMap();

function rename(conversation) {
  const [link] = items.get(conversation).children;
  const field = element("input", { value: titleOf(conversation), ariaLabel: "Title" });
  onEnter(field, () => field.blur());
  field.addEventListener("keydown", (event) => {
    if (event.key !== "Escape") return;
    event.preventDefault();
    field.value = "";
    field.blur();
  });
  field.addEventListener("blur", () => {
    conversation.title = field.value.trim() || conversation.title;
    field.remove();
    link.hidden = false;
    saveSummary(conversation);
  });
  link.hidden = true;
  link.after(field);
  field.select();
}

/** On a narrow screen the list lies over the conversation. */
function showConversation() {
  byId("toggle-list").ariaExpanded = "false";
  byId("prompt").focus();
}

async function removeWithUndo(conversation) {
  offerUndo(`“${titleOf(conversation)}” was deleted.`, await remove(conversation));
  showConversation();
}

function openMenu(conversation, opener) {
  const actions = {
    Rename: () => rename(conversation),
    "Export as Markdown": () => download(conversation, "md"),
    "Export as JSON": () => download(conversation, "json"),
    Delete: () => removeWithUndo(conversation),
  };
  const entry = ([label, act]) =>
    button(label, () => {
      menu.hidePopover();
      act();
    });
  menu.replaceChildren(...Object.entries(actions).map(entry));
  menu.showPopover();
  const { right, bottom } = opener.getBoundingClientRect();
  menu.style.left = `${right - menu.offsetWidth}px`;
  menu.style.top = `${Math.min(bottom, innerHeight - menu.offsetHeight)}px`;
  menu.firstChild.focus();
}

function item(conversation) {
  if (!items.has(conversation)) {
    const link = element("a", { href: `#${conversation.id}`, onclick: showConversation });
    const opener = button("⋯", () => openMenu(conversation, opener));
    items.set(conversation, element("li", {}, [link, opener]));
  }
  const node = items.get(conversation);
  setText(node.firstChild, titleOf(conversation));
  node.firstChild.ariaCurrent = conversation === current ? "page" : null;
  node.lastChild.ariaLabel = `Actions for ${titleOf(conversation)}`;
  node.classList.toggle("running", running.has(conversation));
  return node;
}

export function setUpSidebar() {
  changes.addEventListener("list", () => {
    setChildren(
      byId("conversations"),
      newestFirst()
        .filter(({ isBlank }) => !isBlank)
        .map(item),
    );
    document.title = current.title ? `${current.title} · Kiln` : "Kiln";
  });
  byId("new-chat").addEventListener("click", () => {
    if (!current.isBlank) startNew();
    showConversation();
  });
}
