"""`eventproc run`: runs a processor or a StreamsApp, in this process or in several."""

import argparse
import re
from contextlib import nullcontext

from eventproc.cli.arguments import Args, Commands, add_command, duration, number
from eventproc.cli.commands.run.logs import FORMATS, LEVELS, Logs, log_failure
from eventproc.cli.commands.run.supervisor import Supervisor
from eventproc.cli.commands.run.target import load
from eventproc.cli.commands.run.worker import SupervisorLink
from eventproc.core.worker.run import DEFAULT_STOP_TIMEOUT
from eventproc.monitoring import MonitoringServer


def register(commands: Commands) -> None:
    about = "run a processor or a StreamsApp until SIGTERM, Ctrl-C or its stop position"
    parser = add_command(commands, "run", _run, about, "--store", "--log", "--topic", "--group")
    parser.add_argument(
        "target",
        metavar="MODULE:NAME",
        help="an EventProcessor, a StreamsApp or a function that returns one; or, with --log, --topic and "
        "--group, a PartitionProcessor class or factory",
    )
    parser.add_argument(
        "--topic-pattern",
        type=_pattern,
        metavar="REGEX",
        help="read every topic whose whole name matches. For a list, write --topic A,B",
    )
    parser.add_argument(
        "--workers", type=number(1, 256), metavar="N", help="run N processes, and restart those that crash"
    )
    parser.add_argument(
        "--monitor",
        type=_address,
        metavar="[HOST:]PORT",
        help="serve /health, /alive and /metrics, by default on 127.0.0.1. "
        "Each further worker takes the next port",
    )
    parser.add_argument(
        "--stop-timeout",
        type=duration,
        default=DEFAULT_STOP_TIMEOUT,
        metavar="SECONDS",
        help=f"how long a stop may take. Default: {DEFAULT_STOP_TIMEOUT:g}",
    )
    parser.add_argument(
        "--log-level",
        type=str.lower,
        choices=LEVELS,
        help="for eventproc's logs and yours; or set EVENTPROC_LOG_LEVEL. Default: info",
    )
    parser.add_argument(
        "--log-format",
        type=str.lower,
        choices=FORMATS,
        help="json prints one object a line; or set EVENTPROC_LOG_FORMAT. Default: text",
    )


def _run(args: Args) -> int:
    logs = Logs(args)
    logs.before_import()
    if logs.json:
        args.report_failure = log_failure
    try:
        return _start(args, logs)
    except SystemExit as request:
        if not logs.json or isinstance(request.code, int | None):
            raise
        log_failure(str(request.code))  # which Python would print as text
        return 1


def _start(args: Args, logs: Logs) -> int:
    if link := SupervisorLink.inherited(args.stop_timeout):
        return link.report_outcome(lambda: _work(args, logs, link))
    if args.workers:
        logs.apply()
        return Supervisor(args.argv, args.workers, args.stop_timeout).run()
    _work(args, logs, None)
    return 0


def _work(args: Args, logs: Logs, link: SupervisorLink | None) -> None:
    """The life of one worker process."""
    try:
        processor, manager = load(args)
    finally:
        logs.apply()
    host, port = args.monitor or ("", 0)
    index = link.index if link else 0  # which a restart keeps
    with MonitoringServer(processor, host=host, port=port + index) if args.monitor else nullcontext():
        if link:
            link.run(processor, manager)
        else:
            processor.run(manager, stop_timeout=args.stop_timeout)


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"it is not a regular expression: {error}") from None


def _address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    return host.strip("[]") or "127.0.0.1", number(1, 65535)(port)
