"""The package works outside the checkout."""

import shutil
import subprocess
import sys

import pytest

from tests import ROOT
from tests.conftest import codec_named, extra, missing

pytestmark = pytest.mark.slow

CHECK = """
import sys
from importlib import metadata, resources
import checkpoint_stores, eventproc
assert eventproc.__file__.startswith(sys.prefix) and checkpoint_stores.__file__.startswith(sys.prefix)
assert all((resources.files(package) / "py.typed").is_file() for package in (eventproc, checkpoint_stores))
assert set(metadata.metadata("eventproc").get_all("Provides-Extra")) == {
    "blob", "s3", "postgres", "registry", "avro", "protobuf", "metrics", "tracing", "server", "client", "all"
}
assert {path.parts[0] for path in metadata.files("eventproc") if path.suffix == ".py"} == {
    "eventproc", "checkpoint_stores"
}
assert isinstance(eventproc.PartitionManager.from_url("file://x"), checkpoint_stores.FilePartitionManager)
for extra in "blob", "s3", "postgres":
    try:
        eventproc.PartitionManager.from_url(f"{extra}://x")
        sys.exit("a store's client came without its extra")
    except eventproc.ConfigurationError as error:
        assert f".[{extra}]" in str(error)
import eventproc.logs.kafka.log, eventproc.testing, python_socks
from eventproc.query import QueryEngine
QueryEngine().register("q", "SELECT 1 FROM A")  # which needs the grammar's file
from eventproc.query.sql.parser import parse
assert parse("SHOW TOPICS").what.text == "TOPICS"
assert (resources.files("eventproc.server") / "static/index.html").is_file()
from aiokafka import codec
assert codec.has_lz4() and codec.has_snappy() and codec.has_zstd()
"""


def run(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.timeout(600)
@pytest.mark.parametrize("source", ["wheel", extra("git")])
def test_it_installs_into_a_fresh_virtualenv_and_runs_with_or_without_a_compiler(source, tmp_path):
    codec_named("compiled")
    copy = tmp_path / "copy"
    shutil.copytree(
        ROOT, copy, ignore=shutil.ignore_patterns(".*", "*.egg-info", "build", "data", "__pycache__", "*.so")
    )
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, cwd=copy)  # by way of the sdist
        (target,) = tmp_path.glob("*.whl")
    else:
        if not shutil.which("git"):
            missing("installing from a URL needs git: install it, e.g. apt-get install git")
        run("git", "init", cwd=copy)
        run("git", "add", ".", cwd=copy)
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        run("git", *identity, "commit", "--no-gpg-sign", "-m", "test", cwd=copy)
        target = f"git+{copy.as_uri()}"
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    python = tmp_path / "venv/bin/python"
    run(python, "-m", "pip", "install", "--no-compile", target, cwd=tmp_path)
    shutil.rmtree(copy)

    run(python, "-c", CHECK, cwd=tmp_path)
    run(python, ROOT / "samples/send_orders.py", cwd=tmp_path)
    assert "orders" in run(
        python.with_name("eventproc"), "topics", "list", "--log=local://data/log", cwd=tmp_path
    )
    served = subprocess.run(
        [python.with_name("eventproc"), "serve", "--port=0"], cwd=tmp_path, capture_output=True
    )
    assert served.returncode == 1 and b"[server]" in served.stderr
    doctor = python.with_name("eventproc"), "doctor", "--log=local://data/log"
    assert "it answers" in (findings := run(*doctor, cwd=tmp_path)) and "the compiled codec is in" in findings
    assert "30 orders" in run(python, ROOT / "samples/nightly_job.py", cwd=tmp_path)
    if source == "git":
        return

    (sdist,) = tmp_path.glob("*.tar.gz")
    again = "--no-compile", "--no-cache-dir", "--no-deps", "--force-reinstall"
    run("env", "CC=no-such-compiler", python, "-m", "pip", "install", *again, sdist, cwd=tmp_path)
    assert "install a C compiler" in run(*doctor, cwd=tmp_path)
    run(python, ROOT / "samples/send_orders.py", cwd=tmp_path)
    assert "30 orders" in run(python, ROOT / "samples/nightly_job.py", cwd=tmp_path)
    insisting = "env", "EVENTPROC_CODEC=compiled", python, "-c", "import eventproc"
    assert b"which was not built" in subprocess.run(insisting, cwd=tmp_path, capture_output=True).stderr
