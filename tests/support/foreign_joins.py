"""Random updates of two tables, topologies that join them by foreign key, and the same in plain Python."""

import operator
from collections import Counter
from operator import itemgetter

from eventproc.streams import Serdes, StreamsBuilder

JSON = {"key_serde": Serdes.text, "value_serde": Serdes.json}
LEFTS, RIGHTS = [f"k{n}" for n in range(8)], [f"k{n}" for n in range(5, 10)]
to = itemgetter("to")


def updates(rng, count, start=0):
    """Each is a side, a key, a row and a timestamp. Many share a timestamp, and some are out of order."""
    for n in range(count):
        side = rng.choice(["left", "left", "right"])
        row = {"n": n, "to": rng.choice([*RIGHTS, None, "nobody"])} if rng.random() < 0.8 else None
        yield side, rng.choice(LEFTS if side == "left" else RIGHTS), row, start + n // 8 + rng.randrange(3)


def table_of(pairs):
    return {key: row for key, row in dict(pairs).items() if row is not None}


def pair(one, other):
    return {"n": [one["n"], other and other["n"]], "to": other and other["to"]}


def joined(left, right, keeps_left=False):
    return {key: pair(row, right.get(to(row))) for key, row in left.items() if keeps_left or to(row) in right}


def model(sent):
    left, right = (table_of(it[1:3] for it in sent if it[0] == side) for side in ("left", "right"))
    inner, outer = joined(left, right), joined(left, right, True)
    return {
        "inner": inner,
        "outer": outer,
        "self": joined(left, left, True),
        "chain": joined(inner, right),
        "as right": joined(left, outer),
        "by key": {key: pair(row, left[key]) for key, row in inner.items()},
        "count": dict(Counter(str(to(row)) for row in inner.values())),
    }


def topology(left_topic, right_topic, sink, shapes):
    """The sink's keys are pairs of a shape's name and a key."""
    builder = StreamsBuilder()
    left, right = builder.table(left_topic, **JSON), builder.table(right_topic, **JSON)

    def inner(name):
        return left.join(right, pair, foreign_key=to, name=name)

    def outer(name):
        return left.left_join(right, pair, foreign_key=to, name=name)

    def count():
        groups = inner("counted").group_by(lambda _, row: (str(to(row)), 1))
        return groups.reduce(operator.add, operator.sub).filter(lambda _, total: total)

    makers = {
        "inner": lambda: inner("inner"),
        "outer": lambda: outer("outer"),
        "self": lambda: left.left_join(left, pair, foreign_key=to),
        "chain": lambda: inner("first").join(right, pair, foreign_key=to),
        "as right": lambda: left.join(outer("second"), pair, foreign_key=to),
        "by key": lambda: inner("third").join(left, pair),
        "count": count,
    }
    for shape in shapes:
        rows = makers[shape]().to_stream().select_key(lambda key, _, shape=shape: [shape, key])
        rows.to(sink, key_serde=Serdes.json, value_serde=Serdes.json)
    return builder


def tables_in(records, shapes):
    return {shape: table_of((key, row) for (of, key), row in records if of == shape) for shape in shapes}


SHAPES = list(model([]))
