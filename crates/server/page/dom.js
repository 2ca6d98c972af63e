// Builds the page from nodes. No script here ever parses a string as HTML.

export const byId = (id) => document.getElementById(id);

/** Strings among the children become text. */
export function element(tag, properties = {}, children = []) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

/** Shows a problem above the input, or clears it. */
export function notify(message = "") {
  byId("notice").textContent = message;
}

/** Makes a change, and stays at the end of the conversation if the reader was there. */
export function following(change) {
  const scroller = byId("scroller");
  const wasAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 48;
  change();
  if (wasAtEnd) scroller.scrollTop = scroller.scrollHeight;
}

/** Makes a button open a hidden file input. */
export function onFilesChosen(button, input, take) {
  button.addEventListener("click", () => input.click());
  input.addEventListener("change", () => {
    take([...input.files]);
    input.value = "";
  });
}
