// Dictation into the box, and the transcription of a file or a recording as a turn.

import { call } from "./api.js";
import { addQuestion, addReply } from "./chat.js";
import { insertWords } from "./composer.js";
import { current } from "./conversation.js";
import { byId, notify, onFilesChosen } from "./dom.js";
import { onRecorded } from "./microphone.js";
import { chosenModel, speechModel } from "./models.js";
import { sounds } from "./turns.js";

/** A conversation has one reply under way at a time. */
let transcribing = Promise.resolve();

async function transcribe(file, model, language, signal) {
  const body = new FormData();
  body.set("file", file);
  if (model) body.set("model", model);
  if (language) body.set("language", language);
  const response = await call("v1/audio/transcriptions", { method: "POST", body, signal });
  return (await response.json()).text.trim();
}

function transcribeAsTurn(file) {
  const [conversation, model, language] = [
    current,
    chosenModel()?.id,
    byId("language").value.trim(),
  ];
  transcribing = transcribing.then(() => {
    const question = { role: "user", text: file.name, attachments: [], isAudio: true };
    sounds.set(question, URL.createObjectURL(file));
    addQuestion(conversation, question);
    return addReply(conversation, { model, isAudio: true }, async (reply, { signal }) => {
      const began = performance.now();
      reply.text = (await transcribe(file, model, language, signal)) || "(no speech)";
      return `Transcribed in ${((performance.now() - began) / 1000).toFixed(1)} s`;
    });
  });
}

async function dictate(file) {
  const [conversation, toggle] = [current, byId("dictate")];
  Object.assign(toggle, { disabled: true, textContent: "Transcribing" });
  try {
    const words = await transcribe(file, speechModel()?.id);
    if (words) insertWords(conversation, words);
    else notify("No speech was heard.");
  } catch (error) {
    notify(`Cannot transcribe: ${error.message}`);
  }
  Object.assign(toggle, { disabled: false, textContent: "Dictate" });
}

export function setUpSpeech() {
  onFilesChosen(byId("upload"), byId("audio-file"), (files) => files.forEach(transcribeAsTurn));
  onRecorded(byId("record"), "Stop recording", transcribeAsTurn);
  onRecorded(byId("dictate"), "Stop dictating", dictate);
}
