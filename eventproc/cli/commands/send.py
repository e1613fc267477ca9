"""`eventproc send`: JSON Lines to a topic."""

from contextlib import suppress
from functools import partial
from io import BufferedIOBase
from typing import get_args

from eventproc.cli.arguments import Args, Commands, UsageError, add_command, opened_input
from eventproc.cli.json_lines import MAX_LINE, MakeEvent, batches, plain_event
from eventproc.cli.log_access import opened_log, required_topic
from eventproc.cli.output import ProgressLine, counted, note
from eventproc.cli.registry import add_registry, named_registry
from eventproc.core.client.producer import EventHubProducer
from eventproc.model.connection import Compression
from eventproc.model.events import EventData
from eventproc.model.threads import DaemonThreads

_REGISTRY_FLAGS = {
    "--subject": "the registry's subject whose latest schema is used. Default: TOPIC-value",
    "--key-subject": "the same for keys. Default: TOPIC-key if the registry has it, or else keys are text",
    "--message": "the full name of the Protobuf message. Default: the schema's first",
    "--key-message": "the same for keys",
}


def register(commands: Commands) -> None:
    about = f"send each line of JSON, of up to {MAX_LINE:,} bytes, as an event"
    parser = add_command(commands, "send", _send, about, "--log", "--topic")
    parser.add_argument("file", nargs="?", default="-", metavar="FILE", help="default: stdin")
    about = "the top-level field that holds each event's key. Repeat it for a key schema with several fields"
    parser.add_argument("--key-field", action="append", metavar="NAME", help=about)
    parser.add_argument("--compression", choices=get_args(Compression), help="on Kafka. Default: none")
    about = "how keys map to partitions: as in Java (murmur2, the default), or as in librdkafka (crc32)"
    parser.add_argument("--partitioner", choices=["murmur2", "crc32"], help=about)
    add_registry(parser, "encode the events as Avro, Protobuf or JSON Schema")
    for flag, about in _REGISTRY_FLAGS.items():
        parser.add_argument(flag, metavar="NAME", help=about)


def _send(args: Args) -> None:
    topic = required_topic(args)
    make_event = _event_maker(args, topic)
    options = {"compression": args.compression, "partitioner": args.partitioner}
    with (
        opened_input(args.file) as source,
        opened_log(args, topic, **options) as log,
        ProgressLine() as progress,
    ):
        log.call(lambda log: log.describe(topic))  # now, and not when a slow pipe gives its first line
        sender = _BatchSender(EventHubProducer(log.io, topic, None))
        try:
            total = _check(source, make_event, progress)
            for events, line in batches(source, make_event):
                sender.send(events, line)
                progress.update(f"sent {sender.events:,}{'' if total is None else f' of {total:,}'} events")
        except BaseException as error:
            error.add_note(sender.describe_progress())
            raise
    note(f"sent {counted(sender.events, 'event')} to {topic}")


def _event_maker(args: Args, topic: str) -> MakeEvent:
    if (args.key_subject or args.key_message) and not args.key_field:
        raise UsageError("--key-subject and --key-message need --key-field")
    if registry := named_registry(args):
        from eventproc.cli.registry.encoding import Encoder

        return Encoder(registry, topic, args).event
    first, *others = args.key_field or [None]
    if others or args.subject or args.key_subject or args.message or args.key_message:
        raise UsageError(f"{', '.join(_REGISTRY_FLAGS)} and a second --key-field need --registry URL")
    return partial(plain_event, first)


def _check(source: BufferedIOBase, make_event: MakeEvent, progress: ProgressLine) -> int | None:
    """Count the events of an input that can be read twice, so that a bad line stops all of it."""
    if not source.seekable() or source.isatty():
        return None
    start, total = source.tell(), 0
    for events, _ in batches(source, make_event):
        total += len(events)
        progress.update(f"checked {total:,} events")
    source.seek(start)
    return total


class _BatchSender:
    """Sends one batch at a time, so that it can always report which lines were sent."""

    def __init__(self, producer: EventHubProducer) -> None:
        self._producer = producer
        self._thread = DaemonThreads("eventproc-send", keep_idle=False)
        #: The last line and the count of events: as acknowledged, and with the batch under way.
        self._sent = self._tried = (0, 0)

    @property
    def events(self) -> int:
        return self._sent[1]

    def send(self, events: list[EventData], line: int) -> None:
        def send() -> None:
            self._tried = line, self.events + len(events)
            self._producer.send_blocking(events)
            self._sent = self._tried

        if events:
            self._thread.submit(send).result()  # on a thread, so that Ctrl-C leaves no batch in doubt

    def describe_progress(self) -> str:
        with suppress(KeyboardInterrupt):  # a second one ends the wait for the batch under way
            self._thread.submit(lambda: None).result()
        (line, events), (tried, _) = self._sent, self._tried
        if not tried:
            return "nothing was sent"
        sent = [f"everything up to line {line} was sent ({counted(events, 'event')})"] if line else []
        doubt = [f"any of lines {line + 1} to {tried} may have been sent"] if tried > line else []
        return f"{', '.join(sent + doubt)}, and nothing after that"
