"""What real producers write, and standard JSON lacks, is read on every path and survives what follows."""

import asyncio
import json
import math
import random
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

import msgspec
import pytest

from eventproc import EventData
from eventproc.ksql import BlockingClient, ClientOptions
from eventproc.model import plain_data
from eventproc.model.keys import CANONICAL
from eventproc.model.serde_forms import for_keys
from eventproc.query.common import encoding
from eventproc.streams import SerdeError, Serdes, StreamsBuilder
from eventproc.testing import TopologyTestDriver
from tests.support.query_apps import BY_EVENTS, query_app, written
from tests.support.query_server import running_server
from tests.support.sql import Desk, Wire, eventually

HALF, OTHER_HALF = "cut \ud83d", "cut \ud83e"
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]
TEXTS = ["", "null", "é😀", HALF, "\ude00 é", '"\\\n']
SCALARS = [None, True, 0, -0.0, 0.1, 1e300, 2**64, -(10**400), math.nan, math.inf, -math.inf, *TEXTS]


def random_value(chance, depth=3):
    size = chance.randrange(4)
    match chance.randrange(4) if depth else None:
        case 0:
            return [random_value(chance, depth - 1) for _ in range(size)]
        case 1 | 2:
            return {chance.choice(TEXTS): random_value(chance, depth - 1) for _ in range(size)}
    return chance.choice(SCALARS)


VALUES = [random_value(random.Random(seed)) for seed in range(300)]


@pytest.mark.parametrize("codec", ENCODINGS)
def test_a_body_is_read_as_json_loads_reads_it(codec):
    texts = [json.dumps(value, ensure_ascii=escaped) for value in VALUES for escaped in (True, False)]
    for text in [*texts, "1e999", '{"a": 1, "a": NaN}']:
        body = text.encode(codec, "surrogatepass")
        wanted = repr(json.loads(body))
        assert repr(EventData(body).json()) == repr(Serdes.json.deserialize(body)) == wanted


@pytest.mark.parametrize("body", [b"", b"hunter2", b'["hunter2",', b'"hunter2\xff"', b"nan", b"1" * 5000])
def test_what_json_loads_refuses_is_refused_with_no_trace_of_the_body(body):
    with pytest.raises(ValueError, match="JSON is malformed") as caught:
        EventData(body).json()
    assert "hunter2" not in repr(caught.value) and caught.value.__context__ is None


def test_every_way_to_store_a_value_gives_it_back():
    ways = [
        (Serdes.json.serialize, Serdes.json.deserialize),
        (Serdes.json.serialize, json.loads),
        (Serdes.of(Any).serialize, Serdes.of(Any).deserialize),
        (plain_data.encode, plain_data.decode),
        (encoding.pack, encoding.unpack),
    ]
    for write, read in ways:
        assert [repr(read(write(value))) for value in VALUES] == list(map(repr, VALUES))
    nested = {(HALF, 1): {HALF, OTHER_HALF}}
    assert plain_data.decode(plain_data.encode(nested)) == nested
    for text in TEXTS:
        assert Serdes.text.deserialize(Serdes.text.serialize(text)) == EventData(text).text() == text


@pytest.mark.parametrize("serde", [Serdes.json, Serdes.of(Any), Serdes.text, None], ids=repr)
def test_sources_stores_and_sinks_give_the_bytes_of_their_serdes_own_functions(serde):
    """They try a faster way first. With no serde, the store has plain data and the sink is readable."""
    values = TEXTS if serde is Serdes.text else [value for value in VALUES if value is not None]
    given, builder = serde or Serdes.json, StreamsBuilder()
    stream = builder.stream("in", key_serde=given, value_serde=given).map(lambda key, value: (key, value))
    stream.to("out", key_serde=serde, value_serde=serde)
    serdes = {"key_serde": serde, "value_serde": serde}
    former = stream.group_by_key(**serdes).reduce(lambda former, _: former).to_stream()
    former.to("stored", key_serde=given, value_serde=given)
    driver, raw = (
        TopologyTestDriver(builder.build()),
        {"key_serde": Serdes.bytes, "value_serde": Serdes.bytes},
    )
    firsts = {}
    for value in values:
        data = given.serialize(value)
        key = for_keys(given, CANONICAL).serialize(value)  # equal keys have one spelling
        is_text = serde is None and type(value) is str
        written = (Serdes.text.serialize(value),) * 2 if is_text else (key, data)
        for _ in range(2):
            driver.send("in", data, data)
            assert [each[:2] for each in driver.read("out", **raw)] == [written]
            assert [each[:2] for each in driver.read("stored", **raw)] == [
                (key, firsts.setdefault(key, data))
            ]


def test_a_users_serde_is_not_called_again_after_an_error():
    calls = []

    def refuse(given):
        calls.append(given)
        raise UnicodeError("no")

    builder = StreamsBuilder()
    builder.stream("read", value_serde=(bytes, refuse)).to("out")
    builder.stream("write", value_serde=Serdes.text).to("out", value_serde=(refuse, bytes))
    driver = TopologyTestDriver(builder.build())
    for topic in "read", "write":
        with pytest.raises((UnicodeError, SerdeError), match="no"):
            driver.send(topic, b"1")
    assert calls == [b"1", "1"]


def test_the_stored_form_of_half_a_pair():
    packed = b"\x81\xc7\x03\x0d\xed\xa0\xbd\x01"
    assert encoding.pack({"\ud83d": 1}) == packed and plain_data.encode({"\ud83d": 1}) == b"\xff" + packed
    assert plain_data.encode("\ud83d") == Serdes.text.serialize("\ud83d") == b"\xed\xa0\xbd"


@dataclass
class Reading:
    name: str
    value: float
    price: Decimal
    more: Any = None


def test_a_value_that_is_written_the_slow_way_keeps_the_bytes_of_all_else():
    moment = datetime(2025, 1, 1, tzinfo=UTC)
    rest = [
        None,
        2**64,
        1e16,
        "é",
        b"x",
        {1: moment},
        (Reading("a", 1.0, Decimal("1.10")),),
        msgspec.Raw(b"1"),
    ]
    assert Serdes.json.serialize([math.nan, rest]) == b"[NaN,%b]" % msgspec.json.encode(rest)


@pytest.mark.parametrize("codec", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("price", ["1.10", "0.5", "12345678901234567890.123456789"])
def test_a_typed_serde_keeps_its_checks_and_every_digit(codec, price):
    serde = Serdes.of(Reading)
    text = f'{{"name": "cut \\ud83d", "value": NaN, "price": {price}, "more": 0.5}}'
    found = serde.deserialize(text.encode(codec))
    assert repr(found) == repr(Reading(HALF, math.nan, Decimal(price), 0.5))
    assert repr(serde.deserialize(serde.serialize(found))) == repr(found)
    with pytest.raises(ValueError, match=r"Expected `float`, got `str` - at `\$.value`"):
        serde.deserialize(text.replace("NaN", '"1"').encode(codec))


def test_numbers_with_no_type_stay_floats_beside_a_decimal():
    serde = Serdes.of(dict[int, list[Reading]])
    text = '{"1": [{"name": "%s", "value": 2.50, "price": 1.10, "more": {"a": [1.50, 0.00001]}}]}'
    for name in "whole", HALF:
        found = serde.deserialize((text % json.dumps(name)[1:-1]).encode())
        assert repr(found) == repr({1: [Reading(name, 2.5, Decimal("1.10"), {"a": [1.5, 0.00001]})]})


def test_a_class_that_checks_its_decimal_gets_every_digit():
    @dataclass
    class Price:
        amount: Decimal
        rate: float

        def __post_init__(self):
            if self.amount.as_tuple().exponent != -2:
                raise ValueError("not in cents")

    found = Serdes.of(Price).deserialize(b'{"amount": 1.10, "rate": Infinity}')
    assert found == Price(Decimal("1.10"), math.inf)


BODIES = [
    json.dumps({"k": HALF, "v": math.nan}).encode(),
    json.dumps({"k": OTHER_HALF, "v": math.inf}).encode("utf-16"),
    json.dumps({"k": HALF, "v": 1.5}).encode("utf-8-sig"),
]


@pytest.mark.parametrize("store_serde", [None, Serdes.json])
async def test_a_stream_takes_them_through_a_key_a_store_and_a_sink(bench, manager, store_serde):
    await bench.create(1)
    builder = StreamsBuilder()
    grouped = builder.stream(bench.source, value_serde=Serdes.json).group_by(lambda _, value: value["k"])
    table = grouped.aggregate(list, lambda _, value, seen: [*seen, value], value_serde=store_serde)
    table.to_stream().to(f"{bench.name}.out")

    async def last():
        return {Serdes.text.deserialize(each.key): repr(each.json()) for each in await bench.events()}

    async def wait_for(wanted):
        async with bench.app(builder).running(manager), asyncio.timeout(60):
            while await last() != {key: repr(values) for key, values in wanted.items()}:
                await asyncio.sleep(0.02)

    first, second, third = map(json.loads, BODIES)
    await bench.log.append(bench.source, {0: list(map(EventData, BODIES[:2]))})
    await wait_for({HALF: [first], OTHER_HALF: [second]})
    await bench.log.append(bench.source, {0: [EventData(BODIES[2])]})
    await wait_for({HALF: [first, third], OTHER_HALF: [second]})  # from the changelog


async def test_an_epl_query_takes_them_through_its_shards_and_its_journal(bench, manager):
    await bench.create(3)
    text = "SELECT k, COUNT(*) AS n, FIRST(v) AS v FROM A GROUP BY k"
    for time, body in enumerate(BODIES, 1):
        await bench.log.append(bench.source, {0: [EventData(body, timestamp=time * 1000)]})
        closing = {number: [EventData("{}", timestamp=time * 1000 + 500)] for number in range(3)}
        await bench.log.append(bench.source, closing)
        async with query_app(bench.url, bench.name, text, **BY_EVENTS).running(manager):
            rows = await written(bench, time)
    assert [json.loads(row) for _, row in rows] == [
        {"k": HALF, "n": 1, "v": "NaN"},
        {"k": OTHER_HALF, "n": 1, "v": "Infinity"},
        {"k": HALF, "n": 2, "v": "NaN"},
    ]


@pytest.mark.parametrize("exact", ["", ", p DECIMAL(4, 2)"])
def test_sql_takes_them_through_keys_aggregates_and_functions(exact):
    desk = Desk(f"CREATE STREAM s (k STRING, v DOUBLE{exact});")
    for body in BODIES:
        desk.raw("S", body)
    assert repr(
        desk.run("SELECT k, COLLECT_LIST(v), COUNT_DISTINCT(k) FROM s GROUP BY k EMIT CHANGES;")
    ) == repr([[HALF, [math.nan], 1], [OTHER_HALF, [math.inf], 1], [HALF, [math.nan, 1.5], 1]])
    functions = "REGEXP_EXTRACT('t.*', k), k LIKE k, EXTRACTJSONFIELD(TO_JSON_STRING(ARRAY[k]), '$[0]')"
    assert desk.run(f"SELECT {functions} FROM s EMIT CHANGES;")[0] == ["t \ud83d", True, HALF]
    assert not desk.skipped


def test_sql_counts_a_nan_that_its_column_cannot_hold_and_keeps_one_in_text():
    desk = Desk("CREATE STREAM s (i INT, p DECIMAL(4, 2), t STRING);")
    for body in b'{"i": NaN}', b'{"p": Infinity}', b'{"t": {"a": NaN, "b": 1.50}}':
        desk.raw("S", body)
    text = "SELECT t, EXTRACTJSONFIELD(t, '$.a'), EXTRACTJSONFIELD(t, '$.b') FROM s EMIT CHANGES;"
    assert desk.run(text) == [['{"a":NaN,"b":1.50}', "NaN", "1.50"]]
    assert desk.skipped == {("S.I", "wrong type"): 1, ("S.P", "wrong type"): 1}


@pytest.mark.slow
def test_the_server_and_its_client_take_them_in_events_but_not_in_names(tmp_path):
    with running_server(tmp_path) as server, Wire(server) as wire:
        create = {"ksql": "CREATE STREAM s (k STRING KEY, t STRING, v DOUBLE) WITH (partitions=1);"}
        assert wire.post("/ksql", content=json.dumps(create).encode("utf-16")).status_code == 200
        assert wire.insert("S", [{"k": HALF, "t": HALF, "v": math.nan}]) == [{"status": "ok", "seq": 0}]
        with BlockingClient(ClientOptions(host=server.host, port=server.port)) as client:
            client.insert_into("S", {"k": OTHER_HALF, "t": "", "v": 1.5})
            rows = [list(row.values) for row in client.execute_query("SELECT k, t, v FROM s;")]
        assert repr(rows) == repr([[HALF, HALF, math.nan], [OTHER_HALF, "", 1.5]])
        with wire.pushed("SELECT t FROM s EMIT CHANGES LIMIT 2;") as (_, pushed):
            assert list(pushed) == [[HALF], [""]]

        wire.call("/epl/open_target", {"name": "a"})
        wire.call("/epl/register", {"name": "q", "query": "SELECT * FROM a"})
        sending = rb'{"target": "a", "events": [{"k": "cut \ud83d", "v": NaN, "w": 1e0}]}'
        assert wire.post("/epl/send", content=sending).json() == {"sent": 1}
        eventually(
            lambda: [repr(row) for _, row in wire.post("/epl/fetch", json={"name": "q"}).json()["rows"]],
            [repr({"k": HALF, "v": "NaN", "w": 1.0})],
        )
        for path, body in ("/epl/register", {"name": HALF, "query": ""}), ("/ksql", {"ksql": HALF}):
            assert wire.post(path, content=json.dumps(body)).status_code == 400
