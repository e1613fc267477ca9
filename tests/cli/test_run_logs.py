"""run's --log-level and --log-format."""

import json
import logging
import subprocess
import sys

import pytest

from tests.support import cli as support
from tests.support.cli import ended
from tests.support.helpers import fill

DEFAULT_LOG = "local"
cli = support.cli
APP = """
import logging, logging.config, os, sys, threading, warnings
import structlog
from eventproc import *

logging.getLogger("shop").info("importing")
{setup}

class Noisy(PartitionProcessor):
    def process_event(self, event):
        card = "4111" + "-1111"
        log = logging.getLogger("shop")
        log.debug("detail")
        log.info("two\\nlines %s", "é", extra={{"order": 7, "level": "gold", "odd": {{(1,): float("nan")}}}})
        log.info("%d", "no number")
        logging.getLogger("botocore").debug("signed a request")
        structlog.get_logger("shop").warning("charged", cents=5, password="hunter2")
        warnings.warn("old call")
        thread = threading.Thread(target=lambda: 1 / 0)
        thread.start()
        thread.join()
        raise KeyError("cents")

class Exiting(PartitionProcessor):
    async def process_event(self, event):
        sys.exit("enough")

def job(handler=Noisy):
    return EventProcessor(
        os.environ["EVENTPROC_LOG"], "g", handler, {topic!r}, stop_at=EventPosition.latest(),
        on_failure=FailurePolicy(retries=0, then="skip"), load_balancing={{"interval": 0.2}},
    )

exiting = lambda: job(Exiting)
"""
OWN_SETUP = """
console = {"class": "logging.StreamHandler", "stream": "ext://sys.stdout"}
logging.config.dictConfig({
    "version": 1,
    "handlers": {"console": console, "file": {"class": "logging.FileHandler", "filename": "own.log"}},
    "root": {"handlers": ["console"], "level": "ERROR"},
    "loggers": {"shop": {"handlers": ["console", "file"], "propagate": False}},
})
hide = lambda _, __, fields: fields | {"password": "***"} if "password" in fields else fields
steps = structlog.processors
structlog.configure(
    [hide, steps.add_log_level, steps.dict_tracebacks, steps.JSONRenderer()],
    wrapper_class=structlog.make_filtering_bound_logger(logging.CRITICAL),
)
"""


async def run(cli, client, *words, setup="", status=0):
    await fill(client, 1)
    (cli.home / "app.py").write_text(APP.format(setup=setup, topic=client._topic))
    result = await ended(cli.start("run", *words))
    assert (result.status, result.out) == (status, ""), result
    return result.err


def by_event(text):
    assert all(line.startswith("{") for line in text.splitlines()), text
    lines = [json.loads(line, parse_constant=pytest.fail) for line in text.splitlines()]
    assert all(list(line)[:5] == ["timestamp", "level", "logger", "event", "pid"] for line in lines)
    return {line["event"]: line for line in lines}


async def test_every_line_is_json(cli, client):
    text = await run(cli, client, "app:job", "--log-format=json")
    lines = by_event(text)
    assert lines["importing"]["logger"] == "shop" and "detail" not in lines and "%d" in lines
    own = lines["two\nlines é"]
    assert (own["level"], own["level_"], own["order"], own["odd"]) == ("info", "gold", 7, "{(1,): nan}")
    assert (lines["charged"]["level"], lines["charged"]["cents"]) == ("warning", 5)
    assert any("old call" in event for event in lines)
    assert "ZeroDivisionError" in lines["uncaught exception in a thread"]["exception"]
    failed = lines["process_event failed"]
    assert (failed["logger"], failed["group"], failed["offset"]) == ("eventproc", "g", 0)
    assert failed["exception"].endswith("KeyError: 'cents'") and "4111-1111" not in text


async def test_workers_override_the_targets_console_and_keep_the_rest(cli, client, monkeypatch):
    monkeypatch.setenv("EVENTPROC_LOG_FORMAT", "JSON\n")
    text = await run(cli, client, "app:job", "--workers=1", "--log-level=DEBUG", setup=OWN_SETUP)
    lines = by_event(text)
    assert text.count('"detail"') == 1 and "partition started" in lines and "signed a request" not in lines
    assert lines["charged"]["password"] == "***" and "level_" not in lines["charged"]
    assert "KeyError" in lines["process_event failed"]["exception"] and "4111-1111" not in text
    assert "detail" in (cli.home / "own.log").read_text()
    assert "TypeError" in lines["FileHandler cannot log a record"]["exception"]


@pytest.mark.extra
async def test_a_level_applies_to_text(cli, client):
    text = await run(cli, client, "app:job", "--log-level=warning")
    assert "[warning  ] charged cents=5" in text and "[error    ] process_event failed" in text
    assert "[info" not in text


@pytest.mark.extra
@pytest.mark.parametrize(
    "words, event",
    [
        (["app:missing"], "module app has no 'missing'"),
        (["app:missing", "--workers=1"], "a worker cannot start: module app has no 'missing'"),
        (["app:exiting"], "enough"),
    ],
)
async def test_the_last_words_are_json(cli, client, words, event):
    lines = by_event(await run(cli, client, *words, "--log-format=json", status=1))
    assert lines[event]["level"] == "critical"


@pytest.mark.extra
def test_long_lines_of_several_processes_stay_whole():
    code = """
import argparse, logging, os
from eventproc.cli.commands.run.logs import Logs
Logs(argparse.Namespace(log_level=None, log_format="json")).before_import()
os.fork(), os.fork()
for _ in range(20):
    logging.info("x" * 200_000)
"""
    text = subprocess.run([sys.executable, "-c", code], stderr=subprocess.PIPE, check=True).stderr
    assert [len(json.loads(line)["event"]) for line in text.splitlines()] == [200_000] * 80


FILTERS = """
import argparse, logging, sys
from eventproc.cli.commands.run.logs import Logs

def console(name, check, level=0):
    handler = logging.StreamHandler(sys.stdout)
    handler.setLevel(level)
    handler.addFilter(check)
    logging.getLogger(name).addHandler(handler)

def hide(record):
    record.msg = record.msg.replace("hunter2", "***")
    return True

console(None, lambda record: record.levelno < logging.WARNING and record.msg != "noise")
console(None, hide, logging.WARNING)
console("access", lambda record: record.args[0] != "/health")
logging.getLogger("access").propagate = False
Logs(argparse.Namespace(log_level="info", log_format="json")).apply()
for path in "/health", "/orders":
    logging.getLogger("access").info("GET %s", path)
logging.info("noise")
logging.info("signed in with hunter2")
logging.getLogger("eventproc").error("partition parked")
"""


def test_a_replaced_handlers_filters_judge_only_the_records_that_it_would_get():
    text = subprocess.run([sys.executable, "-c", FILTERS], stderr=subprocess.PIPE, text=True).stderr
    assert list(by_event(text)) == ["GET /orders", "signed in with ***", "partition parked"]


async def test_a_wrong_variable_is_named(cli, monkeypatch):
    monkeypatch.setenv("EVENTPROC_LOG_LEVEL", "loud")
    before = logging.getLogger().handlers.copy()
    assert "EVENTPROC_LOG_LEVEL must be one of debug," in await cli.refusal("run", "app:job", status=2)
    assert logging.getLogger().handlers == before
