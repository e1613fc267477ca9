"""`--registry`, for `tail` and `send`. The modules below are imported only when it is given."""

from typing import TYPE_CHECKING

from eventproc.cli.arguments import Args, Parser, setting
from eventproc.cli.log_access import registry_options

if TYPE_CHECKING:
    from eventproc.model.registry.client import SchemaRegistry


def add_registry(parser: Parser, purpose: str) -> None:
    parser.add_argument(
        "--registry",
        metavar="URL",
        help=f"{purpose} with this schema registry, which has Confluent's API; or set EVENTPROC_REGISTRY. "
        "It has nothing to do with `eventproc schemas`, which keeps the columns of SQL's topics",
    )


def named_registry(args: Args) -> "SchemaRegistry | None":
    if not (url := setting(args, "registry")):
        return None
    from eventproc.model.registry.client import SchemaRegistry

    return SchemaRegistry(url, **registry_options(args))


def schema_id(data: bytes | None) -> int | None:
    """The id, if these look like the registry's format. Ids start at 1, unlike a small binary number."""
    return int.from_bytes(data[1:5]) or None if data and data[0] == 0 and len(data) >= 5 else None
