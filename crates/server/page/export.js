// Saves a conversation as a file.

import { titleOf, withContents } from "./conversation.js";
import { element } from "./dom.js";
import { requestFor } from "./reply.js";

function attachmentText({ name, url, text }) {
  if (url) return `![${name}](${url})`;
  const fence =
    (text.match(/`{3,}/g) ?? []).reduce((a, b) => (b.length > a.length ? b : a), "``") + "`";
  return `${name}\n\n${fence}\n${text}\n${fence}`;
}

function asMarkdown(conversation) {
  const { messages, settings } = conversation;
  const turn = ({ role, model, thinking, attachments = [], text }) => [
    `## ${role === "user" ? "You" : model}`,
    thinking?.trim().replace(/^(?=.|\n)/gm, "> "),
    ...attachments.map(attachmentText),
    text,
  ];
  const system = settings.system ? ["## System", settings.system] : [];
  return `${[`# ${titleOf(conversation)}`, ...system, ...messages.flatMap(turn)].filter(Boolean).join("\n\n")}\n`;
}

/** As the body of a chat completion request, which other programs read. */
const asJson = (conversation) =>
  JSON.stringify(requestFor({ ...conversation, firstSent: 0 }, conversation.model), null, 2);

export async function download(conversation, extension) {
  const text = { md: asMarkdown, json: asJson }[extension](await withContents(conversation));
  const href = URL.createObjectURL(new Blob([text]));
  element("a", { href, download: `${titleOf(conversation)}.${extension}` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
