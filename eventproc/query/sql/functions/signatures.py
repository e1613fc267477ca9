"""Reads signatures.txt, which describes every function."""

import re
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from typing import NamedTuple

_FORM = re.compile(r"(\w+)\((.*)\) -> (.+)")
#: A type has commas only before another type, which is in upper case.
_PARAMETER = re.compile(r"(\[?)(\w+) (.+?)(\.\.\.)?\]?(?:, (?=\[?[a-z])|$)")


class Parameter(NamedTuple):
    name: str
    type: str
    is_variadic: bool


class Signature(NamedTuple):
    parameters: list[Parameter]
    gives: str


@dataclass
class Described:
    name: str
    category: str
    description: str = ""
    #: A form with optional parameters is here once for each number of them.
    signatures: list[Signature] = field(default_factory=list)

    @property
    def kind(self) -> str:
        return self.category if self.category in ("AGGREGATE", "TABLE") else "SCALAR"


@cache
def described() -> dict[str, Described]:
    """In the order of their names."""
    found, category, name = dict[str, Described](), "", ""
    for line in files(__package__).joinpath("signatures.txt").read_text("utf-8").splitlines():
        if line.startswith("["):
            category = line.strip("[]")
        elif line.startswith(" "):
            found[name].description = line.strip()
        elif form := _FORM.fullmatch(line):
            name, written = form[1], _PARAMETER.findall(form[2])
            parameters = [Parameter(label, kind, bool(dots)) for _, label, kind, dots in written]
            least = sum(not optional for optional, *_ in written)
            forms = [Signature(parameters[:count], form[3]) for count in range(least, len(written) + 1)]
            found.setdefault(name, Described(name, category)).signatures += forms
    return dict(sorted(found.items()))
