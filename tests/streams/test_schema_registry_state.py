"""What becomes of a streams app's state when a registry's schemas change."""

from dataclasses import dataclass, make_dataclass
from datetime import UTC, date, datetime, time
from uuid import UUID

import pytest

from eventproc import ConfigurationError, EventData, SchemaRegistry, SerdeError, Serdes
from eventproc.model.serde_forms import PLAIN_DATA, for_state, for_stored_keys, format_name, same_partitioning
from eventproc.streams import StreamsBuilder
from tests.streams import test_schema_registry as base
from tests.streams.test_schema_registry import ORDER, billed, bills, record, send_customers_and_orders
from tests.support.helpers import until

avro, impatient = base.avro, base.impatient

MILLIS = {"type": "long", "logicalType": "timestamp-millis"}
ID = {"type": "string", "logicalType": "uuid"}
NOTE = {"name": "note", "type": "string", "default": "none"}


def restored(value, old, new):
    return for_state(new).deserialize(for_state(old).serialize(value))


def colours(*symbols):
    return {"type": "enum", "name": "Colour", "symbols": symbols, "default": "OTHER"}


@pytest.mark.parametrize("optional", [False, True])
@pytest.mark.parametrize(
    ("old", "new", "value", "expected"),
    [
        ("long", MILLIS, 1000, datetime(1970, 1, 1, 0, 0, 1, tzinfo=UTC)),
        ("int", {"type": "int", "logicalType": "date"}, 1, date(1970, 1, 2)),
        ("string", ID, str(UUID(int=1)), UUID(int=1)),
        ("int", "double", 1, 1.0),
        ("string", "bytes", "é", "é".encode()),
        ("bytes", "string", "é".encode(), "é"),
        (colours("RED", "OTHER"), colours("OTHER"), "RED", "OTHER"),
    ],
)
def test_state_is_read_as_an_event_of_its_schema_is(avro, old, new, value, expected, optional):
    old, new = (record("V", it=["null", each] if optional else each) for each in (old, new))
    event = avro(new).deserialize(avro.write(old, {"it": value}))
    assert repr(restored({"it": value}, avro(old), avro(new))) == repr(event) == repr({"it": expected})


def test_state_follows_a_referenced_type(registry, avro):
    schema, value = record("V", order="Order"), {"order": {"cents": 1}}
    registry.register("order", ORDER)
    data = for_state(avro(schema, references={"Order": "order"})).serialize(value)
    registry.register("order", record("Order", NOTE, cents="long"))
    newer = Serdes.avro(SchemaRegistry(registry.url), schema, references={"Order": "order"})
    assert for_state(newer).deserialize(data) == {"order": {"cents": 1, "note": "none"}}


def test_fields_that_a_reducer_added_outlast_a_new_schema(avro):
    old, new = (
        record("V", id="long", order=["null", it]) for it in (ORDER, record("Order", NOTE, cents="long"))
    )
    total = {"order": {"cents": 5, "count": 2}}
    assert restored(total, avro(old), avro(old)) == total
    assert restored(total, avro(old), avro(new)) == {"order": {"cents": 5, "count": 2, "note": "none"}}


def test_a_class_may_have_other_fields_than_its_schema(avro):
    @dataclass
    class Total:
        cents: int
        count: int = 1

    old, new = (avro(record("V", *more, id="long", cents="long"), type=Total) for more in ([], [NOTE]))
    assert restored(Total(5, 2), old, new) == Total(5, 2)


def test_a_removed_field_goes_and_a_new_one_needs_a_default(avro):
    wide = avro(record("Order", id="long", cents="long"))
    assert restored({"id": 1, "cents": 2}, wide, avro(ORDER)) == {"cents": 2}
    with pytest.raises(SerdeError, match="`id`"):
        restored({"cents": 2}, avro(ORDER), wide)


def test_keys_that_would_match_no_stored_one_have_another_format(avro):
    def name(serde):
        return format_name(for_stored_keys(serde))

    narrow, wide = (
        make_dataclass("Key", fields) for fields in ([("id", int)], [("id", int), ("zone", int, 0)])
    )
    nested = record("Key", part="Part")
    for old, new in [
        (avro(record("Key", id="string")), avro(record("Key", id=ID))),
        (avro("long"), avro(MILLIS)),
        (avro("string"), avro("bytes")),
        (avro(type=narrow), avro(type=wide)),
        (avro(nested, references={"Part": ("part", 1)}), avro(nested, references={"Part": ("part", 2)})),
        (Serdes.json_schema(avro.ours, narrow), Serdes.json_schema(avro.ours, wide)),
    ]:
        assert name(old) != name(new)
    alike = avro(record("Key", id="int")), avro(record("Id", id=["null", "long"]), type=narrow)
    assert name(alike[0]) == name(alike[1])
    with pytest.raises(ConfigurationError, match="version"):
        name(avro(nested, references={"Part": "part"}))


def test_a_key_field_named_customer_is_no_custom_serde(avro):
    keys, builder = avro(record("Key", customer="long")), StreamsBuilder()
    assert same_partitioning(for_stored_keys(keys), for_stored_keys(keys))
    builder.stream("in", key_serde=keys).join(builder.table("rows", key_serde=keys), max).to("out")
    assert "repartition" not in builder.build().describe()


def test_a_stored_time():
    data = b"\xff\xc7\x09\x0f\xa809:30:00"
    assert (PLAIN_DATA.serialize(time(9, 30)), PLAIN_DATA.deserialize(data)) == (data, time(9, 30))


async def test_an_operator_can_pass_a_global_tables_unknown_key(bench, manager, avro, errors):
    await bench.create(1)
    key = b"\0\0\0\0\x63\2"
    await bench.send(b"row", None, key=key, topic=bench.other)  # a plain tombstone may be a real deletion
    await send_customers_and_orders(bench, avro, 3)
    async with bench.app(bills(bench, avro, "global_table")).running(manager, errors) as app:
        await until(lambda: len(errors) >= 2)
        assert not app.status().healthy and not await bench.events()
        assert key.hex() in "".join(errors[0][0].__notes__)
        await bench.log.append(bench.other, {0: [EventData(None, key, {"eventproc.skip": ""})]})
        assert await billed(bench, avro, 3) == [(n, f"c{n} {n}") for n in range(3)]
        await until(lambda: app.status().healthy)
        assert len(list(app.store("customers").items())) == 3
