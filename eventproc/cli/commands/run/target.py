"""Turns `module:name` and the flags into a processor or an app, and its manager."""

import importlib
import inspect
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from eventproc.cli.arguments import Args, UsageError, required_url, setting
from eventproc.cli.log_access import connection_options, environment_of, required_topic
from eventproc.coordination.memory import InMemoryPartitionManager
from eventproc.coordination.store import PartitionManager
from eventproc.core.processor.builder import EventProcessorBuilder
from eventproc.core.processor.event_processor import EventProcessor
from eventproc.core.processor.subscription import TopicChoice
from eventproc.core.worker.service import settings_of
from eventproc.model.errors import ConfigurationError, EventProcError, summary
from eventproc.streams import StreamsApp, StreamsBuilder, Topology


def load(args: Args) -> tuple[EventProcessor | StreamsApp, PartitionManager | None]:
    processor = _processor(args, _imported(args.target))
    is_job = isinstance(processor, StreamsApp) and settings_of(processor).stop_at
    if is_job and args.store is None and not args.workers:  # a variable alone does not make it keep state
        return processor, None
    # Another store has other checkpoints, so a variable that is set for `status` must not displace its own.
    manager = processor._default_manager if isinstance(processor, EventProcessor) else None  # noqa: SLF001
    if manager is not None and args.store is not None:
        raise UsageError(f"{args.target} has its own partition manager: leave out --store")
    if manager is None and args.store is None and isinstance(processor, EventProcessor):
        manager = processor._open_store() if processor._open_store else None  # noqa: SLF001
    if manager is None:  # without one, each mark would fail, and its event be handled again and again
        manager = PartitionManager.from_url(required_url(args, "store"))
    if args.workers:
        if isinstance(manager, InMemoryPartitionManager):
            raise UsageError("--workers needs a store that processes can share, such as --store file://DIR")
        if settings_of(processor).connection.scheme == "memory":
            raise UsageError("--workers needs a log that processes can share: use local://DIR, not memory://")
    return processor, manager


def _imported(target: str) -> Any:
    module, _, name = target.partition(":")
    if module.endswith(".py") or not all(part.isidentifier() for part in f"{module}.{name}".split(".")):
        raise UsageError(f"write the target as module:name, such as app:Billing for app.py, not {target!r}")
    sys.path.insert(0, os.getcwd())
    with _users_code(f"cannot import {module}"):
        found = importlib.import_module(module)
    for part in name.split("."):
        if not hasattr(found, part):
            raise ConfigurationError(f"module {module} has no {name!r}")
        found = getattr(found, part)
    return found


def _processor(args: Args, found: Any) -> EventProcessor | StreamsApp:
    if isinstance(found, type) or (_takes(found, 1) and (args.group is not None or not _takes(found, 0))):
        if args.group is None and not setting(args, "group"):
            raise UsageError(
                f"{args.target} makes PartitionProcessors, so it needs --log, --topic and --group"
            )
        return _with_flags(args, EventProcessorBuilder().partition_processor_factory(found)).build()
    if inspect.iscoroutinefunction(found):
        raise ConfigurationError(f"{args.target} must be a plain function, not an async one")
    if _takes(found, 0):
        with _users_code(f"{args.target} failed"):
            found = found()
    if isinstance(found, EventProcessorBuilder):
        found = found.build()
    if isinstance(found, StreamsBuilder | Topology):
        raise ConfigurationError(
            f"{args.target} gives a {type(found).__name__}: name a StreamsApp(topology, log, application_id)"
        )
    if not isinstance(found, EventProcessor | StreamsApp):
        raise ConfigurationError(
            f"{args.target} gives {type(found).__name__}: name an EventProcessor, a StreamsApp or a function "
            "that returns one, or a PartitionProcessor class or factory"
        )
    flags = "log", "configuration", "topic", "topic_pattern", "group"
    if given := [f"--{flag.replace('_', '-')}" for flag in flags if getattr(args, flag) is not None]:
        raise UsageError(f"{args.target} has its own log, topic and group: leave out {', '.join(given)}")
    return found


def _with_flags(args: Args, builder: EventProcessorBuilder) -> EventProcessorBuilder:
    builder._environment = environment_of(args)  # noqa: SLF001
    builder.connection_string(required_url(args, "log"), _topics(args))
    if args.group is not None:
        builder.consumer_group(args.group)
    if args.configuration is not None:
        options = connection_options(args)
        if entries := options.get("configuration"):
            builder.configuration(entries)
        if proxy := options.get("proxy_configuration"):
            builder.proxy_configuration(proxy)
    return builder


def _topics(args: Args) -> TopicChoice | None:
    """None leaves them to the variables."""
    if args.topic_pattern and args.topic is not None:
        raise UsageError("give --topic or --topic-pattern, not both")
    if "," in (args.topic or ""):
        return [name.strip() for name in args.topic.split(",")]
    if (
        args.topic is None
        and not args.topic_pattern
        and (setting(args, "topic") or setting(args, "topic_pattern"))
    ):
        return None
    return args.topic_pattern or required_topic(args)


def _takes(function: Any, count: int) -> bool:
    try:
        inspect.signature(function).bind(*[None] * count)
    except (TypeError, ValueError):
        return False
    return True


@contextmanager
def _users_code(failed: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [each for each in frames if each.filename.startswith(os.path.join(os.getcwd(), ""))]
        own = [each for each in own if each.filename != __file__ and "site-packages" not in each.filename]
        where = f" ({os.path.relpath(own[-1].filename)}, line {own[-1].lineno})" if own else ""
        if hasattr(error, "column"):  # an error in a query, which shows its own place
            raise
        cause = error if isinstance(error, EventProcError) else summary(error)
        raise ConfigurationError(f"{failed}{where}: {cause}") from error
