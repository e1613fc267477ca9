"""`eventproc sql` against a real server, from scripts and at a real terminal."""

import asyncio
import json
import os
import pty
import select
import stat
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager, suppress

import pytest

from eventproc.cli import main
from eventproc.ksql import BlockingClient, ClientOptions
from tests.support.cli import Result
from tests.support.query_server import running_server
from tests.support.scripted_server import answering, scripted_server

COMMAND = [sys.executable, "-m", "eventproc", "sql"]
#: Opening it makes the terminal the new session's own, so that Ctrl-C is a signal.
AT_TERMINAL = (
    "import os, sys; os.close(os.open(os.ttyname(0), os.O_RDWR)); os.execv(sys.argv[1], sys.argv[1:])"
)
PASSWORD = "open sesame"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("server")
    add = [*COMMAND[:-1], "users", "add", "ann", "--role=admin", "--users", home / "users"]
    subprocess.run(add, input=PASSWORD.encode(), check=True, capture_output=True)
    with running_server(home, "--users", home / "users") as server:
        yield server


@pytest.fixture(autouse=True)
def environment(server, tmp_path, monkeypatch):
    variables = {
        "EVENTPROC_SERVER": server.url,
        "EVENTPROC_PASSWORD": PASSWORD,
        "HOME": tmp_path,
        "TERM": "dumb",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))


@pytest.fixture
def client(server):
    with BlockingClient(
        ClientOptions(host=server.host, port=server.port, basic_auth=("ann", PASSWORD))
    ) as client:
        yield client


@pytest.fixture
def stream(client):
    name = f"S_{uuid.uuid4().hex[:10].upper()}"
    client.execute_statement(
        f"CREATE STREAM {name} (k STRING KEY, p DECIMAL(30, 2), a ARRAY<STRUCT<x DOUBLE>>) "
        f"WITH (kafka_topic='{name}', value_format='JSON', partitions=1);"
    )
    return name


@pytest.fixture
def sql(capfd):
    def run(*words, status=0):
        result = Result(main(["sql", "--user=ann", *map(str, words)]), *capfd.readouterr())
        assert result.status == status, result
        return result

    return run


class Terminal:
    def __init__(self, process, screen):
        self.process, self._screen, self._unread = process, screen, b""

    def type(self, keys):
        os.write(self._screen, keys.encode())

    def expect(self, text):
        """Gives what was shown before it."""
        deadline = time.monotonic() + 60
        while text.encode() not in self._unread:
            assert time.monotonic() < deadline, self._unread
            if select.select([self._screen], [], [], 1)[0]:
                with suppress(OSError):
                    self._unread += os.read(self._screen, 1 << 16)
                    continue
                pytest.fail(f"it ended after {self._unread!r}")
        before, _, self._unread = self._unread.partition(text.encode())
        return before.decode()

    def run(self, keys):
        self.type(keys + "\r")
        return self.expect("sql> ")


@contextmanager
def terminal():
    screen, device = pty.openpty()
    words = [sys.executable, "-c", AT_TERMINAL, *COMMAND, "--user=ann"]
    with subprocess.Popen(
        words, stdin=device, stdout=device, stderr=device, start_new_session=True
    ) as process:
        os.close(device)
        try:
            yield Terminal(process, screen)
        finally:
            process.kill()
            os.close(screen)


@pytest.mark.slow
def test_a_file_is_split_around_strings_and_comments(sql, stream, tmp_path):
    (tmp_path / "a.sql").write_text(f"""\ufeff-- it's a comment; really
        INSERT INTO {stream} (k, p) VALUES ('a;''b -- c', /* ; */ 1.5);
        SELECT k AS `k;`, p, a FROM {stream}
          EMIT CHANGES LIMIT 1 -- and no semicolon""")
    assert sql("-f", tmp_path / "a.sql").out == "k;         P     A\na;'b -- c  1.50  null\n"


@pytest.mark.slow
def test_json_is_exact_and_no_output_has_a_control_character(sql, client, stream):
    key, price = "\x1b[2J\x9b\u202e\n\x7fé😀", "1234567890123456789012345678.90"
    client.execute_statement(f"INSERT INTO {stream} (k, p) VALUES ('{key}', {price});")
    query = f"SELECT k, p FROM {stream} EMIT CHANGES LIMIT 1;"
    assert sql("-e", query).rows == [[r"\x1b[2J\x9b\u202e\n\x7fé😀", price]]
    out = sql("-e", query, "--json").out
    assert out.isascii() and json.loads(out, parse_float=str) == {"K": key, "P": price}


def test_listings_and_descriptions_are_tables(sql, stream):
    assert [stream, stream, "KAFKA", "JSON"] in sql("-e", "SHOW STREAMS;").rows
    assert [stream, "1", "1"] in sql("-e", "list topics").rows
    assert sql("-e", f"DESCRIBE {stream};").out.splitlines()[:5] == [
        f"STREAM {stream}",
        "COLUMN  TYPE",
        "K       STRING                   KEY",
        "P       DECIMAL(30, 2)",
        "A       ARRAY<STRUCT<X DOUBLE>>",
    ]
    assert ["K", "STRING"] in [
        row[:2] for row in sql("-e", f"EXPLAIN SELECT k FROM {stream} EMIT CHANGES").rows
    ]
    out = sql(
        "-e", f"CREATE TABLE T{stream} AS SELECT k, COUNT(*) AS c FROM {stream} GROUP BY k; SHOW QUERIES"
    ).out
    assert any(line.startswith(f"CTAS_T{stream}") and "PERSISTENT" in line for line in out.splitlines())
    assert sql("-e", "SHOW TABLES;", "--json").values[0]["@type"] == "tables"


def test_functions_are_listed_and_described(sql):
    assert ["EXPLODE", "TABLE", "TABLE"] in sql("-e", "SHOW FUNCTIONS;").rows
    assert sql("-e", "DESCRIBE FUNCTION elt;").out.splitlines() == [
        "SCALAR FUNCTION ELT",
        "The choice at a position, from 1.",
        "  ELT(position INTEGER, choices STRING...) -> STRING",
    ]
    reply = sql("-e", "DESCRIBE FUNCTION count;", "--json").values[0]
    assert (reply["@type"], reply["type"]) == ("describe_function", "AGGREGATE")
    assert [form["argumentTypes"] for form in reply["functions"]] == [[], ["T"]]
    assert "did you mean EXPLODE" in sql("-e", "DESCRIBE FUNCTION explod;", status=1).err


def test_variables_hold_across_statements(sql, stream):
    script = f"DEFINE a = 'it''s'; define b='${{a}}!'; UNDEFINE A; DEFINE s = '{stream}'; SHOW VARIABLES;"
    assert sql("-e", script).rows == [["B", "it's!"], ["S", stream]]
    assert stream in sql("-e", f"DEFINE s = '{stream}'; DESCRIBE ${{s}};").out
    assert "SET 'auto.offset.reset' = 'latest';" in sql("-e", "SET x = 1;", status=1).err


async def test_properties_and_the_last_commands_number_are_passed_on(sql):
    done = {"@type": "currentStatus", "commandStatus": {"status": "SUCCESS", "message": "ok"}}
    script = "SET 'a'='1'; SET /* and */ 'b' = '--'; DROP STREAM x; UNSET 'a'; DROP STREAM y;"
    reply = json.dumps([done | {"commandSequenceNumber": 0}]).encode()
    async with scripted_server(answering(reply)) as (options, seen):
        await asyncio.to_thread(sql, f"--server=127.0.0.1:{options.port}", "-e", script)
    sent = [json.loads(request.body) for request in seen]
    assert [(each["streamsProperties"], each.get("commandSequenceNumber")) for each in sent] == [
        ({"a": "1", "b": "--"}, None),
        ({"b": "--"}, 0),
    ]


def test_a_piped_script_stops_at_its_first_error(client, stream):
    script = f"SHOW TABLES;\nDESCRIBE nothing;\nDROP STREAM {stream};\n"
    result = subprocess.run([*COMMAND, "--user=ann"], input=script, capture_output=True, text=True)
    assert result.returncode == 1 and result.stdout.startswith("NAME")
    assert result.stderr.startswith("eventproc: in the statement at line 2: ") and "NOTHING" in result.stderr
    assert "line 2, column 10:" in result.stderr
    assert stream in [each.name for each in client.list_streams()]


@pytest.mark.parametrize(
    ("flag", "advice"),
    [
        ("--server=http://ann:hush@127.0.0.1", "--user"),
        ("--server=ftp://127.0.0.1", "http://HOST"),
        ("--server=http://127.0.0.1:hush", "http://HOST"),
        ("--user=ann:hush", "EVENTPROC_PASSWORD"),
        ("--ca=ca.pem", "https://"),
    ],
)
def test_a_wrong_flag_is_explained(sql, flag, advice):
    error = sql(flag, "-e", "SHOW STREAMS;", status=2).err
    assert advice in error and "hush" not in error


def test_a_file_that_cannot_be_read_is_named(sql, tmp_path):
    (tmp_path / "latin.sql").write_bytes(b"SELECT '\xe9';")
    assert "latin.sql is not UTF-8" in sql("-f", tmp_path / "latin.sql", status=1).err
    assert "cannot read" in sql("-f", tmp_path / "absent.sql", status=1).err


@pytest.mark.slow
def test_ctrl_c_ends_a_live_query_and_not_the_shell(client, stream):
    with terminal() as shell:
        shell.expect("sql> ")
        shell.type(f"SELECT k FROM {stream}\r")
        shell.expect("...> ")
        shell.type("EMIT CHANGES;\r")
        shell.expect("Ctrl-C ends the query")
        for key in "north", "south":
            client.insert_into(stream, {"k": key})
            shell.expect(key)
        shell.type("\x03")
        assert "Query ended" in shell.expect("sql> ")
        assert "Error: " in shell.run("DESCRIBE nothing;")
        assert "2 rows" in shell.run(f"SELECT k FROM {stream} EMIT CHANGES LIMIT 2;")
        assert any("PUSH" not in shell.run("SHOW QUERIES;") for _ in range(1000))
        shell.type("\x04")
        assert shell.process.wait(60) == 0


@pytest.mark.slow
def test_history_is_private_and_outlasts_the_shell(stream, tmp_path, monkeypatch):
    history = tmp_path / ".eventproc_sql_history"
    with terminal() as shell:
        shell.expect("sql> ")
        assert "UNDEFINE" in shell.run("help")
        assert "DECIMAL" in shell.run(f"DESCRIBE -- which?\r{stream};")
        shell.type("exit\r")
        assert shell.process.wait(60) == 0
    assert stat.S_IMODE(history.stat().st_mode) == 0o600

    monkeypatch.delenv("EVENTPROC_PASSWORD")
    with terminal() as shell:
        shell.expect("Password for ann: ")
        assert PASSWORD not in shell.run(PASSWORD)
        assert "DECIMAL" in shell.run("\x10")  # Ctrl-P
        shell.type(f"SELECT k FROM {stream} EMIT CHANGES;\r")
        shell.expect("Ctrl-C ends the query")
        shell.process.terminate()
        assert shell.process.wait(60) == 143
    assert PASSWORD not in history.read_text()


def test_print_shows_records_as_rows(sql, client, stream):
    client.execute_statement(
        f"INSERT INTO {stream} (k, p, ROWTIME) VALUES ('a', 1.50, 1000), ('b', 2, 2000);"
    )
    heading, *rows = sql("-e", f"PRINT {stream} FROM BEGINNING LIMIT 2;").out.splitlines()
    assert heading.split() == ["ROWTIME", "PARTITION", "OFFSET", "KEY", "VALUE"]
    assert [each.split() for each in rows] == [
        ["1000", "0", "0", "a", '{"P":1.50,"A":null}'],
        ["2000", "0", "1", "b", '{"P":2.00,"A":null}'],
    ]
