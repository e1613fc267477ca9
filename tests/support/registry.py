"""A stand-in for Confluent's schema registry, which Confluent's own client accepts.

It numbers schemas and versions, resolves references and answers with Confluent's error codes. It does not
work out whether schemas are compatible: `incompatible` names the subjects that refuse a new version.
"""

import base64
import json
import re
import ssl
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit


class Request(NamedTuple):
    method: str
    #: With %-escapes undone.
    path: str
    query: dict
    body: dict | None
    authorization: str | None


class Stored(NamedTuple):
    kind: str
    text: str
    #: Each is (name, subject, version).
    references: tuple


class Refused(Exception):
    """Its arguments are the error code and the message. The status is the code's first three digits."""


class Registry:
    def __init__(self):
        self.url = None
        #: With TLS, the path of the certificate to trust.
        self.ca_file = None
        self.requests = []
        self.schemas = {}
        #: The schema id of each version.
        self.subjects = {}
        self.incompatible = set()
        self.next_id = 1
        self._authorization = self._outage = None
        self._lock, self._answering = threading.Lock(), threading.Event()
        self._answering.set()

    def register(self, subject, schema, kind="AVRO", references=()):
        """Return the id. A schema is JSON, .proto text or a descriptor in base64. No request is logged."""
        text = schema if isinstance(schema, str) else json.dumps(schema)
        with self._lock:
            return self._register(subject, {"schema": text, "schemaType": kind, "references": references})

    def require(self, user=None, password=None, *, token=None):
        """From now on, answer 401 without this sign-in."""
        basic = base64.b64encode(f"{user}:{password}".encode()).decode()
        self._authorization = f"Bearer {token}" if token else f"Basic {basic}"

    @contextmanager
    def away(self, status=None):
        """Hang up on every request, or answer it with this status."""
        self._outage = status or "hang up"
        try:
            yield
        finally:
            self._outage = None

    @contextmanager
    def slow(self):
        """Log requests, but answer none before the block ends."""
        self._answering.clear()
        try:
            yield
        finally:
            self._answering.set()

    def answer(self, request, parts):
        """Return the status and the body, or None to hang up."""
        self.requests.append(request)
        self._answering.wait()
        if (outage := self._outage) == "hang up":
            return None
        try:
            if outage:
                raise Refused(outage, "The registry is out of service")
            if self._authorization not in (None, request.authorization):
                raise Refused(401, "Unauthorized")
            with self._lock:
                return 200, self._route(request, parts)
        except Refused as refused:
            code, message = refused.args
            return int(str(code)[:3]), {"error_code": code, "message": message}

    def _route(self, request, parts):
        serialized = request.query.get("format") == "serialized"
        match request.method, *parts:
            case "GET", "schemas", "ids", number:
                if not number.isdigit() or int(number) not in self.schemas:
                    raise Refused(40403, f"Schema {number} not found")
                return self._shown(self.schemas[int(number)], serialized)
            case "GET", "subjects":
                return sorted(self.subjects)
            case "GET", "subjects", subject, "versions":
                return list(range(1, len(self._versions(subject)) + 1))
            case "GET", "subjects", subject, "versions", version:
                return self._version(subject, version, serialized)
            case "POST", "subjects", subject, "versions":
                return {"id": self._register(subject, request.body)}
            case "POST", "subjects", subject:
                versions = self._versions(subject)
                if (number := self._id_of(self._parsed(request.body))) not in versions:
                    raise Refused(40403, "Schema not found")
                return self._version(subject, versions.index(number) + 1, serialized)
        raise Refused(404, "HTTP 404 Not Found")

    def _versions(self, subject):
        if subject not in self.subjects:
            raise Refused(40401, f"Subject '{subject}' not found.")
        return self.subjects[subject]

    def _version(self, subject, version, serialized):
        versions = self._versions(subject)
        if str(version) in ("latest", "-1"):
            version = len(versions)
        if not str(version).isdigit() or int(version) < 1:
            raise Refused(42202, f"The specified version '{version}' is not a valid version id.")
        if int(version) > len(versions):
            raise Refused(40402, f"Version {version} not found.")
        number = versions[int(version) - 1]
        shown = self._shown(self.schemas[number], serialized)
        return {"subject": subject, "version": int(version), "id": number, **shown}

    def _shown(self, schema, serialized):
        shown = {"schema": schema.text}
        if schema.kind == "PROTOBUF" and serialized:
            descriptor = self._descriptor(schema)
            descriptor.name = "default"  # the registry does not keep a file's name
            shown["schema"] = base64.b64encode(descriptor.SerializeToString()).decode()
        elif schema.kind == "PROTOBUF" and _is_base64(schema.text):
            shown["schema"] = "// Without format=serialized, a registry answers with .proto text.\n"
        if schema.kind != "AVRO":
            shown["schemaType"] = schema.kind
        if schema.references:
            keys = "name", "subject", "version"
            shown["references"] = [dict(zip(keys, each, strict=True)) for each in schema.references]
        return shown

    def _id_of(self, schema):
        return next((number for number, known in self.schemas.items() if known == schema), None)

    def _register(self, subject, body):
        schema = self._parsed(body)
        number = self._id_of(schema)
        if number in self.subjects.get(subject, ()):
            return number
        if subject in self.incompatible:
            raise Refused(409, f'Schema being registered is incompatible with an earlier one of "{subject}"')
        if number is None:
            number, self.next_id = self.next_id, self.next_id + 1
            self.schemas[number] = schema
        self.subjects.setdefault(subject, []).append(number)
        return number

    def _parsed(self, body):
        references = tuple((r["name"], r["subject"], r["version"]) for r in body.get("references") or ())
        schema = Stored(body.get("schemaType") or "AVRO", body.get("schema"), references)
        try:
            for _, subject, version in references:
                self._version(subject, version, serialized=False)
            if schema.kind == "PROTOBUF":
                self._descriptor(schema)
                return schema
            parsed = json.loads(schema.text)
        except Exception as error:
            raise Refused(42201, f"Invalid schema: {error}") from error
        if schema.kind == "AVRO" and isinstance(parsed, dict) and list(parsed) == ["type"]:
            parsed = parsed["type"]
        return schema._replace(text=json.dumps(parsed, separators=(",", ":")))

    def _imports(self, schema):
        for name, subject, version in schema.references:
            imported = self.schemas[self.subjects[subject][version - 1]]
            yield from self._imports(imported)
            yield name, imported

    def _descriptor(self, schema):
        from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet

        if _is_base64(schema.text):
            return FileDescriptorProto.FromString(base64.b64decode(schema.text))
        imports = FileDescriptorSet()
        for name, imported in dict(self._imports(schema)).items():
            imports.file.append(self._descriptor(imported))
            imports.file[-1].name = name
        return FileDescriptorSet.FromString(_compiled(schema.text, imports.SerializeToString())).file[-1]


def _is_base64(text):
    return re.fullmatch(r"[A-Za-z0-9+/]+=*", text) is not None


_COMPILED = {}


def _compiled(text, imports):
    if (text, imports) not in _COMPILED:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (folder / "default").write_text(text)
            (folder / "in").write_bytes(imports)
            command = [sys.executable, "-m", "grpc_tools.protoc", "-I.", "--descriptor_set_in=in", "-oout"]
            done = subprocess.run([*command, "default"], cwd=folder, capture_output=True, text=True)
            if done.returncode:
                raise ValueError(done.stderr)
            _COMPILED[text, imports] = (folder / "out").read_bytes()
    return _COMPILED[text, imports]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        query = dict(parse_qsl(url.query))
        request = Request(self.command, unquote(url.path), query, body, self.headers.get("Authorization"))
        parts = [unquote(part) for part in url.path.strip("/").split("/")]
        if answer := self.server.registry.answer(request, parts):
            data = json.dumps(answer[1]).encode()
            with suppress(OSError):  # the client gave up
                self.send_response(answer[0])
                self.send_header("Content-Type", "application/vnd.schemaregistry.v1+json")
                self.send_header("Content-Length", str(len(data)))
                self.end_headers()
                self.wfile.write(data)

    do_POST = do_GET

    def log_message(self, *args):
        pass


@contextmanager
def running_registry(*, tls=False):
    registry = Registry()
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server, tempfile.TemporaryDirectory() as folder:
        if tls:
            import trustme

            authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            authority.issue_cert("127.0.0.1").configure_cert(context)
            registry.ca_file = f"{folder}/ca.pem"
            authority.cert_pem.write_to_path(registry.ca_file)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        server.registry = registry
        registry.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield registry
        finally:
            server.shutdown()
