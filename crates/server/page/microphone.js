// A button that records from one press to the next.

import { notify, onSingleClick } from "./dom.js";

async function record(toggle, stopLabel) {
  if (!navigator.mediaDevices) throw new Error("a browser records only on localhost or HTTPS");
  const microphone = await navigator.mediaDevices.getUserMedia({ audio: true });
  const label = toggle.textContent;
  try {
    const recorder = new MediaRecorder(microphone);
    const recorded = new Promise((resolve) => (recorder.ondataavailable = resolve));
    recorder.start();
    Object.assign(toggle, { textContent: stopLabel, ariaPressed: "true" });
    toggle.onclick = (event) => event.detail > 1 || recorder.stop();
    const { data } = await recorded;
    return new File([data], "Recording", { type: data.type });
  } finally {
    microphone.getTracks().forEach((track) => track.stop());
    Object.assign(toggle, { textContent: label, ariaPressed: null, onclick: null });
  }
}

/** A press while the browser still asks for the microphone opens no second one. */
export function onRecorded(toggle, stopLabel, take) {
  let isOpen = false;
  onSingleClick(toggle, async () => {
    if (isOpen) return;
    isOpen = true;
    notify();
    const file = await record(toggle, stopLabel).catch((error) =>
      notify(`Cannot record: ${error.message}`),
    );
    isOpen = false;
    if (file) take(file);
  });
}
