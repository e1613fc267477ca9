"""An OpenTelemetry span around each call of a handler, continuing the trace in the event's headers."""

import re
from contextlib import suppress
from typing import Any

from opentelemetry import context, propagate, trace

from eventproc.core.worker.context_managers import Middleware
from eventproc.core.worker.partition_context import PartitionContext
from eventproc.model.errors import summary
from eventproc.model.events import EventData

#: The SDK keeps no more than this by default.
_MAX_LINKS = 128
#: Matches the first broker in a namespace, and not the directory of an embedded log.
_BROKER = re.compile(r"\[?([\w.:-]+)\]?:([0-9]+)(?:,|$)")


def span_middleware(provider: object, partition: PartitionContext, *, batched: bool) -> Middleware:
    """`provider` is a TracerProvider, or True for the global one."""
    tracer = trace.get_tracer(
        "eventproc", tracer_provider=provider if isinstance(provider, trace.TracerProvider) else None
    )
    name = f"process {partition.topic}"
    common: dict[str, str | int] = {
        "messaging.system": "kafka",
        "messaging.operation.type": "process",
        "messaging.operation.name": "process",
        "messaging.destination.name": partition.topic,
        "messaging.destination.partition.id": partition.partition_id,
        "messaging.consumer.group.name": partition.consumer_group,
    }
    if broker := _BROKER.match(partition.namespace):
        common |= {"server.address": broker[1], "server.port": int(broker[2])}

    def start(_: PartitionContext, given: Any) -> _ActiveSpan:
        if batched:  # many traces meet here, so it has links and no parent
            producers = (
                trace.get_current_span(_producer_context(event)).get_span_context()
                for event in given[:_MAX_LINKS]
            )
            parent = context.Context()
            links = [trace.Link(producer) for producer in producers if producer.is_valid]
            own = {"messaging.batch.message_count": len(given)}
        else:
            parent, links, own = _producer_context(given), [], {"messaging.kafka.offset": given.offset}
        span = tracer.start_span(name, parent, trace.SpanKind.CONSUMER, common | own, links)
        return _ActiveSpan(span, parent)

    return start


class _ActiveSpan:
    """Replaces `use_span`, which like any generator writes to the exception. That fails if it is frozen."""

    def __init__(self, span: trace.Span, parent: context.Context) -> None:
        self._span, self._parent = span, parent

    def __enter__(self) -> None:
        self._token = context.attach(trace.set_span_in_context(self._span, self._parent))

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        context.detach(self._token)
        if isinstance(error, Exception):
            with suppress(Exception):  # nothing here may replace the handler's own error
                kind = type(error)
                name = f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
                self._span.set_attribute("error.type", name)
                self._span.set_status(trace.StatusCode.ERROR, summary(error))
                self._span.record_exception(error)
        self._span.end()


def _producer_context(event: EventData) -> context.Context:
    carrier = {name.lower(): value.decode(errors="replace") for name, value in event.raw_headers if value}
    return propagate.extract(carrier, context.Context())
