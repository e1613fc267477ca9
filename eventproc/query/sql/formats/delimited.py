"""The DELIMITED format: a record is one line of CSV, with the columns in their order.

An empty field is null. Only in a key is `""` the empty string, so that its group differs from no group.
"""

import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any

from eventproc.model.text import decode_text, encode_text
from eventproc.query.catalog.relations import ColumnDef
from eventproc.query.catalog.types import DataType
from eventproc.query.common.java.text import as_text
from eventproc.query.sql.formats.base import Format, Layout, Reader, Writer, column_coercer
from eventproc.query.sql.temporal import bytes_text

_PLAIN = re.compile(r"-?[0-9]{1,200}(\.[0-9]{1,200})?")
_TEXT: dict[str, Callable[[Any], str]] = {"DECIMAL": lambda value: format(value, "f"), "BYTES": bytes_text}
#: The quote and the line's end cannot also separate fields.
NO_DELIMITERS = '"\r\n'


class Delimited(Format):
    unreadable = "not a DELIMITED row"

    def fault(self, kinds: Sequence[DataType]) -> str | None:
        return next((f"cannot hold {each.base}" for each in kinds if each.nested), None)

    def reader(self, layout: Layout) -> Reader:
        delimiter, count, is_key = layout.options.delimiter, len(layout.columns), layout.is_key
        split, parsers = _splitter(delimiter, count), [_parser(each) for each in layout.columns]

        def read(data: bytes) -> Any:
            try:
                line = decode_text(data).removeprefix("\ufeff").rstrip("\r\n")
            except ValueError:
                raise ValueError("it is not UTF-8 text; have its producer write that") from None
            if '"' in line or "\n" in line or "\r" in line:
                fields = split(line)
            else:
                fields = [each or None for each in line.split(delimiter, count)]
            if len(fields) != count and (count or line):
                found = len(fields) if len(fields) < count else "more"
                raise ValueError(
                    f"{count} fields with {delimiter!r} between are needed, and it has {found}; check the "
                    f"columns, and the {'KEY' if is_key else 'VALUE'}_DELIMITER"
                )
            return tuple(
                parse(text) if text or (is_key and text is not None) else None
                for parse, text in zip(parsers, fields, strict=False)
            )

        return read

    def writer(self, layout: Layout) -> Writer:
        delimiter, is_key = layout.options.delimiter, layout.is_key
        texts = [_TEXT.get(each.base, as_text) for each in layout.types]
        # The fields that Apache Commons CSV quotes, so that a key has the bytes that ksqlDB gives it.
        unsafe = rf'["\r\n{re.escape(delimiter)}]|[\0- ]\Z'
        first, later = (re.compile(rf"\A{start}|{unsafe}").search for start in ("[^0-9A-Za-z]", r"[\0-#]"))

        def field(index: int, value: Any) -> str:
            if value is None:
                return ""
            text = texts[index](value)
            if (later if index else first)(text) if text else is_key or not index:
                return '"' + text.replace('"', '""') + '"'
            return text

        return lambda values: encode_text(delimiter.join(map(field, range(len(texts)), values)))


def _parser(column: ColumnDef) -> Callable[[str], Any]:
    if column.type.base == "STRING":
        return str
    coerce, is_number = column_coercer(column), column.type.numeric or column.type.temporal

    def parse(text: str) -> Any:
        if text and not (text := text.strip()):
            return None
        if is_number and (found := _PLAIN.fullmatch(text)):
            return coerce(Decimal(text) if found[1] else int(text))
        return coerce(text)

    return parse


def _splitter(delimiter: str, count: int) -> Callable[[str], list[str | None]]:
    """For a line with quotes. It stops at the first field too many."""
    between = re.escape(delimiter)
    blanks = "[" + " \t".replace(delimiter, "") + "]*+"
    match = re.compile(
        rf'(?:{blanks}"((?:[^"]++|"")*+)"{blanks}|(?!")([^{between}\r\n]*+))({between}|\Z)'
    ).match

    def split(line: str) -> list[str | None]:
        fields: list[str | None] = []
        at = 0
        while len(fields) <= count:
            if not (found := match(line, at)):
                raise ValueError(
                    f"field {len(fields) + 1} has a quote that does not close at its end, or a line break "
                    "outside quotes; a record is one row"
                )
            quoted, plain, more = found.groups()
            fields.append(plain or None if quoted is None else quoted.replace('""', '"'))
            if not more:
                break
            at = found.end()
        return fields

    return split
