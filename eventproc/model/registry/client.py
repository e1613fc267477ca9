"""The client of Confluent's schema registry API."""

import ssl
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, final
from urllib.parse import quote

from eventproc.model.errors import ConfigurationError, RegistryError, UnknownSchemaError
from eventproc.model.registry.connection import Connection, Refusal
from eventproc.model.registry.fetches import Fetches
from eventproc.model.registry.schema import Reference, Schema
from eventproc.model.timing import Duration, seconds

MAX_DEPTH = 32
MAX_REFERENCES = 500


@final
class SchemaRegistry:
    """A schema registry with Confluent's API, for `Serdes.avro`, `Serdes.protobuf` and `Serdes.json_schema`.

    It connects when a schema is first needed, and needs no closing. Share one among serdes and threads.
    Example: `SchemaRegistry("https://registry.example.com", username=key, password=secret)`

    Args:
        url: Its address, or several to try in turn, as a list or with commas. It may hold `user:password@`.
        username: With `password`, for basic sign-in.
        password: See `username`.
        token: A bearer token, or a function that returns one. That is called for each request, off the loop.
        ssl_context: For a private authority, or to sign in with a client certificate.
        headers: More headers for each request.
        timeout: The time for one request, in seconds or as a timedelta.
    """

    def __init__(
        self,
        url: str | Sequence[str],
        *,
        username: str | None = None,
        password: str | None = None,
        token: str | Callable[[], str] | None = None,
        ssl_context: ssl.SSLContext | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: Duration = 10,
    ) -> None:
        limit = seconds("timeout", timeout)
        self._catalog = Catalog(Connection(url, username, password, token, ssl_context, headers or {}, limit))

    def latest_schema(self, subject: str) -> Schema:
        """Ask for a subject's newest schema: its `kind`, `text`, `references`, `id` and `version`.

        This blocks, so in async code call it with `asyncio.to_thread`.

        Raises:
            RegistryError: The registry is away, or has no such subject.
        """
        return self._catalog.by_subject(subject)

    def __repr__(self) -> str:
        return f"<SchemaRegistry {self._catalog.name}>"


def catalog_of(registry: object) -> "Catalog":
    if not isinstance(registry, SchemaRegistry):
        raise ConfigurationError(
            f"registry must be an eventproc.SchemaRegistry(url), not a {type(registry).__name__}"
        )
    return registry._catalog  # noqa: SLF001


class Catalog:
    """The registry's schemas, with their references. Every method may block.

    With `serialized`, a Protobuf schema's text is its FileDescriptorProto in base64.
    """

    def __init__(self, connection: Connection) -> None:
        self.name = connection.name
        #: A query server skips the records that have one of these ids, for as long as the registry lacks it.
        self.skipped_ids: frozenset[int] = frozenset()
        self._connection = connection
        self._answers: Fetches[Hashable, dict[str, Any]] = Fetches()

    def by_id(self, id: int, *, serialized: bool = False) -> Schema:
        missing = (
            f"has no schema with id {id}. Either this is the wrong registry or it has lost schemas, or the "
            "event only looks like the registry's format. If the event is at fault, pass it with `eventproc "
            f"checkpoints skip`, or on a query server with `serve --skip-schema-id {id}`"
        )
        answer = self._get(f"/schemas/ids/{id}", serialized, missing)
        return self._resolved(answer | {"id": id}, serialized, (), {})

    def by_subject(self, subject: str, version: int | None = None, *, serialized: bool = False) -> Schema:
        """Without a version, the latest, which is never cached."""
        return self._resolved(self._version(subject, version, serialized), serialized, (), {})

    def id_of(self, subject: str, schema: Schema, *, register: bool) -> int:
        return self._number(self._post(subject, self._body(schema, register, {}), register), "id")

    def _version(self, subject: str, version: int | None, serialized: bool) -> dict[str, Any]:
        path = f"{_path(subject)}/versions/{version or 'latest'}"
        if version is None:
            missing = f"has no subject {subject!r}: register a schema there, or give the serde one"
            answer = self._get(path, serialized, missing, cached=False)
            self._number(answer, "id")
            return answer
        return self._get(path, serialized, f"has no version {version} of the subject {subject!r}")

    def _get(self, path: str, serialized: bool, missing: str, *, cached: bool = True) -> dict[str, Any]:
        path += "?format=serialized" * serialized

        def ask() -> dict[str, Any]:
            answer = self._connection.request(path)
            if isinstance(answer, Refusal):
                if answer.status == 404:
                    raise UnknownSchemaError(*self._error(missing).args)
                raise self._error(f"refused {path}: {answer.message}")
            if not isinstance(answer.get("schema"), str):
                raise self._error(f"answered {path} without a schema: check the URL")
            return answer

        return self._answers.wait(path, ask) if cached else ask()

    def _resolved(
        self,
        answer: dict[str, Any],
        serialized: bool,
        trail: tuple[tuple[str, int], ...],
        known: dict[tuple[str, int], Schema],
    ) -> Schema:
        try:
            listed = [
                (str(each["name"]), str(each["subject"]), int(each["version"]))
                for each in answer.get("references") or ()
            ]
        except (KeyError, TypeError, ValueError):
            raise self._error("sent a schema whose references are malformed") from None
        references = []
        for name, subject, version in listed:
            if (place := (subject, version)) not in known:
                if place in trail:
                    circle = " -> ".join(each for each, _ in (*trail, place))
                    raise self._error(f"has schemas that refer to each other in a circle: {circle}")
                if len(trail) >= MAX_DEPTH or len(known) >= MAX_REFERENCES:
                    raise self._error(
                        f"has a schema with over {MAX_REFERENCES} references, or over {MAX_DEPTH} levels of "
                        f"them, at the subject {subject!r}"
                    )
                found = self._version(subject, version if version > 0 else None, serialized)
                known[place] = self._resolved(found, serialized, (*trail, place), known)
            references.append(Reference(name, subject, known[place], version))
        kind = answer.get("schemaType") or "AVRO"
        return Schema(kind, answer["schema"], tuple(references), answer.get("id"), answer.get("version"))

    def _body(self, schema: Schema, register: bool, known: dict[tuple[str, Schema], int]) -> dict[str, Any]:
        references = []
        for name, subject, target, version in schema.references:
            if version is None and (subject, target) not in known:
                body = self._body(target, register, known)
                if register:  # which answers with no version
                    self._post(subject, body, register=True)
                known[subject, target] = self._number(self._post(subject, body, register=False), "version")
            references.append(
                {"name": name, "subject": subject, "version": version or known[subject, target]}
            )
        return {"schema": schema.text, "schemaType": schema.kind, "references": references}

    def _post(self, subject: str, body: dict[str, Any], register: bool) -> dict[str, Any]:
        path = _path(subject) + "/versions" * register

        def ask() -> dict[str, Any]:
            answer = self._connection.request(path, body)
            if not isinstance(answer, Refusal):
                return answer
            if answer.status == 404 and not register:
                raise self._error(
                    f"does not have this schema under the subject {subject!r}, and auto_register is off: "
                    "register it there first"
                )
            why = " as incompatible with an earlier version" * (answer.status == 409)
            raise self._error(f"refused the schema for the subject {subject!r}{why}: {answer.message}")

        return self._answers.wait((path, repr(body)), ask)

    def _number(self, answer: dict[str, Any], name: str) -> int:
        if type(number := answer.get(name)) is not int or not 0 <= number < 2**32:
            raise self._error(f"answered without a schema's {name}: check the URL")
        return number

    def _error(self, fault: str) -> RegistryError:
        return RegistryError(f"the schema registry at {self.name} {fault}")


def _path(subject: str) -> str:
    # httpx would take a subject of dots alone for a step up the path.
    return "/subjects/" + (quote(subject, safe="") if subject.strip(".") else "%2E" * len(subject))
