"""Parses the bodies of requests, for all routes."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

import msgspec
from starlette.requests import Request

from eventproc.model.errors import ConfigurationError
from eventproc.model.json_codec import JsonReader, encode_json
from eventproc.query.catalog.types import TypeMismatchError
from eventproc.query.common.errors import located
from eventproc.server.errors import BAD_REQUEST, BAD_STATEMENT, RequestError, as_request_error

_T = TypeVar("_T")
Json = dict[str, Any]

_OFFSET_RESET = "auto.offset.reset", "ksql.streams.auto.offset.reset"


class SqlRequest(msgspec.Struct, rename="camel"):
    """ksqlDB's routes have different names for the text and the properties. Here each takes both."""

    ksql: str | None = None
    sql: str | None = None
    streams_properties: dict[str, Any] | None = None
    properties: dict[str, Any] | None = None
    session_variables: dict[str, str | int | float | bool] | None = None
    command_sequence_number: int | None = None

    @property
    def text(self) -> str:
        return self.ksql or self.sql or ""

    @property
    def settings(self) -> dict[str, Any]:
        return {**(self.streams_properties or {}), **(self.properties or {})}

    @property
    def variables(self) -> dict[str, str]:
        return {
            name.upper(): value if isinstance(value, str) else encode_json(value).decode()
            for name, value in (self.session_variables or {}).items()
        }


_reader_of: Callable[[Any], JsonReader] = cache(JsonReader)


@contextmanager
def json_errors() -> Iterator[None]:
    try:
        yield
    except (ValueError, RecursionError) as error:
        message = f"the body is not the JSON object that this route takes: {error}"
        raise RequestError(BAD_REQUEST, message) from None


def parse_body(data: bytes, kind: type[_T]) -> _T:
    with json_errors():
        body: _T = _reader_of(kind).read(data)
        msgspec.json.encode(body)  # raises on a lone surrogate, which only an event may contain
        return body


async def read_body(request: Request, kind: type[_T]) -> _T:
    return parse_body(await request.body(), kind)


def starts_at_latest(properties: Mapping[str, Any]) -> bool:
    given = next((properties[name] for name in _OFFSET_RESET if name in properties), "earliest")
    if (value := str(given).lower()) not in ("earliest", "latest"):
        raise ConfigurationError("auto.offset.reset is 'earliest' or 'latest'")
    return value == "latest"


@contextmanager
def statement_errors(statement: str, origin: tuple[int, int] = (1, 1)) -> Iterator[None]:
    """Report any error within the block as that statement's."""
    try:
        with located(statement, origin):
            yield
    except (ConfigurationError, TypeMismatchError) as error:
        raise RequestError(BAD_STATEMENT, str(error), statement) from None
    except Exception as error:
        request_error = as_request_error(error)
        request_error.statement = statement
        raise request_error from None
