// From a conversation to a request, and from its stream to a reply.

import { Failure, streamChat } from "./api.js";
import { server } from "./server.js";
import { requestFields } from "./settings.js";

/** A stream has a keep-alive each second. */
const MAX_SILENCE = 6000;

export const isEmpty = (reply) => !reply.text && !reply.thinking;

/** A question that failed with no answer stays out, or its fault would fail every later turn. */
export function wasNotSent(messages, at) {
  const reply = messages[at + 1];
  return messages[at].role === "user" && reply?.status === "failed" && isEmpty(reply);
}

function partsOf({ text, attachments }) {
  const attached = attachments.map(({ name, url, text }) =>
    url ? { type: "image_url", image_url: { url } } : { type: "text", text: `${name}\n${text}\n` },
  );
  return text ? [...attached, { type: "text", text }] : attached;
}

/** The request for what a conversation shows. */
export function requestFor({ messages, firstSent, settings }, model) {
  const sent = settings.system?.trim() ? [{ role: "system", content: settings.system }] : [];
  messages.forEach((message, at) => {
    if (at < firstSent || wasNotSent(messages, at)) return;
    if (message.role === "assistant") {
      const { text: content, thinking } = message;
      if (isEmpty(message)) return;
      sent.push({ role: "assistant", content, reasoning_content: thinking || null });
    } else if (sent.at(-1)?.role === "user") {
      // The question before was stopped with no answer, and many templates want turns to alternate.
      sent.at(-1).content.push({ type: "text", text: "\n\n" }, ...partsOf(message));
    } else {
      sent.push({ role: "user", content: partsOf(message) });
    }
  });
  return { model, messages: sent, ...requestFields(settings) };
}

function summary({ usage, timings }, finishReason, request) {
  const limit = usage.completion_tokens === request.max_tokens ? "Max tokens" : "a full context";
  return [
    `${usage.completion_tokens} tokens`,
    timings && `${timings.predicted_per_second.toFixed(1)} tokens/s`,
    `${usage.prompt_tokens_details.cached_tokens} of ${usage.prompt_tokens} prompt tokens cached`,
    finishReason === "length" && `cut short by ${limit}`,
  ]
    .filter(Boolean)
    .join(" · ");
}

/** Grows `reply`, and returns its figures. A server that falls silent is given up. */
export async function streamInto(reply, request, controller, onGrowth) {
  let [heard, finishReason, figures] = [performance.now(), null, ""];
  const giveUpIfSilent = () => {
    if (server.metrics || performance.now() - heard < MAX_SILENCE) return;
    controller.abort(new Failure("The server has stopped answering.", "unreachable"));
  };
  server.addEventListener("polled", giveUpIfSilent);
  try {
    const chunks = streamChat(request, controller.signal, () => (heard = performance.now()));
    for await (const chunk of chunks) {
      for (const { delta, finish_reason } of chunk.choices) {
        reply.thinking += delta.reasoning_content ?? "";
        reply.text += delta.content ?? "";
        finishReason = finish_reason;
      }
      if (chunk.usage) figures = summary(chunk, finishReason, request);
      onGrowth();
    }
    return figures;
  } catch (error) {
    throw controller.signal.aborted ? controller.signal.reason : error;
  } finally {
    server.removeEventListener("polled", giveUpIfSilent);
  }
}
