// The list of topics that have schemas, with their health.

import { admin } from "./api.js";
import { h } from "./dom.js";
import { plural } from "./format.js";
import { badge, card, code, empty, heading, link, muted, notice, numeric, table } from "./widgets.js";

// The listing reads every record in the store.
export const EVERY_MS = 10_000;

export const toneOf = (status) => ({ ok: "good", degraded: "warn" })[status] ?? "bad";
export const statusBadge = ({ status }) => badge(status, toneOf(status));
export const needsAdmin = (role) =>
  notice("warn", `Schemas need the role admin, and you are a ${role}. Ask an admin.`);

export async function loadSchemas(signal, { role }) {
  return { role, schemas: role === "admin" ? (await admin("schemas", { signal })).schemas : null };
}

function listing(schemas) {
  if (!schemas.length) {
    return empty(
      "No topic has a schema yet. ",
      code("CREATE STREAM"),
      " in the ",
      link("console", "console"),
      " declares one.",
    );
  }
  const name = (each) => [
    link(each.topic, "schemas", each.topic),
    each.error && h("div", { class: "muted excerpt" }, each.error),
  ];
  return table(
    schemas.toSorted((a, b) => (a.status === "ok") - (b.status === "ok")),
    (each) => each.topic,
    ["Topic", name, "name"],
    ["Health", statusBadge],
    ["Namespace", (each) => `${each.tenant}/${each.namespace}`],
    ["Read by", (each) => each.readers.join(", ") || muted("–")],
    numeric("Version", "version"),
  );
}

export function schemasPage() {
  const view = ({ role, schemas }) => [
    heading("Schemas", {
      about: "A stream or table loads only while the records of its topic's schemas are whole.",
    }),
    schemas ? card("Topics", listing(schemas), plural(schemas.length, "topic")) : needsAdmin(role),
  ];
  return { title: "Schemas", every: EVERY_MS, load: loadSchemas, view };
}
