"""What the steps of a query's topology share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from eventproc.model.json_codec import JSON_OBJECT
from eventproc.model.logger import Logger
from eventproc.query.catalog.catalog import Catalog
from eventproc.query.catalog.fields import FieldType
from eventproc.query.catalog.targets import Target
from eventproc.query.common.errors import located
from eventproc.query.common.producers import read_framed
from eventproc.query.common.status import EVENTS_IN, ROWS_OUT
from eventproc.query.epl.machine.field_reader import FieldReader, field_readers
from eventproc.query.epl.plan import QueryPlan
from eventproc.query.epl.runtime.timing import Timing
from eventproc.query.epl.status import QueryCounters, log_causes, mismatch_watcher
from eventproc.streams.engine.step import Step

DELAYED = "delayed"

_strict = JSON_OBJECT.strict


@dataclass(kw_only=True)
class Deployment:
    logger: Logger
    plan: QueryPlan
    text: str
    #: Both by target.
    topics: dict[str, str]
    fields: dict[str, dict[str, FieldType]]
    max_state: int
    max_state_bytes: int
    timing: Timing
    #: Set as a run starts.
    targets: dict[str, Target] = field(default_factory=dict)
    causes: dict[tuple[str, str], str] = field(default_factory=dict)
    logged: int = 0

    def open(self, catalog: Catalog, pins: str | None = None) -> None:
        """Open the targets, which blocks. Reject a query that the declared types do not suit."""
        self.causes.clear()
        self.logged = 0
        for name, topic in self.topics.items():
            self.targets[name] = Target(catalog, name, topic, pins)
            if declared := self.fields.get(name):
                self.targets[name].declare(declared)
        with located(self.text):
            for reader in field_readers(self.plan, self.targets, QueryCounters()).values():
                reader.check()

    def counters(self, step: Step) -> QueryCounters:
        """Return a step's counters, which are published with its task's next commit."""
        counters, context = QueryCounters(causes=self.causes), step.context
        watch_mismatches = mismatch_watcher(self.plan, self.targets, self.causes)

        def publish() -> None:
            context.skipped.update(counters.skipped)
            context.counted.update({EVENTS_IN: counters.events_in, ROWS_OUT: counters.rows_out})
            counters.events_in = counters.rows_out = 0
            counters.skipped.clear()
            watch_mismatches()
            self.logged = log_causes(self.logger, self.causes, self.logged)

        context.before_commit.append(publish)
        return counters

    def reader(
        self, counters: QueryCounters, loop_of: Callable[[FieldReader], Callable[[Any], Any]]
    ) -> Callable[[str, bytes | None], None]:
        """Return a function that decodes a topic's record, and runs the loop of each target on that topic."""
        loops: dict[str, list[tuple[Target, Callable[[Any], Any]]]] = {}
        for name, each in field_readers(self.plan, self.targets, counters).items():
            target = self.targets[name]
            loops.setdefault(target.topic, []).append((target, loop_of(each)))

        def read(topic: str, body: bytes | None) -> None:
            counters.events_in += 1
            try:
                try:
                    event = _strict(body or b"")
                except ValueError:
                    event = read_framed(JSON_OBJECT.read, body or b"")
            except (ValueError, RecursionError) as error:
                cause = str(error) if body else "a record has no value"
                return counters.skip("not a JSON object", topic, lambda: cause)
            for target, loop in loops[topic]:
                target.sample(event)
                loop((event,))
            return None

        return read
