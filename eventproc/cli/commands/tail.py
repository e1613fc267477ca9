"""`eventproc tail`: prints events as JSON Lines."""

import base64
import time
from collections.abc import Callable
from contextlib import suppress

from eventproc.cli.arguments import POSITIONS, Args, Commands, add_command, add_partitions, position
from eventproc.cli.log_access import LogAccess, TopicReader, opened_log, required_topic
from eventproc.cli.output import note, one_line, show, show_json
from eventproc.cli.registry import add_registry, named_registry, schema_id
from eventproc.model.errors import LogError, RegistryError
from eventproc.model.events import EventData
from eventproc.model.positions import EventPosition
from eventproc.model.timing import clock

_NEW_PARTITIONS_INTERVAL = 3.0
_REGISTRY_RETRY = 1.0


def register(commands: Commands) -> None:
    parser = add_command(commands, "tail", _tail, "print a topic's events as JSON Lines", "--log", "--topic")
    parser.add_argument(
        "--from",
        dest="start",
        type=position,
        metavar="POSITION",
        help=f"{POSITIONS}. Default: latest, or earliest with --no-follow",
    )
    parser.add_argument("--no-follow", action="store_true", help="end where the topic ends now")
    add_partitions(parser)
    add_registry(parser, "decode Avro, Protobuf and JSON Schema")


def _tail(args: Args) -> None:
    topic = required_topic(args)
    start = args.start or (EventPosition.earliest() if args.no_follow else EventPosition.latest())
    print_events = _printer(args)
    with opened_log(args, topic) as log:
        found = log.extent(topic)
        starts = log.resolve(topic, found.choose(args.partition), start)
        extent = log.extent(topic)  # afterwards, or a busy topic's "latest" would lie past its end
        extent.check(starts)
        reader = TopicReader(log, topic, extent.ends if args.no_follow else None)
        reader.start(starts)
        count, check_at, retrying = len(found.ends), clock() + _NEW_PARTITIONS_INTERVAL, False
        for events in reader:
            print_events(events)
            if reader.transient_error and not retrying:
                note(f"eventproc: {one_line(reader.transient_error)}; still trying")
            retrying = reader.transient_error is not None
            if not args.no_follow and not retrying and clock() >= check_at:
                added = _added(log, topic, count)
                count, check_at = count + len(added), clock() + _NEW_PARTITIONS_INTERVAL
                if not args.partition:
                    reader.start(added)


def _printer(args: Args) -> Callable[[list[EventData]], None]:
    told = False

    def show_raw(events: list[EventData]) -> None:
        nonlocal told
        show_json(*map(as_json, events))
        if not told and (told := any(schema_id(each.body) or schema_id(each.key) for each in events)):
            note(
                "eventproc: some events look like a schema registry's format; to decode them, pass --registry"
            )

    if not (registry := named_registry(args)):
        return show_raw
    from eventproc.cli.registry.decoding import Decoder

    decoder = Decoder(registry)

    def show_decoded(events: list[EventData]) -> None:
        done, failing = 0, False
        while done < len(events):
            lines = []
            try:
                for each in events[done:]:
                    lines.append(decoder.line(each, as_json(each)))
            except RegistryError as error:
                if args.no_follow:
                    raise
                if not failing:
                    note(f"eventproc: {one_line(error)}; still trying")
                failing = True
            finally:
                show(*lines)
            if (done := done + len(lines)) < len(events):
                time.sleep(_REGISTRY_RETRY)

    return show_decoded


def _added(log: LogAccess, topic: str, count: int) -> dict[int, int]:
    """Where the partitions beyond `count` begin."""
    try:
        info = log.call(lambda log: log.describe(topic))
        return log.resolve(topic, range(count, info.partition_count), EventPosition.earliest())
    except LogError:  # the readers report an outage
        return {}


def as_json(event: EventData) -> dict[str, object]:
    return {
        "topic": event.topic,
        "partition": int(event.partition_id),
        "offset": event.offset,
        "timestamp": event.timestamp,
        "key": _lossless(event.key),
        "body": _lossless(event.body),
        "headers": [[name, _lossless(value)] for name, value in event.raw_headers],
    }


def _lossless(data: bytes | None) -> object:
    if data is None:
        return None
    with suppress(UnicodeDecodeError):
        return data.decode()
    return {"base64": base64.b64encode(data).decode()}
