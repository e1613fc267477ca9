"""ksqlDB's three formats for a query's result: a header, rows and a footer."""

import json
from contextlib import suppress
from typing import Any

import msgspec

from eventproc.model.json_codec import encode_json, json_encoder, plain_decimal
from eventproc.query.catalog.types import quoted
from eventproc.query.sql.plan import SelectPlan
from eventproc.query.sql.sinks import Deletion
from eventproc.query.sql.temporal import text_writer
from eventproc.server.errors import RequestError
from eventproc.server.http.streaming import DELIMITED, JSON

_ENCODER = msgspec.json.Encoder(decimal_format=plain_decimal)
_encode_lines, _encode_finite = _ENCODER.encode_lines, json_encoder(_ENCODER, None)
#: JSON has no infinity and no NaN, so those are written as text.
_encode_any = json_encoder(_ENCODER, lambda number: f'"{json.dumps(number)}"')


class DelimitedFormat:
    """One JSON value on each line."""

    has_deletions = False

    def __init__(self, plan: SelectPlan, push: bool) -> None:
        self.plan, self.push = plan, push
        kinds = [value.type for _, value in plan.columns]
        self._has_doubles = any(each.holds("DOUBLE") for each in kinds)
        self._encode = _encode_any if self._has_doubles else _encode_finite
        self._writers = [(index, write) for index, it in enumerate(kinds) if (write := text_writer(it))]

    def header(self, query_id: str) -> bytes:
        return self._metadata(query_id) + b"\n"

    def rows(self, rows: list[Any], batching: bool) -> list[bytes]:
        return self._encoded([*map(self._spelled, rows)] if self._writers else rows, batching)

    def _spelled(self, row: Any) -> Any:
        """A result has its times as ISO 8601 text, where a record has numbers."""
        values = list(row)
        for index, write in self._writers:
            values[index] = write(values[index])
        return Deletion(values) if type(row) is Deletion else values

    def _encoded(self, rows: list[Any], batching: bool) -> list[bytes]:
        # The fast path writes NaN and infinity as null, and raises on a lone surrogate.
        with suppress(UnicodeEncodeError):
            if batching and not (b"null" in (data := _encode_lines(rows)) and self._has_doubles):
                return [data]
        return [self._encode(row) + b"\n" for row in rows]

    def footer(self, error: RequestError | None, at_limit: bool) -> bytes:
        return encode_json(error.body()) + b"\n" if error else b""

    def _metadata(self, query_id: str) -> bytes:
        names, kinds = zip(*((name, str(value.type)) for name, value in self.plan.columns), strict=True)
        return encode_json({"queryId": query_id, "columnNames": names, "columnTypes": kinds})


class ArrayFormat(DelimitedFormat):
    """The same values in one JSON array."""

    def header(self, query_id: str) -> bytes:
        return b"[" + self._metadata(query_id)

    def _encoded(self, rows: list[Any], batching: bool) -> list[bytes]:
        return [b"," + self._encode(row) for row in rows]

    def footer(self, error: RequestError | None, at_limit: bool) -> bytes:
        return b"," + encode_json(error.body()) + b"]" if error else b"]"


class MessageFormat(DelimitedFormat):
    """A JSON array with one message on each line. A push query's rows end in a comma, as more follows."""

    has_deletions = True

    def header(self, query_id: str) -> bytes:
        keys = [] if self.push else self.plan.key_places
        schema = ", ".join(
            f"{quoted(name)} {value.type}{' KEY' * (place in keys)}"
            for place, (name, value) in enumerate(self.plan.columns)
        )
        return b"[" + encode_json({"header": {"queryId": query_id, "schema": schema}}) + b",\n" * self.push

    def _encoded(self, rows: list[Any], batching: bool) -> list[bytes]:
        form = b'{"row":{"columns":%b%b}},\n' if self.push else b',\n{"row":{"columns":%b%b}}'
        return [form % (self._encode(list(it)), b',"tombstone":true' * (type(it) is Deletion)) for it in rows]

    def footer(self, error: RequestError | None, at_limit: bool) -> bytes:
        if error:
            return b",\n" * (not self.push) + encode_json({"errorMessage": error.body()}) + b"]\n"
        final = encode_json({"finalMessage": "Limit Reached" if at_limit else "Query Completed"})
        return final * self.push + b"]\n"


def format_for(accept: str, on_query_route: bool) -> type[DelimitedFormat]:
    if accept == DELIMITED:
        return DelimitedFormat
    return ArrayFormat if accept == JSON and not on_query_route else MessageFormat
