"""`eventproc serve`: the query server."""

import argparse
import asyncio
import logging
import os
import signal
import socket
import ssl
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from eventproc.cli import output
from eventproc.cli.arguments import Args, Commands, UsageError, add_command, duration, number, setting
from eventproc.cli.log_access import connection_options
from eventproc.cli.registry import add_registry, named_registry
from eventproc.cli.server_access import DEFAULT_LOG, DEFAULT_STORE
from eventproc.cli.store_access import open_store
from eventproc.model.forks import SignalHandler
from eventproc.model.registry.client import catalog_of
from eventproc.server.auth.guard import Guard, host_name
from eventproc.server.auth.logins import Logins
from eventproc.server.http.hosting import Address, hosted, require_extra, tls_context
from eventproc.server.namespaces import Namespaces, read_namespaces
from eventproc.server.settings import ServerSettings

_DEFAULT_STATE_DIR = "eventproc-data/state"
#: The seconds that are left after the first signal, and after a further one.
_STOP_TIMEOUT, _FORCED_STOP_TIMEOUT = 20.0, 2.0
#: How many HTTP/2 streams a connection may open in addition to --max-queries.
_OTHER_STREAMS = 1000


def register(commands: Commands) -> None:
    parser = add_command(commands, "serve", _serve, "serve SQL queries over HTTP", "--log", "--store")
    parser.epilog = f"The log is {DEFAULT_LOG} and the store {DEFAULT_STORE}, unless others are named."
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="where to listen (%(default)s)")
    add("--port", type=number(0, 65535), default=8088, help="0 picks a free one (%(default)s)")
    add("--users", metavar="FILE", help="who may log in, from `eventproc users`; or set EVENTPROC_USERS")
    add("--insecure", action="store_true", help="listen beyond loopback without --users")
    add("--tls-cert", metavar="FILE", help="the server's certificate chain, in PEM")
    add("--tls-key", metavar="FILE", help="its private key")
    add("--tls-client-ca", metavar="FILE", help="admit only clients with a certificate from this authority")
    add(
        "--allow-host",
        type=_name,
        action="append",
        default=[],
        metavar="NAME",
        help="a host name that clients use; repeat it for several",
    )
    add_registry(parser, "read and write the formats AVRO, PROTOBUF and JSON_SR")
    add(
        "--skip-schema-id",
        type=number(1, (1 << 32) - 1),
        action="append",
        default=[],
        metavar="ID",
        help="skip the records with this id while the registry does not know it; repeat it for several",
    )
    add("--namespaces", metavar="FILE", help="the topics' tenants and namespaces, and their servers, in TOML")
    add("--name", help="this server's name in that file")
    add(
        "--state-dir",
        default=_DEFAULT_STATE_DIR,
        metavar="DIR",
        help="for the queries' local state (%(default)s)",
    )
    for name, kind, unit, about in (
        ("max_queries", number(1, 1_000_000), "N", "push and pull queries open at once"),
        ("max_body", number(1), "BYTES", "of a request, or of one streamed row"),
        ("max_state_bytes", number(1), "BYTES", "of the state of one push query or EPL query"),
        ("write_timeout", _seconds, "SECONDS", "until a client that does not read loses its query"),
        ("lease_duration", _seconds, "SECONDS", "until a silent server loses its share of the work"),
    ):
        flag, default = "--" + name.replace("_", "-"), getattr(ServerSettings, name)
        add(flag, type=kind, default=default, metavar=unit, help=f"{about} (%(default)s)")


def _name(text: str) -> str:
    if not host_name(text):
        raise argparse.ArgumentTypeError("give a host's name alone, such as queries.example.com")
    return text


def _seconds(text: str) -> float:
    if not (seconds := duration(text)):
        raise argparse.ArgumentTypeError("it must be more than 0 seconds")
    return seconds


def check_exposure(address: Address, *, users: bool, tls: bool, insecure: bool) -> str | None:
    """Raise if the address would expose an unprotected server. Return a warning for a lesser risk."""
    if address.loopback:
        return None
    if users:
        return None if tls else "passwords cross the network in the clear: add --tls-cert and --tls-key"
    if insecure:
        return "there are no --users, so whoever can connect is an admin"
    raise UsageError(
        f"on {address.host} other machines could read and delete everything: "
        "pass --users FILE (see `eventproc users add --help`), or --insecure"
    )


def _serve(args: Args) -> None:
    for name in "host", "state_dir", "tls_cert", "tls_key", "tls_client_ca", "namespaces", "name":
        if getattr(args, name) == "":
            raise UsageError(f"--{name.replace('_', '-')} is empty")
    if (args.tls_cert or args.tls_key or args.tls_client_ca) and not (args.tls_cert and args.tls_key):
        raise UsageError("TLS needs both --tls-cert and --tls-key")
    args.log, args.store = setting(args, "log") or DEFAULT_LOG, setting(args, "store") or DEFAULT_STORE
    address, users = Address.of(args.host, args.port), setting(args, "users")
    warning = check_exposure(address, users=bool(users), tls=bool(args.tls_cert), insecure=args.insecure)
    if args.name and not args.namespaces:
        raise UsageError("--name is a name in the file of --namespaces, so it needs that")
    namespaces = read_namespaces(args.namespaces, args.name) if args.namespaces else Namespaces()
    if registry := named_registry(args):
        catalog_of(registry).skipped_ids = frozenset(args.skip_schema_id)
    elif args.skip_schema_id:
        raise UsageError("--skip-schema-id needs --registry")
    require_extra()
    tls = tls_context(args.tls_cert, args.tls_key, args.tls_client_ca) if args.tls_cert else None
    with ExitStack() as stack:
        logins = stack.enter_context(closing(Logins(Path(users)))) if users else None
        listener = stack.enter_context(address.listen())
        settings = ServerSettings(
            log=args.log,
            options=connection_options(args),
            manager=open_store(args),
            registry=registry,
            state_dir=Path(args.state_dir),
            namespaces=namespaces,
            max_queries=args.max_queries,
            max_body=args.max_body,
            max_state_bytes=args.max_state_bytes,
            write_timeout=args.write_timeout,
            lease_duration=args.lease_duration,
        )
        for name, each in namespaces.known.items():
            if each.server not in (None, args.name, *namespaces.servers):
                output.note(f"eventproc: warning: the server of {name}, {each.server!r}, is not in [servers]")
        if warning:
            output.note(f"eventproc: warning: {warning}")
        if users and os.name == "posix" and os.stat(users).st_mode & 0o007:
            output.note(f"eventproc: warning: other accounts have access to {users}: chmod 600 it")
        output.log_to_stderr(logging.INFO)
        _allow_many_sockets()
        # The event loop waits this long for the GIL after each system call, while a query computes.
        sys.setswitchinterval(0.0005)
        runner, stop = asyncio.Runner(), asyncio.Event()
        stack.enter_context(_signals(runner.get_loop(), stop.set))
        url, hosts = address.url(listener, bool(tls)), [address.host, *args.allow_host]
        with runner:
            runner.run(_run(settings, listener, tls, logins, url, hosts, stop))


async def _run(
    settings: ServerSettings,
    listener: socket.socket,
    tls: ssl.SSLContext | None,
    logins: Logins | None,
    url: str,
    hosts: list[str],
    stop: asyncio.Event,
) -> None:
    from eventproc.server.app import serving

    async def interrupt_the_start() -> None:
        await stop.wait()
        start.reschedule(0)

    try:
        async with asyncio.timeout(None) as start:
            interrupter = asyncio.create_task(interrupt_the_start())
            async with serving(settings) as app:
                interrupter.cancel()
                start.reschedule(None)
                app.address = url
                guard = Guard(app, max_body=settings.max_body, logins=logins, allowed_hosts=hosts)
                async with hosted(guard, listener, tls, max_streams=settings.max_queries + _OTHER_STREAMS):
                    output.note(f"listening on {url}")
                    await stop.wait()
                    app.drain()
    except TimeoutError:
        if not start.expired():
            raise
    finally:
        interrupter.cancel()
        await asyncio.wait([interrupter])


@contextmanager
def _signals(loop: asyncio.AbstractEventLoop, stop: Callable[[], None]) -> Iterator[None]:
    """The deadline is kept by a thread, since a call to the store that hangs cannot be cancelled."""

    def give_up() -> None:
        output.note("eventproc: the server did not stop in time; the next start recovers its queries")
        os._exit(1)

    def handle(*_: object) -> None:
        timers.append(timer := threading.Timer(_FORCED_STOP_TIMEOUT if timers else _STOP_TIMEOUT, give_up))
        timer.daemon = True
        restore.callback(timer.cancel)
        timer.start()
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(stop)

    timers: list[threading.Timer] = []
    with ExitStack() as restore, SignalHandler(handle, signal.SIGINT, signal.SIGTERM):
        yield


def _allow_many_sockets() -> None:
    """The usual soft limit, 1,024 files, is reached before --max-queries is."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 1 << 16)), hard))
