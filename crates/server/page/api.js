// Calls the server, asking for its API key when it wants one.

import { byId } from "./dom.js";

const KEY_ITEM = "kiln-api-key";
let keyQuestion = null;

/** Requests that are refused together share one question. */
function askForKey() {
  keyQuestion ??= new Promise((resolve) => {
    const [dialog, input] = [byId("key-dialog"), byId("key")];
    byId("key-advice").textContent = sessionStorage.getItem(KEY_ITEM)
      ? "That key was refused."
      : "It is kept in this tab only.";
    const answer = () => {
      if (input.validity.valid) sessionStorage.setItem(KEY_ITEM, input.value.trim());
      input.value = "";
      keyQuestion = null;
      resolve();
    };
    dialog.addEventListener("close", answer, { once: true });
    dialog.showModal();
  });
  return keyQuestion;
}

/** A failure in words for the reader. `code` is the API's, or "unreachable". */
export class Failure extends Error {
  constructor(message, code) {
    super(message);
    this.code = code;
  }
}

function unreachable() {
  throw new Failure("The server cannot be reached. Is it still running?", "unreachable");
}

/** A successful response. `patience` is in milliseconds, and leaves out a wait for the key. */
export async function call(path, { patience, ...options } = {}) {
  for (;;) {
    const key = sessionStorage.getItem(KEY_ITEM);
    const authorization = key ? { authorization: `Bearer ${key}` } : {};
    const headers = { ...options.headers, ...authorization };
    const signal = patience ? AbortSignal.timeout(patience) : options.signal;
    const response = await fetch(path, { ...options, headers, signal }).catch(unreachable);
    if (response.ok) return response;
    if (response.status !== 401) {
      const { error } = await response.json().catch(() => ({}));
      throw new Failure(error?.message ?? `The server answered ${response.status}.`, error?.code);
    }
    if (key === sessionStorage.getItem(KEY_ITEM)) await askForKey();
  }
}

export function post(path, body, options = {}) {
  const headers = { "content-type": "application/json" };
  return call(path, { method: "POST", headers, body: JSON.stringify(body), ...options });
}

/** The chunks of a streamed chat completion. `onBytes` also hears its keep-alives. */
export async function* streamChat(request, signal, onBytes) {
  const body = { ...request, stream: true, stream_options: { include_usage: true } };
  const response = await post("v1/chat/completions", body, { signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const next = () => reader.read().catch(() => ({ done: true }));
  let unfinished = "";
  for (let read = await next(); !read.done; read = await next()) {
    onBytes();
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (!line.startsWith("data: {")) continue;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Failure(chunk.error.message, chunk.error.code);
      yield chunk;
    }
  }
  throw new Failure("The server went away before the reply was finished.", "unreachable");
}
