// The console: an editor, and the results of its last run.

import { h, update } from "./dom.js";
import { entityResult, result } from "./entities.js";
import { rowTable } from "./rows.js";
import { runScript } from "./sql.js";
import { badge, block, code, empty, heading, muted, notice } from "./widgets.js";

// One for all visits, so that its text outlasts a look at another page.
const editor = h("textarea", {
  "aria-label": "SQL",
  rows: 6,
  spellcheck: "false",
  autocapitalize: "off",
  placeholder: "SELECT * FROM orders EMIT CHANGES;",
});

// A caret only points at the right place while its line is not wrapped.
function failureView({ message }) {
  const [first, ...more] = message.split("\n");
  return h("div", { role: "alert" }, notice("bad", first, more.length > 0 && block(more.join("\n"))));
}

export function consolePage(shell) {
  let running;
  const start = h(
    "select",
    {},
    h("option", { value: "earliest" }, "the beginning"),
    h("option", { value: "latest" }, "now"),
  );
  const runButton = h("button", { class: "primary", onclick: run }, "Run");
  const stopButton = h("button", { onclick: () => running?.abort(), "aria-disabled": true }, "Stop");
  const status = h("span", { role: "status" });
  const hint = empty(
    "Results appear here. ",
    code("SHOW STREAMS;"),
    " lists what there is to read, and ",
    code("EMIT CHANGES"),
    " keeps a SELECT running.",
  );
  const results = h("div", { class: "stack" }, hint);

  async function run() {
    running?.abort();
    const mine = (running = new AbortController());
    const tables = [];
    const append = (element) => mine === running && results.append(element);
    const output = {
      entity: (entity) => append(entityResult(entity)),
      table(statement, header) {
        tables.push(rowTable(header));
        append(result(statement, tables.at(-1).element));
        return tables.at(-1).add;
      },
    };
    results.replaceChildren();
    update(status, badge("running", "good"));
    stopButton.ariaDisabled = "false";
    let ending = badge("done");
    try {
      await runScript(editor.value, { "auto.offset.reset": start.value }, output, mine.signal);
    } catch (error) {
      ending = mine.signal.aborted ? badge("stopped") : badge("failed", "bad");
      if (!mine.signal.aborted) append(failureView(error));
      mine.abort();
    }
    if (mine !== running) return;
    for (const table of tables) table.draw();
    if (!results.firstChild && !mine.signal.aborted)
      results.append(notice("good", "Done, with nothing to show."));
    update(status, ending);
    stopButton.ariaDisabled = "true";
  }

  function onkeydown(event) {
    if (event.key === "Escape") running?.abort();
    if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
    event.preventDefault();
    run();
  }

  shell.left.addEventListener("abort", () => running?.abort());
  const controls = [
    runButton,
    stopButton,
    h("label", {}, "Read from ", start),
    status,
    muted("Ctrl+Enter runs, Esc stops"),
  ];
  const element = h(
    "div",
    { class: "stack", onkeydown },
    heading("Console", {
      about: "Runs SQL with your role. A push query ends when you stop it or leave this page.",
    }),
    h("div", { class: "card editor" }, editor, h("div", { class: "controls" }, controls)),
    results,
  );
  return { title: "Console", element, every: 5000 };
}
