"""Each benchmark runs, at a small scale."""

import json
import re
import socket
import subprocess
import sys

import pytest

from benchmarks import testbed, topics
from benchmarks.comparisons import evaluate
from benchmarks.plan import Comparison, Contender
from eventproc.logs import codec
from tests import ROOT
from tests.support.kafka import API_VERSIONS


def test_the_benchmark_runs(broker, tmp_path):
    results, chart = tmp_path / "results.json", tmp_path / "chart.svg"
    small = ["--scale=0.002", "--rounds=1", "--skip=confluent|codec", f"--broker={broker.address}"]
    bench = [sys.executable, "-m", "benchmarks", "read", "embedded", *small, f"--output={results}"]
    subprocess.run(bench, cwd=ROOT, check=True)
    report = [sys.executable, "-m", "benchmarks.report", results, f"--chart={chart}"]
    tables = subprocess.check_output(report, cwd=ROOT, text=True)
    ratios = dict(re.findall(r"^\| (.+ / .+) \| ([\d.]+x) \|", tables, re.M))
    assert len(ratios) == 6
    assert re.findall(r'"bold">([\d.]+x)<', chart.read_text()) == list(ratios.values())

    runs = json.loads(results.read_text())["suites"]["read"]["runs"]
    rates = {label: run["per_cpu_second"] for label, (run,) in runs.items()}
    best_aiokafka = max(rate for label, rate in rates.items() if label.startswith("aiokafka"))
    shown = float(ratios["process_event / aiokafka"].removesuffix("x"))
    assert shown == pytest.approx(rates["eventproc process_event"] / best_aiokafka, rel=0.006)


def test_a_comparison_takes_the_peers_best_tuning_and_ranges_over_rounds():
    contenders = [Contender("ours", "", {}), *Contender("peer", "", {}).tuned({"low": {}, "high": {}})]
    figures = {"ours": [10, 40, 30], "peer, low": [1, 2, 3], "peer, high": [10, 10, 20]}
    runs = {label: [{"per_second": n, "p99_ms": n} for n in each] for label, each in figures.items()}

    def outcome(*how):
        result = evaluate(Comparison("", "ours", "peer", *how), contenders, runs)
        return [result[name] for name in ("against", "value", "low", "high")]

    assert outcome("per_second") == ["peer, high", 3, 1, 4]
    assert outcome("p99_ms", "difference") == ["peer, low", 28, 9, 38]


@pytest.mark.extra
def test_the_benchmarks_of_traffic_shapes_run(broker, tmp_path):
    suites, skip = (
        ["single", "zstd", "headers", "transactions", "send"],
        "--skip=short|aiokafka|_batch|core, con",
    )
    small = ["--scale=0.004", "--rounds=1", skip, f"--broker={broker.address}", f"--output={tmp_path / 'o'}"]
    tables = subprocess.check_output(
        [sys.executable, "-m", "benchmarks", *suites, *small], cwd=ROOT, text=True
    )
    assert len(re.findall(r"^\| .* / confluent-kafka.* \| [\d.]+x", tables, re.M)) == 15
    assert f"eventproc used its {codec.NAME} codec" in tables


@pytest.mark.extra
def test_the_latency_benchmark_runs(broker, tmp_path):
    only = "--only=eventproc|=500"
    small = ["--scale=0.02", "--rounds=1", only, f"--broker={broker.address}", f"--output={tmp_path / 'out'}"]
    tables = subprocess.check_output(
        [sys.executable, "-m", "benchmarks", "latency", *small], cwd=ROOT, text=True
    )
    assert re.findall(r"^\| (\w+) latency minus confluent-kafka's", tables, re.M) == ["median", "p99"]


@pytest.mark.extra
def test_the_join_and_sliding_benchmarks_run(broker, tmp_path):
    only = "--only=eventproc, exactly"
    small = ["--scale=0.02", "--rounds=1", only, f"--broker={broker.address}", f"--output={tmp_path / 'out'}"]
    tables = subprocess.check_output(
        [sys.executable, "-m", "benchmarks", "join", "sliding", *small], cwd=ROOT, text=True
    )
    assert re.findall(r"^\| eventproc, exactly once \| ([\d,]+)", tables, re.M) == ["4,800", "2,400"]


@pytest.mark.extra
def test_the_query_benchmark_runs(tmp_path):
    small = ["--scale=0.002", "--rounds=1", "--skip=10,000 groups|100,000", f"--output={tmp_path / 'out'}"]
    tables = subprocess.check_output(
        [sys.executable, "-m", "benchmarks", "query", *small], cwd=ROOT, text=True
    )
    assert len(re.findall(r"^\| eventproc ", tables, re.M)) == 3


@pytest.mark.extra
def test_the_push_benchmark_runs(broker, tmp_path):
    small = ["--scale=0.002", "--rounds=1", f"--broker={broker.address}", f"--output={tmp_path / 'out'}"]
    tables = subprocess.check_output(
        [sys.executable, "-m", "benchmarks", "push", *small], cwd=ROOT, text=True
    )
    assert "| open push queries that got every row | 200 |" in tables


@pytest.mark.extra
def test_the_registry_benchmark_runs(broker, tmp_path):
    small = ["--scale=0.002", "--rounds=1", f"--broker={broker.address}", f"--output={tmp_path / 'out'}"]
    tables = subprocess.check_output(
        [sys.executable, "-m", "benchmarks", "registry", *small], cwd=ROOT, text=True
    )
    assert set(re.findall(r"^\| (\w+) / confluent-kafka \| [\d.]+x", tables, re.M)) == {"Avro", "Protobuf"}


@pytest.mark.extra
def test_the_streams_benchmarks_run(broker, tmp_path):
    skip = "--skip=Quix|Kafka Streams|map, exactly|count, exactly|sum, at least"
    small = ["--scale=0.002", "--rounds=1", skip, f"--broker={broker.address}"]
    bench = [sys.executable, "-m", "benchmarks", "streams", "keys", *small, f"--output={tmp_path / 'out'}"]
    tables = subprocess.check_output(bench, cwd=ROOT, text=True)
    assert len(re.findall(r"^\| eventproc ", tables, re.M)) == 5


@pytest.mark.extra
def test_the_event_time_benchmarks_run(broker, tmp_path):
    suites, skip = ["release", "backlog", "repartition", "watermarks"], "--skip=the release|100 partitions"
    small = [
        "--scale=0.002",
        "--rounds=1",
        skip,
        f"--broker={broker.address}",
        f"--output={tmp_path / 'out'}",
    ]
    tables = subprocess.check_output(
        [sys.executable, "-m", "benchmarks", *suites, *small], cwd=ROOT, text=True
    )
    assert len(re.findall(r"^\| eventproc", tables, re.M)) == 14


@pytest.mark.extra
def test_the_round_trip_benchmarks_run(broker, tmp_path):
    suites, results = ["callers", "threads", "lone", "copy", "append"], tmp_path / "out"
    skip = "--skip=confluent|Quix|aiokafka.*=[1-9]|2,000"
    small = ["--scale=0.002", "--rounds=1", skip, f"--broker={broker.address}", f"--output={results}"]
    tables = subprocess.check_output(
        [sys.executable, "-m", "benchmarks", *suites, *small], cwd=ROOT, text=True
    )
    assert len(re.findall(r"^\| eventproc", tables, re.M)) == 8

    found = json.loads(results.read_text())["suites"]
    assert all(run["p50_ms"] >= 20 for (run,) in found["lone"]["runs"].values())
    (run,), comparison = found["copy"]["runs"]["eventproc, at least once"], found["copy"]["comparisons"][0]
    assert comparison["value"] == pytest.approx(run["per_second"] * 0.02 / 12)


@pytest.mark.extra
def test_the_benchmarks_of_leases_run(tmp_path):
    small = ["--scale=0.1", "--rounds=1", "--skip=release|1,000", f"--output={tmp_path / 'out'}"]
    subprocess.run([sys.executable, "-m", "benchmarks", "cost", "crash", *small], cwd=ROOT, check=True)
    found = json.loads((tmp_path / "out").read_text())["suites"]
    assert [each["value"] <= 2.5 for each in found["cost"]["comparisons"]] == [True] * 3
    assert found["crash"]["runs"]["eventproc"][0]["most_repeat"] > 0


@pytest.fixture
def bed(broker):
    with testbed.Testbed(1, topics.BATCH_BYTES, broker.address, None) as bed:
        yield bed


def test_a_run_that_goes_around_the_relay_fails(bed):
    def ask(address):
        host, port = address.split(":")
        with bed.relayed(requests=len(API_VERSIONS)), socket.create_connection((host, int(port))) as link:
            link.sendall(API_VERSIONS)
            assert link.recv(1)

    ask(bed.relay.address)
    with pytest.raises(RuntimeError, match="went around the relay"):
        ask(bed.address)
