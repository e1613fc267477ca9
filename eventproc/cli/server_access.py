"""The query server that the command line names."""

import getpass
import ipaddress
import os
import sys
from contextlib import suppress
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from eventproc.cli.arguments import Args, Parser, UsageError, setting
from eventproc.cli.output import note
from eventproc.model.errors import EventProcError

if TYPE_CHECKING:
    from eventproc.ksql import ClientOptions

#: Where `serve` keeps its data unless it is told otherwise.
DEFAULT_LOG, DEFAULT_STORE = "local://eventproc-data/log", "file://eventproc-data/store"
_DEFAULT_PORT = 8088


def add_server(parser: Parser, otherwise: str = f"Default: http://localhost:{_DEFAULT_PORT}") -> None:
    about = f"http[s]://HOST[:PORT]; or set EVENTPROC_SERVER. {otherwise}"
    parser.add_argument("--server", metavar="URL", help=about)
    parser.add_argument("--user", metavar="NAME", help="its password is asked for, or set EVENTPROC_PASSWORD")
    parser.add_argument("--ca", metavar="FILE", help="the authorities to trust, in place of the system's")


def client_options(args: Args) -> "ClientOptions":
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
