// One group: its workers, partitions, lag, problems and moves.

import { admin, expecting, Failure } from "./api.js";
import { lagChart } from "./chart.js";
import { h } from "./dom.js";
import { count, moment, percent, sum } from "./format.js";
import { APPS, loadQueryFinder } from "./groups.js";
import { isUnowned, lagOf, Marks, partitionMap, placesOf } from "./ownership.js";
import { holdUp, queryName, stateBadge } from "./queries.js";
import {
  badge,
  beside,
  card,
  empty,
  figures,
  folded,
  heading,
  link,
  notice,
  table,
  wrapped,
} from "./widgets.js";

const MAX_MOVES = 100;
const UNHEALTHY =
  "A partition has stalled or keeps failing, or it cannot use the log or the store. Its own log says which.";

function workerState(member) {
  if (member.damaged) return badge("damaged", "bad");
  if (member.state === "dead") return badge("dead", "bad");
  if (member.leaving) return badge("leaving", "warn");
  if (member.healthy === false) return badge("unhealthy", "bad");
  return member.state === "alive" ? badge("alive", "good") : badge("awaiting heartbeat");
}

function workers({ members, partitions }, marks) {
  if (!members.length) return empty("No worker is running. The checkpoints are kept for the next one.");
  const owned = (member) => partitions.filter((each) => each.owner === member.id);
  function lag(member) {
    const known = owned(member)
      .map(lagOf)
      .filter((each) => each != null);
    return count(known.length ? sum(known, Number) : null);
  }
  return table(
    marks.sorted(members),
    (member) => member.id,
    [
      "Worker",
      (member) => [marks.named(member.id), h("div", { class: "muted under" }, member.address)],
      "name",
    ],
    ["State", workerState],
    ["Owns", (member) => count(owned(member).length), "number"],
    ["Load", (member) => percent(member.load), "number"],
    ["Lag", lag, "number"],
  );
}

function problemsOf(group) {
  const all = [
    ["Group", "damaged", group.damaged],
    ["Log", "unreadable", group.log_error],
    ...group.members.map((member) => [`Worker ${member.id}`, "damaged", member.damaged]),
    ...group.unhealthy.map((id) => [`Worker ${id}`, "unhealthy", UNHEALTHY]),
    ...group.partitions.flatMap((each) => {
      const where = `Partition ${each.partition}`;
      return [
        [where, "parked", each.parked],
        [where, "damaged", each.damaged],
        ...placesOf(each).map((it) => [
          it.topic ? `${where} of ${it.topic}` : where,
          "position error",
          it.position_error,
        ]),
      ];
    }),
  ];
  return all.filter(([, , text]) => text);
}

function problemList(problems) {
  const item = ([where, kind, text]) =>
    h(
      "li",
      { "data-key": `${where} ${kind}` },
      h("div", {}, h("strong", {}, where), " ", badge(kind, "bad")),
      wrapped(text),
    );
  return h("ul", { class: "problems" }, problems.map(item));
}

function moves({ partitions }, marks) {
  const all = partitions.flatMap(({ partition, moves }) => moves.map((move) => ({ ...move, partition })));
  if (!all.length) return empty("No partition has been claimed yet.");
  const latest = all.sort((a, b) => b.timestamp - a.timestamp).slice(0, MAX_MOVES);
  return folded(latest, 5, (some) =>
    table(
      some,
      (move) => `${move.partition} ${move.epoch}`,
      ["Time", (move) => moment(move.timestamp), "tight"],
      ["Partition", (move) => move.partition],
      ["To", (move) => marks.named(move.to), "tight"],
      ["Why", (move) => move.why],
    ),
  );
}

export function groupPage(shell, topic, name) {
  const marks = new Marks();
  const map = partitionMap(marks, shell.redraw);

  function about(query) {
    if (query) return ["Runs the query ", link(queryName(query), "queries", query.id), ", as the app ", name];
    return topic === APPS
      ? "A streams app. Each partition is a task, over all of its inputs."
      : ["Reads the topic ", topic];
  }

  function view([group, queryOf]) {
    const query = queryOf?.({ topic, group: name });
    const top = query && [
      heading(queryName(query), { within: "Groups", about: about(query), badges: stateBadge(query) }),
      holdUp(query),
    ];
    if (group instanceof Failure) {
      if (query) return [top, figures(["Lag", count(query.lag)]), empty("It has had no workers yet.")];
      return [
        heading(name, { within: "Groups" }),
        notice("warn", "There is no such group in the store. It may have been deleted."),
      ];
    }
    marks.assign(group);
    const { members, partitions } = group;
    const problems = problemsOf(group);
    const parked = partitions.filter((each) => each.parked != null).length;
    const unowned = partitions.filter(isUnowned).length;
    return [
      top ?? heading(name, { within: "Groups", about: about() }),
      figures(
        ["Workers", count(members.filter((each) => each.state !== "dead").length)],
        ["Partitions", count(partitions.length)],
        ["Unowned", count(unowned), unowned && query?.state !== "PAUSED" && "warn"],
        ["Parked", count(parked), parked && "bad"],
        ["Lag", count((query ?? group).lag)],
      ),
      problems.length > 0 && card("Needs attention", folded(problems, 4, problemList)),
      beside(
        "state",
        card("Partitions", map(partitions)),
        card("Lag", lagChart(group.lag_history), "offsets past the stored checkpoints"),
      ),
      beside(
        "fleet",
        card("Workers", workers(group, marks)),
        card("Recent moves", moves(group, marks), "newest first"),
      ),
    ];
  }

  const load = (signal) =>
    Promise.all([
      admin(`group?${new URLSearchParams({ topic, group: name })}`, { signal }).catch(expecting(404)),
      topic === APPS ? loadQueryFinder(signal) : undefined,
    ]);
  return { title: name, load, view };
}
