"""The names and the order of columns that the server chooses."""

import pytest

from eventproc.model.errors import ConfigurationError
from eventproc.query.sql.analyser import analyse
from eventproc.query.sql.parser import parse
from tests.support.sql import Desk

SCRIPT = """CREATE STREAM s (k INT KEY, city STRING, home STRUCT<city STRING, zip INT>, work STRUCT<zip INT>);
CREATE STREAM t (k INT KEY, n INT);"""


@pytest.mark.parametrize(
    ("select", "names", "former"),
    [
        ("k, home->zip, work->zip, k + 1 FROM s", "K ZIP ZIP_1 KSQL_COL_0", "K ZIP KSQL_COL_0 KSQL_COL_1"),
        ("k, home->city FROM s", "K CITY_1", "K CITY"),
        ("k, k + 1, n AS KSQL_COL_0 FROM t", "K KSQL_COL_1 KSQL_COL_0", "K KSQL_COL_1 KSQL_COL_0"),
        ("* FROM s PARTITION BY home", "HOME CITY WORK K", "K CITY HOME WORK"),
        ("* FROM s PARTITION BY work->zip", "ZIP CITY HOME WORK K", "K CITY HOME WORK"),
        ("* FROM t PARTITION BY n % 2, ROWTIME", "KSQL_COL_0 KSQL_COL_1 N K", "K N"),
        ("*, n % 2 AS odd FROM t PARTITION BY n % 2", "ODD N K", "K N ODD"),
        (
            "t.*, t.ROWTIME FROM t JOIN s WITHIN 1 DAY ON t.k = s.k PARTITION BY n",
            "T_N T_ROWPARTITION T_ROWOFFSET T_K T_ROWTIME",
            "T_K T_N T_ROWTIME",
        ),
    ],
)
def test_new_queries_follow_ksqldb_and_stored_ones_keep_their_names(select, names, former):
    desk, text = Desk(SCRIPT), f"CREATE STREAM x AS SELECT {select}"
    assert [each.name for each in desk.create(text).columns] == names.split()
    plan = analyse(parse(text).select, desk.state.relation, version=2)
    assert [name for name, _ in plan.columns] == former.split()


def test_a_push_query_gets_no_more_columns_from_partition_by():
    assert [name for name, _ in Desk(SCRIPT).plan("SELECT * FROM t PARTITION BY n + 1").columns] == ["K", "N"]


def test_a_copy_of_the_key_needs_as_value():
    desk = Desk(SCRIPT)
    with pytest.raises(ConfigurationError, match="K and AGAIN are both the key"):
        desk.create("CREATE STREAM x AS SELECT *, k AS again FROM t")
    made = desk.create("CREATE STREAM x AS SELECT *, AS_VALUE(k) AS again FROM t")
    assert [each.name for each in made.values] == ["N", "AGAIN"]
