// Elements are built from nodes and text alone, so a client's strings can never become markup.

export function h(selector, props = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  for (const [name, value] of Object.entries(props)) {
    if (value == null || value === false) continue;
    if (name === "style") Object.assign(element.style, value);
    else if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return element;
}

// Replaces a container's content, keeping the keyboard's place and each sideways scroll.
export function fill(container, ...children) {
  const stops = () => [...container.querySelectorAll("a, button, [tabindex]")];
  const scrollers = () => [...container.querySelectorAll(".scroll")];
  const [focused, at] = [document.activeElement, stops().indexOf(document.activeElement)];
  const offsets = scrollers().map((element) => element.scrollLeft);
  container.replaceChildren(...children.flat(Infinity).filter(Boolean));
  scrollers().forEach((element, index) => (element.scrollLeft = offsets[index] ?? 0));
  if (at < 0) return;
  const same = stops().find((stop) => stop.href && stop.href === focused.href);
  (stops()[at]?.href === focused.href ? stops()[at] : same)?.focus({ preventScroll: true });
}

export function card(title, aside, ...content) {
  const head = h("header", {}, h("h2", {}, title), aside && h("div.aside", {}, aside));
  return h("section.card", { "aria-label": title }, head, content);
}

export function stat(label, value, note) {
  return h("div.stat", {}, h("dt", {}, label), h("dd.value", {}, value), h("dd.note", {}, note));
}

export function empty(title, ...text) {
  return h("div.empty", {}, h("strong", {}, title), h("p", {}, text));
}

// A column is [heading, cell, classes]. `.num` aligns right, and `.wide` needs a wide screen.
export function table(columns, rows) {
  const head = columns.map(([name, , kind = ""]) => h(`th${kind}`, { scope: "col" }, name));
  const line = (row) =>
    h(
      "tr",
      {},
      columns.map(([, cell, kind = ""]) => h(`td${kind}`, {}, cell(row))),
    );
  const whole = h("table", {}, h("thead", {}, h("tr", {}, head)), h("tbody", {}, rows.map(line)));
  return h("div.scroll", {}, whole);
}
