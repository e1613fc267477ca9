"""TIMESTAMP, DATE, TIME and BYTES, and the coercion of literals."""

import itertools
import json
import random
import time
from datetime import datetime, timedelta
from decimal import Decimal

import pytest

from eventproc import ConfigurationError
from eventproc.query.catalog.compatibility import check_successor
from eventproc.query.catalog.relations import ColumnDef
from eventproc.query.catalog.types import (
    BIGINT,
    BYTES,
    DATE,
    DAY,
    STRING,
    TIME,
    TIMESTAMP,
    TypeMismatchError,
)
from eventproc.query.common.errors import QueryError
from eventproc.query.sql import temporal
from eventproc.query.sql.functions import binary, dates
from eventproc.query.sql.functions.binding import Argument
from tests.query.sql.constants import evaluate
from tests.query.sql.test_functions import SECRET, exercise
from tests.support.sql import Desk

VISITS = """CREATE STREAM visits (id STRING KEY, timestamp TIMESTAMP, date DATE, time TIME, bytes BYTES,
    n INT, note STRING, more STRUCT<days ARRAY<DATE>>);"""
#: 2031-04-05, and 06:07:08.009 on that day.
APRIL, MORNING = 22_374, 22_028_009
MOMENT = APRIL * DAY + MORNING


@pytest.fixture(autouse=True)
def far_from_utc(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "XYZ-12:45")
        time.tzset()
        yield
    time.tzset()


def visits(*rows):
    desk = Desk(VISITS)
    for row in rows:
        desk.raw("VISITS", json.dumps(row).encode(), b"k")
    return desk


def test_text_agrees_with_pythons_calendar_and_is_read_back_in_any_year():
    pick = random.Random(1).randrange
    for millis in (pick(-62_135_596_800_000, 253_402_300_800_000) for _ in range(300)):
        wanted = (datetime(1970, 1, 1) + timedelta(milliseconds=millis)).isoformat(timespec="milliseconds")
        assert temporal.timestamp_text(millis) == wanted
    for millis in -(2**63), 2**63 - 1, -1, *(pick(-(2**63), 2**63) >> pick(30) for _ in range(300)):
        assert temporal.parse_timestamp(temporal.timestamp_text(millis)) == millis
        assert temporal.parse_time(temporal.time_text(millis % DAY)) == millis % DAY


def test_json_has_numbers_or_iso_8601_and_base64():
    desk = visits(
        {"timestamp": MOMENT, "date": APRIL, "time": MORNING, "bytes": "AP8="},
        {"timestamp": "2031-04-05T07:07:08.009+01:00", "date": "2031-04-05", "time": "06:07:08.009"},
        {"timestamp": str(MOMENT), "date": float(APRIL), "time": "5000", "bytes": ""},
        *({"time": DAY}, {"time": -1}, {"date": 1.5}, {"date": "2031-02-30"}, {"timestamp": True}),
        *({"bytes": "*"}, {"bytes": 5}, {"timestamp": 2**63}),
    )
    assert desk.run("SELECT timestamp, date, time, bytes FROM visits EMIT CHANGES") == [
        [MOMENT, APRIL, MORNING, b"\0\xff"],
        [MOMENT, APRIL, MORNING, None],
        [MOMENT, APRIL, 5000, b""],
    ]
    assert sum(desk.skipped.values()) == 8


def test_connects_units_are_converted():
    names = {"timestamp": "MicroTimestamp", "date": "Date", "time": "NanoTime"}
    fields = [
        {"field": it, "type": "int64", "name": f"io.debezium.time.{name}"} for it, name in names.items()
    ]
    payload = {"timestamp": MOMENT * 1000, "date": APRIL, "time": MORNING * 10**6}
    desk = visits({"schema": {"type": "struct", "fields": fields}, "payload": payload})
    assert desk.run("SELECT timestamp, date, time FROM visits EMIT CHANGES") == [[MOMENT, APRIL, MORNING]]


@pytest.mark.parametrize(
    ("text", "wanted"),
    {
        "timestamp > date": True,
        "date = CAST('2031-04-05' AS TIMESTAMP)": True,
        "timestamp BETWEEN '2031-04' AND '2031-04-05T06:07:08.009Z'": True,
        "'06:07' < time": True,
        "date = note": True,
        "date IN ('2031-04-04', '2031-04-05')": True,
        "ROWTIME IN ('1970-01-01T01:00+01:00', 7)": True,
        "ARRAY_CONTAINS(more->days, '1970-01-02')": True,
        "GREATEST(date, '2031-04-06')": APRIL + 1,
        "CASE WHEN n = 0 THEN date ELSE '1970-01-03' END": 2,
        "bytes > TO_BYTES('7f', 'hex')": True,
        "bytes || bytes": b"\xff\xff",
        "CAST(timestamp AS TIME)": MORNING,
        "CAST(STRUCT(t := time, b := bytes) AS STRING)": "Struct{T=06:07:08.009,B=/w==}",
        "TO_JSON_STRING(more)": '{"DAYS":["1970-01-02",null]}',
        "DATEADD(HOURS, -1, date)": APRIL - 1,
        "TIMESUB(DAYS, n, time)": MORNING,
        "FORMAT_TIMESTAMP(date, 'EEE d MMM', 'America/Lima')": "Fri 4 Apr",
        "TIMESTAMPADD(DAYS, 9223372036854775807, timestamp)": None,
        "n IN ('2.0', ' 3 ', '1e20')": True,
        "note IN (1, TRUE, 2.50)": False,
        "(n = 3) IN ('n', 'Tr')": True,
        "ARRAY[n, '2.5']": [Decimal("3.0"), Decimal("2.5")],
        "ARRAY[ARRAY[n], ARRAY['4', NULL]]": [[3], [4, None]],
        "ARRAY[STRUCT(a := n), STRUCT(b := 1, a := '5')]": [{"A": 3, "B": None}, {"A": 5, "B": 1}],
        "MAP(note := n, 1.50 := '8')": {"2031-04-05": 3, "1.50": 8},
        "MAP('a' := n) IN (MAP('a' := '3'))": True,
        "STRUCT(a := n) IN (STRUCT(a := 3, b := 1))": False,
    }.items(),
)
def test_an_expression(text, wanted):
    row = {"timestamp": MOMENT, "date": APRIL, "time": MORNING, "bytes": "/w==", "n": 3, "note": "2031-04-05"}
    desk = visits(row | {"more": {"days": [1, None]}})
    assert desk.run(f"SELECT {text} FROM visits EMIT CHANGES") == [[wanted]]


@pytest.mark.parametrize(
    ("text", "message"),
    {
        "timestamp > 5": "do not go together",
        "time = date": "do not go together",
        "bytes = 'AA=='": "do not go together",
        "n = '3'": "do not go together",
        "n IN (1, note)": "do not go together",
        "n IN (TRUE)": "do not go together",
        "n IN ('three')": "not a number",
        "ARRAY[TRUE, 'maybe']": "not true, false",
        "date < '2031-13'": "not a DATE",
        "LEAST(time, 'noon')": "not a TIME",
        "date + 1": "two numbers",
        "SUM(time)": "takes a number",
        "CAST(n AS DATE)": "cannot be cast",
        "CAST(bytes AS STRING)": "FROM_BYTES",
        "CONCAT(bytes, note)": "not both",
        "DATEADD('DAYS', 1, date)": "a unit comes first",
        "DATEADD(DAYS, 1, time)": "DATEADD takes",
        "FORMAT_DATE(date, 'HH')": "no part of a DATE",
        "PARSE_TIME(note, 'yyyy')": "no part of a TIME",
        "CONVERT_TZ(timestamp, 'UTC', 'localtime')": "zone is not known",
        "TO_BYTES(note, 'rot13')": "the encoding is one of",
    }.items(),
)
def test_what_is_refused(text, message):
    with pytest.raises(QueryError, match=message):
        visits().plan(f"SELECT {text} FROM visits EMIT CHANGES")


def test_a_zone_is_converted_with_the_offsets_of_that_moment():
    def converted(text):
        return evaluate(f"CAST(CONVERT_TZ('{text}', 'America/New_York', 'Europe/London') AS STRING)")

    assert converted("2021-03-14T01:30") == "2021-03-14T06:30:00.000"
    assert converted("2021-03-14T03:30") == "2021-03-14T07:30:00.000"


def test_they_are_grouped_aggregated_and_joined():
    desk = visits(
        *({"date": 1, "time": n, "bytes": it} for n, it in enumerate(["/w==", "YQ==", "AA==", "YQ=="]))
    )
    aggregates = "MIN(bytes), MAX(bytes), TOPK(time, 2), COUNT_DISTINCT(bytes), COLLECT_SET(bytes)"
    assert desk.run(f"SELECT date, {aggregates} FROM visits GROUP BY date EMIT CHANGES")[-1] == (
        [1, b"\0", b"\xff", [3, 2], 3, [b"\xff", b"a", b"\0"]]
    )
    assert desk.run("SELECT bytes, COUNT(*) FROM visits GROUP BY bytes EMIT CHANGES")[-1] == [b"a", 2]
    both = "SELECT bytes, date, COUNT(*) FROM visits GROUP BY bytes, date EMIT CHANGES"
    assert desk.run(both)[-1] == [b"a", 1, 2]
    pairs = "SELECT a.time, b.time FROM visits a JOIN visits b WITHIN 1 HOUR ON a.bytes = b.bytes"
    assert desk.run(f"{pairs} WHERE a.time < b.time EMIT CHANGES") == [[1, 3]]


@pytest.mark.parametrize("name", [*dates.FUNCTIONS, *binary.FUNCTIONS])
def test_results_hold_to_their_types_and_errors_quote_no_value(name):
    texts = ["DAY"] if name[-3:] in ("ADD", "SUB") else ["", "07", "dd", "HH", "UTC", "hex", SECRET]
    values = {
        STRING: texts,
        BIGINT: [0, -1, 2**63 - 1],
        TIMESTAMP: [-1, -(2**63), 253_402_300_799_999],
        DATE: [-1, 2**31 - 1],
        TIME: [0, DAY - 1],
        BYTES: [b"", b"\xff" * 4, SECRET.encode() + b"\0"],
    }
    results = 0
    for kinds in (it for count in range(4) for it in itertools.product(values, repeat=count)):
        try:
            bound = (dates.FUNCTIONS | binary.FUNCTIONS)[name](list(map(Argument, kinds)))
        except TypeMismatchError:
            continue
        results += exercise(bound.call, kinds, bound.gives, bound.sees_null, values=values)
    assert results


@pytest.mark.parametrize("form", ["", ", KEY_FORMAT = 'JSON'", ", FORMAT = 'DELIMITED'"])
@pytest.mark.parametrize(
    ("kind", "text", "value"),
    [
        ("TIMESTAMP", "2031-04-05T06:07:08.009", MOMENT),
        ("DATE", "2031-04-05", APRIL),
        ("TIME", "06:07:08.009", MORNING),
        ("BYTES", "eyJhIjoxfQ==", b'{"a":1}'),
    ],
)
def test_a_table_is_joined_on_a_key_of_each_type(kind, text, value, form):
    desk = Desk(
        f"""CREATE TABLE t (k {kind} PRIMARY KEY, n INT) WITH (PARTITIONS = 1{form});
        CREATE STREAM s (k {kind}) WITH (PARTITIONS = 1);"""
    )
    desk.add("T", k=text, n=1)
    desk.add("S", k=text)
    assert desk.run("SELECT t.k, n FROM s JOIN t ON s.k = t.k EMIT CHANGES") == [[value, 1]]


def test_a_schema_may_call_its_milliseconds_a_timestamp_but_not_its_days():
    check_successor([ColumnDef("AT", TIMESTAMP)], [ColumnDef("AT", BIGINT)])
    with pytest.raises(ConfigurationError, match="could not be read as TIMESTAMP"):
        check_successor([ColumnDef("AT", TIMESTAMP)], [ColumnDef("AT", DATE)])


def test_the_words_of_types_and_units_are_still_names():
    desk = Desk("CREATE STREAM type (type INT, days INT, date DATE) WITH (PARTITIONS = 1);")
    desk.add("TYPE", type=1, days=2, date=3)
    assert desk.run("SELECT type, DATEADD(days, days, date) time FROM type EMIT CHANGES") == [[1, 5]]
