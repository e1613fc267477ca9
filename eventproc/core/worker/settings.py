"""The options that processors and streams apps share, and the checks that turn options into settings."""

import threading
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any, Literal, TypedDict, is_typeddict

from eventproc.coordination.state import STALL_LEASES
from eventproc.core.worker.failure_policy import FailurePolicies
from eventproc.core.worker.host import WorkerHost
from eventproc.core.worker.partition_context import PartitionContext
from eventproc.model.checks import ErrorCollector, kind, nearest, whole_number
from eventproc.model.connection import CONNECTION_OPTIONS, ConnectionOptions, ConnectionSettings, checks_of
from eventproc.model.errors import ConfigurationError
from eventproc.model.positions import EventPosition, check_position
from eventproc.model.timing import Duration, seconds

LossChoice = Literal["park", "earliest", "latest"]
BalanceBy = Literal["load", "count"]
InitialPosition = EventPosition | Callable[[PartitionContext], EventPosition | Awaitable[EventPosition]]

#: A lease must outlast one lost heartbeat and its resend.
_INTERVALS_PER_LEASE = 3


def _is_position_or_function(value: object) -> bool:
    # EventPosition.latest without its parentheses is callable too.
    return isinstance(value, EventPosition) or (
        callable(value) and getattr(value, "__self__", None) is not EventPosition
    )


def _loss_choice(name: str, value: object) -> object:
    if value not in ("park", "earliest", "latest"):
        raise ConfigurationError(f"{name} must be 'park', 'earliest' or 'latest', not {value!r}")
    return value


def _balance_by(name: str, value: object) -> object:
    if value not in ("load", "count"):
        raise ConfigurationError(f"{name} must be 'load' or 'count', not {value!r}")
    return value


_initial_position = kind(
    "an EventPosition, such as EventPosition.latest(), or a function that returns one",
    _is_position_or_function,
)
check_budget = partial(whole_number, minimum=64 << 10)
seconds_or_zero = partial(seconds, allow_zero=True)


class LoadBalancingOptions(TypedDict, total=False):
    interval: Annotated[Duration, seconds]
    lease_duration: Annotated[Duration, seconds]
    handoff_timeout: Annotated[Duration, seconds]
    by: Annotated[BalanceBy, _balance_by]


class DataLossOptions(TypedDict, total=False):
    deleted: Annotated[LossChoice, _loss_choice]
    truncated: Annotated[LossChoice, _loss_choice]
    recreated: Annotated[LossChoice, _loss_choice]


class WorkerOptions(ConnectionOptions, total=False):
    """The options of every kind of worker. Durations are seconds or `timedelta`."""

    initial_position: Annotated[InitialPosition | None, _initial_position]
    """Where a partition with no checkpoint starts (default: earliest), or a function of its context."""
    stop_at: Annotated[EventPosition | None, check_position]
    """End the run once everything before this position, as resolved at the start, has been handled."""
    load_balancing: Annotated[LoadBalancingOptions | None, LoadBalancingOptions]
    """`interval` (3 s), `lease_duration` (12 s), `handoff_timeout` (15 s), and `by` "load" or "count"."""
    checkpoint_interval: Annotated[Duration | None, seconds]
    """How often checkpoints are written to the store (default: 5 s)."""
    on_data_loss: Annotated[DataLossOptions | None, DataLossOptions]
    """For a `deleted`, `truncated` or `recreated` log: "park" (default), "earliest" or "latest"."""
    progress_timeout: Annotated[Duration | None, seconds]
    """How long work may make no progress before it counts as stalled (default: 25 lease durations)."""
    max_buffered_bytes: Annotated[int | None, check_budget]
    """The memory budget for events, over all partitions (default: 64 MiB; at least 64 KiB)."""


@dataclass(frozen=True, kw_only=True)
class WorkerSettings:
    """The checked options, flattened, with their defaults."""

    connection: ConnectionSettings
    consumer_group: str
    initial_position: InitialPosition = field(default_factory=EventPosition.earliest)
    stop_at: EventPosition | None = None
    interval: float = 3.0
    lease_duration: float = 12.0
    handoff_timeout: float = 15.0
    by: BalanceBy = "load"
    checkpoint_interval: float = 5.0
    on_failure: FailurePolicies = field(default_factory=FailurePolicies)
    deleted: LossChoice = "park"
    truncated: LossChoice = "park"
    recreated: LossChoice = "park"
    progress_timeout: float | None = None
    max_buffered_bytes: int = 64 << 20
    #: Set once something collects the worker's metrics, which may be after its start.
    metrics_on: threading.Event = field(default_factory=threading.Event, compare=False, repr=False)
    #: Set for a server's persistent query.
    host: WorkerHost | None = field(default=None, compare=False, repr=False)

    @property
    def stall_limit(self) -> float:
        return self.progress_timeout or STALL_LEASES * self.lease_duration


def checked_options(options: Mapping[str, object], known: type, faults: ErrorCollector) -> dict[str, Any]:
    """Check `options` against the TypedDict `known`. Those of the connection are for `parse_connection`."""
    checks = checks_of(known)
    values: dict[str, Any] = {}
    for name, value in options.items():
        with faults.noted():
            if name not in checks:
                raise ConfigurationError(f"there is no option {name!r}; {_hint(name, checks)}")
            if value is None or name in CONNECTION_OPTIONS:
                continue
            if not is_typeddict(checks[name]):
                values[name] = checks[name](name, value)
                continue
            nested = checks_of(checks[name])
            if not isinstance(value, Mapping) or not value.keys() <= nested.keys():
                raise ConfigurationError(f"{name} takes a mapping with any of: {', '.join(nested)}")
            for key, given in value.items():
                with faults.noted():
                    values[key] = nested[key](f"{name}'s {key}", given)

    interval = values.get("interval", WorkerSettings.interval)
    lease = values.get("lease_duration", WorkerSettings.lease_duration)
    if round(lease / interval, 6) < _INTERVALS_PER_LEASE:
        faults.found.append(
            f"a lease_duration of {lease:g} s would end after one slow heartbeat: set it to "
            f"{interval * _INTERVALS_PER_LEASE:g} s or more, or set interval to "
            f"{lease / _INTERVALS_PER_LEASE:g} s or less"
        )
    return values


def _hint(name: str, checks: Mapping[str, Any]) -> str:
    for outer, check in checks.items():
        if is_typeddict(check) and name in checks_of(check):
            return f"write {outer}={{{name!r}: ...}}"
    if name.startswith(("sasl_", "ssl_", "security_", "client_id")):
        return f"write configuration={{{name!r}: ...}}"
    return nearest(name, checks)
