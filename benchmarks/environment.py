"""What the figures were measured on."""

import os
import platform
import re
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from benchmarks import java, virtualenvs
from benchmarks.plan import Contender
from tests.support import kafka

_PEERS = {
    "azure": "azure-eventhub",
    "confluent": "confluent-kafka",
    "faststream": "faststream",
    "faust": "faust-streaming",
    "quix": "quixstreams",
}


def machine() -> str:
    model = platform.machine()
    with suppress(OSError):
        if found := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            model = found[1]
    return f"{os.cpu_count()} cores of {model}, {platform.system()}"


def own_versions(own_broker: bool) -> dict[str, str]:
    libraries = "aiokafka", "msgspec", "fastavro", "protobuf"
    found = {"Python": platform.python_version()} | {name: version(name) for name in libraries}
    return found | {"Kafka": kafka.VERSION if own_broker else "of the given broker"}


def peer_versions(contenders: list[Contender]) -> dict[str, str]:
    names = sorted({contender.virtualenv for contender in contenders if contender.virtualenv})
    found = {_PEERS[name]: virtualenvs.versions(name)[_PEERS[name]] for name in names}
    if any(contender.function == java.CONTENDER for contender in contenders):
        found |= java.versions()
    return found
