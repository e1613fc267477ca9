"""Starts KafkaStreamsJobs.java, which measures itself."""

import json
import subprocess
from typing import Any

from benchmarks.meter import Figures


def run(class_path: str, **given: Any) -> Figures:
    logging = "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"
    # Java's collector for throughput. RocksDB unpacks its library into the temporary directory.
    options = ["-XX:+UseParallelGC", "-Djava.io.tmpdir=.", logging]
    command = ["java", *options, "-cp", class_path, "KafkaStreamsJobs", json.dumps(given)]
    return json.loads(subprocess.check_output(command))
