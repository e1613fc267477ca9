"""Foreign-key joins in the test driver. Those on a log are in runtime/test_foreign_joins.py."""

import math
import random
from operator import itemgetter

import pytest

from eventproc import ConfigurationError
from eventproc.model.events import make_event
from eventproc.streams import Serdes, StreamsBuilder, Windows
from eventproc.streams.engine import stage
from eventproc.testing import TopologyTestDriver
from tests.support.foreign_joins import JSON, SHAPES, model, tables_in, to, topology, updates


def both(order, customer):
    return [order["to"], customer]


def tables():
    builder = StreamsBuilder()
    return builder, builder.table("left", **JSON), builder.table("right", **JSON)


def driver_of(kind="join", partitions=1, joiner=both, **options):
    builder, left, right = tables()
    getattr(left, kind)(right, joiner, **{"foreign_key": to} | options).to_stream().to("out", **JSON)
    return TopologyTestDriver(builder.build(), partitions)


def read(driver):
    return [record[:3] for record in driver.read("out")]


def entries(driver, suffix):
    stores = (it for task in driver._stores for it in task.items())
    named = (store for spec, store in stores if driver._plan.store_names[spec].endswith(suffix))
    return sum(1 for store in named for _ in store.scan(b"\1", None))


@pytest.mark.parametrize("kind", ["join", "left_join"])
def test_a_result_follows_both_of_its_rows(kind):
    driver = driver_of(kind, {"left": 3, "right": 2})
    steps = [
        ("left", "o", {"to": "a"}, [], [["a", None]]),
        ("right", "a", "Ann", [["a", "Ann"]], [["a", "Ann"]]),
        ("right", "b", "Bob", [], []),
        ("left", "o", {"to": "b"}, [["b", "Bob"]], [["b", "Bob"]]),
        ("right", "a", "Anne", [], []),
        ("left", "o", {"to": None}, [None], [[None, None]]),
        ("right", "b", "Rob", [], []),
        ("left", "o", {"to": "b"}, [["b", "Rob"]], [["b", "Rob"]]),
        ("right", "b", None, [None], [["b", None]]),
        ("right", "b", None, [], []),
        ("right", "b", "Bo", [["b", "Bo"]], [["b", "Bo"]]),
        ("left", "o", None, [None], [None]),
        ("right", "b", "Robert", [], []),
    ]
    for at, (topic, key, row, *wanted) in enumerate(steps):
        driver.send(topic, row, key, timestamp=at)
        assert read(driver) == [("o", each, at) for each in wanted[kind == "left_join"]], at


def test_a_result_has_the_later_of_its_rows_timestamps():
    driver = driver_of()
    driver.send("right", "Ann", "a", timestamp=50)
    driver.send("left", {"to": "a"}, "early", timestamp=10)
    driver.send("left", {"to": "a"}, "late", timestamp=90)
    driver.send("right", "Anne", "a", timestamp=60)
    assert [(key, at) for key, _, at in read(driver)] == [
        ("early", 50),
        ("late", 90),
        ("early", 60),
        ("late", 90),
    ]


@pytest.mark.parametrize("seed", [12, *(pytest.param(n, marks=pytest.mark.extra) for n in range(12))])
def test_random_updates_end_as_in_the_model(seed):
    """Up to 40 updates are sent before any repartition is read, so replies overtake each other."""
    rng, sent, found = random.Random(seed), [], []
    counts = {"left": rng.randint(1, 4), "right": rng.randint(1, 4)}
    driver = TopologyTestDriver(topology("left", "right", "out", SHAPES).build(), counts)
    merge = driver._merge
    for round_ in range(4):
        driver._merge = lambda: False
        for side, key, row, at in updates(rng, rng.randint(1, 40), round_ * 4):
            driver.send(side, row, key, timestamp=at)
            sent.append((side, key, row))
        driver._merge = merge
        driver.clock.advance_to(driver.clock.now_ms() + rng.choice([100, 100_000]))
        driver.restart()
        found += [record[:2] for record in driver.read("out")]
        assert tables_in(found, SHAPES) == model(sent)


def test_a_right_row_with_many_left_rows_is_committed_in_parts_and_resumed(monkeypatch):
    driver = driver_of()
    for n in range(100):
        driver.send("left", {"to": "a"}, f"o{n}")
    monkeypatch.setattr(stage, "_MAX_OUTPUT", 300)
    commit, sizes = driver._commit, []

    def commit_and_restart(engine, failure):
        """As in an app, a new engine gets the record that the former had not finished."""
        sizes.append(engine.context.outbox_bytes)
        commit(engine, failure)
        for each in engine.stages:
            if source := each.held:
                engine.__dict__.update(driver._new_engine(0).__dict__)
                (again,) = (it for it in engine.inputs if it.topic == source.topic)
                again.events, again.orders = source.events, source.orders
                commit_and_restart(engine, engine.run(Endless))

    driver._commit = commit_and_restart
    for row in "Ann", None:
        driver.send("right", row, "a")
        assert sorted(record[:2] for record in read(driver)) == sorted(
            (f"o{n}", row and ["a", row]) for n in range(100)
        )
    assert sum(300 < size < 350 for size in sizes) > 10


def test_a_deletion_is_resumed_though_another_right_row_comes_first_after_a_restart(monkeypatch):
    driver = driver_of()
    driver.send("right", "Ann", "a")
    for n in range(100):
        driver.send("left", {"to": "a"}, f"o{n}")
    assert len(read(driver)) == 100
    monkeypatch.setattr(stage, "_MAX_OUTPUT", 300)
    commit = driver._commit

    def commit_and_overtake(engine, failure):
        """A sender that was idle may have written an earlier record meanwhile."""
        commit(engine, failure)
        for source in filter(None, [each.held for each in engine.stages]):
            driver._commit = commit
            monkeypatch.undo()
            engine.__dict__.update(driver._new_engine(0).__dict__)
            (again,) = (it for it in engine.inputs if it.topic == source.topic)
            (held,) = source.events
            other = make_event(b'"Bob"', b"b", held.offset + 1, held.timestamp, (), held._origin)
            again.events, again.orders = [other, held], dict.fromkeys([held.offset, other.offset], 0)
            commit(engine, engine.run(Endless))

    driver._commit = commit_and_overtake
    driver.send("right", None, "a")
    assert driver._commit == commit
    assert sorted(record[:2] for record in read(driver)) == sorted((f"o{n}", None) for n in range(100))


class Endless:
    until, now = math.inf, staticmethod(lambda: 0)


def test_deleted_rows_leave_no_state():
    driver = driver_of(partitions=3)
    for row in {"to": "a"}, {"to": "b"}, {"to": None}, {"to": "a"}, None:
        for key in "opq":
            driver.send("left", row, key)
        driver.send("right", row, "a")
    assert [entries(driver, it) for it in ("-keys", "-left", "-right")] == [0, 0, 0]
    (name,) = (it for spec, it in driver._plan.store_names.items() if spec.kind == "foreign-join")
    assert entries(driver, name) == 6
    for engine in driver._engines:  # until the log confirms that the senders are idle, a reply may still come
        for each in engine.inputs:
            each.idle_until = 0
    driver.clock.advance_to(driver.clock.now_ms() + 100_000)
    assert entries(driver, name) == 6
    driver.restart()
    driver.clock.advance_to(driver.clock.now_ms() + 100_000)
    assert entries(driver, name) == 0


def test_a_stream_meets_the_result_as_it_was_at_its_time():
    builder, left, right = tables()
    result = left.join(right, both, foreign_key=to)
    builder.stream("looks", **JSON).left_join(result, lambda _, row: row or "none").to("out", **JSON)
    driver = TopologyTestDriver(builder.build(), {"left": 2, "right": 3, "looks": 4})
    driver.send("left", {"to": "a"}, "o", timestamp=10)
    driver.send("right", "Ann", "a", timestamp=20)
    driver.send("right", "Bob", "b", timestamp=20)
    driver.send("left", {"to": "b"}, "o", timestamp=30)
    driver.send("right", None, "b", timestamp=40)
    for at in 45, 35, 25, 15:
        driver.send("looks", "?", "o", timestamp=at)
    assert [row for _, row, _ in read(driver)] == ["none", ["b", "Bob"], ["a", "Ann"], "none"]


def test_the_function_may_take_the_key_and_a_named_result_can_be_read():
    driver = driver_of(joiner="{} {}".format, foreign_key=lambda key, _: key[0], name="result", partitions=3)
    driver.send("right", "Ann", "a")
    driver.send("left", "tea", "a1")
    assert driver.store("result").get("a1") == "tea Ann"


def test_functions_that_change_their_arguments_change_no_stored_row():
    driver = driver_of(
        joiner=lambda order, names: [order.pop("to"), names.pop()], foreign_key=lambda order: order.pop("to")
    )
    for key in "op":
        driver.send("left", {"to": "a"}, key)
    driver.send("right", ["x", "y"], "a")
    assert [row for _, row, _ in read(driver)] == [["a", "y"]] * 2


def test_keys_of_other_types_match_whatever_the_order_of_their_fields():
    builder = StreamsBuilder()
    left = builder.table("left", key_serde=Serdes.long, value_serde=Serdes.json)
    right = builder.table("right", key_serde=Serdes.json, value_serde=Serdes.text)
    left.join(right, lambda _, name: name, foreign_key=to).to_stream().to("out", value_serde=Serdes.text)
    driver = TopologyTestDriver(builder.build(), 5)
    driver.send("right", "Ann", b'{"b": 2, "a": 1}')
    driver.send("left", {"to": {"a": 1, "b": 2}}, 7)
    assert read(driver) == [(7, "Ann", 0)]


def test_two_unnamed_joins_of_the_same_tables_keep_their_state_apart():
    builder, left, right = tables()
    for find in lambda row: row["buyer"], lambda row: row["seller"], itemgetter("agent"):
        left.join(right, lambda _, name: name, foreign_key=find).to_stream().to("out", **JSON)
    driver = TopologyTestDriver(builder.build())
    driver.send("left", {"buyer": "a", "seller": "b", "agent": "c"}, "o")
    for key in "abc":
        driver.send("right", key.upper(), key)
    assert [row for _, row, _ in read(driver)] == ["A", "B", "C"]


def test_mistakes_are_refused_with_their_cause():
    builder, left, right = tables()
    windowed = builder.stream("clicks").group_by_key().windowed_by(Windows.tumbling(1)).count()
    for one, other, find, message in [
        (left, right, "to", "foreign_key takes a function"),
        (left, right, lambda: 1, r"\(value\), calls its function with \(key, value\)"),
        (left, windowed, to, "a windowed table cannot be joined"),
        (windowed, right, to, "a windowed table cannot be joined"),
    ]:
        with pytest.raises(ConfigurationError, match=message):
            one.join(other, both, foreign_key=find)
    with pytest.raises(Exception, match="a key in step 'foreign_key', of type int, as text"):
        driver_of().send("left", {"to": 7}, "o")
