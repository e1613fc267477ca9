"""Stored streams and queries in AVRO, PROTOBUF and JSON_SR go on with their options, keys and state.

The fixture is what `python -m tests.server.test_stored_registry_formats DIRECTORY` leaves, with the
registry's schemas. It must never be remade.
"""

import json
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests import FIXTURES
from tests.support.query_server import running_server
from tests.support.registry import Stored, running_registry
from tests.support.sql import Wire, eventually

FIXTURE = FIXTURES / "format-2/registry"
SALE = {
    "type": "record",
    "name": "Sale",
    "fields": [{"name": "cents", "type": "long"}, {"name": "note", "type": ["null", "string"]}],
}
SCRIPT = """
CREATE STREAM sales WITH (PARTITIONS = 1, FORMAT = 'AVRO', KEY_SCHEMA_ID = 1, VALUE_SCHEMA_ID = 2);
CREATE TABLE totals WITH (KEY_FORMAT = 'AVRO', KEY_SCHEMA_FULL_NAME = 'shop.Till', VALUE_FORMAT = 'PROTOBUF',
        VALUE_SCHEMA_FULL_NAME = 'shop.Total', VALUE_PROTOBUF_NULLABLE_REPRESENTATION = 'OPTIONAL') AS
    SELECT ROWKEY AS till, `note`, SUM(`cents`) AS cents, MAX(NULLIF(`cents`, `cents`)) AS nothing
    FROM sales GROUP BY ROWKEY, `note`;
CREATE STREAM bare WITH (FORMAT = 'JSON_SR', WRAP_SINGLE_VALUE = false) AS SELECT ROWKEY, `cents` FROM sales;
"""


@contextmanager
def serving(home, registry):
    flags = "--lease-duration=3", f"--state-dir={home}/state", "--registry", registry.url
    with running_server(home, *flags) as server, Wire(server) as wire:
        yield wire
    shutil.rmtree(home / "state")
    for output in home.glob("*.stderr"):
        output.unlink()


def sell(wire, cents, total, count):
    wire.ksql(f"INSERT INTO sales VALUES (7, {cents}, 'tea');")
    eventually(lambda: wire.rows("SELECT * FROM totals;"), [[7, "tea", total, None]])
    eventually(lambda: len(wire.rows("SELECT * FROM bare;")), count)


@pytest.mark.slow
def test_a_server_goes_on_and_writes_with_the_same_schemas(tmp_path):
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    stored = json.loads((FIXTURE / "registry.json").read_text())
    with running_registry() as registry:
        registry.schemas = {int(id): Stored(kind, text, ()) for id, (kind, text) in stored["schemas"].items()}
        registry.subjects = {name: list(ids) for name, ids in stored["subjects"].items()}
        registry.next_id = max(registry.schemas) + 1
        with serving(tmp_path, registry) as wire:
            sell(wire, 3, total=8, count=2)
            assert wire.rows("SELECT * FROM bare;") == [[7, 5], [7, 3]]
        # An option that was lost would have led to another schema.
        assert registry.subjects == stored["subjects"]


def make(home):
    with running_registry() as registry:
        registry.register("SALES-key", {"type": "int"})
        registry.register("SALES-value", SALE)
        with serving(home, registry) as wire:
            wire.ksql(SCRIPT)
            sell(wire, 5, total=5, count=1)
        schemas = {id: each[:2] for id, each in registry.schemas.items()}
        stored = {"schemas": schemas, "subjects": registry.subjects}
        (home / "registry.json").write_text(json.dumps(stored, indent=1) + "\n")


if __name__ == "__main__":
    make(Path(sys.argv[1]).absolute())
