// Chooses the page for the address, and keeps it current.

import { Refusal, hasToken, setToken } from "./api.js";
import { conversation } from "./conversation.js";
import { conversations } from "./conversations.js";
import { empty, fill, h } from "./dom.js";
import { overview } from "./overview.js";

const REFRESH_MS = 3000;
const [main, problem, live, theme] = ["main", "#problem", "#live", "#theme"].map((s) =>
  document.querySelector(s),
);
let page, shown, timer;
let latest = 0;
let paused = false;

function route() {
  const [path, search] = location.hash.slice(1).split("?");
  const [, section, id] = path.split("/");
  const query = new URLSearchParams(search);
  const listed = section === "conversations";
  page = !listed ? overview() : id ? conversation(id, query) : conversations(query, refresh);
  shown = null;
  document.title = `${page.title} · warmroute`;
  document
    .querySelectorAll("nav a")
    .forEach((link, at) => (link.ariaCurrent = at === Number(listed) ? "page" : null));
  main.replaceChildren(page.root);
  refresh();
}

async function refresh() {
  clearTimeout(timer);
  const mine = ++latest;
  try {
    const data = await page.load();
    if (mine !== latest) return;
    // With the minute, since "2 min ago" ages without new data.
    const state = JSON.stringify([data, Math.floor(Date.now() / 60_000)]);
    if (state !== shown) page.show(data);
    shown = state;
    problem.hidden = true;
  } catch (error) {
    if (!(error instanceof Refusal)) throw error;
    if (mine !== latest) return;
    if (error.status === 401) return signIn();
    if (error.status === 404)
      return fill(main, h("section.card", {}, empty("Not found", error.message)));
    Object.assign(problem, { hidden: false, textContent: error.message });
  }
  timer = setTimeout(tick, REFRESH_MS);
}

function tick() {
  // A redraw would lose the text that someone is selecting.
  if (paused || document.hidden || !getSelection().isCollapsed) timer = setTimeout(tick, 500);
  else refresh();
}

function signIn() {
  const input = h("input", {
    type: "password",
    id: "token",
    required: true,
    autocomplete: "current-password",
  });
  const onsubmit = (event) => {
    event.preventDefault();
    setToken(input.value.trim());
    route();
  };
  const hint = hasToken()
    ? h("p.bad", { role: "alert" }, "That token was not accepted.")
    : h("p.dim", {}, "This router has an admin_token. It is kept until you close the tab.");
  fill(
    main,
    h(
      "form.card.signin",
      { onsubmit },
      h("h1", {}, "Sign in"),
      hint,
      h("label", { for: "token" }, "Admin token"),
      input,
      h("button.primary", {}, "Sign in"),
    ),
  );
  input.focus();
}

live.addEventListener("click", () => {
  paused = !paused;
  Object.assign(live, { ariaPressed: `${!paused}`, textContent: paused ? "Paused" : "Live" });
});

const { style } = document.documentElement;
style.colorScheme = localStorage.getItem("warmroute-theme") ?? "";
theme.addEventListener("click", () => {
  const dark = style.colorScheme
    ? style.colorScheme === "dark"
    : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.setItem("warmroute-theme", (style.colorScheme = dark ? "light" : "dark"));
});

addEventListener("hashchange", () => {
  route();
  main.focus({ preventScroll: true });
});
route();
