import asyncio
import gc
import os
import signal
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from importlib import import_module

import pytest
import structlog
from aiokafka import AIOKafkaProducer

from eventproc import EventHubClient
from eventproc.logs.codec import IS_BUILT
from tests.support import object_stores
from tests.support.helpers import Errors, FlakyManager
from tests.support.kafka import running_broker
from tests.support.postgres import PostgresSpace, running_postgres
from tests.support.proxy import KafkaProxy
from tests.support.reading import admin_client
from tests.support.registry import running_registry
from tests.support.secured import running_secured_broker
from tests.support.servers import MissingTool
from tests.support.streams import Bench
from tests.support.writing import opened

# Before any SDK runs, so that none looks for this machine's credentials or talks to a real cloud.
for name in [name for name in os.environ if name.startswith(("AWS_", "AZURE_", "PG"))]:
    del os.environ[name]
os.environ.update(object_stores.ENVIRONMENT)
# A shell's background job ignores Ctrl-C, and the processes that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


#: These start first, or one process would still be at them long after the others have finished.
LONGEST = [
    "checkpoint_stores/test_object_stores.py",
    "docs/test_samples.py",
    "docs/test_site.py",
    "docs/test_walkthroughs.py",
    "release/test_upgrade.py",
    "server/test_dashboard.py",
    "server/test_fleet.py",
    "streams/runtime/test_time.py",
    "testing/test_conformance.py",
]


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.path.as_posix().endswith(tuple(LONGEST)))


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all modules and thousands of test items


def extra(*values):
    """A parameter that a plain `make test` leaves out."""
    return pytest.param(*values, marks=pytest.mark.extra)


def missing(reason):
    """A missing tool skips its tests on a developer's machine, and fails them in CI."""
    (pytest.fail if os.environ.get("CI", "").lower() == "true" else pytest.skip)(reason)


def codec_named(name):
    if name == "compiled" and not IS_BUILT:
        missing("the compiled codec is not built: install gcc and Python's headers, and delete .venv")
    return import_module(f"eventproc.logs.codec.{name}")


def started(server):
    """Every fixture that needs Java, Node.js, MinIO, Postgres or a browser starts it through this."""
    if os.environ.get("PYTHON_ONLY"):
        pytest.skip("it needs more than Python: `make test` runs it")
    with ExitStack() as stack:
        try:
            running = stack.enter_context(server)
        except MissingTool as error:
            missing(str(error))
        yield running


@pytest.fixture(autouse=True)
def default_logging():
    """`capture_logs` leaves structlog configured, which would send later tests' logs there."""
    structlog.reset_defaults()


@pytest.fixture(scope="session")
def broker():
    for running in started(running_broker()):
        with ThreadPoolExecutor(1) as thread:  # `asyncio.run` would unset this thread's loop
            thread.submit(asyncio.run, _get_a_producer_id(running.address)).result()
        yield running


async def _get_a_producer_id(address):
    """A new broker refuses the first request for one, which would fail a test that allows no retry."""
    async with AIOKafkaProducer(bootstrap_servers=address, enable_idempotence=True):
        pass


@pytest.fixture(scope="module")
def secured():
    yield from started(running_secured_broker())


@pytest.fixture(scope="session")
def azurite():
    yield from started(object_stores.running_azurite(collect_garbage=False))


@pytest.fixture(scope="session")
def minio():
    yield from started(object_stores.running_minio())


@pytest.fixture(scope="session")
def postgres():
    yield from started(running_postgres())


@pytest.fixture
def database(postgres):
    """The URL of a new database, for its owner, who is no superuser."""
    with postgres.database() as url:
        yield url


def space_for(request, monkeypatch):
    kind, _, route = request.param.partition("-")
    if kind == "postgres":
        return nullcontext(PostgresSpace(request.getfixturevalue("database")))
    port = request.getfixturevalue({"blob": "azurite", "s3": "minio"}[kind])
    return object_stores.new_space(kind, port, bool(route), monkeypatch)


@pytest.fixture
def cloud(request, monkeypatch):
    """A new Azurite container, MinIO bucket or Postgres database, for a test marked with `on_clouds`."""
    with space_for(request, monkeypatch) as space:
        yield space


def on_clouds(*kinds):
    """With "-proxied" after a kind, its managers go through `cloud.proxy`."""
    return pytest.mark.parametrize("cloud", kinds or ["blob-proxied", "s3-proxied"], indirect=True)


@pytest.fixture
async def proxy(broker):
    proxy = KafkaProxy(broker)
    await proxy.open()
    yield proxy
    await proxy.close()


@pytest.fixture
async def admin(broker):
    async with admin_client(broker.address) as admin:
        yield admin


@pytest.fixture
def registry():
    with running_registry() as registry:
        yield registry


@pytest.fixture
def topic():
    return f"t-{uuid.uuid4().hex[:12]}"


@pytest.fixture
def url(request, tmp_path):
    """A memory log, unless the test is marked with `on_logs` or its module sets DEFAULT_LOG."""
    kind = getattr(request, "param", getattr(request.module, "DEFAULT_LOG", "memory"))
    if kind == "kafka":
        return f"kafka://{request.getfixturevalue('broker').address}"
    return f"{kind}://{tmp_path / 'log'}"


def on_logs(*kinds):
    return pytest.mark.parametrize("url", kinds or ["memory", "local", "kafka"], indirect=True)


@pytest.fixture
async def client(url, topic):
    async with EventHubClient(url, topic) as client:
        yield client


@pytest.fixture
async def bench(url):
    async with opened(url) as log:
        yield Bench(url, log)


@pytest.fixture
def manager():
    return FlakyManager()


@pytest.fixture
def errors():
    return Errors()
