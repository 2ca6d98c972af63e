// What the page knows of the server. It fires "polled" each second, "models" when it has read the
// list of models, and "back" when the server answers again.

import { call } from "./api.js";
import { sleep } from "./dom.js";

const PATIENCE = 5000;

export const server = Object.assign(new EventTarget(), {
  /** Null while the server does not answer. */
  metrics: null,
  /** Null until they have been read. */
  models: null,
  loading: [],
});

const fire = (name) => server.dispatchEvent(new Event(name));

export async function readModels() {
  server.models = await (await call("page/models", { patience: 12 * PATIENCE })).json();
  fire("models");
}

async function readMetrics() {
  const text = await (await call("metrics", { patience: PATIENCE })).text();
  const lines = [...text.matchAll(/^kiln_(\w+) (\S+)$/gm)];
  const values = lines.map(([, name, value]) => [name, Number(value)]);
  return { ...Object.fromEntries(values), seconds: performance.now() / 1000 };
}

export async function watchServer() {
  // The list takes a look at the disk, so it is read only when it is likely to have changed.
  let [listedAt, listing] = [null, null];
  for (;;) {
    try {
      const state = await (await call("models/loaded", { patience: PATIENCE })).json();
      const wasAway = !server.metrics;
      [server.metrics, server.loading] = [await readMetrics(), state.loading];
      const now = JSON.stringify([state.started, state.models.map(({ id }) => id)]);
      if (now !== listedAt || !server.models?.length) {
        listing ??= readModels()
          .then(() => (listedAt = now))
          .catch(() => (listedAt = null))
          .finally(() => (listing = null));
      }
      if (wasAway) fire("back");
    } catch {
      [server.metrics, server.loading, listedAt] = [null, [], null];
    }
    fire("polled");
    await sleep(server.loading.length ? 300 : 1000);
  }
}
