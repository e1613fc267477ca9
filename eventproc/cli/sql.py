"""`eventproc sql`: runs statements on a query server, from a terminal or from a script."""

import getpass
import ipaddress
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from eventproc.cli.arguments import Args, Commands, UsageError, add_command, setting
from eventproc.cli.output import note
from eventproc.model.errors import EventProcError

if TYPE_CHECKING:
    from eventproc.ksql import ClientOptions

_DEFAULT_PORT = 8088


def register(commands: Commands) -> None:
    parser = add_command(commands, "sql", _sql, "run SQL on a query server, in a shell or from a script")
    parser.add_argument(
        "--server",
        metavar="URL",
        help=f"http[s]://HOST[:PORT]; or set EVENTPROC_SERVER. Default: http://localhost:{_DEFAULT_PORT}",
    )
    parser.add_argument("--user", metavar="NAME", help="its password is asked for, or set EVENTPROC_PASSWORD")
    parser.add_argument("--ca", metavar="FILE", help="the authorities to trust, in place of the system's")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("-e", dest="text", metavar="SQL", help="run these statements, and end")
    source.add_argument("-f", dest="file", metavar="FILE", help="run this file's statements, and end")
    parser.add_argument("--json", action="store_true", help="print JSON Lines, for programs")


def _sql(args: Args) -> int:
    # Here, so that the other commands start without them.
    from eventproc.cli.shell.script import run_script
    from eventproc.cli.shell.session import Session
    from eventproc.cli.shell.terminal import converse
    from eventproc.ksql import BlockingClient

    with BlockingClient(_options(args)) as client:
        session = Session(client, as_json=args.json)
        if args.text is not None:
            return run_script(session, [args.text])
        if args.file is None and sys.stdin and sys.stdin.isatty():
            client.list_streams()  # a wrong address or password shows before anything is typed
            return converse(session)
        return run_script(session, _lines(args.file))


def _options(args: Args) -> "ClientOptions":
    from eventproc.ksql import ClientOptions

    url = setting(args, "server") or "localhost"
    # None of these errors repeats the URL, which may hold a password.
    if "@" in url:
        raise UsageError("the server's URL cannot hold a user: pass --user NAME")
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme not in ("http", "https") or parts.path.strip("/") or parts.query or parts.fragment:
            raise ValueError
        port = _DEFAULT_PORT if parts.port is None else parts.port
        options = ClientOptions(host=parts.hostname or "", port=port, use_tls=parts.scheme == "https")
    except (ValueError, EventProcError):
        raise UsageError("the server's URL must be http://HOST[:PORT] or https://HOST[:PORT]") from None
    if args.ca is not None and not options.use_tls:
        raise UsageError("--ca has no effect without TLS: begin the server's URL with https://")
    if args.user is None:
        return options.copy(trust_store=args.ca)
    if not args.user or ":" in args.user:
        raise UsageError("--user takes a name alone: the password is asked for, or set EVENTPROC_PASSWORD")
    if not options.use_tls and not _is_loopback(options.host):
        note("eventproc: the password will travel unencrypted; https:// would protect it")
    return options.copy(trust_store=args.ca, basic_auth=(args.user, _password(args.user)))


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _password(user: str) -> str:
    if password := os.environ.get("EVENTPROC_PASSWORD"):
        return password
    # Without a terminal, getpass would take the script's first line for the password.
    if any(stream and stream.isatty() for stream in (sys.stdin, sys.stderr)):
        with suppress(EOFError):
            return getpass.getpass(f"Password for {user}: ")
    raise UsageError("the password is missing: type it at a terminal, or set EVENTPROC_PASSWORD")


def _lines(path: str | None) -> Iterator[str]:
    """As they come, so that a pipe's statements run before it closes."""
    piped = path in (None, "-")
    name = "the standard input" if piped else path
    try:
        # Line ends stay as they are, since they may lie in a string.
        with open(0 if piped else str(path), encoding="utf-8-sig", newline="", closefd=not piped) as file:
            yield from file
    except UnicodeDecodeError:
        raise EventProcError(f"{name} is not UTF-8 text: convert it") from None
    except OSError as error:
        raise EventProcError(f"cannot read {name}: {error.strerror}") from None
