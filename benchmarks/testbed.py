"""The servers and topics that suites ask for. Each is set up when it is first needed."""

import asyncio
import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from benchmarks import framed_orders, topics, workload
from benchmarks.meter import verify
from benchmarks.relay import Relay, running_relay
from benchmarks.topics import Content
from tests.support import kafka
from tests.support.registry import running_registry

BROKER_SETTINGS = {"group.initial.rebalance.delay.ms": 0}


class Testbed(ExitStack):
    def __init__(self, scale: float, batch_bytes: int, broker: str | None, data: Path | None) -> None:
        super().__init__()
        self.scale = scale
        self._batch_bytes = batch_bytes
        self._broker = broker
        self._data = data

    @cached_property
    def address(self) -> str:
        return self._broker or self.enter_context(kafka.running_broker(more_settings=BROKER_SETTINGS)).address

    @cached_property
    def relay(self) -> Relay:
        """The way to the broker from afar. Its listener advertises the relay, so clients stay on it."""
        return self.enter_context(running_relay(*asyncio.run(topics.relay_ports(self.address))))

    @cached_property
    def registry(self) -> str:
        """The URL of a stand-in schema registry that has the orders' schemas."""
        registry = self.enter_context(running_registry())
        ids = {
            "avro": registry.register("avro", framed_orders.AVRO),
            "protobuf": registry.register("protobuf", framed_orders.PROTOBUF, "PROTOBUF"),
        }
        verify("the schemas' ids", ids, framed_orders.IDS)
        return str(registry.url)

    @cached_property
    def data(self) -> Path:
        return Path(self._data or self.enter_context(tempfile.TemporaryDirectory())).resolve()

    def scaled(self, count: int) -> int:
        return max(2, round(count * self.scale))

    def content(self, events: int, partitions: int = workload.PARTITIONS, **details: Any) -> Content:
        details.setdefault("batch_bytes", self._batch_bytes)
        return Content(partitions, self.scaled(events // partitions), **details)

    def on_kafka(self, content: Content) -> dict[str, Any]:
        """Fill a Kafka topic, and return the `source` argument with which a contender reads it."""
        asyncio.run(topics.fill_kafka(self.address, content))
        return _source(self.address, content)

    def embedded(self, content: Content) -> dict[str, Any]:
        url = f"local://{self.data / content.name}"
        asyncio.run(topics.fill_embedded(url, content))
        return _source(url, content)

    def new_topic(self, name: str, partitions: int = workload.PARTITIONS) -> str:
        asyncio.run(topics.create(self.address, name, partitions))
        asyncio.run(topics.count(self.address, name, partitions))
        return name

    def verify_topic(
        self, name: str, expected: tuple[int, int], partitions: int = workload.PARTITIONS
    ) -> None:
        found = topics.digest(asyncio.run(topics.committed(self.address, name, partitions)))
        verify("the topic's count and checksum", found, expected)

    @contextmanager
    def relayed(self, **at_least: int) -> Iterator[None]:
        """Raises unless the relay carries so many bytes of `requests` and of `replies` meanwhile."""
        before = self.relay.totals()
        yield
        after = self.relay.totals()
        for direction, size in at_least.items():
            if (carried := after[direction] - before[direction]) < size:
                raise RuntimeError(
                    f"the client went around the relay, which carried {carried:,} bytes of {direction} "
                    f"for {size:,} bytes of bodies"
                )

    @contextmanager
    def empty_topic(self, expected: int | tuple[int, int]) -> Iterator[dict[str, Any]]:
        """A new topic for one run. Raises unless it then has the `expected` count, or count and checksum."""
        place = self.address, f"{topics.PREFIX}-{uuid.uuid4().hex[:12]}"
        asyncio.run(topics.create(*place, workload.PARTITIONS))
        try:
            asyncio.run(topics.count(*place, workload.PARTITIONS))
            yield {"address": place[0], "topic": place[1]}
            if isinstance(expected, int):
                verify("events sent", asyncio.run(topics.count(*place, workload.PARTITIONS)), expected)
            else:
                self.verify_topic(place[1], expected)
        finally:
            asyncio.run(topics.delete(*place))

    @contextmanager
    def application(self) -> Iterator[str]:
        """A new application id. Afterwards, every topic that has it in its name is deleted."""
        name = f"{topics.PREFIX}-{uuid.uuid4().hex[:12]}"
        try:
            yield name
        finally:
            if made := asyncio.run(topics.containing(self.address, name)):
                asyncio.run(topics.delete(self.address, *made))

    @contextmanager
    def container(self) -> Iterator[dict[str, Any]]:
        """A Blob container on a new Azurite, since one that has run for a while pauses to collect garbage."""
        from azure.storage.blob import ContainerClient

        from tests.support.object_stores import ACCOUNT, ACCOUNT_KEY, running_azurite

        _use_dummy_credentials()
        with running_azurite() as port:
            endpoint = f"http://127.0.0.1:{port}/{ACCOUNT}"
            connection = f"AccountName={ACCOUNT};AccountKey={ACCOUNT_KEY};BlobEndpoint={endpoint}"
            with ContainerClient.from_connection_string(connection, "bench") as client:
                client.create_container()
            yield {"store": {"kind": "blob", "connection": connection, "name": "bench", "port": port}}

    @contextmanager
    def bucket(self) -> Iterator[dict[str, Any]]:
        import boto3

        from tests.support.object_stores import running_minio

        _use_dummy_credentials()
        with running_minio() as port:
            endpoint = f"http://127.0.0.1:{port}"
            boto3.client("s3", endpoint_url=endpoint).create_bucket(Bucket="bench")
            yield {"store": {"kind": "s3", "url": f"s3://bench?endpoint_url={endpoint}"}}


def _source(address: str, content: Content) -> dict[str, Any]:
    return {
        "address": address,
        "topic": content.name,
        "partitions": content.partitions,
        "per_partition": content.per_partition,
        "body_bytes": content.body_bytes + sum(len(value) for _, value in content.headers_of(0)),
        "end": content.end,
    }


def _use_dummy_credentials() -> None:
    """So that no SDK, here or in a contender, looks for real ones or talks to a real cloud."""
    from tests.support.object_stores import ENVIRONMENT

    for name in [name for name in os.environ if name.startswith(("AWS_", "AZURE_"))]:
        del os.environ[name]
    os.environ.update(ENVIRONMENT)
