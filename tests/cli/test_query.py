"""`eventproc query`, over files, pipes and topics."""

import json
import os
import pty
import re
import signal
import subprocess
import sys

import pytest

from eventproc import EventData, EventHubClient
from eventproc.cli.commands.query import files
from eventproc.cli.json_lines import MAX_LINE
from eventproc.model.timing import wall_ms
from eventproc.query import QueryEngine
from tests import ROOT
from tests.conftest import extra, on_logs
from tests.support import cli as support
from tests.support.cli import ended, files_under, next_line

DEFAULT_LOG = "local"
cli = support.cli

ACCESS_LOG = ROOT / "samples/access_log.jsonl"
PER_MINUTE = "SELECT COUNT(*) AS n FROM hits.win:time_batch(1 min)"
NINE_O_CLOCK = 1_738_314_000_000


def written(*lines):
    """Returns the file's name. A dict is written as JSON."""
    with open("in.jsonl", "wb") as file:
        file.writelines(
            (each if type(each) is bytes else json.dumps(each).encode()) + b"\n" for each in lines
        )
    return file.name


def column(result, name="n"):
    return [row[name] for row in result.values]


def counts(result):
    return result.err.splitlines()[-1]


def piped(cli, text, *words, **options):
    return cli.start("query", text, "-", *words, **{"stdin": subprocess.PIPE} | options)


def feed(process, event):
    print(json.dumps(event), file=process.stdin, flush=True)


async def send(client, *events, partition=0):
    bodies = [each if type(each) is bytes else json.dumps(each) for each in events]
    await client.create_producer(partition).send(list(map(EventData, bodies)))


@pytest.fixture
async def hits(client, topic):
    """A topic with n from 0 to 4. Gives the flag that names it."""
    await client.create_topic(partitions=1)
    await send(client, *({"n": n} for n in range(5)))
    return f"--topic={topic}"


async def test_a_file_gives_json_lines_and_counts_and_writes_nothing(cli):
    result = await cli("query", "SELECT path, status FROM hits WHERE status > 502", ACCESS_LOG)
    assert result.values == [{"path": "/checkout", "status": 503}] * 2
    assert result.err.splitlines() == [
        "eventproc: skipping events (missing field: path): an event has no path; "
        "NULLABLE(path) lets it through",
        "28 events in, 2 rows out, 1 skipped (missing field: path)",
    ]
    assert list(cli.home.iterdir()) == []


async def test_the_file_may_follow_a_flag(cli):
    assert column(await cli("query", PER_MINUTE, "--time-field", "time", ACCESS_LOG)) == [10, 10, 8]


async def test_stdin_is_read_if_no_log_is_set(cli, monkeypatch):
    monkeypatch.delenv("EVENTPROC_LOG")
    with ACCESS_LOG.open() as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        assert column(await cli("query", PER_MINUTE, "--time-field=time")) == [10, 10, 8]
    assert "the log is missing" in await cli.refusal("query", PER_MINUTE, "--no-follow", status=2)


async def test_a_misspelt_field_is_not_silence(cli):
    result = await cli("query", "SELECT ip FROM hits WHERE stauts = 200", ACCESS_LOG)
    assert result.out == "" and "did you mean status?" in result.err
    assert counts(result) == "28 events in, 0 rows out, 28 skipped (missing field: stauts)"


async def test_an_error_shows_its_place_also_beside_a_url(cli):
    result = await cli("query", "SELECT *\nFROM hits WHERE ref = 'https://a' an n = 1", ACCESS_LOG, status=1)
    assert result.out == "" and result.err.splitlines() == [
        "eventproc: line 2, column 35: 'an' is not understood here; did you mean AND?",
        "  FROM hits WHERE ref = 'https://a' an n = 1",
        "                                    ^",
    ]
    assert "<URL>" in (await cli("query", "SELECT * FROM hits", "redis://me:s3cret@host", status=1)).err
    assert "s3cret" not in (await cli("query", "redis://me:s3cret@host", status=1)).err


@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        ("nothing.jsonl", 1, "cannot read nothing.jsonl"),
        (".", 1, "Is a directory"),
        ("", 2, "FILE is empty"),
        ("- --json --table", 2, "not allowed with"),
        ("- --limit 0", 2, "1 or more"),
        ("- --field n", 2, "NAME=TYPE"),
        ("- --field n=int", 2, "did you mean 'integer'"),
        ("- --from earliest", 2, "--from is not for a file"),
        ("- --no-follow", 2, "--no-follow is not for a file"),
        ("- --time-unit s", 2, "pass both"),
        ("--time-field t", 2, "--time-field is not for topics: name a FILE"),
        ("--topic hist=t", 2, "the targets are hits"),
        ("--topic a --topic b", 2, "two topics"),
    ],
)
async def test_a_mistake_gives_one_line(cli, words, status, said):
    assert said in await cli.refusal("query", "SELECT n FROM hits", *words.split(" "), status=status)


async def test_explain_reads_nothing(cli):
    result = await cli("query", PER_MINUTE, "nothing.jsonl", "--explain")
    assert "runs on one worker" in result.out and "time_batch" in result.out and result.err == ""


@pytest.mark.parametrize(
    ("line", "said"),
    [
        (b'{"n": 2},', "remove the last comma"),
        (b'{"n": 2,}', "remove the last comma"),
        (b"```json", "with no other text"),
        (b'[{"n": 2}]', "jq -c '.[]'"),
        (b'{"n": 2}\r{"n": 2}', "not CR alone"),
        (b'{"n": "caf\xe9"}', "not UTF-8"),
    ],
)
async def test_a_bad_line_is_named_and_counted_and_the_rest_is_read(cli, line, said):
    result = await cli(
        "query", "SELECT n FROM hits", written(b'\xef\xbb\xbf{"n": 1}\r', b" ", line, {"n": 3})
    )
    assert column(result) == [1, 3] and "line 3 " in result.err and said in result.err
    assert counts(result) == "3 events in, 2 rows out, 1 skipped (not a JSON object: input)"


async def test_a_file_with_no_good_line_fails_and_an_empty_one_does_not(cli):
    result = await cli("query", "SELECT n FROM hits", written(b"{", b'  "n": 1', b"}"), status=1)
    assert "no line could be used: line 1" in result.err and "each event on one line" in result.err
    assert await cli("query", "SELECT n FROM hits", written()) == (0, "", "0 events in, 0 rows out\n")


async def test_an_overlong_line_ends_it_after_the_rows_before(cli):
    result = await cli("query", "SELECT n FROM hits", written({"n": 1}, {"n": "x" * MAX_LINE}), status=1)
    assert column(result) == [1] and "line 2 is longer" in result.err


@pytest.mark.parametrize(
    ("time", "unit"),
    [
        ("2025-01-31T09:00:00Z", "s"),
        ("2025-01-31 14:30:00+05:30", None),
        (NINE_O_CLOCK, None),
        (str(NINE_O_CLOCK), None),
        (NINE_O_CLOCK / 1000, "s"),
    ],
)
async def test_the_forms_of_a_time(cli, time, unit):
    flags = ["--time-field=meta.at", *[f"--time-unit={unit}"] * bool(unit)]
    result = await cli(
        "query", "SELECT CURRENT_TIMESTAMP() AS n FROM hits", written({"meta": {"at": time}}), *flags
    )
    assert column(result) == [NINE_O_CLOCK]


@pytest.mark.parametrize(
    ("event", "status", "said"),
    [
        ({"Time": 5}, 1, "line 1 has no time; did you mean Time?"),
        ({"at": 5, "n": 1}, 1, "line 1 has no time; it has at, n"),
        ({"time": "2025-01-31T09:00:00"}, 1, "with a zone"),
        ({"time": NINE_O_CLOCK * 1000}, 1, "neither milliseconds since 1970"),
        ({"time": NINE_O_CLOCK // 1000}, 2, "pass --time-unit s"),
    ],
)
async def test_a_time_is_not_guessed(cli, event, status, said):
    result = await cli("query", PER_MINUTE, written(event), "--time-field=time", status=status)
    assert result.out == "" and said in result.err.splitlines()[-1]


async def test_lines_without_a_time_or_out_of_order_are_counted(cli):
    name = written({"t": 0}, {"t": 61_000}, {"t": 59_000}, {"t": None})
    result = await cli("query", PER_MINUTE, name, "--time-field=t")
    assert column(result) == [1, 2] and "line 3 is 2.0 s older" in result.err
    assert counts(result) == "4 events in, 2 rows out, 1 skipped (no time: t), 1 out of order"


async def test_a_query_by_the_clock_says_that_a_file_has_no_times(cli):
    result = await cli("query", PER_MINUTE, ACCESS_LOG)
    assert column(result) == [28] and "pass --time-field" in result.err


async def test_a_last_batch_that_is_not_full_is_not_dropped_in_silence(cli):
    result = await cli("query", "SELECT COUNT(*) AS n FROM hits.win:length_batch(20)", ACCESS_LOG)
    assert (
        column(result) == [20] and "win:time_length_batch" in result.err and "--time-field" not in result.err
    )
    result = await cli("query", "SELECT COUNT(*) AS n FROM hits.win:time_length_batch(1 day, 20)", ACCESS_LOG)
    assert column(result) == [20, 8] and "not full" not in result.err


async def test_each_target_gets_every_line_which_counts_once(cli):
    text = (
        "SELECT a.n AS n FROM PATTERN [EVERY a=orders(kind = 'order') -> payments(kind = 'paid' AND n = a.n)]"
    )
    events = [{"kind": kind, "n": n} for kind, n in [("paid", 1), ("order", 1), ("order", 2), ("paid", 2)]]
    result = await cli("query", text, written(*events))
    assert column(result) == [2] and counts(result) == "4 events in, 1 row out"


async def test_a_join_may_give_more_rows_than_can_wait(cli, monkeypatch):
    monkeypatch.setattr(files, "DEFAULT_WAITING", 1000)
    monkeypatch.setattr(files, "_ENOUGH_ROWS", 100)
    text = "SELECT a.n AS n FROM hits.win:keepall() AS a, hits.win:keepall() AS b"
    result = await cli("query", text, written(*({"n": n} for n in range(50))), "--max-state=1000")
    assert len(result.values) == 2500


async def test_field_declares_a_type(cli):
    text, name = "SELECT ms + 1 AS n FROM hits", written({"ms": "-"}, {"ms": "9"}, {"ms": 10})
    result = await cli("query", "SELECT MAX(ms) FROM hits", name)
    assert "warning (read as text: ms)" in result.err and "declare its type with --field" in result.err
    result = await cli("query", text, name, "--field=ms=integer", "--field=mss=float")
    assert column(result) == [10, 11] and counts(result).endswith("1 skipped (wrong type: ms)")
    assert "--field mss has no effect" in result.err and "did you mean 'ms'" in result.err
    assert (
        "column 8: ms is declared as a string"
        in (await cli("query", text, name, "--field=ms=string", status=1)).err
    )


async def test_control_characters_are_spelt_out(cli):
    event = {"a\x1b[2J": "\x1b]0;x\x07\n\x7f\x9b\u202e é😀", "b": ["\x9b"]}
    as_json = await cli("query", "SELECT * FROM hits", written(event))
    assert as_json.values == [event] and as_json.out.isascii() and as_json.out[:-1].isprintable()
    header, row = (await cli("query", "SELECT * FROM hits", written(event), "--table")).out.splitlines()
    assert header.split() == [r"a\x1b[2J", "b"] and row == r'\x1b]0;x\x07\n\x7f\x9b\u202e é😀  ["\x9b"]'


async def test_a_table_has_times_and_repeats_its_header_for_other_columns(cli):
    assert (await cli("query", PER_MINUTE, ACCESS_LOG, "--time-field=time", "--table", "--limit=2")).out == (
        "TIME                      n\n2025-01-31T09:01:00.000Z  10\n2025-01-31T09:02:00.000Z  10\n"
    )
    result = await cli("query", "SELECT * FROM hits", written({"a": 1}, {"a": None}, {"b": True}), "--table")
    assert result.out == "a\n1\nnull\n\nb\ntrue\n"


async def test_on_an_open_pipe_rows_and_causes_come_at_once_and_timers_fire(cli):
    process = piped(cli, "SELECT a.n AS n FROM PATTERN [EVERY a=hits -> timer:interval(50 msec)]")
    for n in 1, 2:
        feed(process, {"n": n})
        assert json.loads(await next_line(process.stdout)) == {"n": n}
    feed(process, {"m": 3})
    assert "missing field: n" in await next_line(process.stderr)
    assert await ended(process) == (0, "", "3 events in, 2 rows out, 1 skipped (missing field: n)\n")


async def test_a_quiet_pipe_that_does_not_block_has_not_ended_and_limit_ends_it(cli):
    reader, writer = os.pipe()
    os.set_blocking(reader, False)
    with open(reader) as stdin, open(writer, "wb", buffering=0) as pipe:
        process = piped(cli, "SELECT n FROM hits", "--limit=2", stdin=stdin)
        for line in '{"n":1}', '{"n":2}':
            pipe.write(f"{line}\n".encode())
            assert await next_line(process.stdout) == line
        assert await ended(process) == (0, "", "2 events in, 2 rows out\n")


@pytest.mark.slow
async def test_a_terminal_gets_a_live_table(cli):
    ours, theirs = pty.openpty()
    with open(ours, "rb", buffering=0) as screen, open(theirs, "wb") as terminal:
        process = piped(cli, "SELECT path, n FROM hits", stdout=terminal)
        feed(process, {"path": "/", "n": 1})
        assert [await next_line(screen) for _ in range(2)] == ["path  n", "/     1"]
        feed(process, {"path": "/a", "n": 2})
        assert await next_line(screen) == "/a    2"
        feed(process, {"path": "/longer", "n": 3})
        assert [await next_line(screen) for _ in range(3)] == ["", "path     n", "/longer  3"]
        assert (await ended(process)).status == 0
        cli.start("query", "SELECT status FROM hits", ACCESS_LOG, "--json", "--limit=1", stdout=terminal)
        assert await next_line(screen) == '{"status":200}'


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
async def test_a_signal_on_an_open_pipe_gives_the_counts(cli, how):
    reader, writer = os.pipe()
    with open(reader) as stdin, open(writer, "wb", buffering=0) as pipe:
        process = piped(cli, "SELECT n FROM hits", stdin=stdin)
        pipe.write(b'{"n": 1}\n')
        await next_line(process.stdout)
        process.send_signal(how)
        assert await ended(process) == (128 + how, "", "1 event in, 1 row out\n")


@pytest.mark.parametrize("source", ["file", "topic"])
async def test_a_reader_that_has_gone_ends_it_quietly(cli, hits, source):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as stdout:
        process = cli.start(
            "query", "SELECT * FROM hits", ACCESS_LOG if source == "file" else hits, stdout=stdout
        )
    result = await ended(process)
    assert result.status == 141 and result.err.count("\n") == 1 and " in, " in result.err


@pytest.mark.parametrize(("stream", "file"), [("stdin", "-"), ("stdout", ACCESS_LOG)])
async def test_a_stream_that_was_closed_from_the_start_is_named(cli, monkeypatch, stream, file):
    with monkeypatch.context() as patch:
        patch.setattr(sys, stream, None)
        result = await cli("query", "SELECT ip FROM hits", file, status=1)
    assert result.err.splitlines()[-1].startswith("eventproc: cannot") and "is closed" in result.err


@pytest.mark.parametrize("source", ["file", "topic"])
@pytest.mark.parametrize(("flag", "low", "high"), [("--max-state", 3, 100), ("--max-state-bytes", 400, 9999)])
async def test_a_limit_on_state_stops_it_and_names_the_flag(cli, hits, source, flag, low, high):
    words = [written(*({"n": n} for n in range(5)))] if source == "file" else [hits, "--no-follow"]
    text = "SELECT MEDIAN(n) AS n FROM hits.win:keepall()"
    error = (await cli("query", text, *words, f"{flag}={low}", status=1)).err
    assert re.search(r"command line: ([\w-]+)", error)[1] == flag
    assert column(await cli("query", text, *words, f"{flag}={high}"))[-1] == 2


@on_logs("local", "kafka")
async def test_a_topic_from_a_position_to_its_end_or_a_limit(cli, hits):
    text = "SELECT n FROM hits"
    result = await cli("query", text, hits, "--no-follow")
    assert column(result) == [0, 1, 2, 3, 4] and result.err == "5 events in, 5 rows out\n"
    assert column(await cli("query", text, hits, "--no-follow", "--from=3")) == [3, 4]
    assert column(await cli("query", text, hits, "--no-follow", "--from=latest")) == []
    assert column(await cli("query", text, hits, "--limit=2")) == [0, 1]
    assert "between 0 and 5" in (await cli("query", text, hits, "--from=9", status=1)).err


@on_logs("local", "kafka")
async def test_two_topics_are_joined_and_no_topic_is_made(cli, url, hits, topic):
    async with EventHubClient(url, f"{topic}-names") as names:
        await names.create_topic(partitions=2)
        await send(names, {"n": "1", "name": "one"}, b"not JSON")
        await send(names, {"n": "3", "name": "three"}, partition=1)
    before = await cli("topics", "list")
    text = "SELECT b.name AS name FROM a.win:keepall(), b.win:keepall() WHERE a.n = b.n"
    flags = [f"--topic=a={topic}", f"--topic=b={topic}-names", "--field=n=integer", "--no-follow"]
    result = await cli("query", text, *flags)
    assert sorted(column(result, "name")) == ["one", "three"]
    assert counts(result) == f"8 events in, 2 rows out, 1 skipped (not a JSON object: {topic}-names)"
    assert await cli("topics", "list") == before
    assert "TARGET=TOPIC" in await cli.refusal("query", text, hits, status=2)


@pytest.mark.slow
@on_logs("local", extra("kafka"))
async def test_a_topic_is_followed_until_ctrl_c_and_its_batches_end_while_it_is_quiet(cli, client, hits):
    text = "SELECT SUM(n) AS n FROM hits(n > 3).win:time_batch(100 msec) HAVING COUNT(*) > 0"
    process = cli.start("query", text, hits)
    assert await next_line(process.stdout) == '{"n":4}'
    await send(client, {"N": 1}, {"n": 7})
    assert "missing field: n" in await next_line(process.stderr)
    assert await next_line(process.stdout) == '{"n":7}'
    process.send_signal(signal.SIGINT)
    result = await ended(process)
    assert result.status == 130 and result.err.startswith(
        "7 events in, 2 rows out, 1 skipped (missing field: n)"
    )


@pytest.mark.slow
@on_logs("local")
async def test_max_delay_ends_the_wait_for_late_events(cli, client, hits):
    text = f"SELECT SUM(n) AS n FROM hits(n > 3).win:time_batch(1 hour, {wall_ms() + 1}L)"
    result = await cli("query", text, hits, "--max-delay=0", "--limit=1")
    assert column(result) == [4]


@on_logs("local", "kafka")
async def test_a_misspelt_target_is_an_error(cli, hits):
    said = await cli.refusal("query", "SELECT n FROM hist")
    assert "topic 'hist' does not exist" in said and "--topic" in said


async def test_the_stores_catalog_gives_topics_and_types_and_is_left_alone(cli, hits, topic):
    QueryEngine(partition_manager=cli.store).open_target("hits", {"n": "string"}, topic=topic)
    before, words = files_under(cli.home / "store"), ["SELECT n FROM hits", "--no-follow", "--from=4"]
    assert column(await cli("query", *words, "--store=file://store")) == ["4"]
    assert (await cli("query", *words, "--field=n=float")).out == '{"n":4.0}\n'
    assert files_under(cli.home / "store") == before
    result = await cli("query", *words, hits, "--store=file://typo")
    assert column(result) == [4] and "check --store" in result.err and not (cli.home / "typo").exists()
