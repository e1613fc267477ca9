// The pieces that several pages are made of.

import { h } from "./dom.js";
import { count, fragment } from "./format.js";

// A `tone` is "good", "warn", "bad" or "plain".
export const badge = (text, tone = "plain") => h("span", { class: `badge ${tone}` }, text);
export const notice = (tone, ...content) =>
  h("div", { class: `notice ${tone}`, "data-key": "notice" }, content);
export const link = (text, ...parts) => h("a", { href: fragment(...parts) }, text);
export const code = (text) => h("code", {}, text);
export const muted = (...content) => h("span", { class: "muted" }, content);
export const empty = (...content) => h("p", { class: "empty" }, content);
export const block = (text) => h("pre", { tabindex: 0 }, text);
export const wrapped = (text) => h("pre", { class: "wrapped" }, text);
export const beside = (key, ...cards) => h("div", { class: "beside", "data-key": key }, cards);

export function heading(title, { within, about, badges } = {}) {
  return h(
    "div",
    { class: "heading", "data-key": "heading" },
    h(
      "div",
      { class: "title" },
      within && [link(within, within.toLowerCase()), muted("/")],
      h("h1", {}, title),
      badges,
    ),
    about && h("p", { class: "muted" }, about),
  );
}

export function card(title, content, aside) {
  const top = h("div", { class: "top" }, h("h2", {}, title), aside && muted(aside));
  return h("section", { class: "card", "aria-label": title, "data-key": title }, top, content);
}

// Each is [label, value, tone].
export function figures(...items) {
  const figure = ([label, value, tone]) =>
    h("div", {}, h("dt", {}, label), h("dd", { class: tone || null }, value));
  return h("dl", { class: "figures" }, items.map(figure));
}

// Each column is [title, cell of an item, class].
export function table(items, keyOf, ...columns) {
  const shown = columns.filter(Boolean);
  const cells = (item) => shown.map(([, cell, kind]) => h("td", { class: kind }, cell(item)));
  return h(
    "div",
    { class: "scroll" },
    h(
      "table",
      {},
      h(
        "thead",
        {},
        h(
          "tr",
          {},
          shown.map(([title, , kind]) => h("th", { scope: "col", class: kind }, title)),
        ),
      ),
      h(
        "tbody",
        {},
        items.map((item, at) => h("tr", { "data-key": keyOf(item, at) }, cells(item))),
      ),
    ),
  );
}

export const numeric = (title, field, write = count) => [title, (item) => write(item[field]), "number"];

// The first few items, and the others folded away.
export function folded(items, most, view) {
  const rest = items.slice(most);
  return [
    view(items.slice(0, most)),
    rest.length > 0 && h("details", {}, h("summary", {}, `${count(rest.length)} more`), view(rest)),
  ];
}
