// The images that will go with the next message, as data URLs.

import { byId, element, notify, onFilesChosen } from "./dom.js";

const list = byId("attachments");

export function attach(url) {
  const picture = element("img", { src: url, alt: "" });
  const remove = element("button", { type: "button", ariaLabel: "Remove image" }, [picture, "×"]);
  const item = element("li", {}, [remove]);
  remove.addEventListener("click", () => {
    item.remove();
    byId("prompt").focus();
  });
  list.append(item);
}

async function attachFiles(files) {
  for (const file of files.filter((file) => file.type.startsWith("image/"))) {
    const reader = new FileReader();
    reader.readAsDataURL(file);
    await new Promise((resolve) => reader.addEventListener("loadend", resolve));
    if (reader.error) notify(`Cannot read ${file.name}.`);
    else attach(reader.result);
  }
}

export function takeAttachments() {
  const urls = [...list.querySelectorAll("img")].map((picture) => picture.src);
  list.replaceChildren();
  return urls;
}

export function setUpAttachments() {
  const composer = byId("composer");
  byId("attach").hidden = false;
  onFilesChosen(byId("attach"), byId("image-files"), attachFiles);
  composer.addEventListener("paste", (event) => attachFiles([...event.clipboardData.files]));
  composer.addEventListener("dragover", (event) => event.preventDefault());
  composer.addEventListener("drop", (event) => {
    event.preventDefault();
    attachFiles([...event.dataTransfer.files]);
  });
}
