import copy
from datetime import UTC, datetime

import pytest

import eventproc
from eventproc import ConfigurationError, EventData, EventPosition, EventProcError
from eventproc.model.connection import parse_connection


def test_an_event_encodes_text_and_keeps_duplicate_headers():
    moment = datetime(2024, 5, 1, 12, 0, 0, 123000, UTC)
    event = EventData('{"é": 1}', key="k", headers=[("a", "1"), ("a", b"2"), ("b", None)], timestamp=moment)
    assert isinstance(event, EventData)
    assert (event.body, event.key) == ('{"é": 1}'.encode(), b"k")
    assert (event.text(), event.json()) == ('{"é": 1}', {"é": 1})
    assert event.headers == {"a": b"2", "b": None}
    assert event.raw_headers == (("a", b"1"), ("a", b"2"), ("b", None))
    assert (event.timestamp, event.enqueued_time) == (1714564800123, moment)
    assert (event.topic, event.partition_id, event.offset) == (None, None, None)
    assert copy.deepcopy(event).raw_headers == event.raw_headers


def test_a_tombstone_reads_as_none():
    event = EventData(None, key="k")
    assert (event.body, event.text(), event.json()) == (None, None, None)


def test_bad_json_is_a_value_error():
    with pytest.raises(ValueError, match="JSON"):
        EventData("{oops").json()


def test_an_event_is_read_only():
    event = EventData(bytearray(b"x"), headers={"a": "1"})
    for name in "body", "key", "offset", "timestamp", "headers", "topic", "other":
        with pytest.raises(AttributeError):
            setattr(event, name, None)
    with pytest.raises(TypeError):
        event.headers["a"] = b"2"
    assert type(event.body) is bytes


def test_an_events_repr_shows_no_content():
    assert repr(EventData("secret", key="secret", headers={"secret": "secret"})) == "<EventData 6 bytes>"


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: EventData({"a": 1}), "json.dumps"),
        (lambda: EventData("x", key=7), "key must be"),
        (lambda: EventData("x", headers={"a": 1}), "header 'a'"),
        (lambda: EventData("x", headers={1: "a"}), "names must be str"),
        (lambda: EventData("x", headers={"\udc80": "a"}), "not valid UTF-8"),
        (lambda: EventData("x", headers="ab"), "mapping"),
        (lambda: EventData("x", timestamp=1.5), "milliseconds"),
        (lambda: EventData("x", timestamp=1_700_000_000 * 10**9), "at most"),
        (lambda: EventData("x", timestamp=datetime(2024, 1, 1)), "time zone"),
        (lambda: EventPosition.from_offset(-1), "0 or more"),
        (lambda: EventPosition.from_time(datetime(2024, 1, 1)), "time zone"),
    ],
)
def test_bad_values_are_refused_with_the_fix(make, words):
    with pytest.raises(ConfigurationError, match=words):
        make()


@pytest.mark.parametrize(
    ("text", "topic", "servers"),
    [
        ("kafka://a:1,b:2/t", None, (("a", 1), ("b", 2))),
        (" a:1, b:2\n", "t", (("a", 1), ("b", 2))),
        ("KAFKA://[::1]:9092/", "t", (("::1", 9092),)),
        ("kafka://a:1/t", "t", (("a", 1),)),
    ],
)
def test_kafka_connection_strings(text, topic, servers):
    settings = parse_connection(text, topic)
    assert (settings.scheme, settings.servers, settings.topic) == ("kafka", servers, "t")


def test_a_local_directory_is_fixed_when_parsed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert parse_connection("local://my data/log", "t").namespace == str(tmp_path / "my data" / "log")


@pytest.mark.parametrize(
    ("text", "topic", "words"),
    [
        ("", "t", "missing"),
        ("localhost", "t", "host and a port"),
        ("a:99999", "t", "host and a port"),
        ("kafka://user:secret@a:1", "t", "go in the configuration"),
        ("kafka://a:1/t?password=secret", "t", "only a topic"),
        ("amqp://secret", "t", "not understood"),
        ("local://", "t", "not understood"),
        ("Endpoint=sb://x/;SharedAccessKey=secret", "t", "needs SharedAccessKeyName"),
        ("Endpoint=sb://x/", "t", "in quotes"),
        ("Endpoint=;SharedAccessKeyName=a;SharedAccessKey=secret", "t", "starts with Endpoint=sb"),
        ("Endpoint=sb://x/;SharedAccessKeyName=a;SharedAccessKey=secret", None, "topic is missing"),
        ("Endpoint=sb://x/;SharedAccessKeyName=a;SharedAccessKey=secret;EntityPath=u", "t", "only one"),
        ("x.servicebus.windows.net", "t", "needs credential"),
        ("kafka://a:1", None, "topic is missing"),
        ("kafka://a:1/t", "u", "only one"),
        ("memory://m", "a b", "topic name"),
    ],
)
def test_bad_connection_strings_are_explained_and_not_repeated(text, topic, words):
    with pytest.raises(ConfigurationError, match=words) as caught:
        parse_connection(text, topic)
    assert "secret" not in str(caught.value)


def test_every_exported_error_is_an_eventproc_error():
    exported = [getattr(eventproc, name) for name in eventproc.__all__ if name.endswith("Error")]
    assert exported and all(issubclass(error, EventProcError) for error in exported)
