"""A function that changes its argument in place affects nothing else, and state comes back as it went in."""

import json
from collections import defaultdict
from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest

from eventproc.streams import JoinWindow, Processor, SerdeError, Serdes, StreamsBuilder, Topology, Windows
from eventproc.testing import TopologyTestDriver

JSON = {"key_serde": Serdes.json, "value_serde": Serdes.json}
KEY, PAYMENT = {"ids": [1]}, {"card": {"number": "4111"}}
WINDOWS = {
    "tumbling": Windows.tumbling(10),
    "hopping": Windows.hopping(10, 5),
    "sliding": Windows.sliding(10),
    "session": Windows.session(10),
}


def spoil(*parts):
    """Empty whatever can be changed, from the inside out."""
    for part in parts:
        if isinstance(part, dict | list | tuple):
            spoil(*(part.values() if isinstance(part, dict) else part))
        if isinstance(part, dict | list):
            part.clear()
    return True


def noting(seen):
    """Return a function that notes its arguments, and then spoils them."""
    return lambda *parts: seen.append(json.loads(json.dumps(parts))) or spoil(*parts)


def run(builder, *times, topics=("in",)):
    driver = TopologyTestDriver(builder.build())
    for at in times:
        for topic in topics:
            driver.send(topic, PAYMENT, KEY, timestamp=at)
    return driver


class Spoiler(Processor):
    def process(self, key, value):
        spoil(key, value)


class Twice(Processor):
    def process(self, key, value):
        self.context.forward(key, value)
        self.context.forward(key, value)


SPOILERS = {
    "filter": lambda it: it.filter(spoil),
    "map": lambda it: it.map(lambda *pair: (spoil(*pair), 1)),
    "map_values": lambda it: it.map_values(spoil),
    "flat_map": lambda it: it.flat_map(lambda *pair: [(spoil(*pair), 1)]),
    "select_key": lambda it: it.select_key(spoil),
    "branch": lambda it: it.branch(spoil),
    "merge": lambda it: it.merge(it).foreach(spoil),
    "transform": lambda it: it.transform(Spoiler),
    "serde": lambda it: it.to("other", value_serde=(lambda value: b"x" * spoil(value), bytes)),
    "table": lambda it: it.to_table().filter(spoil),
    "regroup": lambda it: it.to_table().group_by(lambda *pair: (spoil(*pair), 1)).count(),
    "reduce": lambda it: it.group_by_key().reduce(spoil).to_stream().foreach(spoil),
    "aggregate": lambda it: it.group_by_key().aggregate(list, spoil),
    "window": lambda it: it.group_by_key().windowed_by(Windows.tumbling(1)).aggregate(list, spoil),
    "join": lambda it: it.join(it, spoil, window=JoinWindow(1)),
    "lookup": lambda it: it.left_join(it.to_table(), spoil),
}


@pytest.mark.parametrize("kind", SPOILERS)
def test_other_branches_get_the_record_as_it_came(kind):
    builder, seen = StreamsBuilder(), []
    stream = builder.stream("in", **JSON)
    stream.foreach(noting(seen))
    SPOILERS[kind](stream)
    stream.to("out")
    stream.foreach(noting(seen))
    driver = run(builder, 1, 2)
    assert seen == [[KEY, PAYMENT]] * 4
    assert [each[:2] for each in driver.read("out")] == [(KEY, PAYMENT)] * 2


def test_a_linear_chain_makes_no_copies_and_nor_does_a_branch_that_only_writes():
    builder, seen = StreamsBuilder(), []
    stream = builder.stream("in", **JSON).peek(lambda *pair: seen.append(pair))
    stream.to("archive")
    stream.group_by_key().count()
    stream.filter(lambda *_: True).map_values(lambda it: it).foreach(lambda *pair: seen.append(pair))
    run(builder, 1)
    assert seen[0][0] is seen[1][0] and seen[0][1] is seen[1][1]


@pytest.mark.parametrize(
    "repeat",
    [
        lambda it: it.flat_map_values(lambda value: [value, value]),
        lambda it: it.flat_map(lambda *pair: [pair, pair]),
        lambda it: it.transform(Twice),
        lambda it: it.merge(it),
    ],
)
def test_each_of_a_steps_results_is_its_own(repeat):
    builder, seen = StreamsBuilder(), []
    repeat(builder.stream("in", **JSON)).foreach(noting(seen))
    run(builder, 1)
    assert seen == [[KEY, PAYMENT]] * 2


def test_a_processor_keeps_what_it_has_forwarded_to_one_child():
    class Keeper(Processor):
        def process(self, key, value):
            self.context.forward(key, value, to="spoiler")
            self.context.store("kept").put(key, value)

    topology = Topology().add_source("in", "in", **JSON).add_state_store("kept")
    topology.add_processor("keeper", Keeper, "in", stores=["kept"])
    driver = TopologyTestDriver(topology.add_processor("spoiler", Spoiler, "keeper"))
    driver.send("in", PAYMENT, KEY)
    assert list(driver.store("kept").items()) == [(KEY, PAYMENT)]


def test_a_predicate_that_rejects_a_record_leaves_it_whole():
    builder, seen = StreamsBuilder(), []
    *_, rest = builder.stream("in", **JSON).branch(lambda *pair: not spoil(*pair), default=True)
    rest.foreach(noting(seen))
    run(builder, 1)
    assert seen == [[KEY, PAYMENT]]


class Attributes(dict):
    __getattr__ = dict.__getitem__


class Handle:
    def __reduce__(self):
        raise RuntimeError("it belongs to this process")


class Marker:
    pass


class BadAmountError(Exception):
    def __init__(self, amount):
        super().__init__(f"bad amount {amount}")


def through_a_fork(make, *functions):
    builder = StreamsBuilder()
    stream = builder.stream("in", **JSON).map_values(make)
    for function in functions:
        stream.foreach(function)
    TopologyTestDriver(builder.build()).send("in", PAYMENT, KEY)


@pytest.mark.parametrize("given", [Handle(), Marker(), BadAmountError(3)])
def test_an_object_that_is_not_data_reaches_every_branch_as_itself(given):
    seen = []
    through_a_fork(lambda _: [given], *[lambda _, value: seen.extend(value)] * 2)
    assert [each is given for each in seen] == [True, True]


def test_a_dict_whose_fields_are_attributes_is_copied():
    seen = []
    through_a_fork(
        lambda _: Attributes(tags=[2]),
        lambda _, value: value.tags.clear(),
        lambda _, value: seen.append(value.tags),
    )
    assert seen == [[2]]


def test_a_key_that_was_taken_from_the_value_stays_when_the_value_changes():
    builder = StreamsBuilder()
    by_card = builder.stream("in", **JSON).select_key(lambda _, payment: payment["card"])
    by_card.map_values(spoil).group_by_key().count(name="counts")
    assert list(run(builder, 1, 2).store("counts").items()) == [(PAYMENT["card"], 2)]


@pytest.mark.parametrize("kind", [None, *WINDOWS])
def test_an_aggregator_changes_neither_other_windows_nor_its_results_key(kind):
    builder, given, results = StreamsBuilder(), [], []

    def add(key, value, total):
        return total + noting(given)(key, value)

    def merge(key, one, other):
        return spoil(key) and one + other

    grouped = builder.stream("in", **JSON).group_by_key()
    grouped = grouped.windowed_by(WINDOWS[kind]) if kind else grouped
    totals = grouped.aggregate(int, add, *[merge] * (kind == "session"))
    totals.to_stream().foreach(noting(results))
    run(builder, 20_000, 36_000, 28_000)
    assert len(given) >= 3 and given == [[KEY, PAYMENT]] * len(given)
    assert len(results) >= 3 and all((key[0] if kind else key) == KEY for key, _ in results)


def test_a_first_total_is_not_shared_between_keys():
    builder, empty = StreamsBuilder(), []
    grouped = builder.stream("in", **JSON).group_by_key()
    grouped.aggregate(lambda: empty, lambda _, value, total: total.append(value) or total, name="lists")
    driver = TopologyTestDriver(builder.build())
    for key in "ab":
        driver.send("in", key, key)
    assert dict(driver.store("lists").items()) == {"a": ["a"], "b": ["b"]}


@pytest.mark.parametrize("kind", ["streams", "stream and table", "tables", "global table"])
def test_a_joiner_changes_no_later_match(kind):
    builder, pairs, keys = StreamsBuilder(), [], []
    left = builder.table("in", **JSON) if kind == "tables" else builder.stream("in", **JSON)
    read = {"streams": builder.stream, "global table": builder.global_table}.get(kind, builder.table)
    window = {"window": JoinWindow(1)} if kind == "streams" else {}
    joined = left.join(read("other", **JSON), noting(pairs), **window)
    (joined.to_stream() if kind == "tables" else joined).filter(lambda _, it: it).foreach(noting(keys))
    run(builder, 1, 2, 3, topics=("other", "in"))
    count = {"streams": 9, "tables": 5}.get(kind, 3)
    assert pairs == [[PAYMENT, PAYMENT]] * count and keys == [[KEY, True]] * count


def test_a_selector_and_a_subtractor_change_no_row():
    builder, keys = StreamsBuilder(), []
    groups = builder.table("in", **JSON).group_by(lambda *pair: spoil(*pair) and (["all"], 1))
    totals = groups.aggregate(
        int, lambda _, n, total: total + n, lambda key, n, total: spoil(key) * total - n
    )
    totals.to_stream().foreach(noting(keys))
    run(builder, 1, 2)
    assert keys == [[["all"], 1]] * 2


STATE = {
    "tuple": (1, (2,)),
    "set": {1, 2},
    200: [date(2026, 3, 1), Decimal("1.10"), b"\xff", 1.0],
    "times": [datetime(2026, 3, 1, tzinfo=UTC), datetime(2026, 3, 1, tzinfo=ZoneInfo("Europe/Oslo"))],
}


class Putter(Processor):
    def process(self, key, value):
        self.context.store("state").put(key, STATE)


def keep(*_):
    return STATE


KEEPERS = {
    "reduce": lambda it: it.group_by_key().reduce(keep, name="state"),
    "aggregate": lambda it: it.group_by_key().aggregate(list, keep, name="state", **JSON),
    "to_table": lambda it: it.map_values(keep).to_table(name="state", **JSON),
    "repartition": lambda it: it.map_values(keep).repartition(**JSON).to_table(name="state"),
    "regroup": lambda it: it.to_table().group_by(lambda *it: it, **JSON).reduce(keep, keep, name="state"),
    "join": lambda it: (
        it.map_values(keep)
        .join(it, lambda kept, _: kept, window=JoinWindow(1), **JSON)
        .to_table(name="state")
    ),
    "processor": lambda it: it.transform(Putter, stores=["state"]),
    **{
        kind: lambda it, windows=windows: it.group_by_key().windowed_by(windows).reduce(keep, name="state")
        for kind, windows in WINDOWS.items()
    },
}


@pytest.mark.parametrize("kind", KEEPERS)
def test_state_in_json_comes_back_as_it_went_in(kind):
    builder = StreamsBuilder()
    if kind == "processor":
        builder.add_state_store("state", **JSON)
    KEEPERS[kind](builder.stream("in", **JSON))
    (driver := run(builder, 1, 1)).restart()
    assert {repr(state) for _, state in driver.store("state").items()} == {repr(STATE)}


@dataclass
class Order:
    items: list


@pytest.mark.parametrize("of_table", [False, True])
@pytest.mark.parametrize(
    ("serde", "first", "total", "words"),
    [
        (Serdes.json, {}, Order([]), r"not a Order: .*Serdes.of\(Order\)"),
        (Serdes.json, {}, defaultdict(int), "not a defaultdict"),
        (Serdes.of(Order), Order([]), Order([(1, 2)]), "a tuple would come back as a list"),
        ((lambda it: json.dumps(it).encode(), json.loads), {}, {1: 2}, "would come back with other keys"),
    ],
)
def test_a_total_that_would_come_back_changed_is_refused(serde, first, total, words, of_table):
    builder = StreamsBuilder()
    stream = builder.stream("in", value_serde=serde)
    if of_table:
        groups = stream.to_table().group_by(lambda *it: it, value_serde=serde)
        groups.reduce(lambda *_: total, lambda *_: total, name="state")
    else:
        stream.group_by_key().reduce(lambda *_: total, name="state")
    driver = TopologyTestDriver(builder.build())
    driver.send("in", first, b"key")
    with pytest.raises(SerdeError, match=words):
        driver.send("in", first, b"key")
    assert driver.store("state").get(b"key") == first


def test_values_that_are_only_counted_need_not_come_back_as_they_were():
    builder = StreamsBuilder()
    orders = builder.stream("in", **JSON).map_values(lambda _: Order([]))
    orders.group_by(lambda *_: "all", value_serde=Serdes.json).count(name="counts")
    assert run(builder, 1, 2).store("counts").get("all") == 2


def test_a_total_keeps_the_digits_that_a_float_serde_would_drop():
    builder = StreamsBuilder()
    builder.stream("in", value_serde=Serdes.float).group_by_key().reduce(float.__add__, name="sums")
    driver = TopologyTestDriver(builder.build())
    for amount in 2.0**24, 1.0:
        driver.send("in", amount, b"key")
    assert driver.store("sums").get(b"key") == 2**24 + 1


def test_a_buffer_that_is_reused_after_it_was_written_changes_no_output():
    buffer = bytearray(1)

    def into_buffer(key, value):
        buffer[:] = value
        return buffer, buffer

    builder, raw = StreamsBuilder(), {"key_serde": Serdes.bytes, "value_serde": Serdes.bytes}
    builder.stream("in").map(into_buffer).to("out", **raw)
    driver = TopologyTestDriver(builder.build())
    for value in b"a", b"b":
        driver.send("in", value)
    assert [(record.key, record.value) for record in driver.read("out")] == [(b"a", b"a"), (b"b", b"b")]
