// Shows the page that the URL's fragment names.
//
// A page is a function of a `shell` and the fragment's further parts. It returns a `title`, and either
// an `element` that it looks after itself, or `load(signal)` and `view(data)`, which are called to refresh it.

import { admin } from "./api.js";
import { consolePage } from "./console.js";
import { h, update } from "./dom.js";
import { clockTime } from "./format.js";
import { groupPage } from "./group.js";
import { groupsPage } from "./groups.js";
import { poll } from "./poller.js";
import { queriesPage } from "./queries.js";
import { queryPage } from "./query.js";
import { schemaPage } from "./schema.js";
import { schemasPage } from "./schemas.js";
import { empty, heading } from "./widgets.js";

// By the fragment's first part, and how many follow it.
const PAGES = new Map([
  ["groups 0", groupsPage],
  ["groups 2", groupPage],
  ["queries 0", queriesPage],
  ["queries 1", queryPage],
  ["console 0", consolePage],
  ["schemas 0", schemasPage],
  ["schemas 1", schemaPage],
]);
const [main, problem, updated, user] = ["main", "#problem", "#updated", "#user"].map((it) =>
  document.querySelector(it),
);
let visit;

function unknownPage() {
  const element = h("div", {}, heading("No such page"), empty("Choose a page from the bar above."));
  return { title: "No such page", element };
}

function fragmentParts() {
  try {
    return (location.hash.replace(/^#\/?/, "") || "groups").split("/").map(decodeURIComponent);
  } catch {
    return [""];
  }
}

function showProblem(text) {
  update(problem, text);
  main.classList.toggle("stale", Boolean(text));
}

function open() {
  visit?.abort();
  visit = new AbortController();
  const [section, ...parts] = fragmentParts();
  let latest;
  const shell = {
    left: visit.signal,
    redraw: () => shell.left.aborted || update(main, page.view(latest.data)),
  };
  const page = (PAGES.get(`${section} ${parts.length}`) ?? unknownPage)(shell, ...parts);

  document.title = `${page.title} · eventproc`;
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === `#/${section}` ? "page" : null;
  }
  showProblem("");
  update(updated);
  main.replaceChildren(page.element ?? h("p", { class: "empty", "data-key": "loading" }, "Loading…"));

  shell.refresh = poll({
    every: page.every,
    left: shell.left,
    async load(signal) {
      const me = await admin("me", { signal });
      return { me, data: await page.load?.(signal, me) };
    },
    onData({ me, data }) {
      update(user, me.user ? `${me.user} (${me.role})` : me.role);
      showProblem("");
      if (!page.view) return;
      latest = { data, at: Date.now() };
      update(updated, `Updated ${clockTime(latest.at)}`);
      shell.redraw();
    },
    onProblem(text) {
      if (!latest && !page.element) main.replaceChildren();
      showProblem(latest ? `${text} What you see is stale: it is from ${clockTime(latest.at)}.` : text);
    },
  });
}

// A button acts once for a double click or a held key, however soon its work is done.
function ignoreRepeat(event) {
  const again = event.detail > 1 || (event.repeat && event.key === "Enter");
  if (!again || !event.target.closest?.("button")) return;
  event.preventDefault();
  event.stopPropagation();
}

addEventListener("click", ignoreRepeat, { capture: true });
addEventListener("keydown", ignoreRepeat, { capture: true });
addEventListener("hashchange", () => {
  open();
  scrollTo(0, 0);
  // The link that was followed is gone, and the keyboard would start again from the top.
  if (document.activeElement === document.body) main.focus({ preventScroll: true });
});
// A browser may keep a page that was left, with its push query still open.
addEventListener("pagehide", () => visit.abort());
addEventListener("pageshow", (event) => event.persisted && open());
open();
