// The sampling form. An empty field leaves the choice to the model's own default.

import { byId } from "./dom.js";

const form = byId("settings");

export function setUpSettings(defaults) {
  form.hidden = false;
  form.addEventListener("submit", (event) => event.preventDefault());
  for (const [name, value] of Object.entries(defaults)) {
    form.elements[name].placeholder = Number(value.toPrecision(4));
  }
}

/** The chat request for a conversation. */
export function withSettings(messages) {
  const { system, thinking, ...numbers } = Object.fromEntries(new FormData(form));
  const request = {
    messages: system ? [{ role: "system", content: system }, ...messages] : messages,
  };
  for (const [name, value] of Object.entries(numbers)) {
    if (value) request[name] = Number(value);
  }
  if (thinking) request.chat_template_kwargs = { enable_thinking: thinking === "on" };
  return request;
}
