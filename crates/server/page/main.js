// Asks what the model can do, and shows the parts of the page that go with it.

import { call } from "./api.js";
import { setUpAttachments } from "./attachments.js";
import { setUpChat } from "./chat.js";
import { byId, notify } from "./dom.js";
import { monitor } from "./monitor.js";
import { setUpSettings } from "./settings.js";
import { setUpSpeech } from "./speech.js";

async function start() {
  const [{ id, kiln: model }] = (await (await call("v1/models")).json()).data;
  document.title = `${id} · Kiln`;
  byId("model").textContent = id;
  byId("device").textContent = model.device;
  byId("fallbacks").textContent = model.fallbacks.map((cause) => `Slower than it might be: ${cause}.`).join("\n");
  if (model.chats) {
    setUpSettings(model.sampling);
    setUpChat();
  } else {
    byId("welcome").textContent = "Upload or record speech to have it written down.";
    byId("clear").textContent = "Clear";
  }
  if (model.takes_images) setUpAttachments();
  if (model.transcribes) setUpSpeech();
  monitor();
}

byId("clear").addEventListener("click", () => byId("log").replaceChildren());
byId("toggle-panel").addEventListener("click", ({ target }) => {
  target.ariaExpanded = String(target.ariaExpanded !== "true");
});
start().catch((error) => notify(`Cannot reach the server: ${error.message}`));
