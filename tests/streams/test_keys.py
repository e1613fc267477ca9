"""Equal values are one key, in every step."""

import gc
import itertools

import pytest

from eventproc.streams import JoinWindow, Processor, Serdes, StreamsBuilder, Windows
from eventproc.testing import TopologyTestDriver

JSON = {"key_serde": Serdes.json, "value_serde": Serdes.json}
KEY = {"a": 1, "b": {"c": 2, "d": 3}}
SPELLINGS = [
    b'{"a":1,"b":{"c":2,"d":3}}',
    b'{"b": {"d": 3, "c": 2}, "a": 1}',
    b' {"a": 1.0,\n"b": {"d": 3, "\\u0063": 2e0}}',
    b'{"b":{"c":2,"d":3},"a":1}',
]
ANOTHER_ORDER = {"b": {"d": 3, "c": 2}, "a": 1.0}


def fed(builder, *topics):
    """Each record has a spelling of the key as its key, and as its value."""
    driver = TopologyTestDriver(builder.build(), partitions=5)
    for at, (topic, data) in enumerate(itertools.product(topics, SPELLINGS)):
        driver.send(topic, data, data, timestamp=at)
    return driver


def keyed(builder, topic, how):
    if how == "source":
        return builder.stream(topic, **JSON)
    stream = builder.stream(topic, value_serde=Serdes.json).select_key(lambda _, value: value)
    return stream.repartition(key_serde=Serdes.json) if how == "json" else stream.repartition()


hows = pytest.mark.parametrize("how", ["source", "json", "no serde"])


@hows
def test_in_aggregates_and_tables(how):
    builder = StreamsBuilder()
    stream = keyed(builder, "in", how)
    stream.to_table(name="latest")
    stream.group_by_key().count(name="counts")
    driver = fed(builder, "in")
    assert list(driver.store("counts").items()) == [(KEY, 4)]
    assert driver.store("counts").get(ANOTHER_ORDER) == 4
    assert list(driver.store("latest").items()) == [(KEY, KEY)]


@hows
@pytest.mark.parametrize("windows", [Windows.tumbling(9), Windows.hopping(9, 9), Windows.session(9)])
def test_in_windows(how, windows):
    builder = StreamsBuilder()
    keyed(builder, "in", how).group_by_key().windowed_by(windows).count(name="counts")
    ((window, count),) = fed(builder, "in").store("counts").fetch(ANOTHER_ORDER)
    assert (window.key, count) == (KEY, 4)


@hows
@pytest.mark.parametrize("kind", ["stream", "table", "global_table"])
def test_in_joins(how, kind):
    builder, window = StreamsBuilder(), {"window": JoinWindow(9)} if kind == "stream" else {}
    other = getattr(builder, kind)("other", **JSON)
    keyed(builder, "in", how).join(other, lambda *_: "met", **window).to("out")
    assert len(fed(builder, "other", "in").read("out")) == (16 if window else 4)


def test_in_a_join_of_tables():
    builder = StreamsBuilder()
    builder.table("in", **JSON).join(builder.table("other", **JSON), lambda *_: "met", name="met")
    driver = TopologyTestDriver(builder.build(), partitions=5)
    driver.send("in", 1, SPELLINGS[1])
    driver.send("other", 2, SPELLINGS[2])
    assert list(driver.store("met").items()) == [(KEY, "met")]
    driver.send("other", None, SPELLINGS[3])
    assert list(driver.store("met").items()) == []


@pytest.mark.parametrize("serde", [None, Serdes.json])
def test_a_row_leaves_the_group_that_it_entered(serde):
    builder, groups = StreamsBuilder(), [{8, 0}, {0, 8}, 1, True]
    table = builder.table("in", **JSON)
    table.group_by(lambda _, n: (groups[n], n), key_serde=serde).count(name="counts")
    driver = TopologyTestDriver(builder.build(), partitions=5)
    for n in range(4):
        driver.send("in", n, "row")
    assert [driver.store("counts").get(each) for each in groups] == [0, 0, 0, 1]


@hows
def test_in_a_processors_store_and_timers(how):
    class Counting(Processor):
        def process(self, key, value):
            counts = self.context.store("counts")
            counts.put(value, (counts.get(value) or 0) + 1)
            self.context.set_timer(value, 1000, clock="wall")

        def on_timer(self, key, timestamp):
            self.context.forward(key, self.context.store("counts").get(key))

    builder = StreamsBuilder().add_state_store("counts")
    keyed(builder, "in", how).transform(Counting, stores=["counts"]).to("out", **JSON)
    (driver := fed(builder, "in")).advance(1)
    assert [each[:2] for each in driver.read("out")] == [(KEY, 4)]


@pytest.mark.parametrize("serde", [None, Serdes.json, Serdes.of(dict)])
def test_in_an_output_topic(serde):
    builder = StreamsBuilder()
    builder.stream("in", **JSON).select_key(lambda key, _: key).to("out", key_serde=serde)
    written = fed(builder, "in").read("out", key_serde=Serdes.bytes)
    assert [each.key for each in written] == [SPELLINGS[0]] * 4
    assert len({each.partition_id for each in written}) == 1


def test_a_store_can_be_read_after_its_driver_has_gone_out_of_scope():
    builder = StreamsBuilder()
    keyed(builder, "in", "json").group_by_key().count(name="counts")
    store = fed(builder, "in").store("counts")
    gc.collect()
    assert store.get(ANOTHER_ORDER) == fed(builder, "in").store("counts").get(ANOTHER_ORDER) > 0
