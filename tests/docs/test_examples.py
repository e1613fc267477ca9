"""The Python examples of each page, run in order in an empty directory."""

import re
import subprocess
import sys

import pytest

from tests.docs.pages import FILE, PAGES, page_id
from tests.support.query_server import running_server

pytestmark = pytest.mark.slow

EXAMPLE = re.compile(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", re.DOTALL)
REGISTRY = "http://localhost:8081"
#: Dates the log's lines and sends them to stdout, so that they are told from an example's output and errors.
DATED_LOG = """import logging, sys
_dated = logging.StreamHandler(sys.stdout)
_dated.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
logging.getLogger("eventproc").addHandler(_dated)
"""


def examples_of(page):
    """Blocks that are files to save are left to test_walkthroughs.py."""
    return EXAMPLE.findall(FILE.sub("", page.read_text()))


@pytest.fixture
def examples(page, tmp_path, request):
    """Those for a query server or a schema registry get one of their own, in place of the default port."""
    found = examples_of(page)
    if any(REGISTRY in code for code, _ in found):
        url = request.getfixturevalue("registry").url
        found = [(code.replace(REGISTRY, url), shown) for code, shown in found]
    if not any("eventproc.ksql" in code for code, _ in found):
        yield found
        return
    assert all("port=8088" in code for code, _ in found if "eventproc.ksql" in code)
    with running_server(tmp_path / "server") as server:
        yield [(code.replace("port=8088", f"port={server.port}"), shown) for code, shown in found]


@pytest.mark.parametrize("page", [p for p in PAGES if examples_of(p)], ids=page_id)
def test_a_pages_examples_run_in_order_and_print_what_it_shows(examples, tmp_path):
    for code, shown in examples:
        command = [sys.executable, "-c", DATED_LOG + code]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert (result.returncode, result.stderr) == (0, "")
        printed = [line for line in result.stdout.splitlines() if not re.match(r"\d{4}-\d\d-\d\d ", line)]
        assert sorted(printed) == sorted(shown.splitlines())
