"""Generates names for the stores and repartition topics that the user left unnamed.

A name is a hash of the step's *lineage*: the topics that it descends from, and the stateful steps on the way.
So it stays the same when steps are added elsewhere, or filters and maps before it. Only if two steps would
get the same name are their functions hashed too. Their order is never used, or an edit could swap their state
unnoticed. Users' state is stored under these names, so no result of this module may change.
"""

import dis
import hashlib
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from enum import Enum
from functools import partial
from operator import attrgetter, itemgetter
from types import CodeType

from eventproc.model.errors import ConfigurationError
from eventproc.model.serdes import Serdes
from eventproc.streams.planning.graph import Node, Repartition, Source, StoreSpec

_SIMPLE = (str, bytes, int, float, type(None), Enum, attrgetter, itemgetter)
#: A step can be given a serde's own function, as in `map_values(Serdes.json.deserialize)`. These have been
#: rewritten since the first release, so each is hashed as a stand-in with the fingerprint that it had then.
_AS_RELEASED: dict[object, object] = {
    Serdes.text.serialize.__code__: str.encode,
    Serdes.text.deserialize.__code__: bytes.decode,
    Serdes.json.serialize.__code__: str.encode,
    Serdes.json.deserialize.__code__: bytes.decode,
    Serdes.of(int).serialize.__code__: ((("_encode_json",), (None,), ""), None, bytes.decode),
}


class GeneratedNames:
    def __init__(self, nodes: Sequence[Node], owners: Mapping[StoreSpec, Node]) -> None:
        self._lineage: dict[Node, str] = {}
        self._code_hash: dict[Node, str] = {}
        for node in nodes:
            parts = sorted({self._lineage[parent] for parent in node.parents})
            parts += [node.topic] if isinstance(node, Source) else []
            parts += [store.kind for store in node.stores if owners[store] is node]
            parts += [node.kind] if node.starts_lineage else []
            inherits = len(parts) == 1 and node.parents
            self._lineage[node] = parts[0] if inherits else _digest(parts)
            parents = [self._code_hash[parent] for parent in node.parents]
            self._code_hash[node] = _digest([node.kind, *parents, *map(_fingerprint, node.functions)])
            if isinstance(node, Repartition) and node.waits_for:  # the first release had no such step
                self._code_hash[node] = parents[0]

        own = {store: node for store, node in owners.items() if not (store.history_of or store.part_of)}
        wanted = [(store.name, f"{store.kind}-{self._lineage[node]}", node) for store, node in own.items()]
        self.stores = dict(zip(own, self._unique("stores", wanted), strict=True))
        self.stores |= {it: f"{self.stores[it.part_of]}-{it.kind}" for it in owners if it.part_of}
        self.stores |= {it: f"{self.stores[it.history_of]}-old-rows" for it in owners if it.history_of}
        self._unique("stores", [(name, name, owners[store]) for store, name in self.stores.items()])
        repartitions = [node for node in nodes if isinstance(node, Repartition)]
        wanted = [(each.name, self._default_topic_name(each, owners), each) for each in repartitions]
        self.repartitions = dict(zip(repartitions, self._unique("repartitions", wanted), strict=True))

    def _default_topic_name(self, repartition: Repartition, owners: Mapping[StoreSpec, Node]) -> str:
        """A repartition topic is named after the store that it feeds, if there is one."""
        if repartition.waits_for:
            return f"{self.stores[repartition.waits_for]}-waiting"
        fed = (self.stores[store] for store, owner in owners.items() if repartition in owner.parents)
        return next(fed, f"keyed-{self._lineage[repartition]}")

    def _unique(self, what: str, wanted: Sequence[tuple[str | None, str, Node]]) -> list[str]:
        """Choose a unique name for each (the user's name, the default name, the node)."""
        given = Counter(name for name, _, _ in wanted if name)
        if twice := [name for name, count in given.items() if count > 1]:
            raise ConfigurationError(f"two {what} are named {twice[0]!r}; give each its own name")
        uses = given + Counter(default for name, default, _ in wanted if not name)
        names = [
            name or (default if uses[default] == 1 else f"{default}-{self._code_hash[node]}")
            for name, default, node in wanted
        ]
        for name, (_, _, node) in zip(names, wanted, strict=True):
            if names.count(name) > 1:
                raise ConfigurationError(
                    f"two unnamed {node.kind} steps are so alike that an edit could swap their {what} "
                    "unnoticed: give each its own name="
                )
        return names


def _digest(parts: Sequence[str]) -> str:
    return hashlib.sha256(repr(list(parts)).encode()).hexdigest()[:8]


def _fingerprint(thing: object, depth: int = 4) -> str:
    """Describe a function by its names, constants and operators, since bytecode varies between Pythons."""
    parts: Sequence[object]
    if isinstance(thing, _SIMPLE):
        return repr(thing)
    if isinstance(thing, frozenset):
        return repr(sorted(_fingerprint(each, depth) for each in thing))
    if isinstance(thing, tuple):
        parts = thing
    elif isinstance(thing, partial):
        parts = thing.func, thing.args, tuple(thing.keywords.items())
    elif isinstance(thing, CodeType):
        steps = (each for each in dis.get_instructions(thing) if each.opname in ("COMPARE_OP", "BINARY_OP"))
        parts = (
            thing.co_names,
            thing.co_consts,
            re.sub(r"[\w()\[\]]", "", "".join(each.argrepr for each in steps)),
        )
    elif code := getattr(thing, "__code__", None):
        if isinstance(code, CodeType) and code in _AS_RELEASED:
            return _fingerprint(_AS_RELEASED[code], depth)
        cells = [cell for cell in getattr(thing, "__closure__", None) or () if "empty" not in repr(cell)]
        parts = code, getattr(thing, "__defaults__", None), *(cell.cell_contents for cell in cells)
    else:
        return str(getattr(thing, "__name__", type(thing).__name__))
    return repr([_fingerprint(part, depth - 1) for part in parts]) if depth else ""
