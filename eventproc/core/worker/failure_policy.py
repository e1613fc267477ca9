"""What to do about an event whose handler keeps failing."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, TypeVar, final

from eventproc.model.checks import ErrorCollector, whole_number
from eventproc.model.endpoints import check_topic
from eventproc.model.errors import ConfigurationError, RegistryError
from eventproc.model.timing import Duration, doubling_pause, seconds

_E = TypeVar("_E", bound=Exception)

#: The longest pause between retries, and how often a parked event is tried again.
MAX_PAUSE = 30.0
#: The values of `then`, from the one that loses least to the one that loses most.
_CAUTION = ("park", "defer", "dead_letter", "skip")
_MAX_DELAY_DAYS = 365


@final
@dataclass(frozen=True)
class FailurePolicy:
    """What to do when a handler fails: retry, and then park the partition, or give the event up or defer it.

    A parked partition stays at the event, shows as unhealthy, and tries it again every 30 s.
    `on_failure` takes several policies too, and applies the first whose `on` matches the error.

    Args:
        retries: How many calls follow the first.
        backoff: Seconds before the first retry. The pause doubles, up to 30 s.
        then: What follows the last retry.
        on: The errors that it applies to. Those of no policy park, so that an outage discards no good event.
        dead_letter_topic: An existing topic on the same log, for `then="dead_letter"` or `"defer"`.
        timeout: Any handler call that takes more seconds than this fails with a `TimeoutError`.
        delays: For `then="defer"`, the seconds that the event waits in a retry topic before each further
            attempt. Its partition goes on meanwhile, so **its key's order is lost**. After the last attempt
            it is dead-lettered.
    """

    retries: int = 3
    backoff: Duration = 1
    then: Literal["park", "dead_letter", "skip", "defer"] = "park"
    on: tuple[type[Exception], ...] | type[Exception] = (Exception,)
    dead_letter_topic: str | None = None
    timeout: Duration | None = None
    delays: Sequence[Duration] = ()

    def __post_init__(self) -> None:
        faults = ErrorCollector()
        with faults.noted():
            whole_number("FailurePolicy's retries", self.retries, 0)
        with faults.noted():
            seconds("FailurePolicy's backoff", self.backoff, allow_zero=True)
        with faults.noted():
            if self.timeout is not None:
                seconds("FailurePolicy's timeout", self.timeout)
        kinds = _kinds(self)
        if not kinds or not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in kinds):
            faults.found.append(
                "FailurePolicy's on must be a tuple of exception classes, as in (ValueError,)"
            )
        with faults.noted():
            self._check_then()
        with faults.noted():
            self._check_delays()
        faults.raise_any()

    def _check_then(self) -> None:
        if self.then not in _CAUTION:
            raise ConfigurationError(
                f"FailurePolicy's then must be 'park', 'dead_letter', 'skip' or 'defer', not {self.then!r}"
            )
        if self.then == "defer" and self.dead_letter_topic is None:
            raise ConfigurationError(
                "then='defer' needs a dead_letter_topic, for the events that still fail after the last delay"
            )
        if (self.then in ("dead_letter", "defer")) != (self.dead_letter_topic is not None):
            raise ConfigurationError(
                "give FailurePolicy both then='dead_letter' and dead_letter_topic, or neither"
            )
        if self.dead_letter_topic is not None:
            check_topic(self.dead_letter_topic)

    def _check_delays(self) -> None:
        if not isinstance(self.delays, Sequence) or isinstance(self.delays, str | bytes):
            raise ConfigurationError("FailurePolicy's delays must be a tuple of seconds, as in (60, 600)")
        object.__setattr__(self, "delays", tuple(self.delays))  # a policy is hashed
        if (self.then == "defer") != bool(self.delays):
            raise ConfigurationError(
                "give FailurePolicy both then='defer' and delays, as in delays=(60, 600), or neither"
            )
        if max(delays_ms(self), default=0) > _MAX_DELAY_DAYS * 86_400_000:
            raise ConfigurationError(
                f"FailurePolicy's delays are seconds, and at most {_MAX_DELAY_DAYS} days"
            )


def delays_ms(policy: FailurePolicy) -> list[int]:
    return [max(1, round(seconds("each of FailurePolicy's delays", it) * 1000)) for it in policy.delays]


PolicyChoice = FailurePolicy | list[FailurePolicy] | tuple[FailurePolicy, ...]


@dataclass(frozen=True)
class FailurePolicies:
    """The checked `on_failure` option, which chooses a policy by the error."""

    each: tuple[FailurePolicy, ...] = field(default_factory=lambda: (FailurePolicy(),))

    @cached_property
    def timeout(self) -> float | None:
        """The limit of every handler call, in seconds. The policies that give one agree."""
        return min(_timeouts(self.each), default=None)

    @cached_property
    def dead_letter_topics(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(filter(None, (policy.dead_letter_topic for policy in self.each))))

    @cached_property
    def delays_ms(self) -> tuple[int, ...]:
        """Each delay that a policy defers by, once."""
        return tuple(sorted({delay for policy in self.each for delay in delays_ms(policy)}))

    def dead_letter_topic(self, policy: FailurePolicy | None) -> str | None:
        """For an event that `policy` gave up. With None an operator did, and a copy is kept if it can be."""
        return policy.dead_letter_topic if policy else next(iter(self.dead_letter_topics), None)

    def matching(self, error: Exception) -> FailurePolicy | None:
        """The first policy whose `on` matches. For a group, the most cautious of its members' policies."""
        indexes = set(self._first_matches(error, len(self.each)))
        if len(self.each) in indexes:
            return None
        return min((self.each[index] for index in sorted(indexes)), key=lambda it: _CAUTION.index(it.then))

    def blames_event(self, error: Exception) -> bool:
        """Whether an event that keeps failing with `error` is given up, so that its partition goes on."""
        if includes(error, ConfigurationError) or caused_by(error, RegistryError):
            return False
        policy = self.matching(error)
        return policy is not None and policy.then != "park"

    def _first_matches(self, error: Exception, limit: int) -> Iterator[int]:
        """For each error in a group, the index of the first policy for it or its group, or else `limit`."""
        first = next((index for index in range(limit) if isinstance(error, self.each[index].on)), limit)
        if isinstance(error, ExceptionGroup):
            for member in error.exceptions:
                yield from self._first_matches(member, first)
        else:
            yield first


def check_policies(name: str, value: object) -> FailurePolicies:
    each = tuple(value) if isinstance(value, list | tuple) else (value,)
    if not each or not all(isinstance(policy, FailurePolicy) for policy in each):
        raise ConfigurationError(f"{name} must be a FailurePolicy, or a list of one or more")
    faults, taken = ErrorCollector(), list[type[Exception]]()
    for number, policy in enumerate(each, 1):
        kinds = _kinds(policy)
        if all(issubclass(kind, tuple(taken)) for kind in kinds):
            faults.found.append(
                f"{name}'s policy {number} can never apply, since earlier ones match every "
                f"{' and '.join(kind.__name__ for kind in kinds)}: move it before them, or narrow their on"
            )
        taken += kinds
    if len(limits := sorted(_timeouts(each))) > 1:
        faults.found.append(
            f"{name}'s policies have timeouts of {' and '.join(f'{limit:g} s' for limit in limits)}, but a "
            "call gets its limit before its error is known: give one timeout, which holds for every call"
        )
    faults.raise_any()
    return FailurePolicies(each)


def _kinds(policy: FailurePolicy) -> tuple[type[Exception], ...]:
    return policy.on if isinstance(policy.on, tuple) else (policy.on,)


def _timeouts(policies: Iterable[FailurePolicy]) -> set[float]:
    return {seconds("timeout", policy.timeout) for policy in policies if policy.timeout is not None}


@dataclass
class RetryState:
    """Applies the failure policies to the repeated failures of one event, batch or timer."""

    error: Exception
    #: How long to wait before the next attempt.
    pause: float = 0.0
    #: When that attempt is due, for a caller that does other work meanwhile.
    retry_at: float = 0.0
    parked: bool = False
    #: Whether the event is to be skipped, dead-lettered or deferred.
    given_up: bool = False
    #: The policy that blames the event for the last failure. It is None while the event is parked.
    policy: FailurePolicy | None = None
    #: Whether the last failure cannot be the event's own, so that skipping the event would not help.
    blameless: bool = False
    #: By policy and by whether the event was blamed, so that one cause does not use up another's retries.
    _failures: Counter[tuple[FailurePolicy, bool]] = field(default_factory=Counter)

    @property
    def attempts(self) -> int:
        return self._failures.total()

    def record(
        self, error: Exception, policies: FailurePolicies, *, blameless: bool, retry: bool = True
    ) -> None:
        """Count a failure, and decide what follows. Without `retry`, one that is blamed gives up at once."""
        # The last policy sets the pace for an error that none matches.
        policy = policies.matching(error) or policies.each[-1]
        at_fault = not blameless and policies.blames_event(error)
        self._failures[policy, at_fault] += 1
        count = self._failures[policy, at_fault]
        self.error, self.blameless, self.policy = error, blameless, policy if at_fault else None
        self.given_up = at_fault and (count > policy.retries or not retry)
        self.parked = not at_fault and count > policy.retries
        backoff = seconds("backoff", policy.backoff, allow_zero=True)
        longest = max(MAX_PAUSE, backoff)
        self.pause = longest if self.parked else doubling_pause(backoff, count, longest)


def includes(error: Exception, kind: type[Exception]) -> bool:
    """Like `isinstance`, but it also looks inside exception groups."""
    return ExceptionGroup("", [error]).subgroup(kind) is not None


def caused_by(error: BaseException, kind: type[_E]) -> _E | None:
    """Find an error of this kind in groups, causes and contexts, even those that `from None` hides."""
    seen, waiting = set[int](), list[BaseException | None]([error])
    while waiting:
        if (each := waiting.pop()) is None or id(each) in seen:
            continue
        if isinstance(each, kind):
            return each
        seen.add(id(each))
        waiting += each.__cause__, each.__context__
        waiting += each.exceptions if isinstance(each, BaseExceptionGroup) else ()
    return None
