"""HTTP requests to a schema registry: addresses, sign-in, time-outs, and errors that hold no secret."""

import base64
import inspect
import json
import re
import ssl
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from eventproc.model.errors import ConfigurationError, RegistryError
from eventproc.model.registry.fetches import is_recent
from eventproc.model.timing import clock

MAX_ANSWER = 16 * 2**20
_MEDIA_TYPE = "application/vnd.schemaregistry.v1+json"
_HEADER_TEXT = re.compile(r"[!-~]([ -~]*[!-~])?")

Token = str | Callable[[], str]


class Refusal(NamedTuple):
    """The registry's own answer that it does not have, or will not take, what was asked."""

    status: int
    message: str


class _AwayError(Exception):
    """This address gave no answer, and another may."""

    def __init__(self, fault: str, *, for_all: bool = True) -> None:
        super().__init__(fault)
        #: Whether other requests would fare no better.
        self.for_all = for_all


class Connection:
    """Requests are rare, so each has its own socket: there is nothing to close, or to share with a fork."""

    def __init__(
        self,
        url: str | Sequence[str],
        username: str | None,
        password: str | None,
        token: Token | None,
        ssl_context: ssl.SSLContext | None,
        headers: Mapping[str, str],
        timeout: float,
    ) -> None:
        try:
            import httpx
        except ImportError:
            raise ConfigurationError(
                "SchemaRegistry needs the registry, avro or protobuf extra, as in pip install '.[avro]'"
            ) from None
        self._urls, logins = _addresses(url)
        if username is not None or password is not None:
            if not (isinstance(username, str) and isinstance(password, str)):
                raise ConfigurationError("a registry's username and password go together, as strings")
            logins.add((username, password))
        if len(logins) + (token is not None) > 1:
            raise ConfigurationError(
                "there is more than one way to sign in to the registry; give only one of a login in the URL, "
                "username and password, and token"
            )
        if inspect.iscoroutinefunction(token) or not (token is None or callable(token) or _is_token(token)):
            raise ConfigurationError("token must be a line of ASCII, or a plain function that returns one")
        if not isinstance(headers, Mapping) or not all(map(_is_token, [*headers, *headers.values()])):
            raise ConfigurationError("headers must map names to values, each a line of ASCII")
        tls = [each.startswith("https") for each in self._urls]
        if ssl_context is not None and not isinstance(ssl_context, ssl.SSLContext):
            raise ConfigurationError("ssl_context must be an ssl.SSLContext, from ssl.create_default_context")
        if ssl_context is not None and not all(tls):
            raise ConfigurationError(
                "an ssl_context is given, so the registry's URL must start with https://"
            )

        self.name = ",".join(self._urls)
        self._httpx, self._token, self._timeout = httpx, token, timeout
        self._tls = ssl_context or (
            ssl.create_default_context() if any(tls) else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        )
        self._headers = {"Accept": f"{_MEDIA_TYPE}, application/json", "Content-Type": _MEDIA_TYPE}
        self._headers |= {name.strip().title(): value.strip() for name, value in headers.items()}
        self._secrets = [value.strip() for value in headers.values()]
        for login in logins:
            basic = base64.b64encode(":".join(login).encode(errors="replace")).decode()
            self._headers["Authorization"] = f"Basic {basic}"
            self._secrets += basic, login[1]
        #: When no address last answered, and why.
        self._outage: tuple[float, str] | None = None

    def request(self, path: str, body: object = None) -> dict[str, Any] | Refusal:
        """GET, or POST if there is a body. Tries each address once."""
        # Or each of many queued requests would wait for its own time-out.
        if (outage := self._outage) and is_recent(outage[0]):
            raise RegistryError(outage[1])
        token, faults, urls, for_all = self._current_token(), [], self._urls, True
        for at, url in enumerate(urls):
            try:
                answer = self._ask(url, path, body, token)
            except _AwayError as error:
                faults.append(f"the schema registry at {url} {error}")
                for_all &= error.for_all
            else:
                self._urls = urls[at:] + urls[:at]
                return answer
        if for_all:
            self._outage = clock(), "; ".join(faults)
        raise RegistryError("; ".join(faults))

    def _current_token(self) -> str | None:
        try:
            token = self._token() if callable(self._token) else self._token
        except Exception as error:
            fault = f"raised {type(error).__name__}"  # its message may hold a secret
        else:
            if self._token is None or _is_token(token):
                return token and token.strip()
            fault = "did not return a line of ASCII"
        raise RegistryError(f"the token function of the schema registry at {self.name} {fault}")

    def _ask(self, url: str, path: str, body: object, token: str | None) -> dict[str, Any] | Refusal:
        status, content = self._exchange(url + path, body, token)
        answer = None
        with suppress(ValueError, RecursionError):
            answer = json.loads(content)
        if status == 200 and isinstance(answer, dict):
            return answer
        own = isinstance(answer, dict) and "error_code" in answer
        said = self._hidden(str(answer.get("message", "")), token) if answer and own else ""
        told = f"answered {status}" + (f" ({said})" if said else "")
        if status >= 500 or status in (408, 429):
            raise _AwayError(told, for_all=status != 500)  # without a leader, only writes get a 500
        if status in (401, 403):
            raise RegistryError(
                f"the schema registry at {url} {told}: check its username and password or token, and what "
                "they permit"
            )
        if not own or status < 400:
            raise RegistryError(f"{url} {told}, but not as a schema registry does: check the URL")
        return Refusal(status, said)

    def _exchange(self, url: str, body: object, token: str | None) -> tuple[int, bytes]:
        httpx, deadline = self._httpx, clock() + self._timeout
        headers = self._headers | ({"Authorization": f"Bearer {token}"} if token else {})
        method, sent = ("GET", None) if body is None else ("POST", json.dumps(body))
        try:
            with (
                httpx.Client(verify=self._tls, timeout=self._timeout) as client,
                client.stream(method, url, content=sent, headers=headers) as response,
            ):
                content = bytearray()
                for chunk in response.iter_bytes():
                    content += chunk
                    if len(content) > MAX_ANSWER:
                        raise _AwayError(f"sent an answer of over {MAX_ANSWER >> 20} MiB", for_all=False)
                    if clock() > deadline:
                        raise httpx.ReadTimeout("")
                return response.status_code, bytes(content)
        except httpx.TimeoutException:
            fault = f"did not answer within {self._timeout:g} s"
        except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:
            fault = f"cannot be reached ({self._hidden(str(error), token) or type(error).__name__})"
        raise _AwayError(fault)  # not chained: httpx's error holds the request, with its headers

    def _hidden(self, text: str, token: str | None) -> str:
        """Some proxies repeat the request's headers in their errors."""
        for secret in filter(None, [token, *self._secrets]):
            text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", text)
        return text[:600]


def _is_token(value: object) -> bool:
    return isinstance(value, str) and _HEADER_TEXT.fullmatch(value.strip()) is not None


def _addresses(given: object) -> tuple[list[str], set[tuple[str, str]]]:
    """Split off the logins. No error shows a URL, in which a password may be anywhere if it is malformed."""
    urls, logins = [], set()
    listed = re.split(r",\s*(?=https?://)", given) if isinstance(given, str) else given
    for each in listed if isinstance(listed, list | tuple) and listed else [None]:
        parts = None
        with suppress(ValueError):
            if isinstance(each, str) and (found := urlsplit(each.strip())).hostname and found.port != 0:
                parts = found
        if (
            not parts
            or parts.scheme not in ("http", "https")
            or parts.query
            or parts.fragment
            or "@" in parts.path
        ):
            raise ConfigurationError(
                "a schema registry's URL looks like https://registry.example.com:8081. In a password that is "
                "part of it, percent-encode / ? and #"
            )
        if parts.username is not None:
            logins.add((unquote(parts.username), unquote(parts.password or "")))
        urls.append(f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}")
    return urls, logins
