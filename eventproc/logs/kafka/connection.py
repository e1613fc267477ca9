"""One connection to a broker, with the proxy, TLS and SASL that the settings ask for."""

import asyncio
import ipaddress
import math
import socket
import ssl
from collections.abc import Callable, Generator
from contextlib import suppress
from typing import Any

from aiokafka.conn import ScramAuthenticator
from aiokafka.errors import IncompatibleBrokerVersion, KafkaError
from aiokafka.protocol.admin import ApiVersionRequest, SaslAuthenticateRequest, SaslHandShakeRequest

from eventproc.logs.kafka.errors import TransientError, missing_api
from eventproc.logs.kafka.tokens import Token, TokenCache
from eventproc.logs.kafka.wire import Wire
from eventproc.model.connection import ConnectionSettings
from eventproc.model.errors import ConfigurationError, EventProcError
from eventproc.model.security import KEY_USER, Sasl
from eventproc.model.timing import clock

Address = tuple[str, int]
#: What a broken connection can raise.
FAILURES = (KafkaError, OSError)

#: A firewall that drops packets should not cost a long request time-out.
_MAX_CONNECT = 10.0
#: The least time that each of a host's IP addresses gets to connect.
_MIN_CONNECT = 2.0
#: From this version of Produce on, a broker answers at once and leaves the client to wait out its throttle.
_PRODUCE, _CLIENT_THROTTLES = 0, 6
#: The broker drops an expired SASL session, so a new connection takes over after this fraction of it.
_SESSION_USED = 0.8
#: Only a broker under ZooKeeper serves this API, by which the controller gives it its metadata.
_UPDATE_METADATA = 6
#: For how many seconds such a broker may accept connections before it has that metadata.
_MAX_START = 2.0
_UNSUPPORTED_MECHANISM = 33
_CERTIFICATE_ALERTS = ("CERTIFICATE", "UNKNOWN_CA", "HANDSHAKE_FAILURE")


class BrokerConnection:
    def __init__(self, address: Address, settings: ConnectionSettings, tokens: TokenCache | None) -> None:
        self._host, self._port = self.address = address
        self._wire = Wire(settings.client_id)
        self._versions: dict[int, tuple[int, int]] = {}
        self._settings = settings
        self._tokens = tokens
        self._token: Token | None = None
        self._renew_at = math.inf
        self._used_at = self._opened_at = clock()
        #: In the loop's time, when the broker last answered, or when the throttle in that answer ends.
        self._silent_since = -math.inf
        self._callers = 0
        self._retired = False

    @property
    def usable(self) -> bool:
        if self._tokens and self._token and not self._tokens.is_current(self._token):
            return False
        return self._wire.open and clock() < min(self._renew_at, self._used_at + self._settings.max_idle)

    @property
    def may_be_starting(self) -> bool:
        return _UPDATE_METADATA in self._versions and clock() < self._opened_at + _MAX_START

    @property
    def client_throttles(self) -> bool:
        return self.newest(_PRODUCE) >= _CLIENT_THROTTLES

    def newest(self, api: int) -> int:
        return self._versions.get(api, (0, 0))[1]

    async def open(self, tls: ssl.SSLContext | None, failed: dict[Address, float]) -> None:
        """`failed` has when each IP address last failed, and is kept up to date."""
        self._token = await self._tokens.get() if self._tokens else None
        host, port = self._host, self._port
        try:
            await self._connect_any(tls, failed)
            if sasl := self._settings.security.sasl:
                began = clock()
                lifetime = await _authenticate(self, f"{host}:{port}", sasl, self._token)
                self._renew_at = began + lifetime * _SESSION_USED
        except BaseException as error:
            self.close()
            if self._tokens and self._versions and isinstance(error, ConfigurationError):
                self._tokens.refused()
            raise

    async def _connect_any(self, tls: ssl.SSLContext | None, failed: dict[Address, float]) -> None:
        """Try each of the host's addresses, until a broker answers at one."""
        limit = min(self._settings.retries.request_timeout, _MAX_CONNECT)
        async with asyncio.timeout(limit):  # a proxy resolves the name itself
            named = self._host, self._port
            addresses = [named] if self._settings.proxy else await _resolve(*named)
        *others, last = sorted(addresses, key=lambda address: failed.get(address, 0))
        failure = None
        for address in *others, last:
            failed[address] = clock()  # now, in case the caller gives up first
            timeout = None if address == last else max(limit / len(addresses), min(limit, _MIN_CONNECT))
            try:
                async with asyncio.timeout(timeout):
                    await self._handshake(address, tls, limit)
            except FAILURES as error:
                self.close()
                # A refusal, as from ::1 where the broker listens on 127.0.0.1, is the least informative.
                failure = error if failure is None or isinstance(failure, ConnectionRefusedError) else failure
            else:
                failed.pop(address, None)
                return
        assert failure is not None
        raise failure

    async def _handshake(self, address: Address, tls: ssl.SSLContext | None, limit: float) -> None:
        self._wire = wire = Wire(self._settings.client_id)
        async with asyncio.timeout(limit):
            target: dict[str, Any] = {"host": address[0], "port": address[1]}
            if self._settings.proxy:
                target = {"sock": await _tunnel(self._settings.proxy, *address)}
            await asyncio.get_running_loop().create_connection(
                lambda: wire, ssl=tls, server_hostname=self._host if tls else None, **target
            )
        offered = (await self.send(ApiVersionRequest())).api_versions
        self._versions = {key: (oldest, newest) for key, oldest, newest in offered}
        self._opened_at = clock()

    async def request(self, request: Any) -> Any:
        self._callers += 1
        self._used_at = clock()
        try:
            return await self.send(request)
        finally:
            self._callers -= 1
            if self._retired:
                self.retire()

    async def send(self, request: Any) -> Any:
        try:
            prepared = request.prepare(self._versions)
        except (IncompatibleBrokerVersion, NotImplementedError):
            where = f"Kafka at {self._host}:{self._port}"
            raise missing_api(where, request.API_KEY, self._versions.get(request.API_KEY)) from None
        loop, timeout = asyncio.get_running_loop(), self._settings.retries.request_timeout
        answer = self._wire.send(prepared)
        timer: asyncio.TimerHandle

        # The time that the broker spends on the requests ahead of this one, or throttles, does not count.
        # It is passed to itself, as a closure that named itself would be a cycle, and keep the reply alive.
        def check_silence(again: "Callable[..., None]") -> None:
            nonlocal timer
            if loop.time() < self._silent_since + timeout:
                timer = loop.call_at(self._silent_since + timeout, again, again)
            elif not answer.done():
                answer.set_exception(TimeoutError())

        timer = loop.call_later(timeout, check_silence, check_silence)
        try:
            reply = await answer
        finally:
            timer.cancel()
        throttle = getattr(reply, "throttle_time_ms", 0) / 1000 if self.client_throttles else 0
        self._silent_since = loop.time() + throttle
        return reply

    def retire(self) -> None:
        """Close once the requests under way have been answered."""
        self._retired = True
        if not self._callers:
            self.close()

    def close(self) -> asyncio.Future[None]:
        self._wire.close()
        return self._wire.closed


def explain(error: Exception, address: Address, advice: str = "") -> EventProcError:
    """The error to raise for one of FAILURES. `advice` is for a broker that cannot be reached."""
    where, cause = f"Kafka at {address[0]}:{address[1]}", error.__cause__ or error
    if isinstance(cause, ssl.SSLCertVerificationError):
        return ConfigurationError(
            f"the certificate of {where} is not trusted: {cause.verify_message}. Connect by a name that it "
            "lists, with an ssl_context in configuration that trusts its authority"
        )
    alert = (cause.reason or "") if isinstance(cause, ssl.SSLError) else ""
    if "ALERT" in alert and any(word in alert for word in _CERTIFICATE_ALERTS):
        return ConfigurationError(
            f"{where} refused the TLS handshake ({alert}). If it asks for a client certificate, load one "
            "that it trusts with ssl_context.load_cert_chain()"
        )
    reason = "it did not answer in time" if isinstance(error, TimeoutError) else str(error)
    return TransientError(f"cannot reach {where}: {reason or type(error).__name__}{advice}")


async def _resolve(host: str, port: int) -> list[Address]:
    with suppress(ValueError):
        ipaddress.ip_address(host)
        return [(host, port)]  # without a thread
    found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    return list(dict.fromkeys((str(at[0]), int(at[1])) for *_, at in found))


async def _tunnel(url: str, host: str, port: int) -> socket.socket:
    from python_socks import ProxyError
    from python_socks.async_.asyncio import Proxy

    proxy = f"the proxy at {url.rpartition('/')[2].rpartition('@')[2]}"
    try:
        tunnel = await Proxy.from_url(url, rdns=True).connect(host, port)
    except ProxyError as error:
        if error.error_code in (401, 403, 407) or "authentication" in str(error).lower():
            raise ConfigurationError(
                f"{proxy} refused to connect to {host}:{port}: {error}; check the user name and password in "
                "proxy_configuration, and that it allows this port"
            ) from error
        raise ConnectionError(f"{proxy} failed: {error}") from error
    tunnel.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # as asyncio does for its own sockets
    return tunnel


async def _authenticate(connection: BrokerConnection, where: str, sasl: Sasl, token: Token | None) -> float:
    """Run the SASL exchange, and return the session's lifetime. Raises ConfigurationError if it is refused.

    aiokafka's own exchange ignores a session's lifetime, takes a refused token for an accepted one, and
    writes the password to its debug log.
    """
    reply = await connection.send(SaslHandShakeRequest(sasl.mechanism))
    if reply.error_code == _UNSUPPORTED_MECHANISM:
        raise ConfigurationError(
            f"Kafka at {where} does not offer {sasl.mechanism}: set sasl_mechanism to one of "
            f"{', '.join(reply.enabled_mechanisms)}"
        )
    if reply.error_code:
        raise ConfigurationError(f"Kafka at {where} takes no SASL sign-in: check the port and the transport")

    steps, answer = _sasl_steps(sasl, token), None
    try:
        with suppress(StopIteration):
            while True:
                message, _ = steps.send(answer)
                reply = await connection.send(SaslAuthenticateRequest(message))
                if reply.error_code:
                    raise ValueError(reply.error_message)
                answer = reply.sasl_auth_bytes
    except (ValueError, KeyError) as error:  # SCRAM raises these for a broker that fails its own proof
        detail = str(error)
        for secret in filter(None, [sasl.password, token.text if token else None]):
            detail = detail.replace(secret, "(secret)")
        who = "with a token" if token else f"as {sasl.username!r}"
        fix = "connection string's key" if sasl.username == KEY_USER else "user name and password"
        raise ConfigurationError(
            f"authentication {who} failed at {where} ({sasl.mechanism}): {detail}; "
            f"check the {'credential' if token else fix}"
        ) from None
    return getattr(reply, "session_lifetime_ms", 0) / 1000 or math.inf


def _sasl_steps(sasl: Sasl, token: Token | None) -> Generator[tuple[bytes, bool], bytes | None, None]:
    """Yields each message, as aiokafka's authenticators do, and is sent the broker's answer."""
    if token:  # RFC 7628
        extensions = "".join(f"{name}={value}\x01" for name, value in token.extensions.items())
        if refusal := (yield f"n,,\x01auth=Bearer {token.text}\x01{extensions}\x01".encode(), True):
            raise ValueError(refusal.decode(errors="replace"))
    elif sasl.mechanism == "PLAIN":  # RFC 4616
        yield f"\0{sasl.username}\0{sasl.password}".encode(), True
    else:
        yield from ScramAuthenticator(
            loop=None,
            sasl_plain_username=sasl.username,
            sasl_plain_password=sasl.password,
            sasl_mechanism=sasl.mechanism,
        ).authenticator_scram()
