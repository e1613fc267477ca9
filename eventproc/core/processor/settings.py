"""A processor's options, and the checks that turn them into its settings."""

import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Annotated, Any, TypedDict

from eventproc.core.processor.partition_processor import PartitionProcessor, check_class, has_plain_handler
from eventproc.core.processor.subscription import Subscription, own_topics, several_topics
from eventproc.core.worker.context_managers import (
    LifespanFactory,
    Middleware,
    check_factory,
    check_for_plain_handler,
    check_middleware,
)
from eventproc.core.worker.failure_policy import FailurePolicies, PolicyChoice, check_policies
from eventproc.core.worker.partition_context import PartitionContext
from eventproc.core.worker.settings import (
    WorkerOptions,
    WorkerSettings,
    checked_options,
    seconds_or_zero,
)
from eventproc.model.checks import ErrorCollector, check_group, kind, whole_number
from eventproc.model.connection import ConnectionSettings, parse_connection
from eventproc.model.errors import ConfigurationError
from eventproc.model.event_serdes import EventSerdes
from eventproc.model.serde import SerdeLike
from eventproc.model.serde_forms import required_serde
from eventproc.model.timing import Duration, seconds

Factory = Callable[[PartitionContext], PartitionProcessor]


def _tracing(name: str, value: object) -> object:
    if value is False:
        return value
    try:
        from opentelemetry.trace import TracerProvider
    except ImportError:
        raise ConfigurationError("tracing needs the tracing extra, as in pip install '.[tracing]'") from None
    check = kind("True, False or a TracerProvider", lambda it: it is True or isinstance(it, TracerProvider))
    return check(name, value)


def _rate(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ConfigurationError(
            f"{name} must be a number of events per second above 0, not {value!r}; leave it out for no limit"
        )
    return value


_flag = kind("True or False", lambda value: isinstance(value, bool))
_thread_pool = kind(
    "an executor of threads, such as a ThreadPoolExecutor",
    lambda value: isinstance(value, Executor) and not isinstance(value, ProcessPoolExecutor),
)
_concurrency = partial(whole_number, minimum=1, maximum=10_000)


class BatchOptions(TypedDict, total=False):
    max_size: Annotated[int, partial(whole_number, minimum=1)]
    max_wait: Annotated[Duration, seconds_or_zero]


class ProcessorOptions(WorkerOptions, total=False):
    """The `**options` of EventProcessor, EventHubClient and ProcessorHarness."""

    value_serde: Annotated[SerdeLike[Any] | None, required_serde]
    """Decodes `event.value`, and encodes the value of `EventData.of` (default: JSON)."""
    key_serde: Annotated[SerdeLike[Any] | None, required_serde]
    """Decodes `event.decoded_key`, and encodes the key of `EventData.of` (default: text)."""
    batch: Annotated[BatchOptions | None, BatchOptions]
    """For `process_events`: a batch's `max_size` (500), and the `max_wait` from its first event (0 s)."""
    idle_timeout: Annotated[Duration | None, seconds]
    """How long a partition must be quiet before `process_idle` is called (default: 5 s)."""
    auto_checkpoint: Annotated[bool | None, _flag]
    """Mark each event when its handler returns (default: off). Unsafe if the handler only buffers it."""
    exactly_once: Annotated[bool | None, _flag]
    """Commit what hooks send with `self.send`, and the checkpoint, in one transaction (default: off)."""
    on_failure: Annotated[PolicyChoice | None, check_policies]
    """A `FailurePolicy`, or a list whose first match applies. The default is 3 retries, and then parking."""
    key_concurrency: Annotated[int | None, _concurrency]
    """Run this many calls of `process_event` at once in each partition, keeping each key's order."""
    rate_limit: Annotated[float | None, _rate]
    """The most events per second that this worker's handlers get, shared fairly among its partitions."""
    middleware: Annotated[Sequence[Middleware] | Middleware | None, check_middleware]
    """Functions of `(context, event_or_batch)` that give context managers for each handler call."""
    lifespan: Annotated[LifespanFactory | None, check_factory]
    """A function that gives a context manager for the whole run. What that yields is `context.state`."""
    tracing: Annotated[object, _tracing]
    """True or a `TracerProvider`, to open an OpenTelemetry span for each handler call."""
    mirror_offsets: Annotated[bool | None, _flag]
    """Copy checkpoints to the Kafka group's offsets, for lag monitors (default: on)."""
    scheduler: Annotated[Executor | None, _thread_pool]
    """A thread pool for plain `def` hooks, in place of a thread per partition. You shut it down."""


@dataclass(frozen=True, kw_only=True)
class ProcessorSettings(WorkerSettings):
    factory: Factory
    subscription: Subscription
    serdes: EventSerdes = field(default_factory=EventSerdes)
    max_size: int = 500
    max_wait: float = 0.0
    idle_timeout: float = 5.0
    auto_checkpoint: bool = False
    exactly_once: bool = False
    mirror_offsets: bool = True
    key_concurrency: int | None = None
    rate_limit: float | None = None
    middleware: tuple[Middleware, ...] = ()
    lifespan: LifespanFactory | None = None
    tracing: object = False
    scheduler: Executor | None = None


def processor_settings(
    connection: object, topic: object, group: object, factory: Any, options: Mapping[str, object]
) -> ProcessorSettings:
    faults = ErrorCollector()
    values = checked_options(options, ProcessorOptions, faults)
    with faults.noted():
        own = own_topics(values.get("on_failure", FailurePolicies()))
        values["connection"], values["subscription"] = _input(connection, topic, own, options)
    with faults.noted():
        values["consumer_group"] = check_group(group)
    with faults.noted():
        if not callable(factory):
            raise ConfigurationError(
                "partition_processor_factory is missing: pass your PartitionProcessor subclass itself, "
                "or a function that takes a PartitionContext and returns an instance"
            )
        if isinstance(factory, type):
            check_class(factory, concurrent="key_concurrency" in values)
        if has_plain_handler(factory):
            check_for_plain_handler(values.get("middleware", ()))
    faults.raise_any()
    if rate := values.get("rate_limit"):  # a larger batch would be a burst
        values["max_size"] = min(values.get("max_size", ProcessorSettings.max_size), max(1, int(rate)))
    values["serdes"] = EventSerdes(values.pop("key_serde", None), values.pop("value_serde", None))
    return ProcessorSettings(factory=factory, **values)


def _input(
    text: object, topic: object, own: frozenset[str], options: Mapping[str, object]
) -> tuple[ConnectionSettings, Subscription]:
    faults, several = ErrorCollector(), None
    with faults.noted():
        several = several_topics(topic, own)
    with faults.noted():
        # A connection names one topic, although its log serves them all.
        connection = parse_connection(text, "any" if several or faults.found else topic, options)
    faults.raise_any()
    if several is None:
        return connection, Subscription((connection.topic,), single=connection.topic, own=own)
    if connection.endpoint.topic:
        raise ConfigurationError(
            "the connection string names a topic, and topic= names several; give only one"
        )
    return replace(connection, topic=several.label), several
