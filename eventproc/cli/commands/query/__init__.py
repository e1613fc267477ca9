"""`eventproc query`: runs a query over topics, a file or stdin, and prints its rows."""

import sys

from eventproc.cli.arguments import (
    POSITIONS,
    Args,
    Commands,
    UsageError,
    add_command,
    duration,
    number,
    position,
    setting,
)
from eventproc.cli.output import note, show


def register(commands: Commands) -> None:
    about = "run an EPL query over topics, a JSON Lines file or stdin"
    parser = add_command(commands, "query", _query, about, "--log", "--store")
    parser.add_argument("text", metavar="QUERY", help='such as "SELECT * FROM orders WHERE cents > 100"')
    file = parser.add_argument(
        "file", metavar="[FILE]", help="or - for stdin. Default: the log if one is set, and otherwise stdin"
    )
    # With nargs="?", argparse would refuse a file that follows a flag.
    file.required = False
    parser.add_argument("--explain", action="store_true", help="show how it would run, and read nothing")
    form = parser.add_mutually_exclusive_group()
    form.add_argument(
        "--json", action="store_true", help="print JSON Lines: the default, unless on a terminal"
    )
    form.add_argument("--table", action="store_true", help="print a table")
    parser.add_argument("--limit", type=number(1), metavar="N", help="end after N rows")
    parser.add_argument(
        "--field",
        action="append",
        default=[],
        metavar="NAME=TYPE",
        help="declare a field as string, boolean, integer, float, hash or array",
    )
    parser.add_argument(
        "--max-state", type=number(1), metavar="N", help="how many entries the query may hold"
    )
    parser.add_argument("--max-state-bytes", type=number(1), metavar="BYTES", help="and how many bytes")
    topics = parser.add_argument_group("for topics")
    topics.add_argument(
        "--topic", action="append", metavar="[TARGET=]TOPIC", help="a target's topic, if it has another name"
    )
    topics.add_argument(
        "--from", dest="start", type=position, metavar="POSITION", help=f"{POSITIONS}. Default: earliest"
    )
    topics.add_argument("--no-follow", action="store_true", help="end where the topics end now")
    topics.add_argument(
        "--max-delay", type=duration, metavar="SECONDS", help="how long live results wait for late events"
    )
    lines = parser.add_argument_group("for a file or stdin")
    lines.add_argument(
        "--time-field", metavar="NAME", help="the field with each event's arrival time: a number, or ISO 8601"
    )
    lines.add_argument("--time-unit", choices=["ms", "s"], help="of that number, since 1970. Default: ms")


def _query(args: Args) -> None:
    # Imported here, so that the other commands start faster.
    from eventproc.cli.commands.query.declarations import parse_field_flags
    from eventproc.cli.commands.query.files import query_lines
    from eventproc.cli.commands.query.printing import RowPrinter
    from eventproc.cli.commands.query.topics import query_topics
    from eventproc.query.common.errors import located
    from eventproc.query.epl.analyser import analyse
    from eventproc.query.epl.explain import explain

    with located(args.text):
        plan = analyse(args.text, {})
    if args.explain:
        show(*explain(plan).splitlines())
        return
    run = query_topics if _over_topics(args) else query_lines
    table = args.table or (not args.json and sys.stdout is not None and sys.stdout.isatty())
    printer = RowPrinter(table, args.limit, timed=not plan.stateless)
    run(args, plan, parse_field_flags(args.field, plan), printer)
    if not printer.done and any(each.batch and each.batch.name == "length_batch" for each in plan.sources):
        note("eventproc: a last length_batch that is not full gives no rows; win:time_length_batch would")


def _over_topics(args: Args) -> bool:
    """A flag that is for the other kind of input is refused."""
    if args.file == "":  # an unset variable in someone's script
        raise UsageError("FILE is empty: name a file, or - for stdin")
    for_topics = {
        "--log": args.log,
        "--topic": args.topic,
        "--from": args.start,
        "--store": args.store,
        "--no-follow": args.no_follow,
        "--max-delay": args.max_delay is not None,
    }
    over_topics = args.file is None and bool(setting(args, "log") or any(for_topics.values()))
    others = {"--time-field": args.time_field, "--time-unit": args.time_unit} if over_topics else for_topics
    for flag in (flag for flag, given in others.items() if given):
        fix = "name a FILE, or - for stdin" if over_topics else "leave it out, or the FILE"
        raise UsageError(f"{flag} is not for {'topics' if over_topics else 'a file'}: {fix}")
    if args.time_unit and not args.time_field:
        raise UsageError("--time-unit is that of --time-field: pass both")
    return over_topics
