// Starts the page.

import { setUpComposer } from "./composer.js";
import { loadConversations } from "./conversation.js";
import { byId } from "./dom.js";
import { setUpModels } from "./models.js";
import { setUpMonitor } from "./monitor.js";
import { setUpScrolling } from "./scrolling.js";
import { watchServer } from "./server.js";
import { setUpSettings } from "./settings.js";
import { setUpSidebar } from "./sidebar.js";
import { setUpSpeech } from "./speech.js";
import { setUpTurns } from "./turns.js";

// Where the side panels lie over the conversation, one is open at a time.
const toggles = [byId("toggle-list"), byId("toggle-panel")];
for (const pressed of toggles) {
  pressed.addEventListener("click", () => {
    for (const toggle of toggles) {
      toggle.ariaExpanded = String(toggle === pressed && toggle.ariaExpanded !== "true");
    }
  });
}

setUpScrolling();
setUpTurns();
setUpSidebar();
setUpSettings();
setUpComposer();
setUpSpeech();
setUpMonitor();
await loadConversations();
setUpModels();
watchServer();
