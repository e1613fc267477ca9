"""Connections to the brokers, who leads which partition, and retries."""

import asyncio
import itertools
import math
import ssl
from collections import defaultdict
from collections.abc import Awaitable, Callable
from functools import cached_property
from typing import Any, TypeVar

from aiokafka.protocol.metadata import MetadataRequest

from eventproc.logs.base import TopicInfo, no_such_partition, topic_not_found
from eventproc.logs.kafka.connection import FAILURES, Address, Connection, explain
from eventproc.logs.kafka.errors import TransientError, check
from eventproc.logs.kafka.protocol import Describe
from eventproc.logs.kafka.tokens import NoTokenError, Tokens
from eventproc.model.connection import ConnectionSettings
from eventproc.model.errors import ConfigurationError, LogError
from eventproc.model.timing import clock

_T = TypeVar("_T")

_UNKNOWN_TOPIC = 3
_FIRST_CONTACT_RETRIES = 3


class Cluster:
    def __init__(self, settings: ConnectionSettings) -> None:
        self.settings = settings
        security = settings.security
        self._tokens = (
            Tokens(settings) if security.sasl and security.sasl.mechanism == "OAUTHBEARER" else None
        )
        self._brokers: dict[int, Address] = {}
        self._leaders: dict[str, dict[int, Address]] = {}
        #: As of each topic's last refresh.
        self.topic_ids: dict[str, bytes | None] = {}
        self.identities: dict[str, str | None] = {}
        # A broker answers one connection's requests in order, so work that must not queue has its own lane.
        self._connections: dict[tuple[Address, str], Connection] = {}
        self._connecting: defaultdict[tuple[Address, str], asyncio.Lock] = defaultdict(asyncio.Lock)
        self._ever_answered = False
        self._failed_at: dict[Address, float] = {}

    @cached_property
    def _tls(self) -> ssl.SSLContext | None:
        """Made on first use, since loading the system's authorities reads files."""
        security = self.settings.security
        return (security.ssl_context or ssl.create_default_context()) if security.tls else None

    @property
    def broker_wait_ms(self) -> int:
        """How long a broker may work on a request, so that its answer still comes in time."""
        return int(self.settings.retries.request_timeout * 750)

    async def retrying(self, attempt: Callable[[], Awaitable[_T]]) -> _T:
        """Repeat `attempt` through transient failures, as far as the settings allow."""
        retries, cause = self.settings.retries, None
        try:
            async with asyncio.timeout(retries.timeout):
                for failures in itertools.count(1):
                    try:
                        return await attempt()
                    except TransientError as error:
                        cause = error
                    # An address that has never answered is most likely wrong, so say that soon.
                    limit = _FIRST_CONTACT_RETRIES if not self._ever_answered else math.inf
                    if failures > (limit if retries.max_retries is None else retries.max_retries):
                        break
                    await asyncio.sleep(retries.pause(failures))
            spent = f"{failures} attempt{'s' * (failures > 1)}"
        except TimeoutError:
            spent = f"{retries.timeout:g} s"
        reason = cause or f"no answer from Kafka at {self.settings.namespace}"
        advice = "" if self._ever_answered or isinstance(cause, NoTokenError) else self._advice()
        raise LogError(f"gave up after {spent}: {reason}{advice}") from cause

    def _advice(self) -> str:
        if self.settings.event_hubs:
            return ". Check the namespace, that port 9093 is open, and the tier: Basic has no Kafka endpoint"
        transport = self.settings.security.transport
        return f". Check the connection string, and that the broker runs and speaks {transport}"

    async def send(self, address: Address, request: Any, lane: str = "control") -> Any:
        connection = None
        try:
            connection = await self._connect(address, lane)
            reply = await connection.request(request)
        except FAILURES as error:
            self._failed_at[address] = clock()
            if connection:
                connection.close()
            raise explain(error, address) from error
        self._ever_answered = True
        return reply

    async def send_to_any(self, request: Any) -> Any:
        known = dict.fromkeys([*self._brokers.values(), *self.settings.servers])
        failure = None
        # The one that failed last is asked last, since a frozen broker takes a whole time-out to fail again.
        for address in sorted(known, key=lambda address: self._failed_at.get(address, 0)):
            try:
                return await self.send(address, request)
            except NoTokenError:
                raise
            except (TransientError, ConfigurationError) as error:
                # Once the settings have worked, a refusal may be one broker's, as for an expired certificate.
                if isinstance(error, ConfigurationError) and not self._ever_answered:
                    raise
                failure = failure or error
        assert failure is not None
        raise failure

    async def send_to_controller(self, request: Any) -> Any:
        reply = await self.send_to_any(MetadataRequest([], allow_auto_topic_creation=False))
        for node, host, port, *_ in reply.brokers:
            if node == reply.controller_id:
                return await self.send((host, port), request)
        raise TransientError("the cluster has no controller")

    async def refresh(self, topic: str) -> TopicInfo:
        reply = await self.send_to_any(Describe(topic))
        self._brokers, cluster_id, code, topic_id, leaders = Describe.understood(reply)
        if code == _UNKNOWN_TOPIC:
            self.forget(topic)
            raise topic_not_found(topic, self.settings.namespace)
        check(code, f"describe topic {topic!r}")
        identity = f"{cluster_id}/{topic_id.hex()}" if topic_id else cluster_id
        self._leaders[topic] = {
            n: self._brokers[node] for n, node in leaders.items() if node in self._brokers
        }
        self.topic_ids[topic], self.identities[topic] = topic_id, identity
        return TopicInfo(len(leaders), identity)

    def forget(self, topic: str) -> None:
        """Stop trusting what is known of the topic's leaders."""
        self._leaders.pop(topic, None)

    def known_leader(self, topic: str, partition: int) -> Address | None:
        return leaders.get(partition) if (leaders := self._leaders.get(topic)) else None

    async def leader(self, topic: str, partition: int) -> Address:
        if address := self.known_leader(topic, partition):
            return address
        info = await self.refresh(topic)
        if partition >= info.partition_count:
            raise no_such_partition(topic, partition, info.partition_count)
        if address := self.known_leader(topic, partition):
            return address
        raise no_leader(topic, partition)

    async def close(self) -> None:
        closing = [connection.close() for connection in self._connections.values()]
        self._connections.clear()
        if self._tokens:
            await self._tokens.close()
        if closing:
            await asyncio.wait(closing, timeout=1)

    async def _connect(self, address: Address, lane: str) -> Connection:
        async with self._connecting[address, lane]:
            if connection := self._connections.get((address, lane)):
                if connection.usable:
                    return connection
                connection.retire()
            connection = Connection(address, self.settings, self._tokens)
            try:
                await connection.open(self._tls)
            except Exception as error:
                _drop_frames(error)
                raise
            self._connections[address, lane] = connection
            return connection


def _drop_frames(error: BaseException | None) -> None:
    """Those of a sign-in hold its secrets, and log renderers such as rich print a frame's variables."""
    while error is not None and error.__traceback__ is not None:
        error.__traceback__ = None
        _drop_frames(error.__cause__)
        error = error.__context__


def no_leader(topic: str, partition: int) -> TransientError:
    return TransientError(f"no broker leads topic {topic!r} partition {partition}")
