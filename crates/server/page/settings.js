// The sampling form. An empty field leaves the choice to the model's own default.

import { changes, current, saveSummary } from "./conversation.js";
import { byId, element, notify } from "./dom.js";

const form = byId("settings");

const between = (least, most) => ({ least, most, advice: `A number from ${least} to ${most}` });
const wholeFrom = (least) => ({ least, isWhole: true, advice: `A whole number, ${least} or more` });

/** The ranges are the API's. */
const NUMBERS = {
  temperature: between(0, 100),
  max_tokens: wholeFrom(1),
  top_p: between(0, 1),
  top_k: wholeFrom(0),
  min_p: between(0, 1),
  repetition_penalty: between(0.01, 100),
  seed: wholeFrom(0),
};

/** A phone's keypad may have a decimal comma and no point. */
const numberIn = (text, { isWhole }) => Number(isWhole ? text : text.replace(",", "."));

function isValid(text, rule) {
  const value = numberIn(text, rule);
  const isOfKind = rule.isWhole ? Number.isSafeInteger(value) : value <= rule.most;
  return !text.trim() || (isOfKind && value >= rule.least);
}

function markFields() {
  for (const [name, rule] of Object.entries(NUMBERS)) {
    const isWrong = !isValid(form.elements[name].value, rule);
    form.elements[name].ariaInvalid = String(isWrong);
    byId(`${name}-advice`).textContent = isWrong ? rule.advice : "";
  }
}

/** Takes the reader to a wrong field, if there is one. */
export function checkSettings() {
  const wrong = form.querySelector("[aria-invalid=true]");
  if (!wrong) return true;
  notify(`Correct ${wrong.labels[0].textContent.trim()} first.`);
  if (!wrong.offsetParent) byId("toggle-panel").click();
  wrong.focus();
  return false;
}

export function requestFields(settings) {
  const fields = {};
  for (const [name, rule] of Object.entries(NUMBERS)) {
    if (settings[name]?.trim()) fields[name] = numberIn(settings[name], rule);
  }
  if (settings.thinking)
    fields.chat_template_kwargs = { enable_thinking: settings.thinking === "on" };
  return fields;
}

export function showDefaults(defaults) {
  for (const [name, value] of Object.entries(defaults)) {
    form.elements[name].placeholder = Number(value.toPrecision(4));
  }
}

export function setUpSettings() {
  for (const name of Object.keys(NUMBERS)) {
    form.elements[name].parentElement.after(element("small", { id: `${name}-advice` }));
    form.elements[name].setAttribute("aria-describedby", `${name}-advice`);
  }
  form.addEventListener("submit", (event) => event.preventDefault());
  form.addEventListener("input", () => {
    current.settings = Object.fromEntries(new FormData(form));
    saveSummary(current);
    markFields();
    notify();
  });
  changes.addEventListener("opened", () => {
    for (const field of form.elements) field.value = current.settings[field.name] ?? "";
    markFields();
  });
}
