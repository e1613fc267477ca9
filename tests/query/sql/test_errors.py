"""What the dialect refuses, and how it says so."""

import random
import re

import pytest

from eventproc.query import QueryError
from eventproc.query.common.errors import located
from eventproc.query.sql.parser import parse
from eventproc.query.sql.script import statements_in, substituted
from tests.query.sql.test_select import SHOP
from tests.support.sql import Desk

#: A caret stands before the place that the error has to point at.
REFUSALS = {
    "SELECT ^wo FROM orders": "did you mean WHO?",
    "SELECT * FROM ^order": "did you mean ORDERS?",
    "SELECT n FROM orders ^WERE n > 1": "did you mean WHERE?",
    "SELECT n, ^FROM orders": "a comma too many",
    "SELECT n FROM orders WHERE who = ^'ann": "no closing '",
    "SELECT n FROM orders WHERE n ^== 1": "write = to compare",
    "SELECT n FROM orders WHERE ^n": "a BOOLEAN is needed",
    "SELECT n FROM orders WHERE who > ^1": "STRING and INTEGER do not go together",
    "SELECT ^UCASE(n) FROM orders": "UCASE takes",
    "SELECT ^UCAS(who) FROM orders": "did you mean UCASE?",
    "SELECT EXPLODE(^EXPLODE(ARRAY[ARRAY[1]])) FROM orders": "cannot stand in EXPLODE",
    "SELECT ^who.first FROM orders": "write WHO->field",
    "SELECT ^NULL FROM orders": "CAST(NULL AS STRING)",
    "SELECT 1 ^/ 0 FROM orders": "cannot be worked out",
    "SELECT n, ^n FROM orders": "N is there twice",
    "SELECT ^DISTINCT n FROM orders": "DISTINCT is not supported",
    "SELECT n FROM orders WHERE n IN (^SELECT 1)": "subqueries are not supported",
    "SELECT n FROM orders ORDER ^BY n": "ORDER BY is not supported",
    "SELECT n FROM orders WHERE n > 1 ^ORDER BY n": "ORDER BY is not supported",
    "SELECT n FROM orders o ^UNION SELECT n FROM orders": "UNION",
    "SELECT ABS(^x => x) FROM orders": "lambda",
    "SELECT ^n, COUNT(*) FROM orders GROUP BY who": "has to be in GROUP BY",
    "SELECT who FROM orders GROUP BY ^who": "needs an aggregate",
    "SELECT n FROM orders WHERE ^COUNT(*) > 1": "cannot stand in WHERE",
    "SELECT SUM(^COUNT(*)) FROM orders": "another aggregate",
    "SELECT ^SUM(who) FROM orders": "SUM takes a number",
    "SELECT ^MAX(age) FROM people GROUP BY city": "MAX on a table is not supported",
    "SELECT ^WINDOWSTART FROM orders": "in a WINDOW",
    "SELECT COUNT(*) FROM orders WINDOW ^HOPPING (SIZE 1 HOUR) GROUP BY n": "ADVANCE BY",
    "SELECT COUNT(*) FROM orders WINDOW TUMBLING (SIZE 1 ^WEEK) GROUP BY n": "units of time",
    "SELECT n FROM orders ^EMIT FINAL": "needs a WINDOW",
    "SELECT ^who FROM orders o JOIN parcels p WITHIN 1 DAY ON o.id = p.id": "write O.WHO or P.WHO",
    "SELECT n FROM orders o JOIN ^parcels p ON o.id = p.id": "WITHIN 1 HOUR",
    "SELECT n FROM people JOIN ^orders ON who = name": "put the stream first",
    "SELECT n FROM orders FULL JOIN ^people ON who = name": "FULL JOIN of a stream with a table is not",
    "SELECT n FROM orders JOIN people ON who = ^city": "on its primary key",
    "SELECT n FROM orders JOIN people ON ^n = name": "INTEGER cannot be joined with STRING",
    "SELECT n FROM orders JOIN people ON who ^> name": "one equality",
    "SELECT age FROM people p FULL JOIN cards c ON ^city = c.name": "on a foreign key is not supported",
    "CREATE STREAM ^x AS SELECT n FROM orders": "add ORDERS.ID to SELECT",
    "CREATE STREAM ^x AS SELECT who, COUNT(*) FROM orders GROUP BY who": "write CREATE TABLE",
    "CREATE STREAM ^x AS SELECT id, ROWTIME FROM orders": "no column can be called ROWTIME",
    "CREATE STREAM ^x AS SELECT * FROM orders LIMIT 1": "LIMIT in a persistent query",
    "CREATE TABLE ^x (a INT)": "PRIMARY KEY",
    "CREATE TABLE x (^a INT KEY)": "write PRIMARY KEY",
    "CREATE STREAM x (a ^STRNG)": "did you mean STRING?",
    "CREATE STREAM x (a ^DECIMAL(2, 3))": "the scale",
    "CREATE STREAM x (a ^MAP<INT, INT>)": "keys are STRING",
    "CREATE STREAM x (a INT) WITH (VALUE_FORMAT = ^'thrift')": "THRIFT is not supported",
    "CREATE STREAM x (a INT) WITH (^CLEANUP = FALSE)": "CLEANUP is not supported",
    "CREATE STREAM x (a INT) WITH (KAFKA_TOPIC = ^'a/b')": "a topic name is",
    "CREATE STREAM ^x (a INT) WITH (TIMESTAMP = 'a')": "a BIGINT one of epoch",
    "CREATE STREAM ^x (a BOOLEAN KEY) WITH (KEY_FORMAT = 'KAFKA')": "use JSON",
    "CREATE STREAM ^`../x` (a INT)": "letters, digits",
    "CREATE OR REPLACE STREAM IF NOT EXISTS ^x (a INT)": "not both",
    "CREATE ^SINK CONNECTOR x": "connector",
    "ALTER STREAM orders ^DROP COLUMN x": "it can only ADD COLUMN",
    "^SELEC 1": "did you mean SELECT?",
}


@pytest.mark.parametrize(("marked", "said"), REFUSALS.items())
def test_a_refusal_points_at_its_place_and_names_the_fix(marked, said):
    desk, text = Desk(SHOP), marked.replace("^", "")
    with pytest.raises(QueryError, match=re.escape(said)) as caught:
        desk.plan(text) if text.startswith("SELECT") else desk.create(text)
    assert (caught.value.line, caught.value.column) == (1, marked.index("^") + 1)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("SELECT " + "(" * 5000 + "1", "nested more than"),
        ("SELECT " + "NOT " * 5000 + "TRUE FROM orders", "nested more than"),
        ("SELECT " + "n + " * 5000 + "1 FROM orders", "nested more than"),
        ("SELECT " + "(" * 25 + "n" + " BETWEEN 1 AND 2)" * 25 + " FROM orders", "terms"),
        ("SELECT CAST(NULL AS " + "ARRAY<" * 3000 + "INT" + ">" * 3000 + ") FROM orders", "at most 16 deep"),
        ("SELECT " + "9" * 5000 + " FROM orders", "at most 100 digits"),
        ("SELECT '" + "x" * 70_000 + "' FROM orders", "65,536 characters"),
        ("SELECT '\ud800' FROM orders", "not valid Unicode"),
    ],
    ids=lambda text: ascii(text[:20]),
)
def test_limits(text, said):
    with pytest.raises(QueryError, match=said):
        Desk(SHOP).plan(text)


@pytest.mark.slow
def test_mangled_statements_run_or_are_refused_and_never_crash():
    rng, desk, ran = random.Random(1), Desk(SHOP), 0
    desk.add("ORDERS", id=1, who="ann", n=2, price=3, weight=4)
    desk.add("PEOPLE", name="ann")
    texts = [re.findall(r"\w+|'\w*'|\S", each.replace("^", "")) for each in REFUSALS]
    words = [word for each in texts for word in each]
    for _ in range(4000):
        parts = list(rng.choice(texts))
        for _ in range(rng.randint(1, 2)):
            at = rng.randrange(1, len(parts) + 1)
            parts[at : at + rng.randint(0, 2)] = rng.sample(words, rng.randint(0, 2))
        try:
            text = " ".join(parts)
            with located(text):
                kind = type(statement := parse(text)).__name__
            if kind == "Select":
                desk.run(text)
                ran += 1
            elif kind == "Create" and (statement.columns or statement.select):
                Desk(SHOP).create(text)
        except QueryError:
            pass
    assert ran > 20


def test_a_script_is_split_around_strings_names_and_comments():
    script = "\ufeff-- one;\r\nSHOW `a;b`; ;/* ; */ SET 'x;''' = \";\" ;\nLAST -- end"
    assert list(statements_in(script)) == ["SHOW `a;b`;", "SET 'x;''' = \";\" ;", "LAST -- end"]


def test_a_variables_text_stays_text():
    variables = {"A": "x' OR '1", "B": "y`z", "N": "-1", "T": "orders"}
    assert (
        substituted("'${a}' `${b}` 1-${n} ${t}_2 '${other}' -- ${other}", variables)
        == "'x'' OR ''1' `y``z` 1- -1 orders_2 '${other}' -- ${other}"
    )
    for text, said in ("${a}", "not one name or number"), ("${other}", "has no value"):
        with pytest.raises(QueryError, match=said), located(text):
            substituted(text, variables)
