import { get } from "./api.js";
import { card, fill, h, table } from "./dom.js";
import * as f from "./format.js";
import { SEGMENTS, bars, cause, legend, longMark, stats, swatch } from "./parts.js";

const broke = (turn) => turn.cause !== "none";
const FIRST = {
  first: "The first turn, so there was no earlier one to reuse.",
  side: "A fork, sub-agent or side request. It is not compared with the turn before.",
};

export function conversation(id, query) {
  const root = h("div.page");
  let data, selected;

  function select(number) {
    if (!data.history.some((turn) => turn.turn === number)) return;
    selected = number;
    show(data);
  }

  function onkeydown(event) {
    const [first, last] = [data.history[0].turn, data.history.at(-1).turn];
    const target = { ArrowLeft: selected - 1, ArrowRight: selected + 1, Home: first, End: last }[
      event.key
    ];
    if (target === undefined) return;
    event.preventDefault();
    select(target);
    root.querySelector(".column[aria-pressed=true]").focus();
  }

  function column(turn, stack) {
    const label = `Turn ${turn.turn}: ${f.count(turn.prompt_tokens)} tokens${broke(turn) ? `, break: ${turn.cause}` : ""}`;
    const chosen = turn.turn === selected;
    const props = {
      title: label,
      "aria-label": label,
      "aria-pressed": `${chosen}`,
      tabindex: chosen ? 0 : -1,
    };
    return h(
      broke(turn) ? "button.column.broke" : "button.column",
      { ...props, onkeydown, onclick: () => select(turn.turn) },
      stack,
    );
  }

  function show(fresh) {
    data = fresh;
    const { history } = data;
    const breaks = history.filter(broke);
    const turn =
      history.find((each) => each.turn === selected) ??
      history.find((each) => each.time === Number(query.get("at"))) ??
      breaks.toSorted((a, b) => b.tokens_lost - a.tokens_lost)[0] ??
      history.at(-1);
    selected = turn.turn;
    const parent = data.parent && [
      " · ",
      h("a", { href: `#/conversations/${data.parent}` }, "parent conversation"),
    ];
    const about = h(
      "span.dim",
      {},
      `${data.client} · ${data.model} · last turn ${f.ago(data.last_seen)}`,
      parent,
    );
    const kept = history.length < data.turns ? `Last ${history.length} turns` : "Turns";
    const ticks =
      history.length > 1 ? [`turn ${history[0].turn}`, `turn ${history.at(-1).turn}`] : ["turn 1"];
    fill(
      root,
      h(
        "div.title",
        {},
        h("h1.chips.tight", {}, h("span.name", {}, data.name || data.id), longMark(data)),
        about,
      ),
      stats(data),
      card(kept, legend(), bars(history, column, ticks)),
      h("div.pair", {}, diagnosis(turn), placement(turn)),
      breaks.length > 0 && breakList(breaks, select),
    );
  }

  return {
    title: "Conversation",
    root,
    load: () => get(`conversations/${encodeURIComponent(id)}`),
    show,
  };
}

function diagnosis(turn) {
  const facts = (rows) =>
    h(
      "dl.facts",
      {},
      rows
        .filter(Boolean)
        .map(([name, value]) => h("div", {}, h("dt", {}, name), h("dd", {}, value))),
    );
  const verdict = broke(turn)
    ? [
        h(
          "p.verdict",
          {},
          cause(turn),
          h("b", {}, turn.detail),
          turn.where && h("code", {}, turn.where),
        ),
        h("p.fix", {}, turn.advice),
      ]
    : h(
        "p.verdict",
        {},
        h("span.chip.good", {}, "no break"),
        FIRST[turn.kind] ?? "It reused the turn before.",
      );
  const tokens = SEGMENTS.map(([kind, label, size]) => [
    swatch(kind, label),
    f.count(size(turn.tokens)),
  ]);
  const rest = [
    turn.first_changed_token !== null && ["First changed token", f.count(turn.first_changed_token)],
    broke(turn) && ["Tokens lost", f.count(turn.tokens_lost)],
    turn.sharing_lost > 0 && ["Could have shared", f.count(turn.sharing_lost)],
    turn.stabiliser_saved > 0 && ["Stabiliser saved", f.count(turn.stabiliser_saved)],
    ["Time to first token", f.seconds(turn.ttft)],
    ["Input cost", f.money(turn.cost)],
    ["Energy, modelled", f.energy(turn.energy_wh)],
  ];
  const caveat =
    !turn.measured &&
    h("p.dim", {}, "The worker reported no cached tokens, so these are the router's prediction.");
  return card(
    `Turn ${turn.turn}`,
    new Date(turn.time * 1000).toLocaleString(),
    verdict,
    h("div.halves", {}, facts(tokens), facts(rest)),
    caveat,
  );
}

function placement(turn) {
  const columns = [
    [
      "Worker",
      (row) =>
        row.worker === turn.worker
          ? h("span.chips.tight", {}, h("b", {}, row.worker), h("span.chip.good", {}, "chosen"))
          : row.worker,
    ],
    ["Held", (row) => f.tokens(row.cached_tokens), ".num"],
    ["Score", (row) => (row.score === null ? "full" : Number(row.score).toFixed(2)), ".num"],
  ];
  return card(
    `Why ${turn.worker}`,
    "the lowest score wins",
    h("p", {}, turn.reason),
    table(columns, turn.candidates),
  );
}

function breakList(breaks, select) {
  const columns = [
    ["Turn", (turn) => h("button.link", { onclick: () => select(turn.turn) }, `Turn ${turn.turn}`)],
    ["Cause", (turn) => cause(turn)],
    ["What changed", (turn) => h("span.name", { title: turn.detail }, turn.detail), ".wide"],
    ["Where", (turn) => turn.where && h("code", {}, turn.where), ".wide"],
    ["Tokens lost", (turn) => f.count(turn.tokens_lost), ".num"],
    ["Cost", (turn) => f.money(turn.break_cost), ".num.wide"],
  ];
  return card("Breaks", null, table(columns, breaks));
}
