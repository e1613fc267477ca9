"""A schema as the registry keeps it."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Reference(NamedTuple):
    #: What the referring schema calls it: a full name in Avro, an import in Protobuf, a `$ref` in JSON.
    name: str
    subject: str
    schema: "Schema"
    #: None for a schema of the user's, which is registered or looked up before the one that refers to it.
    version: int | None = None


@dataclass(frozen=True, eq=False)
class Schema:
    """A schema in a registry.

    Attributes:
        kind: "AVRO", "PROTOBUF" or "JSON".
        text: Its source.
        references: The schemas that it refers to, each with `name`, `subject`, `schema` and `version`.
        id: The number by which events name it.
        version: Its version, if it was found by subject.
    """

    kind: str
    text: str = field(repr=False)
    references: tuple[Reference, ...] = field(default=(), repr=False)
    id: int | None = None
    version: int | None = None


def dependencies(schema: Schema) -> list[Reference]:
    """All that a schema refers to, directly or not: each name once, and after those that it needs."""
    found: dict[str, Reference] = {}
    seen: set[Schema] = set()

    def visit(each: Schema) -> None:
        if each not in seen:
            seen.add(each)
            for reference in each.references:
                visit(reference.schema)
                found.setdefault(reference.name, reference)

    visit(schema)
    return list(found.values())
