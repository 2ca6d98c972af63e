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

/** A successful response; anything else is thrown with the server's message. */
export async function call(path, options = {}) {
  for (;;) {
    const key = sessionStorage.getItem(KEY_ITEM);
    const authorization = key ? { authorization: `Bearer ${key}` } : {};
    const headers = { ...options.headers, ...authorization };
    const response = await fetch(path, { ...options, headers });
    if (response.ok) return response;
    if (response.status !== 401) {
      const body = await response.json().catch(() => null);
      throw new Error(body?.error?.message ?? `The server answered ${response.status}.`);
    }
    await askForKey();
  }
}

/** The chunks of a streamed chat completion. */
export async function* streamChat(request, signal) {
  const response = await call("v1/chat/completions", {
    method: "POST",
    headers: { "content-type": "application/json" },
    body: JSON.stringify({ ...request, stream: true, stream_options: { include_usage: true } }),
    signal,
  });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: {"))) {
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
