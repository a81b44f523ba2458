import { get } from "./api.js";
import { empty, fill, h, table } from "./dom.js";
import * as f from "./format.js";
import { causes, conversationLink, meter } from "./parts.js";

const PAGE = 50;
const COLUMNS = [
  ["Conversation", (row) => conversationLink(row)],
  ["Turns", (row) => f.count(row.turns), ".num.wide"],
  ["Context", (row) => f.tokens(row.prompt_tokens), ".num.wide"],
  ["Hit rate", (row) => meter(f.cachedShare(row)), ".num"],
  ["Breaks", (row) => causes(row, 2), ".wide"],
  ["Tokens lost", (row) => f.tokens(row.tokens_lost), ".num"],
  ["Input cost", (row) => f.money(row.cost), ".num.wide"],
  ["Last turn", (row) => h("span.dim", {}, f.ago(row.last_seen)), ".num.wide"],
];

export function conversations(query, refresh) {
  const state = {
    search: query.get("search") ?? "",
    order: query.get("order") === "lost" ? "lost" : "recent",
    offset: Math.max(parseInt(query.get("offset")) || 0, 0),
  };
  const change = (changes) => {
    Object.assign(state, { offset: 0 }, changes);
    history.replaceState(null, "", `#/conversations?${new URLSearchParams(state)}`);
    refresh();
  };
  let typing;
  const search = h("input", {
    type: "search",
    value: state.search,
    placeholder: "Name, id or client",
    "aria-label": "Search",
    oninput() {
      clearTimeout(typing);
      typing = setTimeout(() => search.isConnected && change({ search: search.value.trim() }), 200);
    },
  });
  const option = (value, label) => h("option", { value, selected: state.order === value }, label);
  const order = h(
    "select",
    { "aria-label": "Order", onchange: () => change({ order: order.value }) },
    option("recent", "Most recent"),
    option("lost", "Most tokens lost"),
  );
  const results = h("section.card");
  const step = (label, by, possible) =>
    h(
      "button",
      { disabled: !possible, onclick: () => change({ offset: Math.max(state.offset + by, 0) }) },
      label,
    );
  return {
    title: "Conversations",
    root: h(
      "div.page",
      {},
      h("div.title", {}, h("h1", {}, "Conversations"), h("div.controls", {}, search, order)),
      results,
    ),
    load: () => get(`conversations?${new URLSearchParams({ ...state, limit: PAGE })}`),
    show({ total, conversations: rows }) {
      if (!total && state.search)
        return fill(results, empty("Nothing matches", "Try part of a name, an id or a client."));
      if (!total)
        return fill(
          results,
          empty("No conversations yet", "Each appears here after its first turn."),
        );
      const end = Math.min(state.offset + rows.length, total);
      const range = h(
        "span.dim",
        {},
        `${f.count(Math.min(state.offset + 1, end))}–${f.count(end)} of ${f.count(total)}`,
      );
      fill(
        results,
        table(COLUMNS, rows),
        h(
          "footer",
          {},
          range,
          step("Previous", -PAGE, state.offset > 0),
          step("Next", PAGE, end < total),
        ),
      );
    },
  };
}
