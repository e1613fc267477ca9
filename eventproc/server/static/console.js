// The console: an editor, and the results of its last run.

import { h, update } from "./dom.js";
import { entityResult, failureView, outcomeResult, result } from "./entities.js";
import { rowTable } from "./rows.js";
import { runScript } from "./sql.js";
import { badge, code, empty, heading, muted } from "./widgets.js";

// Keeps a field's value through a reload. Only for this tab, since SQL may hold private data.
function remembered(name, field) {
  const key = `eventproc.console.${name}`;
  try {
    field.value = sessionStorage.getItem(key) ?? field.value;
  } catch {
    return field; // the browser allows no storage
  }
  field.addEventListener("input", () => {
    try {
      sessionStorage.setItem(key, field.value);
    } catch {
      sessionStorage.removeItem(key); // too long, and an older text must not come back in its place
    }
  });
  return field;
}

function newConsole() {
  let running;
  let changing = false;
  const editor = remembered(
    "sql",
    h("textarea", {
      "aria-label": "SQL",
      rows: 6,
      spellcheck: "false",
      autocapitalize: "off",
      placeholder: "SELECT * FROM orders EMIT CHANGES;",
    }),
  );
  const start = remembered(
    "start",
    h(
      "select",
      {},
      h("option", { value: "earliest" }, "the beginning"),
      h("option", { value: "latest" }, "now"),
    ),
  );
  const stop = () => running?.abort();
  const runButton = h("button", { class: "primary", onclick: run }, "Run");
  const stopButton = h("button", { onclick: stop, "aria-disabled": true }, "Stop");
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
    // A new run would send the same change again, and hide what became of the first.
    if (changing) return;
    stop();
    const mine = (running = new AbortController());
    const tables = [];
    let unknown = false;
    const append = (element) => mine === running && results.append(element);
    const output = {
      entity: (statement, entity) => append(entityResult(statement, entity)),
      outcome(statement, word, error) {
        unknown ||= word === "unknown";
        append(outcomeResult(statement, word, error));
      },
      table(statement, header) {
        tables.push(rowTable(header));
        append(result(statement, tables.at(-1).element));
        return tables.at(-1).add;
      },
      changing(flag) {
        if (mine === running) runButton.ariaDisabled = changing = flag;
      },
    };
    results.replaceChildren();
    update(status, badge("running", "good"));
    stopButton.ariaDisabled = "false";
    const properties = { "auto.offset.reset": start.value };
    const succeeded = await runScript(editor.value, properties, output, mine.signal).catch((error) => {
      append(failureView(error));
    });
    const stopped = mine.signal.aborted;
    mine.abort();
    if (mine !== running) return;
    for (const table of tables) table.draw();
    const failure = unknown ? badge("unknown", "warn") : stopped ? badge("stopped") : badge("failed", "bad");
    update(status, succeeded ? badge("done") : failure);
    stopButton.ariaDisabled = "true";
  }

  function onkeydown(event) {
    if (event.key === "Escape") stop();
    if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
    event.preventDefault();
    if (!event.repeat) run();
  }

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
  return { element, stop };
}

// One for all visits, so that its text and its outcomes outlast a look at another page.
let shared;

export function consolePage(shell) {
  shared ??= newConsole();
  shell.left.addEventListener("abort", shared.stop);
  return { title: "Console", element: shared.element, every: 5000 };
}
