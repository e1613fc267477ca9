// Runs a script: each SELECT or PRINT goes to /query-stream, and the statements between them to /ksql.

import { call, Failure, request } from "./api.js";

// As the server splits a script: quoted text, a comment or space, or anything else.
const PIECE = /'[^']*'?|`[^`]*`?|"[^"]*"?|(--[^\n]*|\/\*.*?\*\/|\s+)|\/\*.*|\w+|./gs;
const isQuery = ({ words }) => /^(SELECT|PRINT)$/.test(words[0]);
const isSetting = ({ words }) => /^(UN)?(SET|DEFINE)$/.test(words[0]);
const isInsertOfValues = ({ words }) => words[0] === "INSERT" && !words.includes("SELECT");
const changesData = (it) => !isQuery(it) && !isSetting(it) && !/^(SHOW|LIST|DESCRIBE|EXPLAIN)$/.test(it.words[0]);

// Each has its `text`, its `words` in upper case, and its `start`, `end` and `line` in the script.
function statementsIn(script) {
  const found = [];
  let [open, line] = [null, 1];
  for (const { 0: piece, 1: comment, index } of script.matchAll(PIECE)) {
    if (!open && !comment && piece !== ";") found.push((open = { start: index, line, words: [] }));
    if (open) open.end = index + piece.length;
    if (open && !comment) open.words.push(piece.toUpperCase());
    if (piece === ";") open = null;
    line += piece.split("\n").length - 1;
  }
  return found.map((each) => ({ ...each, text: script.slice(each.start, each.end).trimEnd() }));
}

// With blanks for what precedes them, so that the lines and columns of an error are the editor's.
function inPlace(script, statements) {
  const { start, line } = statements[0];
  const indent = [...script.slice(0, start).split("\n").at(-1)].length;
  return "\n".repeat(line - 1) + " ".repeat(indent) + script.slice(start, statements.at(-1).end);
}

async function* linesOf(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { done, value } = await reader.read().catch(() => {
      throw new Failure(0, "The connection to the server was lost, which ended the query.");
    });
    if (done) return;
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    yield lines;
  }
}

async function select(script, statement, session, output, signal) {
  let addRow;
  try {
    const reply = await request("query-stream", {
      body: { sql: inPlace(script, [statement]), ...session },
      headers: { "Eventproc-Batching": "rows" },
      signal,
    });
    for await (const lines of linesOf(reply)) {
      for (const line of lines) {
        if (!addRow) addRow = output.table(statement, JSON.parse(line));
        else if (line.startsWith("{")) throw new Failure(500, JSON.parse(line).message);
        else if (line) addRow(line);
      }
    }
  } catch (error) {
    if (!signal.aborted) output.outcome(statement, "failed", error);
    else if (!addRow) output.outcome(statement, "stopped");
    throw error;
  }
}

// The server answers some statements with nothing.
function reportDone(statements, entities, output) {
  const replies = entities.values();
  for (const each of statements) {
    const entity = isSetting(each) || isInsertOfValues(each) ? null : replies.next().value;
    if (entity) output.entity(each, entity);
    else output.outcome(each, "done");
  }
}

// The server checks all of a request before it runs any, so what precedes a mistake may not have run.
function reportFailure(statements, error, output, stopped) {
  const { statementIndex, statementsRun: ran = 0, entities = [] } = error.body;
  const refused = error.status >= 300 && error.status < 500;
  const culprit = Math.min(statementIndex ?? 0, statements.length - 1);
  reportDone(statements.slice(0, ran), entities, output);
  for (const [at, each] of [...statements.entries()].slice(ran)) {
    const mayHaveRun = !refused && (statementIndex == null || (at === culprit && at === ran));
    const cause = at === culprit && !stopped ? error : null;
    if (mayHaveRun && changesData(each)) output.outcome(each, "unknown", cause);
    else output.outcome(each, cause ? "failed" : mayHaveRun ? "no answer" : "not run", cause);
  }
}

// Returns the session for what follows. SET and DEFINE last for one request, so the server is asked what they left.
async function others(script, statements, session, output, signal, more) {
  const carried = more && statements.some(isSetting);
  const ksql = inPlace(script, statements) + (carried ? "\nSHOW PROPERTIES; SHOW VARIABLES;" : "");
  output.changing(statements.some(changesData));
  const entities = await call("ksql", { body: { ksql, ...session }, signal })
    .finally(() => output.changing(false))
    .catch((error) => {
      reportFailure(statements, error, output, signal.aborted);
      throw error;
    });
  const [settings, defined] = carried ? entities.splice(-2) : [];
  reportDone(statements, entities, output);
  if (!carried) return session;
  const byName = (pairs) => Object.fromEntries(pairs.map(({ name, value }) => [name, value]));
  const set = settings.properties.filter(({ name }) => settings.overwrittenProperties.includes(name));
  return { properties: byName(set), sessionVariables: byName(defined.variables) };
}

// Tells `output` of every statement, and returns whether all succeeded.
//   entity(statement, entity): its result.
//   table(statement, header): a query has begun. It returns what takes the rows, each as a line of JSON.
//   outcome(statement, word, error): how one without a result ended.
//   changing(flag): whether a request that changes something is waiting for its answer.
export async function runScript(script, properties, output, signal) {
  const waiting = statementsIn(script);
  if (!waiting.length) throw new Failure(400, "There is no statement to run. Try SHOW STREAMS;");
  let session = { properties };
  try {
    while (waiting.length) {
      const next = waiting.findIndex(isQuery);
      const batch = waiting.splice(0, next < 0 ? Infinity : next || 1);
      if (next === 0) await select(script, batch[0], session, output, signal);
      else session = await others(script, batch, session, output, signal, next > 0);
    }
    return true;
  } catch (error) {
    if (!(error instanceof Failure)) throw error;
    for (const each of waiting) output.outcome(each, "not run");
    return false;
  }
}
