"""The examples of the server's pages, run in order on a real server."""

import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from eventproc.query.sql.script import statements_in
from tests import ROOT
from tests.support.query_server import running_server
from tests.support.sql import Wire, eventually, loads

pytestmark = pytest.mark.slow

DOCS = ROOT / "docs/sql"


def blocks(page, language):
    found = re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    assert found
    return found


@pytest.mark.parametrize("pages", [("language.md", "formats.md"), ("changing.md",)], ids=" ".join)
def test_the_sql_reference(pages, tmp_path):
    with running_server(tmp_path) as server, Wire(server) as wire:
        for block in [block for page in pages for block in blocks(page, "sql")]:
            *statements, select = statements_in(block)
            wire.ksql("".join(statements))
            rows = [loads(line[3:]) for line in block.splitlines() if line.startswith("-- ")]
            eventually(lambda select=select: wire.rows(select), rows)


@pytest.mark.parametrize("page", ["server.md", "epl.md", "schemas.md", "admin-api.md"])
def test_the_commands(page, tmp_path):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

    def agrees(command, wanted):
        environment = os.environ | {"PATH": path, "no_proxy": "127.0.0.1"}
        command = command.replace("localhost:8088", f"127.0.0.1:{server.port}")
        done = subprocess.run(["bash", "-c", command], cwd=tmp_path, env=environment, capture_output=True)
        found = (done.stdout + done.stderr).decode().strip()
        return bool(re.fullmatch(re.escape(wanted).replace(r"\.\.\.", ".*"), found, re.DOTALL)) or found

    with running_server(tmp_path) as server:
        for step in re.split(r"^\$ ", "".join(blocks(page, "console")), flags=re.MULTILINE)[1:]:
            command, _, wanted = step.partition("\n")
            patience = 60 if "/epl/fetch" in command else 0
            eventually(partial(agrees, command, wanted.strip()), True, patience)


def test_the_registry_formats(tmp_path, registry):
    (block,) = blocks("registry.md", "sql")
    *statements, select = statements_in(block)
    with running_server(tmp_path, "--registry", registry.url) as server, Wire(server) as wire:
        wire.ksql("".join(statements))
        eventually(lambda: wire.rows(select), [loads(block.rpartition("-- ")[2])])
