"""SHOW, DESCRIBE and EXPLAIN."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from eventproc.query.catalog.relations import ColumnDef, Relation
from eventproc.query.catalog.types import DataType
from eventproc.query.common.errors import TextError
from eventproc.query.sql import syntax
from eventproc.query.sql.analyser import analyse
from eventproc.query.sql.formats.choosing import format_properties
from eventproc.query.sql.sinks import into_list
from eventproc.server.engine.command_log import INTERNAL_PREFIX, CatalogState, Command, StoredQuery
from eventproc.server.engine.node import ServerNode
from eventproc.server.engine.persistent import ClusterReport, QueryReport
from eventproc.server.engine.progress import read_skipped
from eventproc.server.engine.turns import Share
from eventproc.server.routes.ksql.functions import describe_function, find_function, list_functions
from eventproc.server.routes.requests import Json

Listing = syntax.Show | syntax.Describe | syntax.DescribeFunction | syntax.Explain

SERVICE_ID = "eventproc"
_SHOWABLE = (
    "TOPICS",
    "ALL TOPICS",
    "STREAMS",
    "TABLES",
    "QUERIES",
    "FUNCTIONS",
    "PROPERTIES",
    "VARIABLES",
    "TYPES",
)


def resolve(node: ServerNode, state: CatalogState, statement: Listing) -> Any:
    """Check the statement, and return the relation, query or plan that it is about. Blocks."""
    if isinstance(statement, syntax.Show):
        if (what := statement.what).text not in _SHOWABLE:
            raise TextError(
                what.at, f"SHOW {what.text:.80} is not supported; there are {', '.join(_SHOWABLE)}"
            )
        return None
    if isinstance(statement, syntax.Describe):
        return node.backend.finder(state)(statement.name)
    if isinstance(statement, syntax.DescribeFunction):
        return find_function(statement.name)
    if isinstance(statement.query, syntax.Select):
        return analyse(statement.query, node.backend.finder(state))
    name, at = statement.query
    if not (found := [each for each in state.queries.values() if each.id.upper() == name.upper()]):
        raise TextError(at, f"there is no persistent query {name}; SHOW QUERIES lists them")
    return state.queries.get(name, found[0])


async def execute(
    node: ServerNode,
    statement: Listing,
    properties: Mapping[str, Any],
    variables: Mapping[str, str],
    share: Share,
) -> Json:
    backend, state = node.backend, node.backend.commands.state
    subject = await backend.compute(resolve, node, state, statement, share=share)
    if isinstance(statement, syntax.Describe):
        description = await _describe(node, state, subject, statement.extended)
        return {"@type": "sourceDescription", "sourceDescription": description}
    if isinstance(statement, syntax.DescribeFunction):
        return describe_function(subject)
    if isinstance(statement, syntax.Explain):
        description = await backend.compute(_explain, node, subject, share=share)
        return {"@type": "queryDescription", "queryDescription": description}
    match what := statement.what.text:
        case "STREAMS" | "TABLES":
            relations = [_relation(each) for each in state.relations.values() if each.kind == what[:-1]]
            return {"@type": what.lower(), what.lower(): relations}
        case "QUERIES":
            records, running = await node.open_queries.list_push_queries(), ClusterReport(any=QueryReport())
            pushes = [_query_entry(each.id, each.text, "PUSH", running) for each in records]
            return {"@type": "queries", "queries": _queries(node, state.sql_queries) + pushes}
        case "FUNCTIONS":
            return list_functions()
        case "TYPES":
            return {"@type": "type_list", "types": {name: _schema(it) for name, it in state.types.items()}}
        case "VARIABLES":
            entries = [{"name": name, "value": value} for name, value in variables.items()]
            return {"@type": "variables", "variables": entries}
        case "PROPERTIES":
            values = {"ksql.service.id": SERVICE_ID, "auto.offset.reset": "earliest", **properties}
            return {
                "@type": "properties",
                "properties": [{"name": k, "scope": "KSQL", "value": str(v)} for k, v in values.items()],
                "overwrittenProperties": list(properties),
                "defaultProperties": [],
            }
    topics = [
        {"name": name, "replicaInfo": replicas}
        for name, replicas in sorted((await backend.log.replicas()).items())
        if what == "ALL TOPICS" or not name.startswith(INTERNAL_PREFIX)
    ]
    return {"@type": "kafka_topics", "topics": topics}


def command_status(command: Command) -> Json:
    return {
        "status": "SUCCESS",
        "message": command.message,
        "queryId": command.started and command.started.id,
    }


def _relation(relation: Relation) -> Json:
    return {
        "type": relation.kind,
        "name": relation.name,
        "topic": relation.topic,
        "keyFormat": relation.key_format,
        "valueFormat": relation.value_format,
        "isWindowed": relation.window is not None,
    }


def _queries(node: ServerNode, queries: Iterable[StoredQuery]) -> list[Json]:
    reports = node.reports()
    return [
        _query_entry(each.id, each.text, "PERSISTENT", reports[each.id])
        | {"sinks": [each.sink], "sinkKafkaTopics": [each.topic]}
        for each in queries
    ]


def _query_entry(query_id: str, text: str, kind: str, report: ClusterReport) -> Json:
    return {
        "id": query_id,
        "queryString": text,
        "sinks": [],
        "sinkKafkaTopics": [],
        "queryType": kind,
        "state": report.state,
        "statusCount": Counter(each.state for each in report.values()),
    }


async def _describe(node: ServerNode, state: CatalogState, relation: Relation, extended: bool) -> Json:
    readers = [each for each in state.sql_queries if relation.name in each.reads]
    writers = [each for each in state.sql_queries if each.sink == relation.name]
    replicas = (await node.backend.log.replicas()).get(relation.topic, [])
    reports = [it for each in writers if extended for it in node.reports()[each.id].values()]
    errors = [each.error for each in reports if each.error]
    for writer in writers if extended else ():
        skipped = await node.backend.blocking(read_skipped, node.backend, writer, node.reports()[writer.id])
        errors += ["skipped {count}: {subject}, {reason}".format(**each) for each in skipped]
    slower = sorted({it for each in reports for it in each.waiting_for})
    errors += [f"waiting for partition {number} of query {name}" for name, number in slower]
    return _relation(relation) | {
        "windowType": relation.window and relation.window.kind,
        "fields": _fields(relation.columns),
        "timestamp": relation.timestamp or "",
        "formatProperties": format_properties(relation),
        "readQueries": _queries(node, readers),
        "writeQueries": _queries(node, writers),
        "statement": relation.statement,
        "extended": extended,
        "partitions": len(replicas),
        "replication": min(replicas, default=0),
        "statistics": f"rows written: {sum(each.rows_out for each in reports)}" if reports else "",
        "errorStats": "\n".join(errors),
        "queryOffsetSummaries": [],
        "sourceConstraints": [each.sink for each in readers],
        "clusterStatistics": [],
        "clusterErrorStats": [],
    }


def _explain(node: ServerNode, subject: Any) -> Json:
    if not isinstance(subject, StoredQuery):
        return {
            "id": "",
            "statementText": "",
            "fields": _fields(ColumnDef(name, value.type) for name, value in subject.columns),
            "topology": into_list(subject, [], {}, deletions=False).describe(),
        }
    backend, report = node.backend, node.reports()[subject.id]
    sink = backend.commands.state.relations.get(subject.sink) if subject.dialect == "SQL" else None
    return {
        "id": subject.id,
        "statementText": subject.text,
        "fields": _fields(backend.with_columns(sink).columns if sink else ()),
        "sources": list(subject.reads),
        "sinks": [subject.sink],
        "topology": node.persistent.topology(subject),
        "queryType": "PERSISTENT",
        "state": report.state,
        "queryErrors": [{"errorMessage": each} for each in report.errors],
        "skipped": read_skipped(backend, subject, report),
        "waitingFor": [{"queryId": name, "partition": number} for name, number in report.waiting_for],
    }


def _fields(columns: Iterable[ColumnDef]) -> list[Json]:
    return [{"name": it.name, "schema": _schema(it.type)} | _role(it) for it in columns]


def _role(column: ColumnDef) -> Json:
    if column.header is None:
        return {"type": "KEY"} if column.key else {}
    return {"type": "HEADER", "headerKey": column.header or None}


def _schema(kind: DataType) -> Json:
    schema: Json = {"type": kind.base}
    if kind.member:
        schema["memberSchema"] = _schema(kind.member)
    if kind.fields:
        schema["fields"] = _fields(ColumnDef(*each) for each in kind.fields)
    if kind.precision:
        schema["parameters"] = {"precision": kind.precision, "scale": kind.scale}
    return schema
