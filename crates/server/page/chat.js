// The conversation: sending, streaming and stopping.

import { streamChat } from "./api.js";
import { attach, takeAttachments } from "./attachments.js";
import { byId, element } from "./dom.js";
import { withSettings } from "./settings.js";
import { ReplyView, showUserTurn } from "./turns.js";

const prompt = byId("prompt");
let history = [];
/** Stops the reply that is under way, if there is one. */
let running = null;

function setRunning(controller) {
  running = controller;
  const hadFocus = [byId("send"), byId("stop")].includes(document.activeElement);
  byId("send").hidden = Boolean(controller);
  byId("stop").hidden = !controller;
  if (hadFocus) prompt.focus();
}

function setPrompt(text) {
  prompt.value = text;
  fitPrompt();
}

function fitPrompt() {
  prompt.style.height = "auto";
  prompt.style.height = `${prompt.scrollHeight}px`;
}

function summary({ usage, timings }, finishReason) {
  return [
    `${usage.completion_tokens} tokens`,
    timings && `${timings.predicted_per_second.toFixed(1)} tokens/s`,
    `${usage.prompt_tokens_details.cached_tokens} of ${usage.prompt_tokens} prompt tokens cached`,
    finishReason === "length" && "cut short by the token limit",
  ]
    .filter(Boolean)
    .join(" · ");
}

async function streamInto(view, messages, signal) {
  let finishReason;
  for await (const chunk of streamChat(withSettings(messages), signal)) {
    if (chunk.usage) return summary(chunk, finishReason);
    const [{ delta, finish_reason }] = chunk.choices;
    view.grow({ thinking: delta.reasoning_content, text: delta.content });
    finishReason = finish_reason;
  }
  throw new Error("The reply broke off.");
}

async function send() {
  const text = prompt.value.trim();
  if (running || !(text || byId("attachments").childElementCount)) return;
  const images = takeAttachments();
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  const question = { role: "user", content: [...parts, { type: "text", text }] };
  showUserTurn([...images.map((src) => element("img", { src, alt: "Attached image" })), text]);
  setPrompt("");
  setRunning(new AbortController());

  // "New chat" may replace the history while this reply ends.
  const [messages, view] = [history, new ReplyView()];
  try {
    view.finish(await streamInto(view, [...messages, question], running.signal));
  } catch (error) {
    if (running.signal.aborted) {
      view.finish("Stopped");
    } else {
      view.finish(error.message, "failure");
      if (!view.text && !prompt.value) {
        setPrompt(text);
        images.forEach((url) => attach(url));
      }
    }
  }
  // A question that got no answer stays out, or its fault would fail every later turn.
  if (view.text || view.thinking) {
    const reasoning = view.thinking || null;
    messages.push(question, {
      role: "assistant",
      content: view.text,
      reasoning_content: reasoning,
    });
  }
  setRunning(null);
}

export function setUpChat() {
  const stop = () => running?.abort();
  byId("composer").hidden = false;
  byId("composer").addEventListener("submit", (event) => {
    event.preventDefault();
    send();
  });
  prompt.addEventListener("input", fitPrompt);
  prompt.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    send();
  });
  byId("stop").addEventListener("click", stop);
  document.addEventListener("keydown", (event) => event.key === "Escape" && stop());
  byId("clear").addEventListener("click", () => {
    stop();
    history = [];
    prompt.focus();
  });
  prompt.focus();
}
