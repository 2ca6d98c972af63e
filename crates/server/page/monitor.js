// Plots the last minute of the server's metrics.

import { byId, bytes, element, setText } from "./dom.js";
import { server } from "./server.js";

const POINTS = 60;
const WIDTH = 100;
const HEIGHT = 20;

const percent = (share) => `${Math.round(share * 100)}%`;

// Each turns the metrics, and a function that gives a counter's rate, into a point and its words.
// Without a `top`, a plot is scaled to its highest point.
const READINGS = {
  Speed(_, rate) {
    const point = rate("generated_tokens_total");
    return { point, value: point.toFixed(0), detail: "tokens/s" };
  },
  Queue({ requests_running: running, requests_waiting: waiting }) {
    return { point: running + waiting, value: `${running} running`, detail: `${waiting} waiting` };
  },
  // The plan, less the cache pages that hold nothing.
  Memory(metrics) {
    const { memory_planned_bytes: top, memory_cache_bytes: cache, cache_pages: pages } = metrics;
    const free = pages - metrics.cache_pages_used - metrics.cache_pages_cached;
    const point = top - (cache * free) / Math.max(pages, 1);
    return { point, top, value: bytes(point), detail: `of ${bytes(top)} planned` };
  },
  "Cache hits"({ prefix_cache_hit_tokens_total: hits, prompt_tokens_total: tokens }) {
    const point = hits / Math.max(tokens, 1);
    return { point, top: 1, value: percent(point), detail: `of ${tokens} tokens` };
  },
};

class Plot {
  #points = [];
  #value = element("strong", {}, ["–"]);
  #detail = element("span");
  #area;
  #line;

  constructor(title, read) {
    const shape = (tag) => document.createElementNS("http://www.w3.org/2000/svg", tag);
    const svg = shape("svg");
    [this.#area, this.#line, this.read] = [shape("polygon"), shape("polyline"), read];
    svg.setAttribute("viewBox", `0 0 ${WIDTH} ${HEIGHT}`);
    svg.setAttribute("preserveAspectRatio", "none");
    svg.ariaHidden = "true";
    svg.append(this.#area, this.#line);
    const caption = element("figcaption", {}, [title, this.#value, this.#detail]);
    byId("plots").append(element("figure", {}, [caption, svg]));
  }

  add({ point, top, value, detail }) {
    this.#points = [...this.#points, point].slice(-POINTS);
    this.#value.textContent = value;
    this.#detail.textContent = detail;
    const scale = (HEIGHT - 4) / (top ?? Math.max(1, ...this.#points));
    const step = WIDTH / Math.max(1, this.#points.length - 1);
    const line = this.#points.map((y, x) => `${x * step},${HEIGHT - 1 - y * scale}`).join(" ");
    this.#line.setAttribute("points", line);
    this.#area.setAttribute("points", `0,${HEIGHT} ${line} ${WIDTH},${HEIGHT}`);
  }

  markStale() {
    this.#value.textContent = "–";
    this.#detail.textContent = "stale";
  }
}

export function setUpMonitor() {
  const plots = Object.entries(READINGS).map(([title, read]) => new Plot(title, read));
  let before = null;
  server.addEventListener("polled", () => {
    const now = server.metrics;
    setText(byId("status"), now ? "" : "not answering");
    byId("plots").classList.toggle("stale", !now);
    // A counter falls when the server restarts.
    const rate = (name) =>
      before ? Math.max(0, now[name] - before[name]) / (now.seconds - before.seconds) : 0;
    plots.forEach((plot) => (now ? plot.add(plot.read(now, rate)) : plot.markStale()));
    before = now;
  });
}
