"""What all subcommands share, and topics, send and tail."""

import asyncio
import base64
import configparser
import json
import os
import pkgutil
import re
import signal
import subprocess
import sys
import tracemalloc
import zlib

import pytest
from aiokafka.admin import NewPartitions
from aiokafka.protocol.admin import CreateAclsRequest

from eventproc import EventData, EventHubClient, PartitionManager
from eventproc.cli import main
from eventproc.cli.json_lines import MAX_LINE
from tests import ROOT
from tests.conftest import on_logs
from tests.support import cli as support
from tests.support.cli import ended
from tests.support.helpers import fill, numbered, recorder, run_to_end
from tests.support.reading import admin_client, read_all
from tests.support.secured import PASSWORD

DEFAULT_LOG = "local"
cli = support.cli


async def bodies(client, partition=0):
    return [event.body for event in await read_all(client, partition)]


@pytest.mark.slow
def test_the_manuals_examples_print_what_it_shows(cli):
    page = (ROOT / "docs/operating/cli.md").read_text()
    (cli.home / "billing.py").write_text(re.search(r"```python\n(.*?)```", page, re.S)[1])
    session = "".join(re.findall(r"```console\n(.*?)```", page, re.S))
    steps = re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", session, re.M)
    script = [f'eventproc() {{ "{sys.executable}" -m eventproc "$@"; }}', "set -eo pipefail", "exec 2>&1"]
    script += [f"{command}\necho ====" for command, _ in steps]
    result = subprocess.run(["bash", "-c", "\n".join(script)], stdout=subprocess.PIPE, text=True)
    assert result.returncode == 0 and len(steps) > 10, result.stdout
    for (command, shown), printed in zip(steps, result.stdout.split("====\n")[:-1], strict=True):
        assert re.fullmatch(re.escape(shown).replace(r"\.\.\.", ".*"), printed, re.S), (command, printed)


def test_the_console_script_is_main():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    name, target = setup["options.entry_points"]["console_scripts"].split("=")
    assert name.strip() == "eventproc" and pkgutil.resolve_name(target.strip()) is main


@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        ("", 2, "required: COMMAND"),
        ("stats", 2, "invalid choice"),
        ("status --js", 2, "unrecognized"),
        ("status --store=", 2, "--store is empty"),
        ("status --store checkpoints", 1, "file://"),
        ("status --store file://typo", 1, "does not exist"),
        ("status --store file://typo --group g --topic t", 1, "does not exist"),
        ("checkpoints export --store file://typo --group g", 1, "does not exist"),
        ("checkpoints export", 2, "--group"),
        ("checkpoints reset --group g --to 2025-01-31T09:00", 2, "no time zone"),
        ("checkpoints reset --group g --to yesterday", 2, "earliest, latest"),
        ("checkpoints import nothing.json", 1, "cannot read nothing.json"),
        ("dead-letters replay --topic t --store file://typo", 1, "does not exist"),
        ("topics list", 1, "no log at"),
        ("topics describe t", 1, "`eventproc topics create`"),
        ("topics create a/b", 1, "a topic name is"),
        ("topics create t --partitions 0", 2, "1 or more"),
        ("topics create t --retention 60", 2, "90s, 30m"),
        ("topics create t --retention 0d", 2, "90s, 30m"),
        ("topics alter t", 2, "nothing to change"),
        ("topics alter t --partitions 2", 1, "does not exist"),
        ("topics delete t --yes", 1, "does not exist"),
        ("groups delete --group g --yes", 1, "does not exist"),
        ("checkpoints skip --group g", 1, "does not exist"),
        ("send --topic t --compression zip", 2, "invalid choice"),
        ("topics list --log kafka://", 1, "a host and a port"),
        ("topics list --configuration nothing.toml", 1, "cannot read"),
        ("tail", 2, "--topic"),
        ("tail --topic t", 1, "does not exist"),
        ("send --topic t .", 1, "Is a directory"),
    ],
)
async def test_a_mistake_gives_one_line_and_creates_nothing(cli, words, status, said):
    assert said in await cli.refusal(*words.split(), status=status)
    assert list(cli.home.iterdir()) == []


@pytest.mark.parametrize(
    "words", ["--store URL status", "status --stoer=URL", "status URL", "send --topic=t URL"]
)
@pytest.mark.parametrize("secret", ["redis://me:s3cret@host", "Endpoint=sb://x/;SharedAccessKey=s3cret"])
async def test_a_misplaced_url_is_not_repeated(cli, capfd, words, secret):
    assert main(words.replace("URL", secret).split()) != 0
    said = capfd.readouterr().err
    assert "<URL>" in said and "s3cret" not in said


async def test_a_backends_own_error_does_not_show_its_url(cli, monkeypatch):
    def from_url(url):
        raise ValueError(f"cannot open {url}")

    monkeypatch.setattr(PartitionManager, "from_url", from_url)
    monkeypatch.setenv("EVENTPROC_STORE", "redis://me:s3cret@host")
    assert (await cli("status", status=1)).err.endswith("cannot open <URL>\n")


async def test_a_secured_broker_is_reached_through_a_file(cli, secured, topic, monkeypatch):
    folder = cli.home / "secrets"
    folder.mkdir()
    secured.authority.cert_pem.write_to_path(folder / "ca.pem")
    secured.authority.issue_cert(
        "app.invalid", common_name="app"
    ).private_key_and_cert_chain_pem.write_to_path(folder / "app.pem")
    shown = re.search(r"```toml\n(.*?)```", (ROOT / "docs/operating/cli.md").read_text(), re.S)[1]
    (folder / "sasl.toml").write_text(shown.replace("...", PASSWORD))
    (folder / "wrong.toml").write_text(shown.replace("...", f"{PASSWORD}!"))
    (folder / "mutual.toml").write_text('ssl_cafile = "ca.pem"\nssl_certfile = "app.pem"')
    monkeypatch.setenv("EVENTPROC_CONFIGURATION", "secrets/sasl.toml")
    sasl, mutual = (f"--log={secured.url(listener, 'kafkas')}" for listener in ("SASLTLS", "MUTUAL"))

    await cli("topics", "create", topic, sasl)
    assert [topic, "1"] in (await cli("topics", "list", mutual, "--configuration=secrets/mutual.toml")).rows
    assert PASSWORD not in await cli.refusal("topics", "list", sasl, "--configuration=secrets/wrong.toml")
    await cli("topics", "create", "embedded")  # the variable is for brokers only


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("sasl_plain_password = s3cret", "not TOML"),
        ('sasl_password = "s3cret"', "did you mean 'sasl_plain_password'"),
        ('ssl_ca = "ca.pem"', "ssl_cafile"),
        ('ssl_cafile = "ca.pem"', "cannot load ssl_cafile"),
        ("ssl_cafile = 1", "in quotes"),
        ('ssl_password = "s3cret"', "need an ssl_certfile"),
    ],
)
async def test_a_wrong_configuration_is_explained(cli, text, said):
    (cli.home / "c.toml").write_text(text)
    line = await cli.refusal("topics", "list", "--configuration=c.toml")
    assert said in line and "s3cret" not in line


@on_logs("local", "kafka")
async def test_topics_are_created_listed_and_described(cli, client, topic):
    await cli("topics", "create", topic, "--partitions=2")
    assert "already exists" in await cli.refusal("topics", "create", topic)
    await client.create_producer(1).send(numbered(3))
    assert [topic, "2"] in (await cli("topics", "list")).rows
    assert (await cli("topics", "describe", topic)).rows[1:] == [["0", "0", "0"], ["1", "0", "3"]]


@on_logs("local", "kafka")
async def test_send_keeps_each_line_byte_for_byte(cli, client, topic):
    await client.create_topic()
    long = b'{"id": "x", "pad": "%s"}' % (b"x" * (MAX_LINE - 22))
    lines = [
        b'{ "id":7,"cents": 1.10 }\t',
        '{"id": "zo\u00eb", "a": "\u2028"}'.encode(),
        long,
        rb'{"id": "", "a": NaN, "b": "\ud83d"}',
    ]
    (cli.home / "in").write_bytes(b"\xef\xbb\xbf" + b"\r\n \n".join(lines))
    result = await cli("send", "in", "--topic", topic, "--key-field=id")
    assert (result.out, result.err.splitlines()[-1]) == ("", f"sent 4 events to {topic}")
    keys = [b"7", "zo\u00eb".encode(), b"x", b""]
    assert [(event.key, event.body) for event in await read_all(client, 0)] == list(
        zip(keys, lines, strict=True)
    )
    assert len(long) == MAX_LINE


@pytest.mark.parametrize(
    ("line", "said"),
    [
        (b'{"id": 1', "not one whole JSON value"),
        (b'{"id": nan}', "not one whole JSON value"),
        (b"[" * 100_000, "not one whole JSON value"),
        (b'{"id": "\xe9"}', "not UTF-8"),
        (b'{"id": 1}\r{"id": 2}', "not CR alone"),
        (b"[", "with no array around them"),
        ('{"id": 1}'.encode("utf-16-le"), "not UTF-16"),
        (b'["id"]', "no field 'id'"),
        (b'{"id": null}', "neither a string nor"),
        (b'{"id": true}', "neither a string nor"),
        (b"1" * (MAX_LINE + 1), "longer than 1,000,000 bytes"),
    ],
    ids=range(11),
)
async def test_a_bad_line_stops_all_of_a_file(cli, client, topic, line, said):
    await client.create_topic()
    (cli.home / "in").write_bytes(b'{"id": "%s"}\n' % (b"x" * 1000) * 300 + b"\n" + line + b'\n{"id": 1}\n')
    refusal = await cli.refusal("send", "in", "--topic", topic, "--key-field=id")
    assert "line 302 " in refusal and said in refusal and refusal.endswith("; nothing was sent\n")
    assert await bodies(client) == []


@pytest.mark.parametrize("line", [b'"%s"\n' % (b"x" * 2000), b"x" * 2000], ids=["lines", "endless"])
async def test_send_holds_little_of_its_input(cli, client, topic, line):
    await client.create_topic()
    (cli.home / "in").write_bytes(line * 15_000)
    tracemalloc.start()
    try:
        await cli("send", "in", "--topic", topic, status=int(b"\n" not in line))
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("ending", ["a bad line", "Ctrl-C"])
async def test_a_slow_pipes_lines_go_out_as_they_come(cli, client, topic, ending):
    await client.create_topic()
    following = cli.start("tail", "--topic", topic, "--from=earliest")
    sending = cli.start("send", "--topic", topic, stdin=subprocess.PIPE)
    for body in "12":
        print(body, file=sending.stdin, flush=True)
        assert json.loads(following.stdout.readline())["body"] == body
    if ending == "Ctrl-C":
        sending.send_signal(signal.SIGINT)
        assert sending.wait(60) == 130
    else:
        print("3\noops\n5", file=sending.stdin, flush=True)
        assert sending.wait(60) == 1
    count = len(await bodies(client))
    assert count == (2 if ending == "Ctrl-C" else 3)
    assert sending.stderr.read().endswith(f"line {count} was sent ({count} events), and nothing after that\n")
    following.send_signal(signal.SIGINT)
    assert (await ended(following))[::2] == (130, "")


@pytest.mark.parametrize("trouble", ["outage", "SIGTERM"])
async def test_send_accounts_for_the_batch_under_way(cli, client, topic, monkeypatch, capfd, trouble):
    await client.create_topic()
    (cli.home / "in").write_bytes(b'"%s"\n' % (b"x" * 1021) * 1000)  # 256 lines a batch
    support.disturb_second_append(monkeypatch, trouble)
    status, said = main(["send", "in", "--topic", topic]), capfd.readouterr().err
    count = len(await bodies(client))
    assert f"up to line {count} was sent" in said
    if trouble == "outage":
        assert (status, count) == (1, 256) and "any of lines 257 to 512 may have been sent" in said
    else:
        assert status == 143 and count >= 512 and "may" not in said


@on_logs("kafka")
async def test_the_advice_for_too_large_a_batch_works_for_tail(cli, client, url, topic, monkeypatch):
    monkeypatch.setattr("eventproc.logs.kafka.decoding.MIN_LIMIT", 1 << 20)
    monkeypatch.setattr("eventproc.cli.log_access._BUFFER_BYTES", 1 << 20)
    await client.create_topic()
    async with EventHubClient(url, topic, compression="zstd") as compressing:
        await compressing.send([EventData("x" * 2_000_000), EventData("next")])
    tail = "tail", "--topic", topic, "--no-follow"
    said = await cli.refusal(*tail)
    assert "EVENTPROC_MAX_BUFFERED_BYTES" in said and "start at offset 1" in said
    assert [each["body"] for each in (await cli(*tail, "--from", 1)).values] == ["next"]
    monkeypatch.setenv("EVENTPROC_MAX_BUFFERED_BYTES", "3Mi")
    assert [len(each["body"]) for each in (await cli(*tail)).values] == [2_000_000, 4]


@on_logs("local", "kafka")
async def test_tail_loses_nothing_and_prints_no_control_character(cli, client, topic):
    await client.create_topic()
    text = "\x1b[2J\x9b\x7f\u202e\n"
    headers = [("a", b"\xff"), ("a", None), (text, text)]
    await client.send([EventData(b"\x00\xff", b"\x80", headers, 5), EventData(None), EventData(text, "")])
    result = await cli("tail", "--topic", topic, "--no-follow")
    assert all(line.isprintable() and line.isascii() for line in result.out.split("\n"))
    binary, tombstone, plain = result.values
    assert binary == {
        "topic": topic,
        "partition": 0,
        "offset": 0,
        "timestamp": 5,
        "key": {"base64": "gA=="},
        "body": {"base64": base64.b64encode(b"\x00\xff").decode()},
        "headers": [["a", {"base64": "/w=="}], ["a", None], [text, text]],
    }
    assert (tombstone["key"], tombstone["body"], plain["key"], plain["body"]) == (None, None, "", text)


@on_logs("local", "kafka")
async def test_tail_starts_where_it_is_told(cli, client, topic):
    async def places(*words):
        events = (await cli("tail", "--topic", topic, "--no-follow", *words)).values
        return sorted((event["partition"], event["offset"]) for event in events)

    await fill(client, 0, 0, 0)
    for partition in 0, 1:
        await client.create_producer(partition).send(EventData("", timestamp=n * 1000) for n in range(3))
    assert await places("--from=latest") == []
    assert await places("--from=1970-01-01T01:00:01.5+01:00") == [(0, 2), (1, 2)]
    assert await places("--from=1", "--partition=1") == [(1, 1), (1, 2)]
    assert "outside partition 2" in await cli.refusal("tail", "--topic", topic, "--from=1")
    assert "no partition 3" in await cli.refusal("tail", "--topic", topic, "--partition=0,3")


@on_logs("kafka")
async def test_tail_follows_into_new_partitions(cli, client, topic, url, broker):
    await fill(client, 1)
    following = cli.start("tail", f"--log={url}/{topic}", "--from=0")
    assert json.loads(following.stdout.readline())["partition"] == 0
    async with admin_client(broker.address) as admin:
        await admin.create_partitions({topic: NewPartitions(2)})
    while len(await client.get_partition_ids()) < 2:
        pass
    await client.create_producer(1).send(numbered(1))
    assert json.loads(following.stdout.readline())["partition"] == 1


async def test_a_closed_pipe_is_quiet_and_a_full_disk_is_not(cli, client, topic):
    await fill(client, 5000)
    following = cli.start("tail", "--topic", topic, "--from=earliest")
    following.stdout.readline()
    following.stdout.close()
    assert (following.wait(60), following.stderr.read()) == (141, "")
    if os.path.exists("/dev/full"):
        with open("/dev/full", "w") as full:
            result = await ended(cli.start("topics", "list", stdout=full))
        assert result[::2] == (1, "eventproc: cannot write the output: No space left on device\n")


@on_logs("local", "kafka")
async def test_send_takes_a_partitioner_and_a_compression(cli, client, topic):
    await client.create_topic(partitions=3)
    keys = [f"customer-{n}" for n in range(9)]
    (cli.home / "in").write_text("".join(f'{{"id": "{key}"}}\n' for key in keys))
    await cli("send", "in", "--topic", topic, "--key-field=id", "--partitioner=crc32", "--compression=zstd")
    placed = {event.key.decode(): n for n in range(3) for event in await read_all(client, n)}
    assert placed == {key: zlib.crc32(key.encode()) % 3 for key in keys}


async def test_with_read_access_alone_each_change_names_the_permission_that_it_lacks(cli, secured, topic):
    async with EventHubClient(secured.address, topic) as client, admin_client(secured.address) as admin:
        await fill(client, 1)
        await run_to_end(client, recorder(), cli.store)
        on_topic, literal, read, allowed = 2, 3, 3, 3
        await admin._send_request(
            CreateAclsRequest(on_topic, topic, literal, "User:reader", "*", read, allowed)
        )
    (cli.home / "reader.toml").write_text(
        f'security_protocol = "SASL_PLAINTEXT"\nsasl_mechanism = "PLAIN"\nsasl_plain_username = "reader"\n'
        f'sasl_plain_password = "{PASSWORD}"'
    )
    reader = f"--log={secured.url('SASL')}", "--configuration=reader.toml"
    async with asyncio.timeout(30):  # the broker applies the grant a moment after it answers
        while topic not in (await cli("topics", "list", *reader)).out:
            pass
    for words, permission in {
        f"create {topic}-new": "Create",
        f"alter {topic} --partitions=2": "Alter",
        f"alter {topic} --retention=1h --yes": "DescribeConfigs",
        f"delete {topic} --yes": "Delete",
    }.items():
        assert f"(the {permission} permission" in await cli.refusal("topics", *words.split(), *reader)
    await cli("topics", "create", topic, "--exist-ok", *reader)
    assert (await cli("topics", "describe", topic, "--json", *reader)).values[0]["retention"] is None
    assert "if it ran exactly-once" in (await cli("groups", "delete", "--group=g", "--yes", *reader)).err
    assert not cli.store.list("")
