"""REGEXP, LIKE and the String methods that take a pattern.

One RE2 search takes at worst the size of the compiled pattern times the length of the text. A call is charged
that worst case, and refused past a limit. The charge is counted and not timed, so that a replay refuses the
same events. Text goes in as UTF-8: given a str, the binding would encode all of it again for each search.
"""

import re
import sys
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

import re2

from eventproc.model.text import decode_text, encode_text
from eventproc.query.common.budget import charge, pause
from eventproc.query.common.java.numbers import whole
from eventproc.query.common.java.text import as_text, check_length, check_size, shown

MAX_WORK = 100_000_000
#: What Python spends on each match, and on each piece of its replacement, in the same units.
_MATCH_WORK = 1_000
_PIECE_WORK = 100
#: Few searches come near their worst case, so this many steps are one unit of the row's budget.
_STEPS_PER_UNIT = 8

_PLAIN = re.compile(r"[^\\.$|()\[{^?*+]+|\\[^0-9a-zA-Z]")
_REPLACEMENT = re.compile(r"\\(.)|\$([0-9]+)|\$\{(\w+)\}|([^\\$]+)|.", re.DOTALL)

_ESCAPE = r"\\Q.*?(?:\\E|\Z)|\\u[0-9a-fA-F]{4}|\\[pP]\{\w{1,30}\}|\\."
# A ] that comes first in a class is a member of it.
_OUTSIDE_CLASS = re.compile(rf"{_ESCAPE}|\[\^?\]?|\(\?(?:<?[=!]|>|[a-zA-Z-]*+)|[*+?}}]\+|.", re.DOTALL)
_INSIDE_CLASS = re.compile(rf"{_ESCAPE}|&&|.", re.DOTALL)

_POSIX = {
    rf"\{letter}{{{name}}}": f"[:{negation}{name.lower()}:]"
    for letter, negation in (("p", ""), ("P", "^"))
    for name in (
        *("Lower", "Upper", "ASCII", "Alpha", "Digit", "Alnum", "Punct"),
        *("Graph", "Print", "Blank", "Cntrl", "XDigit", "Space"),
    )
}
_CLASSES = {**_POSIX, r"\s": "[:space:]", r"\S": "[:^space:]", r"\v": r"\n-\r\x{85}\x{2028}\x{2029}"}

_REFUSED = [
    (
        r"\(\?<?[=!]",
        "lookaround",
        "Use a second test joined by AND or AND NOT, or capture the context in a group",
    ),
    (r"\\[1-9k]", "a backreference", "Take the parts out with replaceAll or split, and compare them"),
    (r"[*+?}]\+", "a possessive quantifier", "Drop the last +: matching never backtracks"),
    (r"\(\?>", "an atomic group", "Use (?:...): matching never backtracks"),
    (r"\(\?.*[Uuxd].*", "a flag other than i, m and s", r"For Unicode, use classes such as \p{L}"),
    (r"\\C", r"\C", "Use . for any character"),
]
_REFUSAL = re.compile("|".join(f"({token})" for token, _, _ in _REFUSED))


def translate(pattern: str) -> str:
    """Rewrite a Java pattern in RE2's syntax. Reject what RE2 would silently read differently."""
    pieces, position, inside = [], 0, False
    while found := (_INSIDE_CLASS if inside else _OUTSIDE_CLASS).match(pattern, position):
        token, position = found[0], found.end()
        if refused := _REFUSAL.fullmatch(token):
            _, what, advice = _REFUSED[(refused.lastindex or 0) - 1]
            raise ValueError(f"the pattern {shown(pattern)} has {what}, which is not supported. {advice}")
        if inside and token in ("[", "&&"):
            raise ValueError(
                f"the pattern {shown(pattern)} has {token} inside a class, which is not supported. "
                "List the characters in one class, or escape it with a backslash"
            )
        inside = token != "]" if inside else token[0] == "["
        if token in _CLASSES:
            token = _CLASSES[token] if inside else f"[{_CLASSES[token]}]"
        elif token.startswith(r"\u") and len(token) == 6:
            token = rf"\x{{{token[2:]}}}"
        elif token.startswith((r"\p{Is", r"\P{Is")):
            token = token[:3] + token[5:]
        pieces.append(token)
    return "".join(pieces)


class _Program(NamedTuple):
    regex: Any
    #: The work for each byte searched.
    weight: int
    #: How many bytes past a match a search may read before it settles for that match.
    overrun: int


def _build(source: str, pattern: str, captures: bool = False) -> _Program:
    pause()  # and no charge, which would depend on what is cached
    options = re2.Options()
    options.log_errors = False
    options.never_capture = not captures
    options.max_mem = 1 << 19  # Also bounds the time to compile, which can be quadratic in the size.
    try:
        regex = re2.compile(encode_text(source), options)
    except re2.error as error:
        cause = error.args[0].decode(errors="replace").partition(": ")
        where = f" at {shown(cause[2])}" if cause[2] and cause[2] != source else ""
        raise ValueError(f"the pattern {shown(pattern)} is not valid: {cause[0]}{where}") from None
    if any(repeat in source[:-1] for repeat in ("*", "+", ",}")):  # At the very end, one matches as it goes.
        overrun = sys.maxsize
    else:
        overrun = regex.programsize if re.search(r"\{[0-9]", source) else 4 * len(source)
    # Each step may copy the bounds of every group.
    return _Program(regex, regex.programsize * (1 + regex.groups // 8), overrun)


@lru_cache(maxsize=128)
def compile_pattern(pattern: str, captures: bool = False) -> _Program:
    check_size(pattern)
    return _build(translate(pattern), pattern, captures)


def _too_much(pattern: str, data: bytes) -> ValueError:
    return ValueError(
        f"matching {shown(pattern)} against {len(data):,} bytes could take too long. "
        "Simplify the pattern, or shorten the text with substring"
    )


def _fullmatch(program: _Program, pattern: str, text: str) -> bool:
    data = encode_text(text)
    if program.weight * len(data) > MAX_WORK:
        raise _too_much(pattern, data)
    charge(program.weight * len(data) // _STEPS_PER_UNIT)
    return program.regex.fullmatch(data) is not None


def matches(value: Any, pattern: str) -> bool:
    return _fullmatch(compile_pattern(pattern), pattern, as_text(value))


def search(program: _Program, pattern: str, data: bytes, match_work: int = _MATCH_WORK) -> Iterator[Any]:
    """The matches that Java's find would give."""
    position = work = 0
    while position <= len(data):
        rest = len(data) - position
        if work + program.weight * rest > MAX_WORK:
            raise _too_much(pattern, data)
        if not position:
            pause(program.weight * rest // _STEPS_PER_UNIT)
        if (found := program.regex.search(data, position)) is None:
            charge(program.weight * rest // _STEPS_PER_UNIT)
            return
        start, end = found.span()
        work += (steps := program.weight * min(rest, end - position + program.overrun) + match_work)
        charge(steps // _STEPS_PER_UNIT)
        # An empty match can fall between the bytes of one character.
        if start == len(data) or data[start] & 0xC0 != 0x80:
            yield found
        position = end + (start == end)


def split(text: str, pattern: str, limit: float = 0) -> list[str]:
    limit = whole(limit)
    cuts = min(limit - 1, len(text)) if limit > 0 else len(text)
    if _PLAIN.fullmatch(pattern):
        pieces = text.split(pattern.removeprefix("\\"), cuts)
    else:
        data, pieces, position = encode_text(text), [], 0
        # An empty match at the very start cuts nothing off.
        matches = (found for found in search(compile_pattern(pattern), pattern, data) if found.end())
        for found in islice(matches, cuts if limit > 0 else None):
            pieces.append(decode_text(data[position : found.start()]))
            position = found.end()
        pieces.append(decode_text(data[position:]))
    while limit == 0 and text and pieces and not pieces[-1]:
        pieces.pop()
    return pieces


@lru_cache(maxsize=128)
def template(pattern: str, replacement: str) -> tuple[_Program, list[str | int]]:
    """The replacement, as literal text and the numbers of groups."""
    check_size(replacement)
    program = compile_pattern(pattern, "$" in replacement)
    groups, names = program.regex.groups, program.regex.groupindex
    parts: list[str | int] = []
    for escaped, digits, name, literal in _REPLACEMENT.findall(replacement):
        if escaped or literal:
            parts.append(escaped or literal)
        elif digits and int(digits[0]) <= groups:
            # $12 is group 1 and then a 2, unless there is a group 12.
            size = max(size for size in range(1, 5) if int(digits[:size]) <= groups)
            parts += [int(digits[:size]), digits[size:]]
        elif name.encode() in names:
            parts.append(names[name.encode()])
        elif digits or name:
            raise ValueError(f"the pattern {shown(pattern)} has no group {shown(digits[:1] or name)}")
        else:
            raise ValueError(f"the replacement {shown(replacement)} needs a backslash before a plain $ or \\")
    return program, [part for part in parts if part != ""]


def replace_all(text: str, pattern: str, replacement: str, max_count: int | None = None) -> str:
    program, parts = template(pattern, replacement)
    data, pieces, position, length = encode_text(text), [], 0, 0
    for found in islice(search(program, pattern, data, _MATCH_WORK + _PIECE_WORK * len(parts)), max_count):
        for part in (decode_text(data[position : found.start()]), *parts):
            pieces.append(part if isinstance(part, str) else decode_text(found[part] or b""))
            length += len(pieces[-1])
            check_length(length)
        position = found.end()
    pieces.append(decode_text(data[position:]))
    check_length(length + len(pieces[-1]))
    return "".join(pieces)


def check_escape(escape: str) -> None:
    if len(escape) != 1:
        raise ValueError(f"the ESCAPE of a LIKE is one character, not {shown(escape)}")


@lru_cache(maxsize=128)
def like_test(pattern: str, escape: str | None = None) -> Callable[[str], bool]:
    check_size(pattern)
    if escape is not None:
        check_escape(escape)
    runs: list[list[str | None]] = [[]]  # What lies between the % signs, with None for an underscore.
    characters = iter(pattern)
    for character in characters:
        if character == escape:
            runs[-1].append(next(characters, character))
        elif character == "%":
            runs.append([])
        else:
            runs[-1].append(None if character == "_" else character)
    if not any(None in run for run in runs):
        match ["".join(filter(None, run)) for run in runs]:
            case [only]:
                return lambda text: text == only
            case [start, ""]:
                return lambda text: text.startswith(start)
            case ["", end]:
                return lambda text: text.endswith(end)
            case ["", middle, ""]:
                return lambda text: middle in text
    source = ".*".join("".join(rf"\x{{{ord(each):x}}}" if each else "." for each in run) for run in runs)
    program = _build(f"(?s){source}", pattern)
    return lambda text: _fullmatch(program, pattern, text)
