"""The bytes of keys and of exact values. State is stored in them, so none of these may change."""

import math
from collections import Counter
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from enum import StrEnum
from zoneinfo import ZoneInfo

import msgspec
import pytest

from eventproc.model.keys import CANONICAL, KeyFormat
from eventproc.model.serde_forms import PLAIN_DATA, READABLE, for_keys, for_state, respeller
from eventproc.streams import Serdes, Windowed

NOON = datetime(2026, 3, 1, 12, tzinfo=UTC)


@dataclass(frozen=True)
class Host:
    zone: str
    ports: frozenset[int]
    load: float = 1.0


class Disk(msgspec.Struct, rename="camel", tag=True):
    mount_point: str
    flags: set[str]


#: Keys that are one, and their JSON.
EQUAL = [
    (["é"], '"é"'),
    ([{"b": 2, "a": 1}, {"a": 1.0, "b": 2}, Counter(b=2, a=1)], '{"a":1,"b":2}'),
    (
        [[{"y": {"d": 0, "c": -0.0}, "x": None}], [{"x": None, "y": {"c": 0, "d": 0}}]],
        '[{"x":null,"y":{"c":0,"d":0}}]',
    ),
    ([{10: "a", 2: "b"}, {2.0: "b", 10: "a"}], '{"10":"a","2":"b"}'),
    ([{8, 0, 16, "a"}, frozenset([16.0, "a", 0, 8])], '[0,8,16,"a"]'),
    ([(1, 2.5), (1.0, 2.5)], "[1,2.5]"),
    ([1e20, 10**20], "100000000000000000000"),
    ([1], "1"),
    ([True], "true"),
    ([math.nan, -math.nan], "NaN"),
    ([Decimal("100.0"), Decimal("1E+2")], '"100"'),
    ([Decimal("0.50"), Decimal("0.5")], '"0.5"'),
    ([NOON, NOON.astimezone(ZoneInfo("Asia/Tokyo"))], '"2026-03-01T12:00:00Z"'),
]


@pytest.mark.parametrize(("keys", "text"), EQUAL, ids=[text for _, text in EQUAL])
def test_equal_keys_have_the_same_bytes(keys, text):
    assert {for_keys(Serdes.json, CANONICAL).serialize(key) for key in keys} == {text.encode()}
    (data,) = {for_keys(PLAIN_DATA, CANONICAL).serialize(key) for key in keys}
    assert PLAIN_DATA.deserialize(data) == keys[0] or text == "NaN"


def test_other_keys_have_other_bytes():
    assert len({for_keys(PLAIN_DATA, CANONICAL).serialize(keys[0]) for keys, _ in EQUAL}) == len(EQUAL)
    assert for_keys(PLAIN_DATA, CANONICAL).serialize({"b": 2.0, "a": "x"}).hex() == "ff82a161a178a16202"


@pytest.mark.parametrize(
    ("key", "text"),
    [
        (Host("eu", frozenset([8, 0])), '{"load":1,"ports":[0,8],"zone":"eu"}'),
        (Disk("/", {"rw", "ssd", "a"}), '{"flags":["a","rw","ssd"],"mountPoint":"/","type":"Disk"}'),
    ],
)
def test_an_object_is_the_same_key_as_its_json(key, text):
    for serde in Serdes.of(type(key)), Serdes.json, READABLE:
        assert for_keys(serde, CANONICAL).serialize(key) == text.encode()
    assert Serdes.of(type(key)).deserialize(text.encode()) == key


def test_windowed_number_and_enum_keys():
    windowed = for_keys(Serdes.windowed(Serdes.json, 1), CANONICAL)
    assert windowed.serialize(Windowed({"b": 1, "a": 2}, 0, 1000)) == b'{"a":2,"b":1}' + bytes(8)
    assert for_keys(Serdes.double, CANONICAL).serialize(-0.0) == bytes(8)
    assert for_keys(Serdes.json, CANONICAL).serialize([StrEnum("Colour", "red").red]) == b'["red"]'


@pytest.mark.parametrize(
    ("value", "data"),
    [
        ({"b": [1.0], "a": None}, b'{"b":[1.0],"a":null}'),
        ({"b": (1,)}, b"\xff\x81\xa1b\xd5\x01\x91\x01"),
        (
            NOON.astimezone(ZoneInfo("Asia/Tokyo")),
            b"\xff\xc7(\x0e\x94\xb92026-03-01T21:00:00+09:00\x00\xaaAsia/Tokyo\xc0",
        ),
    ],
)
def test_json_state_stays_json_where_that_is_exact(value, data):
    serde = for_state(Serdes.json)
    assert serde.serialize(value) == data and repr(serde.deserialize(data)) == repr(value)


def test_a_producers_spelling_becomes_ours():
    respell = respeller(Serdes.json, CANONICAL)
    assert respell(b' { "b": 2.0, "\\u0061": [1e0] }') == b'{"a":[1],"b":2}'
    assert respell(b"{broken") == b"{broken"
    assert respeller(Serdes.text, CANONICAL) is None


def test_a_recorded_format_keeps_the_bytes_of_the_first_release():
    form = KeyFormat(normalizes=False, orders=(("z", "a"), ("x", "y"), ("y", "x")))
    kept = [{"z": 1.0, "a": {8, 0}}, {"x": 1, "y": 2}, {"y": 2, "x": 1}, {2: 0, 1: Decimal("1.0")}]
    for key in kept:
        assert for_keys(PLAIN_DATA, form).serialize(key) == PLAIN_DATA.serialize(key)
    for key in kept[:3]:
        assert for_keys(Serdes.json, form).serialize(key) == Serdes.json.serialize(key)
    assert for_keys(Serdes.json, form).serialize({"a": 1, "z": 2}) == b'{"z":2,"a":1}'
    in_tokyo, fixed = NOON.astimezone(ZoneInfo("Asia/Tokyo")), NOON.astimezone(timezone(timedelta(hours=9)))
    assert for_keys(PLAIN_DATA, form).serialize({in_tokyo}) == PLAIN_DATA.serialize({fixed})
