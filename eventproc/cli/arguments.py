"""The flags that subcommands share, and the kinds of value that flags take."""

import argparse
import math
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime
from io import BufferedIOBase
from typing import Any, NoReturn, TypeAlias, cast

from eventproc.model.errors import ConfigurationError
from eventproc.model.positions import EventPosition
from eventproc.model.text_values import POSITIONS as POSITIONS

Args = argparse.Namespace
Commands: TypeAlias = "argparse._SubParsersAction[Parser]"  # noqa: SLF001

_SHARED: dict[str, dict[str, Any]] = {
    "--log": {"metavar": "URL", "help": "kafka://HOST:PORT, local://DIR and so on; or set EVENTPROC_LOG"},
    "--configuration": {
        "metavar": "FILE",
        "help": "the broker's TLS and SASL settings, in TOML; or set EVENTPROC_CONFIGURATION",
    },
    "--store": {
        "metavar": "URL",
        "help": "file://DIR, postgresql://HOST/DB, s3://BUCKET and so on; or set EVENTPROC_STORE",
    },
    "--topic": {"help": "needed unless the log's URL or the group settles it"},
    "--group": {"help": "the consumer group"},
    "--json": {"action": "store_true", "help": "print JSON, for programs"},
    "--dry-run": {"action": "store_true", "help": "show what would happen, and write nothing"},
    "--yes": {"action": "store_true", "help": "do not ask before data is lost"},
}
#: A path is no secret, and an error about one has to name it.
_MAY_HOLD_A_SECRET = re.compile(r"(?<!file)(?<!local)://.|endpoint\s*=|\S:\S*@", re.IGNORECASE)


class UsageError(ConfigurationError):
    """The command line is wrong."""


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when a flag is added.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        if message.startswith("unrecognized arguments"):
            message += " (a topic is named with --topic, and flags follow the subcommand)"
        raise UsageError(f"{message}; see `{self.prog} --help`")


def add_command(
    commands: Commands, name: str, command: Callable[[Args], int | None], about: str, *shared: str
) -> Parser:
    parser = commands.add_parser(name, help=about, description=about)
    parser.set_defaults(command=command)
    for flag in shared:
        parser.add_argument(flag, **_SHARED[flag])
        if flag == "--log":
            parser.add_argument("--configuration", **_SHARED["--configuration"])
    return parser


def add_actions(commands: Commands, name: str, about: str) -> Commands:
    """For a subcommand that has subcommands of its own."""
    return commands.add_parser(name, help=about, description=about).add_subparsers(required=True)


def add_partitions(parser: Parser) -> None:
    parser.add_argument(
        "--partition",
        action="extend",
        type=lambda text: [number(0)(part) for part in text.split(",")],
        metavar="N[,N]",
        help="only these partitions",
    )


def setting(args: Args, name: str) -> str | None:
    """A flag's value, or else its environment variable's. An empty flag is refused, as a script's slip."""
    given: str | None = getattr(args, name)
    if given == "":
        raise UsageError(f"--{name} is empty")
    return given or os.environ.get(f"EVENTPROC_{name.upper()}", "").strip() or None


def required_url(args: Args, name: str) -> str:
    if not (url := setting(args, name)):
        raise UsageError(f"the {name} is missing: pass --{name} URL, or set EVENTPROC_{name.upper()}")
    return url


def without_urls(text: str, words: Iterable[str]) -> str:
    """Hide URLs that may hold a secret. Errors from argparse and from third-party stores can quote them."""
    values = [word.partition("=")[2] if word.startswith("--") else word for word in words]
    values += [
        os.environ.get(name, "").strip()
        for name in ("EVENTPROC_LOG", "EVENTPROC_STORE", "EVENTPROC_REGISTRY")
    ]
    for value in sorted(filter(_MAY_HOLD_A_SECRET.search, values), key=len, reverse=True):
        text = text.replace(value, "<URL>").replace(repr(value)[1:-1], "<URL>")
    return text


def number(minimum: int, maximum: int = 2**63 - 1) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"[0-9]{1,30}", text.strip()) or int(text) < minimum:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, {minimum} or more")
        if int(text) > maximum:
            raise argparse.ArgumentTypeError(f"{text} is more than {maximum}")
        return int(text)

    return parse


def duration(text: str) -> float:
    try:
        if 0 <= (value := float(text)) < math.inf:
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds")


def position(text: str) -> EventPosition:
    if text in ("earliest", "latest"):
        return EventPosition.earliest() if text == "earliest" else EventPosition.latest()
    if text.isdecimal():
        return EventPosition.from_offset(number(0)(text))
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not {POSITIONS}") from None
    if time.utcoffset() is None:
        raise argparse.ArgumentTypeError(
            f"{text!r} has no time zone: write, say, {time.isoformat()}Z for UTC"
        )
    return EventPosition.from_time(time)


@contextmanager
def opened_input(name: str) -> Iterator[BufferedIOBase]:
    """The file that an argument names, or stdin for "-"."""
    if name == "-":
        if sys.stdin is None:
            raise ConfigurationError("cannot read stdin, which is closed: name a file")
        yield cast(BufferedIOBase, sys.stdin.buffer)
        return
    try:
        file = open(name, "rb")  # noqa: SIM115
    except OSError as error:
        raise ConfigurationError(f"cannot read {name}: {error.strerror}") from None
    with file:
        yield file
