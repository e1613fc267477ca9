"""What a running topology does about output that the log refuses."""

import asyncio
import json
import sqlite3
import time
import uuid

import pytest
from aiokafka.admin import NewTopic

from eventproc import EventData, EventPosition, FailurePolicy, LogError
from eventproc.coordination.groups import GroupReader
from eventproc.coordination.records import Skip, Span
from eventproc.coordination.skipping import request_skip
from eventproc.core.worker.dead_letters import parse_dead_letter
from eventproc.server.engine import persistent
from eventproc.streams import Processor, Serdes, StreamsBuilder, Windows
from tests.conftest import on_logs
from tests.support.helpers import stored_record, until
from tests.support.inside_server import inside_server
from tests.support.query_apps import query_app
from tests.support.streams import TEXT, at_rest

#: Over Kafka's default limit, and over the one that the embedded log is given here.
HUGE = 1_100_000
SKIP, PARK = FailurePolicy(retries=0, then="skip"), FailurePolicy(retries=1, backoff=0)
NUMBERS = {"key_serde": Serdes.text, "value_serde": Serdes.json}
either_guarantee = pytest.mark.parametrize("exactly_once", [True, False])


@pytest.fixture(autouse=True)
def small_embedded_log(monkeypatch):
    def connect(*arguments, real=sqlite3.connect, **options):
        connection = real(*arguments, **options)
        connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, 1 << 20)
        return connection

    monkeypatch.setattr(sqlite3, "connect", connect)


def lettering(bench, retries=0):
    return FailurePolicy(retries=retries, backoff=0, then="dead_letter", dead_letter_topic=bench.other)


def sizes_in(bench):
    return (builder := StreamsBuilder()), builder.stream(bench.source, **NUMBERS)


async def send_sizes(bench, sizes):
    """Each has its offset as its key."""
    await bench.log.append(bench.source, {0: [EventData(str(size), str(n)) for n, size in enumerate(sizes)]})


async def keys_in(bench, topic=None):
    return sorted(int(event.key) for event in await bench.events(topic))


def at_offset(app, bench, offset):
    return until(lambda: app.status().tasks["0"].positions.get((bench.source, "0")) == offset)


def parked(app):
    return until(lambda: app.status().tasks["0"].state == "parked")


@on_logs("local", "kafka")
@either_guarantee
async def test_a_result_that_is_too_large_is_its_records_failure(bench, manager, errors, exactly_once):
    await bench.create(1)
    await bench.log.create_topic(spread := f"{bench.name}.spread", 3)
    bad = [0, 20, 21, 39]
    await send_sizes(bench, [HUGE if n in bad else 1 for n in range(40)])
    builder, sizes = sizes_in(bench)
    sizes.map_values(lambda size: f"{uuid.uuid4()}{'x' * size}").to(spread, **TEXT)  # never the same twice
    app = bench.app(builder, on_failure=lettering(bench, retries=1), exactly_once=exactly_once)
    async with app.running(manager, errors):
        await at_offset(app, bench, 40)
        await until(lambda: app.status().healthy)
    await bench.output(36, spread)
    assert await keys_in(bench, spread) == [n for n in range(40) if n not in bad]
    letters = [parse_dead_letter(event) for event in await bench.output(4, bench.other)]
    assert [(each.topic, int(each.event.key)) for each in letters] == [(bench.source, n) for n in bad]
    assert app.status().skipped == {(bench.source, "dead-lettered"): 4}
    assert [error.__notes__[0].split()[2] for error in errors.of(LogError)] == sorted(map(str, bad * 2))
    assert [(about.offset, int(about.event.key)) for _, about in errors] == [(n, n) for n in sorted(bad * 2)]


@on_logs("local", "kafka")
@either_guarantee
async def test_it_parks_and_repeats_nothing_until_it_is_skipped(
    bench, manager, monkeypatch, errors, exactly_once
):
    monkeypatch.setattr("eventproc.core.worker.failure_policy.MAX_PAUSE", 0.01)
    await bench.create(1)
    await send_sizes(bench, [1, 1, HUGE, 1, 1])
    builder, sizes = sizes_in(bench)
    sizes.map_values(lambda size: "x" * size).to(bench.sink, **TEXT)
    sizes.to(bench.other)  # which is written first
    app = bench.app(builder, on_failure=PARK, exactly_once=exactly_once)
    async with app.running(manager, errors):
        await until(
            lambda: len(errors) > 4 and stored_record(manager, "@streams", group=bench.name)["parked_on"]
        )
        assert await keys_in(bench) == [0, 1] and bench.sink in str(errors[0][0])
        view = GroupReader(manager, "@streams", bench.name).read()
        request_skip(manager, view, Skip(0, 0, Span(bench.source, 0, 2, 2)))
        await at_offset(app, bench, 5)
    await bench.output(4)
    await bench.output(4, bench.other)
    assert await keys_in(bench) == [0, 1, 3, 4]
    # Without a transaction, Kafka has taken the record's other output.
    in_part = bench.url.startswith("kafka") and not exactly_once
    assert await keys_in(bench, bench.other) == ([0, 1, 2, 3, 4] if in_part else [0, 1, 3, 4])


async def test_a_retry_that_the_log_takes_loses_nothing(bench, manager):
    await bench.create(1)
    await send_sizes(bench, [1, HUGE, 1])
    builder, sizes = sizes_in(bench)
    most = [HUGE]
    sizes.map_values(lambda size: "x" * min(size, *most)).to(bench.sink, **TEXT)
    async with bench.app(builder).running(manager) as app:
        await until(lambda: app.status().tasks["0"].state == "retrying")
        most.append(2)
        assert [event.text() for event in await bench.output(3)] == ["x", "xx", "x"]
        await until(lambda: app.status().healthy)
    assert app.status().skipped == {}


@on_logs("local", "kafka")
@either_guarantee
async def test_a_record_that_is_too_large_to_repartition_changes_no_total(bench, manager, exactly_once):
    await bench.create(2)
    await send_sizes(bench, [HUGE if n == 13 else 1 for n in range(20)])
    builder, sizes = sizes_in(bench)
    texts = sizes.map(lambda key, size: (str(int(key) % 4), "x" * size)).group_by_key(**TEXT)
    texts.aggregate(int, lambda _, text, total: total + len(text), name="totals")
    async with bench.app(builder, on_failure=SKIP, exactly_once=exactly_once).running(manager) as app:
        await until(lambda: sum(total for _, total in app.store("totals").items()) >= 19)
        await at_rest(app)
        assert dict(app.store("totals").items()) == {"0": 5, "1": 4, "2": 5, "3": 5}
    assert app.status().skipped == {(bench.source, "failed"): 1}


@on_logs("local", "kafka")
@either_guarantee
async def test_the_record_that_makes_state_too_large_leaves_none(bench, manager, errors, exactly_once):
    await bench.create(1)
    await bench.send("1", "600000", "2", "600000", "4", key="k")
    await bench.send(str(HUGE), key="last")
    builder, sizes = sizes_in(bench)
    grouped = sizes.group_by_key()
    grouped.aggregate(str, lambda _, size, text: text + "x" * size, name="texts")
    grouped.count(name="counts")  # whose changelog is written first
    for _ in "the first run", "a restore from the changelogs":
        async with bench.app(builder, on_failure=SKIP, exactly_once=exactly_once).running(
            manager, errors
        ) as app:
            await at_offset(app, bench, 6)
            await at_rest(app, tasks=1)
            assert {key: len(text) for key, text in app.store("texts").items()} == {"k": 600_007}
            assert dict(app.store("counts").items()) == {"k": 4}
    assert [error.__notes__[0].split()[2] for error, _ in errors] == ["3", "5"]
    assert "the store 'texts'" in str(errors[0][0])


def final_sums(bench):
    builder, sizes = sizes_in(bench)
    sums = sizes.group_by_key().windowed_by(Windows.tumbling(1, grace=0), final=True).reduce(int.__add__)
    sums.to_stream().map(lambda window, size: (window.key, "x" * size)).to(bench.sink, **TEXT)
    return builder


async def send_to_windows(bench):
    records = [("0", 1, 0), ("1", HUGE, 1), ("2", 1, 2), ("3", 1, 1000), ("4", 1, 2000)]
    await bench.log.append(
        bench.source, {0: [EventData(str(n), key, timestamp=at) for key, n, at in records]}
    )


@on_logs("local", "kafka")
@either_guarantee
async def test_a_closing_windows_result_costs_no_record(bench, manager, exactly_once):
    for topic in bench.source, bench.sink, bench.other:
        await bench.log.create_topic(topic, 1, "until trimmed")
    await send_to_windows(bench)
    app = bench.app(final_sums(bench), on_failure=lettering(bench, retries=1), exactly_once=exactly_once)
    async with app.running(manager):
        await at_offset(app, bench, 5)
        await until(lambda: app.status().healthy)
    await bench.output(3)
    assert await keys_in(bench) == [0, 2, 3]
    assert app.status().skipped == {(bench.sink, "refused"): 1}
    (letter,) = await bench.output(1, bench.other)
    assert letter.key == b"1"
    if bench.url.startswith("kafka"):  # where it fits once it is compressed
        assert parse_dead_letter(letter).topic == bench.sink and len(letter.body) == HUGE
    else:
        assert letter.body is None and parse_dead_letter(letter) is None


async def test_by_default_a_closing_windows_result_parks_and_is_not_lost(bench, manager):
    await bench.create(1)
    await send_to_windows(bench)
    async with bench.app(final_sums(bench), on_failure=PARK).running(manager) as app:
        await parked(app)
        assert bench.sink in str(app.status().tasks["0"].error)
    assert await keys_in(bench) == []
    async with bench.app(final_sums(bench), on_failure=SKIP).running(manager) as app:
        await at_offset(app, bench, 5)
    assert await keys_in(bench) == [0, 2, 3]


async def test_state_that_a_timer_makes_too_large_costs_no_record(bench, manager):
    class Hoarder(Processor):
        def process(self, key, value):
            self.context.set_timer(key, 50)

        def on_timer(self, key, timestamp):
            self.context.store("hoard").put(key, "x" * HUGE)

    await bench.create(1)
    await bench.send("1", key="k", timestamp=1)
    await bench.send("1", key="innocent", timestamp=60)
    builder, sizes = sizes_in(bench)
    builder.add_state_store("hoard")
    sizes.transform(Hoarder, stores=["hoard"])
    async with bench.app(builder, on_failure=SKIP).running(manager) as app:
        await parked(app)
        assert "the store 'hoard'" in str(app.status().tasks["0"].error) and app.status().skipped == {}


@on_logs("kafka")
async def test_without_a_transaction_a_keys_last_result_leaves_out_the_skipped_record(bench, manager):
    await bench.create(1)
    await bench.send("1", "2", str(HUGE), "4", "5", key="k")
    builder, sizes = sizes_in(bench)
    sizes.map_values(lambda size: "x" * size).to(bench.sink, **TEXT)
    sizes.group_by_key().reduce(max).to_stream().to(bench.other)
    async with bench.app(builder, on_failure=SKIP, exactly_once=False).running(manager) as app:
        await at_offset(app, bench, 5)
    highest = [event.json() for event in await bench.events(bench.other)]
    assert highest == [1, 2, HUGE, HUGE, HUGE, 4, 5]


async def test_a_dead_letter_that_is_refused_parks_at_its_record(bench, manager, errors):
    await bench.log.create_topic(bench.source, 1)
    await bench.log.create_topic(bench.sink, 1)
    await bench.log.create_topic(bench.other, 1, "compacted")
    await bench.send("1", "{oops", "2")
    builder, sizes = sizes_in(bench)
    sizes.to(bench.sink)
    async with bench.app(builder, on_failure=lettering(bench)).running(manager, errors) as app:
        await parked(app)
        await until(lambda: errors.of(LogError))
        assert {(about.topic, about.offset) for _, about in errors} == {(bench.source, 1)}
        assert "dead letter cannot be written" in str(app.status().tasks["0"].error)
        await at_offset(app, bench, 1)
        view = GroupReader(manager, "@streams", bench.name).read()
        request_skip(manager, view, Skip(0, 0, Span(bench.source, 0, 1, 1)))
        assert [event.json() for event in await bench.output(2)] == [1, 2]


@on_logs("kafka")
@either_guarantee
async def test_a_timestamp_that_the_topic_refuses(bench, manager, admin, exactly_once):
    limit = {"message.timestamp.after.max.ms": "1000"}
    await admin.create_topics([NewTopic(bench.sink, 1, 1, topic_configs=limit)])
    await bench.log.create_topic(bench.source, 1)
    now = int(time.time() * 1000)
    events = [EventData("1", str(n), timestamp=now + 55_000 * (n == 6)) for n in range(10)]
    await bench.log.append(bench.source, {0: events})
    builder, sizes = sizes_in(bench)
    sizes.to(bench.sink)
    async with bench.app(builder, on_failure=SKIP, exactly_once=exactly_once).running(manager) as app:
        await at_offset(app, bench, 10)
    await bench.output(9)
    assert await keys_in(bench) == [n for n in range(10) if n != 6]


@pytest.mark.parametrize("policy", [SKIP, PARK])
async def test_a_transient_run_follows_the_policy_or_ends(bench, policy):
    await bench.create(1)
    await send_sizes(bench, [1, HUGE, 1])
    builder, sizes = sizes_in(bench)
    sizes.map_values(lambda size: "x" * size).to(bench.sink, **TEXT)
    app = bench.app(builder, on_failure=policy, stop_at=EventPosition.latest())
    if policy is SKIP:
        await asyncio.to_thread(app.run)
        assert await keys_in(bench) == [0, 2] and app.status().skipped == {(bench.source, "failed"): 1}
    else:
        with pytest.raises(LogError, match="send smaller events"):
            await asyncio.to_thread(app.run)


@pytest.mark.parametrize("window", ["", ".win:length(2)"])
async def test_an_epl_query_counts_a_row_that_is_too_large_and_goes_on(bench, manager, window):
    await bench.create(1)
    events = [{"n": n, "s": "x" * (100_000 if n == 2 else 1)} for n in range(5)]
    await bench.send(*map(json.dumps, events))
    columns = ", ".join(f"s AS s{n}" for n in range(11)) + ", COUNT(*) AS c" * bool(window)
    app = query_app(bench.url, bench.name, f"SELECT n, {columns} FROM A{window}", grace=0, max_delay=0)
    async with app.running(manager):
        assert [event.json()["n"] for event in await bench.output(4)] == [0, 1, 3, 4]
        await until(lambda: app.status().healthy)
    assert app.status().skipped == {(bench.sink, "refused"): 1}
    assert "send smaller events" in app.status().causes[bench.sink, "refused"]


@on_logs("kafka")
async def test_an_epl_query_counts_an_event_that_is_too_large_for_its_shard(bench, manager, admin):
    limit = {"max.message.bytes": str(2 * HUGE)}
    await admin.create_topics([NewTopic(bench.source, 1, 1, topic_configs=limit)])
    await bench.log.create_topic(bench.sink, 1)
    await bench.send(*(json.dumps({"n": n, "s": "x" * (HUGE if n == 2 else 1)}) for n in range(5)))
    text = "SELECT n, COUNT(DISTINCT s) AS d FROM A.win:length(9)"
    async with query_app(bench.url, bench.name, text, grace=0, max_delay=0).running(manager) as app:
        assert [event.json() for event in await bench.output(4)] == [{"n": n, "d": 1} for n in (0, 1, 3, 4)]
    assert [(reason, count) for (_, reason), count in app.status().skipped.items()] == [("refused", 1)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("query", "rows"),
    [
        ("STREAM big AS SELECT k, n, s, s AS again FROM texts", [[0], [1], [3]]),
        ("TABLE big AS SELECT k, SUM(n) AS n, COLLECT_LIST(s) AS s FROM texts GROUP BY k", [[4]]),
    ],
)
async def test_a_sql_query_waits_in_error_at_the_record_until_it_is_skipped(
    url, manager, monkeypatch, query, rows
):
    options = persistent.app_options
    monkeypatch.setattr(persistent, "app_options", lambda it: options(it) | {"on_failure": PARK})  # sooner
    async with inside_server(url, manager) as server:
        await server.ksql("CREATE STREAM texts (k STRING KEY, n INT, s STRING) WITH (PARTITIONS = 1);")
        values = [{"n": n, "s": "x" * size} for n, size in enumerate([1, 400_000, 700_000, 1])]
        await server.node.backend.append("TEXTS", [EventData(json.dumps(each), "k") for each in values])
        await server.ksql(f"CREATE {query};")
        (stored,) = server.node.backend.commands.state.sql_queries
        groups = GroupReader(manager, "@streams", stored.application_id)
        span = await until(
            lambda: (it := groups.read().partitions.get(0)) and it.record and it.record.parked_on
        )
        assert span == Span("TEXTS", 0, 2, 2)
        explained = (await server.ksql(f"EXPLAIN {stored.id};"))[0]["queryDescription"]
        assert explained["state"] == "ERROR" and "send smaller events" in str(explained["queryErrors"])
        request_skip(manager, groups.read(), Skip(0, 0, span))
        await server.has("SELECT n FROM big;", rows)
