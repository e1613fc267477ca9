"""A suite, and what it is made of: contenders, and comparisons of their figures."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Literal


@dataclass(frozen=True)
class Contender:
    """A program to measure. Those with one name are tunings of one peer, and a comparison takes the best."""

    name: str
    #: MODULE:FUNCTION under `contenders`.
    function: str
    arguments: Mapping[str, Any]
    tuning: str = ""
    #: A file's name under `requirements`, for a peer that cannot share eventproc's virtualenv.
    virtualenv: str | None = None
    #: Whether it imports the last release of eventproc, and not this checkout.
    released: bool = False
    #: Whether all its threads share one core. Only Linux can do that.
    one_core: bool = False
    #: Further environment variables.
    variables: Mapping[str, str] = field(default_factory=dict)
    #: Wraps each run, and gives it further arguments, such as a topic of its own.
    around: Callable[[], AbstractContextManager[Mapping[str, Any]]] = lambda: nullcontext({})
    #: Seconds, after which a run is killed.
    timeout: float = 300

    @property
    def label(self) -> str:
        return f"{self.name}, {self.tuning}" if self.tuning else self.name

    @property
    def ours(self) -> bool:
        return self.name.startswith("eventproc")

    def in_release(self) -> "Contender":
        return replace(self, name=self.name.replace("eventproc", "the release"), released=True)

    def with_python_codec(self) -> "Contender":
        return replace(self, name=f"{self.name}, Python codec", variables={"EVENTPROC_CODEC": "python"})

    def tuned(self, tunings: Mapping[str, Mapping[str, Any]]) -> list["Contender"]:
        """One contender for each set of further arguments."""
        return [
            replace(self, tuning=name, arguments={**self.arguments, **more}) for name, more in tunings.items()
        ]


@dataclass(frozen=True)
class Comparison:
    """One figure of the contender `ours`, alone or relative to the same figure of `against`."""

    label: str
    ours: str
    against: str | None
    figure: str = "per_cpu_second"
    by: Literal["ratio", "difference"] = "ratio"
    unit: str = "x"
    #: Multiplies the result, to give it in another unit.
    factor: float = 1


@dataclass(frozen=True)
class Suite:
    contenders: list[Contender]
    comparisons: list[Comparison]
    #: What the contenders were given, for the report.
    workload: str
    rounds: int = 3
