import { Refusal, get } from "./api.js";
import { card, empty, fill, h, table } from "./dom.js";
import * as f from "./format.js";
import { bars, cause, causes, conversationLink, legend, meter, stats } from "./parts.js";

export function overview() {
  const root = h("div.page");
  return {
    title: "Overview",
    root,
    async load() {
      // The fleet is worth showing even with insights off or Redis away.
      const optional = (path) => get(path).catch((error) => error);
      const [workers, insights, worst] = await Promise.all([
        get("workers"),
        optional("insights"),
        optional("breaks?limit=8"),
      ]);
      const refusal = [insights, worst].find((answer) => answer instanceof Refusal);
      return refusal ? { workers, missing: refusal.message } : { workers, insights, worst };
    },
    show({ workers, insights, worst, missing }) {
      const period = insights && h("span.dim", {}, `Last ${f.plural(insights.hours, "hour")}`);
      const head = h("div.title", {}, h("h1", {}, "Overview"), period);
      if (missing)
        return fill(root, head, h("p.notice", {}, `No insights: ${missing}.`), fleet(workers));
      if (!insights.totals.turns)
        return fill(root, head, gaps(insights), welcome(), fleet(workers));
      const middle = h("div.pair", {}, timeline(insights.timeline), advice(insights));
      fill(
        root,
        head,
        gaps(insights),
        stats(insights.totals),
        middle,
        clients(insights),
        breaks(worst.breaks),
        fleet(workers),
      );
    },
  };
}

function welcome() {
  const text = [
    "Point a client at the router's main port. Its turns and cache breaks appear here within seconds. For sample traffic, run ",
    h("code", {}, "warmroute demo"),
    ".",
  ];
  return h("section.card", {}, empty("No requests yet", text));
}

function gaps({ replica }) {
  const missed = replica.dropped + replica.unsaved + replica.failed;
  const why = `${f.count(replica.dropped)} dropped under load, ${f.count(replica.unsaved)} not saved to Redis, ${f.count(replica.failed)} unreadable`;
  return (
    missed > 0 &&
    h("p.notice", {}, `These figures leave out ${f.plural(missed, "turn")} of this router: ${why}.`)
  );
}

function timeline({ seconds, bars: steps }) {
  const clock = (step) => f.clock(step.time, seconds < 60);
  const column = (step, stack) =>
    h(
      "div.column",
      {
        title: `${clock(step)}: ${f.plural(step.turns, "turn")}, ${f.plural(step.breaks, "break")}`,
      },
      stack,
    );
  const title = `Prompt tokens per ${seconds === 60 ? "minute" : `${seconds} seconds`}`;
  return card(title, legend(), bars(steps, column, [clock(steps[0]), "now"]));
}

function advice({ totals, sharing_advice }) {
  const unshared = {
    cause: "unshared prefix",
    advice: sharing_advice,
    tokens_lost: totals.sharing_lost,
  };
  const top = [...totals.causes, unshared]
    .filter((entry) => entry.tokens_lost)
    .sort((a, b) => b.tokens_lost - a.tokens_lost);
  const item = (entry) =>
    h(
      "li",
      {},
      h(
        "div.line",
        {},
        cause(entry),
        meter(entry.tokens_lost / top[0].tokens_lost, f.tokens(entry.tokens_lost), "recomputed"),
      ),
      h("p", {}, entry.advice),
    );
  const list = top.length
    ? h("ol.advice", {}, top.slice(0, 3).map(item))
    : empty("Nothing to fix", "Every turn reused the one before it.");
  return card("What to fix first", "tokens lost", list);
}

function clients({ clients, totals }) {
  const search = (row) =>
    `#/conversations?${new URLSearchParams({ search: row.client, order: "lost" })}`;
  const columns = [
    ["Client", (row) => h("a.name", { href: search(row) }, row.client)],
    ["Turns", (row) => f.count(row.turns), ".num.wide"],
    [
      "Breaks per 100",
      (row) =>
        h(row.breaks_per_100_turns >= 3 ? "b.bad" : "span", {}, f.rate(row.breaks_per_100_turns)),
      ".num",
    ],
    ["Uncached", (row) => meter(row.uncached_share, undefined, "new"), ".num"],
    ["Top causes", (row) => causes(row, 3), ".wide"],
    totals.stabiliser_saved > 0 && [
      "Stabiliser saved",
      (row) => f.tokens(row.stabiliser_saved),
      ".num.wide",
    ],
    ["Cost of breaks", (row) => f.money(row.break_cost), ".num.wide"],
    ["Input cost", (row) => f.money(row.cost), ".num.wide"],
  ];
  return card("Clients", null, table(columns.filter(Boolean), clients));
}

function breaks(rows) {
  if (!rows.length) return null;
  const columns = [
    ["Conversation", (row) => conversationLink(row.conversation, `?at=${row.time}`)],
    ["Cause", (row) => cause(row)],
    [
      "What changed",
      (row) => [h("span.name", { title: row.detail }, row.detail), h("small", {}, row.where)],
      ".wide",
    ],
    ["Recomputed", (row) => f.tokens(row.tokens.recomputed), ".num"],
    ["Cost", (row) => f.money(row.break_cost), ".num.wide"],
    ["Energy, modelled", (row) => f.energy(row.break_energy_wh), ".num.wide"],
    ["When", (row) => h("span.dim", {}, f.ago(row.time)), ".num.wide"],
  ];
  return card("Costliest breaks", null, table(columns, rows));
}

function fleet({ workers, held_requests }) {
  const state = (w) => (w.draining ? "draining" : w.health);
  const held = (w) => (w.confirmed_blocks + w.assumed_blocks) * w.block_size;
  const filled = (used, room) => [
    meter(Math.min(used / room, 1), undefined, "loaded"),
    h("small", {}, `of ${f.tokens(room)} tokens`),
  ];
  const pool = ({ pool }) =>
    pool?.up
      ? filled(pool.modelled_tokens, pool.capacity_tokens)
      : h("span.dim", {}, pool ? "down" : "none");
  const columns = [
    [
      "Worker",
      (w) => [
        h("span.chips.tight", {}, h(`i.dot.${state(w)}`), w.name),
        h(
          "small.name",
          { title: w.problem ?? w.url },
          state(w) === "up" ? w.url : `${state(w)}${w.problem ? `: ${w.problem}` : ""}`,
        ),
      ],
    ],
    ["Hit rate", (w) => meter(w.cached_tokens / w.prompt_tokens), ".num"],
    ["Running", (w) => f.count(w.in_flight), ".num"],
    ["Between turns", (w) => f.count(w.resting_conversations), ".num.wide"],
    ["Prefill queue", (w) => f.seconds(w.prefill_wait_seconds), ".num.wide"],
    [
      "Cache fill",
      (w) => (w.capacity_tokens ? filled(held(w), w.capacity_tokens) : "–"),
      ".num.wide",
    ],
    ["Pool fill", pool, ".num.wide"],
  ];
  const up = workers.filter((w) => state(w) === "up").length;
  return card(
    "Fleet",
    `${up} of ${workers.length} up · ${f.plural(held_requests, "request")} queued in the router`,
    table(columns, workers),
  );
}
