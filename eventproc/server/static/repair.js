// Repairs a topic's schemas, once the dry run has been shown.

import { admin } from "./api.js";
import { h } from "./dom.js";
import { muted, notice } from "./widgets.js";

const UNKNOWN = " Whether the repair was made is unknown: plan it again to see.";

function report({ dry_run: planned, actions, lost_versions: lost, still_broken: broken }) {
  const title = !actions.length
    ? "There is nothing that a repair can do."
    : planned
      ? "Dry run: nothing has changed yet."
      : "The repair is done.";
  return notice(
    lost.length || broken.length ? "warn" : planned ? "plain" : "good",
    h("strong", {}, title),
    actions.length > 0 &&
      h(
        "ul",
        {},
        actions.map((action) => h("li", {}, `${planned ? "Would" : "Did"} ${action}`)),
      ),
    lost.length > 0 && h("p", {}, `Versions that only a backup can bring back: ${lost.join(", ")}.`),
    broken.length > 0 &&
      h("p", {}, `Still broken afterwards: ${broken.join(", ")}. DROP and CREATE each again.`),
  );
}

// Returns a view of the topic at `root`, which remembers how far its repair has come.
export function repairPanel(shell) {
  let outcome;
  let failure;
  let busy = false;

  function show(result, error) {
    [outcome, failure] = [result, error];
    // The button that was pressed may be about to go.
    document.getElementById("plan")?.focus();
    shell.redraw();
  }

  async function run(root, dryRun) {
    if (busy) return;
    busy = true;
    shell.redraw();
    const settled = await admin(`${root}/repair`, { body: { dry_run: dryRun } }).then(
      (result) => [result],
      (error) => [null, error.message + (dryRun || error.status ? "" : UNKNOWN)],
    );
    busy = false;
    show(...settled);
    if (!dryRun) shell.refresh();
  }

  const button = (label, onclick, more) => h("button", { onclick, "aria-disabled": busy, ...more }, label);
  return (root) => [
    h(
      "div",
      { class: "controls" },
      button("Plan a repair", () => run(root, true), { id: "plan" }),
      muted("A dry run comes first. A repair restores records from their spares, and deletes nothing."),
    ),
    h("div", { role: "status" }, outcome && report(outcome), failure && notice("bad", failure)),
    outcome?.dry_run &&
      outcome.actions.length > 0 &&
      h(
        "div",
        { class: "controls" },
        button("Repair now", () => run(root, false), { class: "primary" }),
        button("Cancel", () => busy || show()),
      ),
  ];
}
