// The results of statements other than SELECT.

import { h } from "./dom.js";
import { badge, block, code, empty, link, muted, notice, table, wrapped } from "./widgets.js";

const field = (title, name) => [title, (item) => String(item[name] ?? "")];
const list = (items, ...columns) =>
  items.length ? table(items, (_, at) => at, ...columns) : empty("There are none.");
const relations = (items) =>
  list(
    items,
    field("Name", "name"),
    field("Topic", "topic"),
    field("Key format", "keyFormat"),
    field("Value format", "valueFormat"),
    field("Windowed", "isWindowed"),
  );
const pairs = (items) => list(items, field("Name", "name"), field("Value", "value"));

function typeName({ type, memberSchema, fields, parameters }) {
  if (fields) return `STRUCT<${fields.map((each) => `${each.name} ${typeName(each.schema)}`).join(", ")}>`;
  if (memberSchema) return `${type}<${type === "MAP" ? "STRING, " : ""}${typeName(memberSchema)}>`;
  return parameters ? `${type}(${parameters.precision}, ${parameters.scale})` : type;
}

function columns(fields) {
  const name = (each) => [each.name, " ", each.type && badge(each.type.toLowerCase())];
  return (
    fields.length > 0 &&
    list(fields, ["Column", name, "half"], ["Type", (each) => code(typeName(each.schema))])
  );
}

function description(source) {
  const ids = (queries) => queries.map((each) => each.id).join(", ");
  const facts = [
    ["Kind", source.type],
    ["Topic", source.topic],
    ["Partitions", source.partitions],
    ["Window", source.windowType],
    ["Timestamp", source.timestamp],
    ["Read by", ids(source.readQueries)],
    ["Written by", ids(source.writeQueries)],
    ["Statistics", source.statistics],
    ["Errors and skips", source.errorStats],
    ["Statement", source.extended && source.statement],
  ];
  const lines = facts.filter(([, value]) => value).map(([name, value]) => `${name}: ${value}`);
  return [columns(source.fields), wrapped(lines.join("\n"))];
}

function explanation({ fields, state, statementText, topology, queryErrors = [], skipped = [] }) {
  return [
    state && wrapped(`${state}: ${statementText}`),
    queryErrors.map((each) => notice("bad", wrapped(each.errorMessage))),
    columns(fields),
    block(topology),
    skipped.length > 0 &&
      list(
        skipped,
        field("Skipped", "subject"),
        field("Reason", "reason"),
        field("Count", "count"),
        field("First cause", "cause"),
      ),
  ];
}

function signatures({ name, description, functions }) {
  const parameter = (each) => `${each.name} ${each.type}${each.isVariadic ? "..." : ""}`;
  const call = (form) => code(`${name}(${form.arguments.map(parameter).join(", ")})`);
  return [wrapped(description), list(functions, ["Call", call], field("Result", "returnType"))];
}

const VIEWS = {
  describe_function: signatures,
  currentStatus: ({ commandStatus: { message, queryId } }) =>
    notice("good", message, " ", queryId && link("See the query", "queries", queryId)),
  warning_entity: ({ message }) => notice("warn", message),
  terminate_query: ({ queryId }) => notice("good", `Ended ${queryId}.`),
  streams: ({ streams }) => relations(streams),
  tables: ({ tables }) => relations(tables),
  kafka_topics: ({ topics }) =>
    list(topics, field("Topic", "name"), ["Partitions", (each) => each.replicaInfo.length]),
  queries: ({ queries }) =>
    list(queries, field("Id", "id"), field("Type", "queryType"), field("State", "state"), [
      "Text",
      (each) => wrapped(each.queryString),
      "name",
    ]),
  function_names: ({ functions }) => list(functions, field("Name", "name"), field("Type", "type")),
  type_list: ({ types }) =>
    list(Object.entries(types), ["Name", ([name]) => name, "half"], ["Type", ([, it]) => code(typeName(it))]),
  properties: ({ properties }) => pairs(properties),
  variables: ({ variables }) => pairs(variables),
  sourceDescription: ({ sourceDescription }) => description(sourceDescription),
  queryDescription: ({ queryDescription }) => explanation(queryDescription),
};

const TONES = { done: "good", failed: "bad", unknown: "warn" };
const UNKNOWN = "It may have been applied, or may still be. Check before you run it again.";

export function result({ text, line }, content, word) {
  const top = [word && badge(word, TONES[word]), h("h2", { title: text }, text), muted(`line ${line}`)];
  return h("section", { class: "card result" }, h("div", { class: "statement" }, top), content);
}

// A caret only points at the right place while its line is not wrapped.
export function failureView({ message }) {
  const [first, ...more] = message.split("\n");
  return h("div", { role: "alert" }, notice("bad", first, more.length > 0 && block(more.join("\n"))));
}

export const outcomeResult = (statement, word, error) =>
  result(statement, [error && failureView(error), word === "unknown" && notice("warn", UNKNOWN)], word);

export function entityResult(statement, entity) {
  const content = VIEWS[entity["@type"]]?.(entity) ?? block(JSON.stringify(entity, null, 2));
  const warnings = entity.warnings.map(({ message }) => notice("warn", message));
  return result(statement, [content, warnings], "done");
}
