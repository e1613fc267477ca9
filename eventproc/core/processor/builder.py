"""EventProcessorBuilder: the options of EventProcessor as chained methods."""

from collections.abc import Mapping
from concurrent.futures import Executor
from typing import Any, Self

from eventproc.core.processor.environment import DEFAULT_PREFIX, Environment
from eventproc.core.processor.event_processor import EventProcessor
from eventproc.core.processor.settings import Factory, ProcessorSettings
from eventproc.core.processor.subscription import TopicChoice
from eventproc.core.worker.context_managers import LifespanFactory, Middleware
from eventproc.core.worker.failure_policy import FailurePolicy
from eventproc.core.worker.settings import BalanceBy, InitialPosition, LossChoice
from eventproc.model.checks import ErrorCollector
from eventproc.model.connection import Compression, PartitionerChoice
from eventproc.model.positions import EventPosition
from eventproc.model.retry import RetryOptions
from eventproc.model.security import TokenCredential, TransportType
from eventproc.model.serde import SerdeLike
from eventproc.model.timing import Duration


class EventProcessorBuilder:
    """Builds an `EventProcessor`. Each method returns the builder. Durations are seconds or `timedelta`.

    `connection_string` (or `credential`), `consumer_group` and `partition_processor_factory` are required.
    """

    def __init__(self) -> None:
        self._arguments: dict[str, Any] = dict.fromkeys(["connection_string_or_client", "group", "factory"])
        #: What `connection_string` and `credential` were given to connect to.
        self._targets: dict[str, object] = {}
        self._environment: Environment | None = None

    @classmethod
    def from_env(cls, prefix: str = DEFAULT_PREFIX) -> Self:
        """Start from the environment's settings, such as `EVENTPROC_LOG`. Later calls override them.

        ```python
        EventProcessorBuilder.from_env().partition_processor_factory(Billing).build().run()
        ```

        A run that is given no partition manager uses `EVENTPROC_STORE`. `build` reports wrong variables.
        """
        builder = cls()
        builder._environment = Environment(prefix)
        return builder

    def connection_string(self, text: str, topic: TopicChoice | None = None) -> Self:
        """Name the log: `kafka://host:port[/topic]`, `kafkas://`, Event Hubs, `local://` or `memory://`.

        `topic` is a name, a list of names, or a compiled regular expression that whole names must match.
        """
        self._targets["connection_string"] = text
        return self._set(connection_string_or_client=text, topic=topic)

    def credential(
        self, namespace: str, topic: TopicChoice | None, token_credential: TokenCredential
    ) -> Self:
        """Connect with OAuth, in place of `connection_string`, to an Event Hubs host or to Kafka."""
        self._targets["credential"] = namespace
        topic = self._arguments.get("topic") if topic is None else topic
        return self._set(connection_string_or_client=namespace, topic=topic, credential=token_credential)

    def transport_type(self, transport: TransportType) -> Self:
        """Set Kafka's security protocol. By default it follows from the other connection settings."""
        return self._set(transport_type=transport)

    def configuration(self, options: Mapping[str, Any]) -> Self:
        """Set connection and security options under aiokafka's names, such as `ssl_context`."""
        return self._set(configuration=options)

    def proxy_configuration(self, url: str) -> Self:
        """Reach the brokers through `http://[user:password@]host:port` or `socks5://...`."""
        return self._set(proxy_configuration=url)

    def retry(self, options: RetryOptions) -> Self:
        """Set the retries and time-outs of calls to the brokers."""
        return self._set(retry=options)

    def consumer_group(self, name: str) -> Self:
        """Name the group. Workers with the same topic, group and store share partitions and checkpoints."""
        return self._set(group=name)

    def partition_processor_factory(self, factory: Factory) -> Self:
        """Give your `PartitionProcessor` subclass, or a function from a `PartitionContext` to an instance."""
        return self._set(factory=factory)

    def value_serde(self, serde: SerdeLike[Any]) -> Self:
        """Choose how `event.value` is decoded, and the value of `EventData.of` encoded (default: JSON)."""
        return self._set(value_serde=serde)

    def key_serde(self, serde: SerdeLike[Any]) -> Self:
        """Choose how `event.decoded_key` is decoded, and a key of `EventData.of` encoded (default: text)."""
        return self._set(key_serde=serde)

    def initial_position(self, position: InitialPosition) -> Self:
        """Set where a partition with no checkpoint starts (default: earliest). It may be a function."""
        return self._set(initial_position=position)

    def stop_at(self, position: EventPosition) -> Self:
        """End the run once the group has handled everything before `position`, as resolved at start."""
        return self._set(stop_at=position)

    def batch(self, max_size: int | None = None, max_wait: Duration | None = None) -> Self:
        """Size the batches of `process_events` (default: 500). `max_wait` (0) runs from the first event."""
        return self._set(batch=_given(max_size=max_size, max_wait=max_wait))

    def idle_timeout(self, duration: Duration) -> Self:
        """Set how long a partition must be quiet before `process_idle` is called (default: 5 s)."""
        return self._set(idle_timeout=duration)

    def load_balancing(
        self,
        interval: Duration | None = None,
        lease_duration: Duration | None = None,
        handoff_timeout: Duration | None = None,
        *,
        by: BalanceBy | None = None,
    ) -> Self:
        """Set the heartbeat interval (3 s), the lease (12 s), and how long a hook may delay a move (15 s).

        A busy worker swaps partitions with idler ones, unless `by` is "count".
        """
        timings = {"interval": interval, "lease_duration": lease_duration, "handoff_timeout": handoff_timeout}
        return self._set(load_balancing=_given(**timings, by=by))

    def checkpoint_interval(self, duration: Duration = ProcessorSettings.checkpoint_interval) -> Self:
        """Set how often marked events are written to the store as checkpoints (default: 5 s)."""
        return self._set(checkpoint_interval=duration)

    def auto_checkpoint(self, enabled: bool = True) -> Self:
        """Mark each event when its handler returns. Unsafe if the handler only buffers it."""
        return self._set(auto_checkpoint=enabled)

    def exactly_once(self, enabled: bool = True) -> Self:
        """Commit what hooks send with `self.send`, and the checkpoint, in one transaction of the log."""
        return self._set(exactly_once=enabled)

    def compression(self, codec: Compression | None) -> Self:
        """Compress what is sent to Kafka with "gzip", "snappy", "lz4" or "zstd" (default: none)."""
        return self._set(compression=codec)

    def linger(self, duration: Duration) -> Self:
        """Set how long a batch of sends may wait for more events (default: 0)."""
        return self._set(linger=duration)

    def partitioner(self, choice: PartitionerChoice) -> Self:
        """Choose how keys pick partitions: "murmur2" (default), "crc32", or a function of key and count."""
        return self._set(partitioner=choice)

    def on_failure(self, policy: FailurePolicy, *more: FailurePolicy) -> Self:
        """Choose what follows when a handler fails. The default is 3 retries, and then parking.

        The first policy whose `on` matches the error applies. Any other error parks the partition.
        """
        return self._set(on_failure=[policy, *more] if more else policy)

    def on_data_loss(
        self,
        *,
        deleted: LossChoice | None = None,
        truncated: LossChoice | None = None,
        recreated: LossChoice | None = None,
    ) -> Self:
        """Choose where to resume after losing the next offset: "park" (default), "earliest" or "latest"."""
        return self._set(on_data_loss=_given(deleted=deleted, truncated=truncated, recreated=recreated))

    def key_concurrency(self, n: int) -> Self:
        """Run up to `n` calls of `process_event` at once in each partition, keeping each key's order."""
        return self._set(key_concurrency=n)

    def rate_limit(self, events_per_second: float) -> Self:
        """Limit how fast this worker's handlers get events. Its busy partitions share the rate equally."""
        return self._set(rate_limit=events_per_second)

    def progress_timeout(self, duration: Duration) -> Self:
        """Set how long a partition may make no progress before it counts as stalled (default: 25 leases)."""
        return self._set(progress_timeout=duration)

    def middleware(self, *factories: Middleware) -> Self:
        """Enter `factory(context, event_or_batch)`, a context manager, around each call of the handler.

        The first is the outermost, and a later call of this method adds more. They run on the handler's
        thread, and may be async if it is. An error on entry or exit fails the call.
        """
        return self._set(middleware=(*self._arguments.get("middleware", ()), *factories))

    def lifespan(self, factory: LifespanFactory) -> Self:
        """Enter `factory()`, a context manager, around each run. What it yields is `context.state`."""
        return self._set(lifespan=factory)

    def tracing(self, provider: object = True) -> Self:
        """Open an OpenTelemetry span for each handler call, with this `TracerProvider` or the global one."""
        return self._set(tracing=provider)

    def mirror_offsets(self, enabled: bool = True) -> Self:
        """Copy checkpoints to the Kafka group's offsets, for lag monitors. This is on by default."""
        return self._set(mirror_offsets=enabled)

    def scheduler(self, executor: Executor) -> Self:
        """Run plain `def` hooks on this thread pool, and not on a thread per partition. You shut it down."""
        return self._set(scheduler=executor)

    def max_buffered_bytes(self, limit: int) -> Self:
        """Set the memory budget for events, over all partitions (default: 64 MiB; at least 64 KiB)."""
        return self._set(max_buffered_bytes=limit)

    def build(self) -> EventProcessor:
        """Return the processor, not yet started. One `ConfigurationError` names all wrong settings."""
        faults = ErrorCollector()
        if len(self._targets) > 1 and self._targets["connection_string"] != self._targets["credential"]:
            faults.found.append("connection_string and credential both say where to connect; call only one")
        environment = self._environment
        arguments = environment.arguments(self._arguments) if environment else self._arguments
        with faults.noted():
            processor = EventProcessor(**arguments)
        if environment:
            called = [name for name, value in self._arguments.items() if value is not None]
            faults.found = [environment.explain(fault, called) for fault in faults.found]
        faults.raise_any()
        processor._open_store = environment.open_store if environment else None  # noqa: SLF001
        return processor

    def _set(self, **arguments: object) -> Self:
        self._arguments.update(arguments)
        return self


def _given(**arguments: object) -> dict[str, object]:
    """An argument that is left out keeps its variable's value, or else its default."""
    return {name: value for name, value in arguments.items() if value is not None}
