"""EventProcessorBuilder.from_env, also under the harness and `eventproc run`."""

import inspect
import os
import re
import traceback
from datetime import UTC, datetime

import pytest

from checkpoint_stores import FilePartitionManager
from eventproc import (
    ConfigurationError,
    EventData,
    EventPosition,
    EventProcessorBuilder,
    FailurePolicy,
    PartitionProcessor,
    RetryOptions,
)
from eventproc.core.processor.environment import SETTINGS
from eventproc.core.processor.settings import ProcessorOptions
from eventproc.core.worker.service import settings_of
from eventproc.model.connection import checks_of
from eventproc.testing import ProcessorHarness
from tests import ROOT
from tests.support import cli as support
from tests.support.helpers import checkpoint, fill

DEFAULT_LOG = "local"
cli = support.cli
BASE = {"LOG": "kafka://127.0.0.1:1", "TOPIC": "orders", "GROUP": "billing"}
SECRET = "hunter2:/ <"


class Billing(PartitionProcessor):
    async def process_event(self, event):
        event.json()
        self.update_checkpoint(event)


@pytest.fixture
def from_env(monkeypatch):
    def builder(prefix="EVENTPROC_", base=BASE, **values):
        for name in [name for name in os.environ if name.startswith(prefix)]:
            monkeypatch.delenv(name)
        for name, value in (base | values).items():
            monkeypatch.setenv(prefix + name, value)
        return EventProcessorBuilder.from_env(prefix).partition_processor_factory(Billing)

    return builder


def refusal(builder):
    with pytest.raises(ConfigurationError) as caught:
        builder.build()
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))
    return str(caught.value)


@pytest.mark.parametrize(
    "name, text, field, value",
    [
        ("GROUP", " billing\r\n", "consumer_group", "billing"),
        ("GROUP", '"a b"', "consumer_group", "a b"),
        ("AUTO_CHECKPOINT", "True\n", "auto_checkpoint", True),
        ("MIRROR_OFFSETS", "OFF", "mirror_offsets", False),
        ("MIRROR_OFFSETS", "", "mirror_offsets", True),
        ("BATCH_MAX_SIZE", "1_000", "max_size", 1000),
        ("BATCH_MAX_WAIT", "250ms", "max_wait", 0.25),
        ("IDLE_TIMEOUT", "1.5", "idle_timeout", 1.5),
        ("LOAD_BALANCING_LEASE_DURATION", "2m", "lease_duration", 120),
        ("LOAD_BALANCING_BY", "Count", "by", "count"),
        ("MAX_BUFFERED_BYTES", "8Mi", "max_buffered_bytes", 8 << 20),
        ("MAX_BUFFERED_BYTES", "8 MB", "max_buffered_bytes", 8_000_000),
        ("MAX_BUFFERED_BYTES", "1.048576e+06", "max_buffered_bytes", 1 << 20),
        ("KEY_CONCURRENCY", "8", "key_concurrency", 8),
        ("RATE_LIMIT", "0.5", "rate_limit", 0.5),
        ("ON_DATA_LOSS_DELETED", "earliest", "deleted", "earliest"),
        ("INITIAL_POSITION", "LATEST", "initial_position", EventPosition.latest()),
        ("STOP_AT", "7", "stop_at", EventPosition.from_offset(7)),
        (
            "STOP_AT",
            "2025-01-31T00:00Z",
            "stop_at",
            EventPosition.from_time(datetime(2025, 1, 31, tzinfo=UTC)),
        ),
        (
            "INITIAL_POSITION",
            "group:old,latest",
            "initial_position",
            EventPosition.from_kafka_group("old", EventPosition.latest()),
        ),
    ],
)
def test_values_as_people_write_them(from_env, name, text, field, value):
    assert getattr(settings_of(from_env(**{name: text}).build()), field) == value


def test_topics_policies_and_the_connection(from_env, tmp_path):
    (file := tmp_path / "broker.toml").write_text('sasl_plain_username = "app"\nsasl_plain_password = "old"')
    values = {"ON_FAILURE_THEN": "dead-letter", "ON_FAILURE_DEAD_LETTER_TOPIC": "bad", "COMPRESSION": "ZSTD"}
    values |= {
        "CONFIGURATION": str(file),
        "SASL_PLAIN_PASSWORD": "' new'\n",
        "SASL_MECHANISM": "scram-sha-512",
    }
    values |= {"TRANSPORT_TYPE": "sasl_ssl", "RETRY_TIMEOUT": "1m", "TOPIC": "b, a"}
    settings = settings_of(from_env("SHOP_", **values).configuration({"client_id": "mine"}).build())
    assert settings.connection.client_id == "mine"
    sasl = settings.connection.security.sasl
    assert (sasl.mechanism, sasl.username, sasl.password) == ("SCRAM-SHA-512", "app", "' new'")
    assert settings.on_failure.each == (FailurePolicy(then="dead_letter", dead_letter_topic="bad"),)
    assert (settings.connection.compression, settings.connection.retries.timeout) == ("zstd", 60)
    assert settings.subscription.names == ("a", "b")
    embedded = settings_of(
        from_env(**values | {"LOG": "memory://x", "TOPIC": "", "TOPIC_PATTERN": "a.*"}).build()
    )
    assert embedded.subscription.pattern == re.compile("a.*") and embedded.connection.security.sasl is None


def test_a_policy_can_defer(from_env):
    values = {"THEN": "defer", "DELAYS": "30, 10m", "DEAD_LETTER_TOPIC": "bad"}
    builder = from_env(**{f"ON_FAILURE_{name}": text for name, text in values.items()})
    policy = FailurePolicy(then="defer", delays=(30, 600), dead_letter_topic="bad")
    assert settings_of(builder.build()).on_failure.each == (policy,)


def test_later_calls_override_even_wrong_variables(from_env):
    wrong = dict.fromkeys(["LOG", "BATCH_MAX_SIZE", "EXACTLY_ONCE", "ON_FAILURE_THEN", "RETRY_TIMEOUT"], "?")
    builder = from_env(**wrong, BATCH_MAX_WAIT="2").connection_string("memory://x").consumer_group("mine")
    builder.batch(max_size=9).exactly_once(False).on_failure(FailurePolicy(0)).retry(RetryOptions())
    settings = settings_of(builder.build())
    assert (settings.consumer_group, settings.max_size, settings.max_wait) == ("mine", 9, 2)
    assert (settings.connection.namespace, settings.connection.topic) == ("x", "orders")
    assert settings_of(builder.connection_string("kafka://127.0.0.1:1/own").build()).connection.topic == "own"


FREE_TEXT = {"group", "store", "topic_pattern", "client_id", "sasl_plain_username", "sasl_plain_password"}


@pytest.mark.parametrize("setting", [each.upper() for each in SETTINGS if each not in FREE_TEXT])
def test_an_error_names_the_variable_and_hides_its_value(from_env, setting):
    assert f"EVENTPROC_{setting}" in refusal(from_env(**{setting: SECRET}))


@pytest.mark.parametrize(
    "values, named",
    [
        ({"LOG": "", "GROUP": " ", "BATCH_MAX_SIZE": "0"}, "LOG GROUP BATCH_MAX_SIZE"),
        ({"TOPIC": ""}, "TOPIC TOPIC_PATTERN"),
        ({"TOPIC_PATTERN": "a"}, "TOPIC TOPIC_PATTERN"),
        ({"TOPIC": "", "TOPIC_PATTERN": "(?hunter2"}, "TOPIC_PATTERN"),
        ({"LOG": "kafka://127.0.0.1:1/other"}, "TOPIC"),
        ({"LOG": "kafka://app:hunter2@127.0.0.1:1"}, "LOG"),
        ({"LOAD_BALANCING_INTERVAL": "10s"}, "LOAD_BALANCING_INTERVAL"),
        ({"SASL_PLAIN_PASSWORD": "hunter2"}, "SASL_PLAIN_PASSWORD"),
        ({"ON_FAILURE_THEN": "dead_letter"}, "ON_FAILURE_THEN"),
        ({"STOP_AT": "2025-01-31T00:00"}, "STOP_AT"),
        ({"STROE": SECRET}, "STROE STORE"),
        ({"store": SECRET}, "store STORE"),
        ({"LEASE_DURATION": "30"}, "LEASE_DURATION LOAD_BALANCING_LEASE_DURATION"),
        ({"CONSUMER_GROUP": "g"}, "CONSUMER_GROUP GROUP"),
    ],
)
def test_missing_conflicting_and_misspelt_variables(from_env, values, named):
    assert set(re.findall(r"EVENTPROC_(\w+)", refusal(from_env(**values)))) == set(named.split())


def test_variables_of_kubernetes_and_of_commands_pass_and_others_get_a_warning(from_env, caplog):
    injected = "SERVICE_HOST SERVICE_PORT SERVICE_PORT_HTTP PORT PORT_9464_TCP PORT_9464_TCP_ADDR STORE_PORT"
    names = [*injected.split(), "LOG_SERVICE_HOST", "PASSWORD", "LOG_LEVEL", "A_GROUP", "COLOUR"]
    from_env(**dict.fromkeys(names, "tcp://127.0.0.1:9464")).build()
    assert [each.eventproc["variable"] for each in caplog.records] == [
        "EVENTPROC_A_GROUP",
        "EVENTPROC_COLOUR",
    ]


def test_each_option_has_a_documented_variable_or_needs_code():
    covered = {
        option for option in checks_of(ProcessorOptions) if any(it.startswith(option) for it in SETTINGS)
    }
    needs_code = {"credential", "scheduler", "middleware", "lifespan", "value_serde", "key_serde"}
    assert checks_of(ProcessorOptions).keys() - covered <= needs_code
    page = (ROOT / "docs/processor/service.md").read_text()
    assert [each for each in SETTINGS if f"`{each.upper()}`" not in page] == []


async def test_the_store_serves_a_start_that_names_none(from_env, client, url, topic, tmp_path, manager):
    await fill(client, 3)
    values = {"LOG": url, "TOPIC": topic, "GROUP": "g", "STOP_AT": "latest"}
    processor = from_env(**values, STORE=f"file://{tmp_path}/env\n").build()
    async with processor.running(manager):
        await processor.wait()
    assert checkpoint(manager, topic) == 3 and not (tmp_path / "env").exists()
    async with processor.running():
        await processor.wait()
    assert checkpoint(FilePartitionManager(tmp_path / "env"), topic) == 3
    with pytest.raises(ConfigurationError, match=r"^EVENTPROC_STORE: a store URL"):
        await from_env(**values, STORE=SECRET).build().start()


@pytest.mark.parametrize("built", [False, True])
def test_a_harness_takes_what_is_deployed(from_env, built):
    values = {"ON_FAILURE_THEN": "skip", "ON_FAILURE_RETRIES": "0", "STOP_AT": "latest", "STORE": "unusable"}
    builder = from_env(**values, LOG="kafkas://127.0.0.1:1/own", TOPIC="", CLIENT_ID="shop")
    subject = builder.build() if built else builder
    with ProcessorHarness(subject) as harness:
        harness.send_blocking([EventData("bad"), EventData("1")])
        context = harness.instance().context
        assert (harness.status().position, context.topic, context.consumer_group) == (2, "own", "billing")
    with ProcessorHarness(subject, group="g", on_failure=FailurePolicy(0)) as harness:
        harness.send_blocking(EventData("bad"))
        assert (harness.status().state, harness.instance().context.consumer_group) == ("parked", "g")


def test_a_harness_needs_no_variables(from_env):
    with ProcessorHarness(from_env(base={}, CONFIGURATION="/no/such/file")) as harness:
        harness.send_blocking(EventData("1"))
        assert (harness.status().position, harness.instance().context.topic) == (1, "events")


@pytest.mark.parametrize("target", ["builder", pytest.param("Billing", marks=pytest.mark.extra)])
async def test_under_the_run_command(cli, client, topic, monkeypatch, target):
    (cli.home / "app.py").write_text(
        "from eventproc import *\n"
        "class Billing(PartitionProcessor):\n"
        "    def process_event(self, event): pass\n"
        "builder = EventProcessorBuilder.from_env().partition_processor_factory(Billing)"
    )
    await fill(client, 3)
    for name, value in {"TOPIC": topic, "GROUP": "g", "STOP_AT": "latest", "AUTO_CHECKPOINT": "yes"}.items():
        monkeypatch.setenv(f"EVENTPROC_{name}", f"{value}\n")
    result = await support.ended(cli.start("run", f"app:{target}", "--store=file://flag"))
    assert result.status == 0 and "ignoring" not in result.err, result
    assert checkpoint(FilePartitionManager(cli.home / "flag"), topic) == 3


async def test_a_class_under_the_run_command_may_have_variables_of_its_own(cli, client, topic, monkeypatch):
    (cli.home / "app.py").write_text("from eventproc import *\n" + inspect.getsource(Billing))
    await fill(client, 3)
    for name, value in {"CONSUMER_GROUP": "g", "BATCH_SIZE": "9", "STOP_AT": "latest"}.items():
        monkeypatch.setenv(f"EVENTPROC_{name}", value)
    result = await support.ended(cli.start("run", "app:Billing", "--topic", topic, "--group=g"))
    assert result.status == 0 and "EVENTPROC_BATCH_MAX_SIZE" in result.err, result


async def test_commands_read_the_brokers_variables_too(cli, monkeypatch):
    monkeypatch.setenv("EVENTPROC_SASL_MECHANISM", "?")
    assert "EVENTPROC_SASL_MECHANISM must be" in await cli.refusal("topics", "list", "--log", BASE["LOG"])
    await cli("topics", "create", "orders")  # on the embedded log
