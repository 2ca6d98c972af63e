// What a reader does to a conversation: ask, stop, retry, edit, and make room.

import { current, fire, running, save, startNew } from "./conversation.js";
import { notify, offerUndo } from "./dom.js";
import { chosenModel } from "./models.js";
import { isEmpty, requestFor, streamInto, wasNotSent } from "./reply.js";
import { scrollToEnd } from "./scrolling.js";
import { checkSettings } from "./settings.js";

const SAVE_INTERVAL = 2000;
export const TOO_LONG = "context_length_exceeded";

export const stop = () => running.get(current)?.abort();

/** Says why not, if a request cannot be made. */
export function canAsk() {
  if (running.has(current)) return false;
  const chats = chosenModel()?.kiln.chats;
  notify(chats ? "" : "Choose a model that chats.");
  return chats && checkSettings();
}

export function addQuestion(conversation, question) {
  const [firstLine] = (question.text || question.attachments[0].name).split("\n");
  conversation.title ||= firstLine.slice(0, 80);
  conversation.messages.push(question);
}

/** Adds a reply, which `produce` fills. It returns the note that stands under the reply. */
export async function addReply(conversation, fields, produce) {
  const reply = {
    role: "assistant",
    text: "",
    thinking: "",
    status: "running",
    note: "",
    ...fields,
  };
  const controller = new AbortController();
  const keep = () => {
    save(conversation);
    if (conversation === current) fire("turns");
  };
  conversation.messages.push(reply);
  Object.assign(conversation, { updated: Date.now(), model: reply.model });
  running.set(conversation, controller);
  keep();
  scrollToEnd();
  const saving = setInterval(keep, SAVE_INTERVAL);
  try {
    Object.assign(reply, { note: await produce(reply, controller), status: "done" });
  } catch (error) {
    const isStopped = controller.signal.reason?.name === "AbortError";
    const failure = { status: "failed", note: error.message, code: error.code };
    Object.assign(reply, isStopped ? { status: "stopped", note: "Stopped" } : failure);
  }
  clearInterval(saving);
  running.delete(conversation);
  keep();
  return reply;
}

function answer(conversation, model = chosenModel().id) {
  const request = requestFor(conversation, model);
  const draw = () => conversation === current && fire("turns");
  return addReply(conversation, { model }, (reply, stopper) =>
    streamInto(reply, request, stopper, draw),
  );
}

/** The last question, if it failed with no answer. */
export function unsentQuestion() {
  const at = current.messages.length - 2;
  return at >= 0 && wasNotSent(current.messages, at) ? current.messages[at] : null;
}

export function ask(question) {
  offerUndo();
  // The same words again are a retry.
  if (JSON.stringify(unsentQuestion()) === JSON.stringify(question)) current.messages.length -= 2;
  addQuestion(current, question);
  answer(current);
}

/** Puts `question` in the place of the one at `at`, and drops what follows. */
export function askAgain(at, question = current.messages[at]) {
  if (!canAsk()) return false;
  const conversation = current;
  const { messages, firstSent } = conversation;
  conversation.messages = [...messages.slice(0, at), question];
  conversation.firstSent = at < firstSent ? 0 : firstSent;
  offerUndo();
  if (!messages.slice(at + 1).every(isEmpty)) {
    offerUndo(
      messages.length > at + 2 ? "Later messages were replaced." : "The reply was replaced.",
      () => {
        running.get(conversation)?.abort();
        save(Object.assign(conversation, { messages, firstSent }));
        fire("turns");
      },
    );
  }
  answer(conversation);
  return true;
}

/** Whether the model is sent any message before the one at `at`. */
export function hasHistory({ messages, firstSent }, at) {
  const isSent = (message, place) => message.role === "user" && !wasNotSent(messages, place);
  return messages
    .slice(0, at)
    .some((message, place) => place >= firstSent && isSent(message, place));
}

/** Halves what the model sees of the earlier turns, until the last question fits. */
export async function leaveOutOldest() {
  if (!canAsk()) return;
  const [conversation, model, at] = [current, chosenModel().id, current.messages.length - 2];
  let reply;
  do {
    conversation.messages.pop();
    conversation.firstSent += 2 * Math.ceil((at - conversation.firstSent) / 4);
    reply = await answer(conversation, model);
  } while (reply.code === TOO_LONG && hasHistory(conversation, at));
}

export function includeOldest() {
  current.firstSent = 0;
  save(current);
  fire("turns");
}

export function askInNewChat() {
  if (!canAsk()) return;
  const [question] = current.messages.splice(-2);
  save(current);
  startNew();
  ask(question);
}
