"""The nodes of a topology's graph. They only describe it: an engine creates the running steps."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from inspect import iscoroutinefunction, signature
from typing import Any, Literal, NamedTuple

from eventproc.model.errors import ConfigurationError
from eventproc.model.serde import Serde
from eventproc.streams.records import Forward
from eventproc.streams.state.views import CommittedStores

#: With an application id of the same limit, every internal topic's name fits into Kafka's 249 characters.
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9._-]{0,99}")


@dataclass(frozen=True, eq=False, kw_only=True)
class StoreSpec:
    #: The prefix of its generated name, if the user gives it none.
    kind: str
    name: str | None
    #: Describes the format of its entries. An app refuses to start on state that has another layout.
    layout: str
    #: The serde whose bytes chose the partition of each key.
    partitioned_by: Serde[Any]
    #: Makes what `store(name)` returns. None if it cannot be read from outside.
    view: Callable[[CommittedStores], Any] | None = None
    #: Whether it copies a table, and so is correct only if it has read its input from the start.
    mirrors_table: bool = False
    #: If it has the old versions of a table's rows, the store of the current ones.
    history_of: "StoreSpec | None" = None
    #: If it is of use only with another store, that one. Its name is then that store's and its own `kind`.
    part_of: "StoreSpec | None" = None
    #: For a global table, the topic that every worker copies whole, and the serdes that read it.
    global_topic: str | None = None
    global_keys: Serde[Any] | None = None
    global_values: Serde[Any] | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class Node:
    kind: str
    name: str | None = None
    parents: tuple["Node", ...] = ()
    #: The stores that it reads or writes. The first node to list a store is its owner.
    stores: tuple[StoreSpec, ...] = ()
    #: The user's functions. They are hashed into the names of stores that would otherwise share a name.
    functions: tuple[Any, ...] = ()
    #: Whether it emits in the past, as a final window does. Its step then sets the time of its output.
    holds_back: bool = False
    #: If records can be late for it, by how many milliseconds they may be out of order.
    grace: int | None = None
    #: Whether it may give records any timestamps, as a Processor may.
    sets_timestamps: bool = False
    #: Whether it emits only for a row that it finds in its store, and dates the result no earlier than that.
    needs_row: bool = False
    #: Whether its kind counts towards the generated names after it, as a store's does.
    starts_lineage: bool = False
    #: Whether its totals are the same for any order of its records.
    commutative: bool = False
    #: What it may pass on more than once, or still use afterwards. A step that could change it gets a copy.
    shares: Literal["key", "record"] | None = None
    #: Whether it takes only the timestamps from its parents.
    ignores_records: bool = False
    #: Whether it adds to `Step.unfinished`. After a restart such a record comes again, so it has to be the
    #: only step that reads its topic.
    resumes: bool = False

    @property
    def local_stores(self) -> list[StoreSpec]:
        return [store for store in self.stores if not store.global_topic]


@dataclass(frozen=True, eq=False, kw_only=True)
class Operator(Node):
    #: Takes a `Step` and a function that forwards to all its children. Returns the per-record function.
    make: Callable[[Any, Forward], Forward]


@dataclass(frozen=True, eq=False, kw_only=True)
class LookUp(Operator):
    """Its stores are tables that other steps fill. It reads them as they were at each record's time."""

    #: For its records, if they have to wait for the tables in a topic.
    key_serde: Serde[Any]
    value_serde: Serde[Any]


#: Listed among a topic's ended writers, this stands for the programs that write it without stamps.
OTHER_PROGRAMS = "*"


class Writers(NamedTuple):
    """The application ids of those that write an ordered topic, and of those that once did."""

    running: tuple[str, ...]
    ended: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False, kw_only=True)
class Source(Node):
    topic: str
    key_serde: Serde[Any]
    value_serde: Serde[Any]
    timestamp: Callable[[Any, Any], Any] | None = None
    #: Of two records with the same timestamp, a table's is processed first.
    is_table: bool = False
    #: Whether a transient plan reads it apart from the streams on its topic, and ahead of them.
    reads_alone: bool = False
    #: Tells a real value from one that stands for a record which could not be decoded.
    is_readable: Callable[[Any], bool] | None = None
    #: If other apps write it as an ordered topic: its writers, and those of the ordered topics before it.
    upstream: Mapping[str, Writers] = field(default_factory=dict)
    #: If its only child finishes the decoding: the serde of that step's values, and what it does to keys.
    rows: Serde[Any] | None = None
    respell: Callable[[bytes], bytes | None] | None = None
    #: Whether its keys carry a schema's id, although `key_serde` has no registry.
    has_framed_keys: bool = False


@dataclass(frozen=True, eq=False, kw_only=True)
class Sink(Node):
    topic: str
    key_serde: Serde[Any]
    value_serde: Serde[Any]
    #: Whether other apps may read it as an ordered topic.
    publishes_watermarks: bool = False


@dataclass(frozen=True, eq=False, kw_only=True)
class Repartition(Node):
    """A sink that writes an internal topic, and the source that reads it back."""

    key_serde: Serde[Any]
    value_serde: Serde[Any]
    partitions: int | None = None
    #: Whether each key is the number of the partition to go to.
    addressed: bool = False
    #: The source whose records it passes on, if it was added because their keys are placed in another way.
    moves: Source | None = None
    #: The table for which its records wait, if it was added for that.
    waits_for: StoreSpec | None = None


def copied_source(node: Node) -> Source | None:
    """The source whose records reach the node one by one, and not as part of an aggregate or a merge."""
    while len(node.parents) == 1 and not node.sets_timestamps:
        if not all(store.mirrors_table or store.history_of for store in node.local_stores):
            return None
        node = node.parents[0]
    return node if isinstance(node, Source) else None


def check_name(what: str, name: object) -> str:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ConfigurationError(
            f"{what} must be 1 to 100 letters, digits and . _ - (and start with neither . nor -), since it "
            f"becomes part of topic names; {name!r:.120} is not"
        )
    return name


def optional_name(name: object) -> str | None:
    return None if name is None else check_name("name", name)


def check_functions(kind: str, *functions: object) -> None:
    for function in functions:
        if not callable(function):
            raise ConfigurationError(f"{kind} takes a function, and not a {type(function).__name__}")
        if iscoroutinefunction(function):
            raise ConfigurationError(
                f"{kind} takes a plain function, and would never await this one: write def, not async def"
            )


def check_arguments(kind: str, function: Any, arguments: str, *, may_be_async: bool = False) -> None:
    """Check that `function` can be called with `arguments`, a list of names such as "key, value"."""
    if not (may_be_async and iscoroutinefunction(function)):
        check_functions(kind, function)
    try:
        takes = signature(function, follow_wrapped=False)  # a decorator may supply arguments
    except (TypeError, ValueError):  # many built-ins have no signature
        return
    try:
        takes.bind(*filter(None, arguments.split(", ")))
    except TypeError:
        raise ConfigurationError(
            f"{kind} calls its function with ({arguments}), and this one takes "
            f"({', '.join(takes.parameters)})"
        ) from None
