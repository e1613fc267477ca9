// One topic's schemas, version by version.

import { admin, expecting, Failure } from "./api.js";
import { h } from "./dom.js";
import { path } from "./format.js";
import { repairPanel } from "./repair.js";
import { EVERY_MS, loadSchemas, needsAdmin, statusBadge, toneOf } from "./schemas.js";
import { badge, card, code, empty, heading, notice, table, wrapped } from "./widgets.js";

const rootOf = ({ tenant, namespace, topic }) => path("schemas", tenant, namespace, topic);

function elsewhere({ tenant, namespace, topic }) {
  // A browser keeps the fragment across the redirect.
  const there = h("a", { href: path("server-of", topic) + location.hash }, "Open this topic on that server");
  return notice(
    "plain",
    `Another server serves ${tenant}/${namespace}, so its versions and repair are there. `,
    there,
  );
}

function contents(schema) {
  if (schema instanceof Failure) return card("Contents", notice("bad", wrapped(schema.message)));
  const declared = Object.entries(schema.fields).map(([name, type]) => ({ name, type }));
  const inferred = Object.entries(schema.inferred_fields).map(([name, type]) => ({
    name,
    type,
    inferred: true,
  }));
  const fields = [...declared, ...inferred];
  const list = (items, title, mark) =>
    items.length > 0 &&
    table(
      items,
      (each) => each.name,
      [title, (each) => [each.name, " ", mark(each)], "half"],
      ["Type", (each) => code(each.type)],
    );
  const content = [
    list(schema.columns, "SQL column", (each) => each.key && badge("key")),
    list(fields, "EPL field", (each) => each.inferred && badge("inferred")),
    !schema.columns.length && !fields.length && empty("It has no columns or fields yet."),
  ];
  return card(`Version ${schema.version}`, content, schema.origin);
}

export function schemaPage(shell, topic) {
  const repair = repairPanel(shell);
  let chosen;

  async function load(signal, me) {
    const { role, schemas } = await loadSchemas(signal, me);
    const summary = schemas?.find((each) => each.topic === topic);
    if (!summary) return { role };
    const metadata = await admin(`${rootOf(summary)}/metadata`, { signal }).catch(
      expecting(307, 404, 412, 500),
    );
    const whole = metadata.index?.filter((each) => each.status === "ok") ?? [];
    const shown = (whole.find((each) => each.version === chosen) ?? whole.at(-1))?.version;
    if (shown == null) return { role, summary, metadata };
    const schema = await admin(`${rootOf(summary)}/schema/${shown}`, { signal }).catch(expecting(404, 500));
    return { role, summary, metadata, shown, schema };
  }

  function versions({ info, index }, shown) {
    if (!index.length) return empty("The index lists no version.");
    const show = ({ version }) => {
      const onclick = () => {
        chosen = version;
        shell.refresh();
      };
      return h(
        "button",
        { onclick, "aria-pressed": version === shown, "aria-label": `Show version ${version}` },
        version === shown ? "Shown" : "Show",
      );
    };
    return table(
      index.toReversed(),
      (entry) => entry.version,
      [
        "Version",
        (entry) => [entry.version, " ", entry.version === info.version && badge("current")],
        "tight",
      ],
      ["Status", statusBadge],
      ["Spare", (entry) => statusBadge({ status: entry.spare })],
      ["Location in the store", (entry) => code(entry.location), "prose"],
      ["Contents", (entry) => entry.status === "ok" && show(entry), "number"],
    );
  }

  function view({ role, summary, metadata, shown, schema }) {
    if (!summary) {
      const why =
        role === "admin" ? notice("warn", "This topic has no schema in the store.") : needsAdmin(role);
      return [heading(topic, { within: "Schemas" }), why];
    }
    const about = `In ${summary.tenant}/${summary.namespace}. Read by ${summary.readers.join(", ") || "no stream or table"}.`;
    const top = [
      heading(topic, { within: "Schemas", about, badges: statusBadge(summary) }),
      summary.error && notice(toneOf(summary.status), summary.error),
    ];
    if (metadata.status === 307) return [top, elsewhere(summary)];
    if (metadata.status === 412) return [top, notice("warn", metadata.message)];
    return [
      top,
      card("Versions", metadata instanceof Failure ? empty(metadata.message) : versions(metadata, shown)),
      card("Repair", repair(rootOf(summary))),
      schema && contents(schema),
    ];
  }

  return { title: topic, every: EVERY_MS, load, view };
}
