"""What the comparison with Kafka Streams does not cover: quiet inputs, expiry, views, upgrades and size."""

import random
import struct
from datetime import UTC, datetime, timedelta
from operator import add

import pytest

from eventproc import ConfigurationError, EventData
from eventproc.streams import Serdes, StreamsBuilder, Windowed, Windows
from eventproc.streams.operators import window_clock
from eventproc.streams.state import timer_queue
from eventproc.streams.state.store import CacheBudget
from eventproc.testing import TopologyTestDriver
from eventproc.testing import driver as driver_module
from tests.support.streams import TEXT, at_rest

#: Each kind, the window that it makes of a record at 25 s, and the time at which that closes with no grace.
KINDS = {
    "tumbling": (lambda grace=0, **more: Windows.tumbling(10, grace=grace, **more), (20_000, 30_000), 30_000),
    "hopping": (
        lambda grace=0, **more: Windows.hopping(10, 10, grace=grace, **more),
        (20_000, 30_000),
        30_000,
    ),
    "sliding": (lambda grace=0, **more: Windows.sliding(10, grace=grace, **more), (15_000, 25_000), 25_001),
    "session": (lambda grace=0, **more: Windows.session(10, grace=grace, **more), (25_000, 25_000), 35_001),
}
every_kind = pytest.mark.parametrize(("make", "bounds", "closes"), KINDS.values(), ids=KINDS)


def grouped(builder=None):
    return (builder or StreamsBuilder()).stream("in", **TEXT).group_by_key()


def concatenating(windows, final=True, partitions=1, reducer=add):
    builder = StreamsBuilder()
    grouped(builder).windowed_by(windows, final=final).reduce(reducer, name="w").to_stream().to("out")
    return TopologyTestDriver(builder.build(), partitions)


def results(driver):
    return [(*each.key, each.value) for each in driver.read("out")]


def stored(driver):
    """All but the clock."""
    return [key for stores in driver._stores for it in stores.values() for key, _ in it.scan(b"\1", None)]


@every_kind
def test_an_idle_input_closes_a_window_at_its_time_and_leaves_no_state(make, bounds, closes):
    driver = concatenating(make(grace=30, idle_timeout=1))
    driver.send("in", "a", "k", timestamp=25_000)
    driver.advance((closes + 30_000 - 25_000 - 1) / 1000)
    assert results(driver) == []
    driver.advance(0.001)
    assert results(driver) == [("k", *bounds, "a")]
    driver.restart()
    driver.send("in", "b", "k", timestamp=25_000)
    driver.advance(1000)
    assert (results(driver), stored(driver), driver.skipped) == ([], [], {("w", "late"): 1})


def test_time_stands_still_until_the_idle_timeout_and_without_one():
    for timeout, expected in (60, [("k", 0, 10_000, "ab")]), (None, []):
        driver = concatenating(Windows.tumbling(10, idle_timeout=timeout, grace=0))
        for value in "ab":
            driver.send("in", value, "k", timestamp=9_000)
            driver.advance(59)
        assert results(driver) == []
        driver.advance(1)
        assert results(driver) == expected


def test_a_long_silence_makes_no_record_late_whose_window_was_never_open():
    driver = concatenating(Windows.tumbling(10, idle_timeout=1, grace=0), final=False)
    driver.send("in", "a", "k", timestamp=1_000)
    driver.advance(86_400)
    driver.send("in", "b", "k", timestamp=11_000)
    assert [each[-1] for each in results(driver)] == ["a", "b"]


@every_kind
def test_a_closed_window_can_be_read_for_its_retention_and_no_longer_changes(make, bounds, closes):
    driver = concatenating(make(retention=60))
    driver.send("in", "a", "k", timestamp=25_000)
    driver.send("in", "-", "other", timestamp=closes + 59_999)
    driver.send("in", "late", "k", timestamp=25_000)
    assert results(driver) == [("k", *bounds, "a")]
    assert driver.store("w").fetch("k") == [(Windowed("k", *bounds), "a")]
    driver.send("in", "-", "other", timestamp=closes + 60_000)
    assert driver.store("w").fetch("k") == []
    assert [key for key in stored(driver) if b"other" not in key] == []


def moved_to(driver, windows, final=True):
    """A driver of the same state, as after a deploy with other settings."""
    successor = concatenating(windows, final)
    ((spec, old),), ((new_spec, new),) = driver._stores[0].items(), successor._stores[0].items()
    assert spec.layout == new_spec.layout
    new.apply_restored(dict(old.scan(b"", None)), {})
    successor.restart()
    return successor


@every_kind
def test_more_grace_reopens_no_window_and_less_retention_applies_at_once(make, bounds, closes):
    driver = concatenating(make(retention=1000))
    driver.send("in", "a", "k", timestamp=25_000)
    driver.send("in", "-", "other", timestamp=50_000)
    driver = moved_to(driver, make(grace=1000, idle_timeout=5))
    driver.send("in", "b", "k", timestamp=25_000)
    assert driver.skipped == {("w", "late"): 1} and driver.store("w").fetch("k") == []
    driver.advance(5000)
    assert [each[0] for each in results(driver)] == ["other"]


@every_kind
def test_a_new_idle_timeout_closes_stored_windows_that_emit_every_update(make, bounds, closes):
    driver = concatenating(make(retention=1000), final=False)
    driver.send("in", "a", "k", timestamp=25_000)
    driver = moved_to(driver, make(retention=1000, idle_timeout=1), final=False)
    driver.advance((closes - 25_000) / 1000 + 1)
    driver.send("in", "b", "k", timestamp=bounds[0])
    assert driver.skipped == {("w", "late"): 1}
    assert driver.store("w").fetch("k") == [(Windowed("k", *bounds), "a")]
    driver.advance(2000)
    assert stored(driver) == []


@every_kind
def test_less_grace_closes_the_windows_that_were_opened_under_more(make, bounds, closes):
    driver = concatenating(make(grace=1000))
    driver.send("in", "a", "k", timestamp=25_000)
    driver = moved_to(driver, make())
    driver.send("in", "-", "other", timestamp=closes)
    assert results(driver) == [("k", *bounds, "a")]


def test_state_of_another_shape_or_serde_has_another_layout():
    def layout(windows, final=False, **serdes):
        return grouped().windowed_by(windows, final).count(name="w", **serdes)._flow.node.stores[0].layout

    layouts = [layout(make()) for make, _, _ in KINDS.values()]
    layouts += [
        layout(Windows.tumbling(11, grace=0)),
        layout(Windows.hopping(10, 5, grace=0)),
        layout(Windows.tumbling(10, grace=0), True),
    ]
    layouts += [
        layout(Windows.tumbling(10, grace=0), **{name: Serdes.json}) for name in ("key_serde", "value_serde")
    ]
    assert len(set(layouts)) == len(layouts)


@pytest.mark.parametrize(
    "windows", [Windows.tumbling(1, retention=99, grace=0), Windows.session(1, retention=99, grace=0)]
)
def test_a_view_finds_a_keys_windows_by_their_start_in_any_partition(windows):
    driver, keys = concatenating(windows, partitions=3), ["a", "ab", "b", "c", ""]
    for second in range(0, 20, 5):
        for key in keys:
            driver.send("in", f"{key}{second}", key, timestamp=second * 1000)
    view = driver.store("w")
    for key in keys:
        assert [value for _, value in view.fetch(key)] == [f"{key}{second}" for second in range(0, 20, 5)]
    assert [value for _, value in view.fetch("a", 5_000, datetime.fromtimestamp(10, UTC))] == ["a5", "a10"]
    assert [value for _, value in view.fetch("a", 5_001)] == ["a10", "a15"]
    assert view.fetch("a", end=4_999) == view.fetch("a")[:1] and view.fetch("nobody") == []
    assert sorted(view.items()) == sorted(each for key in keys for each in view.fetch(key))


def test_each_partition_has_its_own_event_time():
    driver = concatenating(Windows.tumbling(10, grace=0), partitions=2)
    for key, partition, second in ("a", 0, 1), ("b", 1, 100), ("a", 0, 2), ("b", 1, 3), ("a", 0, 10):
        driver.send("in", str(second), key, timestamp=second * 1000, partition_id=partition)
    assert results(driver) == [("a", 0, 10_000, "12")] and driver.skipped == {("w", "late"): 1}


@every_kind
def test_nulls_are_counted_and_do_not_move_time(make, bounds, closes):
    driver = concatenating(make())
    for key, value, second in ("k", "a", 25), (None, "b", 99), ("k", None, 99):
        driver.send("in", value, key, timestamp=second * 1000)
    assert results(driver) == [] and driver.skipped == {("w", "null key"): 1, ("w", "null value"): 1}


@pytest.mark.parametrize("windows", [Windows.hopping(10, 5, grace=0), Windows.sliding(10, grace=0)])
def test_a_record_that_misses_some_of_its_windows_is_counted_apart(windows):
    driver = concatenating(windows, final=False)
    for key, second in ("k", 26), ("k", 24), ("k", 1):
        driver.send("in", "x", key, timestamp=second * 1000)
    assert driver.skipped == {("w", "partly late"): 1, ("w", "late"): 1}


def test_a_record_that_no_sliding_window_takes_is_late():
    driver = concatenating(Windows.sliding(10, grace=0), final=False)
    driver.send("in", "a", "k", timestamp=26_000)
    driver.send("in", "b", "other", timestamp=25_000)
    assert len(results(driver)) == 1 and driver.skipped == {("w", "late"): 1}


@every_kind
@pytest.mark.parametrize("final", [False, True])
def test_an_aggregate_of_none_is_a_deletion_and_the_next_record_starts_anew(make, bounds, closes, final):
    driver = concatenating(make(idle_timeout=1), final, reducer=lambda total, value: None)
    for key, value in "ka", "kb", "kc", "ja", "jb":
        driver.send("in", value, key, timestamp=25_000)
    assert list(driver.store("w").items()) == [(Windowed("k", *bounds), "c")]
    driver.advance(100)
    assert [each[-1] for each in results(driver)] == (["c"] if final else ["a", None, "c", "a", None])


@pytest.mark.parametrize("size", [0, 1, 7])
def test_with_enough_grace_sliding_windows_hold_just_their_records(size):
    times = random.Random(size).choices(range(60), k=50)
    driver = concatenating(Windows.sliding(size / 1000, grace=1, idle_timeout=1))
    for number, time in enumerate(times):
        driver.send("in", f"{number},", "k", timestamp=time)
    driver.advance(10)
    starts = sorted({max(0, time - size) for time in times} | {time + 1 for time in times})
    held = {at: "".join(f"{n}," for n, time in enumerate(times) if at <= time <= at + size) for at in starts}
    assert results(driver) == [("k", at, at + size, text) for at, text in held.items() if text]


def burst(driver, keys, timestamp):
    """In one commit, which the driver does not wait to work off."""
    (engine,) = driver._engines
    for key in keys:
        driver._append("in", EventData(b"x", key, timestamp=timestamp))
    engine.inputs[0].events += [event for event in driver._queue if event.topic == "in"]
    driver._queue.clear()
    driver._commit(engine, engine.run(driver_module._NoDeadline()))


@every_kind
def test_more_keys_than_memory_holds_close_in_slices_and_each_once(monkeypatch, make, bounds, closes):
    monkeypatch.setattr(timer_queue, "_PAGE", 50)
    monkeypatch.setattr(window_clock, "_MAX_AT_ONCE", 100)
    monkeypatch.setattr(driver_module, "CacheBudget", lambda: CacheBudget(20_000))
    driver, keys = concatenating(make(idle_timeout=1)), [f"{n:04}" for n in range(1000)]
    for part in range(20):
        burst(driver, keys[part % 10 :: 10], 25_000)
    (store,) = driver._stores[0].values()
    assert len(store._cache) < 500
    burst(driver, ["next"], closes)
    early = results(driver)
    assert len(early) == 100
    driver.restart()
    driver.advance(0)
    assert early + results(driver) == [(key, *bounds, "xx") for key in keys]
    driver.advance(100)
    assert stored(driver) == []


def test_a_session_that_waits_to_be_closed_takes_no_more_records(monkeypatch):
    monkeypatch.setattr(window_clock, "_MAX_AT_ONCE", 1)
    driver = concatenating(Windows.session(10, retention=99, grace=0))
    burst(driver, "abcd", 25_000)
    burst(driver, "a", 35_001)
    burst(driver, "d", 25_001)
    driver.advance(0)
    assert sorted(results(driver)) == [(key, 25_000, 25_000, "x") for key in "abcd"]
    assert [window.end for window, _ in driver.store("w").fetch("d")] == [25_000, 25_001]


def test_a_window_whose_result_fails_downstream_is_not_lost():
    builder, faults = StreamsBuilder(), [ZeroDivisionError()]

    def flaky(key, value):
        if faults:
            raise faults.pop()

    grouped(builder).windowed_by(Windows.tumbling(10, grace=0), final=True).count().to_stream().peek(
        flaky
    ).to("out")
    driver = TopologyTestDriver(builder.build())
    driver.send("in", "a", "k", timestamp=0)
    with pytest.raises(ZeroDivisionError):
        driver.send("in", "b", "k", timestamp=10_000)
    driver.send("in", "b", "k", timestamp=10_000)
    assert results(driver) == [("k", 0, 10_000, 1)]


def test_keys_are_written_as_java_does_or_as_json_where_their_serde_is_unknown():
    builder = StreamsBuilder()
    stream = builder.stream("in", **TEXT)
    for topic, by, windows in (
        ("time", stream.group_by_key(), Windows.tumbling(timedelta(seconds=10))),
        ("session", stream.group_by_key(), Windows.session(10, grace=0)),
        ("unknown", stream.group_by(lambda key, value: (key, 1)), Windows.tumbling(10, grace=0)),
    ):
        by.windowed_by(windows).count().to_stream().to(topic)
    driver = TopologyTestDriver(builder.build(), 2)
    driver.send("in", "a", "k", timestamp=25_000)
    assert [
        driver.read(topic, key_serde=Serdes.bytes)[0].key for topic in ("time", "session", "unknown")
    ] == [
        b"k" + struct.pack(">q", 20_000),
        b"k" + struct.pack(">qq", 25_000, 25_000),
        b'[["k",1],20000,30000]',
    ]


@pytest.mark.parametrize(
    ("misuse", "words"),
    [
        (lambda: Windows.tumbling(0), "size must be above 0"),
        (lambda: Windows.tumbling("1m"), "number of seconds or a timedelta"),
        (lambda: Windows.tumbling(0.0015), "whole milliseconds"),
        (lambda: Windows.tumbling(1e-9), "whole milliseconds"),
        (lambda: Windows.tumbling(1, retention=1e15), "retention is over 1000 years"),
        (lambda: Windows.session(1, grace=-1), "grace must be 0 or more"),
        (lambda: Windows.sliding(1, idle_timeout=0), "idle_timeout must be above 0"),
        (lambda: Windows.hopping(1, 2), "would leave gaps"),
        (lambda: Windows.hopping(86_400, 1), "86,400 windows"),
        (lambda: grouped().windowed_by(60), "such as Windows.tumbling"),
        (lambda: grouped().windowed_by(Windows.session(1)).aggregate(list, add), "pass merger"),
        (lambda: grouped().windowed_by(Windows.sliding(1)).aggregate(list, add, add), "leave out the merger"),
        (lambda: grouped().windowed_by(Windows.tumbling(1)).reduce(None), "takes a function"),
        (lambda: grouped().windowed_by(Windows.tumbling(1)).count().group_by(add), "go on from to_stream"),
    ],
)
def test_a_mistake_is_named_as_the_topology_is_built(misuse, words):
    with pytest.raises(ConfigurationError, match=words):
        misuse()


async def test_an_open_window_survives_a_restart_on_a_log_and_closes_when_idle(bench, manager, errors):
    await bench.create()
    for timeout in None, 0.05:
        builder, windows = StreamsBuilder(), Windows.tumbling(10, idle_timeout=timeout, grace=0)
        counts = builder.stream(bench.source, **TEXT).group_by_key().windowed_by(windows, final=True).count()
        counts.to_stream().to(bench.sink, value_serde=Serdes.json)
        await bench.send("a", "b", key="k", timestamp=9_990)
        async with (app := bench.app(builder, exactly_once=True)).running(manager, errors):
            await (bench.output(1) if timeout else at_rest(app))
    assert [event.body for event in await bench.events()] == [b"4"] and errors == []


@pytest.mark.parametrize("kind", KINDS)
def test_the_default_grace_is_two_minutes(kind):
    _, bounds, closes = KINDS[kind]
    driver = concatenating(getattr(Windows, kind)(*[10] * (1 + (kind == "hopping"))))
    for value, key, at in ("a", "k", 25_000), ("-", "other", closes + 119_999), ("b", "k", 25_000):
        driver.send("in", value, key, timestamp=at)
    assert results(driver) == []
    driver.send("in", "-", "other", timestamp=closes + 120_000)
    assert results(driver) == [("k", *bounds, "ab")] and not driver.skipped
