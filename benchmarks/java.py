"""Builds the Kafka Streams contender on demand, in the cache."""

import hashlib
import os
import re
import shutil
import subprocess
from pathlib import Path

from tests.support import kafka
from tests.support.servers import MissingTool, cached

CONTENDER = "streams_java:run"

_SOURCE = Path(__file__).with_name("contenders") / "KafkaStreamsJobs.java"


def class_path() -> str:
    kafka.require_java()
    for tool, package in ("javac", "default-jdk-headless"), ("mvn", "maven"):
        if not shutil.which(tool):
            raise MissingTool(f"Kafka Streams needs {tool}: install it, e.g. apt-get install {package}")
    jars = cached(f"bench-kafka-streams-{kafka.VERSION}", _fetch) / "*"
    digest = hashlib.sha256(_SOURCE.read_bytes()).hexdigest()[:8]
    classes = cached(
        f"bench-kafka-streams-{kafka.VERSION}-{digest}",
        lambda target: subprocess.run(["javac", "-cp", jars, "-d", target, _SOURCE], check=True),
    )
    return f"{classes}{os.pathsep}{jars}"


def versions() -> dict[str, str]:
    said = subprocess.run(["java", "-version"], capture_output=True, text=True, check=True).stderr
    return {"Kafka Streams": kafka.VERSION, "Java": re.findall(r'version "(.*?)"', said)[0]}


def _fetch(target: Path) -> None:
    """Kafka Streams brings Jackson and RocksDB."""
    target.with_name("pom.xml").write_text(kafka.POM.replace("kafka_2.13", "kafka-streams"))
    goal = "org.apache.maven.plugins:maven-dependency-plugin:3.11.0:copy-dependencies"
    subprocess.run(["mvn", "-q", "-B", goal, f"-DoutputDirectory={target}"], cwd=target.parent, check=True)
