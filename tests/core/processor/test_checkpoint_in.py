"""`checkpoint_in`: rows and checkpoint in one transaction of a real Postgres."""

import asyncio
import re
import signal
import sqlite3
import subprocess
import sys
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from contextvars import ContextVar

import django
import psycopg
import pytest
import sqlalchemy
from django.conf import settings as django_settings
from django.db import connection as django_connection
from django.db import connections, transaction
from psycopg.conninfo import conninfo_to_dict
from psycopg.rows import dict_row
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session, scoped_session, sessionmaker

from checkpoint_stores import InMemoryPartitionManager, PostgresPartitionManager
from eventproc import (
    CheckpointError,
    CloseReason,
    ConfigurationError,
    EventData,
    EventHubClient,
    EventPosition,
    EventProcessor,
    FailurePolicy,
    OwnershipLostError,
    PartitionProcessor,
)
from eventproc.coordination.records import Keys
from tests import ROOT
from tests.conftest import on_logs, started
from tests.support import ledger as support
from tests.support.cli import next_line
from tests.support.helpers import (
    QUICK,
    SHORT_LEASE,
    checkpoint,
    fill,
    numbered,
    recorder,
    run_to_end,
    stored_record,
    until,
)
from tests.support.ledger import INSERT, Ledger, LostCommits, row
from tests.support.pgbouncer import running_pgbouncer
from tests.support.reading import read_all

pytestmark = pytest.mark.slow
ledger, shared_database = support.ledger, support.shared_database

PARK_AT_ONCE = {**QUICK, "on_failure": FailurePolicy(retries=0)}
NAMED_INSERT = sqlalchemy.text("INSERT INTO applied VALUES (:a, :b, :c)")
#: What a new owner does to the position.
FENCE = """
    UPDATE eventproc.eventproc_records
    SET data = convert_to(regexp_replace(convert_from(data, 'UTF8'), '"epoch": 1', '"epoch": 2'), 'UTF8')
    WHERE key LIKE '%/positions/0'"""


def named(event):
    return dict(zip("abc", row(event), strict=True))


def running(client, factory, manager, errors, **options):
    return EventProcessor(client, "g", factory, **{**QUICK, **options}).running(manager, errors)


async def parked_error(client, factory, manager, errors, **options):
    async with running(client, factory, manager, errors, **{**PARK_AT_ONCE, **options}) as processor:
        await until(lambda: (found := processor.status().partitions.get("0")) and found.state == "parked")
        return processor.status().partitions["0"].error


# Each kind of connection. A kind writes one event, and calls `then` inside its transaction.


def engine_of(url, create=sqlalchemy.create_engine, **options):
    return create(url.replace("://", "+psycopg://"), poolclass=sqlalchemy.NullPool, **options)


def with_psycopg(url, event, checkpoint_in, then):
    with psycopg.connect(url, autocommit=True) as db, db.transaction():
        db.execute(INSERT, row(event))
        then(lambda: checkpoint_in(db, event))


def with_unusual_psycopg(url, event, checkpoint_in, then):
    """With no transaction block, other placeholders and rows, a pipeline, and no search path."""
    options = {"cursor_factory": psycopg.RawCursor, "row_factory": dict_row, "options": "-c search_path="}
    with psycopg.connect(url, **options) as db, db.pipeline():
        db.execute("INSERT INTO public.applied VALUES ($1, $2, $3) RETURNING n", row(event)).fetchall()
        then(lambda: checkpoint_in(db, event))


def with_connection(url, event, checkpoint_in, then):
    with engine_of(url).begin() as db:
        db.execute(NAMED_INSERT, named(event))
        then(lambda: checkpoint_in(db, event))


def with_session(url, event, checkpoint_in, then):
    with Session(engine_of(url)) as db, db.begin():
        db.execute(NAMED_INSERT, named(event))
        then(lambda: checkpoint_in(db, event))


def with_scoped_session(url, event, checkpoint_in, then):
    with closing(scoped_session(sessionmaker(engine_of(url)))) as db, db.begin():
        db.execute(NAMED_INSERT, named(event))
        then(lambda: checkpoint_in(db, event))


def use_django(url):
    if not django_settings.configured:
        django_settings.configure(DATABASES={"default": {"ENGINE": "django.db.backends.postgresql"}})
        django.setup(set_prefix=False)
    found = {name.upper(): value for name, value in conninfo_to_dict(url).items()}
    connections.settings["default"].update(found, NAME=found["DBNAME"])


def with_django(url, event, checkpoint_in, then):
    use_django(url)
    with closing(django_connection), transaction.atomic(), django_connection.cursor() as cursor:
        cursor.execute(INSERT, row(event))
        then(lambda: checkpoint_in(django_connection, event))


async def with_async_psycopg(url, event, checkpoint_in, then):
    async with await psycopg.AsyncConnection.connect(url, autocommit=True) as db, db.transaction():
        await db.execute(INSERT, row(event))
        await then(lambda: checkpoint_in(db, event))


async def with_plain_psycopg_on_the_loop(url, event, checkpoint_in, then):
    with psycopg.connect(url, autocommit=True) as db, db.transaction():
        db.execute(INSERT, row(event))
        await then(lambda: checkpoint_in(db, event))


async def with_async_connection(url, event, checkpoint_in, then):
    async with engine_of(url, create_async_engine).begin() as db:
        await db.execute(NAMED_INSERT, named(event))
        await then(lambda: checkpoint_in(db, event))


async def with_async_session(url, event, checkpoint_in, then):
    async with AsyncSession(engine_of(url, create_async_engine)) as db, db.begin():
        await db.execute(NAMED_INSERT, named(event))
        await then(lambda: checkpoint_in(db, event))


PLAIN = with_psycopg, with_unusual_psycopg, with_connection, with_session, with_scoped_session, with_django
ASYNC = with_async_psycopg, with_plain_psycopg_on_the_loop, with_async_connection, with_async_session


@pytest.mark.parametrize("kind", [*PLAIN, *ASYNC], ids=lambda kind: kind.__name__)
async def test_each_kind_of_connection_commits_rolls_back_and_is_fenced(kind, client, ledger, errors, topic):
    troubles = {1: "rollback", 2: "failure after the commit", 3: "fence"}
    seen, refusals = [], []

    def before(event):
        seen.append(event.offset)
        trouble = troubles.pop(event.offset, None)
        if trouble == "fence":
            ledger.sql(FENCE)
        return trouble

    def fail_at(moment, trouble):
        if trouble == moment:
            raise ValueError(moment)

    class Plain(PartitionProcessor):
        def process_event(self, event):
            def then(checkpoint_in):
                try:
                    checkpoint_in()
                except OwnershipLostError as error:  # to commit all the same
                    refusals.append(error)
                fail_at("rollback", trouble)

            trouble = before(event)
            kind(ledger.url, event, self.checkpoint_in_blocking, then)
            fail_at("failure after the commit", trouble)

    class Async(PartitionProcessor):
        async def process_event(self, event):
            async def then(checkpoint_in):
                try:
                    await checkpoint_in()
                except OwnershipLostError as error:
                    refusals.append(error)
                fail_at("rollback", trouble)

            trouble = before(event)
            await kind(ledger.url, event, self.checkpoint_in, then)
            fail_at("failure after the commit", trouble)

    await fill(client, 5)
    await run_to_end(client, Plain if kind in PLAIN else Async, ledger.manager, errors)
    assert ledger.applied() == [0, 1, 2, 3, 4]
    assert seen == [0, 1, 1, 2, 3, 3, 4]
    assert len(refusals) == 1
    assert [str(error) for error in errors.of(ValueError)] == ["rollback", "failure after the commit"]
    assert checkpoint(ledger.manager, topic) == 5


async def test_unsuitable_connections_are_refused_with_the_reason(client, ledger, postgres, errors):
    said = {}

    class Trying(PartitionProcessor):
        def process_event(self, event):
            def attempt(name, connection, given=event):
                with pytest.raises(ConfigurationError) as refusal:
                    self.checkpoint_in_blocking(connection, given)
                said[name] = str(refusal.value)

            for autocommit in True, False:
                with psycopg.connect(ledger.url, autocommit=autocommit) as db:
                    attempt(f"idle {autocommit}", db)
            with engine_of(ledger.url).connect() as db:
                attempt("idle connection", db)
            with engine_of(ledger.url, isolation_level="AUTOCOMMIT").begin() as db:
                attempt("idle autocommit", db)
            with Session(engine_of(ledger.url)) as db:
                attempt("idle session", db)
            use_django(ledger.url)
            with closing(django_connection):
                attempt("idle django", django_connection)
            with closing(sqlite3.connect(":memory:")) as db:
                attempt("sqlite3", db)
            with sqlalchemy.create_engine("sqlite://", poolclass=sqlalchemy.NullPool).begin() as db:
                attempt("sqlite", db)
            attempt("async", AsyncSession())
            with psycopg.connect(postgres.url(), autocommit=True) as db, db.transaction():
                attempt("other", db)
            stranger = postgres.url(conninfo_to_dict(ledger.url)["dbname"], postgres.role())
            with psycopg.connect(stranger, autocommit=True) as db, db.transaction():
                attempt("grant", db)
            with psycopg.connect(ledger.url, autocommit=True) as db:
                with db.transaction():
                    db.execute(INSERT, row(event))
                    attempt("batch", db, [event])
                with db.transaction():
                    db.execute(INSERT, row(event))
                    self.checkpoint_in_blocking(db, event)

    await fill(client, 1)
    await run_to_end(client, Trying, ledger.manager, errors)
    assert (ledger.applied(), errors) == ([0], [])
    assert sum("no open transaction" in text for name, text in said.items() if "idle" in name) == 6
    assert "not a sqlite3.Connection" in said["sqlite3"]
    assert "a connection to sqlite" in said["sqlite"]
    assert "await self.checkpoint_in" in said["async"]
    assert "another database" in said["other"]
    assert 'GRANT SELECT, INSERT, UPDATE ON "eventproc".eventproc_records' in said["grant"]
    assert "events[-1]" in said["batch"]


async def test_a_database_with_another_store_is_refused(client, ledger, postgres, errors, topic):
    await fill(client, 1)
    with postgres.database() as url:
        other = Ledger(url)
        other.manager.list("")
        error = await parked_error(client, other.batches(), ledger.manager, errors)
        assert "another database" in str(error)
        assert (other.applied(), other.manager.list("")) == ([], {})
    assert checkpoint(ledger.manager, topic) == 0


@pytest.mark.parametrize(
    ("manager", "options", "reason"),
    [
        (InMemoryPartitionManager(), {}, "PostgresPartitionManager"),
        (None, {}, "PostgresPartitionManager"),
        ("postgres", {"key_concurrency": 4}, "key_concurrency"),
        ("postgres", {"exactly_once": True}, "exactly_once"),
    ],
)
async def test_unsafe_settings_are_refused(manager, options, reason, client, ledger, errors):
    class Single(ledger.processor()):
        async def process_event(self, event):
            await self.apply([event])

    await fill(client, 1)
    manager = ledger.manager if manager == "postgres" else manager
    error = await parked_error(client, Single, manager, errors, **options)
    assert isinstance(error, ConfigurationError) and reason in str(error)
    assert ledger.applied() == []


async def test_calls_from_the_wrong_place_are_refused(client, ledger, errors):
    said = []

    class Wrong(ledger.processor()):
        async def refused(self, call):
            with pytest.raises(ConfigurationError) as refusal:
                await call()
            said.append(str(refusal.value))

        async def process_event(self, event):
            self.event = event
            if not said:
                raise ValueError
            await self.apply([event])
            loop = asyncio.get_running_loop()

            async def on_the_loop():
                self.checkpoint_in_blocking(self.db, event)

            await self.refused(on_the_loop)
            await self.refused(lambda: loop.run_in_executor(None, self.checkpoint_in_blocking, None, event))

        async def process_error(self, error):
            await self.refused(lambda: self.apply([self.event]))

        async def close(self, reason):
            if reason is CloseReason.SHUTDOWN:
                await self.refused(lambda: self.apply([self.event]))
            await super().close(reason)

    await fill(client, 1)
    await run_to_end(client, Wrong, ledger.manager, errors)
    reasons = "has not been handled", "block the event loop", "no running hook", "already passed offset 0"
    assert [reason in text for reason, text in zip(reasons, said, strict=True)] == [True] * 4
    assert ledger.applied() == [0]


async def test_a_plain_hook_that_calls_the_async_form_commits_nothing(client, ledger, errors):
    class Mistaken(PartitionProcessor):
        def process_event(self, event):
            with_psycopg(ledger.url, event, self.checkpoint_in, lambda checkpoint_in: checkpoint_in())

    await fill(client, 1)
    assert "checkpoint_in_blocking" in str(await parked_error(client, Mistaken, ledger.manager, errors))
    assert ledger.applied() == []


async def test_a_bad_row_in_a_pipeline_is_the_handlers_own_error(client, ledger, errors):
    class Pipelined(ledger.processor()):
        async def process_event(self, event):
            async with self.db.pipeline(), self.db.transaction():
                await self.db.execute("SELECT pg_sleep(0.05)")  # so that the error comes late
                await self.db.execute(INSERT, ["", 0, "one" if event.offset == 1 else event.offset])
                await self.checkpoint_in(self.db, event)

    await fill(client, 3)
    policy = FailurePolicy(retries=0, then="skip")
    async with running(client, Pipelined, ledger.manager, errors, on_failure=policy):
        await until(lambda: errors)
        assert isinstance(errors[0][0], psycopg.errors.InvalidTextRepresentation)
        await until(lambda: ledger.applied() == [0, 2])


# Transactions that do not commit.


@pytest.mark.parametrize(
    ("marking", "count"),
    [("auto_checkpoint", 3), ("auto_checkpoint", 6), ("update_checkpoint", 6), ("close", 6), ("flush", 3)],
)
async def test_no_checkpoint_passes_a_quiet_rollback(marking, count, client, ledger, errors, topic):
    class Quiet(ledger.processor()):
        async def process_event(self, event):
            self.latest = event
            async with self.db.transaction():
                await self.write([event])
                await self.checkpoint_in(self.db, event)
                if marking == "flush" and event.offset == 2:
                    await self.flush_checkpoint()
                if event.offset == 2:
                    raise psycopg.Rollback
            if marking == "update_checkpoint":
                self.update_checkpoint(event)

        async def close(self, reason):
            if marking == "close":
                with suppress(OwnershipLostError):
                    self.update_checkpoint(self.latest)
            await super().close(reason)

    await fill(client, count)
    options = {"auto_checkpoint": marking == "auto_checkpoint"}
    options["on_failure"] = FailurePolicy(retries=0, then="skip")
    error = await parked_error(client, Quiet, ledger.manager, errors, **options)
    assert "passed offset 2 was not committed" in str(error)
    assert (ledger.applied(), checkpoint(ledger.manager, topic)) == ([0, 1], 2)
    await run_to_end(client, ledger.batches(), ledger.manager)
    assert ledger.applied() == list(range(count))


async def test_a_stop_does_not_pass_a_transaction_that_close_rolls_back(client, ledger, errors, topic):
    handled = asyncio.Event()

    class Collecting(ledger.processor()):
        async def process_events(self, events):
            self.events = events
            handled.set()

        async def close(self, reason):
            async with self.db.transaction(force_rollback=True):
                await self.apply(self.events)
            self.update_checkpoint(self.events[-1])
            await super().close(reason)

    await fill(client, 3)
    async with running(client, Collecting, ledger.manager, errors):
        await handled.wait()
    assert (ledger.applied(), checkpoint(ledger.manager, topic)) == ([], 0)
    assert "was not committed" in str(errors.of(ConfigurationError))


async def test_an_event_whose_commit_fails_is_found_and_dead_lettered(client, ledger, errors, url, topic):
    ledger.sql("ALTER TABLE applied ADD UNIQUE (n) DEFERRABLE INITIALLY DEFERRED")
    ledger.sql("INSERT INTO applied VALUES ('taken', 1, 5)")
    await fill(client, 8)
    async with EventHubClient(url, "dead") as dead:
        await dead.create_topic(1)
        policy = FailurePolicy(retries=1, backoff=0, then="dead_letter", dead_letter_topic="dead")
        await run_to_end(
            client, ledger.batches(), ledger.manager, errors, on_failure=policy, auto_checkpoint=True
        )
        assert [event.text() for event in await read_all(dead, 0)] == ["5"]
    assert (ledger.applied(), checkpoint(ledger.manager, topic)) == ([0, 1, 2, 3, 4, 6, 7], 8)
    assert len(errors.of(psycopg.errors.UniqueViolation)) == len(errors)


# Commits whose outcome is unknown.


async def test_after_a_lost_reply_the_partition_goes_on_under_the_default_policy(client, ledger, errors):
    await fill(client, 4)
    async with LostCommits(ledger.url, "reply") as proxy:
        options = {"on_failure": FailurePolicy()}
        async with running(client, ledger.batches(proxy.url), ledger.manager, errors, **options) as processor:
            await until(lambda: errors and processor.status().partitions["0"].state == "running")
            assert processor.status().partitions["0"].position == 4
            await client.send(numbered(3))
            await until(lambda: processor.status().partitions["0"].checkpoint == 7)
    assert ledger.applied() == list(range(7))
    assert len(errors) == len(errors.of(psycopg.OperationalError)) == 1


@pytest.mark.parametrize(
    "fates",
    [["reply"] * 3, ["request", "reply"], ["request", "request", "reply", None, "reply"]],
    ids=["whole", "half", "quarter"],
)
async def test_a_batch_whose_reply_is_lost_is_not_dead_lettered(fates, client, ledger, errors, url):
    await fill(client, 24)
    async with LostCommits(ledger.url, *fates) as proxy, EventHubClient(url, "dead") as dead:
        await dead.create_topic(1)
        policy = FailurePolicy(retries=0, backoff=0, then="dead_letter", dead_letter_topic="dead")
        options = {"on_failure": policy, "batch": {"max_size": 8}}
        await run_to_end(client, ledger.batches(proxy.url), ledger.manager, errors, **options)
        assert (await read_all(dead, 0), proxy.fates) == ([], [])
    assert ledger.applied() == list(range(24))


@pytest.mark.parametrize("fate", ["reply", "request"])
@pytest.mark.parametrize("hook", ["process_event", "process_idle"])
async def test_a_handler_that_collects_events_gets_no_longer_batch(hook, fate, client, ledger, errors):
    async with LostCommits(ledger.url, fate) as proxy:

        class Collecting(ledger.processor(proxy.url)):
            rows = ()

            async def process_event(self, event):
                self.rows += (event,)
                if hook == "process_event" and event.offset % 3 == 2:
                    await self.process_idle()

            async def process_idle(self):
                if self.db.closed:
                    await self.initialize()
                if self.rows:
                    await self.apply(self.rows)
                    self.rows = ()

        await fill(client, 3)
        async with running(client, Collecting, ledger.manager, errors, idle_timeout=0.02):
            await until(lambda: errors)
            await client.send(numbered(3))
            await until(lambda: 5 in ledger.applied())
    assert ledger.applied() == list(range(6))


@pytest.mark.parametrize("hook", ["process_event", "process_idle"])
@pytest.mark.parametrize("drops_rows", [True, False])
@pytest.mark.parametrize("earlier", [0, 3], ids=["first transaction", "later one"])
async def test_a_collecting_handler_that_fails_before_the_call_gets_its_events_again(
    earlier, drops_rows, hook, client, ledger, errors
):
    class Collecting(ledger.processor()):
        rows = ()

        async def process_event(self, event):
            self.rows += (event,)
            if hook == "process_event" and event.offset % 3 == 2:
                await self.process_idle()

        async def process_idle(self):
            if rows := self.rows:
                self.rows = () if drops_rows else rows
                if not errors:
                    raise ValueError
                await self.apply(rows)
                self.rows = ()

    await fill(client, earlier)
    await run_to_end(client, ledger.batches(), ledger.manager)
    await client.send(numbered(3))
    async with running(client, Collecting, ledger.manager, errors, idle_timeout=0.02):
        await until(lambda: errors)
        await client.send(numbered(3))
        await until(lambda: earlier + 5 in ledger.applied())
    assert ledger.applied() == list(range(earlier + 6))
    if hook == "process_event":
        assert len(errors) == 1


async def test_a_first_transaction_that_is_refused_holds_the_checkpoint(client, ledger, errors):
    class Swallowing(ledger.processor()):
        async def process_event(self, event):
            if not errors:
                raise ValueError
            with suppress(CheckpointError):
                await self.apply([event])

    await fill(client, 3)
    await run_to_end(client, Swallowing, ledger.manager, errors, auto_checkpoint=True)
    assert (ledger.applied(), len(errors)) == ([0, 1, 2], 1)


async def test_a_dropped_connection_is_replaced_at_the_first_retry(client, ledger, errors):
    class Dropped(ledger.processor()):
        async def process_event(self, event):
            await self.apply([event])
            if event.offset == 0:
                ledger.sql("SELECT pg_terminate_backend(%s, 30000)", [self.db.info.backend_pid])

    await fill(client, 3)
    await run_to_end(client, Dropped, ledger.manager, errors)
    assert (ledger.applied(), len(errors)) == ([0, 1, 2], 1)


async def test_a_connection_that_drops_before_the_first_event_costs_no_event(client, ledger, errors):
    class Dropped(ledger.batches()):
        async def initialize(self):
            await super().initialize()
            if not errors:
                ledger.sql("SELECT pg_terminate_backend(%s, 30000)", [self.db.info.backend_pid])

    await fill(client, 3)
    policy = FailurePolicy(retries=1, backoff=0, then="skip")
    await run_to_end(client, Dropped, ledger.manager, errors, on_failure=policy)
    assert (ledger.applied(), len(errors)) == ([0, 1, 2], 1)


@pytest.mark.parametrize("fate", ["reply", "request"])
async def test_a_handler_that_tries_again_itself_applies_once(fate, client, ledger, errors):
    async with LostCommits(ledger.url, fate) as proxy:

        class Persistent(ledger.processor(proxy.url)):
            async def process_events(self, events):
                try:
                    await self.apply(events)
                except psycopg.OperationalError:
                    await self.initialize()
                    for event in events:
                        await self.apply([event])

        await fill(client, 6)
        await run_to_end(client, Persistent, ledger.manager, errors, batch={"max_size": 3})
    assert ledger.applied() == list(range(6))
    assert len(errors.of(CheckpointError)) == len(errors) == (fate == "reply")


async def test_a_batch_goes_on_after_the_last_of_its_transactions_that_committed(client, ledger, errors):
    batches = []

    class Several(ledger.processor()):
        async def process_events(self, events):
            batches.append([event.offset for event in events])
            async with self.db.transaction():
                await self.apply(events[:1])
                await self.apply(events[1:2])
            if len(batches) == 1:
                raise ValueError
            await self.apply(events[2:])
            await self.flush_checkpoint()

    await fill(client, 6)
    await run_to_end(client, Several, ledger.manager, errors)
    assert batches == [[0, 1, 2, 3, 4, 5], [2, 3, 4, 5]]
    assert (ledger.applied(), len(errors)) == (list(range(6)), 1)


async def test_a_call_that_times_out_after_its_commit_is_not_repeated(client, ledger, errors):
    class Slow(ledger.processor()):
        async def process_event(self, event):
            await self.apply([event])
            if event.offset == 1:
                await asyncio.Event().wait()

    await fill(client, 3)
    policy = FailurePolicy(retries=100, backoff=0, timeout=0.3)
    await run_to_end(client, Slow, ledger.manager, errors, on_failure=policy)
    assert errors.of(TimeoutError) and ledger.applied() == [0, 1, 2]


# With other features.


async def test_each_topic_has_its_own_position(client, ledger, errors, url, topic):
    class Failing(ledger.processor()):
        async def process_events(self, events):
            await self.apply(events)
            raise ValueError  # so that only the position says how far it is

    await fill(client, 5)
    await run_to_end(client, Failing, ledger.manager, errors)
    await client.send(numbered(2))
    async with EventHubClient(url, "other") as other:
        await fill(other, 3)
    processor = EventProcessor(url, "g", Failing, [topic, "other"], stop_at=EventPosition.latest(), **QUICK)
    async with processor.running(ledger.manager, errors):
        await processor.wait()
    assert ledger.sql("SELECT topic, count(*), count(DISTINCT n) FROM applied GROUP BY 1 ORDER BY 2") == [
        ("other", 3, 3),
        (topic, 7, 7),
    ]
    assert [checkpoint(ledger.manager, name) for name in (topic, "other")] == [7, 3]


async def test_events_without_a_call_pass_by_their_marks(client, ledger, errors, topic):
    class Some(ledger.processor()):
        async def process_event(self, event):
            if event.offset % 4 == 1:
                await self.apply([event])

    await fill(client, 8)
    await run_to_end(client, Some, ledger.manager, errors)
    assert checkpoint(ledger.manager, topic) == 6
    await run_to_end(client, Some, ledger.manager, errors, auto_checkpoint=True)
    assert checkpoint(ledger.manager, topic) == 8
    await client.send(numbered(2))
    await run_to_end(client, Some, ledger.manager, errors)
    assert (ledger.applied(), errors) == ([1, 5, 9], [])


async def test_a_position_commits_only_once_the_sends_are_stored(client, ledger, errors, url):
    stored = []

    class Sending(ledger.processor()):
        async def process_event(self, event):
            await self.send(EventData(event.text()), topic="absent" if event.offset == 2 else "out")
            await self.apply([event])
            stored.append(len(await read_all(out, 0)))

    await fill(client, 4)
    async with EventHubClient(url, "out") as out:
        await out.create_topic(1)
        error = await parked_error(client, Sending, ledger.manager, errors, linger=30)
    assert "absent" in str(error)
    assert (stored, ledger.applied()) == ([1, 2], [0, 1])


async def test_a_send_after_the_position_goes_out_and_parks_the_partition(client, ledger, errors, url):
    class Late(ledger.processor()):
        async def process_event(self, event):
            await self.apply([event])
            await self.send(EventData(event.text()), topic="out")

    await fill(client, 3)
    async with EventHubClient(url, "out") as out:
        await out.create_topic(1)
        policy = FailurePolicy(retries=2, backoff=0)
        assert "send first" in str(
            await parked_error(client, Late, ledger.manager, errors, on_failure=policy)
        )
        assert ([event.text() for event in await read_all(out, 0)], ledger.applied()) == (["0"], [0])


async def test_a_position_from_initialize_cannot_apply_events_again(client, ledger, errors):
    class Rewinding(ledger.batches()):
        async def initialize(self):
            await super().initialize()
            return EventPosition.earliest()

    await fill(client, 3)
    await run_to_end(client, Rewinding, ledger.manager)
    await client.send(numbered(2))  # so that the batch ends beyond the position
    assert "checkpoints reset" in str(await parked_error(client, Rewinding, ledger.manager, errors))
    assert ledger.applied() == [0, 1, 2]


@pytest.mark.parametrize("level", ["REPEATABLE READ", "SERIALIZABLE"])
async def test_partitions_do_not_conflict_at_stricter_isolation_levels(level, client, ledger, errors):
    together = asyncio.Barrier(2)

    class Strict(ledger.processor()):
        async def process_event(self, event):
            async with self.db.transaction():
                await self.db.execute(f"SET TRANSACTION ISOLATION LEVEL {level}; SET enable_indexscan = off")
                await self.write([event])
                await together.wait()
                await self.checkpoint_in(self.db, event)
                await together.wait()

    await fill(client, 3, 3)
    await run_to_end(client, Strict, ledger.manager, errors)
    assert (ledger.applied(0), ledger.applied(1), errors) == ([0, 1, 2], [0, 1, 2], [])


async def test_its_settings_are_no_looser_than_the_users_and_end_with_the_transaction(client, ledger):
    found = []

    class Looking(ledger.processor()):
        async def look(self):
            names = "idle_in_transaction_session_timeout", "synchronous_commit"
            cursor = await self.db.execute("SELECT current_setting(%s), current_setting(%s)", names)
            found.append(await cursor.fetchone())

        async def process_event(self, event):
            await self.db.execute(f"SET idle_in_transaction_session_timeout = {event.offset * 20_000}")
            await self.db.execute("SET synchronous_commit = off")
            async with self.db.transaction():
                await self.checkpoint_in(self.db, event)
                await self.look()
            await self.look()

    await fill(client, 2)
    await run_to_end(client, Looking, ledger.manager)
    assert found == [("30s", "on"), ("0", "off"), ("20s", "on"), ("20s", "off")]


async def test_a_processor_that_never_calls_it_touches_each_position_only_at_its_claim(client, ledger):
    calls = []

    class Counting(PostgresPartitionManager):
        def read(self, key):
            calls.append(key)
            return super().read(key)

        def write(self, key, data, version):
            calls.append(key)
            return super().write(key, data, version)

    await fill(client, 2000)
    await run_to_end(client, recorder(), Counting(ledger.url))
    assert sum("/positions/" in key for key in calls) == 2


# Owners.


async def test_a_former_owner_is_fenced_by_one_that_never_writes(client, ledger, errors, topic):
    """The old worker's clock stands still, as in a paused machine, so only the database can stop it."""
    in_transaction, resume, outcome = asyncio.Event(), asyncio.Event(), []

    class Old(ledger.processor()):
        async def process_event(self, event):
            async with self.db.transaction():
                await self.write([event])
                in_transaction.set()
                await resume.wait()
                with pytest.raises(OwnershipLostError):
                    await self.checkpoint_in(self.db, event)
            outcome.append("refused")

    await fill(client, 1)
    rarely = {"load_balancing": {"interval": 60, "lease_duration": 600}}
    async with running(client, Old, ledger.manager, errors, **rarely):
        await in_transaction.wait()
        for key in ledger.manager.list(Keys(topic, "g").fleet):
            ledger.manager.delete(key)
        async with running(client, new := recorder(mark=False), ledger.manager, None):
            await until(lambda: new.starts)
            resume.set()
            await until(lambda: outcome and errors.of(OwnershipLostError))
    assert (ledger.applied(), checkpoint(ledger.manager, topic)) == ([], 0)


async def test_an_owner_that_finds_its_position_gone_claims_the_partition_anew(client, ledger, errors):
    """After `groups delete`, only a claim shows whether a worker whose clock stood still may go on."""
    epochs = []

    class Old(ledger.processor()):
        async def process_event(self, event):
            epochs.append(self.context.epoch)
            if len(epochs) == 1:
                ledger.sql("DELETE FROM eventproc.eventproc_records WHERE key LIKE '%/positions/0'")
            await self.apply([event])

    await fill(client, 1)
    await run_to_end(client, Old, ledger.manager, errors)
    assert (ledger.applied(), epochs) == ([0], [1, 2])


def savepoint_of_psycopg(url, event):
    with psycopg.connect(url, autocommit=True) as db, db.transaction():
        db.execute(INSERT, row(event))
        yield db, db.transaction


def savepoint_of_sqlalchemy(url, event):
    with Session(engine_of(url)) as db, db.begin():
        db.execute(NAMED_INSERT, named(event))
        yield db, db.begin_nested


def savepoint_of_django(url, event):
    use_django(url)
    with closing(django_connection), transaction.atomic(), django_connection.cursor() as cursor:
        cursor.execute(INSERT, row(event))
        yield django_connection, transaction.atomic


@pytest.mark.parametrize("kind", [savepoint_of_psycopg, savepoint_of_sqlalchemy, savepoint_of_django])
async def test_rolling_back_to_a_savepoint_does_not_undo_a_refusal(kind, client, ledger, errors):
    tries = []

    class Swallowing(PartitionProcessor):
        def process_event(self, event):
            tries.append(event.offset)
            if len(tries) == 1:
                ledger.sql(FENCE)
                self.try_to_apply(event)  # the database refuses this, and then the worker itself the next
            self.try_to_apply(event)

        def try_to_apply(self, event):
            with contextmanager(kind)(ledger.url, event) as (db, savepoint), suppress(Exception), savepoint():
                self.checkpoint_in_blocking(db, event)

    await fill(client, 1)
    await run_to_end(client, Swallowing, ledger.manager, errors)
    assert (ledger.applied(), tries) == ([0], [0, 0])


async def test_nor_does_a_savepoint_of_an_async_connection(client, ledger, errors):
    class Swallowing(ledger.processor()):
        async def process_event(self, event):
            if not errors:
                ledger.sql(FENCE)
            async with self.db.transaction():
                await self.write([event])
                with suppress(OwnershipLostError):
                    async with self.db.transaction():
                        await self.checkpoint_in(self.db, event)

    await fill(client, 1)
    await run_to_end(client, Swallowing, ledger.manager, errors)
    assert (ledger.applied(), len(errors.of(OwnershipLostError))) == ([0], 1)


@pytest.mark.extra
def test_workers_with_one_host_name_and_process_id_have_different_names():
    """As in containers. Otherwise ending one's transactions would end the other's too."""
    script = (
        "import os, socket; os.getpid = lambda: 1; socket.gethostname = lambda: 'pod'\n"
        "from unittest.mock import Mock\n"
        "from eventproc.testing.fakes import MemoryPosition\n"
        "print(MemoryPosition({}, 'g', Mock(id=Mock(topic='t'))).process)"
    )
    assert len({subprocess.check_output([sys.executable, "-c", script]) for _ in range(2)}) == 2


async def test_an_instance_that_has_lost_its_partition_cannot_commit(client, ledger, errors):
    outcome = []

    class Stubborn(ledger.processor()):
        async def process_event(self, event):
            self.event = event
            if not outcome:
                async with self.db.transaction():
                    await self.apply([event])
                    raise ValueError
            await self.apply([event])

        async def close(self, reason):
            if reason is CloseReason.OWNERSHIP_LOST:
                async with self.db.transaction():
                    await self.write([self.event])
                    with pytest.raises(OwnershipLostError):
                        await self.checkpoint_in(self.db, self.event)
                outcome.append("refused")
            await super().close(reason)

    await fill(client, 1)
    await run_to_end(client, Stubborn, ledger.manager, errors)
    assert (outcome, ledger.applied()) == (["refused"], [0])


@pytest.fixture(scope="module")
def pgbouncer(postgres):
    yield from started(running_pgbouncer(postgres))


@on_logs("local")
@pytest.mark.parametrize(
    ("moment", "route"),
    [
        ("before", "pgbouncer"),
        pytest.param("before", "direct", marks=pytest.mark.extra),
        pytest.param("copy", "pgbouncer", marks=pytest.mark.extra),
        pytest.param("copy", "direct", marks=pytest.mark.extra),
        pytest.param("idle", "pgbouncer", marks=pytest.mark.extra),
        pytest.param("idle", "direct", marks=pytest.mark.extra),
    ],
)
async def test_a_frozen_owners_locks_end(moment, route, client, database, postgres, url, topic, request):
    ledger = Ledger(database)
    store, theirs = ledger.url, ledger.url
    if moment == "idle":  # as a superuser, whose sessions the next owner may not end
        theirs = postgres.url(conninfo_to_dict(ledger.url)["dbname"])
    if route == "pgbouncer":
        store, theirs = map(request.getfixturevalue("pgbouncer").url_for, [store, theirs])
    ledger.sql("CREATE TABLE total AS SELECT 0 AS n")

    class Next(ledger.processor(store)):
        async def process_events(self, events):
            async with self.db.transaction():
                await self.db.execute("UPDATE total SET n = n + %s", [len(events)])
                await self.apply(events)

    await fill(client, 10)
    command = [sys.executable, "-m", "tests.support.ledger", url, topic, store, theirs, moment]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as old:
        try:
            while await next_line(old.stdout) != "freezing":
                pass
            await run_to_end(client, Next, PostgresPartitionManager(store), **SHORT_LEASE)
            assert ledger.applied() == list(range(10))
            old.send_signal(signal.SIGCONT)
            assert await next_line(old.stdout) == "failed"
            old.terminate()
            await asyncio.to_thread(old.wait, 60)
        finally:
            old.kill()
    assert (ledger.applied(), ledger.sql("SELECT n FROM total")) == (list(range(10)), [(10,)])


@pytest.mark.parametrize(
    ("ending", "state", "ended"),
    [
        pytest.param("crash", "idle", True, marks=pytest.mark.extra),
        pytest.param("crash", "busy", False, marks=pytest.mark.extra),
        ("stop", "idle", False),
    ],
)
async def test_only_the_stalled_transactions_of_an_expired_owner_are_ended(
    ending, state, ended, client, ledger, topic
):
    await fill(client, 2)
    await run_to_end(client, ledger.batches(), ledger.manager)
    keys = Keys(topic, "g")

    def edit(key, pattern, replacement):
        data, version = ledger.manager.read(key)
        assert ledger.manager.write(key, re.sub(pattern, replacement, data, count=1), version)

    edit(f"{keys.root}positions/0", rb"eventproc#\w+", b"eventproc#former")
    if ending == "crash":
        member = stored_record(ledger.manager, topic)["moves"][-1]["to"]
        edit(keys.partition(0), rb'"owner": null', f'"owner": "{member}"'.encode())
    with closing(psycopg.connect(ledger.url, application_name="shop eventproc#former")) as former:
        former.execute(INSERT, [topic, 1, 0])
        if state == "busy":
            former.pgconn.send_query(b"SELECT pg_sleep(600)")
        stalled = "SELECT 1 FROM pg_stat_activity WHERE pid = %s AND state_change < now() - interval '0.8 s'"
        await until(lambda: ledger.sql(stalled, [former.info.backend_pid]), pause=0.1)  # over half a lease
        await client.send(numbered(1))
        await run_to_end(client, ledger.batches(), ledger.manager, **SHORT_LEASE)
        await until(lambda: bool(ledger.sql(stalled, [former.info.backend_pid])) != ended)


async def test_a_transaction_that_a_failed_call_leaves_open_is_ended(client, ledger, errors):
    with closing(psycopg.connect(ledger.url, application_name="shop")) as leaked:

        class Leaking(ledger.processor()):
            async def process_events(self, events):
                if not errors:
                    leaked.execute(INSERT, row(events[0]))
                    await self.checkpoint_in(leaked, events[0])
                    await self.checkpoint_in(leaked, events[1])
                    raise ValueError(leaked.execute("SHOW application_name").fetchone()[0])
                await self.apply(events)

        await fill(client, 2)
        await run_to_end(client, Leaking, ledger.manager, errors)
        with pytest.raises(psycopg.errors.AdminShutdown):
            leaked.commit()
    assert ledger.applied() == [0, 1]
    assert re.fullmatch(r"shop eventproc#\w{12}", str(errors[0][0]))


async def test_locked_positions_hold_up_no_other_partition_and_no_heartbeat(client, ledger, errors, topic):
    await fill(client, *[0] * 24)
    await run_to_end(client, recorder(), ledger.manager)
    for partition in range(24):
        await client.create_producer(partition).send(numbered(1))
    seen, heartbeats = recorder(), set()
    with psycopg.connect(ledger.url) as locking:
        locking.execute(
            "SELECT FROM eventproc.eventproc_records WHERE key LIKE '%/positions/%' AND key NOT LIKE '%/23' "
            "FOR UPDATE"
        )
        async with running(client, seen, ledger.manager, errors):
            await until(lambda: seen.seen)
            members = Keys(topic, "g").members
            await until(
                lambda: heartbeats.update(ledger.manager.list(members).values()) or len(heartbeats) > 5
            )
            assert seen.seen == [("23", 0)]
            locking.rollback()
            await until(lambda: len(seen.seen) == 24)
    assert errors == []


@pytest.mark.parametrize("hook", ["process_event", "process_events"])
@pytest.mark.parametrize("flush", [False, True])
async def test_the_transaction_may_be_a_middlewares_whose_commit_is_lost(
    client, ledger, errors, topic, hook, flush
):
    current = ContextVar("current")

    @asynccontextmanager
    async def in_transaction(context, given):
        async with await psycopg.AsyncConnection.connect(context.state.url, autocommit=True) as db:
            current.set(db)
            async with db.transaction():
                yield

    async def handle(self, given):
        events = given if isinstance(given, list) else [given]
        await self.checkpoint_in(current.get(), events[-1])
        for event in events:
            await current.get().execute(INSERT, row(event))
        if flush:
            await self.flush_checkpoint()

    await fill(client, 6)
    handler = type("Handler", (PartitionProcessor,), {hook: handle})
    options = {"middleware": in_transaction, "lifespan": lambda: LostCommits(ledger.url, "reply", "request")}
    async with running(client, handler, ledger.manager, errors, batch={"max_size": 2}, **options):
        await until(lambda: checkpoint(ledger.manager, topic) == 6)
    assert ledger.applied() == list(range(6)) and len(errors.of(psycopg.OperationalError)) == 2
