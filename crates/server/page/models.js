// The model picker, and the parts of the page that depend on what the chosen model can do.

import { post } from "./api.js";
import { changes, current, saveSummary } from "./conversation.js";
import { byId, bytes, element, notify, setChildren, setText } from "./dom.js";
import { readModels, server } from "./server.js";
import { showDefaults } from "./settings.js";

const FITS = {
  loaded: "Loaded",
  fits: "Fits",
  needs_room: "Needs another model's room",
  too_large: "Too large",
  broken: "Cannot be loaded",
};
const choices = new Map();

const canRun = ({ fit }) => fit !== "too_large" && fit !== "broken";

/** Of the models that can do something, one that is loaded comes first. */
function bestThat(ability) {
  const able = (server.models ?? []).filter((model) => model.kiln[ability] && canRun(model));
  return able.find(({ fit }) => fit === "loaded") ?? able[0];
}

export const speechModel = () => bestThat("transcribes");

/** The conversation's own if it is still served. */
export function chosenModel() {
  const own = server.models?.find((model) => model.id === current.model && canRun(model));
  return own ?? bestThat("chats") ?? speechModel();
}

function choose({ id, fit }) {
  byId("models").hidePopover();
  current.model = id;
  saveSummary(current);
  notify();
  draw();
  byId("prompt").focus();
  // One that would unload another waits for a message.
  if (fit === "fits") post("models/load", { model: id }).catch((error) => notify(error.message));
}

function choice(model) {
  const { id, fit, kiln, memory_bytes: size, max_model_len: context } = model;
  const facts = [
    size && bytes(size),
    kiln.chats && `${context.toLocaleString("en")} tokens`,
    kiln.takes_images && "images",
    kiln.transcribes && "speech",
  ];
  const isLoading = server.loading.some((load) => load.id === id);
  const texts = [
    id,
    isLoading ? "Loading" : FITS[fit],
    kiln.error ?? facts.filter(Boolean).join(" · "),
  ];
  if (!choices.has(id)) {
    choices.set(
      id,
      element(
        "button",
        {},
        ["strong", "span", "small"].map((tag) => element(tag)),
      ),
    );
  }
  texts.forEach((text, at) => setText(choices.get(id).children[at], text));
  return Object.assign(choices.get(id), {
    className: fit,
    disabled: !canRun(model),
    ariaCurrent: String(model === chosenModel()),
    onclick: () => choose(model),
  });
}

/** What the model is doing, if it is not ready. */
function drawProgress(model) {
  const load = server.loading.find(({ id }) => id === model?.id);
  byId("loading").hidden = !load;
  if (!load) return;
  const [words, bar] = byId("loading").children;
  setText(words, load.total ? `Loading: ${load.stage}` : "Waiting for its turn to load");
  if (load.total) bar.value = load.done / load.total;
  else bar.removeAttribute("value");
}

function welcome(model) {
  if (!server.models) return "";
  if (model?.kiln.chats) return "Ask anything. Conversations stay in this browser.";
  if (model) return "Upload or record speech to have it written down.";
  return "There is no model to chat with yet. Fetch one in a terminal, and it appears here:";
}

function draw() {
  const model = chosenModel();
  const { chats, transcribes, device = "", fallbacks = [], sampling = {} } = model?.kiln ?? {};
  setText(byId("model"), model?.id ?? "No model");
  setText(byId("device"), device);
  setText(byId("welcome-text"), welcome(model));
  byId("first-model").hidden = Boolean(model) || !server.models;
  const isReplaced = model && current.messages.length && current.model !== model.id;
  const remarks = [
    !server.metrics && "The server is not answering. This page keeps trying.",
    isReplaced && `${current.model} is not served now, so ${model.id} answers.`,
    ...fallbacks.map((cause) => `Slower than it might be: ${cause}.`),
  ];
  setText(byId("remarks"), remarks.filter(Boolean).join("\n"));

  const appears = chats && byId("composer").hidden;
  byId("composer").hidden = byId("settings").hidden = !chats;
  byId("transcriber").hidden = !transcribes;
  byId("dictate").hidden = !speechModel() && byId("dictate").ariaPressed !== "true";
  if (appears) byId("prompt").focus();
  showDefaults(sampling);
  const offered = (server.models ?? []).filter(({ kiln }) => !kiln.embeds && !kiln.reranks);
  setChildren(byId("models"), offered.map(choice));
  drawProgress(model);
}

export function setUpModels() {
  changes.addEventListener("opened", () => server.models && draw());
  server.addEventListener("models", draw);
  server.addEventListener("polled", draw);
  // A failure shows with the next poll.
  const refresh = () => readModels().catch(() => {});
  byId("models").addEventListener("toggle", ({ newState }) => newState === "open" && refresh());
  addEventListener("focus", refresh);
}
