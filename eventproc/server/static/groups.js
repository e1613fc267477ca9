// The list of groups.

import { admin } from "./api.js";
import { h } from "./dom.js";
import { count, plural } from "./format.js";
import { queryName } from "./queries.js";
import { badge, card, code, empty, heading, link, muted, numeric, table } from "./widgets.js";

export const APPS = "@streams";

// Returns a function that finds the query which a group runs. Groups can be shown without that.
export async function loadQueryFinder(signal) {
  const { queries } = await admin("queries", { signal }).catch(() => ({ queries: [] }));
  const byGroup = new Map(queries.map((query) => [query.group, query]));
  return ({ topic, group }) => (topic === APPS ? byGroup.get(group) : undefined);
}

function health(group, query) {
  const paused = query?.state === "PAUSED";
  const problems = [
    query?.state === "ERROR" && badge("query error", "bad"),
    group.parked > 0 && badge(`${group.parked} parked`, "bad"),
    group.unhealthy.length > 0 && badge(plural(group.unhealthy.length, "unhealthy worker"), "bad"),
    paused && badge("paused"),
    !paused && group.workers === 0 && badge("no workers", "warn"),
    !paused && group.workers > 0 && group.unowned > 0 && badge(`${group.unowned} unowned`, "warn"),
    group.error && [badge("has a fault", "warn"), h("div", { class: "muted" }, group.error)],
  ].filter(Boolean);
  return problems.length ? problems : badge("running", "good");
}

export function groupsPage() {
  function view([{ groups }, queryOf]) {
    const name = (group) => (queryOf(group) ? queryName(queryOf(group)) : group.group);
    const kind = (group) => (queryOf(group) ? "Query" : group.topic === APPS ? "Streams app" : "Processor");
    const reads = (group) =>
      queryOf(group)?.reads.join(", ") ?? (group.topic === APPS ? muted("–") : group.topic);
    const sorted = groups.toSorted(
      (a, b) => kind(a).localeCompare(kind(b)) || name(a).localeCompare(name(b)),
    );
    const list = table(
      sorted,
      (group) => `${group.topic} ${group.group}`,
      ["Group", (group) => link(name(group), "groups", group.topic, group.group), "name"],
      ["State", (group) => health(group, queryOf(group))],
      ["Kind", kind, "tight"],
      ["Reads", reads],
      numeric("Workers", "workers"),
      numeric("Partitions", "partition_count"),
      ["Lag", (group) => count((queryOf(group) ?? group).lag), "number"],
    );
    const none = empty(
      "No groups yet. Run an ",
      code("EventProcessor"),
      " or a ",
      code("StreamsApp"),
      " with this server's store, or start a persistent query in the ",
      link("console", "console"),
      ".",
    );
    return [
      heading("Groups", {
        about: "Processors, streams apps and queries that keep their leases in this server's store.",
      }),
      card("All groups", groups.length ? list : none, plural(groups.length, "group")),
    ];
  }

  return {
    title: "Groups",
    view,
    load: (signal) => Promise.all([admin("groups", { signal }), loadQueryFinder(signal)]),
  };
}
