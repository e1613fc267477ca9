"""Installs the last release from this repository's history."""

import os
import subprocess
import sys
import tarfile
from io import BytesIO

from tests import ROOT
from tests.support.servers import MissingTool, cached

#: The commit of the last release.
RELEASE = "f64c8e5"


def installed_release():
    """A directory with the release's `source`, and its `packages`: it and its dependencies, installed."""
    return cached(f"eventproc-{RELEASE}-{sys.implementation.cache_tag}", _install)


def _install(directory):
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True)
    if archive.returncode:
        raise MissingTool(f"commit {RELEASE} is not in this checkout: clone the repository with its history")
    with tarfile.open(fileobj=BytesIO(archive.stdout)) as files:
        files.extractall(directory / "source", filter="data")
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile"]
    command += ["--target", directory / "packages"]
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run([*command, f"{directory / 'source'}[server,client]"], env=environment, check=True)
