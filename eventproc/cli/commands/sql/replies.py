"""Prints the server's answers to statements."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from eventproc.cli import output
from eventproc.cli.commands.sql.display import cell, json_line
from eventproc.ksql.errors import parsing_reply

_Entity = Mapping[str, Any]

_SOURCE = {"NAME": "name", "TOPIC": "topic", "KEY FORMAT": "keyFormat", "VALUE FORMAT": "valueFormat"}
#: For each type of listing: its headings, and the keys that fill them.
_LISTINGS = {
    "streams": _SOURCE,
    "tables": _SOURCE | {"WINDOWED": "isWindowed"},
    "queries": {"ID": "id", "TYPE": "queryType", "STATE": "state", "SINK": "sinks", "SQL": "queryString"},
    "properties": {"NAME": "name", "VALUE": "value"},
    "variables": {"NAME": "name", "VALUE": "value"},
}
_ENVELOPE = "@type", "statementText", "warnings"


def show_entity(entity: _Entity, *, as_json: bool) -> None:
    if as_json:
        output.show(json_line(entity))
        return
    with parsing_reply():
        kind = entity.get("@type", "")
        lines = _listing(kind, entity[kind]) if kind in _LISTINGS else _VIEWS.get(kind, _anything)(entity)
        warnings = [f"Warning: {warning['message']}" for warning in entity.get("warnings") or ()]
    output.show(*lines)
    output.note(*warnings)


def _listing(kind: str, items: Iterable[_Entity]) -> list[str]:
    keys = _LISTINGS[kind]
    return output.table(list(keys), ([_brief(item.get(key)) for key in keys.values()] for item in items))


def _brief(value: object) -> str | None:
    if isinstance(value, list):
        return ", ".join(map(cell, value)) or None
    return None if value is None else " ".join(line.strip() for line in cell(value).split("\n"))


def _topics(entity: _Entity) -> list[str]:
    topics = ((topic["name"], topic["replicaInfo"]) for topic in entity["topics"])
    rows = ([name, len(replicas), _brief(sorted(set(replicas)))] for name, replicas in topics)
    return output.table(["NAME", "PARTITIONS", "REPLICAS"], rows)


def _source(entity: _Entity) -> list[str]:
    source = entity["sourceDescription"]
    facts = {
        "Topic": source.get("topic"),
        "Partitions": source.get("partitions"),
        "Key format": source.get("keyFormat"),
        "Value format": source.get("valueFormat"),
        "Format properties": [f"{name} = {it}" for name, it in source.get("formatProperties", {}).items()],
        "Window": source.get("windowType"),
        "Timestamp": source.get("timestamp"),
        "Written by": [query["id"] for query in source.get("writeQueries") or ()],
        "Read by": [query["id"] for query in source.get("readQueries") or ()],
        "Statement": source.get("extended") and source.get("statement"),
    }
    told = [f"{name}: {_brief(value)}" for name, value in facts.items() if value]
    told += (source.get("statistics") or "").splitlines() + (source.get("errorStats") or "").splitlines()
    return [f"{source['type']} {source['name']}", *_fields(source["fields"]), *told]


def _explanation(entity: _Entity) -> list[str]:
    query = entity["queryDescription"]
    facts = {"ID": query.get("id"), "State": query.get("state"), "SQL": query.get("statementText")}
    told = [f"{name}: {_brief(value)}" for name, value in facts.items() if value]
    told += [f"Error: {_brief(each['errorMessage'])}" for each in query.get("queryErrors") or ()]
    for each in query.get("skipped") or ():
        cause = f" ({_brief(each['cause'])})" if each["cause"] else ""
        told.append(f"Skipped {each['count']}: {each['subject']}, {each['reason']}{cause}")
    for each in query.get("waitingFor") or ():
        told.append(f"Waiting for: partition {each['partition']} of query {each['queryId']}")
    return [*told, *_fields(query.get("fields") or ()), *(query.get("topology") or "").splitlines()]


def _function(entity: _Entity) -> list[str]:
    lines = [f"{entity['type']} FUNCTION {entity['name']}", _brief(entity["description"]) or ""]
    for form in entity["functions"]:
        arguments = (f"{it['name']} {it['type']}{'...' * it['isVariadic']}" for it in form["arguments"])
        lines.append(f"  {entity['name']}({', '.join(arguments)}) -> {form['returnType']}")
    return lines


def _fields(fields: Iterable[_Entity]) -> list[str]:
    rows = ([field["name"], _type(field["schema"]), _role(field)] for field in fields)
    return output.table(["COLUMN", "TYPE", ""], rows)


def _role(field: _Entity) -> str:
    if field.get("type") == "HEADER":
        return f"HEADER('{field['headerKey']}')" if field.get("headerKey") else "HEADERS"
    return field.get("type") or ""


def _type(schema: _Entity) -> str:
    match schema:
        case {"type": "ARRAY", "memberSchema": member}:
            return f"ARRAY<{_type(member)}>"
        case {"type": "MAP", "memberSchema": member}:
            return f"MAP<STRING, {_type(member)}>"
        case {"type": "STRUCT", "fields": fields}:
            return "STRUCT<" + ", ".join(f"{each['name']} {_type(each['schema'])}" for each in fields) + ">"
        case {"type": "DECIMAL", "parameters": {"precision": precision, "scale": scale}}:
            return f"DECIMAL({precision}, {scale})"
    return str(schema["type"])


def _anything(entity: _Entity) -> list[str]:
    """A list of objects becomes a table, and anything else a line."""
    lines = []
    for name, value in entity.items():
        if name in _ENVELOPE:
            continue
        if value and isinstance(value, list) and all(isinstance(item, dict) for item in value):
            keys = list(dict.fromkeys(key for item in value for key in item))
            rows = ([_brief(item.get(key)) for key in keys] for item in value)
            lines += output.table([key.upper() for key in keys], rows)
        else:
            lines.append(f"{name}: {cell(value)}")
    return lines


_VIEWS: dict[str, Callable[[_Entity], list[str]]] = {
    "currentStatus": lambda entity: [entity["commandStatus"]["message"]],
    "warning_entity": lambda entity: [entity["message"]],
    "terminate_query": lambda entity: [f"Terminated {entity['queryId']}"],
    "type_list": lambda entity: output.table(
        ["NAME", "TYPE"], ([name, _type(schema)] for name, schema in entity["types"].items())
    ),
    "kafka_topics": _topics,
    "describe_function": _function,
    "sourceDescription": _source,
    "queryDescription": _explanation,
}
