// The charts and labels that several pages use.

import { h, stat } from "./dom.js";
import * as f from "./format.js";

export const SEGMENTS = [
  ["read", "Read from cache", (t) => t.read],
  ["loaded", "Loaded from pool", (t) => t.loaded],
  ["recomputed", "Recomputed", (t) => t.recomputed],
  ["new", "New", (t) => t.written + t.uncached],
];

const sum = (tokens) => Object.values(tokens).reduce((a, b) => a + b, 0);

export const swatch = (kind, label) => h("span.key", {}, h(`i.${kind}`), label);
export const legend = () =>
  h(
    "div.legend",
    {},
    SEGMENTS.map(([kind, label]) => swatch(kind, label)),
  );

// One stacked bar for each item. `wrap` makes the full-height column that holds it.
export function bars(items, wrap, ticks) {
  const most = Math.max(...items.map((item) => sum(item.tokens)), 4);
  const magnitude = 10 ** Math.floor(Math.log10(most));
  const top =
    magnitude * [1, 1.2, 1.6, 2, 3, 4, 5, 6, 8, 10].find((step) => step * magnitude >= most);
  const columns = items.map((item) => {
    const stack = SEGMENTS.filter(([, , size]) => size(item.tokens)).map(([kind, , size]) =>
      h(`i.${kind}`, { style: { height: `${(100 * size(item.tokens)) / top}%` } }),
    );
    return wrap(item, stack);
  });
  return h(
    "div.chart",
    {},
    h(
      "div.axis",
      { "aria-hidden": "true" },
      [top, top / 2, 0].map((v) => h("span", {}, f.tokens(v))),
    ),
    h(items.length > 120 ? "div.plot.dense" : "div.plot", {}, columns),
    ticks &&
      h(
        "div.ticks",
        { "aria-hidden": "true" },
        ticks.map((tick) => h("span", {}, tick)),
      ),
  );
}

export function meter(share, text = f.percent(share), kind = "read") {
  const width = `${Math.min(share || 0, 1) * 100}%`;
  return h(
    "span.meter",
    {},
    h("span.track", {}, h(`i.${kind}`, { style: { width } })),
    h("span", {}, text),
  );
}

export const cause = (entry, suffix = "") =>
  h(`span.chip.${entry.side ?? "plain"}`, { title: entry.advice }, entry.cause, suffix);

export const causes = (totals, most) =>
  totals.causes.length
    ? h(
        "span.chips",
        {},
        totals.causes.slice(0, most).map((entry) => cause(entry, ` ×${f.count(entry.breaks)}`)),
      )
    : h("span.dim", {}, "none");

export const longMark = (conversation) =>
  conversation.long && h("span.chip.plain", { title: "Past 128,000 tokens" }, "128k+");

export function conversationLink(conversation, query = "") {
  const name = conversation.name || conversation.id;
  const link = h(
    "a.name",
    { href: `#/conversations/${conversation.id}${query}`, title: name },
    name,
  );
  return [
    h("span.chips.tight", {}, link, longMark(conversation)),
    h("small.name", {}, conversation.client),
  ];
}

export function stats(totals) {
  const prompt = sum(totals.tokens);
  return h(
    "dl.stats",
    {},
    stat(
      "Cache hit rate",
      f.percent(f.cachedShare(totals)),
      `of ${f.tokens(prompt)} prompt tokens`,
    ),
    stat(
      "Breaks per 100 turns",
      f.rate(totals.breaks_per_100_turns),
      `${f.count(totals.breaks)} in ${f.plural(totals.turns, "turn")}`,
    ),
    stat("Time to first token", f.seconds(totals.mean_ttft), "mean of streamed turns"),
    stat(
      "Input cost",
      f.money(totals.cost),
      `${f.money(totals.cost_without_cache)} without a cache`,
    ),
    stat(
      "Energy, modelled",
      f.energy(totals.energy_wh),
      `${f.energy(totals.break_energy_wh)} of it on breaks`,
    ),
  );
}
