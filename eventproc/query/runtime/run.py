"""One run of a QueryApp."""

from typing import Any

from eventproc.coordination.memory import InMemoryPartitionManager
from eventproc.coordination.store import PartitionManager
from eventproc.model.errors import ConfigurationError
from eventproc.query.catalog import Catalog
from eventproc.query.errors import located
from eventproc.query.machine.context import Tally
from eventproc.query.runtime.deployment import Deployment
from eventproc.query.targets import Target
from eventproc.streams.runtime.run import StreamsRun
from eventproc.streams.runtime.topics import internal_topics


class QueryRun(StreamsRun):
    def __init__(self, deployment: Deployment, catalog: PartitionManager | None, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._deployment = deployment
        self._catalog = Catalog(catalog or InMemoryPartitionManager())

    async def _open(self) -> None:
        shared = self.shared
        manifest = (await shared.records.manifest())[0] if shared.records else None
        layouts = {topic: layout for topic, (_, layout) in internal_topics(shared.plan).items()}
        if manifest and any(layouts.get(topic) != known.layout for topic, known in manifest.topics.items()):
            raise ConfigurationError(
                f"the application {shared.settings.consumer_group!r} holds the state of another query, or "
                "of a newer release. Run this one under a new application id, or call `await "
                "app.delete(manager)` first"
            )
        await shared.topics.look()  # so that a mistyped topic does not get into the catalog
        await shared.thread.run(self._open_targets)
        await super()._open()

    def _open_targets(self) -> None:
        deployment = self._deployment
        deployment.causes.clear()
        for name, topic in deployment.topics.items():
            deployment.targets[name] = Target(self._catalog, name, topic)
            deployment.targets[name].declare(deployment.fields.get(name, {}))
        with located(deployment.text):
            for admission in deployment.admissions(Tally()):
                admission.check()
