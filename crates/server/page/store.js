// Keeps conversations in IndexedDB. Users' data is in this format: a change needs a new VERSION
// and an upgrade, and must still open checks/page_store_v1.json.
//
// summaries  { id, title, updated, isBlank, model, settings, draft }, written at each key press
// contents   { id, messages, firstSent, attached }, which may hold megabytes of images
//
// A message is { role: "user", text, attachments } or { role: "assistant", text, thinking, model,
// status, note, code }, with isAudio on both turns of a transcription. An attachment is
// { name, url } for an image and { name, text } for a text file.

const VERSION = 1;
const STORES = ["summaries", "contents"];

const settled = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

let database = null;

export async function openStore() {
  const request = indexedDB.open("kiln", VERSION);
  request.onupgradeneeded = () =>
    STORES.forEach((name) => request.result.createObjectStore(name, { keyPath: "id" }));
  database = await settled(request);
  database.onversionchange = () => database.close();
}

const reading = (name) => database.transaction(name).objectStore(name);
export const readSummaries = async () => settled(reading("summaries").getAll());
export const readSummary = async (id) => settled(reading("summaries").get(id));
export const readContents = async (id) => settled(reading("contents").get(id));

function write(change) {
  return new Promise((resolve, reject) => {
    if (!database) throw new Error("its storage did not open");
    const transaction = database.transaction(STORES, "readwrite");
    change(...STORES.map((name) => transaction.objectStore(name)));
    transaction.oncomplete = resolve;
    transaction.onabort = () => reject(transaction.error);
    // Without this, a write just before the page closes would be dropped.
    transaction.commit();
  });
}

export function writeConversation(conversation, withContents) {
  const { messages, firstSent, attached, ...summary } = conversation;
  return write((summaries, contents) => {
    summaries.put(summary);
    if (withContents) contents.put({ id: summary.id, messages, firstSent, attached });
  });
}

export const eraseConversation = (id) =>
  write((...stores) => stores.forEach((store) => store.delete(id)));
