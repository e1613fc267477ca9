"""DESCRIBE FUNCTION has every function, and tells the truth about each. Add a new one to signatures.txt."""

import re

from eventproc.query.sql.functions.aggregates import AGGREGATES
from eventproc.query.sql.functions.signatures import described
from eventproc.query.sql.functions.table_functions import TABLE_FUNCTIONS
from eventproc.query.sql.parser import parse
from eventproc.query.sql.resolver import function_names
from tests.support.sql import Desk

GENERIC = {"T": "STRING", "U": "BIGINT", "N": "DOUBLE"}
CONSTANTS = {"INTEGER": "1", "BOOLEAN": "TRUE", "TIMEUNIT": "DAYS"}


def concrete(kind):
    return re.sub(r"\b[TUN]\b", lambda it: GENERIC[it[0]], kind)


def argument(kind, columns):
    takes, arrow, gives = concrete(kind).replace("DECIMAL", "DECIMAL(4, 2)").rpartition(" => ")
    value = CONSTANTS.get(gives) or columns.setdefault(gives, f"c{len(columns)}")
    return f"({', '.join('abc'[: takes.count(',') + 1])}) => {value}" if arrow else value


def test_every_function_is_described_as_what_it_is():
    assert list(described()) == function_names()
    assert [name for name, each in described().items() if not each.description] == []
    for kind, names in ("AGGREGATE", AGGREGATES), ("TABLE", TABLE_FUNCTIONS):
        assert {name for name, each in described().items() if each.kind == kind} == set(names)


def test_every_form_can_be_called_and_gives_its_type():
    columns, calls = {}, {}
    for name, function in described().items():
        for parameters, gives in function.signatures:
            calls[f"{name}({', '.join(argument(it.type, columns) for it in parameters)})"] = concrete(gives)
    desk = Desk(f"CREATE STREAM s ({', '.join(f'{name} {kind}' for kind, name in columns.items())});")
    found = {call: str(desk.plan(f"SELECT {call} FROM s").columns[0][1].type) for call in calls}
    assert {call: re.sub(r"\(.*\)", "", kind) for call, kind in found.items()} == calls


def test_a_stream_called_function_can_still_be_described():
    assert parse("DESCRIBE function EXTENDED").name.text == parse("DESCRIBE function").name.text == "FUNCTION"
