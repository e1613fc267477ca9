"""`event.value`, `EventData.of` and pydantic models, with no log."""

import copy
import math
import pickle
import subprocess
import sys
import traceback
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from typing import Annotated, Literal
from uuid import UUID

import msgspec
import pydantic
import pytest
from pydantic import BaseModel, Field, SecretStr

from eventproc import ConfigurationError, EventData, EventProcError, RegistryError, Serde, SerdeError, Serdes
from eventproc.model.event_serdes import EventSerdes
from eventproc.model.events import Origin, make_event, make_lean_event
from eventproc.streams import StreamsBuilder
from eventproc.testing import TopologyTestDriver
from tests import ROOT


@dataclass
class Order:
    id: int
    total: Decimal


class OrderStruct(msgspec.Struct):
    id: int
    total: Decimal


class OrderModel(BaseModel):
    id: int
    total: Decimal


class Details:
    def of(self, offset):
        return 5, (("h", b"1"),)


def received(body, key=None, *, lean=False, value_serde=None, key_serde=None):
    origin = EventSerdes(key_serde, value_serde).bind(Origin("orders", "2"))
    if lean:
        return make_lean_event(body, key, 7, origin, Details())
    return make_event(body, key, 7, *Details().of(7), origin)


def encoded(value, key=None, *, value_serde=None, key_serde=None):
    return EventSerdes(key_serde, value_serde).encode([EventData.of(value, key)], "orders")[0]


def raising(error):
    def fail(_):
        raise error

    return Serde(fail, fail)


@pytest.mark.parametrize("lean", [False, True])
def test_a_key_and_a_value_are_decoded_on_first_use_and_once(lean):
    calls = []
    serde = Serde(bytes, lambda data: calls.append(data))  # None is a result too
    event = received(b"v", b"k", lean=lean, value_serde=serde, key_serde=serde)
    assert (event.body, event.key, calls) == (b"v", b"k", [])
    assert (event.value, event.value, calls) == (None, None, [b"v"])
    assert (event.decoded_key, event.decoded_key, calls) == (None, None, [b"v", b"k"])


def test_with_no_serdes_a_value_is_json_and_a_key_is_text():
    event = EventData('{"a": [1]}', "Zoë")
    assert (event.value, event.decoded_key) == ({"a": [1]}, "Zoë")
    assert event.value is event.value
    assert received(b"\xef\xbb\xbf[1]").value == [1]
    assert math.isnan(received(b"NaN", value_serde=Serdes.json).value)
    sent = encoded({"a": OrderModel(id=1, total="2.50")}, "Zoë")
    assert (sent.body, sent.key) == (b'{"a":{"id":1,"total":"2.50"}}', "Zoë".encode())
    assert encoded("text", b"\xff").key == b"\xff"


def test_a_null_never_reaches_a_serde():
    serdes = dict.fromkeys(["value_serde", "key_serde"], raising(AssertionError()))
    event, sent = received(None, **serdes), encoded(None, **serdes)
    assert (event.value, event.decoded_key, sent.body, sent.key) == (None,) * 4


@pytest.mark.parametrize("kind", [Order, OrderStruct, OrderModel])
def test_a_typed_value_comes_back_and_a_bad_one_names_its_place_and_field(kind):
    order, serde = kind(id=1, total=Decimal("2.50")), Serdes.of(kind)
    assert received(encoded(order, value_serde=serde).body, value_serde=serde).value == order
    with pytest.raises(SerdeError, match=r"value at orders/2 offset 7: .*`\$\.id`"):
        _ = received(b'{"id": "x", "total": "1"}', value_serde=serde).value
    with pytest.raises(SerdeError, match=r"topic 'orders': .*`\$\.id`.*value_serde="):
        encoded({"id": "x", "total": "1"}, value_serde=serde)


def test_an_error_with_no_serde_says_which_to_set():
    with pytest.raises(SerdeError, match="no value_serde, it must be JSON"):
        _ = received(b"words").value
    with pytest.raises(SerdeError, match=r"not UTF-8\. With no key_serde"):
        _ = received(None, b"\xff").decoded_key
    with pytest.raises(SerdeError, match="no key_serde, a key must be str or bytes"):
        encoded({}, 5)
    with pytest.raises(SerdeError, match=r"use EventData\(body\)"):
        encoded(b"raw")
    with pytest.raises(SerdeError, match="a object cannot be written as JSON"):
        encoded(object())
    with pytest.raises(SerdeError, match=r"pass event\.decoded_key"):
        encoded({}, b"\0\0\0\1", key_serde=Serdes.integer)


@pytest.mark.parametrize("error", [RegistryError("away"), ConnectionError(), TimeoutError()])
def test_a_serdes_outage_is_not_taken_for_bad_data(error):
    with pytest.raises(type(error)):
        _ = received(b"1", value_serde=raising(error)).value
    with pytest.raises(type(error)):
        encoded(1, value_serde=raising(error))


@pytest.mark.parametrize("schema_id", [1, 49, 100_001])
@pytest.mark.parametrize("rest", [b"\x02\x06ann", b'{"id":1}', b"\0", b"abc", b""])
def test_every_json_reader_says_when_it_meets_registry_framing(schema_id, rest):
    body = schema_id.to_bytes(5) + rest
    serdes = Serdes.json, Serdes.of(Order), Serdes.of(OrderModel)
    for read in [lambda it: EventData(it).json(), lambda it: EventData(it).value] + [
        serde.deserialize for serde in serdes
    ]:
        with pytest.raises(ValueError, match=rf"framing \(schema id {schema_id}\).*Serdes\.avro"):
            read(body)


def test_json_that_starts_with_zero_bytes_is_still_json():
    assert EventData('{"a": 1}'.encode("utf-32-be")).value == {"a": 1}


@pytest.mark.parametrize("lean", [False, True])
@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
def test_a_copy_has_the_same_value_although_its_serde_cannot_be_pickled(clone, lean):
    serde = Serde(bytes, lambda data: [int(data)])
    same = clone(received(b"5", b"x", lean=lean, value_serde=serde, key_serde=serde))
    assert (same.value, same.body, same.offset, same.topic, same.timestamp) == ([5], b"5", 7, "orders", 5)
    assert same.headers == {"h": b"1"}
    for event in same, clone(same):
        with pytest.raises(SerdeError, match="key at orders/2 offset 7"):
            _ = event.decoded_key
    assert clone(received(b"[1]", lean=lean)).value == clone(EventData("[1]")).value == [1]
    assert clone(EventData.of([1], "k")).value == [1]


def test_a_deep_copy_has_its_own_value():
    (event := received(b"[1]")).value.append(2)
    copy.deepcopy(event).value.append(3)
    assert event.value == [1, 2]


def test_an_event_that_is_not_encoded_yet_never_passes_for_a_tombstone():
    event = EventData.of({"card": 4242}, "ann", {"h": "1"}, datetime(1970, 1, 1, 0, 0, 1, tzinfo=UTC))
    assert isinstance(event, EventData)
    assert (event.value, event.decoded_key, event.offset, event.topic) == ({"card": 4242}, "ann", None, None)
    assert repr(event) == "<EventData of a dict>"
    for name in "body", "key":
        with pytest.raises(ConfigurationError, match="no bytes until it is sent"):
            getattr(event, name)
    (sent,) = EventSerdes().encode([event], "t")
    assert (sent.headers, sent.timestamp) == ({"h": b"1"}, 1000)
    with pytest.raises(ConfigurationError, match="value_serde must be one of Serdes"):
        EventData.of(1, value_serde=Order)


def test_the_class_takes_one_type_or_two():
    assert EventData[Order].__origin__ is EventData[Order, int].__origin__ is EventData
    assert EventData[int]("1").value == 1


class Key(BaseModel):
    tags: frozenset[str]
    price: Decimal
    at: datetime
    more: dict[str, int]


def test_equal_keys_have_equal_bytes():
    one, other = (
        encoded(0, key, key_serde=Serdes.json).key for key in ({"a": 1, "b": 2}, {"b": 2.0, "a": 1})
    )
    assert one == other
    noon = datetime(2020, 1, 1, 12, tzinfo=UTC)
    elsewhere = noon.astimezone(timezone(timedelta(hours=2)))
    for key in (
        Key(tags=[*"abcdef"], price="1.50", at=noon, more={"x": 1, "y": 2}),
        Key(tags=[*"fedcba"], price="1.5", at=elsewhere, more={"y": 2, "x": 1}),
    ):
        assert encoded(0, key, key_serde=Serdes.of(Key)).key == (
            b'{"at":"2020-01-01T12:00:00Z","more":{"x":1,"y":2},"price":"1.5","tags":["a","b","c","d","e","f"]}'
        )


class Card(BaseModel):
    kind: Literal["card"]


class Cash(BaseModel):
    kind: Literal["cash"]


class Payment(BaseModel, extra="forbid"):
    amount: int = Field(alias="amountCents", gt=0)
    ratio: float | None = None
    by_user: dict[str, list[int]] = {}
    how: Annotated[Card | Cash, Field(discriminator="kind")] | None = None
    id: UUID | None = None


@dataclass
class Envelope:
    payment: Payment


@pydantic.dataclasses.dataclass
class Positive:
    number: int = Field(gt=0)


class Login(BaseModel):
    password: SecretStr


class Tally(BaseModel):
    total: Decimal = Decimal(0)
    note: str = Field("", exclude=True)


PRIVATE = "ann@example.com"


@pytest.mark.parametrize(
    ("fields", "shown"),
    [
        ({"amountCents": PRIVATE}, r"valid integer.* at `\$\.amountCents`"),
        ({"by_user": {PRIVATE: [1, PRIVATE]}}, r"`\$\.by_user\[\.\.\.\]\[1\]`"),
        ({"how": {"kind": PRIVATE}}, r"Unknown tag - at `\$\.how`"),
        ({"id": PRIVATE}, r"valid UUID - at `\$\.id`"),
        ({"colour": PRIVATE}, r"not permitted - at `\$\.colour`"),
    ],
)
def test_a_models_error_names_the_field_and_shows_no_value(fields, shown):
    value, serde = {"amountCents": 1} | fields, Serdes.of(Payment)
    for fail in (
        lambda: received(msgspec.json.encode(value), value_serde=serde).value,
        lambda: encoded(value, value_serde=serde),
    ):
        with pytest.raises(SerdeError, match=shown) as caught:
            fail()
        assert PRIVATE not in "".join(traceback.format_exception(caught.value))


def test_models_keep_their_aliases_and_numbers_also_inside_other_types():
    payment = Payment(amountCents=5, ratio=math.inf)
    for kind, value in [
        (Payment, payment),
        (list[Payment], [payment]),
        (Card | Payment, payment),
        (Envelope, Envelope(payment)),
    ]:
        serde = Serdes.of(kind)
        assert b'"amountCents":5' in (data := serde.serialize(value))
        assert serde.deserialize(data) == value
    marked = b'\xef\xbb\xbf{"id": 1, "total": 2.5}'
    assert Serdes.of(OrderModel).deserialize(marked) == OrderModel(id=1, total="2.5")
    with pytest.raises(SerdeError, match=r"greater than 0 - at `\$\.number`"):
        Serdes.of(Positive).deserialize(b'{"number": 0}')


def test_a_model_reads_a_decimal_that_is_a_json_number_with_all_its_digits():
    for total in "12345678901234567.89", "0.10":
        order = Serdes.of(OrderModel).deserialize(b'{"id": 1, "total": %b}' % total.encode())
        assert order.total == Decimal(total)


@pytest.mark.parametrize("serde", [None, Serdes.of(Login)])
def test_a_secret_is_not_sent_as_stars(serde):
    with pytest.raises(SerdeError, match="written as stars"):
        encoded(Login(password="hunter2"), value_serde=serde)


def test_a_model_is_kept_in_state_unless_it_would_come_back_changed():
    def add(key, order, tally):
        return Tally(total=tally.total + order.total, note="lost" * (order.id == 0))

    builder, tallies = StreamsBuilder(), Serdes.of(Tally)
    orders = builder.stream("orders", key_serde=Serdes.text, value_serde=Serdes.of(OrderModel))
    orders.group_by_key().aggregate(Tally, add, value_serde=tallies).to_stream().to("totals")
    driver = TopologyTestDriver(builder.build())
    for number in 1, 2:
        driver.send("orders", OrderModel(id=number, total="1.10"), "ann")
    assert driver.read("totals", value_serde=tallies)[-1].value == Tally(total="2.20")
    with pytest.raises(EventProcError, match="would come back with another value"):
        driver.send("orders", OrderModel(id=0, total="1"), "ann")


@pytest.mark.slow
def test_pydantic_is_not_imported_for_other_types():
    code = "import sys, eventproc; eventproc.Serdes.of(list[int]); assert 'pydantic' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


TYPED = """\
from dataclasses import dataclass
from typing import Any, assert_type
from eventproc import *

@dataclass
class Order:
    id: int

class Typed(PartitionProcessor):
    async def process_event(self, event: EventData[Order]) -> None:
        assert_type(event.value, Order)
        assert_type(event.decoded_key, Any)
        event.value.total  # type: ignore[attr-defined]
        await self.send([event, EventData.of(event.value), EventData.of(5), EventData("x")], topic="t")
        self.update_checkpoint(event)

class Batched(PartitionProcessor):
    def process_events(self, events: list[EventData[Order | None, int]]) -> None:
        assert_type(events[0].value, Order | None)
        assert_type(events[0].decoded_key, int)

class Bare(PartitionProcessor):
    async def process_event(self, event: EventData) -> None:
        assert_type(event.value, Any)

made = EventData("x")
assert_type(EventData.of(Order(1)).value, Order)
EventProcessor("a:1/t", "g", Typed, value_serde=Serdes.of(Order), key_serde=(str.encode, bytes.decode))
EventHubClient("a:1/t", value_serde=Order)  # type: ignore[arg-type]
"""


@pytest.mark.slow
def test_mypy_knows_the_value_that_a_handler_declares(tmp_path):
    (program := tmp_path / "program.py").write_text(TYPED)
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", program]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
