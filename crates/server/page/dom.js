// Builds the page from nodes. No script here ever parses a string as HTML.

export const byId = (id) => document.getElementById(id);

export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

export const bytes = (count) =>
  count < 1e9 ? `${Math.round(count / 1e6)} MB` : `${(count / 1e9).toFixed(1)} GB`;

/** Strings among the children become text. */
export function element(tag, properties = {}, children = []) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export const button = (label, onclick, className = "") =>
  element("button", { type: "button", onclick, className }, [label]);

/** Leaves an equal text alone, so that it keeps its selection and is not read aloud again. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** Moves no child that is already in its place, which would cost it the focus. */
export function setChildren(parent, children) {
  for (const child of [...parent.children]) if (!children.includes(child)) child.remove();
  children.forEach((child, at) => {
    if (parent.children[at] !== child) parent.insertBefore(child, parent.children[at] ?? null);
  });
}

/** Shows a problem above the input, or clears it. */
export function notify(message = "") {
  byId("notice").textContent = message;
}

/** The offer stands until the next one, or until it is withdrawn by a call with no arguments. */
export function offerUndo(message, undo) {
  const accept = () => {
    offerUndo();
    undo();
  };
  const dismiss = button("Dismiss", () => offerUndo());
  const offer = undo ? [element("span", {}, [message]), button("Undo", accept), dismiss] : [];
  byId("undo").replaceChildren(...offer);
}

/** For a button whose meaning changes with a click, which a double click would do and undo. */
export function onSingleClick(target, act) {
  target.addEventListener("click", (event) => event.detail > 1 || act());
}

export function onEnter(field, act) {
  field.addEventListener("keydown", (event) => {
    // Safari ends a composition before the key that ended it arrives, and marks that key 229.
    const isComposing = event.isComposing || event.keyCode === 229;
    if (event.key !== "Enter" || event.shiftKey || isComposing) return;
    event.preventDefault();
    act();
  });
}

/** Makes a button open a hidden file input. */
export function onFilesChosen(opener, input, take) {
  opener.addEventListener("click", () => input.click());
  input.addEventListener("change", () => {
    take([...input.files]);
    input.value = "";
  });
}

export async function copy(text, pressed) {
  if (navigator.clipboard) {
    await navigator.clipboard.writeText(text);
  } else {
    // A page that comes over plain HTTP from another machine has only the older way.
    const field = document.body.appendChild(element("textarea", { value: text }));
    field.select();
    document.execCommand("copy");
    field.remove();
    pressed.focus();
  }
  pressed.classList.add("copied");
  setTimeout(() => pressed.classList.remove("copied"), 1500);
}
