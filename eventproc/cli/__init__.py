"""The `eventproc` command. A subcommand is a module with `register(commands)`, listed in `_COMMANDS`."""

import gc
import re
import signal
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module, metadata

from eventproc.cli import output
from eventproc.cli.arguments import Args, Parser, UsageError, without_urls
from eventproc.model.errors import EventProcError
from eventproc.model.forks import SignalHandler

_COMMANDS = (
    "run",
    "status",
    "checkpoints",
    "groups",
    "streams",
    "topics",
    "send",
    "tail",
    "query",
    "dead-letters",
    "serve",
    "sql",
    "users",
    "schemas",
    "doctor",
)
_FAILED, _USAGE_ERROR = 1, 2
#: A shell reports death by a signal as this plus its number.
_SIGNALLED = 128
_SIGPIPE = 13


class _Terminated(KeyboardInterrupt):
    """SIGTERM, which gets the same cleaning up as Ctrl-C."""


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    args = Args(report_failure=output.note)  # a command may replace it
    try:
        with SignalHandler(_terminate, signal.SIGTERM):
            _parser(words).parse_args(words, args)
            args.argv = words
            if argv is None:  # the process is ours, and no collection need walk its modules, not even at exit
                gc.freeze()
            return int(args.command(args) or 0)
    except output.ReaderGoneError:
        return _SIGNALLED + _SIGPIPE
    except KeyboardInterrupt as interrupt:
        if hasattr(interrupt, "__notes__"):  # it cut a write short, and the user must know where
            args.report_failure(f"eventproc: {output.one_line(interrupt, 'interrupted')}")
        return _SIGNALLED + (signal.SIGTERM if isinstance(interrupt, _Terminated) else signal.SIGINT)
    except (EventProcError, OSError) as error:
        # An error in a query goes on to show its place.
        lines = [output.one_line(error)]
        if hasattr(error, "column"):
            lines = str(error).splitlines()
            # A query that mentions a URL is not a misplaced one.
            words = [word for word in words if not re.search(r"(?i)\b(select|from)\s", word)]
        args.report_failure(*(without_urls(line, words) for line in [f"eventproc: {lines[0]}", *lines[1:]]))
        return _USAGE_ERROR if isinstance(error, UsageError) else _FAILED
    except Exception:
        args.report_failure(*without_urls(traceback.format_exc(), words).splitlines())
        return _FAILED


def _parser(words: Sequence[str]) -> Parser:
    parser = Parser(prog="eventproc", description="Run and operate processors of partitioned event streams.")
    parser.add_argument("--version", action="version", version=f"eventproc {_version()}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    # Importing every command's module would double the time that most take to start.
    for name in [word for word in words[:1] if word in _COMMANDS] or _COMMANDS:
        import_module(f"{__name__}.commands.{name.replace('-', '_')}").register(commands)
    return parser


def _version() -> str:
    try:
        return metadata.version("eventproc")
    except metadata.PackageNotFoundError:
        return "(not installed)"


def _terminate(*_: object) -> None:
    raise _Terminated
