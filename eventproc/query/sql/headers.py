"""Columns that are read from a record's headers: HEADERS has all of them, and HEADER('key') has one."""

from collections.abc import Callable, Sequence
from typing import Any

from eventproc.model.events import EventData
from eventproc.query.catalog.relations import ColumnDef
from eventproc.query.catalog.types import BYTES, STRING, DataType, TypeMismatchError, array_of
from eventproc.streams.engine.stamps import own_headers

ALL_HEADERS = array_of(DataType("STRUCT", fields=(("KEY", STRING), ("VALUE", BYTES))))


def check_headers(columns: Sequence[ColumnDef]) -> None:
    found = [each for each in columns if each.header is not None]
    for each in found:
        if each.key:
            raise TypeMismatchError(f"the column {each.name} cannot be both a key and a header")
        if each.type != (BYTES if each.header else ALL_HEADERS):
            form = "BYTES HEADER('key')" if each.header else "ARRAY<STRUCT<key STRING, value BYTES>> HEADERS"
            raise TypeMismatchError(f"the header column {each.name} has another type; write {form}")
    names = [each.header for each in found]
    if len(set(names)) < len(names) or ("" in names and names[1:]):
        raise TypeMismatchError(
            "two columns have the same header; declare one HEADERS column, or one HEADER for each key"
        )


def header_reader(columns: Sequence[ColumnDef]) -> Callable[[EventData], list[Any]]:
    """Of several headers with one key, HEADER gives the last."""
    names = [each.header or "" for each in columns]
    if names == [""]:
        return lambda event: [[{"KEY": key, "VALUE": value} for key, value in own_headers(event)]]
    return lambda event: list(map(dict(own_headers(event)).get, names))
