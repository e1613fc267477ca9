"""Turns JSON Lines into events, in bounded memory."""

import codecs
import re
import select
from collections.abc import Callable, Iterator
from io import BufferedIOBase, RawIOBase
from typing import Any

from eventproc.model.errors import EventProcError
from eventproc.model.events import EventData
from eventproc.model.json_codec import ANY_JSON, JSON_OBJECT
from eventproc.model.text import decode_text

#: In bytes. It fits Kafka's default limit, and Event Hubs'.
MAX_LINE = 1_000_000
_CHUNK = 256 << 10
_decode_object = JSON_OBJECT.strict


class BadLineError(EventProcError):
    def __init__(self, line: int, fault: str) -> None:
        super().__init__(f"line {line} {fault}")


#: Each event's line number, and its object or what is wrong with it.
Objects = list[tuple[int, dict[str, Any] | BadLineError]]
#: Takes a line's number, its bytes and its value. Raises BadLineError.
MakeEvent = Callable[[int, bytes, Any], EventData]


def batches(source: BufferedIOBase, make_event: MakeEvent) -> Iterator[tuple[list[EventData], int]]:
    """Yield the events that have come, with the number of the last line read, without waiting for more.

    All events before a bad line are yielded before it raises BadLineError.
    """
    done = 0
    for lines in _lines(chunks_of(source)):
        events = []
        for number, line in enumerate(lines, done + 1):
            try:
                if body := _body(number, line):
                    events.append(make_event(number, body, _decoded(number, body)))
            except BadLineError:
                yield events, number - 1
                raise
        done += len(lines)
        yield events, done


def line_objects(chunks: Iterator[bytes]) -> Iterator[Objects]:
    """Yield the objects that have come, without waiting for more. A bad line is yielded as its error."""
    number = 0
    for lines in _lines(chunks):
        found: Objects = []
        for line in lines:
            number += 1
            try:
                if len(line) <= MAX_LINE:
                    found.append((number, _decode_object(line)))
                    continue
            except (ValueError, RecursionError):
                pass
            try:
                if body := _body(number, line):
                    if not isinstance(value := _decoded(number, body), dict):
                        raise BadLineError(
                            number, "is not an object: put each event on a line, as `jq -c '.[]'` does"
                        )
                    found.append((number, value))
            except BadLineError as error:
                if len(line) > MAX_LINE:  # its end may not have been read
                    yield found
                    raise
                found.append((number, error))
        yield found


def _body(number: int, line: bytes) -> bytes:
    """Empty if the line is blank."""
    body = line.removeprefix(codecs.BOM_UTF8).removesuffix(b"\r")
    if len(body) > MAX_LINE:
        raise BadLineError(number, f"is longer than {MAX_LINE:,} bytes")
    return body if body.strip() else b""


def chunks_of(source: BufferedIOBase | RawIOBase) -> Iterator[bytes]:
    read = source.read if isinstance(source, RawIOBase) else source.read1
    while (chunk := read(_CHUNK)) != b"":
        if chunk is None:  # a quiet pipe that its writer made non-blocking
            select.select([source], [], [])
        else:
            yield chunk


def _lines(chunks: Iterator[bytes]) -> Iterator[list[bytes]]:
    rest = b""
    for chunk in chunks:
        *lines, rest = (rest + chunk).split(b"\n")
        yield lines
        if len(rest) > MAX_LINE + _CHUNK:  # an endless line is passed on as it is, to be refused
            break
    if rest:
        yield [rest]


def _decoded(number: int, body: bytes) -> Any:
    try:
        # As a handler's event.json() will, so that what is sent can be read.
        return ANY_JSON.read(decode_text(body))
    except UnicodeDecodeError:
        raise BadLineError(number, "is not UTF-8: save the input in that encoding") from None
    except (ValueError, RecursionError) as error:
        raise BadLineError(number, f"is not one whole JSON value ({error}){_hint(body)}") from None


def plain_event(key_field: str | None, number: int, body: bytes, value: Any) -> EventData:
    return EventData(body, None if key_field is None else text_key(number, value, key_field))


def key_fields(number: int, value: Any, names: list[str]) -> dict[str, Any]:
    for name in names:
        if not isinstance(value, dict) or name not in value:
            raise BadLineError(number, f"has no field {name!r} to be its key")
    return {name: value[name] for name in names}


def text_key(number: int, value: Any, name: str) -> str:
    if type(key := key_fields(number, value, [name])[name]) not in (str, int):
        raise BadLineError(number, f"has a {name!r} that is neither a string nor a whole number")
    return str(key)


def _hint(body: bytes) -> str:
    if b"\0" in body:
        return ": save the input as UTF-8, not UTF-16"
    if b"\r" in body:
        return ": end each line with LF or CRLF, not CR alone"
    if body.strip() == b"{":
        return ": put each event on one line, as `jq -c` does"
    if body.strip() == b"[":
        return ": put each event on one line, as `jq -c` does, with no array around them"
    if body.rstrip().endswith(b",") or re.search(rb",\s*[}\]]\s*$", body):
        return ": remove the last comma, and put each event on one line, as `jq -c` does"
    if not body.lstrip().startswith((b"{", b"[", b'"')):
        return ': write each event as JSON, such as {"status": 200}, with no other text'
    return ""
