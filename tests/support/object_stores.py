"""Fetches and runs Azurite and MinIO on loopback, and makes containers and buckets on them."""

import base64
import os
import shutil
import subprocess
import tempfile
import uuid
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import boto3
from azure.storage.blob import ContainerClient

from checkpoint_stores import BlobPartitionManager, S3PartitionManager
from tests.support.http_proxy import HttpProxy
from tests.support.servers import MissingTool, cached, conda_install, free_ports, serving

AZURITE = "3.35.0"
MINIO = "2025.01.20.14.49.07"
ACCOUNT, ACCOUNT_KEY = "tests", base64.b64encode(b"not a real key").decode()
ENVIRONMENT = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ACCESS_KEY_ID": "tests",
    "AWS_SECRET_ACCESS_KEY": "not-a-real-key",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "NO_PROXY": ",".join(filter(None, ["127.0.0.1", os.environ.get("NO_PROXY"), os.environ.get("no_proxy")])),
}


def _installed(name, program, command):
    return (
        cached(name, lambda to: subprocess.run(command(to), check=True, stdout=subprocess.DEVNULL)) / program
    )


@contextmanager
def running_azurite(*options, collect_garbage=True):
    with azurite_server(*options, collect_garbage=collect_garbage) as server:
        yield server.port


@contextmanager
def running_minio():
    with minio_server() as server:
        yield server.port


@contextmanager
def azurite_server(*options, collect_garbage=True):
    """Its garbage collector runs every ten minutes, and no request is answered meanwhile."""
    if not (shutil.which("node") and shutil.which("npm")):
        raise MissingTool("Azurite needs Node.js and npm: install them, e.g. apt-get install npm")
    flags = ["--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier", "--loglevel=error"]
    program = _installed(
        f"azurite-{AZURITE}",
        "node_modules/.bin/azurite-blob",
        lambda target: ["npm", "install", "--prefix", target, *flags, f"azurite@{AZURITE}"],
    )
    (port,) = free_ports(1)
    command = [program, "--blobHost", "127.0.0.1", "--blobPort", str(port), "--disableTelemetry", "--silent"]
    command += ["--skipApiVersionCheck", "--inMemoryPersistence", *options]
    environment = os.environ | {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{ACCOUNT_KEY}"}
    # Under TLS, a broken handshake is what gets an answer.
    question = b"\x16\x03\x01\x00\x04\x01\x00\x00\x00" if "--cert" in options else b"GET / HTTP/1.0\r\n\r\n"
    with tempfile.TemporaryDirectory() as home:
        if not collect_garbage:  # for which it has no option
            constants = program.parents[1].resolve() / "azurite/dist/src/blob/utils/constants.js"
            Path(home, "preload.js").write_text(f"require({str(constants)!r}).DEFAULT_GC_INTERVAL_MS = 2e9")
            command = ["node", "--require", "./preload.js", *command]
        with serving(command, port, question, env=environment, cwd=home) as server:
            yield server


@contextmanager
def minio_server():
    program = cached(f"minio-{MINIO}", partial(conda_install, f"minio-server={MINIO}")) / "bin/minio"
    port, console = free_ports(2)
    environment = os.environ | {
        "MINIO_ROOT_USER": ENVIRONMENT["AWS_ACCESS_KEY_ID"],
        "MINIO_ROOT_PASSWORD": ENVIRONMENT["AWS_SECRET_ACCESS_KEY"],
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_CALLHOME_ENABLE": "off",
    }
    with tempfile.TemporaryDirectory(prefix="eventproc-minio-") as home:
        command = [program, "server", f"{home}/data", "--quiet", "--certs-dir", f"{home}/certs"]
        command += ["--address", f"127.0.0.1:{port}", "--console-address", f"127.0.0.1:{console}"]
        ready = b"GET /minio/health/cluster HTTP/1.0\r\nHost: 127.0.0.1\r\n\r\n"
        with serving(command, port, ready, b"HTTP/1.0 200", env=environment) as server:
            yield server


class BlobSpace:
    def __init__(self, port, proxy, monkeypatch):
        self.name, self.proxy = f"c{uuid.uuid4().hex}", proxy
        self.port = proxy.port if proxy else port
        self.url = f"blob://{self.name}"
        self.direct = self.client(port=port)
        self.direct.create_container()
        monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", self.connection_string())

    def connection_string(self, port=None, key=ACCOUNT_KEY):
        endpoint = f"http://127.0.0.1:{port or self.port}/{ACCOUNT}"
        return f"AccountName={ACCOUNT};AccountKey={key};BlobEndpoint={endpoint}"

    def client(self, name=None, port=None, key=ACCOUNT_KEY):
        """With the SDK's default retries and time-outs, as a user's would have."""
        return ContainerClient.from_connection_string(self.connection_string(port, key), name or self.name)

    def manager(self, prefix="", **options):
        return BlobPartitionManager(self.client(**options), prefix)

    def put(self, name, data):
        self.direct.upload_blob(name, data)

    def names(self):
        return list(self.direct.list_blob_names())


class S3Space:
    def __init__(self, port, proxy, _):
        self.name, self.proxy = f"b{uuid.uuid4().hex}", proxy
        self.port = proxy.port if proxy else port
        self.url = f"s3://{self.name}?endpoint_url=http://127.0.0.1:{self.port}"
        self.direct = self.client(port=port)
        self.direct.create_bucket(Bucket=self.name)

    def client(self, port=None, key=ENVIRONMENT["AWS_SECRET_ACCESS_KEY"]):
        endpoint, user = f"http://127.0.0.1:{port or self.port}", ENVIRONMENT["AWS_ACCESS_KEY_ID"]
        return boto3.client("s3", endpoint_url=endpoint, aws_access_key_id=user, aws_secret_access_key=key)

    def manager(self, prefix="", name=None, **options):
        return S3PartitionManager(name or self.name, prefix, self.client(**options))

    def put(self, name, data):
        self.direct.put_object(Bucket=self.name, Key=name, Body=data)

    def names(self):
        return [entry["Key"] for entry in self.direct.list_objects_v2(Bucket=self.name).get("Contents", ())]


@contextmanager
def new_space(kind, port, proxied, monkeypatch):
    with ExitStack() as stack:
        proxy = stack.enter_context(HttpProxy(port)) if proxied else None
        yield {"blob": BlobSpace, "s3": S3Space}[kind](port, proxy, monkeypatch)
