"""The SQL dialect's scalar functions, operators and casts."""

import decimal
import itertools
import json
import math
import random
import re
from decimal import Decimal
from fractions import Fraction

import pytest

from eventproc.query.catalog import types
from eventproc.query.catalog.types import (
    BIGINT,
    BOOLEAN,
    DOUBLE,
    INTEGER,
    NULL,
    STRING,
    DataType,
    TypeMismatchError,
)
from eventproc.query.common.encoding import pack, unpack
from eventproc.query.sql.functions import dates
from eventproc.query.sql.functions.binding import Argument
from eventproc.query.sql.functions.casts import caster
from eventproc.query.sql.functions.operators import arithmetic, bind_like, bind_subscript, negation
from eventproc.query.sql.functions.registry import SCALARS
from eventproc.query.sql.lambdas import FORMS
from tests import ROOT
from tests.query.sql.constants import evaluate

PAGE = (ROOT / "docs/sql/functions.md").read_text(encoding="utf-8")
EXAMPLES = re.findall(r"^\| `([^`]+)` \| `([^`]+)` \|", PAGE, re.MULTILINE)
BINDERS = {**SCALARS, "LIKE": bind_like, "[]": bind_subscript}

SECRET = "hunter2"
MONEY, WIDEST = types.decimal(3, 2), types.decimal(100, 0)
PAIR = DataType("STRUCT", fields=(("A", INTEGER), ("B", STRING)))
VALUES = {
    NULL: [],
    STRING: [
        *("", "a", ",", "ß😀 İ", "(a)?", "$.a", "$", "yyyy z", "UTC", "desc", "km", "1.5", "-0.001", "NaN"),
        *("\\ud800", '{"a": "\\ud800", "\\udc00": 1}', "[1e999999999]", "%ed%a0%80", "x://h:1/?a=%ff#%80"),
        *("hex", "utf8", "ascii", "base64"),
        *(SECRET, f"({SECRET}", f"'{SECRET}", f"${SECRET}\"'", f"{SECRET}%"),
    ],
    INTEGER: [0, 1, -1, 2, 0xD800, 2**31 - 1, -(2**31)],
    BIGINT: [0, -1, 2**63 - 1, -(2**63)],
    DOUBLE: [0.0, -0.0, -0.4, 2.5, 5e-324, 1.7e308, -1.7e308, math.inf, -math.inf, math.nan],
    BOOLEAN: [True, False],
    MONEY: [Decimal("0.00"), Decimal("-0.01"), Decimal("9.99"), Decimal("-9.99")],
    WIDEST: [Decimal(0), Decimal("9" * 100)],
    types.array_of(STRING): [[], ["a", "b"], ["a", None, "a"]],
    types.array_of(INTEGER): [[], [1, None, 2]],
    types.array_of(MONEY): [[Decimal("1.00"), None]],
    types.array_of(DOUBLE): [[math.nan, 1.0, math.nan]],
    types.array_of(PAIR): [[{"A": 1, "B": None}, None]],
    types.map_of(INTEGER): [{}, {"a": 1, "b": None}],
    types.map_of(DOUBLE): [{"a": 0.5}],
    PAIR: [{"A": None, "B": SECRET}],
}


def holds(value, kind):
    """Whether a value is as the module `types` says that one of its type is."""
    if value is None:
        return True
    match kind.base:
        case "STRING":
            return type(value) is str and unpack(pack(value)) == value
        case "INTEGER" | "BIGINT":
            return type(value) is int and value in types.RANGES[kind.base]
        case "TIMESTAMP" | "DATE" | "TIME":
            return type(value) is int and value in types.TIME_RANGES[kind.base]
        case "DECIMAL":
            sign, digits, exponent = value.as_tuple()
            return exponent == -kind.scale and len(digits) <= kind.precision and bool(value or not sign)
        case "ARRAY":
            return type(value) is list and all(holds(each, kind.member) for each in value)
        case "MAP":
            return all(k is not None and holds(k, STRING) and holds(v, kind.member) for k, v in value.items())
        case "STRUCT":
            return [*value] == [*dict(kind.fields)] and all(holds(value[n], k) for n, k in kind.fields)
    return type(value) is {"DOUBLE": float, "BOOLEAN": bool, "BYTES": bytes, "NULL": None}[kind.base]


def exercise(call, kinds, gives, sees_null=False, most=400, values=VALUES):
    """Calls with awkward values, checking each outcome, and says how many calls gave a result."""
    pools = [values[kind] + [None] * sees_null for kind in kinds]
    pick, results = random.Random(0).choice, 0
    if math.prod(map(len, pools)) <= most:
        rows = itertools.product(*pools)
    else:
        rows = ([pick(pool) for pool in pools] for _ in range(most))
    for row in rows:
        before = repr(row)
        try:
            result = call(*row)
        except (ValueError, OverflowError, ZeroDivisionError) as error:
            assert SECRET not in str(error), row
        else:
            assert holds(result, gives), (row, result, str(gives))
            results += 1
        assert repr(row) == before
    return results


def bindings(binder):
    """Every list of types that suits, up to three, and of the commoner types beyond that."""
    for count in range(6):
        for kinds in itertools.product(VALUES if count <= 3 else (STRING, INTEGER), repeat=count):
            try:
                yield kinds, binder([Argument(kind) for kind in kinds])
            except TypeMismatchError:
                continue


def kind_of(value):
    if isinstance(value, list):
        return types.array_of(kind_of(value[0]))
    return {str: STRING, int: BIGINT, float: DOUBLE, bool: BOOLEAN, type(None): NULL}[type(value)]


def run(name, *values):
    """As with values from columns, which are not known as the query is read."""
    return BINDERS[name]([Argument(kind_of(each)) for each in values]).call(*values)


def exactly(value):
    """Tells 1 from 1.0 and from true, and 1.5 from 1.50."""
    if isinstance(value, list):
        return [*map(exactly, value)]
    if isinstance(value, dict):
        return {key: exactly(each) for key, each in value.items()}
    return repr(value) if isinstance(value, str) else str(value)


@pytest.mark.parametrize(("text", "result"), EXAMPLES)
def test_an_example_in_the_docs_gives_its_result(text, result):
    assert exactly(evaluate(text)) == exactly(json.loads(result, parse_float=Decimal))


def test_the_docs_show_every_function():
    shown = {name for text, _ in EXAMPLES for name in re.findall(r"(\w+)\(", text)}
    assert {*SCALARS, *FORMS} - shown == set()
    assert len(EXAMPLES) == PAGE.count("\n| `")


@pytest.fixture
def hostile_context():
    """Any arithmetic in the thread's own decimal context would round, and so raise."""
    with decimal.localcontext(prec=1, Emax=1, Emin=-1, traps=[*decimal.getcontext().traps]):
        yield


@pytest.mark.usefixtures("hostile_context")
class TestResultsHoldToTheirTypesAndErrorsQuoteNoValue:
    # Those of times and bytes get other values, in test_times_and_bytes.py.
    @pytest.mark.parametrize(
        "name", [it for it in SCALARS if it not in dates.FUNCTIONS and "BYTES" not in it]
    )
    def test_of_functions(self, name):
        assert sum(
            exercise(bound.call, kinds, bound.gives, bound.sees_null, 600 if len(kinds) < 3 else 100)
            for kinds, bound in bindings(SCALARS[name])
        )

    @pytest.mark.parametrize("sign", ["+", "-", "*", "/", "%", "negation", "LIKE", "[]"])
    def test_of_operators(self, sign):
        def binder(arguments):
            kinds = [each.type for each in arguments]
            if sign != "LIKE" and len(kinds) != (1 if sign == "negation" else 2):
                raise TypeMismatchError
            if sign in BINDERS:
                return BINDERS[sign](arguments)
            return negation(*kinds) if sign == "negation" else arithmetic(sign, *kinds)

        assert sum(exercise(bound.call, kinds, bound.gives) for kinds, bound in bindings(binder))

    @pytest.mark.parametrize("target", [kind for kind in VALUES if kind != NULL], ids=str)
    def test_of_casts(self, target):
        results = 0
        for source in VALUES:
            try:
                cast = caster(source, target)
            except TypeMismatchError:
                continue
            results += exercise(cast, [source], target)
        assert results


@pytest.mark.parametrize("sign", "+-*/%")
def test_arithmetic_agrees_with_fractions(sign, hostile_context):
    def exact(left, right):
        if sign in "/%":
            return left / right if sign == "/" else left - right * int(left / right)
        return {"+": left + right, "-": left - right, "*": left * right}[sign]

    draw = random.Random(1).randint
    for _ in range(500):
        kinds = [types.decimal(precision := draw(1, 30), draw(0, precision)) for _ in "lr"]
        values = [Decimal(f"{draw(1 - 10**k.precision, 10**k.precision - 1) or 1}e-{k.scale}") for k in kinds]
        bound = arithmetic(sign, *kinds)
        error = abs(Fraction(bound.call(*values)) - exact(*map(Fraction, values)))
        assert error <= (Fraction(1, 2 * 10**bound.gives.scale) if sign == "/" else 0)
    for left, right in itertools.product(range(-7, 8), (-3, -1, 2)):
        assert arithmetic(sign, INTEGER, BIGINT).call(left, right) == int(exact(Fraction(left), right))


@pytest.mark.parametrize(
    ("sign", "left", "right", "gives"),
    [
        ("+", MONEY, INTEGER, "DECIMAL(13, 2)"),
        ("*", MONEY, MONEY, "DECIMAL(7, 4)"),
        ("/", MONEY, BIGINT, "DECIMAL(23, 22)"),
        ("%", BIGINT, MONEY, "DECIMAL(3, 2)"),
        ("-", MONEY, DOUBLE, "DOUBLE"),
        ("/", INTEGER, BIGINT, "BIGINT"),
        ("+", NULL, STRING, "STRING"),
        ("*", NULL, NULL, "NULL"),
    ],
)
def test_arithmetic_has_ksqldbs_result_types(sign, left, right, gives):
    assert str(arithmetic(sign, left, right).gives) == gives


def test_dividing_by_zero_fails_except_for_doubles():
    for sign, kind in itertools.product("/%", (INTEGER, MONEY)):
        with pytest.raises(ZeroDivisionError):
            arithmetic(sign, kind, INTEGER).call(VALUES[kind][1], 0)
    divide, remainder = (arithmetic(sign, DOUBLE, INTEGER).call for sign in "/%")
    assert exactly([divide(-1.0, 0), divide(0.0, 0), remainder(1.0, 0)]) == ["-inf", "nan", "nan"]


@pytest.mark.parametrize(
    ("source", "target"),
    [(BOOLEAN, INTEGER), (INTEGER, BOOLEAN), (STRING, PAIR), (types.array_of(PAIR), types.array_of(INTEGER))],
)
def test_a_cast_that_ksqldb_lacks_is_refused(source, target):
    with pytest.raises(TypeMismatchError, match="cannot be cast"):
        caster(source, target)


@pytest.mark.parametrize(
    "text", ["1e999999999", "1e" + "9" * 30, "9" * 1_000_000, "1_0", "NaN", "٣", ""], ids=len
)
@pytest.mark.parametrize("target", [INTEGER, DOUBLE, MONEY], ids=str)
def test_text_that_is_no_number_of_the_type_fails(text, target):
    with pytest.raises(ValueError, match="not a number that fits"):
        caster(STRING, target)(text)


@pytest.mark.parametrize(
    ("call", "result"),
    [
        (("ROUND", 0.49999999999999994), 0),
        (("ROUND", -1.5), -1),
        (("ROUND", 1.005, 2), 1.01),
        (("ROUND", 1.5, 2**62), 1.5),
        (("ROUND", 2**63 - 1), 2**63 - 1),
        (("TRUNC", 1.5, -(2**62)), 0.0),
        (("POWER", 9, 2**62), math.inf),
        (("ARRAY_SORT", [2.0, math.nan, None, 1.0]), [1.0, 2.0, math.nan, None]),
        (("ARRAY_DISTINCT", [[float("nan")], [float("nan")], None]), [[math.nan], None]),
        (("ARRAY_REMOVE", [1, 2], 2.0), [1]),
        (("ARRAY_CONCAT", None, [1]), [1]),
        (("GENERATE_SERIES", 2, 0), [2, 1, 0]),
        (("SLICE", [1, 2], 1, 3), None),
        (("[]", [1, 2], 0), None),
        (("[]", [1, 2], -3), None),
        (("SUBSTRING", "abc", -2, 1), "b"),
        (("SUBSTRING", "abc", 0, 2), "ab"),
        (("INSTR", "aaaa", "aa", 1, 3), 3),
        (("INSTR", "abab", "ab", -2), 1),
        (("CHR", "\\ud83d\\ude00"), "😀"),
        (("LIKE", "a\\b", "a\\_"), True),
        (("REGEXP_EXTRACT", "a", "a", 1), None),
        (("REGEXP_EXTRACT_ALL", "(a)?é", "éaé", 1), [None, "a"]),
        (("EXTRACTJSONFIELD", '{"a.b": [{"c": [1, "é"]}]}', '$["a.b"].0'), '{"c":[1,"é"]}'),
        (("IS_JSON_STRING", "NaN"), False),
        (("IS_JSON_STRING", json.dumps(["[" * 200, *[[]] * 200])), True),
        (("JSON_ARRAY_CONTAINS", "[true]", 1), False),
        (("JSON_ARRAY_CONTAINS", "[1e999999999, 2]", 2), True),
        (
            ("TIMESTAMPTOSTRING", 1720000000120, "uuuu 'u' h a S z Z", "Europe/Paris"),
            "2024 u 11 AM 1 CEST +0200",
        ),
        (("STRINGTOTIMESTAMP", "2024-07-03 11:46:40.12", "yyyy-MM-dd HH:mm:ss.SS", "CET"), 1720000000120),
        (("STRINGTOTIMESTAMP", "1970-01-01T01+01:00", "yyyy-MM-dd'T'HHXXX", "Asia/Tokyo"), 0),
        (("STRINGTOTIMESTAMP", "70", "yy"), 3155760000000),
        (("URL_EXTRACT_QUERY", "http://example.com"), None),
    ],
    ids=lambda each: each[0] if isinstance(each, tuple) else "",
)
def test_edge_cases(call, result):
    assert exactly(run(*call)) == exactly(result)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (("LPAD", "", 2**62, "x"), "limit"),
        (("REPLACE", "a" * 2000, "a", "b" * 2000), "limit"),
        (("REGEXP_REPLACE", "a" * 2000, "a", "b" * 2000), "limit"),
        (("CONCAT", "a" * 600_000, "a" * 600_000), "limit"),
        (("CONCAT_WS", "a" * 600_000, "", "", ""), "limit"),
        (("ARRAY_JOIN", [1] * 100_000, "a" * 100_000), "limit"),
        (("TO_JSON_STRING", ["a" * 100_000] * 100_000), "limit"),
        (("URL_ENCODE_PARAM", "%" * 400_000), "limit"),
        (("GENERATE_SERIES", -(2**63), 2**63 - 1), "limit"),
        (("ARRAY_CONCAT", [1] * 100_000, [1]), "limit"),
        (("SPLIT", "a" * 100_001, ""), "limit"),
        (("REGEXP_SPLIT_TO_ARRAY", "," * 100_000, ","), "limit"),
        (("IS_JSON_STRING", "[" * 100_000), "limit"),
        (("INSTR", "a" * 1_000_000, "a" * 500_000, 1, 400_000), "too long"),
        (("REGEXP_EXTRACT", "(a{1,30}){1,30}b", "a" * 1_000_000), "too long"),
        (("STRINGTOTIMESTAMP", "2023-02-30", "yyyy-MM-dd"), "does not exist"),
        (("STRINGTOTIMESTAMP", "2023 AD", "yyyy"), "goes on"),
        (("GENERATE_SERIES", 1, 5, -1), "step"),
        (("URL_EXTRACT_HOST", "http://a b"), "not a valid URL"),
    ],
    ids=lambda each: each[0] if isinstance(each, tuple) else "",
)
def test_a_call_fails_and_says_why(call, cause):
    with pytest.raises(ValueError, match=cause):
        run(*call)


def test_a_cast_cannot_multiply_a_collections_size():
    wide = DataType("STRUCT", fields=tuple((f"F{number}", INTEGER) for number in range(1000)))
    for target in (types.array_of(wide), STRING):
        with pytest.raises(ValueError, match="limit"):
            caster(types.array_of(PAIR), target)([{"A": 1, "B": "b" * 1000}] * 100_000)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (("REGEXP_EXTRACT", f"({SECRET}", ""), "the pattern is not valid: missing \\)"),
        (("REGEXP_SPLIT_TO_ARRAY", "", f"(?={SECRET})"), "lookaround"),
        (("REGEXP_REPLACE", "", SECRET, "$1"), "no group"),
        (("LIKE", "", "%", SECRET), "one character"),
        (("EXTRACTJSONFIELD", "", f"$.{SECRET}[*]"), "wildcard"),
        (("TIMESTAMPTOSTRING", 0, f"'{SECRET}"), "never closed"),
        (("TIMESTAMPTOSTRING", 0, "yyyy-MM]"), "with no"),
        (("STRINGTOTIMESTAMP", "", "yyyy", f"../{SECRET}"), "time zone"),
        (("ARRAY_SORT", [1], SECRET), "ASC or DESC"),
        (("GEO_DISTANCE", 0, 0, 0, 0, SECRET), "KM or MILES"),
        (("MASK_LEFT", "", 1, ""), "one character"),
        (("SUBSTRING", 1), r"takes \(STRING, integer, \[integer\]\), not \(BIGINT\)"),
        (("GREATEST", 1, SECRET), "no type in common"),
    ],
)
def test_bad_constants_and_types_are_refused_as_the_query_is_read(call, cause):
    name, *values = call
    with pytest.raises(TypeMismatchError, match=cause) as refusal:
        BINDERS[name]([Argument(kind_of(each), each) for each in values])
    assert SECRET not in str(refusal.value)


def test_only_the_clock_and_chance_are_unsteady():
    unsteady = {name for name, binder in SCALARS.items() if not next(bindings(binder))[1].deterministic}
    assert unsteady == {"RANDOM", "UUID", "UNIX_TIMESTAMP", "UNIX_DATE"}


def test_a_distance_with_a_null_unit_is_in_kilometres():
    assert evaluate("GEO_DISTANCE(0, 0, 0, 90, NULL)") == pytest.approx(6371 * math.pi / 2)
    assert evaluate("GEO_DISTANCE(0, 0, NULL, 90, 'km')") is None
