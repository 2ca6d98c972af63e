// The conversations, and the one that is shown, which the address names. It fires "opened" when
// all of the page must be drawn again, "turns" for the messages, and "list" for the list.

import { notify } from "./dom.js";
import * as store from "./store.js";

const BLANK_LIFETIME = 24 * 3600 * 1000;

export const changes = new EventTarget();
/** By id. One has its `messages` only once it has been opened. */
export const conversations = new Map();
/** For each conversation with a reply under way in this tab, what stops it. */
export const running = new Map();
export let current = null;

const otherTabs = new BroadcastChannel("kiln");
const noContents = () => ({ messages: [], firstSent: 0, attached: [] });

export const fire = (name) => changes.dispatchEvent(new Event(name));
export const newestFirst = () => [...conversations.values()].sort((a, b) => b.updated - a.updated);

export function titleOf({ title, draft }) {
  return title || draft.trim().slice(0, 80) || "New chat";
}

function announce(written, id) {
  fire("list");
  return written.then(
    () => otherTabs.postMessage(id),
    (error) => notify(`This browser cannot keep the conversation: ${error.message || error.name}.`),
  );
}

/** Saves the title, the draft, the model and the settings. */
export function saveSummary(conversation, withContents = false) {
  const { id, messages, attached, draft } = conversation;
  // A reply may end after its conversation was deleted.
  if (conversations.get(id) !== conversation) return;
  if (messages) conversation.isBlank = !(messages.length || attached.length || draft.trim());
  announce(store.writeConversation(conversation, withContents), id);
}

export const save = (conversation) => saveSummary(conversation, true);

export async function withContents(conversation) {
  if (conversation.messages) return conversation;
  const contents = await store.readContents(conversation.id);
  return conversation.messages ? conversation : Object.assign(conversation, noContents(), contents);
}

function show(conversation) {
  current = conversation;
  notify();
  ["opened", "turns", "list"].forEach(fire);
}

/** A new conversation, with the model and the settings of the last. */
export function startNew({ replacesAddress = false } = {}) {
  const { model = null, settings = {} } = current ?? newestFirst()[0] ?? {};
  const id = crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);
  const summary = { id, title: "", updated: Date.now(), isBlank: true, draft: "" };
  conversations.set(id, { ...summary, model, settings: { ...settings }, ...noContents() });
  history[replacesAddress ? "replaceState" : "pushState"](null, "", `#${id}`);
  show(conversations.get(id));
}

async function followAddress() {
  const named = conversations.get(location.hash.slice(1));
  if (!named) return startNew({ replacesAddress: true });
  await withContents(named);
  if (location.hash === `#${named.id}`) show(named);
}

/** Returns what brings it back. */
export async function remove(conversation) {
  await withContents(conversation);
  running.get(conversation)?.abort();
  conversations.delete(conversation.id);
  announce(store.eraseConversation(conversation.id), conversation.id);
  if (conversation === current) startNew({ replacesAddress: true });
  return () => {
    conversations.set(conversation.id, conversation);
    save(conversation);
    location.hash = conversation.id;
  };
}

/** Takes over what another tab saved, so that neither writes over the other. */
async function readAgain(id) {
  const known = conversations.get(id);
  const summary = await store.readSummary(id);
  const contents = known?.messages && (await store.readContents(id));
  if (running.has(known)) return;
  if (!summary) {
    conversations.delete(id);
    return known === current ? startNew({ replacesAddress: true }) : fire("list");
  }
  // Messages that have not changed keep their views.
  const isSame = (message, at) => JSON.stringify(message) === JSON.stringify(known.messages[at]);
  const keep = (message, at) => (isSame(message, at) ? known.messages[at] : message);
  if (contents) contents.messages = contents.messages.map(keep);
  conversations.set(id, Object.assign(known ?? {}, summary, contents));
  if (known === current) show(known);
  else fire("list");
}

export async function loadConversations() {
  let problem;
  try {
    await store.openStore();
    for (const summary of await store.readSummaries()) {
      const isForgotten = summary.isBlank && Date.now() - summary.updated > BLANK_LIFETIME;
      if (isForgotten) await store.eraseConversation(summary.id);
      else conversations.set(summary.id, summary);
    }
  } catch (error) {
    problem =
      error.name === "VersionError"
        ? "A later Kiln saved this browser's conversations. They are left as they are, and new ones are not kept."
        : `This browser cannot keep conversations: ${error.message}`;
  }
  await followAddress();
  notify(problem);
  addEventListener("hashchange", followAddress);
  otherTabs.addEventListener("message", ({ data }) => readAgain(data));
  addEventListener("pagehide", () => [...running.keys()].forEach(save));
}
