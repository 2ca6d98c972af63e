// Transcribes a file or a recording.

import { call } from "./api.js";
import { byId, element, notify, onFilesChosen } from "./dom.js";
import { ReplyView, showUserTurn } from "./turns.js";

let recorder = null;

async function transcribe(file) {
  notify();
  showUserTurn([file.name, element("audio", { controls: true, src: URL.createObjectURL(file) })]);
  const [view, body, began] = [new ReplyView(), new FormData(), performance.now()];
  const language = byId("language").value.trim();
  body.set("file", file);
  if (language) body.set("language", language);
  try {
    const response = await call("v1/audio/transcriptions", { method: "POST", body });
    view.grow({ text: (await response.json()).text.trim() || "(no speech)" });
    view.finish(`Transcribed in ${((performance.now() - began) / 1000).toFixed(1)} s`);
  } catch (error) {
    view.finish(error.message, "failure");
  }
}

async function record() {
  if (!navigator.mediaDevices) throw new Error("a browser records only on localhost or HTTPS");
  const microphone = await navigator.mediaDevices.getUserMedia({ audio: true });
  recorder = new MediaRecorder(microphone);
  recorder.addEventListener("dataavailable", ({ data }) => {
    transcribe(new File([data], "Recording", { type: data.type }));
  });
  recorder.addEventListener("stop", () => {
    microphone.getTracks().forEach((track) => track.stop());
    recorder = null;
    byId("record").textContent = "Record";
  });
  recorder.start();
  byId("record").textContent = "Stop recording";
}

export function setUpSpeech() {
  byId("transcriber").hidden = false;
  onFilesChosen(byId("upload"), byId("audio-file"), (files) => files.forEach(transcribe));
  byId("record").addEventListener("click", () => {
    if (recorder) recorder.stop();
    else record().catch((error) => notify(`Cannot record: ${error.message}`));
  });
}
