// The lists of persistent and push queries.

import { admin } from "./api.js";
import { h } from "./dom.js";
import { count, rate, sum } from "./format.js";
import { badge, card, code, empty, heading, link, muted, notice, numeric, table, wrapped } from "./widgets.js";

const TONES = { RUNNING: "good", PAUSED: "plain", ERROR: "bad" };

export const queryName = (query) => (query.dialect === "EPL" ? `${query.sink} (${query.id})` : query.id);
export const stateBadge = ({ state }) => badge(state.toLowerCase(), TONES[state] ?? "warn");
export const skipCount = (query) => sum(query.skipped, (each) => each.count);

// Why a query is not moving, if it is known.
export function holdUp({ id, state, error, servers, waiting_for: awaited }) {
  if (state === "PAUSED")
    return notice("plain", "It is paused, and its events wait. ", code(`RESUME ${id};`), " continues it.");
  if (error) return notice("bad", wrapped(error));
  if (!Object.values(servers).some((each) => each.tasks))
    return notice("warn", "It reads nothing just now: no server has taken up its partitions yet.");
  const slower = awaited.map(([name, partition]) => `partition ${partition} of ${name}`);
  return slower.length > 0 && notice("warn", `It waits for ${slower.join(", ")}.`);
}

function persistent(queries) {
  if (!queries.length) {
    return empty(
      "None yet. Start one in the ",
      link("console", "console"),
      " with ",
      code("CREATE STREAM … AS SELECT …"),
      ".",
    );
  }
  const name = (query) => [
    link(queryName(query), "queries", query.id),
    h("div", { class: "muted excerpt" }, query.error ?? query.text),
  ];
  return table(
    queries,
    (query) => query.id,
    ["Query", name, "name"],
    ["State", stateBadge],
    ["Dialect", (query) => query.dialect],
    numeric("In/s", "events_per_second", rate),
    numeric("Out/s", "rows_per_second", rate),
    numeric("Events in", "events_in"),
    numeric("Rows out", "rows_out"),
    ["Skipped", (query) => count(skipCount(query)), "number"],
    numeric("Lag", "lag"),
  );
}

function pushed(queries) {
  if (!queries.length)
    return empty(
      "None is open. A ",
      code("SELECT … EMIT CHANGES"),
      " is listed here while its client listens.",
    );
  return table(
    queries,
    (query) => query.id,
    ["Id", (query) => code(query.id), "tight"],
    ["User", (query) => query.user ?? muted("–"), "tight"],
    ["Text", (query) => wrapped(query.text), "prose"],
  );
}

export function queriesPage() {
  const view = (data) => [
    heading("Queries", {
      about: "Events and rows count from when each server began to run the query, and skips from its creation.",
    }),
    card("Persistent queries", persistent(data.queries)),
    card("Open push queries", pushed(data.push_queries)),
  ];
  return { title: "Queries", view, load: (signal) => admin("queries", { signal }) };
}
