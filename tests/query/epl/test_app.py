"""A query over a log gives what it gives in process, whatever the workers do."""

import asyncio
import json
import time
from contextlib import AsyncExitStack

import pytest
from aiokafka.admin import NewPartitions

from eventproc import ConfigurationError, EventData, EventPosition, TopicNotFoundError
from eventproc.query import Aggregate, QueryApp, QueryEngine, QueryError, QueryLimitError
from eventproc.query.epl.runtime import journal
from tests.conftest import extra, on_logs
from tests.support.helpers import until
from tests.support.query_apps import (
    BY_EVENTS,
    PARTITIONS,
    QUERIES,
    answer,
    closing,
    query_app,
    random_events,
    reads_b,
    send_events,
    written,
)
from tests.support.streams import at_rest

COUNT = "SELECT k, COUNT(*) AS c FROM A GROUP BY k"


def app_of(bench, text, **options):
    return query_app(bench.url, bench.name, text, **options)


def now():
    return int(time.time() * 1000)


def rows(events):
    return [each.json() for each in events]


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("label", QUERIES)
async def test_any_number_of_workers_give_the_engines_answer(bench, manager, label, workers):
    await bench.create(PARTITIONS)
    events = random_events(600, now())
    events += closing(events)
    wanted, apps = answer(QUERIES[label], events), []
    async with AsyncExitStack() as stack:
        for _ in range(workers):
            apps.append(
                await stack.enter_async_context(app_of(bench, QUERIES[label], **BY_EVENTS).running(manager))
            )
        await until(lambda: all(len(app.status().tasks) == PARTITIONS // workers for app in apps))
        await send_events(bench, events)
        assert await written(bench, len(wanted)) == wanted and len(wanted) > 20
        await until(lambda: sum(app.status().rows_out for app in apps) == len(wanted))
        spreads = apps[0].explain().startswith("runs on all workers")
        assert sum(bool(app.status().rows_out) for app in apps) == (workers if spreads else 1)
        assert spreads == (label in ("filter", "batches", "sliding", "join"))


@pytest.mark.parametrize("snapshots", [True, False])
@pytest.mark.parametrize("label", list(QUERIES)[1:])
async def test_restarts_change_nothing(bench, manager, monkeypatch, tmp_path, label, snapshots):
    if snapshots:
        monkeypatch.setattr(journal, "_MIN_BETWEEN", 0)
        monkeypatch.setattr(journal, "_CHUNK", 200)
    await bench.create(PARTITIONS)
    events = random_events(400, now())
    events += closing(events)
    wanted, seen = answer(QUERIES[label], events), 0
    for start in range(0, len(events), 110):
        app = app_of(bench, QUERIES[label], state_dir=tmp_path if start % 220 else None, **BY_EVENTS)
        async with app.running(manager):
            await send_events(bench, some := events[start : start + 110])
            mine = sum(target == "A" or reads_b(QUERIES[label]) for _, target, _, _ in some)
            await until(lambda app=app, mine=mine: app.status().events_in == mine)
            await at_rest(app, tasks=PARTITIONS)
            if start + 110 > len(events):
                assert await written(bench, len(wanted)) == wanted
        seen += app.status().rows_out
    assert seen == len(wanted)


@on_logs(extra("local"), "kafka")
@pytest.mark.parametrize("label", ["batches", "pattern"])
async def test_a_replay_of_the_past_gives_the_same_answer(bench, manager, label):
    await bench.create(PARTITIONS)
    await send_events(bench, events := random_events(2000, now() - 3_600_000))
    wanted = answer(QUERIES[label], events + closing(events))
    async with app_of(bench, QUERIES[label], idle_timeout=0.1).running(manager) as app:
        assert await written(bench, len(wanted)) == wanted
        assert app.status().delayed == 0


@on_logs()
async def test_a_batch_ends_by_the_clock_though_partitions_are_quiet(bench, manager):
    await bench.create(PARTITIONS)
    text = "SELECT COUNT(*) AS c FROM A.win:time_batch(200 msec)"
    async with app_of(bench, text, max_delay=0.1, idle_timeout=0.1).running(manager):
        await bench.send("{}", partition=1)
        found = await bench.output(2)
    assert rows(found) == [{"c": 1}, {"c": 0}] and found[0].timestamp % 200 == 0


@on_logs("kafka")
async def test_partitions_that_are_added_are_read(bench, manager, admin, errors):
    await bench.create(1)
    async with app_of(bench, COUNT, max_delay=0.2).running(manager, errors) as app:
        await bench.send('{"k": "a"}')
        await bench.output(1)
        await admin.create_partitions({bench.source: NewPartitions(3)})
        await until(lambda: len(app.status().tasks) == 3)
        await bench.send('{"k": "a"}', partition=2)
        assert rows(await bench.output(2)) == [{"k": "a", "c": 1}, {"k": "a", "c": 2}]
    assert errors == []


async def test_time_never_goes_back_within_a_partition(bench, manager):
    await bench.create(1)
    stamps = [now() - 5000, now() - 9000, now() - 4000]
    await bench.log.append(bench.source, {0: [EventData("{}", timestamp=each) for each in stamps]})
    async with app_of(bench, "SELECT CURRENT_TIMESTAMP() AS t FROM A").running(manager):
        assert [row["t"] for row in rows(await bench.output(3))] == [stamps[0], stamps[0], stamps[2]]


async def test_a_timestamp_far_in_the_future_does_not_stop_time(bench, manager):
    await bench.create(1)
    stamps = [1000, now() + 3_600_000, 2000]
    await bench.log.append(bench.source, {0: [EventData("{}", timestamp=each) for each in stamps]})
    async with app_of(bench, "SELECT CURRENT_TIMESTAMP() AS t FROM A").running(manager) as app:
        assert [row["t"] for row in rows(await bench.output(3))] == [1000, 1000, 2000]
        assert list(app.status().causes) == [(bench.source, "stamped ahead")]


async def test_an_event_that_time_has_passed_still_counts(bench, manager):
    await bench.create()
    async with app_of(bench, "SELECT COUNT(*) AS c FROM A", max_delay=0).running(manager) as app:
        await bench.send("{}", partition=0)
        await bench.output(1)
        await bench.send("{}", partition=1, timestamp=now() - 60_000)
        assert rows(await bench.output(2)) == [{"c": 1}, {"c": 2}]
        await until(lambda: app.status().delayed == 1)


async def test_a_query_that_keeps_nothing_keeps_keys_and_makes_no_topics(bench, manager):
    await bench.create()
    await bench.send('{"v": 1}', key="ann", timestamp=7)
    async with app_of(bench, "SELECT v / 0 AS x FROM A", exactly_once=False).running(manager):
        (event,) = await bench.output(1)
    assert (event.key, event.timestamp, event.json()) == (b"ann", 7, {"x": "Infinity"})
    with pytest.raises(TopicNotFoundError):
        await bench.log.describe(f"{bench.name}-events-repartition")


@pytest.mark.parametrize("text", ["SELECT k FROM A", COUNT])
async def test_what_cannot_be_used_is_counted_and_stops_nothing(bench, manager, text):
    await bench.create(1)
    deep = '{"k": ' + "[" * 100_000 + "]" * 100_000 + "}"
    await bench.send(
        '{"k": "a"}', "not JSON", b"\xff", None, "[1]", deep, '{"K": 1}', '{"k": []}', '{"k": "b"}'
    )
    async with app_of(bench, text).running(manager) as app:
        assert [row["k"] for row in rows(await bench.output(2))] == ["a", "b"]
        await until(lambda: app.status().rows_out == 2)
    status = app.status()
    assert status.events_in == 9
    assert status.skipped == {
        (bench.source, "not a JSON object"): 5,
        ("k", "missing field"): 1,
        ("k", "wrong type"): 1,
    }
    assert "an array, and not a string" in status.causes["k", "wrong type"]


async def test_workers_and_engines_share_the_catalog(bench, manager):
    await bench.create(1)
    await bench.send('{"k": 5, "extra": true}', '{"k": "6"}', "{}")
    async with app_of(bench, "SELECT k FROM A", fields={"A": {"k": "string"}}).running(manager):
        assert rows(await bench.output(3)) == [{"k": "5"}, {"k": "6"}, {"k": None}]
    engine = QueryEngine(partition_manager=manager)
    engine.open_target("A")
    assert engine.fields("A") == {"k": "string", "extra": "boolean"}
    with pytest.raises(QueryError, match="k is declared as a string"):
        await app_of(bench, "SELECT k + 1 FROM A").start(manager)


async def test_a_declaration_made_elsewhere_does_not_split_groups(bench, manager):
    await bench.create(1)
    for count in 1, 3:
        async with app_of(bench, COUNT, max_delay=0).running(manager):
            await bench.send('{"k": 7}')
            await bench.output(count)
            QueryEngine(partition_manager=manager).open_target("A", {"k": "string"})
            await bench.send(json.dumps({"k": 7, f"new{count}": 1}))
            found = await bench.output(count + 1)
    assert rows(found) == [{"k": 7, "c": n} for n in (1, 2, 3, 4)]


async def test_a_huge_integer_stops_nothing(bench, manager):
    await bench.create(1)
    await bench.send(f'{{"v": 1{"0" * 3000}}}')
    async with app_of(bench, "SELECT v * v AS x FROM A").running(manager):
        assert (await bench.output(1))[0].text() == f'{{"x":1{"0" * 6000}}}'


async def test_a_run_with_no_manager_ends_at_a_limit(bench):
    await bench.create(1)
    await bench.send(*(json.dumps({"k": n}) for n in range(50)))
    await (app := app_of(bench, COUNT, max_state=10)).start()
    with pytest.raises(QueryLimitError):
        await asyncio.wait_for(app.wait(), 30)


async def test_a_users_aggregate_survives_a_restart(bench, manager, monkeypatch):
    monkeypatch.setattr(journal, "_MIN_BETWEEN", 0)
    await bench.create(1)
    functions = {"seen": Aggregate(set, lambda seen, value: seen | {value}, sorted), "up": str.upper}
    for count, word in enumerate("ba", 1):
        async with app_of(bench, "SELECT seen(up(k)) AS s FROM A", functions=functions, max_delay=0).running(
            manager
        ):
            await bench.send(json.dumps({"k": word}))
            found = await bench.output(count)
    assert rows(found) == [{"s": ["B"]}, {"s": ["A", "B"]}]


async def test_at_its_limit_a_query_waits_and_loses_nothing(bench, manager, errors):
    await bench.create(1)
    await bench.send(*(json.dumps({"k": n}) for n in range(50)))
    async with app_of(bench, COUNT, max_state=10).running(manager, errors) as app:
        await until(lambda: errors.of(QueryLimitError))
        await until(lambda: "raise max_state" in str(app.status().tasks["0"].error))
        assert not app.status().healthy
    async with app_of(bench, COUNT).running(manager):
        assert rows(await bench.output(50)) == [{"k": n, "c": 1} for n in range(50)]


async def test_another_query_is_refused_the_state(bench, manager):
    await bench.create(1)
    async with app_of(bench, COUNT).running(manager):
        pass
    async with app_of(bench, "select k,\n COUNT(*) as c from A group by k -- laid out anew").running(manager):
        pass
    for text in COUNT.replace("*", "v"), "SELECT k FROM A":
        with pytest.raises(ConfigurationError, match="holds the state of another query"):
            await app_of(bench, text).start(manager)
    await (app := app_of(bench, "SELECT k FROM A")).delete(manager)
    async with app.running(manager):
        assert app.status().alive
    with pytest.raises(ConfigurationError, match="another query"):
        await app_of(bench, COUNT).start(manager)


@pytest.mark.parametrize("label", QUERIES)
async def test_a_run_with_no_manager_gives_the_same_answer_and_ends(bench, label):
    await bench.create(PARTITIONS)
    events = random_events(300, 1000)
    await send_events(bench, events := events + closing(events))
    async with app_of(bench, QUERIES[label], stop_at=EventPosition.latest()).running() as app:
        await asyncio.wait_for(app.wait(), 30)
    assert await written(bench, 0) == answer(QUERIES[label], events)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output_topic": "A"}, "being read"),
        ({"exactly_once": False}, "keeps state"),
        ({"on_failure": None}, "no on_failure"),
        ({"topics": {"a": "t"}}, "not a target"),
        ({"fields": {"A": {"k": "text"}}}, "unknown type"),
        ({"fields": {"A": {"v": "string"}}, "text": "SELECT SUM(v) FROM A"}, "declared as a string"),
        ({"functions": {"sum": sum}}, "built in"),
        ({"max_delay": -1}, "max_delay"),
    ],
)
def test_wrong_settings_are_refused_at_once(options, message):
    with pytest.raises(ConfigurationError, match=message):
        given = {"text": COUNT, "output_topic": "out"} | options
        QueryApp(connection_string="memory://log", application_id="app", **given)


async def test_a_mistyped_topic_does_not_get_into_the_catalog(bench, manager):
    await bench.create(1)
    with pytest.raises(TopicNotFoundError, match="nowhere"):
        await QueryApp(COUNT, bench.url, bench.name, bench.sink, topics={"A": "nowhere"}).start(manager)
    async with app_of(bench, COUNT).running(manager) as app:
        assert app.status().alive
