"""Runs a persistent query in this thread, from the bytes of its input to those of its output."""

from eventproc.query.sql import syntax
from eventproc.query.sql.analyser import analyse
from eventproc.query.sql.parser import parse
from eventproc.query.sql.script import statements_in
from eventproc.query.sql.sinks import into_topic
from eventproc.testing import TopologyTestDriver
from tests.support.sql import Desk


class Persistent(TopologyTestDriver):
    """The script's last statement is the query."""

    def __init__(self, script, version=None):
        *before, text = statements_in(script)
        desk, statement = Desk(" ".join(before)), parse(text)
        plan = analyse(statement.select, desk.state.relation)
        plan.version = version or plan.version
        is_new = isinstance(statement, syntax.Create)
        self.sink = desk.create(text) if is_new else desk.state.relation(statement.name)
        super().__init__(into_topic(plan, self.sink, {}))

    def written(self):
        return [(each.key, each.value) for each in self.read(self.sink.topic)]
