"""ASGI middleware that checks a request's host, origin, password and size, and notes its user's role."""

import asyncio
import base64
import ipaddress
import re
from collections.abc import Awaitable, Iterable

from eventproc.server.auth.logins import Logins
from eventproc.server.auth.roles import ROLE_KEY, USER_KEY, Role
from eventproc.server.errors import FORBIDDEN, NOT_AUTHENTICATED, TOO_LARGE, TOO_SLOW, RequestError
from eventproc.server.http.asgi import Application, Message, Receive, Scope, Send, send_error

#: The key of the guard's counts of failed logins, by reason, in an ASGI scope.
FAILED_LOGINS_KEY = "eventproc.failed_logins"
_CHALLENGE = b"www-authenticate", b'Basic realm="eventproc", charset="UTF-8"'
_POLICY = b"default-src 'self'; frame-ancestors 'none'; base-uri 'none'; form-action 'self'"
_SECURITY_HEADERS = (
    (b"content-security-policy", _POLICY),
    (b"x-content-type-options", b"nosniff"),
    (b"cross-origin-resource-policy", b"same-origin"),
)
_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9_.-]+))(?::[0-9]{1,5})?")


def host_name(authority: str) -> str | None:
    """The name or address in HOST[:PORT]."""
    match = _HOST.fullmatch(authority.lower())
    return (match[1] or match[2]).removesuffix(".") if match else None


class Guard:
    def __init__(
        self,
        app: Application,
        *,
        max_body: int,
        logins: Logins | None = None,
        allowed_hosts: Iterable[str] = (),
        body_timeout: float = 60.0,
    ) -> None:
        self._app, self._logins, self._max_body, self._body_timeout = app, logins, max_body, body_timeout
        self._hosts = {"localhost", *filter(None, map(host_name, allowed_hosts))}
        self._failed_logins = {"missing": 0, "wrong": 0, "unchecked": 0}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        def send_guarded(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                message = {**message, "headers": [*message.get("headers", ()), *_SECURITY_HEADERS]}
            return send(message)

        headers: dict[bytes, str] = {}
        for name, value in scope["headers"]:
            # A header that is repeated matches nothing that is allowed.
            text = value.decode("latin-1")
            headers[name] = f"{headers[name]}, {text}" if name in headers else text
        scope[FAILED_LOGINS_KEY] = self._failed_logins
        try:
            scope[ROLE_KEY] = await self._authenticate(scope, headers)
            # That route's body has no end, so it limits each line itself.
            if scope["path"] != "/inserts-stream":
                if (body := await self._read_body(receive, headers)) is None:
                    return
                receive = _replaying(body, receive)
        except RequestError as error:
            challenge = [_CHALLENGE] if error.code == NOT_AUTHENTICATED else []
            await send_error(send_guarded, error, *challenge)
        else:
            await self._app(scope, receive, send_guarded)

    async def _authenticate(self, scope: Scope, headers: dict[bytes, str]) -> Role:
        if scope["path"] == "/healthcheck" and scope["method"] in ("GET", "HEAD"):
            return "reader"
        self._check_host(headers)
        _check_origin(scope, headers)
        if not self._logins:
            return "admin"
        if not (credentials := _credentials(headers.get(b"authorization", ""))):
            self._failed_logins["missing"] += 1
            raise RequestError(
                NOT_AUTHENTICATED, "this server needs a user name and password, by HTTP basic auth"
            )
        try:
            role = await self._logins.role_of(*credentials)
        except RequestError:
            self._failed_logins["unchecked"] += 1
            raise
        if not role:
            self._failed_logins["wrong"] += 1
            raise RequestError(NOT_AUTHENTICATED, "the user name or the password is wrong")
        scope[USER_KEY] = credentials[0]
        return role

    def _check_host(self, headers: dict[bytes, str]) -> None:
        """Stops DNS rebinding, where a web page points its own name here. An IP address is safe."""
        if b"host" not in headers or (name := host_name(headers[b"host"])) in self._hosts:
            return
        try:
            ipaddress.ip_address(name or "")
        except ValueError:
            raise RequestError(
                FORBIDDEN,
                f"this server does not answer to the name {name or 'in the Host header'}: "
                "use its IP address, or start it with --allow-host NAME",
            ) from None

    async def _read_body(self, receive: Receive, headers: dict[bytes, str]) -> bytes | None:
        """Return None if the client disconnects."""
        too_large = f"the body is over {self._max_body:,} bytes: send less, or raise the server's --max-body"
        length = headers.get(b"content-length", "")
        if length.isdecimal() and (len(length) > 20 or int(length) > self._max_body):
            raise RequestError(TOO_LARGE, too_large)
        body = bytearray()
        try:
            async with asyncio.timeout(self._body_timeout):
                while (message := await receive())["type"] == "http.request":
                    body += message.get("body", b"")
                    if len(body) > self._max_body:
                        raise RequestError(TOO_LARGE, too_large)
                    if not message.get("more_body"):
                        return bytes(body)
        except TimeoutError:
            raise RequestError(
                TOO_SLOW, f"the body did not end within {self._body_timeout:g} s: send it all, and end it"
            ) from None
        return None


def _check_origin(scope: Scope, headers: dict[bytes, str]) -> None:
    """Stops cross-site request forgery."""
    host = headers.get(b"host", "").lower()
    # Behind a proxy that ends TLS, the page has https though this request has not.
    ours = f"https://{host}", f"{scope['scheme']}://{host}"
    foreign = b"origin" in headers and headers[b"origin"].lower() not in ours
    # "same-site" is foreign too: it covers every other port of this host.
    from_elsewhere = headers.get(b"sec-fetch-site", "none") not in ("none", "same-origin")
    how = scope["method"], headers.get(b"sec-fetch-mode"), headers.get(b"sec-fetch-dest")
    if foreign or (from_elsewhere and how != ("GET", "navigate", "document")):
        raise RequestError(
            FORBIDDEN,
            "a page of another origin may not use this server; a proxy must pass the Host header on",
        )


def _credentials(header: str) -> tuple[str, bytes] | None:
    scheme, _, token = header.partition(" ")
    try:
        name, colon, password = base64.b64decode(token.strip(), validate=True).partition(b":")
        return (name.decode(), password) if scheme.lower() == "basic" and colon else None
    except ValueError:
        return None


def _replaying(body: bytes, receive: Receive) -> Receive:
    unread: list[Message] = [{"type": "http.request", "body": body, "more_body": False}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay
