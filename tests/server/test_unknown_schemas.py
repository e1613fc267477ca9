"""Records whose schema id the registry lacks, and PRINT of records that no stream declares."""

import json
import time

import pytest

from eventproc import EventData
from eventproc.query.sql.formats.registered.framed import PATIENCE
from tests.server.test_registry import Shop, sale
from tests.support.query_server import running_server
from tests.support.registry import running_registry
from tests.support.sql import Wire, eventually

pytestmark = pytest.mark.slow
TABLE = "CREATE TABLE t (k STRING PRIMARY KEY) WITH (KAFKA_TOPIC = 'sales', VALUE_FORMAT = 'AVRO');"


def event(key, id, cents):
    return EventData(id.to_bytes(5) + bytes([2 * cents]), key=key)


@pytest.mark.extra
def test_a_named_id_is_skipped_only_while_the_registry_lacks_it(tmp_path):
    with running_registry() as registry:
        shop, known = Shop(tmp_path, registry), registry.register("sales-value", sale())
        shop.send([event("a", known, 1), event("a", 99, 2), event("b", known, 3)], create=True)
        flags, answer = ("--registry", registry.url), registry.answer
        # As over a network, so that queries give up their turn and wait for the answer.
        registry.answer = lambda *request: time.sleep(3 * PATIENCE) or answer(*request)
        with (
            running_server(tmp_path, *flags, "--skip-schema-id", 99, log=shop.log) as server,
            Wire(server) as wire,
        ):
            wire.ksql(f"{TABLE} CREATE TABLE copy WITH (VALUE_FORMAT = 'JSON') AS SELECT * FROM t;")
            assert sorted(wire.rows("SELECT * FROM t;")) == [["a", 1], ["b", 3]]
            eventually(lambda: sorted(wire.rows("SELECT * FROM copy;")), [["a", 1], ["b", 3]])
            wire.ksql("CREATE STREAM s WITH (KAFKA_TOPIC = 'sales', VALUE_FORMAT = 'AVRO');")
            assert sorted(wire.rows("SELECT cents FROM s;")) == [[1], [3]]
            assert "UnknownSchemaError" not in server.output()
            shop.send([event("c", 98, 4)])
            assert "--skip-schema-id 98" in wire.post("/query-stream", json={"sql": "SELECT * FROM t;"}).text
            for registry.next_id in 98, 99:
                registry.register("elsewhere", sale() | {"name": f"Sale{registry.next_id}"})
            scan, all_four = {"sql": "SELECT cents FROM s;"}, ["[1]", "[2]", "[3]", "[4]"]
            eventually(lambda: sorted(wire.post("/query-stream", json=scan).text.split()[1:]), all_four)
        with running_server(tmp_path, *flags, log=shop.log) as server, Wire(server) as wire:
            assert sorted(wire.rows("SELECT * FROM t;")) == [["a", 2], ["b", 3], ["c", 4]]


def test_print_decodes_by_the_writers_schema(tmp_path):
    with running_registry() as registry:
        shop = Shop(tmp_path, registry)
        avro = registry.register("sales-value", sale())
        newer = registry.register("newer", sale("tip"))
        text = registry.register("sales-key", {"type": "string"})
        proto = registry.register("p", 'syntax = "proto3"; message P { int32 n = 1; }', "PROTOBUF")
        plain = registry.register("j", {"type": "object"}, "JSON")
        shown = {
            avro.to_bytes(5) + b"\x02": '{"cents":1}',
            newer.to_bytes(5) + b"\x02\x04": '{"cents":1,"tip":2}',
            proto.to_bytes(5) + b"\x00\x08\x07": '{"n":7}',
            plain.to_bytes(5) + b'{"x":1}': '{"x":1}',
            (99).to_bytes(5) + b"\x02": "0x000000006302",
            avro.to_bytes(5): "0x0000000001",
        }
        shop.send([EventData(body, key=text.to_bytes(5) + b"\x02k") for body in shown], create=True)
        with (
            running_server(tmp_path, "--registry", registry.url, log=shop.log) as server,
            Wire(server) as wire,
        ):

            def printed():
                return [row[3:] for row in wire.rows(f"PRINT sales FROM BEGINNING LIMIT {len(shown)};")]

            assert printed() == [[json.dumps("k"), value] for value in shown.values()]
            wire.ksql("CREATE STREAM s WITH (KAFKA_TOPIC = 'sales', FORMAT = 'AVRO');")
            assert printed() == [["k", value] for value in shown.values()]
