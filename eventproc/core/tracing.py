"""An OpenTelemetry span around each call of a handler, continuing the trace in the event's headers."""

import inspect
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from typing import Any

from opentelemetry import context, propagate, trace

from eventproc.core.dispatch import Hook
from eventproc.core.partition_processor import PartitionContext
from eventproc.model.events import EventData

#: The SDK keeps no more than this by default.
_MOST_LINKS = 128


def traced(hook: Hook, provider: object, partition: PartitionContext, *, batched: bool) -> Hook:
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

    def start(given: Any) -> tuple[trace.Span, context.Context]:
        if batched:  # many traces meet here, so it has links and no parent
            senders = (
                trace.get_current_span(_sender(event)).get_span_context() for event in given[:_MOST_LINKS]
            )
            parent, links = context.Context(), [trace.Link(sender) for sender in senders if sender.is_valid]
            own = {"messaging.batch.message_count": len(given)}
        else:
            parent, links, own = _sender(given), [], {"messaging.kafka.offset": given.offset}
        return tracer.start_span(name, parent, trace.SpanKind.CONSUMER, common | own, links), parent

    async def finish(pending: Awaitable[object], span: trace.Span, parent: context.Context) -> None:
        with _inside(span, parent, end=True):
            await pending

    async def on_loop(given: object) -> None:
        with _inside(*start(given), end=True):
            await hook(given)

    def on_thread(given: object) -> Awaitable[None] | None:
        span, parent = start(given)
        result = None
        try:
            with _inside(span, parent, end=False):
                result = hook(given)
        finally:
            if not inspect.isawaitable(result):
                span.end()
        return finish(result, span, parent) if inspect.isawaitable(result) else None

    return on_loop if inspect.iscoroutinefunction(hook) else on_thread


@contextmanager
def _inside(span: trace.Span, parent: context.Context, *, end: bool) -> Iterator[None]:
    token = context.attach(parent)  # for its baggage
    try:
        with trace.use_span(span, end_on_exit=end):
            yield
    finally:
        context.detach(token)


def _sender(event: EventData) -> context.Context:
    carrier = {name.lower(): value.decode(errors="replace") for name, value in event.raw_headers if value}
    return propagate.extract(carrier, context.Context())
