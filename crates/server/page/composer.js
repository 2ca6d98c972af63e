// The box, which holds the draft of the conversation that is shown.

import { attachmentView, readAttachment } from "./attachments.js";
import { ask, askAgain, canAsk, stop, unsentQuestion } from "./chat.js";
import { changes, current, running, save, saveSummary } from "./conversation.js";
import { byId, element, notify, onEnter, onFilesChosen, onSingleClick } from "./dom.js";
import { chosenModel } from "./models.js";

const prompt = byId("prompt");
/** Files are read in turn, and a message waits for those that were chosen before it. */
let reading = Promise.resolve();

function drawDraft() {
  if (prompt.value !== current.draft) prompt.value = current.draft;
  // A hidden copy of the text gives the box its height.
  prompt.parentElement.dataset.text = current.draft;
}

function drawAttached() {
  const item = (attachment) => {
    const onclick = () => {
      current.attached = current.attached.filter((other) => other !== attachment);
      save(current);
      drawAttached();
      prompt.focus();
    };
    const properties = { type: "button", ariaLabel: `Remove ${attachment.name}`, onclick };
    return element("li", {}, [element("button", properties, [attachmentView(attachment), "×"])]);
  };
  byId("attachments").replaceChildren(...current.attached.map(item));
}

function drawButtons() {
  const hadFocus = [byId("send"), byId("stop")].includes(document.activeElement);
  byId("send").hidden = running.has(current);
  byId("stop").hidden = !running.has(current);
  if (hadFocus && document.activeElement.hidden !== false) prompt.focus();
}

/** Adds words where the cursor is, or at the end if another conversation is shown by now. */
export function insertWords(conversation, words) {
  const { draft } = conversation;
  const at = conversation === current ? prompt.selectionEnd : draft.length;
  const start = draft.slice(0, at).replace(/\S$/, "$& ") + words;
  conversation.draft = start + draft.slice(at).replace(/^\S/, " $&");
  saveSummary(conversation);
  if (conversation !== current) return;
  drawDraft();
  prompt.focus();
  prompt.setSelectionRange(start.length, start.length);
}

function attach(files) {
  const [conversation, model] = [current, chosenModel()];
  reading = reading.then(async () => {
    const problems = [];
    for (const file of files) {
      await readAttachment(file, model).then(
        (attachment) => conversation.attached.push(attachment),
        (error) => problems.push(`Cannot attach ${file.name}: ${error.message}.`),
      );
    }
    notify(problems.join("\n"));
    save(conversation);
    drawAttached();
    prompt.focus();
  });
}

async function send() {
  await reading;
  const question = { role: "user", text: current.draft.trimEnd(), attachments: current.attached };
  if (!question.text && !question.attachments.length) {
    if (unsentQuestion()) askAgain(current.messages.length - 2);
  } else if (canAsk()) {
    question.text = question.text.replace(/^\s*\n/, "");
    Object.assign(current, { draft: "", attached: [] });
    drawDraft();
    drawAttached();
    ask(question);
  }
}

export function setUpComposer() {
  changes.addEventListener("opened", () => {
    drawDraft();
    drawAttached();
  });
  changes.addEventListener("turns", drawButtons);
  prompt.addEventListener("input", () => {
    current.draft = prompt.value;
    drawDraft();
    saveSummary(current);
  });
  onEnter(prompt, send);
  onSingleClick(byId("send"), send);
  onSingleClick(byId("stop"), stop);
  document.addEventListener("keydown", (event) => {
    const closesSomething = event.defaultPrevented || document.querySelector(":popover-open");
    if (event.key === "Escape" && !event.isComposing && !closesSomething) stop();
  });

  onFilesChosen(byId("attach"), byId("files"), attach);
  prompt.addEventListener("paste", ({ clipboardData }) => {
    // A word processor puts a picture of the text beside the text.
    const isText = clipboardData.types.includes("text/rtf");
    if (clipboardData.files.length && !isText) attach([...clipboardData.files]);
  });
  for (const name of ["dragover", "drop"]) {
    document.addEventListener(name, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      if (name === "drop" && !byId("composer").hidden) attach([...event.dataTransfer.files]);
    });
  }
}
