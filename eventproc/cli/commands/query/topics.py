"""Runs a query over topics, in this process, storing nothing."""

import logging
import threading
from collections.abc import Mapping
from typing import Any

from eventproc.cli.arguments import Args, UsageError, required_url, setting
from eventproc.cli.commands.query.printing import RowPrinter
from eventproc.cli.log_access import connection_options, topic_in_url
from eventproc.cli.output import log_to_stderr, note, one_line
from eventproc.coordination.memory import InMemoryPartitionManager
from eventproc.coordination.store import PartitionManager
from eventproc.core.worker.service import run_of
from eventproc.model.errors import LogError, PositionError, StallError, TopicNotFoundError
from eventproc.model.positions import EventPosition
from eventproc.query.catalog.catalog import Catalog
from eventproc.query.catalog.fields import FieldType
from eventproc.query.common.budget import MAX_STATE_BYTES
from eventproc.query.epl.app import QueryApp
from eventproc.query.epl.machine.output import Output
from eventproc.query.epl.plan import QueryPlan
from eventproc.query.epl.running import DEFAULT_STATE
from eventproc.query.epl.runtime.topology import Printer

_MAX_WAITING, _POLL = 10_000, 0.05


class _RowQueue:
    """Carries rows from the query's thread to the main one. It is bounded, so slow output slows the query."""

    def __init__(self) -> None:
        self.error: Exception | None = None
        self._rows: Output = []
        self._open = True
        self._changed = threading.Condition()

    def put(self, time: int, row: dict[str, Any]) -> None:
        with self._changed:
            self._changed.wait_for(lambda: len(self._rows) < _MAX_WAITING or not self._open)
            if self._open:
                self._rows.append((time, row))

    def take(self, timeout: float) -> Output:
        with self._changed:
            if not self._rows:
                self._changed.wait(timeout)
            rows, self._rows = self._rows, []
            self._changed.notify_all()
            return rows

    def close(self) -> None:
        with self._changed:
            self._open = False
            self._changed.notify_all()

    def report(self, error: Exception, _: object) -> None:
        if isinstance(error, LogError) and not isinstance(error, PositionError):
            note(f"eventproc: {one_line(error)}; still trying")
        elif not isinstance(error, StallError):  # which a slow reader causes
            self.error = self.error or error
            self.close()  # the query will roll back to its last commit, and would repeat rows


def query_topics(args: Args, plan: QueryPlan, fields: Mapping[str, FieldType], printer: RowPrinter) -> None:
    log_to_stderr(logging.CRITICAL)
    rows_queue, catalog = _RowQueue(), InMemoryPartitionManager()
    topics = _topics(args, list(plan.scans), Catalog(catalog), fields)
    output: Any = Printer(rows_queue.put)
    options: dict[str, Any] = {"stop_at": EventPosition.latest()} if args.no_follow else {}
    app = QueryApp(
        args.text,
        required_url(args, "log"),
        "query",
        output,
        topics=topics,
        fields=dict.fromkeys(topics, fields),
        max_state=args.max_state or DEFAULT_STATE,
        max_state_bytes=args.max_state_bytes or MAX_STATE_BYTES,
        max_delay=args.max_delay,
        initial_position=args.start or EventPosition.earliest(),
        **connection_options(args) | options,
    )
    app._catalog_manager = catalog  # noqa: SLF001
    try:
        thread = app.start_in_thread(None, rows_queue.report)
    except TopicNotFoundError as error:
        error.add_note("for a target's topic pass --topic, and to read stdin pass -")
        raise
    try:
        ended = False
        while not (ended or printer.done):
            ended = bool(rows_queue.error or ((run := run_of(app)) and run.outcome.done()))
            printer.rows(rows_queue.take(0 if ended else _POLL))
            printer.causes(app.status().causes)
    finally:
        rows_queue.close()
        thread.stop()
        printer.summary(status := app.status(), status.delayed)
    if rows_queue.error:
        raise rows_queue.error


def _topics(
    args: Args, targets: list[str], own: Catalog, declared: Mapping[str, FieldType]
) -> dict[str, str]:
    """What the store's catalog knows of these is copied to `own`, so that trying a query changes nothing."""
    given: dict[str, str] = {}
    for each in args.topic or filter(None, [topic_in_url(args) if len(targets) == 1 else None]):
        target, _, topic = each.rpartition("=")
        if (target or len(targets) > 1) and target not in targets:
            raise UsageError(f"write --topic TARGET=TOPIC, where the targets are {', '.join(targets)}")
        if given.setdefault(target := target or targets[0], topic) != topic:
            raise UsageError(f"--topic gives the target {target} two topics, and it can have only one")
    url = setting(args, "store")
    shared = Catalog(PartitionManager.from_url(url)) if url else own
    topics = {target: given.get(target) or shared.topic_of(target) or target for target in targets}
    for topic in topics.values():
        known = shared.amend(topic, {})
        if args.store and not known:  # which is all that a mistyped URL looks like
            note(f"eventproc: the store's catalog has no fields of topic {topic}; check --store")
        own.amend(topic, {name: field for name, field in known.items() if name not in declared})
    return topics
