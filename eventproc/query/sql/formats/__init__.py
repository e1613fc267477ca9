"""How a row's key and value are encoded in a record."""

from eventproc.query.sql.formats.base import UNREADABLE, ColumnTypeError, column_coercer
from eventproc.query.sql.formats.codecs import (
    FORMATS,
    KeyCodec,
    codec_of,
    key_format_for,
    value_reader,
    value_writer,
    window_serde,
)
from eventproc.query.sql.formats.json import NoColumnsError, decode_exactly, json_writer
from eventproc.query.sql.formats.row_time import time_reader

__all__ = [
    "FORMATS",
    "UNREADABLE",
    "ColumnTypeError",
    "KeyCodec",
    "NoColumnsError",
    "codec_of",
    "column_coercer",
    "decode_exactly",
    "json_writer",
    "key_format_for",
    "time_reader",
    "value_reader",
    "value_writer",
    "window_serde",
]
