"""`eventproc schemas`: look at a topic's schemas, add one, and mend them."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from eventproc.cli.arguments import Args, Commands, Parser, add_actions, add_command, number, opened_input
from eventproc.cli.output import note, show, show_json, table
from eventproc.cli.server_access import DEFAULT_STORE, add_server
from eventproc.model.endpoints import check_topic
from eventproc.model.errors import ConfigurationError

if TYPE_CHECKING:
    from eventproc.cli.commands.schemas.access import SchemaAccess

_MAX_SCHEMA_BYTES = 1 << 20


def register(commands: Commands) -> None:
    actions = add_actions(commands, "schemas", "list, show, upload and repair the topics' schemas")

    def add(name: str, command: Callable[[Args], int | None], about: str, *shared: str) -> Parser:
        parser = add_command(actions, name, command, about, "--store", *shared)
        add_server(parser, f"Without it, the store is used, by default {DEFAULT_STORE}")
        if name != "list":
            parser.add_argument("topic", metavar="TOPIC")
        return parser

    add("list", _list, "list the topics that have a schema, and whether it is whole", "--json")
    add("get-metadata", _metadata, "show each version's record and its status, as JSON", "--json")
    get = add("get", _get, "show a schema, as JSON", "--json")
    get.add_argument("--version", type=number(0), metavar="N", help="default: the current one")
    upload = add("upload", _upload, "add a version, unless it would break readers", "--json")
    upload.add_argument("file", metavar="FILE", help="JSON, as `get` gives it; - for stdin")
    add("repair", _repair, "restore broken records; it deletes nothing", "--dry-run", "--json")


def _access(args: Args) -> "SchemaAccess":
    # Imported here, so that the other commands start faster.
    from eventproc.cli.commands.schemas.access import open_access

    return open_access(args)


def _list(args: Args) -> None:
    schemas = _access(args).listing()
    if args.json:
        return show_json({"schemas": schemas})
    rows = [
        (each["topic"], each["version"], each["status"], ", ".join(each["readers"]) or None, _formats(each))
        for each in schemas
    ]
    return show(*table(["TOPIC", "VERSION", "STATUS", "READ BY", "KEY/VALUE FORMAT"], rows))


def _formats(schema: dict[str, Any]) -> str | None:
    pairs = (f"{each['key']}/{each['value']}" for each in schema.get("formats", {}).values())
    return ", ".join(dict.fromkeys(pairs)) or None


def _metadata(args: Args) -> None:
    metadata = _access(args).metadata(check_topic(args.topic))
    show_json(metadata)
    entries = metadata["index"]
    faults = [
        f"version {it['version']} is {it['status']}: {it['location']}"
        for it in entries
        if it["status"] != "ok"
    ]
    spares = {it["version"]: it.get("spare", "ok") for it in entries}  # an older server does not say
    faults += [f"the spare of version {version} is {it}" for version, it in spares.items() if it != "ok"]
    if faults:
        note(*faults)
        note(f"`eventproc schemas repair {args.topic} --dry-run` shows what can be done")


def _get(args: Args) -> None:
    show_json(_access(args).get(check_topic(args.topic), args.version))


def _upload(args: Args) -> None:
    with opened_input(args.file) as file:
        data = file.read(_MAX_SCHEMA_BYTES + 1)
    if len(data) > _MAX_SCHEMA_BYTES:
        raise ConfigurationError(
            f"a schema has at most {_MAX_SCHEMA_BYTES:,} bytes; is {args.file} the right file?"
        )
    schema = _access(args).upload(check_topic(args.topic), data)
    if args.json:
        show_json(schema)
    else:
        note(f"the schema of topic {args.topic} is at version {schema['version']}")


def _repair(args: Args) -> int:
    done = _access(args).repair(check_topic(args.topic), args.dry_run)
    if args.json:
        show_json(done)
    else:
        lines = [f"{'would' if args.dry_run else 'did'} {action}" for action in done["actions"]]
        show(*lines or ["there is nothing to repair" + " from" * bool(done["still_broken"])])
    for name in done["still_broken"]:
        note(f"eventproc: the columns of {name} are lost: restore them from a backup, or DROP and CREATE it")
    return int(bool(done["still_broken"]))
