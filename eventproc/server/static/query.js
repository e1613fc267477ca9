// One persistent query.

import { admin } from "./api.js";
import { h } from "./dom.js";
import { count, rate } from "./format.js";
import { APPS } from "./groups.js";
import { holdUp, queryName, skipCount, stateBadge } from "./queries.js";
import {
  block,
  card,
  empty,
  figures,
  heading,
  link,
  muted,
  notice,
  numeric,
  table,
  wrapped,
} from "./widgets.js";

function skips({ skipped }) {
  if (!skipped.length) return empty("Nothing has been skipped.");
  return table(
    skipped,
    (each) => `${each.subject} ${each.reason}`,
    ["Subject", (each) => each.subject, "name"],
    ["Reason", (each) => each.reason, "tight"],
    numeric("Count", "count"),
    ["First cause", (each) => (each.cause ? wrapped(each.cause) : muted("–")), "prose"],
  );
}

function shares(query, addresses) {
  const all = Object.entries(query.servers).map(([id, share]) => ({ ...share, id }));
  if (!all.length) return empty("No server has reported on it yet.");
  return table(
    all.sort((a, b) => a.id.localeCompare(b.id)),
    (share) => share.id,
    ["Server", (share) => [share.id, h("div", { class: "muted" }, addresses[share.id])], "name"],
    ["State", (share) => [stateBadge(share), share.error && wrapped(share.error)]],
    numeric("Tasks", "tasks"),
    numeric("In/s", "events_per_second", rate),
    numeric("Out/s", "rows_per_second", rate),
    numeric("Events in", "events_in"),
    numeric("Rows out", "rows_out"),
  );
}

export function queryPage(shell, id) {
  function view({ queries, servers }) {
    const query = queries.find((each) => each.id === id);
    if (!query)
      return [
        heading(id, { within: "Queries" }),
        notice("warn", "There is no such query. It may have been terminated."),
      ];
    const writes = query.dialect === "SQL" ? `, and writes ${query.sink}` : "";
    const about = [
      `${query.dialect}. Reads ${query.reads.join(", ")}${writes}. `,
      link("See its workers and partitions", "groups", APPS, query.group),
    ];
    return [
      heading(queryName(query), { within: "Queries", about, badges: stateBadge(query) }),
      holdUp(query),
      figures(
        ["Events in / s", rate(query.events_per_second)],
        ["Rows out / s", rate(query.rows_per_second)],
        ["Events in", count(query.events_in)],
        ["Rows out", count(query.rows_out)],
        ["Skipped", count(skipCount(query)), skipCount(query) && "warn"],
        ["Lag", count(query.lag)],
      ),
      card("Text", wrapped(query.text)),
      card(
        "Topology",
        query.topology ? block(query.topology) : empty("It has none until it can be compiled."),
      ),
      card("Skipped", skips(query)),
      card("Servers", shares(query, servers)),
    ];
  }

  return { title: id, view, load: (signal) => admin("queries", { signal }) };
}
