"""Draws how far each result is from its target, as SVG."""

from html import escape
from typing import Any

from benchmarks.tables import VERDICTS, measured, target

_LEFT, _UNIT, _TOP, _ROW, _WIDTH = 400, 130, 78, 24, 980
#: Bars are cut off at this multiple of the target.
_LONGEST = 2
_COLOURS = {True: "#2b7bba", False: "#d9730d"}


def chart(checks: list[dict[str, Any]]) -> str:
    checks = [check for check in checks if check["target"] is not None]
    bottom = _TOP + _ROW * len(checks)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{bottom + 14}" '
        f'viewBox="0 0 {_WIDTH} {bottom + 14}" font-family="sans-serif" font-size="12" role="img">',
        "<title>eventproc's results against their targets</title>",
        '<rect width="100%" height="100%" fill="white"/>',
        _text(12, 24, "Results against targets", 'font-size="15" font-weight="bold"'),
        _text(
            12, 43, "Longer is better: for an upper limit, a bar is limit / result. Whiskers span the rounds."
        ),
    ]
    for row, check in enumerate(checks):
        y = _TOP + _ROW * row + _ROW // 2
        bar, low, high = (_x(check, check[name]) for name in ("value", "low", "high"))
        colour = _COLOURS[check["met"]]
        parts += [
            _text(_LEFT - 8, y + 4, check["label"], 'text-anchor="end"'),
            f'<rect x="{_LEFT}" y="{y - 8}" width="{bar - _LEFT}" height="16" fill="{colour}"/>',
            f'<path d="M{low} {y - 3}v6m0 -3H{high}m0 -3v6" stroke="#222" fill="none"/>',
            _text(_LEFT + _UNIT * _LONGEST + 12, y + 4, VERDICTS[check["met"]], f'fill="{colour}"'),
            _text(_LEFT + _UNIT * _LONGEST + 66, y + 4, f"{measured(check)} ({target(check)})"),
        ]
    for multiple, name in (0, "0"), (1, "target"), (_LONGEST, f"{_LONGEST}x or more"):
        x, colour = _LEFT + _UNIT * multiple, "#222" if multiple == 1 else "#bbb"
        parts.append(f'<path d="M{x} {_TOP - 4}V{bottom}" stroke="{colour}"/>')
        parts.append(_text(x, _TOP - 10, name, 'text-anchor="middle"'))
    return "\n".join([*parts, "</svg>\n"])


def _x(check: dict[str, Any], value: float | None) -> int:
    if value is None:
        share = 0.0
    elif check["bound"] == "at least":
        share = value / check["target"]
    elif value > 0:
        share = check["target"] / value
    else:
        share = _LONGEST if value < check["target"] else 1
    return round(_LEFT + _UNIT * min(share, _LONGEST))


def _text(x: int, y: int, text: str, attributes: str = "") -> str:
    return f'<text x="{x}" y="{y}" {attributes}>{escape(text)}</text>'
